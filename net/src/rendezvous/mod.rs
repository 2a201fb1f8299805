//! How the ranks of a TCP job find each other.
//!
//! Every rank calls rank 0 and registers. Rank 0 hands out the roster, each rank links to those
//! below it, and rank 0 says go. The lines to rank 0 stay open until then, so that whoever fails,
//! all hear why.

mod acceptor;
mod call;
mod client;
pub(crate) mod fuzzing;
mod handshake;
mod links;
mod message;
mod root;
mod scheduler;
mod secret;

use std::collections::BTreeMap;
use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use crate::environment::{Position, RootAddress};
use crate::error::Context;
use crate::{Error, Options, Result};
use acceptor::Acceptor;
pub use acceptor::listen;
use handshake::Credentials;
pub use secret::Secret;

/// The sleep between two looks at whatever start-up is waiting for.
const PAUSE: Duration = Duration::from_millis(5);
/// How many ports rank 0 may choose among when the launcher gives it none.
const CANDIDATES: u16 = 8;

/// All that a rank needs in order to find the others.
pub(crate) struct Rendezvous {
    pub position: Position,
    one_machine: bool,
    credentials: Credentials,
    role: Role,
    doubt: Option<&'static str>,
}

enum Role {
    Root(Acceptor),
    /// Rank 0 is at one of these hosts, on one of these ports.
    Client {
        hosts: Vec<String>,
        ports: Vec<u16>,
    },
}

/// Every rank's host name, and a proven connection to every peer.
pub(crate) struct Mesh {
    pub hosts: Vec<String>,
    pub streams: BTreeMap<usize, TcpStream>,
}

impl Rendezvous {
    /// The rendezvous that a launcher's variables describe.
    pub fn at(
        root_address: RootAddress,
        position: Position,
        secret: Secret,
        options: &Options,
    ) -> Result<Self> {
        let credentials = Credentials::new(&root_address.job, secret);
        let ports: Vec<u16> = match (root_address.port, &options.ports) {
            (Some(port), _) => vec![port],
            (None, Some(range)) => range.clone().take(8 * CANDIDATES as usize).collect(),
            (None, None) => {
                // Below both torchrun's default port and the ports that kernels hand out.
                let first =
                    20_000 + u16::from_le_bytes([credentials.job[0], credentials.job[1]]) % 9_000;
                (first..first + CANDIDATES).collect()
            }
        };
        let hosts = root_address.host.map(|hosts| hosts.split(',').map(String::from).collect());
        let doubt = root_address.doubt;
        if position.rank > 0 {
            return Ok(Self { doubt, ..Self::client(position, hosts, ports, credentials) });
        }
        let role = Role::Root(Acceptor::open(hosts.is_none(), &ports, credentials.clone())?);
        Ok(Self { position, one_machine: hosts.is_none(), credentials, role, doubt })
    }

    /// Rank 0's part in a rendezvous on any free port, which it must then tell the others.
    pub fn open(
        position: Position,
        one_machine: bool,
        secret: Secret,
        options: &Options,
    ) -> Result<(Self, u16)> {
        let credentials = Credentials::new("", secret);
        let acceptor = Acceptor::open(one_machine, &own_ports(options), credentials.clone())?;
        let port = acceptor.port;
        Ok((
            Self { position, one_machine, credentials, role: Role::Root(acceptor), doubt: None },
            port,
        ))
    }

    /// The others' part in such a rendezvous. A job on one machine has no hosts.
    pub fn visit(
        position: Position,
        hosts: Option<Vec<String>>,
        port: u16,
        secret: Secret,
    ) -> Self {
        Self::client(position, hosts, vec![port], Credentials::new("", secret))
    }

    fn client(
        position: Position,
        hosts: Option<Vec<String>>,
        ports: Vec<u16>,
        credentials: Credentials,
    ) -> Self {
        let one_machine = hosts.is_none();
        let hosts = hosts.unwrap_or_else(|| vec!["127.0.0.1".into()]);
        Self {
            position,
            one_machine,
            credentials,
            role: Role::Client { hosts, ports },
            doubt: None,
        }
    }
}

/// Waits until every rank is connected to every other.
pub(crate) fn attach(rendezvous: Rendezvous, options: &Options) -> Result<Mesh> {
    let Rendezvous { position, one_machine, credentials, role, doubt } = rendezvous;
    // A misspelt interface is an error even where loopback makes it needless.
    let chosen = options.interface.as_deref().map(interface_address).transpose()?;
    let member = Member {
        position,
        one_machine,
        credentials,
        ip: chosen.filter(|_| !one_machine),
        doubt,
        options,
    };
    match role {
        Role::Root(acceptor) => root::run(&member, acceptor),
        Role::Client { hosts, ports } => client::run(&member, &hosts, &ports),
    }
}

/// A rank at the rendezvous.
struct Member<'a> {
    position: Position,
    one_machine: bool,
    credentials: Credentials,
    /// The address that the user wants this rank's data on.
    ip: Option<IpAddr>,
    doubt: Option<&'static str>,
    options: &'a Options,
}

impl Member<'_> {
    /// What this rank waits for in its first exchange, with a likely reason why that is in vain.
    fn with_doubt(&self, awaited: String) -> String {
        self.doubt.iter().fold(awaited, |awaited, doubt| format!("{awaited}. {doubt}"))
    }

    /// This rank's own failure, as the others should hear it.
    fn sign(&self, error: &Error) -> String {
        format!("rank {} ({}): {error}", self.position.rank, crate::join::host_name())
    }
}

/// The addresses at which other machines might reach this one.
pub fn own_addresses(options: &Options) -> Result<Vec<String>> {
    if let Some(name) = &options.interface {
        return Ok(vec![interface_address(name)?.to_string()]);
    }
    let routable = interfaces()?.into_iter().filter(|i| !i.is_loopback() && !i.is_link_local());
    Ok(routable.map(|interface| interface.ip().to_string()).collect())
}

fn interface_address(name: &str) -> Result<IpAddr> {
    let all = interfaces()?;
    let named = all.iter().filter(|interface| interface.name == name);
    let best = named.min_by_key(|interface| (interface.is_link_local(), interface.ip().is_ipv6()));
    best.map(|interface| interface.ip()).ok_or_else(|| {
        let known: Vec<_> = all.iter().map(|i| format!("{} ({})", i.name, i.ip())).collect();
        Error::usage(format!("no interface '{name}' has an address. Try {}", known.join(", ")))
    })
}

fn interfaces() -> Result<Vec<if_addrs::Interface>> {
    if_addrs::get_if_addrs().or_cannot("list the network interfaces")
}

fn own_ports(options: &Options) -> Vec<u16> {
    options.ports.clone().unwrap_or(0..=0).collect()
}

fn describe_ports(ports: &[u16]) -> String {
    match ports {
        [first, .., last] => format!("ports {first}-{last}"),
        [] | [0] => "any port".into(),
        [port] => format!("port {port}"),
    }
}

/// "rank 1", "ranks 1, 4", or the first few of many.
fn describe_ranks(ranks: impl Iterator<Item = usize>) -> String {
    match &ranks.map(|rank| rank.to_string()).collect::<Vec<_>>()[..] {
        [one] => format!("rank {one}"),
        many if many.len() > 12 => {
            format!("ranks {} and {} more", many[..10].join(", "), many.len() - 10)
        }
        few => format!("ranks {}", few.join(", ")),
    }
}
