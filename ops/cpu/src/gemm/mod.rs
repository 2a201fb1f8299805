//! The matrix product, general enough to be a convolution too.
//!
//! A product is cut into tasks. Each packs its part of the right matrix just before it is used. The
//! left one is copied only where it must be: its words are broadcast from `row offset + depth offset`,
//! and with pixels for rows and filter taps for depth, that reads an image as its own im2col matrix.

mod ahead;
mod axis;
mod block;
pub(crate) mod pack;
mod right;
mod task;

pub(crate) use ahead::{Span, Stream};
pub(crate) use axis::Axis;
pub(crate) use block::{Block, Layout, Panels, ROWS};
pub(crate) use right::{Right, packed_len};
use task::Task;

use crate::{
    Cpu, Finish,
    element::Element,
    parallel::{Disjoint, portion},
    partials,
};

/// The most rows in a task. Packing the right matrix costs about as much as twelve rows do.
const TASK_ROWS: usize = 192 * ROWS;
/// The words that a task keeps in the second-level cache, while others stream through it.
pub(crate) const RESIDENT: usize = 64 << 10;
/// The most words of depth in one pass of a task.
const PASS_DEPTH: usize = 1024;
/// The fewest multiplications that are worth a task of their own: about ten microseconds.
const TASK_WORK: usize = 1 << 19;

/// `out[i, j] = Σₖ left[rows[i] + depth[k]] · right[k, j]`, with factors of `T` and a result of `O`.
pub(crate) struct Product<'a, T = f32, O = T> {
    pub left: &'a [T],
    pub rows: Axis,
    pub depth: Axis,
    pub right: Right<'a, T>,
    pub columns: usize,
    /// Where each row of the result starts. The rows must not overlap.
    pub out_rows: Axis,
    pub finish: Finish<'a, O>,
}

/// The tasks to offer. Several for each thread even out their ends, but each costs some packing.
pub(crate) fn wanted_tasks(threads: usize) -> usize {
    if threads == 1 { 1 } else { (4 * threads).min(2 * threads + 16) }
}

/// Into how many sums a long depth is divided, as in a weight's gradient. A large result gives the
/// threads enough to share without any. A small one needs it, and its partial sums cost little.
pub(crate) fn depth_parts([m, n, k]: [usize; 3], threads: usize) -> usize {
    let natural_tasks = (m * n).div_ceil(2 * RESIDENT).max(1);
    let most = (k / 384).min(wanted_tasks(threads) / natural_tasks);
    if most < threads { if threads > 4 { most.max(1) } else { 1 } } else { most - most % threads }
}

/// The scratch that [`Product::sum_in_parts`] needs.
pub(crate) fn parts_scratch(parts: usize, out_len: usize) -> usize {
    if parts > 1 { parts * out_len } else { 0 }
}

impl<T: Element> Product<'_, T, f32> {
    /// Runs a product with no finish as so many [`depth_parts`], and adds them up.
    pub fn sum_in_parts(&self, cpu: &Cpu, parts: usize, out: &mut [f32], scratch: &mut [f32]) {
        if parts == 1 {
            return self.run(cpu, out);
        }
        let terms = &mut scratch[..parts * out.len()];
        self.run_in_parts(cpu, parts, terms);
        partials::add_up(cpu, out, terms, false);
    }
}

impl<T: Element, O: Element> Product<'_, T, O> {
    pub fn run(&self, cpu: &Cpu, out: &mut [O]) {
        self.run_in_parts(cpu, 1, out);
    }

    /// Whether the left matrix is transposed, as in a weight gradient. Then the result stays in the
    /// cache, and both matrices stream past it. Otherwise the right matrix stays.
    fn sweeps_depth(&self) -> bool {
        self.rows.is_contiguous() && !self.depth.is_contiguous()
    }

    fn words(&self) -> usize {
        self.depth.len().div_ceil(T::PER_WORD)
    }

    /// Into how many tasks the rows are cut, and the panels.
    fn grid(&self, parts: usize, panels: usize, threads: usize) -> [usize; 2] {
        let [m, n, k] = [self.rows.len(), self.columns, self.words()];
        let tiles = m.div_ceil(ROWS);
        let [mut down, mut across] = if self.sweeps_depth() {
            [m.div_ceil((2 * RESIDENT / n.min(384)).min(TASK_ROWS)), n.div_ceil(384)]
        } else {
            // A copy of the left matrix must stay in the cache too.
            let most = if self.copies_left() { 2 * RESIDENT / k.clamp(1, PASS_DEPTH) } else { m };
            [m.div_ceil(most.min(TASK_ROWS)), (n * k.clamp(1, PASS_DEPTH)).div_ceil(RESIDENT)]
        };
        across = across.min(panels);
        // For more tasks, cut the longer side: each cut reads the other matrix once more.
        let wanted = ((m * n).saturating_mul(k) / TASK_WORK).min(wanted_tasks(threads));
        let fewest_tiles = if matches!(self.right, Right::Packed(_)) { 2 } else { 4 };
        while parts * down * across < wanted {
            let can_cut_rows = down < tiles / fewest_tiles;
            if across < panels && (!can_cut_rows || 3 * n / across > m / down) {
                across = panels.min(2 * across);
            } else if can_cut_rows {
                down *= 2;
            } else {
                break;
            }
        }
        // An uneven share of few tasks leaves threads idle.
        while !(parts * down * across).is_multiple_of(threads)
            && (2..tiles / 8).contains(&down)
            && parts * down * across < 8 * threads
        {
            down += 1;
        }
        [down, across]
    }

    /// Divides the depth, and `out`, into `parts`, and leaves a partial product in each.
    fn run_in_parts(&self, cpu: &Cpu, parts: usize, out: &mut [O]) {
        let [m, n, k] = [self.rows.len(), self.columns, self.depth.len()];
        if m == 0 || n == 0 {
            return;
        }
        let part_len = out.len() / parts;
        assert!(self.out_rows.len() == m && self.out_rows.last() + n <= part_len);
        assert!(k == 0 || self.rows.last() + self.depth.last() < self.left.len());
        self.finish.check(out.len());

        let threads = cpu.pool.threads();
        let panels = cpu.panels(n);
        let panel_count = panels.clone().count();
        let [down, across] = self.grid(parts, panel_count, threads);
        let tasks = parts * down * across;
        // A thread fetches its next packed panels ahead, so it takes neighbouring tasks.
        let is_packed = matches!(self.right, Right::Packed(_));
        let chunks = if is_packed { tasks.min(2 * wanted_tasks(threads)) } else { tasks };
        let out = Disjoint::new(out);
        cpu.pool.for_each(chunks, |chunk| {
            for index in portion(tasks, chunks, chunk) {
                let part = index / (down * across);
                let tiles = portion(m.div_ceil(ROWS), down, index / across % down);
                let columns = panels.columns(portion(panel_count, across, index % across));
                let task = Task {
                    rows: tiles.start * ROWS..m.min(tiles.end * ROWS),
                    columns: columns.start..n.min(columns.end),
                    words: portion(self.words(), parts, part),
                    out_start: part * part_len,
                };
                // SAFETY: the bounds were checked above, and no two tasks share any output.
                unsafe { self.run_task(cpu, &task, &out) };
            }
        });
    }
}
