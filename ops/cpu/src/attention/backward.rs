//! Attention's three gradients, from weights that are computed again a tile at a time.
//!
//! All the bands that one head of keys serves add to the same gradients, so they are one thread's.
//! Where such heads are few, their bands are dealt out to *parts*, whose sums are added in order.

use std::ops::Range;

use purine_core::primitive::Attention;
use smallvec::SmallVec;

use super::{
    BAND, Band, Heads, Matrix, Problem, TASK_WORK, TILE_KEYS,
    tile::{Left, Multiplier, Scores, TILE_LEN, room_for},
};
use crate::{
    Cpu, Io,
    element::Element,
    parallel::Disjoint,
    simd::{Vector, math},
    workspace,
};

/// The tasks that parts make up to, unless the threads need more.
const WANTED_TASKS: usize = 8;

pub(super) fn parts(sizes: &Attention, batch: usize, threads: usize) -> usize {
    let Attention { heads, key_heads, queries, keys, width, value_width, .. } = *sizes;
    let group = heads / key_heads;
    let bands = group * queries.div_ceil(BAND);
    let work = (group * queries).saturating_mul(keys * (width + value_width));
    let wanted = WANTED_TASKS.max(2 * threads) / (sizes.samples.at(batch) * key_heads).max(1);
    wanted.min(bands / 2).min(work / TASK_WORK).max(1)
}

/// The floats in the gradients of one head's keys, and then of its values.
fn sums_len(sizes: &Attention) -> usize {
    sizes.keys * (sizes.width + sizes.value_width)
}

/// The sums of each part of each head, if there are several.
pub(super) fn scratch(sizes: &Attention, batch: usize, parts: usize) -> usize {
    let items = sizes.samples.at(batch) * sizes.key_heads * parts;
    if parts > 1 { items * sums_len(sizes) } else { 0 }
}

/// Matrices that lie as `[samples, tokens, heads, width]`, and whose parts go to different threads.
struct Gradient<'a, T> {
    values: Disjoint<'a, T>,
    tokens: usize,
    heads: usize,
    width: usize,
}

impl<'a, T: Element> Gradient<'a, T> {
    fn new(values: &'a mut [T], [tokens, heads, width]: [usize; 3]) -> Self {
        Self { values: Disjoint::new(values), tokens, heads, width }
    }

    /// Stores some tokens of one head, each as the sum of its dense rows in `parts`.
    ///
    /// # Safety
    /// Those tokens of that head must not be in use elsewhere.
    unsafe fn store(
        &self,
        cpu: &Cpu,
        [sample, head]: [usize; 2],
        tokens: Range<usize>,
        parts: &[&[f32]],
    ) {
        vectorised!(cpu, |V| for (row, token) in tokens.enumerate() {
            let start = ((sample * self.tokens + token) * self.heads + head) * self.width;
            // SAFETY: the caller's promise.
            let out = unsafe { self.values.part(start..start + self.width) };
            for (vector, out) in out.chunks_mut(V::LANES).enumerate() {
                let mut sum = V::zero();
                for part in parts {
                    sum = sum + V::load(&part[row * self.width + vector * V::LANES..]);
                }
                T::store(sum, out);
            }
        });
    }
}

/// What the forward pass gave, the gradient that comes back, and those that it leads to.
struct Backward<'a, T> {
    problem: &'a Problem<'a, T>,
    cpu: &'a Cpu,
    output: Heads<'a, T>,
    logarithms: &'a [f32],
    output_grad: Heads<'a, T>,
    query_grad: Gradient<'a, T>,
    key_grad: Gradient<'a, T>,
    value_grad: Gradient<'a, T>,
}

/// The slices that one band needs.
const ROOMS: usize = 11;

/// Their lengths, in the order in which a band names them.
fn room<T: Element>(problem: &Problem<T>) -> [usize; ROOMS] {
    let Attention { width, value_width, .. } = *problem.sizes;
    let [queries, grads] = [room_for(BAND, width), room_for(BAND, value_width)];
    let keys = room_for(TILE_KEYS, width);
    [
        queries,
        queries,
        queries,
        grads,
        grads,
        keys,
        TILE_LEN,
        TILE_LEN,
        problem.spare_len(),
        BAND,
        BAND,
    ]
}

pub(super) fn run<'a, T: Element>(problem: &'a Problem<'a, T>, parts: usize, io: &mut Io) {
    let Attention { heads, key_heads, queries, keys, width, value_width, .. } = *problem.sizes;
    let cpu = io.cpu;
    let view = problem.sizes.grad.as_ref().expect("the backward pass has a gradient");
    let token = heads * value_width;
    let backward = Backward {
        problem,
        cpu,
        output: Heads { values: io.input(3), strides: [queries * token, value_width, token, 1] },
        logarithms: io.input(4),
        output_grad: Heads::new(io, 5, view),
        query_grad: Gradient::new(io.output(0), [queries, heads, width]),
        key_grad: Gradient::new(io.output(1), [keys, key_heads, width]),
        value_grad: Gradient::new(io.output(2), [keys, key_heads, value_width]),
    };
    let len = sums_len(problem.sizes);
    let scratch = io.scratch();
    let shared = Disjoint::new(scratch);
    let items = problem.samples * key_heads * parts;
    let per_task = problem.items_per_task(2 * heads / key_heads * queries / parts);
    let room = room(problem);
    let floats: [usize; ROOMS + 1] = std::array::from_fn(|index| {
        room.get(index).copied().unwrap_or(if parts == 1 { len } else { 0 })
    });
    cpu.pool.for_each(items.div_ceil(per_task), |task| {
        workspace::with(floats, [Multiplier::table_len(problem.sizes); 3], |floats, tables| {
            let [mut room @ .., own_sums] = floats;
            let mut multiplier = Multiplier { cpu, tables };
            for item in task * per_task..items.min((task + 1) * per_task) {
                let head = item / parts;
                // SAFETY: each item has its own bands and sums, and with one part its own head.
                unsafe {
                    let sums = if parts == 1 {
                        &mut *own_sums
                    } else {
                        shared.part(item * len..(item + 1) * len)
                    };
                    backward.part(&mut multiplier, head, [item % parts, parts], &mut room, sums);
                    if parts == 1 {
                        backward.store_sums(head, 0..keys, sums);
                    }
                }
            }
        });
    });
    if parts > 1 {
        let tiles = keys.div_ceil(TILE_KEYS);
        cpu.pool.for_each(items / parts * tiles, |task| {
            let head = task / tiles;
            let first = task % tiles * TILE_KEYS;
            let sums = &scratch[head * parts * len..][..parts * len];
            // SAFETY: each task has its own keys of one head.
            unsafe { backward.store_sums(head, first..keys.min(first + TILE_KEYS), sums) };
        });
    }
}

/// A `head` here is a head of keys, counted through the samples.
impl<T: Element> Backward<'_, T> {
    /// Writes the gradients of one part's bands, and fills `sums` with what they give the keys and values.
    ///
    /// # Safety
    /// The gradients of those bands must not be in use elsewhere.
    unsafe fn part(
        &self,
        multiplier: &mut Multiplier,
        head: usize,
        [part, parts]: [usize; 2],
        room: &mut [&mut [f32]; ROOMS],
        sums: &mut [f32],
    ) {
        let Attention { heads, key_heads, .. } = *self.problem.sizes;
        let group = heads / key_heads;
        sums.fill(0.0);
        for index in (0..group * self.problem.bands()).rev().skip(part).step_by(parts) {
            let query_head = head % key_heads * group + index % group;
            let band =
                self.problem.band(head / key_heads, query_head, index / group, self.cpu.lanes());
            // SAFETY: the caller's promise.
            unsafe { self.band(multiplier, &band, room, sums) };
            self.cpu.pool.run_urgent();
        }
    }

    /// Stores the gradients of some keys and their values, from the sums of each of a head's parts.
    ///
    /// # Safety
    /// Those gradients must not be in use elsewhere.
    unsafe fn store_sums(&self, head: usize, tokens: Range<usize>, sums: &[f32]) {
        let sizes @ &Attention { key_heads, keys, width, .. } = self.problem.sizes;
        for (gradient, start) in [(&self.key_grad, 0), (&self.value_grad, keys * width)] {
            let parts = sums.chunks_exact(sums_len(sizes).max(1));
            let parts: SmallVec<[_; 8]> =
                parts.map(|part| &part[start + tokens.start * gradient.width..]).collect();
            // SAFETY: the caller's promise.
            unsafe {
                gradient.store(
                    self.cpu,
                    [head / key_heads, head % key_heads],
                    tokens.clone(),
                    &parts,
                )
            };
        }
    }

    /// Writes a band's gradient, and adds to those of the keys and values that it sees.
    ///
    /// # Safety
    /// The band's gradient must not be in use elsewhere.
    unsafe fn band(
        &self,
        multiplier: &mut Multiplier,
        band: &Band,
        room: &mut [&mut [f32]; ROOMS],
        sums: &mut [f32],
    ) {
        let Self { problem, cpu, .. } = *self;
        let Attention { keys, width, value_width, .. } = *problem.sizes;
        let Band { sample, head, key_head, pitch, .. } = *band;
        let [
            query_columns,
            query_rows,
            query_sums,
            grad_columns,
            grad_rows,
            key_rows,
            weights,
            score_grads,
            spare,
            logarithms,
            expected,
        ] = room;
        let (key_sums, value_sums) = sums.split_at_mut(keys * width);
        let len = band.queries.len();
        let corner = [band.queries.start, 0];
        let query_columns = (band, problem.query_columns(multiplier, band, query_columns));
        let queries = problem.queries.matrix(sample, head, corner);
        let query_rows = multiplier.right::<T, T>(queries, [len, width], query_rows);
        let grads = self.output_grad.matrix(sample, head, corner);
        let grad_columns = multiplier.right_transposed(grads, [len, value_width], grad_columns);
        let grad_rows = multiplier.right::<T, T>(grads, [len, value_width], grad_rows);
        let columns = self.column_terms(band, [&mut logarithms[..pitch], &mut expected[..pitch]]);
        query_sums.fill(0.0);

        for tile in problem.tiles(band) {
            let rows = tile.len();
            let mut scores = problem.scores(multiplier, query_columns, &tile, weights, spare);
            let values = problem.values.matrix(sample, key_head, [tile.start, 0]);
            let values: Left<T> = multiplier.left(values, [rows, value_width], spare);
            multiplier.multiply(
                [rows, pitch, value_width],
                (values, grad_columns),
                score_grads,
                false,
            );
            let factors = problem.dropout_factors(cpu, band, &tile, spare);
            differentiate(cpu, problem.scale, columns, factors, &mut scores, score_grads);

            let weights: Left<T> =
                multiplier.left(Matrix::with_pitch(scores.values, pitch), [rows, len], spare);
            let to_values = &mut value_sums[tile.start * value_width..];
            multiplier.multiply([rows, value_width, len], (weights, grad_rows), to_values, true);

            let score_grads = Matrix::with_pitch(score_grads, pitch);
            let by_keys: Left<T> = multiplier.left(score_grads, [rows, len], spare);
            let to_keys = &mut key_sums[tile.start * width..];
            multiplier.multiply([rows, width, len], (by_keys, query_rows), to_keys, true);

            let keys = problem.keys.matrix(sample, key_head, [tile.start, 0]);
            let key_rows = multiplier.right::<T, T>(keys, [rows, width], key_rows);
            let by_queries = multiplier.left_transposed::<T>(score_grads, [rows, pitch], spare);
            multiplier.multiply([len, width, rows], (by_queries, key_rows), query_sums, true);
        }
        // SAFETY: the caller's promise.
        unsafe { self.query_grad.store(cpu, [sample, head], band.queries.clone(), &[query_sums]) };
    }

    /// For each query: the logarithm of its normaliser, and the mean of its weights' gradients, which
    /// is the product of its output and the output's gradient.
    fn column_terms<'a>(
        &self,
        band: &Band,
        [logarithms, expected]: [&'a mut [f32]; 2],
    ) -> [&'a [f32]; 2] {
        let Attention { heads, queries, value_width, .. } = *self.problem.sizes;
        let len = band.queries.len();
        let first = (band.sample * heads + band.head) * queries + band.queries.start;
        logarithms[..len].copy_from_slice(&self.logarithms[first..][..len]);
        logarithms[len..].fill(f32::INFINITY);
        expected[len..].fill(0.0);
        vectorised!(self.cpu, |V| for (expected, query) in
            expected.iter_mut().zip(band.queries.clone())
        {
            let output =
                &self.output.matrix(band.sample, band.head, [query, 0]).values[..value_width];
            let grad =
                &self.output_grad.matrix(band.sample, band.head, [query, 0]).values[..value_width];
            let mut sum = V::zero();
            for (output, grad) in output.chunks(V::LANES).zip(grad.chunks(V::LANES)) {
                sum = T::load::<V>(output).mul_add(T::load(grad), sum);
            }
            *expected = sum.fold_lanes(
                #[inline(always)]
                |a, b| a + b,
            );
        });
        [logarithms, expected]
    }
}

/// Turns a tile's scores into the weights that the values met, and the gradients of those into the
/// gradients of the products of queries and keys.
fn differentiate(
    cpu: &Cpu,
    scale: f32,
    [logarithms, expected]: [&[f32]; 2],
    factors: Option<&[f32]>,
    scores: &mut Scores,
    grads: &mut [f32],
) {
    let pitch = logarithms.len();
    let lacking = scores.scale;
    let scores = &mut *scores.values;
    let grads = &mut grads[..scores.len()];
    vectorised!(cpu, |V| for first in (0..pitch).step_by(V::LANES) {
        let logarithm = V::load(&logarithms[first..]);
        let expected = V::load(&expected[first..]);
        let mut at = first;
        while at < scores.len() {
            let own = at..at + V::LANES;
            let mut weight =
                math::exp(V::load(&scores[own.clone()]) * V::splat(lacking) - logarithm);
            let scaled = weight * V::splat(scale);
            let mut grad = V::load(&grads[own.clone()]);
            if let Some(factors) = factors {
                let factor = V::load(&factors[own.clone()]);
                weight = weight * factor;
                grad = grad * factor;
            }
            weight.store(&mut scores[own.clone()]);
            (scaled * (grad - expected)).store(&mut grads[own]);
            at += pitch;
        }
    });
}
