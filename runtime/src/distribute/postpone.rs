//! Gives a step something to do while its first layer's gradient is on the way.
//!
//! That gradient is made last and needed first, so its round trip would stall every step. The weight
//! gradients of the first few layers are therefore left to the end, and made in forward order. Each
//! then travels while the later ones are being made and the earlier layers begin the next step.

use purine_core::{BlobId, Graph, OpId, Result, Rewriter, structural::Add};

/// The layers that are considered, whose activations then stay a little longer. Their work must outlast
/// a round trip behind a busy link's queues. On NIN, eight gain nothing over six.
const LAYERS: usize = 6;
/// Their bytes start late, so they may be this part of the model at most. A large layer is passed over.
const SHARE: f64 = 0.15;

/// `grads` are those of the parameters, in the order in which the forward pass needs these.
pub fn postpone_first_gradients(graph: &Graph, grads: &[BlobId]) -> Result<Graph> {
    let size = |&grad: &BlobId| graph[grad].ty.shape.elements(0).unwrap_or(0) as f64;
    let mut room = SHARE * grads.iter().map(size).sum::<f64>();
    let weights = grads.iter().filter(|&&grad| graph[grad].ty.shape.len() > 1).take(LAYERS);
    let mut postponed: Vec<OpId> = Vec::new();
    for grad in weights {
        if size(grad) <= room {
            room -= size(grad);
            take(graph, *grad, 0, &mut postponed);
        }
    }
    let mut rewriter = Rewriter::new(graph)?;
    let others = graph.ops().filter(|op| !postponed.contains(op));
    others.chain(postponed.iter().copied()).try_for_each(|op| rewriter.keep(op))?;
    rewriter.finish()
}

/// Lists the op that makes a blob, after those that make its terms, if it has only these readers.
fn take(graph: &Graph, blob: BlobId, readers: usize, ops: &mut Vec<OpId>) {
    let Some(op) = graph[blob].producer() else { return };
    let node = &graph[op];
    if node.outputs.len() == 1 && graph.consumers(blob).count() == readers && !ops.contains(&op) {
        if node.op.is::<Add>() {
            node.inputs.iter().for_each(|&term| take(graph, term, 1, ops));
        }
        ops.push(op);
    }
}
