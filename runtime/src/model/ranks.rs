//! Brings the ranks of a job to the same model before they work on it. All make these calls together.

use purine_core::Result;
use purine_data::Dataset;
use purine_ops::optim::STATE_PREFIX;

use super::Model;
use crate::{
    distribute::{Shards, is_sharded, outline},
    store::Store,
};

/// Gives every rank what is in rank 0's store, with the starting values of weights that have none.
pub fn share_state(model: &Model, seed: u64) -> Result<()> {
    share(model, seed, |_| true)
}

/// As [`share_state`], but for what the model's options divide among the ranks.
pub fn share_unsharded_state(model: &Model, seed: u64) -> Result<()> {
    share(model, seed, |name| !model.shards(name))
}

fn share(model: &Model, seed: u64, wanted: impl Fn(&str) -> bool) -> Result<()> {
    let job = &model.machine.job;
    if job.size() == 1 {
        return Ok(());
    }
    job.broadcast(|| model.initialise_where(seed, &wanted))?;
    let is_sent = |name: &str| job.rank() == 0 && wanted(name) && !is_piece(name);
    model.store.set(&job.broadcast_tensors(model.store.get(is_sent)?)?)
}

/// Whether a state is one rank's stretch of a tensor, as a run that is resting has them.
fn is_piece(name: &str) -> bool {
    name.starts_with(STATE_PREFIX) && name.ends_with(']') && name.contains("..")
}

impl Model {
    /// Whether a name is that of a weight which the options divide among the ranks, or of the
    /// optimiser's state for one.
    pub(crate) fn shards(&self, name: &str) -> bool {
        let slot = name.strip_prefix(STATE_PREFIX).and_then(|rest| rest.split_once('.'));
        let weight = self.graph.find(name).or_else(|| self.graph.find(slot?.1));
        self.parallel.shard
            && self.machine.job.size() > 1
            && weight.is_some_and(|blob| is_sharded(&self.graph, blob))
    }

    /// A handle with a store of its own, in which this rank has only its shards of rank 0's weights.
    pub(super) fn with_shards(&self, shards: &Shards) -> Result<Self> {
        let store = Store::default();
        store
            .set(&self.store.get(|name| !self.shards(name) && !name.starts_with(STATE_PREFIX))?)?;
        let job = &self.machine.job;
        shards.deal_weights(job, &self.graph, [&self.store, &store], self.recipe.seed)?;
        Ok(Self { store: store.into(), ..self.share() })
    }
}

/// Compares the call that is being made, its data sets, the network and the way of spreading it
/// with rank 0's.
pub fn compare_with_rank_0(
    model: &Model,
    call: &str,
    sets: &[(&str, Option<&Dataset>)],
) -> Result<()> {
    let job = &model.machine.job;
    job.compare("the call", || Some(vec![format!("`{call}`")]))?;
    let sizes_vary = !model.graph.size_names().is_empty();
    sets.iter().try_for_each(|&(subject, set)| job.compare_data(subject, set, sizes_vary))?;
    job.compare("the network", || Some(outline(&model.graph)))?;
    job.compare("a parallel setting", || {
        let settings = serde_json::to_value(&model.parallel).ok()?;
        Some(settings.as_object()?.iter().map(|(key, value)| format!("{key} = {value}")).collect())
    })
}
