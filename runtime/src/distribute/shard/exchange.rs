//! Puts the all-gathers and the reduce-scatters among the ops of a step.
//!
//! A collective begins where its op stands, and ends where its result is first read. The order of the
//! ops is the order in which memory is reused, so that stretch is both what its transfer overlaps
//! with, and how long it holds memory. A window of bytes bounds it. Every rank wires the same
//! collectives in the same order, so none waits for one that another has yet to begin.

use std::collections::{HashMap, HashSet, VecDeque};

use purine_compile::{collective::Tag, message::Channel};
use purine_core::{
    BlobId, Graph, OpId, Result, Rewriter, Site,
    structural::{Constant, Copy},
};

use super::{Shards, gradients::Terms, owner::Owner, schedule::Schedule};

/// Carries the ops of `graph` over to a rewriter that has all its sources but the weights.
pub fn wire<'a>(
    graph: &'a Graph,
    rewriter: Rewriter<'a>,
    shards: &'a Shards,
    terms: &[Terms],
    mut owner: Option<&mut Owner>,
    site: &'a Site,
) -> Result<Graph> {
    let mut exchange = Exchange {
        graph,
        rewriter,
        shards,
        site,
        schedule: Schedule::of(graph, shards),
        own_slices: HashMap::new(),
        derived: HashSet::new(),
        gathers: Window::default(),
        awaited_by: VecDeque::new(),
        scatters: Window::default(),
        next_number: 0,
    };
    let mut terms = terms.iter().peekable();
    exchange.begin_gathers()?;
    for op in graph.ops() {
        if exchange.schedule.derives(graph, op) {
            continue;
        }
        while exchange.awaited_by.front() == Some(&op) {
            exchange.end_gather()?;
            exchange.begin_gathers()?;
        }
        exchange.keep(op)?;
        let Some(owner) = owner.as_deref_mut() else { continue };
        while let Some(terms) = terms.next_if(|terms| terms.last == op) {
            while !shards.has_room(exchange.scatters.bytes, terms.bucket) {
                exchange.end_scatter(owner)?;
            }
            exchange.begin_scatter(terms)?;
        }
    }
    while let Some(owner) = owner.as_deref_mut().filter(|_| exchange.scatters.bytes > 0) {
        exchange.end_scatter(owner)?;
    }
    exchange.rewriter.finish()
}

/// The collectives of one kind that have begun and not ended, each with its bucket and its results.
#[derive(Default)]
struct Window {
    open: VecDeque<(usize, Vec<BlobId>)>,
    bytes: usize,
}

impl Window {
    fn push(&mut self, shards: &Shards, bucket: usize, results: Vec<BlobId>) {
        self.bytes += shards.bytes(bucket);
        self.open.push_back((bucket, results));
    }

    fn pop(&mut self, shards: &Shards) -> (usize, Vec<BlobId>) {
        let (bucket, results) = self.open.pop_front().expect("only what has begun is ended");
        self.bytes -= shards.bytes(bucket);
        (bucket, results)
    }
}

struct Exchange<'a> {
    graph: &'a Graph,
    rewriter: Rewriter<'a>,
    shards: &'a Shards,
    site: &'a Site,
    schedule: Schedule,
    /// The values of this rank's slices, by their bucket.
    own_slices: HashMap<usize, Vec<BlobId>>,
    /// The blobs that have been derived from the latest gathers of their weights.
    derived: HashSet<BlobId>,
    gathers: Window,
    /// For each of the `gathers`, the op that it must be there for.
    awaited_by: VecDeque<OpId>,
    scatters: Window,
    next_number: usize,
}

impl Exchange<'_> {
    /// Carries an op over, after those that derive its inputs from the weights.
    fn keep(&mut self, op: OpId) -> Result<()> {
        let graph = self.graph;
        for input in &graph[op].inputs {
            let deriver = graph[*input].producer().filter(|&it| self.schedule.derives(graph, it));
            if let Some(deriver) = deriver.filter(|_| !self.derived.contains(input)) {
                self.keep(deriver)?;
                self.derived.extend(&graph[deriver].outputs);
            }
        }
        self.rewriter.keep(op)
    }

    /// Begins as many of the coming gathers as the window has room for.
    fn begin_gathers(&mut self) -> Result<()> {
        while let Some(&(op, bucket)) = self.schedule.gathers.front()
            && self.shards.has_room(self.gathers.bytes, bucket)
        {
            self.schedule.gathers.pop_front();
            let slices = self.own_slices(bucket)?;
            let gather = self.shards.all_gather(bucket, self.tag(Channel::ShardWeights, bucket));
            let site = self.site_of(bucket);
            let weights = self.rewriter.new.apply_many(gather, &slices, &site)?;
            self.gathers.push(self.shards, bucket, weights.into_vec());
            self.awaited_by.push_back(op);
        }
        Ok(())
    }

    /// Lets the oldest gather's results stand for their weights from here on.
    fn end_gather(&mut self) -> Result<()> {
        self.awaited_by.pop_front();
        let (bucket, gathered) = self.gathers.pop(self.shards);
        let site = self.site_of(bucket);
        for (weight, gathered) in self.shards.weights_in(bucket).into_iter().zip(gathered) {
            let Some(state) = self.graph.find(&self.shards.weights[weight].0) else { continue };
            // This reader moves nothing. It ends the gather, so that the next can have its memory.
            let value = self.rewriter.new.apply(Copy, &[gathered], &site)?;
            self.rewriter.map(state, value);
        }
        self.derived.retain(|&blob| !self.schedule.comes_from(blob, bucket));
        Ok(())
    }

    fn begin_scatter(&mut self, terms: &Terms) -> Result<()> {
        let bucket = terms.bucket;
        let site = self.site_of(bucket);
        let mut operands = Vec::new();
        for weight in self.shards.weights_in(bucket) {
            let zeros = Constant::new(0.0, &self.shards.weights[weight].1);
            operands.push(match terms.by_weight.get(&weight) {
                Some(&term) => self.rewriter.get(term),
                None => self.rewriter.new.apply(zeros, &[], &site)?,
            });
        }
        let scatter = self.shards.reduce_scatter(bucket, self.tag(Channel::ShardGradient, bucket));
        let sums = self.rewriter.new.apply_many(scatter, &operands, &site)?;
        self.scatters.push(self.shards, bucket, sums.into_vec());
        Ok(())
    }

    fn end_scatter(&mut self, owner: &mut Owner) -> Result<()> {
        let (bucket, sums) = self.scatters.pop(self.shards);
        owner.take(&mut self.rewriter.new, bucket, &sums)
    }

    fn own_slices(&mut self, bucket: usize) -> Result<Vec<BlobId>> {
        if !self.own_slices.contains_key(&bucket) {
            let graph = &mut self.rewriter.new;
            let mut slices = Vec::new();
            for portion in self.shards.own_portions(bucket) {
                let states = portion.states(graph, self.site)?;
                slices.push(portion.join(graph, &states, self.site)?);
            }
            self.own_slices.insert(bucket, slices);
        }
        Ok(self.own_slices[&bucket].clone())
    }

    /// The numbers rise through the step, so what begins first travels first.
    fn tag(&mut self, channel: Channel, bucket: usize) -> Tag {
        let number = self.next_number;
        self.next_number += self.shards.buckets[bucket].len();
        Tag { channel, number }
    }

    fn site_of(&self, bucket: usize) -> Site {
        let (name, _) = &self.shards.weights[self.shards.weights_in(bucket)[0]];
        Site { path: name.as_str().into(), ..self.site.clone() }
    }
}
