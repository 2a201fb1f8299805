//! The innermost loops of every matrix product and convolution: a block that fits the cache, worked
//! through in tiles of sums that fit the registers.

use std::ops::Range;

use super::ahead::{Span, Stream};
use crate::{
    Cpu, Finish,
    element::Element,
    simd::{Vector, prefetch},
};

/// Rows per tile. Six rows of two vectors fill AVX2's 16 registers, and six of four the 32 of
/// AVX-512 and NEON, leaving room for one row of the panel and one broadcast value.
pub(crate) const ROWS: usize = 6;
/// The rows of the tiles that end a block, where they waste less.
const FEW_ROWS: usize = 4;
/// The rows that take each panel in turn, while it is in the nearest cache.
pub(crate) const BAND: usize = 8 * ROWS;

/// The depth between two rounds of prefetching: about 200 cycles.
const fn stretch<V: Vector>() -> usize {
    64 / V::TILE
}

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
        let vectors = columns.div_ceil(V::LANES);
        // A panel of one vector would wait for its own sums. One of three takes fewer rows instead.
        let count = if V::TILE == 2 { vectors / 2 } else { vectors.div_ceil(V::TILE) };
        Self::so_many(count, vectors, V::LANES)
    }

    /// With another limit on the vectors in a panel.
    #[inline(always)]
    pub fn of_at_most<V: Vector>(widest: usize, columns: usize) -> Self {
        let vectors = columns.div_ceil(V::LANES);
        Self::so_many(vectors.div_ceil(widest), vectors, V::LANES)
    }

    #[inline(always)]
    fn so_many(count: usize, vectors: usize, lanes: usize) -> Self {
        let count = count.max(1);
        let narrow = vectors / count * lanes;
        Self {
            next: 0,
            end: vectors * lanes,
            narrow,
            wide_end: vectors % count * (narrow + lanes),
            lanes,
        }
    }

    /// The columns of some panels. On their own, those columns are cut into the same panels.
    pub fn columns(&self, panels: Range<usize>) -> Range<usize> {
        let wide = self.wide_end / (self.narrow + self.lanes);
        let start = |panel: usize| panel * self.narrow + panel.min(wide) * self.lanes;
        start(panels.start)..start(panels.end)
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

/// How the words of a block's right matrix lie. Their rows are padded to whole vectors.
#[derive(Clone, Copy)]
pub(crate) enum Layout {
    /// In rows that are this far apart.
    Rows(usize),
    /// In dense [`Panels`] of `height` rows, one after another. The block starts at the row `first`.
    Panels { height: usize, first: usize },
}

impl Layout {
    /// Panels that hold just the block's rows.
    pub fn panels(height: usize) -> Self {
        Self::Panels { height, first: 0 }
    }
}

/// Some rows of a left matrix times some columns of a right one. The depth is counted in words.
pub(crate) struct Block<'a, T = f32, O = f32> {
    /// Word (i, k) of the left matrix is at `left + rows[i] + depth[k]`. It need not be aligned.
    pub left: *const T,
    pub rows: &'a [usize],
    pub depth: &'a [usize],
    pub right: &'a [f32],
    pub right_layout: Layout,
    pub columns: usize,
    /// Row i of the result is at `out + out_rows[i]`.
    pub out: *mut O,
    pub out_rows: &'a [usize],
    pub finish: Finish<'a, O>,
    /// Fetched into the cache meanwhile.
    pub ahead: [Span; 3],
}

impl<T: Element, O: Element> Block<'_, T, O> {
    /// # Safety
    /// The left matrix, the output and the finish's operands must be valid, and the output not
    /// otherwise in use.
    #[inline(never)]
    pub unsafe fn multiply(&self, cpu: &Cpu) {
        assert_eq!(self.rows.len(), self.out_rows.len());
        #[cfg(target_arch = "x86_64")]
        if T::PAIRED && cpu.isa.has_bf16() {
            use crate::simd::{called_once, x86::Avx512};
            // SAFETY: the caller's promise, and the processor has the instruction.
            return unsafe {
                Avx512::enabled_with_bf16(called_once(
                    #[inline(always)]
                    || {
                        self.tiles(
                            #[inline(always)]
                            |left: Avx512, right, sum| left.dot_pairs(right, sum),
                        )
                    },
                ))
            };
        }
        // SAFETY: the caller's promise.
        vectorised!(cpu, |V| unsafe {
            self.tiles(
                #[inline(always)]
                |left: V, right, sum| T::dot(left, right, sum),
            )
        });
    }

    /// It needs what [`multiply`](Self::multiply) does.
    #[inline(always)]
    unsafe fn tiles<V: Vector>(&self, dot: impl Fn(V, V, V) -> V + Copy) {
        let panels = Panels::new::<V>(self.columns);
        let (stride, height) = match self.right_layout {
            Layout::Rows(stride) => (stride, self.depth.len()),
            Layout::Panels { height, first } => {
                assert!(first + self.depth.len() <= height);
                (panels.end, height)
            }
        };
        assert!(stride >= panels.end);
        assert!(height == 0 || self.right.len() >= (height - 1) * stride + panels.end);
        let rows = self.rows.len();
        let tiles = rows.div_ceil(ROWS) * panels.end.div_ceil(V::TILE * V::LANES);
        let stretches = tiles * self.depth.len().div_ceil(stretch::<V>());
        let mut streams = self.ahead.map(|span| Stream::new(span, stretches));
        let mut top = 0;
        while top < rows {
            // The last band takes in what would hardly make another.
            let bottom = if rows - top < BAND + ROWS { rows } else { top + BAND };
            for panel in panels.clone() {
                let mut row = top;
                while row < bottom {
                    let at = [row, panel.start];
                    let is_ending = bottom - row <= 2 * FEW_ROWS
                        && !(FEW_ROWS + 1..=ROWS).contains(&(bottom - row));
                    // SAFETY: the caller's promise, and the right matrix was checked above.
                    row += unsafe {
                        match panel.len() / V::LANES {
                            1 => self.tile::<V, ROWS, 1>(at, &mut streams, dot),
                            2 if const { V::TILE == 2 } && is_ending => {
                                self.tile::<V, FEW_ROWS, 2>(at, &mut streams, dot)
                            }
                            2 => self.tile::<V, ROWS, 2>(at, &mut streams, dot),
                            _ if const { V::TILE == 2 } => {
                                self.tile::<V, { ROWS / 2 }, 3>(at, &mut streams, dot)
                            }
                            3 => self.tile::<V, ROWS, 3>(at, &mut streams, dot),
                            _ if is_ending => self.tile::<V, FEW_ROWS, 4>(at, &mut streams, dot),
                            _ => self.tile::<V, ROWS, 4>(at, &mut streams, dot),
                        }
                    };
                }
            }
            top = bottom;
        }
    }

    /// Computes `R` rows of `N` vectors, and gives `R`.
    // Indices, not iterators: the loops must unroll fully for the sums to stay in registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn tile<V: Vector, const R: usize, const N: usize>(
        &self,
        [row, column]: [usize; 2],
        streams: &mut [Stream; 3],
        dot: impl Fn(V, V, V) -> V,
    ) -> usize {
        // A short tile repeats its last row, and stores the same result for it again.
        let mut left = [self.left; R];
        let mut out = [0; R];
        let last = self.rows.len() - 1;
        for i in 0..R {
            let row = (row + i).min(last);
            // SAFETY: both tables have this row, since they are equally long and not empty.
            let offsets =
                unsafe { [*self.rows.get_unchecked(row), *self.out_rows.get_unchecked(row)] };
            left[i] = self.left.wrapping_add(offsets[0]);
            out[i] = offsets[1] + column;
        }
        // A store to a distant line holds up those behind it, so the output is fetched too.
        let fetch = |blob: *const O| {
            for i in 0..R {
                for j in (0..N * V::LANES).step_by(64 / size_of::<O>()) {
                    prefetch(blob.wrapping_add(out[i] + j));
                }
            }
        };
        fetch(self.out);
        for operand in self.finish.operands() {
            if !operand.is_empty() {
                fetch(operand.as_ptr());
            }
        }

        let mut bias = [V::zero(); N];
        for j in 0..N {
            bias[j] = self.finish.bias_at(column + j * V::LANES);
        }
        let mut sums = [bias; R];
        let (start, stride) = match self.right_layout {
            Layout::Rows(stride) => (column, stride),
            Layout::Panels { height, first } => {
                (column * height + first * N * V::LANES, N * V::LANES)
            }
        };
        let mut panel = self.right.as_ptr().wrapping_add(start);
        for offsets in self.depth.chunks(stretch::<V>()) {
            streams.iter_mut().for_each(Stream::advance);
            for &k in offsets {
                // SAFETY: the caller's promise.
                unsafe {
                    let mut right = [V::zero(); N];
                    for j in 0..N {
                        right[j] = V::read(panel.add(j * V::LANES));
                    }
                    for i in 0..R {
                        let word = V::splat(left[i].add(k).cast::<f32>().read_unaligned());
                        for j in 0..N {
                            sums[i][j] = dot(word, right[j], sums[i][j]);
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
        R
    }
}
