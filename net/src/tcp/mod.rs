//! The built-in transport: one thread that sleeps in an event loop, and a socket for each peer.

mod gauge;
mod kernel;
mod link;
#[cfg_attr(feature = "libuv", path = "poller/libuv.rs")]
#[cfg_attr(not(feature = "libuv"), path = "poller/mio.rs")]
mod poller;

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::endpoint::Endpoint;
use crate::error::Context;
use crate::protocol::{GRACE, Protocol};
use crate::scheduling::spawn_network_thread;
use crate::{Error, Result};
use link::Link;
use poller::Poller;

/// Bytes written, or read from one peer, before the thread looks for more urgent work.
const TURN: usize = 1 << 20;

/// Serves the endpoint over a connected socket for each peer, until the job ends.
pub(crate) fn start(
    endpoint: Arc<Endpoint>,
    streams: BTreeMap<usize, TcpStream>,
    timeout: Duration,
) -> Result<()> {
    spawn_network_thread(move || {
        let mut protocol = Protocol::new(endpoint.clone(), timeout);
        match Pump::new(&endpoint, streams).or_cannot("watch its sockets") {
            Ok(pump) => pump.serve(&mut protocol),
            Err(error) => _ = endpoint.fail(endpoint.blame(endpoint.rank, &format!(" {error}"))),
        }
        endpoint.end_with(protocol.abandon());
    })
}

struct Pump<'a> {
    endpoint: &'a Endpoint,
    /// Comes before the links, because it must stop watching sockets before they close.
    poller: Poller,
    links: BTreeMap<usize, Link>,
}

impl<'a> Pump<'a> {
    fn new(endpoint: &'a Endpoint, streams: BTreeMap<usize, TcpStream>) -> std::io::Result<Self> {
        let mut pump = Self { endpoint, poller: Poller::new()?, links: BTreeMap::new() };
        endpoint.attach(pump.poller.waker());
        for (peer, stream) in streams {
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            pump.links.insert(peer, Link::new(peer, pump.poller.add(peer, stream)?));
        }
        Ok(pump)
    }

    fn serve(mut self, protocol: &mut Protocol) {
        let endpoint = self.endpoint;
        let outcome = catch_unwind(AssertUnwindSafe(|| self.run(protocol))).unwrap_or_else(|_| {
            Err(endpoint.blame(endpoint.rank, " panicked on its network thread"))
        });
        if let Err(cause) = outcome {
            self.part(protocol, endpoint.fail(cause));
        }
    }

    fn run(&mut self, protocol: &mut Protocol) -> Result<()> {
        loop {
            protocol.take_requests()?;
            if protocol.tick()? {
                // Bytes below a socket's watermark wake nobody, but they are signs of life.
                self.links.values_mut().for_each(|link| link.readable = true);
            }
            for link in self.links.values_mut() {
                link.read(protocol, self.endpoint)?;
            }
            let has_more = self.write(protocol);
            self.endpoint.hand_back(protocol.take_done(), &Ok(()));
            if protocol.is_over() && !self.links.values().any(Link::has_backlog) {
                return Ok(());
            }
            let is_idle = !has_more && !self.links.values().any(|link| link.readable);
            let sleeps = is_idle && protocol.may_sleep();
            self.wait(if sleeps { protocol.until_tick() } else { Duration::ZERO })?;
        }
    }

    /// Writes the most urgent frames to the sockets that take them. Returns true if cut short.
    fn write(&mut self, protocol: &mut Protocol) -> bool {
        let mut written: usize = self.links.values_mut().map(|link| link.flush(protocol)).sum();
        while written < TURN {
            let peer = protocol.most_urgent(|to| self.links.get(&to).is_some_and(Link::has_room));
            let Some(link) = peer.and_then(|to| self.links.get_mut(&to)) else { return false };
            link.load(protocol);
            written += link.flush(protocol);
        }
        true
    }

    fn wait(&mut self, timeout: Duration) -> Result<()> {
        for (&peer, link) in &self.links {
            self.poller.watch(peer, link.is_listening(), link.has_backlog());
        }
        let waited = self.poller.wait(timeout, |peer, readable, writable| {
            if let Some(link) = self.links.get_mut(&peer) {
                link.readable |= readable;
                // The kernel wakes a writer only once half of its queue has gone. Filling the queue
                // while the thread is awake anyway puts that off.
                link.writable |= writable || readable;
            }
        });
        waited.map_err(|error| {
            self.endpoint.blame(self.endpoint.rank, &format!(" cannot poll: {error}"))
        })
    }

    /// Tells every peer the cause before hanging up, so that none takes this rank for the culprit.
    fn part(&mut self, protocol: &mut Protocol, cause: Error) {
        // The first attempt comes before callers hear, since they may then end the process.
        for link in self.links.values_mut() {
            link.load_last_words(protocol, &cause);
            link.part();
        }
        self.endpoint.hand_back(protocol.abandon(), &Err(cause));
        // Closing a socket with unread bytes resets it, and would discard those last words.
        let start = Instant::now();
        while let Some(left) = GRACE.checked_sub(start.elapsed()) {
            self.links.values_mut().for_each(Link::part);
            let mut awaited = self.links.iter().filter(|&(&peer, _)| !protocol.seems_lost(peer));
            let is_idle = !self.links.values().any(|link| link.readable);
            if !awaited.any(|(_, link)| link.is_listening())
                || self.wait(if is_idle { left } else { Duration::ZERO }).is_err()
            {
                break;
            }
        }
    }
}
