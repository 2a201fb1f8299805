//! Decides when the executor records its nodes: all along for a trace, and otherwise only in the
//! last few steps before the report is refreshed.

use std::time::Instant;

use purine_core::Result;

use super::timeline::{self, Bar};
use crate::{
    Job,
    executor::{Executor, MAX_SPANS},
};

/// The steps in the report's timeline: one to look at, and its neighbours, which it overlaps.
pub const WINDOW: u64 = 3;

pub struct Recorder {
    /// The steps that the run had before the executor's first.
    first_step: u64,
    /// The same moment on every rank.
    began: Instant,
    /// For a trace.
    kept: Option<Vec<Bar>>,
}

impl Recorder {
    pub fn start(job: &Job, executor: &Executor, first_step: u64, traces: bool) -> Result<Self> {
        executor.record(traces);
        Ok(Self { first_step, began: job.shared_epoch()?, kept: traces.then(Vec::new) })
    }

    /// This rank's nodes since the last call. All ranks call this together, between steps.
    pub fn collect(&mut self, job: &Job, executor: &Executor) -> Result<Vec<Bar>> {
        // Clocks drift apart by more than a message's flight within minutes.
        let now = job.shared_epoch()?;
        let elapsed = job.broadcast(|| Ok(now - self.began))?;
        self.began = now.checked_sub(elapsed).unwrap_or(self.began);
        let bars = timeline::take(executor, self.first_step, self.began);
        if let Some(kept) = &mut self.kept {
            kept.extend(bars.iter().take(MAX_SPANS - kept.len()).cloned());
        }
        executor.record(self.kept.as_ref().is_some_and(|kept| kept.len() < MAX_SPANS));
        Ok(bars)
    }

    /// All that was collected, if it was for a trace.
    pub fn take_trace(&mut self) -> Option<Vec<Bar>> {
        self.kept.take()
    }
}
