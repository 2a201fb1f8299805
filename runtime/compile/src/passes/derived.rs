//! Keeps between steps what products need of the weights: their 16-bit copies, filters with a batch
//! norm folded in, and their packed forms. Each becomes a state of its own, which the graph's prologue
//! computes. If the step changes a weight, its update writes the copy too.

use std::{
    collections::{HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use purine_core::{
    BlobId, Graph, Init, OpId, Result, Rewriter, State, Update,
    passes::prune,
    primitive::{Primitive, Work},
};

use super::{PASSES, elements, loop_of};
use crate::Target;

/// The passes that a prologue still needs.
const FOR_PROLOGUE: [&str; 5] = ["fuse", "group", "detach", "order", "commit"];

/// The most elements of a constant that is kept although no product reads it.
const MAX_VECTOR: usize = 8192;

/// The graph with such states and its prologue. Its loops must not have been fused yet.
pub fn keep_between_steps(graph: &Graph, target: &Target) -> Result<Graph> {
    let constant = constant_blobs(graph);
    let exposed = graph.exposed();
    let is_derived = |blob: BlobId| graph[blob].producer().is_some() && !exposed.contains(&blob);
    let is_factor = |blob: BlobId| {
        constant.contains(&blob) && is_multiplied(graph, blob)
            || rounded_weight(graph, blob).is_some()
    };
    if !graph.blobs().any(|blob| is_derived(blob) && is_factor(blob)) {
        return Ok(graph.clone());
    }
    // Beside those, such vectors as a folded bias cost nothing to keep.
    let is_vector = |blob: BlobId| {
        let feeds_the_step =
            |reader: OpId| graph[reader].outputs.iter().any(|output| !constant.contains(output));
        constant.contains(&blob)
            && elements(graph, blob).at(0) <= MAX_VECTOR
            && graph.consumers(blob).any(feeds_the_step)
    };
    let is_kept = |&blob: &BlobId| is_derived(blob) && (is_factor(blob) || is_vector(blob));
    let kept: Vec<BlobId> = graph.blobs().filter(is_kept).collect();
    let names = names(graph, &kept);
    let mut step = without_their_loops(graph, &kept, &names)?;
    let passes = PASSES.iter().filter(|pass| FOR_PROLOGUE.contains(&pass.name));
    step.prologue = Some(super::run(passes, &prologue(graph, &kept, &names)?, target)?.into());
    Ok(step)
}

/// The states that the step leaves alone, what loops make of them without making it larger, and the
/// packed forms of both.
pub(super) fn constant_blobs(graph: &Graph) -> HashSet<BlobId> {
    let states = graph.states().map(|(_, blob)| blob);
    let mut constant: HashSet<BlobId> =
        states.filter(|&blob| graph.next_of(blob).is_none()).collect();
    for op in graph.ops().filter(|&op| loop_of(graph, op).is_some()) {
        let node = &graph[op];
        let output = node.outputs[0];
        let is_as_large = |&input: &BlobId| elements(graph, input) >= elements(graph, output);
        if node.inputs.iter().all(|input| constant.contains(input))
            && node.inputs.iter().any(is_as_large)
            && !depends_on_batch(graph, op)
        {
            constant.insert(output);
        }
    }
    constant.extend(graph.ops().filter(|&op| packs(graph, op)).map(|op| graph[op].outputs[0]));
    constant
}

fn packs(graph: &Graph, op: OpId) -> bool {
    graph[op]
        .op
        .downcast::<Primitive>()
        .is_some_and(|primitive| matches!(primitive.work, Work::Pack(_)))
}

fn depends_on_batch(graph: &Graph, op: OpId) -> bool {
    use purine_core::expr::Node::{FirstSample, Size};
    loop_of(graph, op).is_none_or(|body| {
        body.size().constant().is_none()
            || graph[graph[op].outputs[0]].ty.shape.has_batch()
            || body.program.nodes().iter().any(|node| matches!(node, Size(_) | FirstSample))
    })
}

/// Whether a blob is read by a product or a convolution, or is a 16-bit value such as their bias.
fn is_multiplied(graph: &Graph, blob: BlobId) -> bool {
    let multiplies = |reader: OpId| {
        let work = graph[reader].op.downcast::<Primitive>().map(|primitive| &primitive.work);
        matches!(work, Some(Work::Product(_) | Work::Convolution(_)))
    };
    let is_only_packed = graph.consumers(blob).all(|reader| packs(graph, reader));
    graph[blob].ty.dtype.is_half() && !is_only_packed || graph.consumers(blob).any(multiplies)
}

/// The next value of the weight that a blob is the 16-bit copy of, if a loop beside it makes one.
fn rounded_weight(graph: &Graph, blob: BlobId) -> Option<BlobId> {
    let rounding = graph[blob].producer()?;
    let &[weight] = &graph[rounding].inputs[..] else { return None };
    let next = graph.next_of(weight)?;
    let is_copy = graph[blob].ty.dtype.is_half()
        && elements(graph, blob) == elements(graph, weight)
        && !depends_on_batch(graph, rounding);
    let is_updated_here =
        graph[next].place == graph[blob].place && loop_of(graph, graph[next].producer()?).is_some();
    (is_copy && is_updated_here).then_some(next)
}

/// A name for each kept blob that follows from how it is made, and not from where it stands in the
/// graph. The plans for other sizes then give it the same name, and share one copy of it.
fn names(graph: &Graph, kept: &[BlobId]) -> Vec<String> {
    let mut digests = vec![0; graph.node_count()];
    for blob in graph.blobs() {
        let node = &graph[blob];
        let mut hasher = DefaultHasher::new();
        (node.name(), node.place).hash(&mut hasher);
        if let Some(producer) = node.producer().map(|op| &graph[op]) {
            producer.op.downcast::<Primitive>().hash(&mut hasher);
            producer.inputs.iter().for_each(|input| digests[input.index()].hash(&mut hasher));
        }
        digests[blob.index()] = hasher.finish();
    }
    let mut twins: HashMap<u64, usize> = HashMap::new();
    let name = |blob: &BlobId| {
        let digest = digests[blob.index()];
        let twin = twins.entry(digest).and_modify(|count| *count += 1).or_default();
        format!("purine.derived.{digest:016x}.{twin}")
    };
    kept.iter().map(name).collect()
}

/// Adds the state that stands for an old blob.
fn derived_state(new: &mut Graph, old: &Graph, blob: BlobId, name: &str) -> Result<BlobId> {
    let state = State { name: name.into(), init: Init::ZEROS, trainable: false };
    new.state(state, old[blob].ty.clone(), old[blob].place)
}

fn without_their_loops(graph: &Graph, kept: &[BlobId], names: &[String]) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    let mut replaced: HashSet<OpId> = HashSet::new();
    // For the next value of a weight, its copies.
    let mut copies: HashMap<BlobId, Vec<BlobId>> = HashMap::new();
    for (&blob, name) in kept.iter().zip(names) {
        let state = derived_state(&mut rewriter.new, graph, blob, name)?;
        rewriter.map(blob, state);
        replaced.extend(graph[blob].producer());
        if let Some(next) = rounded_weight(graph, blob) {
            copies.entry(next).or_default().push(blob);
        }
    }
    for op in graph.ops().filter(|op| !replaced.contains(op)) {
        rewriter.keep(op)?;
        for output in &graph[op].outputs {
            for &copy in copies.get(output).into_iter().flatten() {
                let rounding = &graph[graph[copy].producer().expect("a loop makes each copy")];
                let weight = rewriter.get(*output);
                let next = rewriter.new.apply(rounding.op.clone(), &[weight], &graph[op].site)?;
                let state = rewriter.get(copy);
                rewriter.new.add_update(Update { state, next, required: true })?;
            }
        }
    }
    prune(&rewriter.finish()?)
}

fn prologue(graph: &Graph, kept: &[BlobId], names: &[String]) -> Result<Graph> {
    let mut needed: HashSet<BlobId> = kept.iter().copied().collect();
    let mut loops = Vec::new();
    for op in graph.ops().rev() {
        if graph[op].outputs.iter().any(|output| needed.contains(output)) {
            needed.extend(&graph[op].inputs);
            loops.push(op);
        }
    }
    let mut rewriter = Rewriter::empty(graph);
    for blob in graph.blobs().filter(|blob| needed.contains(blob)) {
        rewriter.keep_source(blob)?;
    }
    loops.into_iter().rev().try_for_each(|op| rewriter.keep(op))?;
    for (&blob, name) in kept.iter().zip(names) {
        let state = derived_state(&mut rewriter.new, graph, blob, name)?;
        let next = rewriter.get(blob);
        rewriter.new.add_update(Update { state, next, required: true })?;
    }
    Ok(rewriter.new)
}
