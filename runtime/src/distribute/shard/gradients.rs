//! Gives each micro-batch of this rank its own term of every gradient, so that no whole gradient has
//! to be kept, or summed over the ranks.
//!
//! A gradient may come from a sum over samples by way of more ops: that of a transposed weight is
//! transposed back, and a penalty's is added. Every op of the backward pass is linear in the gradients
//! that it takes, so those ops can be applied to each term by itself.

use std::collections::{BTreeMap, HashMap};

use purine_compile::collective::keep_after_inputs;
use purine_core::{
    BlobId, BlobType, Graph, OpId, Result, Rewriter, Shape, Share, Site, bail,
    structural::{Add, Constant, Copy},
};
use purine_ops::{optim::Optimizer, registry};

use super::Shards;
use crate::distribute::{GRADIENT, Placement, sums::SumOverRanks};

/// The output that marks the gradient of the loss itself, from which all others follow.
const SEED: &str = "purine.seed";
/// The outputs for the terms are named `purine.term.MICRO_BATCH.WEIGHT`.
const TERM: &str = "purine.term.";

/// The operands of one reduce-scatter.
pub struct Terms {
    pub bucket: usize,
    /// For each weight of the bucket that is trained, by its index.
    pub by_weight: HashMap<usize, BlobId>,
    /// The op that makes the last of them.
    pub last: OpId,
}

/// Wires the backward pass, and makes each gradient an output.
pub fn add(graph: &mut Graph, optimizer: &Optimizer, loss: BlobId, shards: &Shards) -> Result<()> {
    let forward_ops = graph.ops().count();
    for (parameter, gradient) in optimizer.wire_gradients(graph, loss)? {
        let name = graph.label(parameter).to_owned();
        if shards.find(&name).is_none() {
            bail!(
                "`{name}` is {}, and cannot be trained with sharded weights",
                graph[parameter].ty
            );
        }
        graph.add_output(&format!("{GRADIENT}{name}"), gradient)?;
    }
    let seed = graph.ops().nth(forward_ops).expect("differentiation begins with its seed");
    graph.add_output(SEED, graph[seed].outputs[0])
}

/// A split graph with outputs for the terms in place of those for the gradients. Each term is made as
/// soon as it can be.
pub fn by_micro_batch(split: &Graph, placement: &Placement) -> Result<Graph> {
    let mut numbers = HashMap::new();
    for device in placement.parts(placement.job.me()).chunk_by(|a, b| a.place == b.place) {
        numbers.extend(device.iter().map(|part| part.share).zip(0..));
    }
    let count = numbers.values().max().map_or(1, |last| last + 1);
    let seed = split.output(SEED).expect("the gradients were added");
    let mut wiring = TermWiring {
        split,
        extended: split.clone(),
        seed,
        equal_part: 1.0 / (count * placement.job.size()) as f64,
        is_gradient: downstream_of(split, seed),
        numbers,
        made: HashMap::new(),
    };
    wiring.extended.retain_outputs(|name| name != SEED && !name.starts_with(GRADIENT));
    let mut terms = Vec::new();
    for (name, gradient) in split.outputs() {
        let Some(weight) = name.strip_prefix(GRADIENT) else { continue };
        for micro_batch in 0..count {
            let term = wiring.term_or_zeros(*gradient, micro_batch)?;
            // An op of its own gives the term the same turn on all ranks, whatever their devices.
            let term = wiring.extended.apply(Copy, &[term], &split.site_of(*gradient))?;
            wiring.extended.add_output(&format!("{TERM}{micro_batch}.{weight}"), term)?;
            terms.push(term);
        }
    }
    move_up(split, &wiring.extended, &terms)
}

pub fn is_term(output: &str) -> bool {
    output.starts_with(TERM)
}

/// The terms that a graph has outputs for, in the order in which they are complete.
pub fn terms(graph: &Graph, shards: &Shards) -> Vec<Terms> {
    let mut all = BTreeMap::new();
    for (name, blob) in graph.outputs() {
        let parts = name.strip_prefix(TERM).and_then(|rest| rest.split_once('.'));
        let Some((micro_batch, weight)) = parts else { continue };
        let weight = shards.find(weight).expect("only sharded weights have gradients");
        let bucket = shards.bucket_of(weight);
        let op = graph[*blob].producer().expect("a term has an op of its own");
        let empty = Terms { bucket, by_weight: HashMap::new(), last: op };
        let terms = all.entry((micro_batch, bucket)).or_insert(empty);
        terms.by_weight.insert(weight, *blob);
        terms.last = terms.last.max(op);
    }
    let mut all: Vec<_> = all.into_values().collect();
    all.sort_by_key(|terms| terms.last);
    all
}

/// For each blob by its index, whether it follows from `source`.
fn downstream_of(graph: &Graph, source: BlobId) -> Vec<bool> {
    let mut follows = vec![false; graph.node_count()];
    follows[source.index()] = true;
    for node in graph.ops().map(|op| &graph[op]) {
        if node.inputs.iter().any(|input| follows[input.index()]) {
            node.outputs.iter().for_each(|output| follows[output.index()] = true);
        }
    }
    follows
}

struct TermWiring<'a> {
    split: &'a Graph,
    /// The same graph, with the ops for the terms at its end.
    extended: Graph,
    seed: BlobId,
    /// Each term has this part of what is the same on all ranks, such as a penalty's gradient.
    equal_part: f64,
    is_gradient: Vec<bool>,
    /// The micro-batch that each share is, on its device.
    numbers: HashMap<Share, usize>,
    made: HashMap<(BlobId, usize), Option<BlobId>>,
}

impl TermWiring<'_> {
    fn term_or_zeros(&mut self, gradient: BlobId, micro_batch: usize) -> Result<BlobId> {
        if let Some(term) = self.term(gradient, micro_batch)? {
            return Ok(term);
        }
        let zeros = Constant::new(0.0, &self.split[gradient].ty);
        self.extended.apply(zeros, &[], &self.split.site_of(gradient))
    }

    /// A micro-batch's term of a gradient that has no batch dimension, unless it is zero.
    fn term(&mut self, gradient: BlobId, micro_batch: usize) -> Result<Option<BlobId>> {
        let split = self.split;
        let producer = split[gradient].producer().filter(|_| self.is_gradient[gradient.index()]);
        let Some(op) = producer else { return Ok(None) };
        let node = &split[op];
        if split.touches_samples(op) {
            return match self.numbers.get(&node.site.share) {
                Some(&number) => Ok((number == micro_batch).then_some(gradient)),
                None => self.equal_part_of(gradient).map(Some),
            };
        }
        if node.op.is::<SumOverRanks>() {
            return self.term(node.inputs[0], micro_batch);
        }
        if !self.made.contains_key(&(gradient, micro_batch)) {
            let terms = self.apply_to_terms(op, micro_batch)?;
            self.made.extend(node.outputs.iter().map(|&output| (output, micro_batch)).zip(terms));
        }
        Ok(self.made[&(gradient, micro_batch)])
    }

    /// For a gradient that every rank has made from the whole batch.
    fn equal_part_of(&mut self, gradient: BlobId) -> Result<BlobId> {
        let site = self.split.site_of(gradient);
        let part = Constant::new(self.equal_part, &BlobType::f32(Shape::scalar()));
        let part = self.extended.apply(part, &[], &Site { backward: false, ..site.clone() })?;
        self.extended.apply(registry::parse("mul", Default::default())?, &[gradient, part], &site)
    }

    /// Wires an op again, on a micro-batch's terms of the gradients that it takes.
    fn apply_to_terms(&mut self, op: OpId, micro_batch: usize) -> Result<Vec<Option<BlobId>>> {
        let node = &self.split[op];
        if node.outputs[0] == self.seed {
            let term = Constant::new(self.equal_part, &self.split[self.seed].ty);
            return Ok(vec![Some(self.extended.apply(term, &[], &node.site)?)]);
        }
        if node.op.is::<Add>() {
            let terms = node.inputs.iter().map(|&input| self.term(input, micro_batch));
            let terms: Vec<_> = terms.filter_map(Result::transpose).collect::<Result<_>>()?;
            return Ok(vec![match terms[..] {
                [] | [_] => terms.first().copied(),
                _ => Some(self.extended.apply(Add, &terms, &node.site)?),
            }]);
        }
        let mut inputs = node.inputs.clone();
        for input in &mut inputs {
            if self.is_gradient[input.index()] {
                *input = self.term_or_zeros(*input, micro_batch)?;
            }
        }
        let outputs = self.extended.apply_many(node.op.clone(), &inputs, &node.site)?;
        Ok(outputs.into_iter().map(Some).collect())
    }
}

/// Puts the ops that were appended for each term right after the last op of `split` that they need.
fn move_up(split: &Graph, extended: &Graph, terms: &[BlobId]) -> Result<Graph> {
    let mut needs: Vec<Option<OpId>> = vec![None; extended.node_count()];
    for op in extended.ops() {
        let node = &extended[op];
        let own = Some(op).filter(|op| op.index() < split.node_count());
        let last = own.or(node.inputs.iter().filter_map(|input| needs[input.index()]).max());
        node.outputs.iter().for_each(|output| needs[output.index()] = last);
    }
    let mut due: HashMap<Option<OpId>, Vec<OpId>> = HashMap::new();
    for term in terms {
        due.entry(needs[term.index()]).or_default().extend(extended[*term].producer());
    }
    let mut rewriter = Rewriter::new(extended)?;
    for op in split.ops().map(Some).chain([None]) {
        for op in op.into_iter().chain(due.remove(&op).unwrap_or_default()) {
            keep_after_inputs(extended, &mut rewriter, op)?;
        }
    }
    rewriter.finish()
}
