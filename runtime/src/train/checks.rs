//! Finds what would make a run useless though all its steps succeed.

use purine_core::{Result, autodiff};
use purine_data::Dataset;
use purine_ops::optim::Optimizer;

use crate::{
    Cancel, Metrics, Model,
    distribute::{Placement, Shards},
    model::Evaluator,
};

/// How many parameters a notice names.
const NAMED: usize = 8;
/// Sound weights are far smaller. Larger ones are only a reason to look closer.
const LARGE_WEIGHT: f32 = 1e4;
/// The samples of that look.
const PROBED: usize = 16;

/// A notice, if some parameters will never change though they are not frozen.
pub fn without_gradients(model: &Model, optimizer: &Optimizer) -> Result<Option<String>> {
    let is_free = |name: &String| !optimizer.freezes(name);
    let names: Vec<_> = model.parameter_names().into_iter().filter(is_free).collect();
    let mut graph = model.graph.clone();
    let parameters: Vec<_> = names.iter().filter_map(|name| graph.find(name)).collect();
    let gradients = autodiff::gradients(&mut graph, model.ports().loss()?, &parameters)?;
    let idle = names.iter().zip(gradients).filter(|(_, gradient)| gradient.is_none());
    let mut idle: Vec<_> = idle.map(|(name, _)| format!("`{name}`")).collect();
    if idle.len() > NAMED {
        let others = idle.split_off(NAMED).len();
        idle.push(format!("and {others} more"));
    }
    Ok((!idle.is_empty()).then(|| {
        format!(
            "no gradient reaches {}, so training leaves them unchanged. Freeze them if that is meant",
            idle.join(", ")
        )
    }))
}

/// The loss of the final weights on some training samples, if it is not finite. Each step checks
/// only the update before it, so nothing else checks the last.
pub fn final_loss_unless_finite(
    model: &Model,
    train: &Dataset,
    validation: Option<Metrics>,
) -> Result<Option<f64>> {
    let mut is_suspect = validation.is_some_and(|metrics| !metrics.loss.is_finite());
    for name in model.parameter_names() {
        is_suspect |= model.store.any(&name, is_large)?;
    }
    if !is_suspect {
        return Ok(None);
    }
    // A run is not lost for want of a look at it.
    let probed = model.alone().and_then(|model| model.evaluate(&train.head(PROBED)?));
    Ok(probed.ok().map(|metrics| metrics.loss).filter(|loss| !loss.is_finite()))
}

/// As [`final_loss_unless_finite`], for sharded weights. All ranks call this together.
pub fn final_loss_of_shards(
    model: &Model,
    train: &Dataset,
    validation: Option<Metrics>,
    placement: &Placement,
    shards: &Shards,
) -> Result<Option<f64>> {
    let job = &placement.job;
    let mut is_suspect = validation.is_some_and(|metrics| !metrics.loss.is_finite());
    for piece in shards.own_pieces() {
        is_suspect |= model.store.any(&piece.stored, is_large)?;
    }
    // The ranks can look only at samples that they all have.
    if !job.any(is_suspect)? || job.any(train.is_shard() || train.is_stand_in())? {
        return Ok(None);
    }
    let normalization = model.normalization.as_ref();
    let evaluator = train.head(PROBED).and_then(|head| {
        Evaluator::new(model, &head, normalization, placement.clone(), &Default::default())
    });
    let Ok(mut evaluator) = job.agree(evaluator) else { return Ok(None) };
    let probed = evaluator.run(&Cancel::new())?;
    Ok(probed.map(|measured| measured.metrics.loss).filter(|loss| !loss.is_finite()))
}

fn is_large(weight: f32) -> bool {
    weight.is_nan() || weight.abs() > LARGE_WEIGHT
}
