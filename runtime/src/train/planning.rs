//! Builds and plans the steps of a run.

use std::collections::HashSet;

use purine_core::{Error, ErrorKind, Result};
use purine_data::Dataset;
use purine_ops::{
    network::LOSS,
    optim::{Optimizer, STATE_PREFIX, Schedule},
};

use super::{Event, Fit, norms::Norms, probe::Probe, progress::Progress, start::Orders};
use crate::{
    Model,
    batch_norm::BatchNorms,
    distribute::{Bound, Placement, Trial},
    metric::{Measures, Request},
    model::training_graph,
};

/// Fails if a batch norm would have one value in each channel even in full batches, and tells of it
/// if that is so only for some of their parts.
pub fn check_batch_norms(
    model: &Model,
    train: &Dataset,
    placement: &Placement,
    fit: &mut Fit,
) -> Result<()> {
    let mut placement = placement.clone();
    placement.resize(placement.batch().min(train.len()));
    let parts = placement.job.ranks().flat_map(|rank| placement.parts(rank));
    let mut shares: Vec<_> = parts.map(|part| part.share.len).collect();
    if placement.parallel.sync_batch_norm {
        shares = vec![placement.batch()];
    }
    if !shares.contains(&1) {
        return Ok(());
    }
    let mut graph = model.graph.clone();
    graph.retain_outputs(|name| name == LOSS);
    let refusal = BatchNorms::of(&graph)?.lone_value(1, &train.largest_sizes());
    let Some(error) = refusal else { return Ok(()) };
    let error = error.followed_by(match placement.batch() {
        1 if train.len() == 1 => ". The training set has only one sample",
        1 => ". Use a batch size of at least 2",
        _ => ". Give each device and micro-batch at least 2 samples, or synchronise batch norm",
    });
    if shares.iter().all(|&samples| samples <= 1) {
        return Err(error);
    }
    fit.tell(Event::Notice(&format!("a part of each batch is a single sample. {error}")));
    Ok(())
}

/// The training step, how to read it, and the step for the norms if they are asked for.
pub struct Planned {
    pub step: Bound,
    pub measures: Measures,
    pub norms: Option<Norms>,
}

pub fn plan_training(
    model: &Model,
    train: &Dataset,
    progress: &Progress,
    placement: &Placement,
    orders: Orders,
    request: &Request,
) -> Result<Planned> {
    let recipe = &progress.recipe;
    let (mut optimizer, placement) = as_run(train, progress, placement);
    if orders.is_steered {
        optimizer.schedule = Schedule::fed();
    }
    let (graph, measures) = training_graph(model, train, recipe, request)?;
    let resources = (&model.machine, &model.store);
    let step = Bound::new(&graph, Some(&optimizer), &placement, resources, recipe.seed)?;
    // A checkpoint's whole optimiser state has now been dealt out to its owners.
    let graph = step.executor.graph();
    let held: HashSet<_> = step.holdings.pieces.iter().map(|piece| &*piece.stored).collect();
    let is_used = |name: &str| graph.find(name).is_some() || held.contains(name);
    model.store.forget(|name| name.starts_with(STATE_PREFIX) && !is_used(name));
    // A graph of their own keeps their loading out of the steps' times.
    let norms = |_| {
        let (graph, _) = training_graph(model, train, recipe, &Request::default())?;
        Norms::new(model, graph, (&optimizer, recipe.seed), &placement)
    };
    let norms = orders.norms_every.map(norms).transpose()?;
    Ok(Planned { step, measures, norms })
}

/// If an error is that the training step does not fit in memory, adds what would make it fit.
pub fn with_remedies(
    error: Error,
    model: &Model,
    train: &Dataset,
    progress: &Progress,
    placement: &Placement,
) -> Error {
    if error.kind() != ErrorKind::Memory {
        return error;
    }
    let step = training_graph(model, train, &progress.recipe, &Request::default());
    let Ok((graph, _)) = step else { return error };
    let (optimizer, placement) = as_run(train, progress, placement);
    let resources = (&model.machine, &model.store);
    Trial::new(&graph, Some(&optimizer), &placement, resources, train.largest_sizes())
        .explain(error)
}

/// The step that looks for values that are not finite.
pub fn plan_probe(
    model: &Model,
    train: &Dataset,
    progress: &Progress,
    placement: &Placement,
) -> Result<Probe> {
    let (optimizer, placement) = as_run(train, progress, placement);
    let (graph, _) = training_graph(model, train, &progress.recipe, &Request::default())?;
    Probe::new(model, graph, (&optimizer, progress.recipe.seed), &placement)
}

/// The optimiser with its schedule spread over the run, and the placement of a full batch.
fn as_run(train: &Dataset, progress: &Progress, placement: &Placement) -> (Optimizer, Placement) {
    let optimizer = progress.recipe.optimizer.clone().schedule(progress.schedule(train.len()));
    let mut placement = placement.clone();
    placement.resize(progress.batch().min(train.len()));
    (optimizer, placement)
}
