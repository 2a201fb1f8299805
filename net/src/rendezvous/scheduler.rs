//! What comes before the rendezvous under MXNet's launcher, whose processes know only their roles.
//!
//! Each applies to the scheduler, which hands out the ranks when all are there. Rank 0 then opens an
//! ordinary rendezvous, and the scheduler passes its address on and attends as the last rank.

use std::collections::BTreeSet;
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::thread::sleep;

use serde::{Deserialize, Serialize};

use super::acceptor::Acceptor;
use super::call::Call;
use super::handshake::{Credentials, Refusal};
use super::message::Message;
use super::{PAUSE, Rendezvous, Secret, interface_address, interfaces};
use crate::deadline::Deadline;
use crate::dmlc::Dmlc;
use crate::environment::Position;
use crate::error::Context;
use crate::join::host_name;
use crate::roles::{Role, Roles};
use crate::{Error, Options, Result};

#[derive(Serialize, Deserialize)]
pub(super) struct Application {
    role: Role,
    /// What it takes the job to be.
    #[serde(rename = "cast")]
    roles: Roles,
    host: String,
    task: Option<usize>,
}

impl Dmlc {
    /// The options, with the network that the variables choose unless the caller has chosen one.
    pub fn options(&self, options: &Options) -> Result<Options> {
        let mut options = options.clone();
        options.interface = options.interface.or(self.interface.clone());
        if let (None, Some(name)) = (&options.interface, &self.node_host) {
            // A name that stands for loopback, or for a router's address, says nothing of use.
            let addresses: Vec<_> = (&**name, 0).to_socket_addrs().into_iter().flatten().collect();
            let has_address = |ip| addresses.iter().any(|address| address.ip() == ip);
            let found = interfaces()?.into_iter().find(|i| !i.is_loopback() && has_address(i.ip()));
            options.interface = found.map(|interface| interface.name);
        }
        Ok(options)
    }

    /// Gets a rank, and learns where the ranks meet.
    pub fn rendezvous(&self, secret: Secret, options: &Options) -> Result<Rendezvous> {
        let credentials = self.credentials(secret.clone());
        if self.role != Role::Scheduler {
            return self.apply(&credentials, secret, options);
        }
        let acceptor = Acceptor::open(self.is_on_one_machine(), &[self.port], credentials)
            .map_err(|error| {
                Error::failed(format!(
                    "{error}. If another job is there, choose another DMLC_PS_ROOT_PORT"
                ))
            })?;
        self.schedule(acceptor, secret, options)
    }

    /// What admits a connection to the scheduler.
    pub(super) fn credentials(&self, secret: Secret) -> Credentials {
        Credentials::new(&format!("dmlc {}", self.port), secret)
    }

    /// The scheduler's part, once its port is open.
    pub(super) fn schedule(
        &self,
        acceptor: Acceptor,
        secret: Secret,
        options: &Options,
    ) -> Result<Rendezvous> {
        let (applicants, refusals) = Default::default();
        let mut scheduler =
            Scheduler { roles: self.roles, options, acceptor, applicants, refusals };
        let (ip, port) = scheduler.run().inspect_err(|error| {
            scheduler
                .announce(&Message::Failed(format!("the scheduler ({}): {error}", host_name())));
        })?;
        Ok(self.visit(self.roles.server_ranks().end, ip, port, secret))
    }

    fn apply(
        &self,
        credentials: &Credentials,
        secret: Secret,
        options: &Options,
    ) -> Result<Rendezvous> {
        let line = self.call(credentials, options)?;
        let Self { role, roles, task, .. } = *self;
        let lost = || Error::failed(format!("the scheduler ({}) died during start-up", self.host));
        let tell = |message: Message| message.write(&line).map_err(|_| lost());
        let hear = || {
            let mut deadline = Deadline::extended(options);
            loop {
                match Message::poll(&line).map_err(|_| lost())? {
                    Some(Message::Notice(text)) => {
                        options.notify(&format!("the scheduler is {text}"))
                    }
                    Some(Message::Failed(cause)) => return Err(Error::failed(cause)),
                    Some(message) => return Ok(message),
                    None => _ = deadline.wait_for(|| "the scheduler to hand out ranks".into())?,
                }
                sleep(PAUSE);
            }
        };
        tell(Message::Apply(Application { role, roles, host: host_name(), task }))?;
        let Message::Rank(rank) = hear()? else { return Err(lost()) };
        if roles.role(rank) != role {
            let cause = format!("the scheduler gave it rank {rank}, which does not fit its role");
            return Err(Error::failed(cause));
        }
        if rank > 0 {
            let Message::RootAddress { ip, port } = hear()? else { return Err(lost()) };
            return Ok(self.visit(rank, ip, port, secret));
        }
        let open = || {
            let ip = match &options.interface {
                Some(name) => interface_address(name)?,
                None => line.local_addr().or_cannot("keep the connection to the scheduler")?.ip(),
            };
            let (rendezvous, port) =
                Rendezvous::open(self.position(0), self.is_on_one_machine(), secret, options)?;
            tell(Message::RootAddress { ip: Some(ip).filter(|ip| !ip.is_loopback()), port })?;
            Ok(rendezvous)
        };
        open().inspect_err(|error: &Error| _ = tell(Message::Failed(format!("rank 0: {error}"))))
    }

    fn call(&self, credentials: &Credentials, options: &Options) -> Result<TcpStream> {
        let host = if self.is_on_one_machine() { "127.0.0.1" } else { &self.host };
        let mut call =
            Call::start("the scheduler".into(), &[host.into()], &[self.port], credentials)?;
        call.variables = "DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT";
        let mut deadline = Deadline::new(options);
        loop {
            if let Some(line) = call.poll()? {
                return Ok(line);
            }
            deadline.wait_for(|| call.describe())?;
            sleep(PAUSE);
        }
    }

    fn visit(&self, rank: usize, ip: Option<IpAddr>, port: u16, secret: Secret) -> Rendezvous {
        let host = ip.map_or_else(|| self.host.clone(), |ip| ip.to_string());
        let hosts = (!self.is_on_one_machine()).then(|| vec![host]);
        Rendezvous::visit(self.position(rank), hosts, port, secret)
    }

    fn position(&self, rank: usize) -> Position {
        Position { rank, size: self.roles.server_ranks().end + 1 }
    }

    fn is_on_one_machine(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

struct Scheduler<'a> {
    roles: Roles,
    options: &'a Options,
    acceptor: Acceptor,
    applicants: Vec<(TcpStream, Application)>,
    /// Callers that were turned away: a likely reason for one to be missing.
    refusals: BTreeSet<String>,
}

impl Scheduler<'_> {
    /// Gives everyone a rank, and gives the address of rank 0's rendezvous.
    fn run(&mut self) -> Result<(Option<IpAddr>, u16)> {
        let mut deadline = Deadline::new(self.options);
        while self.applicants.len() < self.roles.server_ranks().end {
            self.answer_door();
            self.read_lines()?;
            let notice = deadline.wait_for(|| self.describe_missing())?;
            notice.into_iter().for_each(|notice| self.announce(&Message::Notice(notice)));
            sleep(PAUSE);
        }
        // Rank 0 writes the run's files, which are best where the user started the job.
        let here = host_name();
        self.applicants
            .sort_by_cached_key(|(_, a)| (a.role, a.host != here, a.host.clone(), a.task));
        for (rank, (line, _)) in self.applicants.iter().enumerate() {
            _ = Message::Rank(rank).write(line);
        }
        let mut deadline = Deadline::new(self.options);
        loop {
            if let Some(Message::RootAddress { ip, port }) = self.read_lines()? {
                self.applicants.remove(0);
                self.announce(&Message::RootAddress { ip, port });
                return Ok((ip, port));
            }
            deadline.wait_for(|| "rank 0 to open its port".into())?;
            sleep(PAUSE);
        }
    }

    fn answer_door(&mut self) {
        for (from, caller) in self.acceptor.callers() {
            let why = match caller {
                Ok((line, Message::Apply(application))) => {
                    let Some(why) = self.objection(&application) else {
                        self.applicants.push((line, application));
                        continue;
                    };
                    _ = Message::Failed(format!("the scheduler refused this process: {why}"))
                        .write(&line);
                    why
                }
                Ok(_) | Err(Refusal::Io(_) | Refusal::Stranger) => continue,
                Err(refusal) => refusal.to_string(),
            };
            let refusal = format!("refused a caller from {from}: {why}");
            if self.refusals.len() < 4 && self.refusals.insert(refusal.clone()) {
                self.options.notify(&refusal);
            }
        }
    }

    fn objection(&self, Application { role, roles, .. }: &Application) -> Option<String> {
        let Roles { workers, servers } = self.roles;
        let ours = format!("DMLC_NUM_WORKER={workers} and DMLC_NUM_SERVER={servers}");
        if *roles != self.roles {
            let Roles { workers, servers } = roles;
            return Some(format!("the job has {ours}, but it has {workers} and {servers}"));
        }
        let role_name = format!("{role:?}").to_lowercase();
        (self.vacancies(*role) == 0).then(|| format!("it is one {role_name} too many for {ours}"))
    }

    fn vacancies(&self, role: Role) -> usize {
        let wanted = match role {
            Role::Worker => self.roles.workers,
            Role::Server => self.roles.servers,
            Role::Scheduler => 0,
        };
        wanted - self.applicants.iter().filter(|(_, other)| other.role == role).count()
    }

    fn describe_missing(&self) -> String {
        let parts = [
            (self.vacancies(Role::Worker), self.roles.workers, "workers"),
            (self.vacancies(Role::Server), self.roles.servers, "servers"),
        ];
        let parts = parts.iter().filter(|(missing, ..)| *missing > 0);
        let parts: Vec<_> = parts.map(|(few, all, who)| format!("{few} of {all} {who}")).collect();
        let hints: String = self.refusals.iter().map(|why| format!("; {why}")).collect();
        format!(
            "{} to call {}, port {}{hints}",
            parts.join(" and "),
            host_name(),
            self.acceptor.port
        )
    }

    /// The next message from any applicant.
    fn read_lines(&self) -> Result<Option<Message>> {
        for (line, Application { role, host, .. }) in &self.applicants {
            match Message::poll(line) {
                Ok(None) => {}
                Ok(Some(Message::Failed(cause))) => return Err(Error::failed(cause)),
                Ok(message) => return Ok(message),
                Err(_) => {
                    let role = format!("{role:?}").to_lowercase();
                    return Err(Error::failed(format!("a {role} on {host} died during start-up")));
                }
            }
        }
        Ok(None)
    }

    fn announce(&self, message: &Message) {
        self.applicants.iter().for_each(|(line, _)| _ = message.write(line));
    }
}
