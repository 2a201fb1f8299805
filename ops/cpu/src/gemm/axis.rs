//! Describes where the rows or columns of a matrix lie, when they are not evenly spaced.

use std::ops::Range;

/// A sequence of offsets, made by three nested loops. The pixels of a batch are one (image, row,
/// column), and the taps of a filter another (row, column, channel).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    start: usize,
    /// The count and the stride of each loop, outermost first.
    levels: [(usize, isize); 3],
}

impl Axis {
    /// Loops that continue each other become one, so that runs are as long as they can be.
    pub fn nested(start: usize, mut levels: [(usize, isize); 3]) -> Self {
        for _ in 1..levels.len() {
            let [outer, (middles, middle), (inners, inner)] = levels;
            if inners == 1 && middles > 1 {
                levels = [(1, 0), outer, (middles, middle)];
            } else if middles == 1 || middle == inners as isize * inner {
                levels = [(1, 0), outer, (middles * inners, inner)];
            }
        }
        Self { start, levels }
    }

    pub fn even(start: usize, count: usize, stride: usize) -> Self {
        Self::nested(start, [(1, 0), (1, 0), (count, stride as isize)])
    }

    /// Fills a table with offsets that are `step` apart.
    pub fn steps(step: usize, table: &mut [usize]) -> &[usize] {
        Self::even(0, table.len(), step).list(0..table.len(), table)
    }

    pub fn len(&self) -> usize {
        self.levels.iter().map(|&(count, _)| count).product()
    }

    /// Whether neighbours in the innermost loop are neighbours in memory.
    pub fn is_contiguous(&self) -> bool {
        self.levels[2].1 == 1
    }

    /// Whether all the offsets are consecutive.
    pub fn is_one_run(&self) -> bool {
        self.is_contiguous() && self.len() == self.levels[2].0
    }

    /// Whether it is made of runs of consecutive offsets that are a multiple of `len` long.
    pub fn has_runs_of(&self, len: usize) -> bool {
        len == 1 || self.is_contiguous() && self.levels[2].0.is_multiple_of(len)
    }

    /// The first offset of each run of `len`, of which it must be made.
    pub fn every(mut self, len: usize) -> Self {
        let (count, stride) = self.levels[2];
        self.levels[2] = (count / len, stride * len as isize);
        self
    }

    /// The distance between neighbours in the innermost loop.
    pub fn step(&self) -> usize {
        self.levels[2].1.unsigned_abs()
    }

    /// The largest offset of an axis that is not empty. Panics if any is negative.
    pub fn last(&self) -> usize {
        let reach = self.levels.map(|(count, stride)| (count as isize - 1) * stride);
        let back: isize = reach.iter().filter(|&&reach| reach < 0).sum();
        assert!(self.start as isize + back >= 0);
        self.start + reach.iter().filter(|&&reach| reach > 0).sum::<isize>() as usize
    }

    /// Lists the offsets at `range` in the start of `table`.
    pub fn list<'a>(&self, range: Range<usize>, table: &'a mut [usize]) -> &'a [usize] {
        let [(_, outer), (middles, middle), (inners, inner)] = self.levels;
        let table = &mut table[..range.len()];
        let mut rest = &mut table[..];
        let mut index = range.start;
        while !rest.is_empty() {
            let (run, first) = (index / inners, index % inners);
            let base = (run / middles) as isize * outer + (run % middles) as isize * middle;
            let (entries, later) = rest.split_at_mut((inners - first).min(rest.len()));
            let mut offset = self.start as isize + base + first as isize * inner;
            for entry in entries.iter_mut() {
                *entry = offset as usize;
                offset += inner;
            }
            (index, rest) = (index + entries.len(), later);
        }
        table
    }
}
