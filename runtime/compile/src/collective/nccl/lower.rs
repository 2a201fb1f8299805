//! Makes launches of NCCL from collectives, in the graph's order. A launch has a cost, so sums wait
//! for those that follow, until they fill a bucket or something needs them.

use std::{collections::HashSet, mem::take};

use purine_core::{
    BlobId, BlobType, Device, Graph, OpId, Place, Result, Rewriter, Shape, Site,
    structural::Constant,
};

use super::{
    Clique, Kind, Nccl,
    transfers::{self, Transfer},
};
use crate::{
    collective::{AllGather, AllReduce, Group, Partition, ReduceScatter, Tag},
    message::{Channel, receive, send},
};

/// A step's sums are cut into about so many buckets. All but the last travel during the backward pass.
const BUCKETS: usize = 8;
const MIN_BUCKET_BYTES: usize = 1 << 16;
const MAX_BUCKET_BYTES: usize = 1 << 25;

/// An end that NCCL can carry.
struct End {
    op: OpId,
    kind: Kind,
    tag: Tag,
    transfers: Vec<Transfer>,
    /// Whether it may wait for later ends. A gather has been put where it must begin to be there in
    /// time, and the members of a user's collective may do different things around it.
    may_wait: bool,
    /// Those of its whole operands, which are the same on every member.
    bytes: usize,
}

/// The graph with launches in the place of the clique's collectives, apart from those that are coded
/// or whose sizes vary. All members must have their ends in the same order.
pub fn lower(graph: Graph, clique: Option<&Clique>) -> Result<Graph> {
    let Some(clique) = clique else { return Ok(graph) };
    let graph = &graph;
    let ends = graph.ops().filter_map(|op| End::of(graph, op, &clique.group).transpose());
    let ends = ends.collect::<Result<Vec<End>>>()?;
    if ends.is_empty() {
        return Ok(graph.clone());
    }
    let sums = ends.iter().filter(|end| end.kind != Kind::AllGather);
    let summed_bytes: usize = sums.map(|end| end.bytes).sum();
    let mut lowering = Lowering {
        graph,
        clique,
        rewriter: Rewriter::new(graph)?,
        capacity: (summed_bytes / BUCKETS).clamp(MIN_BUCKET_BYTES, MAX_BUCKET_BYTES),
        turn: 0,
        bucket: Vec::new(),
        followers: Vec::new(),
        pending: HashSet::new(),
    };
    let mut ends = ends.into_iter().peekable();
    for op in graph.ops() {
        match ends.next_if(|end| end.op == op) {
            Some(end) => lowering.add_end(end)?,
            None => lowering.add_other(op)?,
        }
    }
    lowering.launch()?;
    add_roll_call(&mut lowering.rewriter.new, &clique.group)?;
    lowering.rewriter.finish()
}

impl End {
    fn of(graph: &Graph, op: OpId, group: &Group) -> Result<Option<Self>> {
        let node = &graph[op];
        let Some((kind, tag, partition)) = kind_of(graph, op, group) else { return Ok(None) };
        let wholes =
            graph.types(if kind == Kind::AllGather { &node.outputs } else { &node.inputs });
        if wholes.iter().any(|ty| ty.shape.has_batch() || ty.shape.is_named()) {
            return Ok(None);
        }
        let transfers = match partition {
            Some(partition) => transfers::of_segments(kind, partition, group, &wholes)?,
            None => transfers::of_all_reduce(&wholes)?,
        };
        let bytes = wholes.iter().map(|ty| ty.bytes(0)).sum::<Result<usize>>()?;
        let may_wait = kind != Kind::AllGather && !matches!(tag.channel, Channel::Wired);
        Ok(Some(Self { op, kind, tag, transfers, may_wait, bytes }))
    }
}

/// What an op is, if it is a collective of this group whose operands travel as they are.
fn kind_of<'a>(
    graph: &'a Graph,
    op: OpId,
    ours: &Group,
) -> Option<(Kind, Tag, Option<&'a Partition>)> {
    let op = &graph[op].op;
    let (kind, group, tag, partition) =
        if let Some(ReduceScatter { group, tag, partition, code: None, .. }) = op.downcast() {
            (Kind::ReduceScatter, group, tag, Some(partition))
        } else if let Some(AllGather { group, tag, partition, code: None, .. }) = op.downcast() {
            (Kind::AllGather, group, tag, Some(partition))
        } else {
            let AllReduce { group, tag } = op.downcast()?;
            (Kind::AllReduce, group, tag, None)
        };
    let is_served = partition.is_some_and(|partition| partition.served);
    (group == ours && !is_served).then_some((kind, *tag, partition))
}

struct Lowering<'a> {
    graph: &'a Graph,
    clique: &'a Clique,
    rewriter: Rewriter<'a>,
    /// The bytes at which a bucket is launched.
    capacity: usize,
    turn: usize,
    bucket: Vec<End>,
    /// The ops that are put off until the bucket has been launched, such as updates.
    followers: Vec<OpId>,
    /// The outputs of the bucket and of its followers.
    pending: HashSet<BlobId>,
}

impl Lowering<'_> {
    fn reads_pending(&self, op: OpId) -> bool {
        self.graph[op].inputs.iter().any(|input| self.pending.contains(input))
    }

    fn add_end(&mut self, end: End) -> Result<()> {
        let is_of_another_kind = self.bucket.first().is_some_and(|first| first.kind != end.kind);
        if is_of_another_kind || self.reads_pending(end.op) {
            self.launch()?;
        }
        let may_wait = end.may_wait;
        self.pending.extend(&self.graph[end.op].outputs);
        self.bucket.push(end);
        let bytes: usize = self.bucket.iter().map(|end| end.bytes).sum();
        if may_wait && bytes < self.capacity { Ok(()) } else { self.launch() }
    }

    fn add_other(&mut self, op: OpId) -> Result<()> {
        let node = &self.graph[op];
        if !self.reads_pending(op) {
            return self.rewriter.keep(op);
        }
        self.pending.extend(&node.outputs);
        self.followers.push(op);
        let cannot_wait = self.graph.touches_samples(op) || node.op.has_effect();
        if cannot_wait { self.launch() } else { Ok(()) }
    }

    /// Wires one launch for the bucket, and then its followers.
    fn launch(&mut self) -> Result<()> {
        let bucket = take(&mut self.bucket);
        let Some(first) = bucket.first() else { return Ok(()) };
        let mut inputs: Vec<BlobId> = Vec::new();
        let mut outputs: Vec<BlobId> = Vec::new();
        let mut transfers = Vec::new();
        for end in &bucket {
            transfers.extend(end.transfers.iter().map(|it| it.after(inputs.len(), outputs.len())));
            inputs.extend(self.rewriter.inputs(end.op));
            outputs.extend(&self.graph[end.op].outputs);
        }
        let communicator = self.clique.communicator.clone();
        let site =
            self.graph[first.op].site.on(Device::Gpu(communicator.gpu().index() as u16).into());
        let launch = Nccl {
            communicator,
            turn: self.turn,
            kind: first.kind,
            tags: bucket.iter().map(|end| end.tag).collect(),
            transfers,
            outputs: self.graph.types(&outputs).to_vec(),
        };
        let results = self.rewriter.new.apply_many(launch, &inputs, &site)?;
        outputs.into_iter().zip(results).for_each(|(old, new)| self.rewriter.map(old, new));
        self.turn += 1;
        self.pending.clear();
        take(&mut self.followers).into_iter().try_for_each(|op| self.rewriter.keep(op))
    }
}

/// NCCL would wait for ever for a rank that has finished. So each step also passes a word to
/// the next member over the job's own transport, which notices that.
fn add_roll_call(graph: &mut Graph, group: &Group) -> Result<()> {
    let site =
        Site { path: "roll_call".into(), place: Place::default(), urgent: true, ..Site::default() };
    let route = |peer| Channel::Sum.route(peer, Channel::CAPACITY - 1, 0);
    let Some((next, previous)) = group.peers().next().zip(group.peers().last()) else {
        return Ok(());
    };
    let ty = BlobType::f32(Shape::scalar());
    let word = graph.apply(Constant::new(0.0, &ty), &[], &site)?;
    send(graph, word, None, route(next))?;
    receive(graph, ty, route(previous), &site).map(drop)
}
