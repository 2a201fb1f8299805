//! Splits the batch. An op that keeps samples apart runs once for each part, and sums over samples are
//! added up across the parts. An op that mixes samples gets those of all parts and all replicas, and
//! runs once on every replica. So does everything that touches no samples.

use std::collections::HashMap;

use purine_compile::{
    collective::{AllGather, Partition, Tag},
    message::Channel,
};
use purine_core::{
    Batching, BlobId, Error, Graph, OpId, Place, Rank, Result, Rewriter, Share, Site, bail,
    passes::{Part, batching, prune, stagger},
    structural::Add,
};
use purine_ops::rows::{from_table, join_tables, table_type, to_table};

use super::{Placement, mesh::Axis, sums::SumOverRanks, terms};
use crate::executor::is_named;

/// Divides the samples of a rank's replica among its devices and micro-batches. `shared` says whether
/// other replicas add their terms to its sums. No input may have a batch dimension, nor an output
/// unless there is only one part.
pub fn split(graph: &Graph, placement: &Placement, rank: Rank, shared: bool) -> Result<Graph> {
    let mut parts = placement.parts(rank);
    let home = Place::from(placement.home_of(placement.mesh.first_of(rank)));
    let mut micro_batches = HashMap::new();
    for device in parts.chunk_by(|a, b| a.place == b.place) {
        micro_batches.extend(device.iter().enumerate().map(|(number, part)| (part.share, number)));
    }
    // A lone replica keeps the places of its layers.
    if parts.iter().all(|part| part.place == Some(home)) {
        parts.iter_mut().for_each(|part| part.place = None);
    }
    if !shared
        && matches!(parts[..], [Part { share, place: None }] if share.len == placement.batch())
    {
        return Ok(graph.clone());
    }
    let mut split = Splitter::new(graph, placement, parts, shared)?.run()?;
    if shared && is_named(graph) {
        split = terms::sum_at_fixed_sizes(&split, graph.node_count())?;
    }
    if micro_batches.values().all(|&number| number == 0) {
        return Ok(split);
    }
    stagger(&prune(&split)?, |share| micro_batches.get(&share).copied())
}

struct Splitter<'a> {
    graph: &'a Graph,
    placement: &'a Placement,
    parts: Vec<Part>,
    shared: bool,
    /// Maps the blobs that exist for the whole batch.
    rewriter: Rewriter<'a>,
    /// The blobs of which each part has its own.
    pieces: HashMap<BlobId, Vec<BlobId>>,
    /// How many tables of samples the replicas have exchanged so far.
    tables: usize,
}

impl<'a> Splitter<'a> {
    fn new(
        graph: &'a Graph,
        placement: &'a Placement,
        parts: Vec<Part>,
        shared: bool,
    ) -> Result<Self> {
        let outputs = graph.outputs().iter().map(|(name, blob)| (&**name, *blob));
        let mut edges = graph.inputs().chain(outputs.filter(|_| parts.len() > 1));
        if let Some((name, _)) = edges.find(|&(_, blob)| graph[blob].ty.shape.has_batch()) {
            bail!("`{name}` has a batch dimension, so the batch cannot be split");
        }
        let rewriter = Rewriter::new(graph)?;
        Ok(Self { graph, placement, parts, shared, rewriter, pieces: HashMap::new(), tables: 0 })
    }

    fn run(mut self) -> Result<Graph> {
        let graph = self.graph;
        let mixes = graph.ops().any(|op| batching(graph, op).is_err());
        for op in graph.ops() {
            match batching(graph, op) {
                Ok(None) => self.rewriter.keep(op)?,
                Ok(Some(Batching::Sums)) if mixes && self.is_cheap_whole(op) => {
                    self.rewriter.keep(op)?;
                }
                Ok(Some(batching)) => {
                    // Whichever of the two is not read is pruned.
                    if mixes && batching == Batching::PerSample && self.is_cheap_whole(op) {
                        self.rewriter.keep(op)?;
                    }
                    self.wire_by_parts(op, batching)?;
                }
                Err(_) => self.wire_whole(op)?,
            }
        }
        let has_one_batch_axis =
            |blob: BlobId| graph[blob].ty.shape.iter().filter(|dim| dim.has_batch()).count() == 1;
        for &(_, output) in graph.outputs().iter().filter(|(_, blob)| has_one_batch_axis(*blob)) {
            let own = self.piece(output, 0)?;
            self.rewriter.map(output, own);
        }
        self.rewriter.finish()
    }

    /// Whether an op reads only single numbers, and samples that are at hand for the whole batch. So
    /// the few ops between two that mix samples need no further exchange.
    fn is_cheap_whole(&self, op: OpId) -> bool {
        let node = &self.graph[op];
        let is_at_hand = |&input: &BlobId| {
            let shape = &self.graph[input].ty.shape;
            let is_per_part = !shape.has_batch() && self.pieces.contains_key(&input);
            let is_small = shape.has_batch() || shape.is_empty();
            is_small && !is_per_part && self.rewriter.find(input).is_some()
        };
        !node.op.has_effect() && !self.has_named_sizes(op) && node.inputs.iter().all(is_at_hand)
    }

    fn has_named_sizes(&self, op: OpId) -> bool {
        let mut blobs = self.graph[op].inputs.iter().chain(&self.graph[op].outputs);
        blobs.any(|&blob| self.graph[blob].ty.shape.is_named())
    }

    fn wire_by_parts(&mut self, op: OpId, batching: Batching) -> Result<()> {
        let node = &self.graph[op];
        let mut outputs = vec![Vec::new(); node.outputs.len()];
        for index in 0..self.parts.len() {
            let inputs = node.inputs.iter().map(|&input| self.piece(input, index));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let site = site_in(self.parts[index], &node.site);
            let new = self.rewriter.new.apply_many(node.op.clone(), &inputs, &site)?;
            outputs.iter_mut().zip(new).for_each(|(all, blob)| all.push(blob));
        }
        let has_own_statistics =
            batching == Batching::Statistics && !self.placement.parallel.sync_batch_norm;
        for (&old, new) in node.outputs.iter().zip(outputs) {
            if batching != Batching::PerSample {
                let mut total = add_up(&mut self.rewriter.new, &new, &node.site)?;
                if self.shared {
                    total = self.rewriter.new.apply(SumOverRanks::of(old), &[total], &node.site)?;
                }
                self.rewriter.map(old, total);
            }
            if batching == Batching::PerSample || has_own_statistics {
                self.pieces.insert(old, new);
            }
        }
        Ok(())
    }

    /// What a part reads for a blob.
    fn piece(&mut self, blob: BlobId, index: usize) -> Result<BlobId> {
        if self.graph[blob].ty.shape.has_batch() && !self.pieces.contains_key(&blob) {
            self.share_out(blob)?;
        }
        Ok(self.pieces.get(&blob).map_or_else(|| self.rewriter.get(blob), |all| all[index]))
    }

    /// Gives each part its samples of a blob that was made for the whole batch.
    fn share_out(&mut self, blob: BlobId) -> Result<()> {
        let site = self.graph.site_of(blob);
        let whole = self.rewriter.get(blob);
        let new = &mut self.rewriter.new;
        let table = to_table(new, whole, Share { start: 0, len: self.placement.batch() }, &site)?;
        let ty = &self.graph[blob].ty;
        let pieces =
            self.parts.iter().map(|&it| from_table(new, table, 0, ty, &site_in(it, &site)));
        self.pieces.insert(blob, pieces.collect::<Result<_>>()?);
        Ok(())
    }

    fn wire_whole(&mut self, op: OpId) -> Result<()> {
        let node = &self.graph[op];
        let own_samples: usize = self.parts.iter().map(|part| part.share.len).sum();
        let refuse = |why: &str| {
            let cause = format!("it mixes the samples of a batch, {why}");
            Err(self.graph.blame(node, Error::input(cause)))
        };
        if !self.shared && own_samples < self.placement.batch() {
            return refuse("so it cannot run on ranks that do not wait for each other");
        }
        if self.shared && self.has_named_sizes(op) {
            return refuse(
                "and has a named size, in which ranks may differ. Reduce that size first, or give \
                 the input a fixed one",
            );
        }
        for &input in &node.inputs {
            if self.rewriter.find(input).is_none() {
                let whole = self.gather(input).map_err(|error| self.graph.blame(node, error))?;
                self.rewriter.map(input, whole);
            }
        }
        self.rewriter.keep(op)
    }

    /// A blob for the whole batch, from its pieces here and on the other replicas.
    fn gather(&mut self, blob: BlobId) -> Result<BlobId> {
        let site = self.graph.site_of(blob);
        let mut tables = Vec::new();
        for (&part, &piece) in self.parts.iter().zip(&self.pieces[&blob]) {
            if part.share.len > 0 {
                let site = site_in(part, &site);
                tables.push(to_table(&mut self.rewriter.new, piece, part.share, &site)?);
            }
        }
        if self.shared {
            tables = self.exchange(blob, &tables, &site)?;
        }
        let new = &mut self.rewriter.new;
        let table = join_tables(new, &tables, &site)?;
        from_table(new, table, 0, &self.graph[blob].ty, &site)
    }

    /// The tables of a blob's samples in all parts of all replicas, given those of this one.
    fn exchange(&mut self, blob: BlobId, own: &[BlobId], site: &Site) -> Result<Vec<BlobId>> {
        let mesh = self.placement.mesh;
        let stage = site.place.rank;
        let mut shares = Vec::new();
        for replica in 0..mesh.replicas {
            let owner = mesh.rank(replica, stage);
            shares.extend(self.placement.parts(owner).iter().map(|part| (part.share, owner)));
        }
        shares.retain(|(share, _)| share.len > 0);
        shares.sort_by_key(|(share, _)| share.start);

        let types = shares.iter().map(|(share, _)| table_type(&self.graph[blob].ty, share.len));
        let types = types.collect::<Result<Vec<_>>>()?;
        let gather = AllGather {
            group: mesh.at_stage(stage).group(Axis::Replicas),
            tag: Tag { channel: Channel::Rows, number: self.tables },
            partition: Partition::by_operand(shares.iter().map(|&(_, owner)| owner).collect()),
            code: None,
            dtype: types[0].dtype,
            shapes: types.into_iter().map(|ty| ty.shape).collect(),
        };
        self.tables += shares.len();
        Ok(self.rewriter.new.apply_many(gather, own, site)?.into_vec())
    }
}

/// Where a part runs an op of this site.
fn site_in(part: Part, site: &Site) -> Site {
    Site { place: part.place.unwrap_or(site.place), share: part.share, ..site.clone() }
}

/// Neighbouring terms on one place join a running sum there, so that each can be freed at once.
fn add_up(graph: &mut Graph, terms: &[BlobId], site: &Site) -> Result<BlobId> {
    let mut sums: Vec<BlobId> = Vec::new();
    for &term in terms {
        match sums.last_mut().filter(|sum| graph[**sum].place == graph[term].place) {
            Some(sum) => *sum = graph.apply(Add, &[*sum, term], &graph.site_of(term))?,
            None => sums.push(term),
        }
    }
    if let [only] = sums[..] { Ok(only) } else { graph.apply(Add, &sums, site) }
}
