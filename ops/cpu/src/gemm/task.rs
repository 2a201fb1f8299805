//! One thread's part of a product. It goes through its depth in passes that fit the cache.

use std::ops::Range;

use super::{
    Axis, Block, Layout, PASS_DEPTH, Product, RESIDENT, ROWS, Right, Span, block::BAND, pack,
};
use crate::{
    Cpu, Finish,
    element::Element,
    parallel::{Disjoint, portion},
    simd::{MAX_LANES, Vector},
    workspace,
};

pub(super) struct Task {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// The depth, in words.
    pub words: Range<usize>,
    pub out_start: usize,
}

/// An odd number of cache lines for so many words and a vector more, so that rows at this pitch are
/// spread over all the sets of the cache.
fn odd_pitch(words: usize) -> usize {
    ((words.div_ceil(MAX_LANES) + 1) | 1) * MAX_LANES
}

/// The runs of consecutive offsets in a table: where each starts in it, and its offsets.
fn runs(offsets: &[usize]) -> impl Iterator<Item = (usize, &[usize])> {
    let runs = offsets.chunk_by(|&a, &b| a + 1 == b);
    runs.scan(0, |next, run| Some((std::mem::replace(next, *next + run.len()), run)))
}

/// The runs that follow evenly spaced ones, from `skip` steps after the first. Each reaches over
/// `within`, which is added to its offset.
fn beyond<T>(matrix: &[T], offsets: &[usize], skip: usize, within: Range<usize>) -> Span {
    match *offsets {
        [first, .., last] if last > first => {
            let step = (last - first).div_ceil(offsets.len() - 1);
            let start = first + skip * step + within.start;
            Span::of_runs(matrix.as_ptr(), start, [offsets.len(), within.len(), step])
        }
        _ => Span::default(),
    }
}

/// From the lowest to the highest of some offsets that rise or fall.
fn extent(offsets: &[usize]) -> Range<usize> {
    let ends = [offsets.first(), offsets.last()].map(|end| end.copied().unwrap_or(0));
    ends[0].min(ends[1])..ends[0].max(ends[1]) + 1
}

/// How a task's copy of the left matrix lies. The pitches are in words.
#[derive(Clone, Copy)]
enum Copied {
    /// Each row's words are neighbours.
    Rows { pitch: usize },
    /// The words at each depth are neighbours.
    Columns { pitch: usize },
    /// Each tile's words are neighbours, depth after depth.
    Tiles { pitch: usize },
}

impl Copied {
    /// The words that it takes.
    fn len(self, [height, depth]: [usize; 2]) -> usize {
        match self {
            Self::Rows { pitch } => height * pitch,
            Self::Columns { pitch } => depth * pitch,
            Self::Tiles { pitch } => height.div_ceil(ROWS) * pitch,
        }
    }

    /// The offsets of its rows and of its depth, in elements of `T`.
    fn axes<T: Element>(self, [height, depth]: [usize; 2]) -> [Axis; 2] {
        let even = |count: usize, words: usize| Axis::even(0, count, words * T::PER_WORD);
        match self {
            Self::Rows { pitch } => [even(height, pitch), even(depth, 1)],
            Self::Columns { pitch } => [even(height, 1), even(depth, pitch)],
            Self::Tiles { pitch } => {
                let levels = [(1, 0), (height.div_ceil(ROWS), pitch), (ROWS, 1)];
                let in_elements =
                    |(count, words): (usize, usize)| (count, (words * T::PER_WORD) as isize);
                [Axis::nested(0, levels.map(in_elements)), even(depth, ROWS)]
            }
        }
    }
}

impl<T: Element, O: Element> Product<'_, T, O> {
    /// Whether a transposed left matrix is copied tile by tile. AVX2's narrow tiles would otherwise
    /// need a new cache line every six cycles.
    fn copies_tiles(&self, cpu: &Cpu) -> bool {
        cpu.lanes() == 8 && self.sweeps_depth() && self.rows.is_one_run() && self.columns >= 64
    }

    /// The left matrix is copied if its words must be put together, or if a tile's column of it falls
    /// into so few sets of the first-level cache that it would evict itself.
    pub(super) fn copies_left(&self) -> bool {
        let crowds_the_cache = self.sweeps_depth()
            && self.rows.is_one_run()
            && self.depth.step().is_multiple_of(128)
            && self.columns >= 64;
        crowds_the_cache || !self.depth.has_runs_of(T::PER_WORD)
    }

    /// # Safety
    /// The left matrix and the output must be within bounds, and the task's output nobody else's.
    pub(super) unsafe fn run_task(&self, cpu: &Cpu, task: &Task, out: &Disjoint<O>) {
        let height = task.rows.len();
        let width = task.columns.len().next_multiple_of(MAX_LANES);
        let sweeps = self.sweeps_depth();
        let copies_tiles = self.copies_tiles(cpu);
        let most = if copies_tiles {
            256
        } else if sweeps {
            (RESIDENT / 2 / (height + width)).clamp(128, 256)
        } else {
            PASS_DEPTH
        };
        let passes = task.words.len().div_ceil(most).max(1);
        let most = task.words.len().div_ceil(passes);

        let copied = if copies_tiles {
            Some(Copied::Tiles { pitch: odd_pitch(most * ROWS) })
        } else if !self.copies_left() {
            None
        } else if sweeps {
            Some(Copied::Columns { pitch: odd_pitch(height) })
        } else {
            Some(Copied::Rows { pitch: odd_pitch(most) })
        };
        let copy_len = copied.map_or(0, |copied| copied.len([height, most]));
        // The sums of a few passes wait in the output, unless that would round them. Many pay for a
        // copy in the workspace, which lies far from what other threads write.
        let sums_apart = passes > if O::PAIRED { 1 } else { 8 };
        let packed_len = if matches!(self.right, Right::Packed(_)) { 0 } else { most * width };
        let sums_len = if sums_apart { height * width } else { 0 };
        let elements = most * T::PER_WORD;
        let floats = [packed_len, copy_len, sums_len];
        let tables = [height, height, elements, elements, height, most, height];
        workspace::with(floats, tables, |[packed, copy, sums], tables| {
            let [rows, out_rows, depth, right_rows, copy_rows, copy_depth, sum_rows] = tables;
            let rows = self.rows.list(task.rows.clone(), rows);
            let out_rows = self.out_rows.list(task.rows.clone(), out_rows);
            if let Some([down, along]) = copied.map(|copied| copied.axes::<T>([height, most])) {
                down.list(0..height, copy_rows);
                along.list(0..most, copy_depth);
            }
            let sum_rows = if sums_apart { Axis::steps(width, sum_rows) } else { &[] };
            let origin = task.out_start + task.columns.start;
            let finish = self.finish.from(origin, task.columns.start);
            let out = out.start.wrapping_add(origin);
            for pass in 0..passes {
                let words = portion(task.words.len(), passes, pass);
                let words = task.words.start + words.start..task.words.start + words.end;
                let range =
                    words.start * T::PER_WORD..self.depth.len().min(words.end * T::PER_WORD);
                let (right, right_layout, next_right) =
                    self.right_of(cpu, task, range.clone(), right_rows, packed);
                let depth = if copied.is_some() {
                    self.depth.list(range, depth)
                } else {
                    self.depth.every(T::PER_WORD).list(words.clone(), depth)
                };
                let next_left = if sweeps {
                    beyond(self.left, depth, depth.len(), extent(rows))
                } else {
                    beyond(
                        self.left,
                        rows,
                        if copied.is_some() { height } else { BAND },
                        extent(depth),
                    )
                };
                let (left, rows, depth) = if let Some(copied) = copied {
                    self.copy_left(cpu, [rows, depth], copy, copied);
                    (copy.as_ptr().cast(), &*copy_rows, &copy_depth[..words.len()])
                } else {
                    (self.left.as_ptr(), rows, depth)
                };
                let columns = task.columns.len();
                let ahead = [next_left, next_right, Span::default()];
                macro_rules! multiply_into {
                    ($out:expr, $out_rows:expr, $finish:expr) => {{
                        let block = Block {
                            left,
                            rows,
                            depth,
                            right,
                            right_layout,
                            columns,
                            ahead,
                            out: $out,
                            out_rows: $out_rows,
                            finish: $finish,
                        };
                        // SAFETY: the caller's promise, and the workspace has all that was listed.
                        unsafe { block.multiply(cpu) };
                    }};
                }
                if sums_apart {
                    let adding = Finish { accumulate: pass > 0, ..Finish::NONE };
                    multiply_into!(sums.as_mut_ptr(), sum_rows, adding);
                } else {
                    multiply_into!(out, out_rows, finish.in_pass(pass, passes));
                }
                cpu.pool.run_urgent();
            }
            if sums_apart {
                // SAFETY: the caller's promise.
                unsafe { finish_sums(cpu, sums, task.columns.len(), &finish, (out, out_rows)) };
            }
        });
    }

    /// The words of the right matrix for one pass, how they lie, and what to fetch for the next.
    fn right_of<'p>(
        &'p self,
        cpu: &Cpu,
        task: &Task,
        depth: Range<usize>,
        table: &mut [usize],
        room: &'p mut [f32],
    ) -> (&'p [f32], Layout, Span) {
        let words = depth.len().div_ceil(T::PER_WORD);
        if let Right::Packed(all) = self.right {
            let height = self.words();
            let first = depth.start / T::PER_WORD;
            let own = &all[task.columns.start * height..];
            let panel = cpu.panels(task.columns.len()).next().unwrap_or_default().len();
            let next = Span::new(own.as_ptr(), (first + words) * panel, words * task.columns.len());
            return (own, Layout::Panels { height, first }, next);
        }
        self.right.pack(cpu, [depth.clone(), task.columns.clone()], table, room);
        let next = match self.right {
            Right::Rows(values, _) if self.sweeps_depth() => {
                beyond(values, &table[..depth.len()], depth.len(), task.columns.clone())
            }
            _ => Span::default(),
        };
        (room, Layout::panels(words), next)
    }

    /// Copies the left matrix at these offsets, one run at a time. Each run writes whole vectors, whose
    /// surplus the next overwrites.
    fn copy_left(&self, cpu: &Cpu, [rows, depth]: [&[usize]; 2], copy: &mut [f32], copied: Copied) {
        match copied {
            _ if depth.is_empty() => {}
            Copied::Tiles { pitch } => {
                pack::tiles(cpu, (&self.left[rows[0]..], depth), rows.len(), (copy, pitch));
            }
            Copied::Columns { pitch } => {
                for (at, run) in runs(rows) {
                    let to = (&mut copy[at..], pitch);
                    pack::rows::<T, T>(cpu, (&self.left[run[0]..], depth), run.len(), to);
                }
            }
            Copied::Rows { pitch } => self.copy_rows(cpu, [rows, depth], copy, pitch),
        }
    }

    fn copy_rows(&self, cpu: &Cpu, [rows, depth]: [&[usize]; 2], copy: &mut [f32], words: usize) {
        let copy: &mut [T] = bytemuck::cast_slice_mut(copy);
        let pitch = words * T::PER_WORD;
        for (at, run) in runs(depth) {
            pack::runs(cpu, (&self.left[run[0]..], rows), run.len(), (&mut copy[at..], pitch));
        }
        if !depth.len().is_multiple_of(T::PER_WORD) {
            copy.chunks_exact_mut(pitch).for_each(|row| row[depth.len()] = T::default());
        }
    }
}

/// Finishes sums, whose rows are padded to the widest vectors, and stores them.
///
/// # Safety
/// The rows of the output and of the finish's operands must be valid, and not otherwise in use.
unsafe fn finish_sums<O: Element>(
    cpu: &Cpu,
    sums: &[f32],
    columns: usize,
    finish: &Finish<O>,
    (out, out_rows): (*mut O, &[usize]),
) {
    let rows = sums.chunks_exact(columns.next_multiple_of(MAX_LANES)).zip(out_rows);
    vectorised!(cpu, |V| for (sums, &row) in rows {
        for column in (0..columns).step_by(V::LANES) {
            let sum = V::load(&sums[column..]) + finish.bias_at(column);
            let cell = (row + column, V::LANES.min(columns - column));
            // SAFETY: the caller's promise.
            unsafe {
                finish.store(
                    [[sum]],
                    out,
                    #[inline(always)]
                    |_, _| cell,
                );
            }
        }
    });
}
