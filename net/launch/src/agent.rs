//! The launcher's agent on one host: it receives files, and starts and stops that host's ranks.

use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use purine_net::internal::{Context, host_name};
use purine_net::{Error, Result};

use crate::doctor::Finding;
use crate::heartbeat::{Heartbeat, Silence, Stopwatch};
use crate::process::{self, Process, Stop, report};
use crate::wire::{self, BETWEEN_BEATS, Hello, Report, Request, Task, VERSION};
use crate::workdir::{self, Offer};
use crate::{Signal, TICK, probe};

/// How long the agent stays for killed ranks to go, and for their last reports to be taken.
const LINGER: Duration = Duration::from_secs(5);

/// Serves the launcher at the other end of standard input and output, until that hangs up, is silent
/// for `timeout`, or a signal comes. No rank is left running then. `examine` describes this machine.
pub fn serve(
    timeout: Option<Duration>,
    signal: &Signal,
    examine: fn() -> Vec<Finding>,
) -> Result<()> {
    process::adopt_descendants();
    report(&Report::Hello(hello()));
    let (heartbeat, (forward, requests)) = (Heartbeat::default(), mpsc::channel());
    let (input, mut silence) =
        (BufReader::new(heartbeat.watch(io::stdin())), Silence::of(&heartbeat));
    // Writing blocks once the link is cut, so only other threads write from here on.
    let handle_requests = move || {
        _ = handle_requests(input, &forward, examine)
            .inspect_err(|e| report(&Report::Failed(e.to_string())));
    };
    let beat = || {
        while wire::send(io::stdout().lock(), &Report::Beat).is_ok() {
            thread::sleep(BETWEEN_BEATS);
        }
    };
    thread::Builder::new().spawn(handle_requests).or_cannot("start a thread")?;
    thread::Builder::new().spawn(beat).or_cannot("start a thread")?;

    let mut ranks = Ranks::default();
    loop {
        match requests.recv_timeout(TICK) {
            Ok(Request::Start(tasks)) => tasks.iter().for_each(|task| ranks.start(task)),
            Ok(Request::Stop(stop)) => ranks.stop(stop),
            Err(RecvTimeoutError::Disconnected) => break,
            _ if timeout.is_some_and(|timeout| silence.length() > timeout) => break,
            _ => {}
        }
        match signal.swap(0, Ordering::Relaxed) {
            0 => ranks.poll(),
            // On Windows this is the Ctrl-C that the launcher has had too.
            process::SIGINT if cfg!(windows) => {}
            _ => break,
        }
    }
    ranks.stop(Stop::SOON);
    let mut watch = Stopwatch::start();
    while !ranks.are_gone() && watch.read() < Stop::SOON.grace + LINGER {
        thread::sleep(TICK);
        ranks.poll();
    }
    Ok(())
}

fn hello() -> Hello {
    let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let address =
        |at| connection.split(' ').nth(at)?.parse().ok().as_ref().map(IpAddr::to_canonical);
    Hello {
        version: VERSION.into(),
        host: host_name(),
        program: std::env::args_os().next().unwrap_or_default().to_string_lossy().into_owned(),
        ssh: address(0).zip(address(2)).map(Into::into),
    }
}

/// Answers the requests that need no rank, and forwards the others.
fn handle_requests(
    mut input: impl BufRead,
    forward: &Sender<Request>,
    examine: fn() -> Vec<Finding>,
) -> Result<()> {
    let mut offer = Offer::default();
    while let Some(line) = wire::read_line(&mut input) {
        let garbled =
            || Error::failed("the agent was not started by a launcher of its own version");
        report(&match wire::decode(&line).ok_or_else(garbled)? {
            Request::Beat => continue,
            Request::Enter { folder, chosen, witness } => {
                workdir::enter(&folder, chosen, &witness)?
            }
            Request::Offer(items) => {
                offer = Offer::consider(items)?;
                Report::Wanted(offer.wanted())
            }
            Request::Deliver => Report::Stored(offer.receive(&mut input)?),
            Request::Examine { names, listen } => {
                Report::Examined(probe::examine(examine(), &names, listen))
            }
            Request::Call { targets, measure } => {
                Report::Called(probe::call_all(&targets, measure))
            }
            request @ (Request::Start(_) | Request::Stop(_)) => {
                _ = forward.send(request);
                continue;
            }
        });
    }
    Ok(())
}

#[derive(Default)]
pub(crate) struct Ranks {
    running: Vec<Process>,
    reporters: Vec<JoinHandle<()>>,
    /// Since when the ranks have been told to stop, and how long they may take.
    stopping: Option<(Stopwatch, Duration)>,
}

impl Ranks {
    fn start(&mut self, task: &Task) {
        match (Process::start(task, true), task.rank) {
            (Ok(process), _) => self.running.push(process),
            (Err(ending), rank) => self.tell(move || Report::Ended { rank, ending }),
        }
    }

    /// Only the first request is passed on. A later one can shorten the wait.
    pub fn stop(&mut self, Stop { signal, grace }: Stop) {
        match &mut self.stopping {
            Some((watch, limit)) => *limit = (*limit).min(watch.read().saturating_add(grace)),
            None => {
                self.running.iter_mut().for_each(|process| process.signal(signal));
                self.stopping = Some((Stopwatch::start(), grace));
            }
        }
    }

    fn poll(&mut self) {
        let is_late = self.stopping.as_mut().is_some_and(|(watch, limit)| watch.read() >= *limit);
        for mut process in std::mem::take(&mut self.running) {
            if is_late {
                process.kill();
            }
            match process.ending() {
                None => self.running.push(process),
                Some(ending) => self.tell(move || {
                    process.drain();
                    Report::Ended { rank: process.rank, ending }
                }),
            }
        }
    }

    /// Without a thread to report on, the launcher must learn from the agent's end.
    fn tell(&mut self, news: impl FnOnce() -> Report + Send + 'static) {
        match thread::Builder::new().spawn(|| report(&news())) {
            Ok(reporter) => self.reporters.push(reporter),
            Err(error) => panic!("cannot start a thread: {error}"),
        }
    }

    fn are_gone(&self) -> bool {
        self.running.is_empty() && self.reporters.iter().all(JoinHandle::is_finished)
    }
}
