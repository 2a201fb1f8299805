//! Turns a logical graph into this rank's part of it. No rank builds the whole job's graph.
//!
//! The ranks form a [`mesh`] of replicas and stages. A replica's batch is split among its devices, and
//! its graph is cut into stages at the edges between its [`places`]. Collectives complete its [`sums`]
//! over samples, take its gradients in [`slices`] to their [`owners`], and bring the weights back.
//! Where NCCL is their [`carrier`], there are no owners, and each replica is a [`mirror`] of the others.
//! A replica that keeps no weights but its own slices is wired in [`shard`].

mod agreement;
mod carrier;
mod config;
mod feeding;
mod holdings;
mod kv;
mod mesh;
mod mirror;
mod options;
mod owners;
mod placement;
mod places;
mod portion;
mod postpone;
mod remedies;
mod replica;
pub mod service;
mod shard;
mod slices;
mod split;
mod steps;
mod sums;
mod terms;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

pub use agreement::outline;
pub use carrier::Carrier;
pub use holdings::Holdings;
pub use kv::KvStore;
pub use mesh::Mesh;
use mirror::Gradient;
pub use options::{Parallel, Updates, Wire, Worker};
use owners::Owners;
pub use placement::{MAX_BATCH, Placement, PlacementRequest};
pub use places::{localize, move_layers, on_one_rank, stages_of};
use purine_compile::{
    collective::{codec, nccl, splice},
    message::Message,
};
use purine_core::{
    BlobId, BlobType, Graph, Place, Rank, Result, Shape, Site, Update,
    passes::{prune, relocate},
    structural::{Constant, Copy},
};
use purine_ops::{network::LOSS, optim::Optimizer, registry::register};
pub use remedies::Trial;
pub use replica::replica_of;
pub use shard::{Shards, is_sharded};
use split::split;
pub use steps::{Bound, Cue, Steps};
use sums::{SumOverRanks, Sums, own_term};

/// The input by which a rank asks to stop, and the last output, which says how many have asked.
const STOP: &str = "purine.stop";
/// Gradients are outputs under this prefix until their exchange is wired, so that passes keep them.
const GRADIENT: &str = "purine.gradient.";

/// This rank's part of a step.
pub struct Local<'a> {
    pub graph: Graph,
    holdings: Holdings,
    /// If the step trains replicas.
    owners: Option<Owners<'a>>,
}

/// Makes the ops of this module known.
pub fn register_ops() -> Result<()> {
    register::<Message>()?;
    register::<nccl::Nccl>()?;
    register::<splice::Splice>()?;
    register::<codec::Encode>()?;
    register::<codec::Decode>()
}

/// This rank's part of a step that loads its own samples and whose outputs are single numbers, which
/// every rank gets. With an optimiser, the step also lowers its loss.
pub fn distribute<'a>(
    graph: &Graph,
    optimizer: Option<&'a Optimizer>,
    placement: &'a Placement,
) -> Result<Local<'a>> {
    register_ops()?;
    let local = match &placement.shards {
        Some(shards) => shard::step(graph, optimizer, placement, shards)?,
        None => with_whole_weights(graph, optimizer, placement)?,
    };
    Ok(Local { graph: nccl::lower(local.graph, placement.carrier.clique())?, ..local })
}

/// As [`distribute`], for a placement without shards.
fn with_whole_weights<'a>(
    graph: &Graph,
    optimizer: Option<&'a Optimizer>,
    placement: &'a Placement,
) -> Result<Local<'a>> {
    let mesh = placement.mesh;
    let me = placement.job.me();
    let mut graph = graph.clone();
    let mut parameters = Vec::new();
    if let (Some(optimizer), Some(loss)) = (optimizer, graph.output(LOSS)) {
        if mesh.replicas > 1 {
            parameters = add_gradients(&mut graph, optimizer, loss, mesh.stage())?;
        } else {
            add_updates(&mut graph, optimizer, loss)?;
        }
    }
    let home = placement.home_of(mesh.first_of(me)).into();
    let whole = at_home(&graph, home)?;
    let graph = prune(&whole)?;
    let in_step = optimizer.is_none() || !placement.is_asynchronous();
    let mut replica = split(&graph, placement, me, mesh.replicas > 1 && in_step)?;
    if placement.job.size() == 1 {
        return Ok(Local { graph: replica, holdings: Holdings::default(), owners: None });
    }

    let site = urgent_site(placement);
    let mut complete = keep_own_terms(&mut replica)?;
    let mut local = own_stage(&replica, mesh, &site)?;
    let mut holdings = Holdings { replicas_differ: mesh.stages > 1, ..Holdings::default() };
    if mesh.stages > 1 && mesh.replica() == 0 {
        let owned: HashSet<_> = parameters.iter().map(|(name, _)| name).collect();
        let states = local.states().map(|(state, _)| &state.name);
        holdings.tensors = states.filter(|name| !owned.contains(name)).cloned().collect();
    }
    if in_step {
        add_stop_flag(&mut local, &site)?;
    }
    let sums = Sums::new(mesh, &site);
    let mut local = feeding::feed_replicas(&graph, sums.expand(&local)?, placement)?;
    let Some(optimizer) = optimizer.filter(|_| mesh.replicas > 1) else {
        return Ok(Local { graph: local, holdings, owners: None });
    };

    if placement.carrier.clique().is_some() {
        let blobs = take_gradients(&mut local, &HashSet::new(), &site)?;
        let gradients = parameters.iter().zip(blobs).map(|((parameter, _), blob)| {
            let is_complete = complete.contains(&format!("{GRADIENT}{parameter}"));
            Gradient { parameter, blob, is_complete }
        });
        let gradients: Vec<_> = gradients.collect();
        let local = mirror::wire(&whole, &local, &gradients, optimizer, placement, &sums)?;
        if mesh.stages > 1 && mesh.replica() == 0 {
            holdings.tensors = local.states().map(|(state, _)| state.name.clone()).collect();
        }
        return Ok(Local { graph: local, holdings, owners: None });
    }

    // Postponing keeps activations that both of these options are meant to free.
    if placement.parallel.micro_batches == 1 && !placement.parallel.recompute {
        local = postpone::postpone_first_gradients(&local, &gradients(&local))?;
    }
    // Of a gradient that is the same everywhere, the first replica speaks for all.
    complete.retain(|_| in_step && mesh.replica() > 0);
    let grads = take_gradients(&mut local, &complete, &site)?;
    let own_samples = placement.parts(me).iter().map(|part| part.share.len).sum();
    let samples = if in_step { placement.batch() } else { own_samples };
    let owners = Owners::new(placement, optimizer, parameters, samples)?;
    if owners.are_services {
        owners.wire_served(&mut local, &grads)?;
    } else {
        holdings.pieces = owners.wire(&mut local, &grads, &sums)?;
    }
    holdings.tensors.extend(owners::residuals(&local));
    holdings.replicas_differ |= !in_step || owners.down.is_some();
    Ok(Local { graph: local, holdings, owners: Some(owners) })
}

/// Lets a lone replica update each parameter where it lies.
fn add_updates(graph: &mut Graph, optimizer: &Optimizer, loss: BlobId) -> Result<()> {
    for (state, next) in optimizer.wire_minimize(graph, loss)? {
        graph.add_update(Update { state, next, required: true })?;
    }
    Ok(())
}

/// Makes each gradient an output, in the order in which the forward pass needs the parameters. Gives
/// the names and types of those of one stage.
fn add_gradients(
    graph: &mut Graph,
    optimizer: &Optimizer,
    loss: BlobId,
    stage: Rank,
) -> Result<Vec<(String, BlobType)>> {
    let mut pairs = optimizer.wire_gradients(graph, loss)?;
    pairs.sort_by_cached_key(|&(parameter, _)| graph.consumers(parameter).min());
    let mut parameters = Vec::new();
    for (parameter, grad) in pairs {
        let name = graph.label(parameter).to_owned();
        let place = graph[parameter].place;
        let mut grad = grad;
        if graph[grad].place.rank != place.rank {
            grad = graph.apply(Copy, &[grad], &graph.site_of(grad).on(place))?;
        }
        graph.add_output(&format!("{GRADIENT}{name}"), grad)?;
        if place.rank == stage {
            parameters.push((name, graph[parameter].ty.clone()));
        }
    }
    Ok(parameters)
}

/// Owners sum the gradients, so each output for one becomes this replica's term of it. Gives the
/// outputs that are no plain sums, as with a penalty on the weights, and so the same everywhere.
fn keep_own_terms(graph: &mut Graph) -> Result<HashSet<String>> {
    let mut complete = HashSet::new();
    let outputs = graph.outputs().to_vec();
    graph.retain_outputs(|name| !name.starts_with(GRADIENT));
    for (name, grad) in outputs.into_iter().filter(|(name, _)| name.starts_with(GRADIENT)) {
        let term = own_term(graph, grad)?;
        graph.add_output(&name, term.unwrap_or(grad))?;
        if term.is_none() {
            complete.insert(name);
        }
    }
    Ok(complete)
}

/// Removes the outputs for the gradients, and gives their blobs. Zeros stand for those that are
/// `left_out`.
fn take_gradients(
    graph: &mut Graph,
    left_out: &HashSet<String>,
    site: &Site,
) -> Result<Vec<BlobId>> {
    let outputs = graph.outputs().to_vec();
    graph.retain_outputs(|name| !name.starts_with(GRADIENT));
    let term = |(name, grad): (String, BlobId)| {
        if left_out.contains(&name) {
            graph.apply(Constant::new(0.0, &graph[grad].ty), &[], site)
        } else {
            Ok(grad)
        }
    };
    outputs.into_iter().filter(|(name, _)| name.starts_with(GRADIENT)).map(term).collect()
}

/// This rank's stage of its replica. Each output but the gradients is made on one stage, and reaches
/// the others as a sum to which they add nothing.
fn own_stage(replica: &Graph, mesh: Mesh, site: &Site) -> Result<Graph> {
    let replica = prune(replica)?;
    if mesh.stages == 1 {
        return Ok(replica);
    }
    let mut local = localize(&replica, mesh)?;
    let mine: HashMap<_, _> = local.outputs().iter().cloned().collect();
    local.retain_outputs(|name| name.starts_with(GRADIENT));
    let shared = replica.outputs().iter().filter(|(name, _)| !name.starts_with(GRADIENT));
    for (index, (name, blob)) in shared.enumerate() {
        let term = match mine.get(name) {
            Some(&term) => term,
            None => local.apply(Constant::new(0.0, &replica[*blob].ty), &[], site)?,
        };
        let total = local.apply(SumOverRanks::of_output(index), &[term], site)?;
        local.add_output(name, total)?;
    }
    Ok(local)
}

fn gradients(graph: &Graph) -> Vec<BlobId> {
    let outputs = graph.outputs().iter().filter(|(name, _)| name.starts_with(GRADIENT));
    outputs.map(|&(_, grad)| grad).collect()
}

/// Where this rank's urgent ops run.
fn urgent_site(placement: &Placement) -> Site {
    let place = Place::from(placement.home_of(placement.job.me())).host();
    Site { path: "optimizer".into(), place, urgent: true, ..Site::default() }
}

/// Where this rank keeps its slices and updates them: on its GPU, if it has one.
fn owner_site(placement: &Placement) -> Site {
    let site = urgent_site(placement);
    placement.own_gpu.map_or(site.clone(), |gpu| site.on(gpu.into()))
}

/// Moves whatever was given no place of its own.
pub fn at_home(graph: &Graph, home: Place) -> Result<Graph> {
    relocate(graph, |blob| {
        Some(graph[blob].place).filter(|&p| p != Place::default()).unwrap_or(home)
    })
}

fn add_stop_flag(graph: &mut Graph, site: &Site) -> Result<()> {
    let mine = graph.input(STOP, BlobType::f32(Shape::scalar()), site.place)?;
    let all = graph.apply(SumOverRanks::STOP, &[mine], site)?;
    graph.add_output(STOP, all)
}
