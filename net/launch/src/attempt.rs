//! Watches one start of a job until every rank has ended, and finds out who failed first.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use purine_net::Error;

use crate::Signal;
use crate::cluster::Cluster;
use crate::heartbeat::Stopwatch;
use crate::logs::Logs;
use crate::placement::Placement;
use crate::process::{Ending, Stop};
use crate::wire::{self, Report, Request};

/// How long a rank that another has blamed may take to end, and so to show how it failed.
const BLAMED_RANK_WAIT: Duration = Duration::from_secs(3);
/// Once a job has failed, a host that is silent for this long is taken for the cause.
const SILENCE_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Shells and `timeout` often deliver a signal twice.
const REPEATED_SIGNAL: Duration = Duration::from_secs(1);

pub(crate) enum Outcome {
    Finished,
    /// By this signal.
    Interrupted(usize),
    /// The cluster knows which hosts.
    HostsLost,
    Failed(Error),
}

pub(crate) struct Attempt<'a, 'b, 'c> {
    cluster: &'a mut Cluster<'b>,
    logs: &'a mut Logs<'c>,
    placement: &'a Placement,
    /// Whether the one process that runs is `mpirun`.
    is_mpi: bool,
    /// The host of each process that has not ended.
    running: BTreeMap<usize, usize>,
    /// In the order in which they were heard of, before any rank was told to stop.
    failures: Vec<(Option<usize>, Ending)>,
    has_lost_ranks: bool,
    /// Since the first failure or loss.
    trouble: Option<Stopwatch>,
    stopping: Option<(Stopwatch, Stop)>,
    interrupted: Option<(Stopwatch, usize)>,
}

impl<'a, 'b, 'c> Attempt<'a, 'b, 'c> {
    pub fn new(
        cluster: &'a mut Cluster<'b>,
        logs: &'a mut Logs<'c>,
        placement: &'a Placement,
        is_mpi: bool,
    ) -> Self {
        let running = if is_mpi { &[0] } else { &placement.rank_hosts[..] };
        let running = running.iter().copied().enumerate().collect();
        let (failures, has_lost_ranks, trouble, stopping, interrupted) = Default::default();
        logs.begin_attempt();
        Self {
            cluster,
            logs,
            placement,
            is_mpi,
            running,
            failures,
            has_lost_ranks,
            trouble,
            stopping,
            interrupted,
        }
    }

    pub fn watch(mut self, signal: &Signal) -> Outcome {
        while !self.running.is_empty() {
            let report = self.cluster.next();
            self.on_signal(signal.swap(0, Ordering::Relaxed));
            if let Some((_, report)) = report {
                self.take(report);
            }
            self.count_losses();
            self.stop_if_broken();
        }
        self.outcome()
    }

    pub fn take(&mut self, report: Report) {
        if self.is_mpi { self.on_mpirun_report(report) } else { self.on_report(report) }
    }

    pub fn outcome(&self) -> Outcome {
        match (&self.interrupted, self.culprit()) {
            (Some((_, signal)), _) => Outcome::Interrupted(*signal),
            _ if self.has_lost_ranks => Outcome::HostsLost,
            (_, Some(culprit)) => Outcome::Failed(self.describe_failure(culprit)),
            (_, None) => Outcome::Finished,
        }
    }

    fn on_signal(&mut self, signal: usize) {
        let since = self.interrupted.as_mut().map(|(watch, _)| watch.read());
        match (signal, since) {
            (0, _) => {}
            (_, None) => {
                self.interrupted = Some((Stopwatch::start(), signal));
                self.logs.notice(
                    "stopping the ranks, which may save first. Interrupt again to kill them",
                );
                self.stop(Stop::after_saving(signal));
            }
            (_, Some(since)) if since > REPEATED_SIGNAL => self.stop(Stop::NOW),
            _ => {}
        }
    }

    fn on_report(&mut self, report: Report) {
        let ranks = self.placement.rank_hosts.len();
        match report {
            Report::Output { rank, is_error, text } if rank < ranks => {
                self.logs.output(Some(rank), is_error, &text)
            }
            Report::Ended { rank, ending } if rank < ranks => {
                self.running.retain(|&running, _| self.is_mpi || running != rank);
                self.note_end(Some(rank), ending);
            }
            _ => {}
        }
    }

    fn on_mpirun_report(&mut self, report: Report) {
        match report {
            Report::Output { is_error, text, .. } => match wire::decode(&text) {
                Some(report) => self.on_report(report),
                None => self.logs.output(None, is_error, &text),
            },
            Report::Ended { ending, .. } => {
                self.running.clear();
                self.note_end(None, ending);
            }
            _ => {}
        }
    }

    fn note_end(&mut self, rank: Option<usize>, ending: Ending) {
        if ending != Ending::Status(0) && self.stopping.is_none() {
            self.failures.push((rank, ending));
            self.trouble.get_or_insert_with(Stopwatch::start);
        }
    }

    fn count_losses(&mut self) {
        let before = self.running.len();
        self.running.retain(|_, host| self.cluster.members[*host].loss.is_none());
        if self.running.len() < before {
            self.has_lost_ranks = true;
            self.trouble.get_or_insert_with(Stopwatch::start);
        }
    }

    fn stop_if_broken(&mut self) {
        if let Some((watch, stop)) = &mut self.stopping {
            if watch.read() > stop.grace + 2 * SILENCE_AFTER_FAILURE {
                for &host in self.running.values() {
                    self.cluster.lose(host, "a rank there cannot be killed".into());
                }
                self.count_losses();
            }
            return;
        }
        let Some(since) = self.trouble.as_mut().map(Stopwatch::read) else { return };
        let is_awaited = self.blamed().is_some_and(|rank| self.running.contains_key(&rank));
        if self.running.is_empty() || is_awaited && !self.has_lost_ranks && since < BLAMED_RANK_WAIT
        {
            return;
        }
        let cause = match self.culprit() {
            Some((rank, ending)) if !self.has_lost_ranks => {
                format!("{} {ending}", self.name(*rank))
            }
            _ => "a host is lost".into(),
        };
        self.logs.notice(&format!("{cause}, so the other ranks are being stopped"));
        self.stop(Stop::SOON);
    }

    fn stop(&mut self, stop: Stop) {
        self.cluster.timeout = self.cluster.timeout.min(SILENCE_AFTER_FAILURE);
        self.cluster
            .present()
            .into_iter()
            .for_each(|host| self.cluster.send(host, Request::Stop(stop)));
        self.stopping.get_or_insert((Stopwatch::start(), stop));
    }

    /// The rank that the first to fail names in its last line. Ranks notice a peer's death at once,
    /// so a bystander's end is often heard of before the cause's.
    fn blamed(&self) -> Option<usize> {
        let lines = self.logs.last_lines(self.failures.first()?.0);
        let words: Vec<_> = lines.last()?.split(' ').collect();
        words.windows(3).filter(|words| words[2].starts_with('(')).find_map(|words| {
            match (words[0], words[1].parse::<u32>().ok()? as usize) {
                ("rank", rank) => Some(rank),
                ("server", server) => Some(self.placement.workers + server),
                _ => None,
            }
        })
    }

    fn culprit(&self) -> Option<&(Option<usize>, Ending)> {
        let blamed =
            self.blamed().and_then(|rank| self.failures.iter().find(|f| f.0 == Some(rank)));
        blamed.or(self.failures.first())
    }

    fn name(&self, rank: Option<usize>) -> String {
        rank.map_or("mpirun".into(), |rank| self.placement.name(rank))
    }

    /// Status 2 means bad input, which no restart would mend.
    fn describe_failure(&self, (rank, ending): &(Option<usize>, Ending)) -> Error {
        let mut text = format!("{} {ending}", self.name(*rank));
        let lines = self.logs.last_lines(*rank);
        if !lines.is_empty() {
            let (path, lines) = (self.logs.path(*rank), lines.join("\n    "));
            text += &format!(". Its log, {}, ends with:\n    {lines}", path.display());
        }
        match ending {
            Ending::Status(2) | Ending::NeverStarted(_) => Error::usage(text),
            _ => Error::failed(text),
        }
    }
}
