//! Visits the pixels under a sliding window, for pooling.

// Indices, not iterators: the loops must unroll fully for the values to stay in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use crate::{
    Cpu, Finish, Window,
    element::Element,
    gemm::{Panels, Span, Stream},
    simd::Vector,
};

/// The most vectors in a spot. With fewer, finding the pixels costs more than the arithmetic.
pub(crate) const WIDEST: usize = 4;

/// A pixel on one axis, and the tap that meets it.
#[derive(Clone, Copy)]
struct Link {
    /// In elements from the start of the image.
    offset: usize,
    /// The tap's number, ready for a vector.
    code: f32,
}

/// For each pixel of a result, the pixels of a source that it is made from. Gradients gather too, so
/// that every result is written once and rows can go to different threads.
pub(crate) struct Stencil {
    /// For each row of the result, and then for each column.
    links: [Vec<Vec<Link>>; 2],
    /// The elements in a row of the source, and in an image.
    source_row: usize,
    source_len: usize,
    pub channels: usize,
}

/// A few vectors of channels in one pixel of the result.
pub(crate) struct Spot<'a> {
    pub position: [usize; 2],
    pub channels: Range<usize>,
    /// Its offset within its row.
    pub at: usize,
    /// The offset of its channels in the first pixel of its image of the source.
    source: usize,
    links: [&'a [Link]; 2],
}

/// `N` vectors from the start of a slice, with zeros after its end. Lanes past a spot's channels get
/// whatever follows them, and are never stored.
#[inline(always)]
pub(crate) fn load<V: Vector, const N: usize, T: Element>(from: &[T]) -> [V; N] {
    load_with(
        from,
        #[inline(always)]
        |from| T::load(from),
    )
}

/// The same for bytes, as numbers.
#[inline(always)]
pub(crate) fn load_bytes<V: Vector, const N: usize>(from: &[u8]) -> [V; N] {
    load_with(
        from,
        #[inline(always)]
        |from| V::load_bytes(from),
    )
}

/// It checks the slice's length once, where that holds all the vectors.
#[inline(always)]
fn load_with<V: Vector, const N: usize, T>(from: &[T], load_one: impl Fn(&[T]) -> V) -> [V; N] {
    let mut vectors = [V::zero(); N];
    match from.get(..N * V::LANES) {
        Some(whole) => {
            for j in 0..N {
                vectors[j] = load_one(&whole[j * V::LANES..][..V::LANES]);
            }
        }
        None => {
            for j in 0..N {
                vectors[j] = load_one(&from[from.len().min(j * V::LANES)..]);
            }
        }
    }
    vectors
}

impl Spot<'_> {
    /// Finishes the spot's values and stores them from `at` on. The finish must start where `out` does.
    #[inline(always)]
    pub fn write<V: Vector, const N: usize, T: Element>(
        &self,
        values: [V; N],
        finish: &Finish<T>,
        out: &mut [T],
        at: usize,
    ) {
        let (end, tail) = (at + self.channels.len(), self.channels.len() - (N - 1) * V::LANES);
        assert!(tail <= V::LANES && end <= out.len());
        finish.check(end);
        // SAFETY: the cells were just checked.
        unsafe {
            finish.store(
                [values],
                out.as_mut_ptr(),
                #[inline(always)]
                |_, j| (at + j * V::LANES, if j + 1 < N { V::LANES } else { tail }),
            );
        }
    }

    /// The first tap that [`each`](Self::each) visits.
    #[inline(always)]
    pub fn first_tap(&self) -> f32 {
        self.links[0][0].code + self.links[1][0].code
    }

    /// Visits, in row-major order, the offset of each source pixel and its tap.
    #[inline(always)]
    pub fn each<V: Vector>(&self, mut visit: impl FnMut(usize, V)) {
        for row in self.links[0] {
            for column in self.links[1] {
                let code = V::splat(row.code) + V::splat(column.code);
                visit(self.source + row.offset + column.offset, code);
            }
        }
    }
}

impl Stencil {
    /// Makes outputs from inputs.
    pub fn forward(windows: [Window; 2], channels: usize) -> Self {
        Self::new(windows, channels, false)
    }

    /// Makes inputs from outputs.
    pub fn backward(windows: [Window; 2], channels: usize) -> Self {
        Self::new(windows, channels, true)
    }

    fn new(windows: [Window; 2], channels: usize, backward: bool) -> Self {
        let sizes =
            windows.map(|w| if backward { [w.input, w.output] } else { [w.output, w.input] });
        let axis = |axis: usize, [pixel_step, tap_step]: [usize; 2]| {
            let (window, mut links) = (windows[axis], vec![Vec::new(); sizes[axis][0]]);
            for position in 0..window.output {
                for (tap, pixel) in window.taps(position) {
                    let (result, source) =
                        if backward { (pixel, position) } else { (position, pixel) };
                    links[result]
                        .push(Link { offset: source * pixel_step, code: (tap * tap_step) as f32 });
                }
            }
            links
        };
        let source_row = sizes[1][1] * channels;
        let links = [axis(0, [source_row, windows[1].kernel]), axis(1, [channels, 1])];
        Self { links, source_row, source_len: sizes[0][1] * source_row, channels }
    }

    /// The elements in a row of the result.
    pub fn row_len(&self) -> usize {
        self.links[1].len() * self.channels
    }

    /// Calls `body` in parallel with each row of `result` and its index, counted through the batch.
    pub fn rows<T: Send>(
        &self,
        cpu: &Cpu,
        result: &mut [T],
        body: impl Fn(usize, &mut [T]) + Sync,
    ) {
        // Long runs of rows, since neighbours share most of their source.
        let cost = self.row_len().max(self.source_len / self.links[0].len()).div_ceil(2);
        cpu.rows(result, self.row_len(), cost, body);
    }

    /// Visits each spot in a row of the result, from left to right, and meanwhile fetches the part of
    /// the source that the next row adds.
    #[inline(always)]
    pub fn spots<V: Vector, T>(&self, (source, row): (&[T], usize), mut visit: impl FnMut(Spot)) {
        let (image, y) = (row / self.links[0].len(), row % self.links[0].len());
        let panels = Panels::of_at_most::<V>(WIDEST, self.channels);
        let seen = self.links[0][y].iter().map(|link| link.offset + self.source_row).max();
        let (start, len) =
            (image * self.source_len + seen.unwrap_or(0), self.source_len / self.links[0].len());
        let spots = self.links[1].len() * self.channels.div_ceil(WIDEST * V::LANES);
        let mut ahead = Stream::new(Span::new(source.as_ptr(), start, len), spots);
        for (x, columns) in self.links[1].iter().enumerate() {
            for Range { start: first, end } in panels.clone() {
                ahead.advance();
                visit(Spot {
                    position: [y, x],
                    channels: first..self.channels.min(end),
                    at: x * self.channels + first,
                    source: image * self.source_len + first,
                    links: [&self.links[0][y], columns],
                });
            }
        }
    }
}

/// Runs `body` for each spot in a row, with `N` as the number of its vectors.
macro_rules! spots {
    ($cpu:expr, $stencil:expr, $row:expr, |$V:ident, $N:ident, $spot:ident| $body:expr) => {
        vectorised!($cpu, |$V| $stencil.spots::<$V, _>($row, #[inline(always)] |$spot| {
            match $spot.channels.len().div_ceil($V::LANES) {
                4 => spots!(@with $N = 4, $body),
                3 => spots!(@with $N = 3, $body),
                2 => spots!(@with $N = 2, $body),
                _ => spots!(@with $N = 1, $body),
            }
        }))
    };
    (@with $N:ident = $count:literal, $body:expr) => {{
        const $N: usize = $count;
        $body
    }};
}
pub(crate) use spots;
