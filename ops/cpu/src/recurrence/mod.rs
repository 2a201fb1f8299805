//! Recurrent layers. Sequences are independent, so each task takes some of them through all their
//! steps and never waits for another. Threads that are left over share each step's product. The weight
//! is packed once for all tasks and steps.

mod cells;

use std::ops::Range;

use purine_core::{Result, primitive::Recurrence};

use crate::{
    Cpu, Finish, Io, Kernel,
    gemm::{Axis, Product, ROWS, Right, packed_len},
    parallel::{Disjoint, portion},
};

pub(crate) fn prepare(recurrence: Recurrence) -> Result<Kernel> {
    let pass = if recurrence.is_gradient { backward } else { forward };
    Kernel::with_scratch(packed_len::<f32>(weight_sizes(recurrence)), move |io| {
        pass(recurrence, io)
    })
}

/// The depth and the columns of a pass's product.
fn weight_sizes(recurrence: Recurrence) -> [usize; 2] {
    let [hidden, gates] = [recurrence.hidden, recurrence.gate_width()];
    if recurrence.is_gradient { [gates, hidden] } else { [hidden, gates] }
}

/// The recurrent weight, as the right factor of each step's product.
struct Weight<'a> {
    packed: &'a [f32],
    sizes: [usize; 2],
}

/// Rows of a matrix: where the first starts, and the distance between them.
#[derive(Clone, Copy)]
struct Rows {
    start: usize,
    stride: usize,
}

impl<'a> Weight<'a> {
    fn pack(io: &mut Io<'a>, recurrence: Recurrence) -> Self {
        let sizes = weight_sizes(recurrence);
        let right: Right<f32> = if recurrence.is_gradient {
            Right::Rows(io.input(0), Axis::even(0, sizes[0], recurrence.hidden))
        } else {
            Right::Columns(io.input(0), recurrence.hidden)
        };
        let packed = io.scratch();
        right.pack_all(io.cpu, sizes, packed);
        Self { packed, sizes }
    }

    /// Multiplies `count` rows of `left` by the weight, into rows of `out`.
    fn multiply(
        &self,
        cpu: &Cpu,
        count: usize,
        (left, left_rows): (&[f32], Rows),
        (out, out_rows): (&mut [f32], Rows),
        finish: Finish,
    ) {
        let axis = |rows: Rows| Axis::even(rows.start, count, rows.stride);
        let product = Product {
            left,
            rows: axis(left_rows),
            depth: Axis::even(0, self.sizes[0], 1),
            right: Right::Packed(self.packed),
            columns: self.sizes[1],
            out_rows: axis(out_rows),
            finish,
        };
        product.run(cpu, out);
    }
}

/// Calls `body` in parallel with runs of samples, and with those samples' parts of two outputs.
fn each_group(
    cpu: &Cpu,
    samples: usize,
    outputs: [&mut [f32]; 2],
    body: impl Fn(Range<usize>, [&mut [f32]; 2]) + Sync,
) {
    // With fewer rows than half a tile, reading the weight takes longer than the arithmetic.
    let groups = samples.div_ceil(ROWS / 2).min(cpu.pool.threads());
    let outputs = outputs.map(Disjoint::new);
    cpu.pool.for_each(groups, |group| {
        let own = portion(samples, groups, group);
        let parts = outputs.each_ref().map(|all| {
            let width = all.len / samples;
            // SAFETY: each group runs once, and has samples of its own.
            unsafe { all.part(own.start * width..own.end * width) }
        });
        body(own, parts);
    });
}

/// The `index`th row of this width.
fn row(all: &[f32], index: usize, width: usize) -> &[f32] {
    &all[index * width..][..width]
}

fn row_mut(all: &mut [f32], index: usize, width: usize) -> &mut [f32] {
    &mut all[index * width..][..width]
}

fn forward(recurrence: Recurrence, io: &mut Io) {
    let Recurrence { cell, length, .. } = recurrence;
    let term_width = recurrence.term_width();
    let state_width = recurrence.state_width();
    let weight = Weight::pack(io, recurrence);
    let [initial, mask, terms] = [1, 2, 3].map(|input| io.input::<f32>(input));
    let outputs = [io.output(0), io.output(1)];
    let cpu = io.cpu;
    each_group(cpu, recurrence.samples.at(io.batch()), outputs, |own, [states, activations]| {
        let mut current = initial[own.start * state_width..own.end * state_width].to_vec();
        for (position, _) in recurrence.steps() {
            let previous = (&current[..], Rows { start: 0, stride: state_width });
            let products = Rows { start: position * term_width, stride: length * term_width };
            weight.multiply(cpu, own.len(), previous, (activations, products), Finish::NONE);
            for (index, sample) in own.clone().enumerate() {
                let token = sample * length + position;
                let own_token = index * length + position;
                let before = row_mut(&mut current, index, state_width);
                let after = row_mut(states, own_token, state_width);
                let activations = row_mut(activations, own_token, term_width);
                cells::advance(
                    cpu,
                    cell,
                    row(terms, token, term_width),
                    before,
                    activations,
                    after,
                );
                if mask[token] == 0.0 {
                    after.copy_from_slice(before);
                } else {
                    before.copy_from_slice(after);
                }
            }
            cpu.pool.run_urgent();
        }
    });
}

fn backward(recurrence: Recurrence, io: &mut Io) {
    let Recurrence { cell, length, .. } = recurrence;
    let term_width = recurrence.term_width();
    let state_width = recurrence.state_width();
    let weight = Weight::pack(io, recurrence);
    let [initial, mask, states, activations, state_grads] =
        [1, 2, 3, 4, 5].map(|input| io.input::<f32>(input));
    let outputs = [io.output(0), io.output(1)];
    let cpu = io.cpu;
    // `carried` is the gradient of the state before the step that was handled last.
    each_group(cpu, recurrence.samples.at(io.batch()), outputs, |own, [term_grads, carried]| {
        carried.fill(0.0);
        for (position, earlier) in recurrence.steps().rev() {
            for (index, sample) in own.clone().enumerate() {
                let token = sample * length + position;
                let carried = row_mut(carried, index, state_width);
                let direct = row(state_grads, token, state_width);
                carried.iter_mut().zip(direct).for_each(|(sum, term)| *sum += term);
                let term_grads = row_mut(term_grads, index * length + position, term_width);
                if mask[token] == 0.0 {
                    term_grads.fill(0.0);
                    continue;
                }
                let step = cells::Step {
                    before: match earlier {
                        Some(earlier) => row(states, sample * length + earlier, state_width),
                        None => row(initial, sample, state_width),
                    },
                    activations: row(activations, token, term_width),
                    after: row(states, token, state_width),
                };
                cells::differentiate(cpu, cell, step, carried, term_grads);
            }
            let gates = Rows { start: position * term_width, stride: length * term_width };
            let out = (&mut *carried, Rows { start: 0, stride: state_width });
            let add = Finish { accumulate: true, ..Finish::NONE };
            weight.multiply(cpu, own.len(), (term_grads, gates), out, add);
            cpu.pool.run_urgent();
        }
    });
}
