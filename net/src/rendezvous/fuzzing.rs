//! Lets a fuzzer be the other end of a handshake, or a peer that has passed it.
//!
//! The fuzzer chooses no address: a rank only ever calls one listener of this module's, on loopback.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::acceptor::{Acceptor, listen};
use super::handshake::{Credentials, Refusal};
use super::message::Message;
use super::{PAUSE, Rendezvous, Secret, attach};
use crate::dmlc::Dmlc;
use crate::environment::Position;
use crate::error::Context;
use crate::roles::{Role, Roles};
use crate::{Error, Options, Result};

/// What stands for the job in the greeting that [`shake_hands`] expects.
pub const JOB: [u8; 32] = [7; 32];
const ROLES: Roles = Roles { workers: 1, servers: 1 };
/// How long a rank may go on after the last message.
const PATIENCE: Duration = PAUSE.saturating_mul(4);

/// It stays open, so that no other program can get its port while a rank may still call.
static LISTENER: LazyLock<Mutex<TcpListener>> =
    LazyLock::new(|| Mutex::new(listen(true, 0).expect("loopback has a free port")));

/// A connection that brings these bytes, and takes any.
struct Recording<'a>(&'a [u8]);

impl Read for Recording<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.0.read(room)
    }
}

impl Write for Recording<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Has a caller and a listener each hear these bytes from a peer that lacks the secret. The best that
/// they can do is to get as far as a wrong proof.
pub fn shake_hands(bytes: &[u8]) -> Result<()> {
    let mut credentials = Credentials::new("", Secret::fresh()?);
    credentials.job = JOB;
    let outcomes =
        [credentials.prove_first(Recording(bytes)), credentials.prove_second(Recording(bytes))];
    for outcome in outcomes {
        match outcome.expect_err("nobody is admitted without the secret") {
            Refusal::OtherSecret => {}
            refusal => return Err(Error::failed(refusal.to_string())),
        }
    }
    Ok(())
}

/// Reads the messages that follow a handshake, to the end.
pub fn read_messages(mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        Message::read(&mut bytes).or_cannot("read a message")?;
    }
    Ok(())
}

/// The part of the process that hears the fuzzer's messages.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    /// Rank 0 of two.
    Root,
    /// Rank 1 of two.
    Client,
    /// The scheduler of a job with one worker and one server.
    Scheduler,
    /// The server of that job.
    Applicant,
}

/// Has a real process of that part hear messages over TCP, given as one line of JSON each. Only a
/// line that is no message is an error, since the process may be stopped before it has an outcome.
pub fn meet(part: Part, lines: &[u8]) -> Result<()> {
    _ = play(part, parse(lines)?, PATIENCE);
    Ok(())
}

fn parse(lines: &[u8]) -> Result<Vec<Message>> {
    let messages = serde_json::Deserializer::from_slice(lines).into_iter();
    messages.map(|message| message.map_err(|error| Error::failed(error.to_string()))).collect()
}

/// The outcome of a process that is given the messages, and so much time after each wait begins.
fn play(part: Part, messages: Vec<Message>, patience: Duration) -> Result<()> {
    let listener = LISTENER.lock();
    let own_port = listener.local_addr().or_cannot("find the port")?.port();
    let secret = Secret::fresh()?;
    let options = &Options::default();
    let dmlc = |role, port| Dmlc {
        role,
        roles: ROLES,
        host: "localhost".into(),
        port,
        task: None,
        interface: None,
        node_host: None,
    };
    let mut credentials = Credentials::new("", secret.clone());
    thread::scope(|scope| {
        let (process, port) = match part {
            Part::Root => {
                let position = Position { rank: 0, size: 2 };
                let (rendezvous, port) = Rendezvous::open(position, true, secret, options)?;
                (scope.spawn(move || attach(rendezvous, options).map(drop)), Some(port))
            }
            Part::Client => {
                let position = Position { rank: 1, size: 2 };
                let rendezvous = Rendezvous::visit(position, None, own_port, secret);
                (scope.spawn(move || attach(rendezvous, options).map(drop)), None)
            }
            Part::Scheduler => {
                let acceptor = Acceptor::open(true, &[0], credentials.clone())?;
                let port = acceptor.port;
                let scheduler = dmlc(Role::Scheduler, port);
                let run = move || scheduler.schedule(acceptor, secret, options).map(check_seat);
                (scope.spawn(run), Some(port))
            }
            Part::Applicant => {
                let server = dmlc(Role::Server, own_port);
                credentials = server.credentials(secret.clone());
                (scope.spawn(move || server.rendezvous(secret, options).map(check_seat)), None)
            }
        };
        let mut peer = Peer {
            process: &process,
            listener: &listener,
            credentials,
            patience,
            lines: Vec::new(),
        };
        _ = match port {
            Some(port) => peer.call(port, messages),
            None => peer.answer(own_port, messages),
        };
        peer.wait_until(|_| false);
        options.cancel.store(true, Ordering::Relaxed);
        // Hanging up at once could reach the process before the cancellation does.
        peer.wait_until(|_| false);
        drop(peer);
        process.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Neither the scheduler nor a server can be a worker, or outside the job.
fn check_seat(rendezvous: Rendezvous) {
    let Position { rank, size } = rendezvous.position;
    assert!((ROLES.workers..size).contains(&rank), "it took rank {rank} of {size}");
}

/// All the other processes of the job.
struct Peer<'a, 'scope> {
    process: &'a ScopedJoinHandle<'scope, Result<()>>,
    listener: &'a TcpListener,
    credentials: Credentials,
    patience: Duration,
    /// Its connections to the process. Messages go by the first.
    lines: Vec<TcpStream>,
}

impl Peer<'_, '_> {
    /// Each message of a kind that opens a connection gets one of its own.
    fn call(&mut self, port: u16, messages: Vec<Message>) -> std::result::Result<(), Refusal> {
        for message in messages {
            if self.process.is_finished() {
                break;
            }
            let opens = matches!(
                message,
                Message::Apply(_) | Message::Register { .. } | Message::Link { .. }
            );
            if opens || self.lines.is_empty() {
                let line = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
                self.credentials.show(&line)?;
                message.write(&line)?;
                self.lines.push(line);
                // Any answer shows that the call has been seen to.
                self.wait_at_most(PATIENCE, Self::has_heard);
            } else {
                message.write(&self.lines[0])?;
            }
        }
        Ok(())
    }

    fn answer(&mut self, port: u16, messages: Vec<Message>) -> std::result::Result<(), Refusal> {
        self.wait_until(|peer| !peer.lines.is_empty());
        for mut message in messages {
            match &mut message {
                Message::Roster(roster) => {
                    roster.iter_mut().for_each(|listing| (listing.ip, listing.port) = (None, port));
                }
                Message::Go => self.wait_until(Self::has_heard),
                _ => {}
            }
            self.lines.first().map_or(Ok(()), |line| message.write(line))?;
        }
        Ok(())
    }

    fn has_heard(&self) -> bool {
        self.lines.first().is_some_and(|line| !matches!(Message::poll(line), Ok(None)))
    }

    fn wait_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        self.wait_at_most(self.patience, is_done);
    }

    /// Takes the process's calls meanwhile.
    fn wait_at_most(&mut self, longest: Duration, is_done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !is_done(self) && !self.process.is_finished() && start.elapsed() < longest {
            if let Ok((line, _)) = self.listener.accept()
                && self.credentials.check(&line).is_ok()
                && Message::read(&line).is_ok()
            {
                self.lines.push(line);
            }
            thread::sleep(PAUSE / 10);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(part: Part, lines: &str, patience: Duration) -> Result<()> {
        play(part, parse(lines.as_bytes()).unwrap(), patience)
    }

    fn application(role: &str) -> String {
        let roles = r#""cast":{"workers":1,"servers":1}"#;
        format!(r#"{{"Apply":{{"role":"{role}",{roles},"host":"a","task":null}}}}"#)
    }

    const ADDRESS: &str = r#"{"Venue":{"ip":null,"port":1}}"#;
    const LONG: Duration = Duration::from_secs(20);

    #[test]
    fn sound_messages_take_a_rank_that_calls_to_the_end() {
        let listing = r#"{"host":"a","ip":null,"port":1}"#;
        let roster = format!(r#"{{"Roster":[{listing},{listing}]}} "Go""#);
        outcome(Part::Client, &roster, LONG).unwrap();
        outcome(Part::Applicant, &format!(r#"{{"Seat":1}} {ADDRESS}"#), LONG).unwrap();
    }

    #[test]
    fn a_rank_that_does_not_fit_the_role_is_refused() {
        for rank in [0, 2, usize::MAX] {
            let lines = format!(r#"{{"Seat":{rank}}} {ADDRESS}"#);
            let error = outcome(Part::Applicant, &lines, LONG).unwrap_err();
            assert!(error.to_string().contains("does not fit"), "{error}");
        }
    }

    #[test]
    fn a_second_scheduler_takes_no_servers_place() {
        let lines = [application("Worker"), application("Scheduler"), ADDRESS.into()].join(" ");
        let error = outcome(Part::Scheduler, &lines, 10 * PATIENCE).unwrap_err();
        assert!(error.is_cancelled(), "{error}");
    }
}
