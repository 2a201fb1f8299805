//! Decides before which ops a bucket of weights is gathered.
//!
//! A bucket is let go once the ops have gone on to a window's worth of others, and gathered again if
//! it is needed later. That one rule serves the backward pass, micro-batches, and weights that are
//! tied. It depends only on the order in which the weights are read, which all ranks have in common.

use std::collections::{BTreeSet, VecDeque};

use purine_core::{BlobId, Graph, OpId};

use super::Shards;

/// A result of fewer elements is kept as any other blob is.
const SMALL: usize = 1 << 12;

pub struct Schedule {
    /// Each bucket with the op that it must be there for, in order.
    pub gathers: VecDeque<(OpId, usize)>,
    /// For each blob by its index: if it is a weight or is derived, the buckets that it comes from.
    sources: Vec<BTreeSet<usize>>,
}

impl Schedule {
    pub fn of(graph: &Graph, shards: &Shards) -> Self {
        let mut sources = vec![BTreeSet::new(); graph.node_count()];
        for (_, blob) in graph.states() {
            let weight = shards.index_of(graph, blob);
            sources[blob.index()].extend(weight.map(|weight| shards.bucket_of(weight)));
        }
        let exposed = graph.exposed();
        let mut gathers = VecDeque::new();
        let mut recent = Vec::new();
        for op in graph.ops() {
            let node = &graph[op];
            let read = node.inputs.iter().flat_map(|input| &sources[input.index()]);
            let read: BTreeSet<usize> = read.copied().collect();
            if is_repeatable(graph, op) && !node.outputs.iter().any(|it| exposed.contains(it)) {
                node.outputs.iter().for_each(|output| sources[output.index()].clone_from(&read));
            } else if !read.is_empty() {
                let missing = read.iter().filter(|bucket| !recent.contains(*bucket));
                gathers.extend(missing.map(|&bucket| (op, bucket)));
                recent = kept_after(&read, recent, shards);
            }
        }
        Self { gathers, sources }
    }

    /// Whether an op derives something large from weights, such as their transpose. Keeping that would
    /// be keeping them, so it runs only when it is needed, and again after each gather.
    pub fn derives(&self, graph: &Graph, op: OpId) -> bool {
        graph[op].outputs.iter().any(|output| !self.sources[output.index()].is_empty())
    }

    pub fn comes_from(&self, blob: BlobId, bucket: usize) -> bool {
        self.sources[blob.index()].contains(&bucket)
    }
}

fn is_repeatable(graph: &Graph, op: OpId) -> bool {
    let is_large = |&output: &BlobId| {
        let elements = graph[output].ty.shape.elements(0);
        !elements.is_ok_and(|elements| elements < SMALL)
    };
    !graph.touches_samples(op)
        && !graph[op].op.has_effect()
        && graph[op].outputs.iter().any(is_large)
}

/// The buckets that are at hand once an op has `read` some, from the most recent.
fn kept_after(read: &BTreeSet<usize>, recent: Vec<usize>, shards: &Shards) -> Vec<usize> {
    let mut kept: Vec<usize> = read.iter().copied().collect();
    let mut held: usize = read.iter().map(|&bucket| shards.bytes(bucket)).sum();
    for bucket in recent.into_iter().filter(|bucket| !read.contains(bucket)) {
        if !shards.has_room(held, bucket) {
            break;
        }
        held += shards.bytes(bucket);
        kept.push(bucket);
    }
    kept
}
