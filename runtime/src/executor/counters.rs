//! Counts down to each node's turn, in the steps that are in flight. These counters are all that
//! orders one node after another, so `tests/counters.rs` runs this file under loom.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crossbeam::utils::CachePadded;

use super::{AtomicU32, AtomicUsize, Edges};

/// The most steps that run at once.
pub const IN_FLIGHT: usize = 2;
/// Sets of counters, which steps take in turn. The two steps in flight also count down for the one
/// after them, and an even number lets a step's slot give its parity.
pub const RING: usize = 4;

pub struct Counters {
    /// The nodes that wait for no other of their step. They wait for its submission instead.
    roots: Vec<u32>,
    /// The number of nodes that no other of their step waits for.
    sinks: usize,
    slots: [CachePadded<Slot>; RING],
}

/// The progress of one step.
struct Slot {
    /// The number of steps submitted before it.
    number: AtomicUsize,
    batch: AtomicUsize,
    /// For each node, how many it still waits for.
    waiting: Vec<AtomicU32>,
    sinks_left: CachePadded<AtomicUsize>,
}

fn prerequisites(edges: &Edges) -> u32 {
    edges.from_same_step.max(1) + edges.from_last_step
}

impl Counters {
    pub fn new<'a>(nodes: impl Iterator<Item = &'a Edges> + Clone) -> Self {
        let slot = |slot: usize| {
            // The very first step has none before it.
            let count = |node: &Edges| {
                prerequisites(node) - if slot == 0 { node.from_last_step } else { 0 }
            };
            let waiting = nodes.clone().map(count).map(AtomicU32::new).collect();
            let (number, batch, sinks_left) = Default::default();
            CachePadded::new(Slot { number, batch, waiting, sinks_left })
        };
        let roots = (0..).zip(nodes.clone()).filter(|(_, node)| node.from_same_step == 0);
        Self {
            roots: roots.map(|(index, _)| index).collect(),
            sinks: nodes.clone().filter(|node| node.same_step.is_empty()).count(),
            slots: std::array::from_fn(slot),
        }
    }

    /// Starts the step with this number. `ready` gets each node that can now run, and its slot.
    pub fn submit(&self, number: usize, batch: usize, mut ready: impl FnMut(u32, usize)) {
        let slot = &self.slots[number % RING];
        slot.number.store(number, Relaxed);
        slot.batch.store(batch, Relaxed);
        slot.sinks_left.store(self.sinks, Relaxed);
        self.count_down(&self.roots, number % RING, &mut ready);
    }

    /// Tells the nodes that wait for this one. Returns whether it was the last of its step.
    pub fn finish(
        &self,
        (index, edges): (u32, &Edges),
        slot: usize,
        mut ready: impl FnMut(u32, usize),
    ) -> bool {
        self.slots[slot].waiting[index as usize].store(prerequisites(edges), Relaxed);
        self.count_down(&edges.next_step, (slot + 1) % RING, &mut ready);
        self.count_down(&edges.same_step, slot, &mut ready);
        edges.same_step.is_empty() && self.slots[slot].sinks_left.fetch_sub(1, AcqRel) == 1
    }

    fn count_down(&self, nodes: &[u32], slot: usize, ready: &mut impl FnMut(u32, usize)) {
        for &index in nodes {
            if self.slots[slot].waiting[index as usize].fetch_sub(1, AcqRel) == 1 {
                ready(index, slot);
            }
        }
    }

    pub fn has_finished(&self, slot: usize) -> bool {
        self.slots[slot].sinks_left.load(Acquire) == 0
    }

    /// The number of steps that were submitted before the one in this slot.
    pub fn number(&self, slot: usize) -> usize {
        self.slots[slot].number.load(Relaxed)
    }

    pub fn batch(&self, slot: usize) -> usize {
        self.slots[slot].batch.load(Relaxed)
    }
}
