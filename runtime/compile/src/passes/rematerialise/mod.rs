//! Trades time for memory, if the target asks for that: some activations are dropped after the
//! forward pass, and computed again when the backward pass first reads them.
//!
//! The pass repeats whole primitives after fusion. A repeat is thus the same kernel on the same
//! operands, dropout's counter and batch norm's statistics among them, and gives the same values.
//! No message is repeated, so each rank decides alone.
//!
//! `timeline` models the memory and the time of a step, and `choice` searches for what to drop.

mod choice;
mod timeline;

use std::collections::{HashMap, HashSet};

use purine_core::{BlobId, Graph, OpId, Place, Result, Rewriter, Share, Site, passes::prune};
use timeline::Timeline;

use crate::Target;

/// The graph with the repeats, each just before the first op that needs it.
pub fn trade_time_for_memory(graph: &Graph, target: &Target) -> Result<Graph> {
    if !target.recompute {
        return Ok(graph.clone());
    }
    let exposed = graph.exposed();
    let mut dropped: HashSet<BlobId> = HashSet::new();
    let mut repeats_before: HashMap<OpId, Vec<OpId>> = HashMap::new();
    for ops in backpropagating_parts(graph) {
        let timeline = Timeline::of(graph, &ops, &exposed);
        let is_dropped = choice::choose(&timeline);
        let activations = timeline.activations.iter().zip(&is_dropped);
        dropped.extend(activations.filter(|&(_, &is)| is).map(|(activation, _)| activation.blob));
        for repeat in timeline.repeats(&is_dropped) {
            repeats_before.entry(ops[repeat.before]).or_default().push(ops[repeat.task]);
        }
    }

    let mut rewriter = Rewriter::new(graph)?;
    for op in graph.ops() {
        for repeated in repeats_before.remove(&op).unwrap_or_default() {
            repeat(graph, &mut rewriter, repeated, &dropped)?;
        }
        rewriter.keep(op)?;
    }
    prune(&rewriter.finish()?)
}

/// The ops that work on each part of the batch at each place, if they include a backward pass.
fn backpropagating_parts(graph: &Graph) -> Vec<Vec<OpId>> {
    let mut parts: HashMap<(Place, Share), Vec<OpId>> = HashMap::new();
    for op in graph.ops().filter(|&op| graph.touches_samples(op)) {
        let site = &graph[op].site;
        parts.entry((site.place, site.share)).or_default().push(op);
    }
    parts.into_values().filter(|ops| ops.iter().any(|&op| graph[op].site.backward)).collect()
}

/// Wires an op once more. From here on, its dropped outputs are read from the repeat.
fn repeat(
    graph: &Graph,
    rewriter: &mut Rewriter,
    op: OpId,
    dropped: &HashSet<BlobId>,
) -> Result<()> {
    let node = &graph[op];
    let kept = node.outputs.iter().filter(|output| !dropped.contains(output));
    let kept: Vec<(BlobId, BlobId)> = kept.map(|&old| (old, rewriter.get(old))).collect();
    let site = Site { backward: true, ..node.site.clone() };
    rewriter.keep_at(op, &rewriter.inputs(op), &site)?;
    kept.into_iter().for_each(|(old, new)| rewriter.map(old, new));
    Ok(())
}
