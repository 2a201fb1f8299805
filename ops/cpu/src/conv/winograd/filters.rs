//! Moves filters to planes, and their gradients back.

// Indices, not iterators: the loops must unroll fully for the values to stay in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::{
    points::Points,
    transforms::{Planes, both_ways, write_step},
};
use crate::{
    Cpu,
    element::Element,
    gemm::Panels,
    parallel::Disjoint,
    simd::{MAX_LANES, Vector},
    transpose,
};

/// Evaluates a line of a filter, with the scales that the images' transform leaves out.
#[inline(always)]
fn evaluate_scaled<V: Vector, const A: usize, const R: usize>(line: [V; R]) -> [V; A] {
    let mut values = Points::<A>::evaluate(line);
    for i in 0..A {
        values[i] = values[i] * V::splat(Points::<A>::SCALES[i]);
    }
    values
}

/// The transpose of [`evaluate_scaled`].
#[inline(always)]
fn collect_scaled<V: Vector, const A: usize, const R: usize>(mut values: [V; A]) -> [V; R] {
    for i in 0..A {
        values[i] = values[i] * V::splat(Points::<A>::SCALES[i]);
    }
    Points::<A>::collect(values)
}

/// `R × R` filters as a matrix for each tap, which takes `depth` channels to `columns`.
#[derive(Clone, Copy)]
pub struct Filters<'a, T> {
    pub values: &'a [T],
    pub depth: usize,
    pub columns: usize,
    /// Whether they lead from outputs to inputs, and so are turned by half a circle.
    pub backward: bool,
}

/// A square of one tap's matrix.
type Square = [[f32; MAX_LANES]; MAX_LANES];

/// Transposes some columns, which are `stride` apart, into a square.
#[inline(always)]
fn turn<V: Vector, T: Element>(sizes: [usize; 2], (from, stride): (&[T], usize), to: &mut Square) {
    let to = (to.as_flattened_mut(), MAX_LANES);
    if !T::PAIRED {
        return transpose::block::<V>(sizes, (bytemuck::cast_slice(from), stride), to);
    }
    let mut wide: Square = [[0.0; MAX_LANES]; MAX_LANES];
    for (column, wide) in wide[..sizes[0]].iter_mut().enumerate() {
        let from = from[column * stride..][..sizes[1]].chunks(V::LANES);
        for (from, wide) in from.zip(wide.chunks_exact_mut(V::LANES)) {
            T::load::<V>(from).store(wide);
        }
    }
    transpose::block::<V>(sizes, (wide.as_flattened(), MAX_LANES), to);
}

impl<T: Element> Filters<'_, T> {
    /// Transforms all of them in parallel.
    pub fn spread_all<P: Element, const A: usize, const R: usize>(
        &self,
        cpu: &Cpu,
        room: &mut [f32],
    ) -> Planes {
        let planes = Planes::of_filters::<P>(A, self.depth, self.columns);
        let to = &Disjoint::new(&mut room[..planes.len]);
        let panels = cpu.panels(self.columns);
        let count = panels.clone().count();
        cpu.pool.for_each(self.depth.div_ceil(MAX_LANES) * count, |task| {
            let first = task / count * MAX_LANES;
            let rows = first..self.depth.min(first + MAX_LANES);
            let panel = panels.columns(task % count..task % count + 1);
            let start = to.start.wrapping_add(panel.start * self.depth.div_ceil(P::PER_WORD));
            let columns = panel.start..self.columns.min(panel.end);
            // SAFETY: the planes hold all the filters, and each task has its own rows of one panel.
            unsafe { self.spread::<P, A, R>(cpu, (rows, columns), (start, planes)) };
        });
        planes
    }

    /// Transforms some rows of the matrices, from an even one on, into planes at `to` that hold
    /// `columns` in [`Panels`].
    ///
    /// # Safety
    /// Those rows of the planes must be valid, and not otherwise in use.
    pub unsafe fn spread<P: Element, const A: usize, const R: usize>(
        &self,
        cpu: &Cpu,
        (rows, columns): (Range<usize>, Range<usize>),
        (to, planes): (*mut f32, Planes),
    ) {
        let mut turned = [[[[0.0; MAX_LANES]; MAX_LANES]; R]; R];
        let height = self.depth.div_ceil(P::PER_WORD);
        vectorised!(cpu, |V| {
            for panel in Panels::new::<V>(columns.len()) {
                for start in rows.clone().step_by(MAX_LANES) {
                    let run = MAX_LANES.min(rows.end - start);
                    for column in panel.clone().step_by(V::LANES) {
                        let first = columns.start + column;
                        let lanes = V::LANES.min(columns.len() - column);
                        if !self.backward {
                            for (tap, to) in turned.as_flattened_mut().iter_mut().enumerate() {
                                let from =
                                    &self.values[(first * R * R + tap) * self.depth + start..];
                                turn::<V, T>([lanes, run], (from, R * R * self.depth), to);
                            }
                        }
                        for row in start..start + run {
                            let within = row / P::PER_WORD * panel.len() + column - panel.start;
                            let to = to.wrapping_add(panel.start * height + within);
                            both_ways!(V, R => A, evaluate_scaled::<V, A, R>,
                                |i, j| if self.backward {
                                    T::load(&self.values[((row + 1) * R * R - 1 - i * R - j) * self.columns + first..][..lanes])
                                } else {
                                    V::load(&turned[i][j][row - start][..lanes])
                                },
                                |i, values| for j in 0..A {
                                    // SAFETY: the caller's promise.
                                    unsafe { write_step::<V, P>(values[j], to.add((i * A + j) * planes.plane), row) };
                                }
                            );
                        }
                    }
                }
            }
        });
    }
}

/// Turns planes with a row for each of some filters into the gradients of some of their channels.
/// Filters have `all_channels`, and the first starts at `start` in `dw`.
///
/// # Safety
/// Those channels of those filters must not otherwise be in use.
pub unsafe fn collect_filters<const A: usize, const R: usize>(
    cpu: &Cpu,
    (from, planes): (&[f32], Planes),
    (filters, channels): (usize, Range<usize>),
    all_channels: usize,
    (dw, start): (&Disjoint<f32>, usize),
) {
    let filter_len = R * R * all_channels;
    assert!(from.len() >= planes.len && filters * planes.row <= planes.plane);
    assert!(channels.len() <= planes.row && channels.end <= all_channels);
    assert!(start + filters * filter_len <= dw.len);
    vectorised!(cpu, |V| {
        for filter in 0..filters {
            for first in channels.clone().step_by(V::LANES) {
                let from = from[filter * planes.row + first - channels.start..].as_ptr();
                let to = dw.start.wrapping_add(start + filter * filter_len + first);
                let lanes = V::LANES.min(channels.end - first);
                // SAFETY: both were checked above, the planes' rows are whole vectors, and the caller
                // vouches for the rest.
                unsafe {
                    both_ways!(V, A => R, collect_scaled::<V, A, R>,
                        |i, j| V::read(from.add((i * A + j) * planes.plane)),
                        |i, values| for j in 0..R {
                            f32::write(values[j], to.add((i * R + j) * all_channels), lanes);
                        }
                    );
                }
            }
        }
    });
}
