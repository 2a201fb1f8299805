//! The moving average of the weights. It is the optimiser's state, so each owner keeps that of its
//! own slices, and checkpoints have it.

use std::collections::HashSet;

use purine_core::{Result, file::Tensors};
use purine_ops::{Recipe, optim::AVERAGE_PREFIX};

use crate::{
    Model,
    distribute::{Holdings, Shards},
};

/// Lets each average that the model lacks start from its weight, before the step is planned.
pub fn begin(model: &Model, recipe: &Recipe, shards: Option<&Shards>) -> Result<()> {
    let Recipe { optimizer, seed, .. } = recipe;
    if optimizer.ema.is_none() {
        return Ok(());
    }
    if let Some(shards) = shards {
        for piece in shards.own_pieces().filter(|piece| !optimizer.freezes(&piece.whole)) {
            let average = piece.of(&name_for(&piece.whole)).stored;
            if !model.store.has(&average) {
                let weight = model.store.value(&piece.stored)?;
                model.store.set(&weight.map(|it| (average, it)).into_iter().collect())?;
            }
        }
        return Ok(());
    }
    model.initialise(*seed)?;
    let lacks = |name: &String| !optimizer.freezes(name) && !model.store.has(&name_for(name));
    let names: HashSet<_> = model.parameter_names().into_iter().filter(lacks).collect();
    let weights = model.store.get(|name| names.contains(name))?.into_iter();
    model.store.set(&weights.map(|(name, weight)| (name_for(&name), weight)).collect())
}

fn name_for(parameter: &str) -> String {
    format!("{AVERAGE_PREFIX}{parameter}")
}

/// Puts the averages in the place of the model's weights, and gives the weights that were there. All
/// ranks call this together.
pub fn swap_in(model: &Model, holdings: &Holdings) -> Result<Tensors> {
    let names: HashSet<_> = model.parameter_names().iter().map(|name| name_for(name)).collect();
    let averages =
        holdings.true_values(&model.machine.job, &model.store, |name| names.contains(name))?;
    let as_weight = |(name, average): (String, _)| (name[AVERAGE_PREFIX.len()..].into(), average);
    let averages: Tensors = averages.into_iter().map(as_weight).collect();
    let own = model.store.get(|name| averages.contains_key(name))?;
    model.store.set(&averages)?;
    Ok(own)
}

/// Exchanges this rank's shards of the weights with their averages, if it keeps any.
pub fn swap_pieces(model: &Model, holdings: &Holdings) -> Result<()> {
    let store = &model.store;
    for piece in holdings.pieces.iter().filter(|piece| model.has_weight(&piece.whole)) {
        let name = piece.of(&name_for(&piece.whole)).stored;
        let Some(average) = store.value(&name)? else { continue };
        let Some(weight) = store.value(&piece.stored)? else { continue };
        store.set(&[(piece.stored.clone(), average), (name, weight)].into())?;
    }
    Ok(())
}
