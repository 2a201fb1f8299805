//! Replaces groups of ops by fewer or cheaper ones. Most of them save a pass over memory.

mod gradients;
mod patch;
mod pieces;
mod pooling;
mod relu;
mod sums;

use purine_core::{Graph, Op, Place, Result};

use crate::op::{conv::Conv2d, linear::MatMul, norm::BatchNorm, pool::Pool2d};

/// The rules for ops on CPUs, in order. The first two move ReLU's gradient to where a later one can
/// absorb it.
const CPU_RULES: [patch::Rule; 6] = [
    gradients::gate_before_slicing,
    pooling::record_winners,
    pooling::activate_after_pooling,
    gradients::accumulate,
    gradients::gate,
    relu::residual,
];

/// The rules for ops on GPUs, where the convolutions are cuDNN's and take on no further steps.
const GPU_RULES: [patch::Rule; 3] =
    [pooling::record_winners, relu::residual, sums::gate_while_summing];

/// Fuses what can be fused. The fused ops have no gradient of their own, so this comes after autodiff.
pub fn fuse(graph: &Graph) -> Result<Graph> {
    const ANCHORS: [&str; 4] = [Conv2d::NAME, MatMul::NAME, BatchNorm::NAME, Pool2d::NAME];
    if !graph.ops().any(|op| ANCHORS.contains(&graph[op].op.name())) {
        return Ok(graph.clone());
    }
    let graph = patch::apply(graph, relu::into_producer, |_| true)?;
    let graph = patch::apply(&graph, pieces::join_instead_of_adding, |_| true)?;
    let follow = |graph: Graph, rules: &[patch::Rule], on: fn(Place) -> bool| {
        let rules = if graph.ops().any(|op| on(graph[op].site.place)) { rules } else { &[] };
        rules.iter().try_fold(graph, |graph, &rule| patch::apply(&graph, rule, on))
    };
    follow(follow(graph, &CPU_RULES, patch::on_cpu)?, &GPU_RULES, |place| !patch::on_cpu(place))
}
