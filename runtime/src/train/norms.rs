//! The norms of the weights and of their gradients.
//!
//! In a training step a whole gradient may never exist in one place: each owner sums only its
//! slices. So the norms come from a step of their own, on the same samples, which changes nothing.

use purine_core::{BlobId, Graph, Result, Rewriter};
use purine_ops::{optim::Optimizer, passes::with_sum_of_squares};

use crate::{
    Cancel, Model,
    distribute::{Bound, Cue, Placement},
};

pub struct Norms {
    step: Bound,
    tags: Vec<String>,
}

impl Norms {
    /// `graph` is the forward pass of training.
    pub fn new(
        model: &Model,
        mut graph: Graph,
        (optimizer, seed): (&Optimizer, u64),
        placement: &Placement,
    ) -> Result<Self> {
        let loss = model.ports_in(&graph).loss()?;
        let pairs = optimizer.wire_gradients(&mut graph, loss)?;
        let (graph, tags) = with_norms(&graph, &pairs)?;
        let step = Bound::new(&graph, None, placement, (&model.machine, &model.store), seed)?;
        Ok(Self { step, tags })
    }

    /// Each norm by its tag, for the step that comes next. All ranks call this together.
    pub fn measure(&mut self, next: Cue) -> Result<Vec<(String, f64)>> {
        self.step.run(&Cancel::new(), |steps| {
            steps.submit(next)?;
            let norm = |bytes| bytemuck::pod_read_unaligned::<f64>(bytes).sqrt();
            Ok(self.tags.iter().cloned().zip(steps.wait()?.into_iter().map(norm)).collect())
        })
    }
}

/// The graph with no updates, whose only outputs are the sums of the squares of these parameters and
/// gradients, and the tag of each. Each is taken as soon as it can be, so that no gradient is kept.
fn with_norms(graph: &Graph, pairs: &[(BlobId, BlobId)]) -> Result<(Graph, Vec<String>)> {
    let mut wanted = Vec::new();
    for &(parameter, gradient) in pairs {
        let name = graph.label(parameter);
        wanted.push((format!("weight_norm/{name}"), parameter));
        wanted.push((format!("gradient_norm/{name}"), gradient));
    }
    wanted.sort_by_key(|&(_, blob)| graph[blob].producer());
    let mut rewriter = Rewriter::new(graph)?;
    let mut ops = graph.ops().peekable();
    for (tag, blob) in &wanted {
        while let Some(op) = ops.next_if(|&op| Some(op) <= graph[*blob].producer()) {
            rewriter.keep(op)?;
        }
        let blob = rewriter.get(*blob);
        with_sum_of_squares(&mut rewriter.new, tag, blob)?;
    }
    Ok((rewriter.new, wanted.into_iter().map(|(tag, _)| tag).collect()))
}
