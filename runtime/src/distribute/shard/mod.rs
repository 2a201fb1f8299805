//! Sharded training. Each rank keeps only its own slices of the weights, and of the optimiser's state.
//!
//! The [`table`] says whose each slice is, and [`start`] gives the slices their first values. A step
//! is split as a replica's is. Each micro-batch then gets its own term of the [`gradients`]. The
//! [`schedule`] says before which ops a weight must be gathered, the [`exchange`] wires those gathers
//! and the reduce-scatters among the ops, and the [`owner`] updates the slices.

mod exchange;
mod gradients;
mod owner;
mod schedule;
mod start;
mod table;

use owner::Owner;
use purine_core::{Graph, Result, Rewriter, passes::prune, structural::Copy};
use purine_ops::{network::LOSS, optim::Optimizer};
pub use table::{Shards, is_sharded};

use super::{
    Holdings, Local, Placement, add_stop_flag, at_home, feeding, owner_site, split, sums::Sums,
    urgent_site,
};

/// As [`distribute`](super::distribute), for a placement that has these shards.
pub fn step<'a>(
    graph: &Graph,
    optimizer: Option<&Optimizer>,
    placement: &Placement,
    shards: &Shards,
) -> Result<Local<'a>> {
    let me = placement.job.me();
    let site = urgent_site(placement);
    let mut graph = without_exposed_state(graph)?;
    let training = optimizer.zip(graph.output(LOSS));
    if let Some((optimizer, loss)) = training {
        gradients::add(&mut graph, optimizer, loss, shards)?;
    }
    let graph = at_home(&prune(&graph)?, placement.home_of(me).into())?;
    let mut local = split(&graph, placement, me, true)?;
    if training.is_some() {
        local = gradients::by_micro_batch(&local, placement)?;
    }
    add_stop_flag(&mut local, &site)?;
    let sums = Sums::new(placement.mesh, &site);
    let local = feeding::feed_replicas(&graph, sums.expand(&prune(&local)?)?, placement)?;

    let mut rewriter = Rewriter::empty(&local);
    for blob in local.blobs().filter(|&blob| shards.index_of(&local, blob).is_none()) {
        rewriter.keep_source(blob)?;
    }
    let site = owner_site(placement);
    let terms = gradients::terms(&local, shards);
    let owner =
        |(optimizer, _)| Owner::new(&mut rewriter.new, optimizer, shards, &terms, &sums, &site);
    let mut owner = training.map(owner).transpose()?;
    let mut graph = exchange::wire(&local, rewriter, shards, &terms, owner.as_mut(), &site)?;
    graph.retain_outputs(|name| !gradients::is_term(name));
    let mut pieces = owner.map(|owner| owner.finish(&mut graph)).transpose()?.unwrap_or_default();
    pieces.extend(shards.own_pieces());
    let holdings =
        Holdings { pieces, replicas_differ: true, is_sharded: true, ..Holdings::default() };
    Ok(Local { graph, holdings, owners: None })
}

/// A weight that is itself an output, or the next value of another state, gets an op that reads it.
fn without_exposed_state(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    graph.ops().try_for_each(|op| rewriter.keep(op))?;
    rewriter.finish_with(|graph, blob, _| match graph[blob].state() {
        Some(_) => graph.apply(Copy, &[blob], &graph.site_of(blob)),
        None => Ok(blob),
    })
}
