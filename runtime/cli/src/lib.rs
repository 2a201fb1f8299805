//! The two commands: arguments in, text out. Results go to standard output, all else to standard error.

mod answer;
mod args;
mod cluster;
mod data;
mod gpus;
mod import;
mod launch;
mod log;
mod log_file;
#[cfg(test)]
mod manual;
mod signals;
mod sizes;
mod source;
mod spelling;
mod steering;
mod tool;
mod train;

use std::{
    ffi::OsString,
    io::{self, Write},
    path::PathBuf,
};

use clap::Parser;
use purine::{Error, ErrorKind, Job, Result};

use crate::{
    args::{Mode, Run},
    signals::Signals,
};

/// `purine-run`. Returns the exit status.
pub fn purine_run(args: impl IntoIterator<Item = OsString>) -> u8 {
    command(args, |run: Run| {
        let (signals, job) = (Signals::install()?, run.cluster.join()?);
        if !job.is_worker() {
            // Ctrl-C reaches all processes, and the workers need their servers for a checkpoint.
            signals.defer();
            return job.serve().map(|()| 0);
        }
        match cluster::supervised(&job, || work(&run, &job, &signals)) {
            Ok(status) => job.finish().map(|()| status),
            Err(error) => {
                // Say it first: once any rank has ended, a launcher may kill this one.
                let status = report(&error);
                job.fail(&error);
                let _ = job.finish();
                Ok(status)
            }
        }
    })
}

fn work(run: &Run, job: &Job, signals: &Signals) -> Result<u8> {
    let mode = run.mode();
    job.compare("the mode", || Some(vec![mode.name().into()]))?;
    match mode {
        Mode::Evaluate => answer::evaluate(run, job).map(|()| 0),
        Mode::Predict | Mode::Feed if run.cluster.shard && job.size() > 1 => {
            job.agree(Err(Error::input(
                "rank 0 alone answers, with the whole model, so --shard is only for training and --eval",
            )))
        }
        Mode::Predict => job.broadcast(|| answer::predict(run)).map(|()| 0),
        Mode::Feed => job.broadcast(|| answer::feed(run)).map(|()| 0),
        Mode::Train | Mode::Benchmark => train::train(run, job, signals),
    }
}

/// `purine`. Returns the exit status.
pub fn purine(args: impl IntoIterator<Item = OsString>) -> u8 {
    let args: Vec<_> = args.into_iter().collect();
    let program = PathBuf::from(args.first().cloned().unwrap_or_default());
    command(args, |tool: tool::Tool| tool.run(&program))
}

fn command<A: Parser>(
    args: impl IntoIterator<Item = OsString>,
    run: impl FnOnce(A) -> Result<u8>,
) -> u8 {
    match A::try_parse_from(args).map(run) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => report(&error),
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code() as u8
        }
    }
}

/// Shows an error, and gives the exit status for it.
fn report(error: &Error) -> u8 {
    log::set_silent(false);
    log::say(&format!("error: {}", error.spelled(spelling::flag)));
    if matches!(error.kind(), ErrorKind::Input | ErrorKind::Memory) { 2 } else { 1 }
}

/// Writes a result to standard output. A reader that has had enough, such as `head`, is no failure.
fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failed(format_args!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}
