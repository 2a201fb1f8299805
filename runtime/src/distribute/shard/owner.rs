//! Adds up the gradients of this rank's slices as they come, and applies the optimiser to them.

use std::collections::{HashMap, HashSet};

use purine_core::{
    BlobId, Graph, Result, Site,
    structural::{Add, Copy},
};
use purine_ops::optim::Optimizer;

use super::{Shards, gradients::Terms};
use crate::distribute::{
    holdings::Piece,
    owners::{count_steps, wire_rate},
    portion::Portion,
    sums::{SumOverRanks, Sums},
};

pub struct Owner<'a> {
    optimizer: &'a Optimizer,
    shards: &'a Shards,
    sums: &'a Sums,
    site: &'a Site,
    /// The rate, and the number of steps taken.
    settings: [BlobId; 2],
    /// The indices of the weights that have gradients.
    trained: HashSet<usize>,
    /// For each bucket, how many micro-batches are still to come.
    awaited: Vec<usize>,
    /// For a bucket, the gradient of each own slice over the micro-batches so far.
    so_far: HashMap<usize, Vec<BlobId>>,
    /// The pieces whose gradients are complete, and for each its state and that gradient.
    ready: Portion,
    pairs: Vec<(BlobId, BlobId)>,
    /// What the optimiser keeps for the pieces.
    held: Vec<Piece>,
}

impl<'a> Owner<'a> {
    /// It will be given the sums of all these `terms`.
    pub fn new(
        graph: &mut Graph,
        optimizer: &'a Optimizer,
        shards: &'a Shards,
        terms: &[Terms],
        sums: &'a Sums,
        site: &'a Site,
    ) -> Result<Self> {
        let step = count_steps(graph, site)?;
        let rate = wire_rate(graph, optimizer, step, sums, shards.group.me, site)?;
        let mut awaited = vec![0; shards.buckets.len()];
        terms.iter().for_each(|terms| awaited[terms.bucket] += 1);
        Ok(Self {
            optimizer,
            shards,
            sums,
            site,
            settings: [rate, step],
            trained: terms.iter().flat_map(|terms| terms.by_weight.keys()).copied().collect(),
            awaited,
            so_far: HashMap::new(),
            ready: Portion(Vec::new()),
            pairs: Vec::new(),
            held: Vec::new(),
        })
    }

    /// Takes one micro-batch's gradient of each own slice of a bucket, summed over the ranks.
    pub fn take(&mut self, graph: &mut Graph, bucket: usize, gradients: &[BlobId]) -> Result<()> {
        let earlier = self.so_far.remove(&bucket);
        let mut totals = Vec::new();
        for (index, &gradient) in gradients.iter().enumerate() {
            let site = graph.site_of(gradient);
            // Either way an op reads it here, which ends the reduce-scatter.
            totals.push(match &earlier {
                Some(earlier) => graph.apply(Add, &[earlier[index], gradient], &site)?,
                None => graph.apply(Copy, &[gradient], &site)?,
            });
        }
        self.awaited[bucket] -= 1;
        if self.awaited[bucket] > 0 {
            self.so_far.insert(bucket, totals);
            return Ok(());
        }
        for (portion, total) in self.shards.own_portions(bucket).zip(totals) {
            let pairs = portion.pairs(graph, total, self.site)?;
            for (piece, pair) in portion.0.into_iter().zip(pairs) {
                if self.shards.find(&piece.whole).is_some_and(|it| self.trained.contains(&it)) {
                    self.ready.0.push(piece);
                    self.pairs.push(pair);
                }
            }
        }
        // Clipping needs the norm of all gradients first.
        if self.optimizer.clip_norm.is_some() { Ok(()) } else { self.update(graph) }
    }

    /// Ends the step. Gives the state that the optimiser keeps on this rank.
    pub fn finish(mut self, graph: &mut Graph) -> Result<Vec<Piece>> {
        self.optimizer.wire_clip(graph, &mut self.pairs, self.site, |graph, mine| {
            self.sums.wire(graph, &SumOverRanks::NORM, mine)
        })?;
        self.update(graph)?;
        self.held.retain(|piece| self.shards.find(&piece.whole).is_none());
        Ok(self.held)
    }

    fn update(&mut self, graph: &mut Graph) -> Result<()> {
        let Self { optimizer, settings, site, ready, pairs, held, .. } = self;
        ready.update(graph, optimizer, pairs, *settings, site, held)?;
        ready.0.clear();
        pairs.clear();
        Ok(())
    }
}
