//! The executor's own counters under loom, which tries the interleavings and the stale reads that the
//! memory model allows, and fails on any two uses of a cell that nothing orders.

#![allow(unsafe_code)]

#[path = "../src/executor/counters.rs"]
mod counters;

use counters::{Counters, IN_FLIGHT, RING};
use loom::{
    cell::UnsafeCell,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize},
    },
    thread,
};

struct Edges {
    same_step: Vec<u32>,
    next_step: Vec<u32>,
    from_same_step: u32,
    from_last_step: u32,
}

/// Enough for a slot to be used again.
const STEPS: usize = RING + 1;

/// Two nodes that each write a term, and one that adds both to a state and gives that as its output.
struct Step {
    edges: [Edges; 3],
    counters: Counters,
    terms: [UnsafeCell<usize>; 2],
    state: UnsafeCell<usize>,
    outputs: [UnsafeCell<usize>; 2],
}

fn read(cell: &UnsafeCell<usize>) -> usize {
    // SAFETY: loom panics before an access that races with another.
    cell.with(|value| unsafe { *value })
}

fn write(cell: &UnsafeCell<usize>, new: usize) {
    // SAFETY: as above.
    cell.with_mut(|value| unsafe { *value = new });
}

impl Step {
    fn new() -> Self {
        let term = || Edges {
            same_step: vec![2],
            next_step: vec![],
            from_same_step: 0,
            from_last_step: 1,
        };
        let sum = Edges {
            same_step: vec![],
            next_step: vec![0, 1],
            from_same_step: 2,
            from_last_step: 0,
        };
        let (edges, (terms, state, outputs)) = ([term(), term(), sum], Default::default());
        Self { counters: Counters::new(edges.iter()), edges, terms, state, outputs }
    }

    /// Runs a node, and all that it makes ready. No queue lends its ordering to the counters.
    fn run(&self, index: u32, slot: usize) {
        match self.terms.get(index as usize) {
            Some(term) => write(term, self.counters.batch(slot) + self.counters.number(slot)),
            None => {
                write(&self.state, read(&self.state) + self.terms.iter().map(read).sum::<usize>());
                write(&self.outputs[slot % 2], read(&self.state));
            }
        }
        let (node, mut ready) = ((index, &self.edges[index as usize]), Vec::new());
        self.counters.finish(node, slot, |index, slot| ready.push((index, slot)));
        ready.into_iter().for_each(|(index, slot)| self.run(index, slot));
    }
}

#[test]
fn each_node_runs_once_in_each_step_and_sees_all_that_it_waited_for() {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(3), 10_000);
    model.check(|| {
        let (step, mut helpers) = (Arc::new(Step::new()), Vec::new());
        for finished in 0..STEPS {
            let first = if finished == 0 { 0 } else { finished + IN_FLIGHT - 1 };
            for number in first..STEPS.min(finished + IN_FLIGHT) {
                step.counters.submit(number, 10, |index, slot| match helpers.len() < 2 {
                    true => {
                        let step = step.clone();
                        helpers.push(thread::spawn(move || step.run(index, slot)));
                    }
                    false => step.run(index, slot),
                });
            }
            while !step.counters.has_finished(finished % RING) {
                thread::yield_now();
            }
            let expected: usize = (0..=finished).map(|number| 2 * (10 + number)).sum();
            assert_eq!(read(&step.outputs[finished % 2]), expected);
        }
        helpers.into_iter().for_each(|helper| helper.join().unwrap());
    });
}
