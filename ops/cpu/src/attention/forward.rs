//! Attention's output, by the online softmax: each query keeps its largest score so far, and rescales
//! what it has summed whenever that grows.

use purine_core::primitive::Attention;

use super::{
    BAND, Band, Matrix, Problem, TILE_KEYS,
    tile::{Multiplier, Scores, TILE_LEN, room_for},
};
use crate::{
    Cpu, Io,
    element::Element,
    parallel::Disjoint,
    simd::{Vector, math, zip},
    workspace,
};

/// What a band keeps from tile to tile, for each query.
struct Running<'a> {
    largest: &'a mut [f32],
    /// The sum of the weights, relative to the largest.
    normalisers: &'a mut [f32],
    /// The sum of the weighted values, likewise.
    sums: &'a mut [f32],
}

pub(super) fn run<T: Element>(problem: &Problem<T>, io: &mut Io) {
    let Attention { heads, queries, width, value_width, .. } = *problem.sizes;
    let cpu = io.cpu;
    let output = Disjoint::new(io.output::<T>(0));
    let logarithms = Disjoint::new(io.output::<f32>(1));
    let bands = problem.bands();
    let items = problem.samples * heads * bands;
    let per_task = problem.items_per_task(BAND.min(queries));
    let floats = [
        room_for(width, BAND),
        TILE_LEN,
        problem.spare_len(),
        room_for(TILE_KEYS, value_width),
        BAND,
        BAND,
        BAND * value_width,
    ];
    cpu.pool.for_each(items.div_ceil(per_task), |task| {
        workspace::with(floats, [Multiplier::table_len(problem.sizes); 3], |floats, tables| {
            let [queries_room, scores_room, spare, values_room, largest, normalisers, sums] =
                floats;
            let mut multiplier = Multiplier { cpu, tables };
            for item in task * per_task..items.min((task + 1) * per_task) {
                // With causality the last bands take longest, so they go first.
                let head = item / bands;
                let band =
                    problem.band(head / heads, head % heads, bands - 1 - item % bands, cpu.lanes());
                let mut running = Running {
                    largest: &mut largest[..band.pitch],
                    normalisers: &mut normalisers[..band.pitch],
                    sums: &mut sums[..band.queries.len() * value_width],
                };
                // Finite, so that a query whose keys are all hidden gets weights of zero, and not NaN.
                running.largest.fill(f32::MIN);
                running.normalisers.fill(0.0);
                let queries = (&band, problem.query_columns(&multiplier, &band, queries_room));
                for tile in problem.tiles(&band) {
                    let mut scores =
                        problem.scores(&mut multiplier, queries, &tile, scores_room, spare);
                    running.weigh(cpu, &mut scores, value_width, tile.start > 0);
                    let weights = scores.values;
                    if let Some(factors) = problem.dropout_factors(cpu, &band, &tile, spare) {
                        drop_out(cpu, weights, factors);
                    }
                    let values = problem.values.matrix(band.sample, band.key_head, [tile.start, 0]);
                    let values =
                        multiplier.right::<T, T>(values, [tile.len(), value_width], values_room);
                    let weights = Matrix::with_pitch(weights, band.pitch);
                    let weights =
                        multiplier.left_transposed::<T>(weights, [tile.len(), band.pitch], spare);
                    let sizes = [band.queries.len(), value_width, tile.len()];
                    multiplier.multiply(sizes, (weights, values), running.sums, tile.start > 0);
                }
                // SAFETY: each band is one task's.
                unsafe { running.store(cpu, problem.sizes, &band, &output, &logarithms) };
                cpu.pool.run_urgent();
            }
        });
    });
}

fn drop_out(cpu: &Cpu, weights: &mut [f32], factors: &[f32]) {
    vectorised!(cpu, |V| zip::<V, _, _>(
        [weights],
        [factors],
        #[inline(always)]
        |[weight], [factor]| [weight * factor]
    ));
}

impl Running<'_> {
    /// Turns a tile's scores into weights, relative to the largest scores so far.
    fn weigh(&mut self, cpu: &Cpu, scores: &mut Scores, value_width: usize, has_sums: bool) {
        let pitch = self.largest.len();
        vectorised!(cpu, |V| for first in (0..pitch).step_by(V::LANES) {
            let scale = V::splat(scores.scale);
            let column = &mut scores.values[first..];
            let before = V::load(&self.largest[first..]);
            // Two, so that one comparison need not wait for the other.
            let mut tops = [V::splat(f32::NEG_INFINITY); 2];
            for row in column.chunks(pitch) {
                tops = [tops[1], tops[0].at_least(V::load(&row[..V::LANES]))];
            }
            let largest = before.at_least(tops[0].at_least(tops[1]) * scale);
            let shrink = math::exp(before - largest);
            let mut sum = V::zero();
            for row in column.chunks_mut(pitch) {
                let weight = math::exp(V::load(&row[..V::LANES]) * scale - largest);
                weight.store(&mut row[..V::LANES]);
                sum = sum + weight;
            }
            largest.store(&mut self.largest[first..]);
            V::load(&self.normalisers[first..])
                .mul_add(shrink, sum)
                .store(&mut self.normalisers[first..]);
            if !has_sums {
                continue;
            }
            let rows = self.sums[first * value_width..].chunks_exact_mut(value_width);
            for (row, &shrink) in rows.zip(&shrink.lanes()[..V::LANES]) {
                if shrink != 1.0 {
                    zip::<V, _, _>(
                        [row],
                        [],
                        #[inline(always)]
                        |[sum], []| [sum * V::splat(shrink)],
                    );
                }
            }
        });
    }

    /// # Safety
    /// The band's part of both results must not be in use elsewhere.
    unsafe fn store<T: Element>(
        &mut self,
        cpu: &Cpu,
        sizes: &Attention,
        band: &Band,
        output: &Disjoint<T>,
        logarithms: &Disjoint<f32>,
    ) {
        let Attention { heads, queries, value_width, .. } = *sizes;
        let first = (band.sample * heads + band.head) * queries;
        vectorised!(cpu, |V| {
            zip::<V, _, _>(
                [&mut *self.largest],
                [&*self.normalisers],
                #[inline(always)]
                |[largest], [sum]| {
                    [V::select(
                        sum.equal(V::zero()),
                        V::splat(f32::INFINITY),
                        largest + math::ln(sum),
                    )]
                },
            );
            let rows = self.sums.chunks_exact(value_width).zip(&*self.normalisers);
            for (query, (sums, &normaliser)) in band.queries.clone().zip(rows) {
                let start = ((band.sample * queries + query) * heads + band.head) * value_width;
                // SAFETY: the caller's promise.
                let row = unsafe { output.part(start..start + value_width) };
                if normaliser == 0.0 {
                    row.fill(T::default());
                    continue;
                }
                let factor = V::splat(1.0 / normaliser);
                for (row, sums) in row.chunks_mut(V::LANES).zip(sums.chunks(V::LANES)) {
                    T::store(V::load(sums) * factor, row);
                }
            }
        });
        // SAFETY: the caller's promise.
        let own = unsafe { logarithms.part(first + band.queries.start..first + band.queries.end) };
        own.copy_from_slice(&self.largest[..band.queries.len()]);
    }
}
