//! Moves images to and from planes: one matrix for each of the `A × A` points.

// Indices, not iterators: the loops must unroll fully for the values to stay in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::points::Points;
use crate::{
    Cpu, Finish,
    element::Element,
    gemm::{RESIDENT, Span},
    parallel::Disjoint,
    simd::{MAX_LANES, Vector, prefetch},
};

/// What the depth of the planes' product is, and so which neighbours make a word of `bf16`.
#[derive(Clone, Copy, PartialEq)]
pub enum Pairs {
    OfChannels,
    OfTiles,
}

/// How the planes lie in memory, in words.
#[derive(Clone, Copy)]
pub struct Planes {
    /// The distance between rows.
    pub row: usize,
    /// The distance between planes.
    pub plane: usize,
    /// The words in all planes.
    pub len: usize,
}

impl Planes {
    /// Both distances avoid large powers of two, which would crowd a few sets of the cache.
    pub fn new(points: usize, rows: usize, columns: usize) -> Self {
        let lines = columns.div_ceil(MAX_LANES);
        let lines = lines + usize::from(lines.is_multiple_of(16));
        let plane = (rows.saturating_mul(lines) | 1).saturating_mul(MAX_LANES);
        Self { row: lines * MAX_LANES, plane, len: plane.saturating_mul(points * points) }
    }

    /// Those for some tiles and channels.
    pub fn of_tiles<P: Element>(
        points: usize,
        [tiles, channels]: [usize; 2],
        pairs: Pairs,
    ) -> Self {
        match pairs {
            Pairs::OfChannels => Self::new(points, tiles, channels.div_ceil(P::PER_WORD)),
            Pairs::OfTiles => Self::new(points, tiles.div_ceil(P::PER_WORD), channels),
        }
    }

    /// Those for filters that take `depth` channels to `columns`. Each plane is in panels.
    pub fn of_filters<P: Element>(points: usize, depth: usize, columns: usize) -> Self {
        Self::new(points, depth.div_ceil(P::PER_WORD) * columns.div_ceil(MAX_LANES), MAX_LANES)
    }

    /// The first `len` words of the plane after this one, unless all planes stay in the cache anyway.
    pub fn after(self, start: &[f32], plane: usize, len: usize) -> Span {
        let len = if self.len > 3 * RESIDENT { len } else { 0 };
        Span::new(start.as_ptr(), (plane + 1) * self.plane, len)
    }
}

/// A batch of images, covered by a grid of `S × S` tiles that is counted on from image to image.
#[derive(Clone, Copy)]
pub struct Tiled<const S: usize> {
    pub size: [usize; 2],
    pub channels: usize,
    pub grid: [usize; 2],
    /// How far before the image the first tile starts.
    pub border: [usize; 2],
}

/// Applies a one-dimensional transform down the columns of a square, and then along its rows.
macro_rules! both_ways {
    ($V:ident, $from:expr => $to:expr, $transform:expr, |$i:ident, $j:ident| $read:expr, |$row:ident, $values:ident| $write:expr) => {{
        let mut half = [[$V::zero(); $from]; $to];
        for $j in 0..$from {
            let mut column = [$V::zero(); $from];
            for $i in 0..$from {
                column[$i] = $read;
            }
            let column: [$V; $to] = $transform(column);
            for i in 0..$to {
                half[i][$j] = column[i];
            }
        }
        for $row in 0..$to {
            let $values: [$V; $to] = $transform(half[$row]);
            $write
        }
    }};
}

pub(super) use both_ways;

impl<const S: usize> Tiled<S> {
    pub fn tiles(&self, batch: usize) -> usize {
        batch * self.grid[0] * self.grid[1]
    }

    pub fn image_len(&self) -> usize {
        self.size[0] * self.size[1] * self.channels
    }

    /// The offset of each pixel in the `N × N` square of a tile, and how many channels it has there:
    /// none outside the image.
    #[inline(always)]
    fn pixels<const N: usize>(&self, tile: usize) -> [[(usize, usize); N]; N] {
        let (row, column) = (tile / self.grid[1], tile % self.grid[1]);
        let (image, row) = (row / self.grid[0], row % self.grid[0]);
        let mut pixels = [[(0, 0); N]; N];
        for i in 0..N {
            for j in 0..N {
                let y = (row * S + i).wrapping_sub(self.border[0]);
                let x = (column * S + j).wrapping_sub(self.border[1]);
                if y < self.size[0] && x < self.size[1] {
                    pixels[i][j] = (
                        ((image * self.size[0] + y) * self.size[1] + x) * self.channels,
                        usize::MAX,
                    );
                }
            }
        }
        pixels
    }

    /// About the memory that some tiles cover.
    pub fn span<T>(&self, images: *const T, tiles: Range<usize>) -> Span {
        let offset = |row: usize| {
            let y = row / self.grid[0] * self.size[0] + row % self.grid[0] * S;
            y * self.size[1] * self.channels
        };
        let start = offset(tiles.start / self.grid[1]);
        Span::new(images, start, offset(tiles.end.div_ceil(self.grid[1])).saturating_sub(start))
    }

    /// Transforms some channels of some tiles into rows of the planes that start at `to`. Input
    /// tiles have `N = A` and are projected. Those of the output's gradient are evaluated.
    ///
    /// # Safety
    /// Those rows must be valid, and not otherwise in use.
    pub unsafe fn spread<T: Element, P: Element, const A: usize, const N: usize>(
        &self,
        cpu: &Cpu,
        images: &[T],
        (tiles, channels): (Range<usize>, Range<usize>),
        (to, planes, pairs): (*mut f32, Planes, Pairs),
    ) {
        assert!(
            tiles.end <= self.tiles(images.len() / self.image_len())
                && channels.end <= self.channels
        );
        vectorised!(cpu, |V| {
            for (row, tile) in tiles.enumerate() {
                let pixels = self.pixels::<N>(tile);
                for first in channels.clone().step_by(V::LANES) {
                    let (from, lanes) =
                        (images[first..].as_ptr(), V::LANES.min(channels.end - first));
                    let column = first - channels.start;
                    let by_channels = P::PAIRED && pairs == Pairs::OfChannels;
                    let to = to.wrapping_add(if by_channels {
                        row * planes.row + column / P::PER_WORD
                    } else {
                        row / P::PER_WORD * planes.row + column
                    });
                    for line in &pixels {
                        for pixel in &line[N - S..] {
                            prefetch(from.wrapping_add(pixel.0 + 8 * self.channels));
                        }
                    }
                    // SAFETY: the pixels are within the images, as checked, and the caller vouches
                    // for the planes.
                    unsafe {
                        both_ways!(V, N => A, spread_line::<V, A, N>,
                            |i, j| T::read(from.add(pixels[i][j].0), pixels[i][j].1 & lanes),
                            |i, values| for j in 0..A {
                                let to = to.add((i * A + j) * planes.plane);
                                if by_channels {
                                    P::write(values[j], to.cast(), V::LANES);
                                } else {
                                    write_step::<V, P>(values[j], to, row);
                                }
                            }
                        );
                    }
                }
            }
        });
    }

    /// Turns rows of the planes into some channels of some output tiles.
    ///
    /// # Safety
    /// Those channels of those tiles must not otherwise be in use.
    pub unsafe fn collect<T: Element, const A: usize>(
        &self,
        cpu: &Cpu,
        (from, planes): (&[f32], Planes),
        (tiles, channels): (Range<usize>, Range<usize>),
        finish: &Finish<T>,
        out: &Disjoint<T>,
    ) {
        assert!(
            tiles.end <= self.tiles(out.len / self.image_len()) && channels.end <= self.channels
        );
        assert!(
            from.len() >= planes.len
                && tiles.len() * planes.row <= planes.plane
                && channels.len() <= planes.row
        );
        finish.check(out.len);
        vectorised!(cpu, |V| {
            for (row, tile) in tiles.enumerate() {
                let pixels = self.pixels::<S>(tile);
                for first in channels.clone().step_by(V::LANES) {
                    let from = from[row * planes.row + first - channels.start..].as_ptr();
                    let (lanes, bias) =
                        (V::LANES.min(channels.end - first), finish.bias_at::<V>(first));
                    let mut square = [[V::zero(); S]; S];
                    // SAFETY: the planes, the pixels and the finish were checked above, and the caller
                    // vouches for the rest.
                    unsafe {
                        both_ways!(V, A => S, Points::<A>::collect,
                            |i, j| V::read(from.add((i * A + j) * planes.plane)),
                            |i, values| for j in 0..S {
                                square[i][j] = values[j] + bias;
                            }
                        );
                        finish.store(
                            square,
                            out.start,
                            #[inline(always)]
                            |i, j| (pixels[i][j].0 + first, pixels[i][j].1 & lanes),
                        );
                    }
                }
            }
        });
    }
}

#[inline(always)]
fn spread_line<V: Vector, const A: usize, const N: usize>(line: [V; N]) -> [V; A] {
    if N < A {
        return Points::<A>::evaluate(line);
    }
    let mut data = [V::zero(); A];
    data.copy_from_slice(&line);
    Points::<A>::project(data)
}

/// Writes one step along the depth into a vector of words. The first of a pair clears the second.
///
/// # Safety
/// The words must be valid, and not otherwise in use.
#[inline(always)]
pub unsafe fn write_step<V: Vector, P: Element>(values: V, words: *mut f32, step: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if !P::PAIRED {
            values.write(words);
        } else if step.is_multiple_of(2) {
            values.rounded().paired(V::zero()).write(words);
        } else {
            V::read(words).unpaired()[0].paired(values.rounded()).write(words);
        }
    }
}
