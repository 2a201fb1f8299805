//! The filters' gradient: the forward pass run backwards, with the sum over the tiles as the depth
//! of each plane's product.

use std::{marker::PhantomData, ops::Range};

use super::{Pairs, Planes, Tiled, filters::collect_filters, spread_all};
use crate::{
    Cpu, Finish,
    element::Element,
    gemm::{Axis, Block, Layout, Span},
    parallel::{Disjoint, portion},
    partials,
    simd::MAX_LANES,
    workspace,
};

/// The words of tiles in one product. Fewer would spend too long on loading and storing the sums.
const DEPTH: usize = 64;
/// The filters in a task that shares the input: a whole number of vectors, and of rows in a tile.
const TASK_FILTERS: usize = 48;
/// The fewest channels in a task.
const TASK_CHANNELS: usize = 32;
/// The most floats in the sums of a task that does not share the input.
const MAX_SUMS: usize = 3 << 19;

pub struct Gradient<P, const A: usize, const R: usize, const S: usize> {
    pub input: Tiled<S>,
    pub output: Tiled<S>,
    pub planes: PhantomData<P>,
}

/// The gradient of some channels of some filters, from some tiles.
struct Task<'a> {
    tiles: Range<usize>,
    filters: Range<usize>,
    channels: Range<usize>,
    /// All the input's tiles, if they have been transformed.
    shared: Option<(&'a [f32], Planes)>,
    /// Where the first filter's gradient goes.
    result: (&'a Disjoint<'a, f32>, usize),
}

impl<P: Element, const A: usize, const R: usize, const S: usize> Gradient<P, A, R, S> {
    /// With few tiles, the input is transformed once and the tasks divide the filters. Otherwise
    /// they divide the tiles, and their results are added up.
    fn most_shared_tiles(&self) -> usize {
        let filters = self.output.channels;
        if filters > 2 * TASK_FILTERS { 2 * P::PER_WORD * filters } else { 0 }
    }

    fn parts(&self, tiles: usize, threads: usize) -> usize {
        let words = tiles.div_ceil(P::PER_WORD);
        ((words / (8 * DEPTH * threads)).clamp(1, 4) * threads).min(words.div_ceil(DEPTH)).max(1)
    }

    fn weights(&self) -> usize {
        R * R * self.input.channels * self.output.channels
    }

    fn planes(tiles: usize, channels: usize) -> Planes {
        Planes::of_tiles::<P>(A, [tiles, channels], Pairs::OfTiles)
    }

    pub fn scratch(&self, batch: usize, threads: usize) -> usize {
        let tiles = self.input.tiles(batch);
        let most = self.most_shared_tiles();
        let partial =
            if tiles > most { (self.parts(tiles, threads) - 1) * self.weights() } else { 0 };
        partial.max(Self::planes(tiles.min(most), self.input.channels).len)
    }

    pub fn run<T: Element>(
        &self,
        cpu: &Cpu,
        [dy, x]: [&[T]; 2],
        dw: &mut [f32],
        scratch: &mut [f32],
    ) {
        let tiles = self.input.tiles(x.len() / self.input.image_len());
        let [channels, filters] = [self.input.channels, self.output.channels];
        let threads = cpu.pool.threads();
        if tiles == 0 {
            return dw.fill(0.0);
        }
        let (shared, parts, others) = if tiles <= self.most_shared_tiles() {
            let all = spread_all::<T, P, A, S>(cpu, (&self.input, x), Pairs::OfTiles, scratch);
            (Some(all), 1, &mut [][..])
        } else {
            let parts = self.parts(tiles, threads);
            (None, parts, &mut scratch[..(parts - 1) * self.weights()])
        };
        let fitting = (A * A * channels * filters).div_ceil(MAX_SUMS);
        let group = match shared {
            Some(_) => TASK_FILTERS,
            None => filters.div_ceil(fitting.max(threads / parts)).next_multiple_of(TASK_FILTERS),
        };
        // Smaller groups waste some rows of their tiles, which is better than leaving threads idle.
        let most_cuts = channels.div_ceil(TASK_CHANNELS);
        let fewest_groups = threads.div_ceil(parts * most_cuts);
        let group = group.min(filters.div_ceil(fewest_groups).next_multiple_of(MAX_LANES));
        let groups = filters.div_ceil(group);
        // The channels are cut last, since each cut transforms the output's gradient again.
        let width =
            channels.div_ceil(threads.div_ceil(parts * groups)).next_multiple_of(TASK_CHANNELS);
        let cuts = channels.div_ceil(width);
        let results = [Disjoint::new(dw), Disjoint::new(others)];
        cpu.pool.for_each(parts * groups * cuts, |index| {
            let part = index / cuts / groups;
            let first_filter = index / cuts % groups * group;
            let first_channel = index % cuts * width;
            let start = part.saturating_sub(1) * self.weights() + first_filter * R * R * channels;
            let task = Task {
                tiles: portion(tiles, parts, part),
                filters: first_filter..filters.min(first_filter + group),
                channels: first_channel..channels.min(first_channel + width),
                shared,
                result: (&results[part.min(1)], start),
            };
            // SAFETY: each task has its own channels of its own filters, in its own part.
            unsafe { self.sum(cpu, [dy, x], task) };
        });
        partials::add_up(cpu, dw, others, true);
    }

    /// # Safety
    /// The task's part of the result must be nobody else's.
    unsafe fn sum<T: Element>(&self, cpu: &Cpu, [dy, x]: [&[T]; 2], task: Task) {
        let Task { tiles, filters, channels, shared, result } = task;
        let height = filters.len();
        let words = tiles.len().div_ceil(P::PER_WORD);
        let words =
            words.div_ceil(words.div_ceil(if shared.is_some() { 4 * DEPTH } else { DEPTH }));
        let depth = words * P::PER_WORD;
        let grads = Self::planes(depth, height);
        let sums = Planes::new(A, height, channels.len());
        let inputs = shared.map_or(Self::planes(depth, channels.len()), |(_, planes)| planes);
        let floats = [grads.len, if shared.is_some() { 0 } else { inputs.len }, sums.len];
        workspace::with(
            floats,
            [height, height, words],
            |[left, own, room], [rows, out_rows, steps]| {
                let rows = Axis::steps(P::PER_WORD, rows);
                let out_rows = Axis::steps(sums.row, out_rows);
                let steps = Axis::steps(grads.row * P::PER_WORD, steps);
                for start in tiles.clone().step_by(depth) {
                    let now = start..tiles.end.min(start + depth);
                    let next = start + depth..start + 2 * depth;
                    // SAFETY: the planes have room for `depth` tiles, and are this task's own.
                    unsafe {
                        let to = (left.as_mut_ptr(), grads, Pairs::OfTiles);
                        self.output.spread::<T, P, A, S>(
                            cpu,
                            dy,
                            (now.clone(), filters.clone()),
                            to,
                        );
                        if shared.is_none() {
                            let to = (own.as_mut_ptr(), inputs, Pairs::OfTiles);
                            self.input.spread::<T, P, A, A>(
                                cpu,
                                x,
                                (now.clone(), channels.clone()),
                                to,
                            );
                        }
                    }
                    let (right, far) = match shared {
                        Some((all, _)) => (
                            &all[start / P::PER_WORD * inputs.row + channels.start..],
                            [Span::default(); 2],
                        ),
                        None => (
                            &*own,
                            [
                                self.output.span(dy.as_ptr(), next.clone()),
                                self.input.span(x.as_ptr(), next),
                            ],
                        ),
                    };
                    let half = A * A / 2;
                    for plane in 0..A * A {
                        let block: Block<P> = Block {
                            left: left[plane * grads.plane..].as_ptr().cast(),
                            rows,
                            depth: &steps[..now.len().div_ceil(P::PER_WORD)],
                            right: &right[plane * inputs.plane..],
                            right_layout: Layout::Rows(inputs.row),
                            columns: channels.len().next_multiple_of(cpu.lanes()),
                            out: room[plane * sums.plane..].as_mut_ptr(),
                            out_rows,
                            finish: Finish { accumulate: start > tiles.start, ..Finish::NONE },
                            ahead: [
                                grads.after(left, plane, grads.plane),
                                inputs.after(right, plane, words * inputs.row),
                                far[plane / half].part(half, plane % half),
                            ],
                        };
                        // SAFETY: the tables stay within one plane of each.
                        unsafe { block.multiply(cpu) };
                    }
                    cpu.pool.run_urgent();
                }
                // SAFETY: the caller's promise.
                unsafe {
                    collect_filters::<A, R>(
                        cpu,
                        (room, sums),
                        (height, channels),
                        self.input.channels,
                        result,
                    )
                };
            },
        );
    }
}
