//! A graph is built for training. These passes make it fit for other uses.

use purine_core::{BlobId, Graph, Result, Rewriter, passes::prune};

use crate::op::{loss::TopK, norm::BatchNorm, random::Dropout, update::SumOfSquares};

/// The graph with no dropout, batch norm by its running statistics, and no state that changes.
pub fn for_inference(graph: &Graph) -> Result<Graph> {
    let graph = without_dropout(graph)?;
    let mut rewriter = Rewriter::new(&graph)?;
    for op in graph.ops() {
        let mut inputs = rewriter.inputs(op);
        if graph[op].op.is::<BatchNorm>() {
            inputs.truncate(BatchNorm::INFERENCE_INPUTS);
        }
        rewriter.keep_with(op, &inputs)?;
    }
    let mut graph = rewriter.finish()?;
    graph.take_updates();
    prune(&graph)
}

/// The graph with every dropout bypassed.
pub fn without_dropout(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    for op in graph.ops() {
        match graph[op].op.is::<Dropout>() {
            true => rewriter.map(graph[op].outputs[0], rewriter.inputs(op)[0]),
            false => rewriter.keep(op)?,
        }
    }
    rewriter.finish()
}

/// Adds an output that counts the labels among their sample's `k` largest logits.
pub fn with_accuracy(
    graph: &mut Graph,
    name: &str,
    [logits, labels]: [BlobId; 2],
    k: usize,
) -> Result<()> {
    let hits = graph.apply(TopK { k }, &[logits, labels], &graph.site_of(logits))?;
    graph.add_output(name, hits)
}

/// Adds an output that is the sum of a blob's squares, as one `f64`.
pub fn with_sum_of_squares(graph: &mut Graph, name: &str, blob: BlobId) -> Result<()> {
    let sum = graph.apply(SumOfSquares, &[blob], &graph.site_of(blob))?;
    graph.add_output(name, sum)
}
