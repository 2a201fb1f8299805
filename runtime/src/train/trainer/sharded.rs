//! What a run does otherwise when its weights are sharded. The model's own weights are then out of
//! date until they are gathered, and lie in temporary files.

use purine_core::Result;
use purine_ops::optim::STATE_PREFIX;

use super::Trainer;
use crate::{model::Evaluator, train::average};

pub const VALIDATES_ALONE: &str = "each rank has validation samples of its own, so it holds all the \
    weights to measure them. Give all ranks the same arrays or files, and they stay sharded";

impl Trainer<'_, '_> {
    /// As [`with_final_weights`](Self::with_final_weights). The slices become their averages, and the
    /// model gets whole weights only if someone will use them.
    pub(super) fn with_final_shards<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        // Validation has an arena of its own, and rank 0 needs room for what it gathers.
        self.step.executor.release_arenas();
        average::swap_pieces(self.model, &self.step.holdings)?;
        let measures_alone = self.evaluator.as_ref().is_some_and(Evaluator::is_of_a_shard);
        if self.job.any(measures_alone || self.fit.lends_model())? {
            self.gather_weights(true)?;
        }
        let result = work(self);
        self.evaluator.iter_mut().for_each(Evaluator::release_arenas);
        average::swap_pieces(self.model, &self.step.holdings)?;
        result
    }

    /// Gives the model the weights that the run ends with, and lets the shards go.
    pub(super) fn end_sharding(&mut self) -> Result<()> {
        self.step.executor.release_arenas();
        average::swap_pieces(self.model, &self.step.holdings)?;
        let is_kept = self.job.any(!self.fit.discards_model)?;
        if is_kept || self.orders.writes {
            self.gather_weights(is_kept)?;
        }
        self.model.store.forget(|name| name.starts_with(STATE_PREFIX));
        Ok(())
    }

    /// Gives whole weights to rank 0's model, or to every rank's.
    fn gather_weights(&self, on_all_ranks: bool) -> Result<()> {
        let Self { model, job, step, .. } = self;
        let is_weight = |name: &str| model.has_weight(name);
        model.store.set(&step.holdings.join_pieces(job, is_weight, on_all_ranks)?)
    }
}
