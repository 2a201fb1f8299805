//! What a training step owes its batch norms: enough values to take statistics of, and running
//! statistics that move only for the applications that the step computes.

use purine_core::{BlobId, BlobType, Error, Graph, OpId, Result, Rewriter, Sizes, passes::prune};

const BATCH_NORM: &str = "batch_norm";
const RUNNING_MOMENTS: &str = "running_moments";

/// The name and the input's type of each batch norm of a training step.
#[derive(Default)]
pub struct BatchNorms(Vec<(String, BlobType)>);

impl BatchNorms {
    pub fn of(graph: &Graph) -> Result<Self> {
        let graph = prune(graph)?;
        let nodes = graph.ops().map(|op| &graph[op]).filter(|node| node.op.name() == BATCH_NORM);
        let norms = nodes.map(|node| (node.label().to_owned(), graph[node.inputs[0]].ty.clone()));
        Ok(Self(norms.collect()))
    }

    /// Fails if a step that is wired by hand would give one of them a [lone value](Self::lone_value).
    pub fn check(&self, samples: usize, sizes: &Sizes) -> Result<()> {
        let Some(refusal) = self.lone_value(samples, sizes) else { return Ok(()) };
        Err(refusal.followed_by(". Feed a larger batch, or compile the step for inference"))
    }

    /// An error about the first that has one value in each channel when it sees this many samples
    /// of these sizes. That value is its own mean, so nothing of it would be left.
    pub fn lone_value(&self, samples: usize, sizes: &Sizes) -> Option<Error> {
        self.0.iter().find_map(|(name, ty)| {
            let input = BlobType::new(ty.dtype, ty.shape.at(sizes).ok()?);
            let mut dims = input.shape.dims(samples).into_iter().enumerate();
            if !dims.all(|(axis, size)| axis == 1 || size == 1) {
                return None;
            }
            let cause = format!(
                "batch norm needs more than one value in each channel to train, and gets {input}"
            );
            Some(Error::input(cause).within(name))
        })
    }
}

/// A batch norm that is applied several times has a chain of updates to its running statistics.
/// This bypasses the links whose applications no output or required update needs, so that a step
/// neither computes them nor asks for their inputs.
pub fn without_idle_applications(graph: &Graph) -> Result<Graph> {
    let needed = needed_blobs(graph);
    let moves = |op: OpId| graph[op].op.name() == RUNNING_MOMENTS;
    let is_idle = |op: OpId| {
        let (&[mean, _, moments], true) = (&graph[op].inputs[..], moves(op)) else { return false };
        let before = graph[mean].producer();
        let after = graph.consumers(graph[op].outputs[0]);
        before.into_iter().chain(after).any(moves) && !needed[moments.index()]
    };
    if !graph.ops().any(is_idle) {
        return Ok(graph.clone());
    }
    let mut rewriter = Rewriter::new(graph)?;
    for op in graph.ops() {
        if is_idle(op) {
            for (&next, previous) in graph[op].outputs.iter().zip(rewriter.inputs(op)) {
                rewriter.map(next, previous);
            }
        } else {
            rewriter.keep(op)?;
        }
    }
    rewriter.finish()
}

/// For each blob's index, whether an output or a required update depends on it within one step.
fn needed_blobs(graph: &Graph) -> Vec<bool> {
    let required = graph.updates().iter().filter(|update| update.required);
    let mut pending: Vec<BlobId> = required.map(|update| update.next).collect();
    pending.extend(graph.outputs().iter().map(|&(_, blob)| blob));
    let mut needed = vec![false; graph.node_count()];
    while let Some(blob) = pending.pop() {
        if !std::mem::replace(&mut needed[blob.index()], true) {
            pending.extend(graph[blob].producer().iter().flat_map(|&op| &graph[op].inputs));
        }
    }
    needed
}
