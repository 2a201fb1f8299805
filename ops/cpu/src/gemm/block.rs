//! The innermost loops of every matrix product and convolution: a block that fits the cache, worked
//! through in tiles of sums that fit the registers.

use std::ops::Range;

use super::ahead::{Span, Stream};
use crate::{
    Cpu, Finish,
    simd::{Vector, prefetch},
};

/// Rows per tile. Six rows of two vectors fill AVX2's 16 registers, and six of four the 32 of
/// AVX-512 and NEON, leaving room for one row of the panel and one broadcast value.
pub(crate) const ROWS: usize = 6;
/// The rows that take each panel in turn, while it is in the nearest cache.
pub(crate) const BAND: usize = 8 * ROWS;
/// The depth between two rounds of prefetching: about 200 cycles.
const STRETCH: usize = 16;

/// The panels that a block's columns are cut into, each at most one tile wide. The ranges are in
/// columns, and padded to whole vectors.
#[derive(Clone)]
pub(crate) struct Panels {
    next: usize,
    end: usize,
    /// The width of a narrow panel, and where the panels that are one vector wider end.
    narrow: usize,
    wide_end: usize,
    lanes: usize,
}

impl Panels {
    #[inline(always)]
    pub fn new<V: Vector>(columns: usize) -> Self {
        Self::of_at_most::<V>(V::TILE, columns)
    }

    /// With another limit on the vectors in a panel.
    #[inline(always)]
    pub fn of_at_most<V: Vector>(widest: usize, columns: usize) -> Self {
        let (vectors, lanes) = (columns.div_ceil(V::LANES), V::LANES);
        let count = vectors.div_ceil(widest).max(1);
        let narrow = vectors / count * lanes;
        Self {
            next: 0,
            end: vectors * lanes,
            narrow,
            wide_end: vectors % count * (narrow + lanes),
            lanes,
        }
    }
}

impl Iterator for Panels {
    type Item = Range<usize>;

    #[inline(always)]
    fn next(&mut self) -> Option<Range<usize>> {
        let start = self.next;
        self.next += self.narrow + if start < self.wide_end { self.lanes } else { 0 };
        (start < self.end).then_some(start..self.next)
    }
}

/// Some rows of a left matrix times some columns of a right one.
pub(crate) struct Block<'a> {
    /// Element (i, k) of the left matrix is at `left + rows[i] + depth[k]`.
    pub left: *const f32,
    pub rows: &'a [usize],
    pub depth: &'a [usize],
    /// The right matrix, with its rows padded to whole vectors.
    pub right: &'a [f32],
    /// The distance between its rows. With none, its [`Panels`] are dense, one after another.
    pub right_stride: Option<usize>,
    pub columns: usize,
    /// Row i of the result is at `out + out_rows[i]`.
    pub out: *mut f32,
    pub out_rows: &'a [usize],
    pub finish: Finish<'a>,
    /// Fetched into the cache meanwhile.
    pub ahead: [Span; 3],
}

impl Block<'_> {
    /// # Safety
    /// The left matrix, the output and the gate must be valid, and the output not otherwise in use.
    #[inline(never)]
    pub unsafe fn multiply(&self, cpu: &Cpu) {
        assert_eq!(self.rows.len(), self.out_rows.len());
        vectorised!(cpu, |V| {
            let panels = Panels::new::<V>(self.columns);
            let stride = self.right_stride.unwrap_or(panels.end);
            assert!(stride >= panels.end && self.right.len() >= self.depth.len() * stride);
            let tiles = self.rows.len().div_ceil(ROWS) * panels.end.div_ceil(V::TILE * V::LANES);
            let stretches = tiles * self.depth.len().div_ceil(STRETCH);
            let mut streams = self.ahead.map(|span| Stream::new(span, stretches));
            for top in (0..self.rows.len()).step_by(BAND) {
                let band = (top..self.rows.len().min(top + BAND)).step_by(ROWS);
                for panel in panels.clone() {
                    for first in band.clone() {
                        let at = [first, panel.start];
                        // SAFETY: the caller's promise, and the right matrix was checked above.
                        unsafe {
                            match panel.len() / V::LANES {
                                1 => self.tile::<V, 1>(at, &mut streams),
                                2 => self.tile::<V, 2>(at, &mut streams),
                                3 if V::TILE > 2 => self.tile::<V, 3>(at, &mut streams),
                                4 if V::TILE > 2 => self.tile::<V, 4>(at, &mut streams),
                                _ => unreachable!("a panel is at most one tile wide"),
                            }
                        }
                    }
                }
            }
        });
    }

    // Indices, not iterators: the loops must unroll fully for the sums to stay in registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn tile<V: Vector, const N: usize>(
        &self,
        [row, column]: [usize; 2],
        streams: &mut [Stream; 3],
    ) {
        // A short tile repeats its last row, and stores the same result for it again.
        let (mut left, mut out) = ([self.left; ROWS], [0; ROWS]);
        for i in 0..ROWS {
            let row = (row + i).min(self.rows.len() - 1);
            (left[i], out[i]) =
                (self.left.wrapping_add(self.rows[row]), self.out_rows[row] + column);
        }
        // A store to a distant line holds up those behind it, so the output is fetched too.
        for i in 0..ROWS {
            for j in (0..N * V::LANES).step_by(16) {
                prefetch(self.out.wrapping_add(out[i] + j));
                if !self.finish.gate.is_empty() {
                    prefetch(self.finish.gate.as_ptr().wrapping_add(out[i] + j));
                }
            }
        }

        let mut bias = [V::zero(); N];
        for j in 0..N {
            bias[j] = self.finish.bias_at(column + j * V::LANES);
        }
        let mut sums = [bias; ROWS];
        let (start, stride) = self
            .right_stride
            .map_or((column * self.depth.len(), N * V::LANES), |stride| (column, stride));
        let mut panel = self.right.as_ptr().wrapping_add(start);
        for stretch in self.depth.chunks(STRETCH) {
            streams.iter_mut().for_each(Stream::advance);
            for &k in stretch {
                // SAFETY: the caller's promise.
                unsafe {
                    let mut right = [V::zero(); N];
                    for j in 0..N {
                        right[j] = V::read(panel.add(j * V::LANES));
                    }
                    for i in 0..ROWS {
                        let value = V::splat(*left[i].add(k));
                        for j in 0..N {
                            sums[i][j] = value.mul_add(right[j], sums[i][j]);
                        }
                    }
                }
                panel = panel.wrapping_add(stride);
            }
        }

        // Only the last vector of a row can be partial.
        let tail = (self.columns - column - (N - 1) * V::LANES).min(V::LANES);
        // SAFETY: the caller's promise.
        unsafe {
            self.finish.store(
                sums,
                self.out,
                #[inline(always)]
                |i, j| (out[i] + j * V::LANES, if j + 1 < N { V::LANES } else { tail }),
            );
        }
    }
}
