//! Gives a step something to do while its first layer's gradient is on the way.
//!
//! That gradient is made last and needed first, so its round trip would stall every step. The weight
//! gradients of the layers that follow it are therefore left to the end, and made in forward order. Each
//! then travels while the later ones are being made and the earlier layers begin the next step.

use std::collections::HashSet;

use purine_core::{BlobId, Graph, OpId, Result, Rewriter};

/// The layers that are considered in any case, whose activations then stay a little longer. Their work
/// must outlast a round trip behind a busy link's queues. On NIN, eight gain nothing over six.
const LAYERS: usize = 6;
/// Their bytes start late, so they may be this part of the model at most. A large layer is passed over.
const SHARE: f64 = 0.15;
/// A large first layer, such as an embedding, needs more: this many times its own size. Weight gradients
/// are a third of a step's work, and the round trip also waits behind the gradients that went before.
const COVER: f64 = 4.0;

/// A weight's gradient.
struct Gradient {
    elements: f64,
    /// The ops that make it and serve nothing else, in an order in which they can run.
    ops: Vec<OpId>,
}

/// `grads` are those of the parameters, in the order in which the forward pass needs these.
pub fn postpone_first_gradients(graph: &Graph, grads: &[BlobId]) -> Result<Graph> {
    let postponed = choose(graph, grads);
    let is_postponed: HashSet<_> = postponed.iter().copied().collect();
    let mut rewriter = Rewriter::new(graph)?;
    let others = graph.ops().filter(|op| !is_postponed.contains(op));
    others.chain(postponed).try_for_each(|op| rewriter.keep(op))?;
    rewriter.finish()
}

/// The ops to leave to the end, in their new order.
fn choose(graph: &Graph, grads: &[BlobId]) -> Vec<OpId> {
    let size = |&grad: &BlobId| graph[grad].ty.shape.elements(0).unwrap_or(0) as f64;
    let mut seen = HashSet::new();
    let weights = grads.iter().filter(|&&grad| graph[grad].ty.shape.len() > 1 && seen.insert(grad));
    let weights = weights.map(|grad| Gradient { elements: size(grad), ops: makers(graph, *grad) });

    let learned = follows_from_parameters(graph);
    let is_data = |blob: &BlobId| graph[*blob].ty.shape.has_batch() && !learned[blob.index()];
    let reads_data = |&op: &OpId| graph[op].inputs.iter().any(is_data);
    let (first, later): (Vec<_>, Vec<_>) =
        weights.partition(|grad| grad.ops.iter().any(reads_data));

    let cover = COVER * first.iter().map(|grad| grad.elements).sum::<f64>();
    let room = cover + SHARE * grads.iter().map(size).sum::<f64>();
    let mut taken = 0.0;
    let mut postponed = Vec::new();
    for (layer, grad) in (first.len()..).zip(later) {
        if layer >= LAYERS && taken >= cover {
            break;
        }
        if taken + grad.elements <= room {
            taken += grad.elements;
            postponed.extend(grad.ops);
        }
    }
    postponed
}

/// For each blob, by its index: whether it depends on a trainable state.
fn follows_from_parameters(graph: &Graph) -> Vec<bool> {
    let mut learned = vec![false; graph.node_count()];
    for (state, blob) in graph.states() {
        learned[blob.index()] = state.trainable;
    }
    for op in graph.ops() {
        let node = &graph[op];
        let is_learned = node.inputs.iter().any(|input| learned[input.index()]);
        node.outputs.iter().for_each(|output| learned[output.index()] = is_learned);
    }
    learned
}

/// The ops that make a gradient and serve nothing else, back to those that read samples.
fn makers(graph: &Graph, grad: BlobId) -> Vec<OpId> {
    let mut ops = Vec::new();
    // Each blob comes with the number of its readers that are among the ops.
    let mut blobs = vec![(grad, 0)];
    while let Some((blob, readers)) = blobs.pop() {
        let Some(op) = graph[blob].producer() else { continue };
        let node = &graph[op];
        let is_shared = node.outputs.len() > 1 || graph.consumers(blob).count() != readers;
        if is_shared || node.op.has_effect() {
            continue;
        }
        ops.push(op);
        if !graph.touches_samples(op) {
            blobs.extend(node.inputs.iter().map(|&input| (input, 1)));
        }
    }
    ops.sort();
    ops
}
