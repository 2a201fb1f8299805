//! A model of the memory and the time that one part of the batch takes on one device.
//!
//! Only activations count, which are the blobs that grow with the batch. So a choice made here
//! serves for every batch size.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use purine_core::{BlobId, Graph, OpId, primitive::Primitive, structural::Copy};

use crate::{gpu::is_gpu, passes::elements};

/// The batch at which activations and arithmetic are counted.
const BATCH: usize = 32;
/// About how much arithmetic a CPU does in the time that it takes to move a byte.
const CPU_FLOPS_PER_BYTE: f64 = 16.0;
/// The same for a GPU's tensor cores.
const GPU_FLOPS_PER_BYTE: f64 = 128.0;
/// What one node of a loop costs for each element, in the arithmetic of a matrix product.
const FLOPS_PER_NODE: f64 = 4.0;

/// The ops that work on some samples, in order.
pub struct Timeline {
    pub tasks: Vec<Task>,
    /// In the order in which they are made.
    pub activations: Vec<Activation>,
    /// The position before which the most memory is held. The forward pass ends about there.
    pub turn: usize,
}

/// An op, with its activations by their indices.
pub struct Task {
    reads: Vec<usize>,
    writes: Range<usize>,
    /// In the bytes that could be moved meanwhile.
    pub time: f64,
}

pub struct Activation {
    pub blob: BlobId,
    pub bytes: f64,
    /// The position of the task that makes it.
    pub made: usize,
    /// The position of its last reader, or of its maker if it has none.
    pub last_read: usize,
    /// The same among the tasks before the turn.
    pub last_forward_read: usize,
    /// Whether it is made before the turn, by a task that can be repeated, for this device alone.
    pub can_be_dropped: bool,
}

/// A task that runs again, just before another. Both are positions.
pub struct Repeat {
    pub task: usize,
    pub before: usize,
}

/// What a step takes.
#[derive(Clone, Copy)]
pub struct Cost {
    /// The most bytes of activations that are alive together.
    pub memory: f64,
    pub time: f64,
}

impl Timeline {
    /// `exposed` are the blobs that outlast the step.
    pub fn of(graph: &Graph, ops: &[OpId], exposed: &HashSet<BlobId>) -> Self {
        let mut timeline = Self { tasks: Vec::new(), activations: Vec::new(), turn: 0 };
        let mut indices: HashMap<BlobId, usize> = HashMap::new();
        for (position, &op) in ops.iter().enumerate() {
            let node = &graph[op];
            let reads: Vec<usize> =
                node.inputs.iter().filter_map(|input| indices.get(input).copied()).collect();
            reads.iter().for_each(|&read| timeline.activations[read].last_read = position);

            let can_repeat = node.op.is::<Primitive>()
                && !node.site.urgent
                && !node.outputs.iter().any(|output| exposed.contains(output));
            let first = timeline.activations.len();
            for &blob in node.outputs.iter().filter(|&&blob| graph[blob].ty.shape.has_batch()) {
                indices.insert(blob, timeline.activations.len());
                timeline.activations.push(Activation {
                    blob,
                    bytes: bytes(graph, blob),
                    made: position,
                    last_read: position,
                    last_forward_read: position,
                    can_be_dropped: can_repeat && !travels(graph, blob),
                });
            }
            let writes = first..timeline.activations.len();
            timeline.tasks.push(Task { reads, writes, time: time(graph, op) });
        }
        timeline.find_turn();
        timeline
    }

    fn find_turn(&mut self) {
        let held = self.activations.iter().map(|it| (it.made + 1..it.last_read + 1, it.bytes));
        let held = totals(self.tasks.len(), held);
        self.turn = (0..held.len()).max_by(|&a, &b| held[a].total_cmp(&held[b])).unwrap_or(0);
        for (position, task) in self.tasks[..self.turn].iter().enumerate() {
            task.reads.iter().for_each(|&read| self.activations[read].last_forward_read = position);
        }
        for activation in &mut self.activations {
            activation.can_be_dropped &= activation.made < self.turn;
        }
    }

    /// What must run again if these activations are dropped, in order. No task runs more than twice.
    pub fn repeats(&self, is_dropped: &[bool]) -> Vec<Repeat> {
        let mut repeats: Vec<Repeat> = Vec::new();
        let mut is_repeated = vec![false; self.turn];
        for before in self.turn..self.tasks.len() {
            let first = repeats.len();
            let mut wanted = self.tasks[before].reads.clone();
            while let Some(read) = wanted.pop() {
                let task = self.activations[read].made;
                if is_dropped[read] && !std::mem::replace(&mut is_repeated[task], true) {
                    repeats.push(Repeat { task, before });
                    wanted.extend(&self.tasks[task].reads);
                }
            }
            repeats[first..].sort_by_key(|repeat| repeat.task);
        }
        repeats
    }

    /// Plays the step with these activations dropped.
    pub fn cost(&self, is_dropped: &[bool]) -> Cost {
        let mut repeats = self.repeats(is_dropped).into_iter().peekable();
        let mut order: Vec<(usize, bool)> = Vec::new();
        for position in 0..self.tasks.len() {
            while let Some(repeat) = repeats.next_if(|repeat| repeat.before == position) {
                order.push((repeat.task, true));
            }
            order.push((position, false));
        }

        // The life and the size of every buffer, and the buffer that each activation is read from.
        let mut buffers: Vec<(Range<usize>, f64)> = Vec::new();
        let mut sources = vec![0; self.activations.len()];
        for (moment, &(position, is_repeat)) in order.iter().enumerate() {
            let task = &self.tasks[position];
            task.reads.iter().for_each(|&read| buffers[sources[read]].0.end = moment + 1);
            for written in task.writes.clone() {
                if !is_repeat || is_dropped[written] {
                    sources[written] = buffers.len();
                }
                buffers.push((moment..moment + 1, self.activations[written].bytes));
            }
        }
        Cost {
            memory: totals(order.len(), buffers.into_iter()).into_iter().fold(0.0, f64::max),
            time: order.iter().map(|&(position, _)| self.tasks[position].time).sum(),
        }
    }
}

/// For each of `len` positions, the sum of the amounts whose ranges hold it.
pub fn totals(len: usize, amounts: impl Iterator<Item = (Range<usize>, f64)>) -> Vec<f64> {
    let mut totals = vec![0.0; len + 1];
    for (range, amount) in amounts.filter(|(range, _)| !range.is_empty()) {
        totals[range.start] += amount;
        totals[range.end] -= amount;
    }
    totals.truncate(len);
    for position in 1..len {
        totals[position] += totals[position - 1];
    }
    totals
}

fn bytes(graph: &Graph, blob: BlobId) -> f64 {
    elements(graph, blob).at(BATCH) as f64 * graph[blob].ty.dtype.size() as f64
}

/// A blob that goes to another device has memory of its own, which dropping it would not free.
fn travels(graph: &Graph, blob: BlobId) -> bool {
    let home = graph.site_of(blob);
    graph.consumers(blob).map(|reader| &graph[reader]).any(|reader| {
        reader.op.is::<Copy>() || reader.op.has_effect() || !reader.site.is_beside(&home)
    })
}

fn time(graph: &Graph, op: OpId) -> f64 {
    let node = &graph[op];
    let operands = node.inputs.iter().chain(&node.outputs);
    let activations = operands.filter(|&&blob| graph[blob].ty.shape.has_batch());
    let moved: f64 = activations.map(|&blob| bytes(graph, blob)).sum();
    let Some(primitive) = node.op.downcast::<Primitive>() else { return moved };
    let flops = match primitive.as_loop() {
        Some(body) => {
            FLOPS_PER_NODE * body.program.nodes().len() as f64 * body.size().at(BATCH) as f64
        }
        None => primitive.flops(BATCH),
    };
    let flops_per_byte =
        if is_gpu(node.site.place.device) { GPU_FLOPS_PER_BYTE } else { CPU_FLOPS_PER_BYTE };
    moved + flops / flops_per_byte
}
