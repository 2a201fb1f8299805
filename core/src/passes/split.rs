//! The parts of a batch, and which ops can work on one part at a time.

use crate::{Batching, Error, Graph, OpId, Place, Result, Shape, Share};

/// Some samples of the batch, and the device that works on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// The samples.
    pub share: Share,
    /// The device, or `None` for each op's own.
    pub place: Option<Place>,
}

/// How an op treats samples, or `None` if it touches none. Fails if it needs the whole batch.
pub fn batching(graph: &Graph, op: OpId) -> Result<Option<Batching>> {
    let node = &graph[op];
    let shapes = || node.inputs.iter().chain(&node.outputs).map(|&blob| &graph[blob].ty.shape);
    if !graph.touches_samples(op) {
        return Ok(None);
    }
    let batching = node.op.batching(&graph.types(&node.inputs));
    let per_sample = batching == Batching::PerSample;
    let can_be_cut = |shape: &Shape| match shape.iter().filter(|dim| dim.has_batch()).count() {
        0 => true,
        1 => shape.leads_with_batch() || node.op.splits_on_any_axis(),
        _ => false,
    };
    let separable = batching != Batching::Mixes
        && shapes().all(can_be_cut)
        && node.outputs.iter().all(|&blob| graph[blob].ty.shape.has_batch() == per_sample);
    if !separable {
        let cause = "it mixes the samples of a batch";
        return Err(graph.blame(node, Error::input(cause)));
    }
    Ok(Some(batching))
}
