//! The three passes that let state be updated in place.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, HashSet},
};

use purine_core::{BlobId, Extent, Graph, OpId, Result, Rewriter, Update, structural::Copy};

use super::elements;
use crate::kernel::can_overwrite;

fn duplicate(graph: &mut Graph, blob: BlobId) -> Result<BlobId> {
    graph.apply(Copy, &[blob], &graph.site_of(blob))
}

/// Copies the outputs that would lie in a state's buffer, where the next step could change them, and
/// the next values that no op of their own produces.
pub fn detach_from_state(graph: &Graph) -> Result<Graph> {
    let mut graph = graph.clone();
    let mut nexts = HashSet::new();
    for update in graph.take_updates() {
        let own = graph[update.next].producer().is_some() && nexts.insert(update.next);
        let next = if own { update.next } else { duplicate(&mut graph, update.next)? };
        graph.add_update(Update { next, ..update })?;
    }
    let outputs = graph.outputs().to_vec();
    graph.retain_outputs(|_| false);
    for (name, blob) in outputs {
        let in_state = graph[blob].state().is_some() || nexts.contains(&blob);
        let blob = if in_state { duplicate(&mut graph, blob)? } else { blob };
        graph.add_output(&name, blob)?;
    }
    Ok(graph)
}

/// Keeps the order of wiring, except that each update runs as soon as its state has been read for
/// the last time. That frees its gradient early, and lets the next step begin.
pub fn order(graph: &Graph) -> Result<Graph> {
    // Another rank may have to answer before a read can come, so what it waits for keeps its turn.
    let mut awaited = vec![false; graph.node_count()];
    for op in graph.ops().rev() {
        let mut readers = graph[op].outputs.iter().flat_map(|&output| graph.consumers(output));
        awaited[op.index()] =
            graph[op].op.has_effect() || readers.any(|reader| awaited[reader.index()]);
    }
    let writers = graph.updates().iter().filter_map(|u| Some((u.state, graph[u.next].producer()?)));
    let writers: HashMap<BlobId, OpId> = writers.filter(|(_, op)| !awaited[op.index()]).collect();
    // For each op: the inputs that it still lacks, and the reads of its state that are still to come.
    let mut lacking = vec![0usize; graph.node_count()];
    let mut reads = vec![0usize; graph.node_count()];
    let overwriters = |op: OpId| {
        let writers = graph[op].inputs.iter().filter_map(|input| writers.get(input).copied());
        writers.filter(move |&writer| writer != op)
    };
    for op in graph.ops() {
        lacking[op.index()] =
            graph[op].inputs.iter().filter(|&&b| graph[b].producer().is_some()).count();
        overwriters(op).for_each(|writer| reads[writer.index()] += 1);
    }
    let updaters: HashSet<OpId> = writers.values().copied().collect();
    let settings = settings(graph);
    let is_read =
        |op: OpId| graph[op].outputs.iter().any(|&it| graph.consumers(it).next().is_some());
    // An update that waits for reads goes last: it is taken early only if those reads need its result.
    // A count that others need is the exception. Copying it costs nothing, and it would hold them all up.
    let rank = |op: OpId, reads: &[usize]| match (updaters.contains(&op), reads[op.index()]) {
        (true, 0) => Reverse((0, op)),
        (false, _) if settings.contains(&op) => Reverse((0, op)),
        (true, _) if settings.contains(&op) && is_read(op) => Reverse((1, op)),
        (false, _) => Reverse((2, op)),
        (true, _) => Reverse((3, op)),
    };

    let mut rewriter = Rewriter::new(graph)?;
    let mut ready: BinaryHeap<_> =
        graph.ops().filter(|op| lacking[op.index()] == 0).map(|op| rank(op, &reads)).collect();
    let mut done = vec![false; graph.node_count()];
    while let Some(Reverse((_, op))) = ready.pop() {
        if std::mem::replace(&mut done[op.index()], true) {
            continue;
        }
        rewriter.keep(op)?;
        for writer in overwriters(op) {
            reads[writer.index()] -= 1;
            if reads[writer.index()] == 0 && lacking[writer.index()] == 0 {
                ready.push(rank(writer, &reads));
            }
        }
        for reader in graph[op].outputs.iter().flat_map(|&output| graph.consumers(output)) {
            lacking[reader.index()] -= 1;
            if lacking[reader.index()] == 0 {
                ready.push(rank(reader, &reads));
            }
        }
    }
    rewriter.finish()
}

/// The ops that make single numbers from state alone, as the learning rate is made.
fn settings(graph: &Graph) -> HashSet<OpId> {
    let mut settings = HashSet::new();
    for op in graph.ops() {
        let node = &graph[op];
        let is_at_hand = |&input: &BlobId| match graph[input].producer() {
            Some(producer) => settings.contains(&producer),
            None => graph[input].state().is_some(),
        };
        let is_single = |&output: &BlobId| elements(graph, output) == Extent::ONE;
        if !node.op.has_effect()
            && node.inputs.iter().all(is_at_hand)
            && node.outputs.iter().all(is_single)
        {
            settings.insert(op);
        }
    }
    settings
}

/// Ends the step with a copy into each state that its update cannot overwrite directly.
pub fn commit(graph: &Graph) -> Result<Graph> {
    let mut committed = graph.clone();
    let reads = reads_by_writers(graph);
    for update in committed.take_updates() {
        let next = if overwrites(graph, update, &reads) {
            update.next
        } else {
            duplicate(&mut committed, update.next)?
        };
        committed.add_update(Update { next, ..update })?;
    }
    Ok(committed)
}

/// The indices among an op's inputs at which it reads a blob.
type Reads = HashMap<(OpId, BlobId), Vec<usize>>;

/// Those of the ops that make next values. One such op may update thousands of states.
fn reads_by_writers(graph: &Graph) -> Reads {
    let writers = graph.updates().iter().filter_map(|update| graph[update.next].producer());
    let mut reads = Reads::new();
    for writer in writers.collect::<HashSet<_>>() {
        for (index, &input) in graph[writer].inputs.iter().enumerate() {
            reads.entry((writer, input)).or_default().push(index);
        }
    }
    reads
}

/// Whether the op that makes the next value is the state's last reader, and reads it only in place.
fn overwrites(graph: &Graph, Update { state, next, .. }: Update, reads: &Reads) -> bool {
    let Some(writer) = graph[next].producer() else { return false };
    let output = graph[writer].outputs.binary_search(&next).expect("outputs are made in order");
    let reads = reads.get(&(writer, state)).map_or(&[][..], Vec::as_slice);
    graph.consumers(state).all(|reader| reader <= writer)
        && reads.len() <= 1
        && reads.iter().all(|&input| can_overwrite(graph, writer, input, output))
}
