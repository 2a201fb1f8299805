//! Lets a fuzzer be a launcher or an agent. Nothing that it says starts a process, makes a call or
//! names a file. An error is a right answer, and a panic is not.

use std::path::Path;
use std::time::Duration;

use purine_net::{Error, Result};
use serde::de::DeserializeOwned;

use crate::agent::Ranks;
use crate::attempt::Attempt;
use crate::cluster::Cluster;
use crate::hostfile::Host;
use crate::logs::Logs;
use crate::placement::Placement;
use crate::wire::{self, Report, Request};
use crate::{Access, Event};

const RANKS: usize = 3;

fn decode_all<T: DeserializeOwned>(mut input: &[u8]) -> Result<Vec<T>> {
    let lines = std::iter::from_fn(|| wire::read_line(&mut input));
    lines
        .map(|line| wire::decode(&line).ok_or_else(|| Error::failed("a line is garbled")))
        .collect()
}

/// Has an agent without ranks decode its input, and obey the requests to stop.
pub fn hear_launcher(input: &[u8]) -> Result<()> {
    let mut ranks = Ranks::default();
    for request in decode_all(input)? {
        if let Request::Stop(stop) = request {
            ranks.stop(stop);
        }
    }
    Ok(())
}

/// Has the launcher of three ranks take an agent's output, and find out how the job went. It keeps
/// the ranks' logs in `folder`.
pub fn hear_agent(output: &[u8], is_mpi: bool, folder: &Path) -> Result<()> {
    let reports: Vec<Report> = decode_all(output)?;
    let (agent, ssh, signal) = Default::default();
    let access = Access { agent, ssh, timeout: Duration::MAX, signal };
    let mut cluster = Cluster::gather(&access, &[])?;
    let mut show = |event: Event| {
        if let Event::Output { rank: Some(rank), .. } = event {
            assert!(rank < RANKS, "there is no rank {rank}");
        }
    };
    let mut logs = Logs::open(Some(folder), &mut show)?;
    let placement = Placement::of([&Host::local(); RANKS], RANKS - 1);
    let mut attempt = Attempt::new(&mut cluster, &mut logs, &placement, is_mpi);
    reports.into_iter().for_each(|report| attempt.take(report));
    attempt.outcome();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_of_a_rank_that_is_not_in_the_job_makes_no_log() {
        let folder = tempfile::tempdir().unwrap();
        let line = |rank| {
            format!(r#"purine-agent:{{"Output":{{"rank":{rank},"is_error":true,"text":"a"}}}}"#)
        };
        hear_agent([line(2), line(3)].join("\n").as_bytes(), false, folder.path()).unwrap();
        let names = std::fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().file_name());
        assert_eq!(names.collect::<Vec<_>>(), ["rank-2.log"]);
    }

    #[test]
    fn an_endless_grace_does_not_overflow() {
        let grace = format!(r#"{{"secs":{},"nanos":999999999}}"#, u64::MAX);
        let line = format!("purine-agent:{{\"Stop\":{{\"signal\":15,\"grace\":{grace}}}}}\n");
        assert!(hear_launcher(line.repeat(2).as_bytes()).is_ok());
    }
}
