//! A stream runs in order, so an op that waits for another device would hold up all behind it. Such
//! ops are marked urgent, so they have a stream and memory of their own.

use std::collections::HashSet;

use purine_core::{BlobId, Graph, OpId, Result, Rewriter, Site, structural::Copy};

use crate::{
    collective::nccl::Nccl,
    gpu::{is_gpu, uses_gpus},
};

/// Marks what arrives on a GPU and touches no samples, and the ops without samples that follow from
/// it: sums of gradients, updates, and weights from another GPU. Those that need only state go first.
pub fn assign(graph: &Graph) -> Result<Graph> {
    if !uses_gpus(graph) {
        return Ok(graph.clone());
    }
    let mut urgent = vec![false; graph.node_count()];
    let mut early = vec![false; graph.node_count()];
    let nexts: HashSet<_> = graph.updates().iter().map(|update| update.next).collect();
    for op in graph.ops() {
        let node = &graph[op];
        let mut producers = node.inputs.iter().filter_map(|&input| graph[input].producer());
        let arrives = node.op.is::<Copy>() && graph[node.inputs[0]].place != node.site.place;
        let waits = match node.op.downcast::<Nccl>() {
            Some(launch) => launch.adds(),
            None => arrives || producers.any(|from| urgent[from.index()]),
        };
        urgent[op.index()] = is_gpu(node.site.place.device) && !graph.touches_samples(op) && waits;
        let at_hand = |&blob: &BlobId| {
            graph[blob].producer().map_or(graph[blob].state().is_some(), |from| early[from.index()])
        };
        early[op.index()] = urgent[op.index()]
            && !node.op.has_effect()
            && node.inputs.iter().all(at_hand)
            && !node.outputs.iter().any(|output| nexts.contains(output));
    }
    let (first, rest): (Vec<OpId>, Vec<_>) = graph.ops().partition(|op| early[op.index()]);
    let mut rewriter = Rewriter::new(graph)?;
    for op in first.into_iter().chain(rest) {
        let site = &graph[op].site;
        let urgent = if is_gpu(site.place.device) { urgent[op.index()] } else { site.urgent };
        rewriter.keep_at(op, &rewriter.inputs(op), &Site { urgent, ..site.clone() })?;
    }
    rewriter.finish()
}
