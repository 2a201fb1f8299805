//! Data parallelism for a step that is wired by hand. Its updates can be anything, so there are no
//! owners: all-reduces complete the sums over samples, and every rank makes every update.

use purine_core::{Graph, Rank, Result, Rewriter, Share, bail, passes::prune};
use purine_ops::rows::input_of_share;

use super::{
    Placement,
    split::split,
    sums::{Sums, merge_sums},
    urgent_site,
};
use crate::Job;

/// This rank's replica of a step in which each rank has so many samples. An input with a batch
/// dimension takes this rank's samples, and such an output gives them.
pub fn replica_of(step: &Graph, job: &Job, batches: &[usize]) -> Result<Graph> {
    if let Some(away) = step.blobs().find(|&blob| step[blob].place.rank != Rank(0)) {
        bail!(
            "a graph that lies across ranks cannot be replicated, and `{}` is on {}. Give its \
             places no rank",
            step.label(away),
            step[away].place
        );
    }
    let placement = Placement::of_batches(job, batches);
    let own = placement.parts(job.me())[0].share;
    let replica = split(&fed_by_share(step, own)?, &placement, job.me(), true)?;
    let replica = prune(&merge_sums(&replica)?)?;
    Sums::new(placement.mesh, &urgent_site(&placement)).expand(&replica)
}

/// The graph with inputs that take only the samples of one share.
fn fed_by_share(graph: &Graph, share: Share) -> Result<Graph> {
    let mut rewriter = Rewriter::empty(graph);
    for blob in graph.blobs().filter(|&blob| graph[blob].producer().is_none()) {
        let ty = &graph[blob].ty;
        if !ty.shape.has_batch() {
            rewriter.keep_source(blob)?;
            continue;
        }
        let name = graph.label(blob);
        let own = input_of_share(&mut rewriter.new, name, ty, share, &graph.site_of(blob));
        rewriter.map(blob, own.map_err(|error| error.within(format_args!("input `{name}`")))?);
    }
    graph.ops().try_for_each(|op| rewriter.keep(op))?;
    rewriter.finish()
}
