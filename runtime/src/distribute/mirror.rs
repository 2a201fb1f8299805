//! Data parallelism over NCCL. Each gradient is all-reduced as soon as the backward pass has made it,
//! and every replica applies the whole optimiser. NCCL gives all of them the same bits, so they stay
//! alike. It moves as many bytes as owners would, in one call for each parameter and not for each slice.

use purine_compile::{
    collective::{AllReduce, Tag, keep_after_inputs},
    message::Channel,
};
use purine_core::{BlobId, Graph, OpId, Result, Rewriter, Site, Update};
use purine_ops::optim::Optimizer;

use super::{
    Placement,
    mesh::Axis,
    owners::{count_steps, wire_rate},
    sums::{SumOverRanks, Sums},
};

/// A parameter's gradient on this rank.
pub struct Gradient<'a> {
    pub parameter: &'a str,
    pub blob: BlobId,
    /// Whether it is the whole batch's already, and not just this replica's term.
    pub is_complete: bool,
}

/// Ends this rank's part, `local`, of the step `whole`.
pub fn wire(
    whole: &Graph,
    local: &Graph,
    gradients: &[Gradient],
    optimizer: &Optimizer,
    placement: &Placement,
    sums: &Sums,
) -> Result<Graph> {
    let (mut graph, totals) = sum_when_made(local, gradients, placement)?;
    let mut pairs = Vec::new();
    for (gradient, total) in gradients.iter().zip(totals) {
        pairs.push((parameter(&mut graph, whole, gradient.parameter)?, total));
    }
    // A stage without parameters still takes part in the sums of the rate and the norm.
    let place = pairs.first().map(|&(first, _)| graph[first].place).unwrap_or_default();
    let site = Site { path: "optimizer".into(), place, ..Site::default() };
    let step = count_steps(&mut graph, &site)?;
    let rate = wire_rate(&mut graph, optimizer, step, sums, placement.job.me(), &site)?;
    optimizer.wire_clip(&mut graph, &mut pairs, &site, |graph, squares| {
        if placement.mesh.stages == 1 {
            return Ok(squares);
        }
        sums.wire(graph, &SumOverRanks::NORM_OF_STAGES, squares)
    })?;
    for (gradient, pair) in gradients.iter().zip(pairs) {
        let site = graph.site_of(pair.0);
        let name = gradient.parameter;
        for (state, next) in optimizer.wire_update(&mut graph, name, pair, [rate, step], &site)? {
            graph.add_update(Update { state, next, required: true })?;
        }
    }
    Ok(graph)
}

/// A parameter that no op of the step reads any more is still updated.
fn parameter(graph: &mut Graph, whole: &Graph, name: &str) -> Result<BlobId> {
    if let Some(blob) = graph.find(name) {
        return Ok(blob);
    }
    let node = &whole[whole.find(name).expect("the whole step has every parameter")];
    let state = node.state().expect("a parameter is a state").clone();
    graph.state(state, node.ty.clone(), node.place.device.into())
}

/// The graph with each all-reduce right after the last work on samples that it needs, and the whole
/// batch's gradients. That work comes in the same order on all ranks, so the all-reduces do too.
fn sum_when_made(
    graph: &Graph,
    gradients: &[Gradient],
    placement: &Placement,
) -> Result<(Graph, Vec<BlobId>)> {
    let sources = last_sources(graph);
    let due = |index: &usize| sources[gradients[*index].blob.index()];
    let mut terms: Vec<_> = (0..gradients.len()).filter(|&it| !gradients[it].is_complete).collect();
    terms.sort_by_key(due);
    let mut terms = terms.into_iter().peekable();

    let mut rewriter = Rewriter::new(graph)?;
    let mut totals = vec![None; gradients.len()];
    for op in graph.ops() {
        if graph[op].outputs.first().is_none_or(|&output| rewriter.find(output).is_none()) {
            rewriter.keep(op)?;
        }
        while let Some(index) = terms.next_if(|index| due(index) <= Some(op)) {
            let term = gradients[index].blob;
            if let Some(maker) = graph[term].producer().filter(|_| rewriter.find(term).is_none()) {
                keep_after_inputs(graph, &mut rewriter, maker)?;
            }
            let tag = Tag { channel: Channel::Gradient, number: 2 * index };
            let sum = AllReduce { group: placement.mesh.group(Axis::Replicas), tag };
            let path = gradients[index].parameter.into();
            let site = Site { path, place: graph[term].place, ..Site::default() };
            let term = rewriter.get(term);
            totals[index] = Some(rewriter.new.apply(sum, &[term], &site)?);
        }
    }
    let total = |(total, gradient): (Option<BlobId>, &Gradient)| {
        total.unwrap_or_else(|| rewriter.get(gradient.blob))
    };
    let totals = totals.into_iter().zip(gradients).map(total).collect();
    Ok((rewriter.finish()?, totals))
}

/// For each blob by its index, the last op that it follows from among those that work on samples or
/// with other ranks.
fn last_sources(graph: &Graph) -> Vec<Option<OpId>> {
    let mut sources = vec![None; graph.node_count()];
    for op in graph.ops() {
        let node = &graph[op];
        let inherited = node.inputs.iter().filter_map(|input| sources[input.index()]).max();
        let is_source = graph.touches_samples(op) || node.op.has_effect();
        let source = if is_source { Some(op) } else { inherited };
        node.outputs.iter().for_each(|output| sources[output.index()] = source);
    }
    sources
}
