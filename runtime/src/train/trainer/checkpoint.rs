//! Saves all that a run needs to go on to the same bits.

use std::collections::HashSet;

use purine_core::Result;
use purine_ops::passes::DRAWS;

use super::{Trainer, divergence::Symptom};
use crate::{distribute::Bound, train::Event};

impl Trainer<'_, '_> {
    /// Rank 0 gathers every shard, and saves only finite values.
    pub(super) fn save_checkpoint(&mut self) -> Result<()> {
        let step = self.progress.position.step;
        if !self.orders.writes || self.saved == Some(step) {
            return Ok(());
        }
        // A resumed run writes only the events that follow its checkpoint.
        self.reporter.write_events(self.folder.as_mut(), &mut self.fit);
        self.settle_rate()?;
        if self.progress.position.sample > 0 {
            self.gather_tallies()?;
        }
        if self.step.holdings.is_sharded {
            self.step.executor.release_arenas();
        }
        let model = self.model;
        let Bound { executor, holdings, .. } = &self.step;
        let held = holdings.gather(self.job, &model.store, |_| true)?;
        let unsound: Option<String> = self.job.broadcast(|| {
            let Some(folder) = &mut self.folder else { return Ok(None) };
            let pieces: HashSet<_> = holdings.pieces.iter().map(|piece| &*piece.stored).collect();
            let mut checkpoint = model.document(|name| {
                let used = model.has_weight(name)
                    || name == DRAWS
                    || executor.graph().find(name).is_some();
                used && !pieces.contains(name) && !held.contains_key(name)
            })?;
            checkpoint.tensors.extend(held);
            if let Some((name, _)) = checkpoint.tensors.iter().find(|(_, it)| !it.is_finite()) {
                return Ok(Some(name.clone()));
            }
            self.progress.save_in(&mut checkpoint)?;
            let path = folder.save_checkpoint(step, &checkpoint)?;
            self.fit.tell(Event::Checkpoint { step, path: &path });
            Ok(None)
        })?;
        if let Some(name) = unsound {
            let cause = format!("`{name}` became NaN or infinite by step {step}");
            return Err(self.explain(Symptom::after_step(step, cause)));
        }
        self.saved = Some(step);
        Ok(())
    }
}
