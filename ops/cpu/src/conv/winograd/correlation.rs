//! The forward pass and the input's gradient. Of the tiles and the filters, whichever are fewer are
//! transformed once for all threads, and each task transforms its share of the others.

use std::{marker::PhantomData, ops::Range};

use super::{Filters, Pairs, Planes, Tiled, Weights, spread_all};
use crate::{
    Cpu, Finish,
    element::Element,
    gemm::{Axis, Block, Layout, ROWS, Span},
    parallel::{Disjoint, portion},
    simd::MAX_LANES,
    workspace,
};

/// The words in a task's own planes of tiles, unless that leaves it too few.
const TASK_WORDS: usize = 128 << 10;
/// A task reads all its filters from a distant cache, and needs this many tiles to hide that.
const MIN_TILES: usize = 8 * ROWS;
/// The filters that a task transforms for itself: one panel.
const TASK_FILTERS: usize = 64;

pub struct Correlation<P, const A: usize, const R: usize, const S: usize> {
    pub source: Tiled<S>,
    pub result: Tiled<S>,
    pub backward: bool,
    pub planes: PhantomData<P>,
}

/// Some tiles times some filters, all transformed.
struct Task<'a> {
    tiles: Range<usize>,
    columns: Range<usize>,
    left: (&'a [f32], Planes),
    right: (&'a [f32], Planes),
    /// The source that the next task will transform.
    next: Span,
}

/// The images that one run reads and writes.
struct Images<'a, T> {
    source: &'a [T],
    result: Disjoint<'a, T>,
    finish: Finish<'a, T>,
    tiles: usize,
}

/// The tiles of one of so many tasks, in whole tiles of the product.
fn tiles_of(tiles: usize, tasks: usize, task: usize) -> Range<usize> {
    let own = portion(tiles.div_ceil(ROWS), tasks, task);
    tiles.min(own.start * ROWS)..tiles.min(own.end * ROWS)
}

impl<P: Element, const A: usize, const R: usize, const S: usize> Correlation<P, A, R, S> {
    /// The depth of the products, in words.
    fn words(&self) -> usize {
        self.source.channels.div_ceil(P::PER_WORD)
    }

    fn filter_planes(&self, columns: usize) -> Planes {
        Planes::of_filters::<P>(A, self.source.channels, columns)
    }

    fn tile_planes(&self, tiles: usize) -> Planes {
        Planes::of_tiles::<P>(A, [tiles, self.source.channels], Pairs::OfChannels)
    }

    fn shares_tiles(&self, tiles: usize) -> bool {
        tiles <= self.result.channels && self.result.channels > TASK_FILTERS
    }

    pub fn scratch(&self, batch: usize) -> usize {
        // A short batch may share its tiles where the full one does not, but then they are fewer.
        let tiles = self.source.tiles(batch);
        let shared = self.tile_planes(tiles.min(self.result.channels)).len;
        if self.shares_tiles(tiles) {
            shared
        } else {
            shared.max(self.filter_planes(self.result.channels).len)
        }
    }

    pub fn run<T: Element>(
        &self,
        cpu: &Cpu,
        (source, weights): (&[T], Weights<T>),
        finish: Finish<T>,
        y: &mut [T],
        scratch: &mut [f32],
    ) {
        let tiles = self.result.tiles(y.len() / self.result.image_len());
        let images = Images { source, result: Disjoint::new(y), finish, tiles };
        if self.shares_tiles(tiles) {
            let left =
                spread_all::<T, P, A, S>(cpu, (&self.source, source), Pairs::OfChannels, scratch);
            return self.by_filters(cpu, &images, left, weights);
        }
        let right = match weights {
            Weights::Packed(planes) => (planes, self.filter_planes(self.result.channels)),
            Weights::Plain(values) => {
                let planes = self.filters(values).spread_all::<P, A, R>(cpu, scratch);
                (&*scratch, planes)
            }
        };
        self.by_tiles(cpu, &images, right);
    }

    fn filters<'a, T>(&self, values: &'a [T]) -> Filters<'a, T> {
        let [depth, columns] = [self.source.channels, self.result.channels];
        Filters { values, depth, columns, backward: self.backward }
    }

    /// Divides the filters among tasks, and the tiles too if threads are left over.
    fn by_filters<T: Element>(
        &self,
        cpu: &Cpu,
        images: &Images<T>,
        (left, lefts): (&[f32], Planes),
        weights: Weights<T>,
    ) {
        let columns = self.result.channels;
        let threads = cpu.pool.threads();
        let panels = cpu.panels(columns);
        let vectors = columns.div_ceil(MAX_LANES);
        let across = match weights {
            Weights::Packed(_) => panels.clone().count(),
            Weights::Plain(_) => {
                columns.div_ceil(TASK_FILTERS).next_multiple_of(threads).min(vectors)
            }
        };
        let down = threads.div_ceil(across).min(images.tiles.div_ceil(2 * ROWS));
        cpu.pool.for_each(down * across, |index| {
            let tiles = tiles_of(images.tiles, down, index / across);
            let left = (&left[tiles.start * lefts.row..], lefts);
            let index = index % across;
            let multiply = |own: Range<usize>,
                            right: (&[f32], Planes),
                            room: &mut [f32],
                            tables: [&mut [usize]; 3]| {
                let task =
                    Task { tiles: tiles.clone(), columns: own, left, right, next: Span::default() };
                // SAFETY: the planes hold these tiles and filters, and that part of the result is this task's.
                unsafe { self.multiply(cpu, task, room, tables, images) };
            };
            let own = match weights {
                Weights::Packed(_) => panels.columns(index..index + 1),
                Weights::Plain(_) => {
                    let own = portion(vectors, across, index);
                    own.start * MAX_LANES..own.end * MAX_LANES
                }
            };
            let own = own.start..columns.min(own.end);
            let planes = self.filter_planes(own.len());
            let own_len = if matches!(weights, Weights::Plain(_)) { planes.len } else { 0 };
            let floats = [own_len, Planes::new(A, tiles.len(), own.len()).len];
            workspace::with(
                floats,
                [tiles.len(), tiles.len(), self.words()],
                |[right, room], tables| match weights {
                    Weights::Packed(all) => {
                        let right = (&all[own.start * self.words()..], self.filter_planes(columns));
                        multiply(own, right, room, tables);
                    }
                    Weights::Plain(values) => {
                        let part = (0..self.source.channels, own.clone());
                        // SAFETY: the planes are this task's own.
                        unsafe {
                            self.filters(values).spread::<P, A, R>(
                                cpu,
                                part,
                                (right.as_mut_ptr(), planes),
                            )
                        };
                        multiply(own, (right, planes), room, tables);
                    }
                },
            );
        });
    }

    /// Divides the tiles among tasks.
    fn by_tiles<T: Element>(&self, cpu: &Cpu, images: &Images<T>, right: (&[f32], Planes)) {
        let [depth, columns] = [self.source.channels, self.result.channels];
        let threads = cpu.pool.threads();
        let groups = images.tiles.div_ceil(ROWS);
        let most = (TASK_WORDS / (A * A * (self.words() + columns))).max(MIN_TILES) / ROWS;
        let tasks = groups.div_ceil(most).next_multiple_of(threads).min(groups);
        cpu.pool.for_each(tasks, |index| {
            let tiles = tiles_of(images.tiles, tasks, index);
            let next = self
                .source
                .span(images.source.as_ptr(), tiles_of(images.tiles, tasks, index + threads));
            let planes = self.tile_planes(tiles.len());
            let floats = [planes.len, Planes::new(A, tiles.len(), columns).len];
            workspace::with(
                floats,
                [tiles.len(), tiles.len(), self.words()],
                |[left, room], tables| {
                    let to = (left.as_mut_ptr(), planes, Pairs::OfChannels);
                    // SAFETY: the planes are this task's own, and so are these tiles of the result.
                    unsafe {
                        self.source.spread::<T, P, A, A>(
                            cpu,
                            images.source,
                            (tiles.clone(), 0..depth),
                            to,
                        );
                        let task =
                            Task { tiles, columns: 0..columns, left: (left, planes), right, next };
                        self.multiply(cpu, task, room, tables, images);
                    }
                },
            );
        });
    }

    /// Multiplies a task's planes into `room`, and transforms those into its part of the result.
    ///
    /// # Safety
    /// The planes must hold what the task says, and that part of the result must be nobody else's.
    unsafe fn multiply<T: Element>(
        &self,
        cpu: &Cpu,
        task: Task,
        room: &mut [f32],
        [rows, out_rows, depth]: [&mut [usize]; 3],
        Images { result, finish, .. }: &Images<T>,
    ) {
        let Task { tiles, columns, left: (left, lefts), right: (right, rights), next } = task;
        let sums = Planes::new(A, tiles.len(), columns.len());
        let rows = Axis::steps(lefts.row * P::PER_WORD, rows);
        let out_rows = Axis::steps(sums.row, out_rows);
        let depth = Axis::steps(P::PER_WORD, depth);
        let width = columns.len().next_multiple_of(cpu.lanes());
        let is_whole = columns.len() == self.result.channels;
        let span = |images: *const T| {
            self.result.span(images, if is_whole { tiles.clone() } else { 0..0 })
        };
        let [residual, gate] = finish
            .operands()
            .map(|blob| if blob.is_empty() { Span::default() } else { span(blob.as_ptr()) });
        let far = [next, residual, gate, span(result.start)];
        let each = A * A / far.len();
        for plane in 0..A * A {
            let block: Block<P> = Block {
                left: left[plane * lefts.plane..].as_ptr().cast(),
                rows,
                depth,
                right: &right[plane * rights.plane..],
                right_layout: Layout::panels(depth.len()),
                columns: width,
                out: room[plane * sums.plane..].as_mut_ptr(),
                out_rows,
                finish: Finish::NONE,
                ahead: [
                    lefts.after(left, plane, tiles.len() * lefts.row),
                    rights.after(right, plane, depth.len() * width),
                    far[plane / each].part(each, plane % each),
                ],
            };
            // SAFETY: the tables stay within one plane of each.
            unsafe { block.multiply(cpu) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.result.collect::<T, A>(cpu, (room, sums), (tiles, columns), finish, result) };
    }
}
