//! Winograd's convolution. An `S × S` tile of outputs takes `A²` multiplications in place of `S²·R²`,
//! where `A = S + R − 1`. With 4 × 4 tiles that is a quarter for 3 × 3 filters, and 16% for 5 × 5. Tiles
//! and filters are transformed into `A²` planes, each pair of planes is a matrix product over the
//! channels, and the result is transformed back.
//!
//! The transforms of 4 × 4 tiles magnify rounding errors too much for `bf16`, so their planes are always
//! `f32`. Those of 2 × 2 tiles only add and halve, and are multiplied in `bf16`.
//!
//! A task takes a few tiles through all three stages, so the planes never leave the cache.

mod correlation;
mod filters;
mod gradient;
mod points;
mod transforms;

use std::marker::PhantomData;

use correlation::Correlation;
use filters::Filters;
use gradient::Gradient;
use transforms::{Pairs, Planes, Tiled};

use super::{Conv, Method, Weights};
use crate::{Cpu, Finish, element::Element, parallel::Disjoint, simd::MAX_LANES};

/// Beyond this, one task's planes would take more than about 30 MiB.
const MAX_CHANNELS: usize = 2048;

/// The side of the tiles with which Winograd's method is fastest, if it applies and beats the direct one.
pub(super) fn best_tile<T: Element>(conv: Conv, batch: usize) -> Option<usize> {
    let Conv { windows, channels, filters, groups } = conv;
    let kernel = windows[0].kernel;
    let plain = windows
        .iter()
        .all(|w| [w.kernel, w.stride, w.dilation] == [kernel, 1, 1] && w.padding < kernel);
    if !plain || groups > 1 || channels.max(filters) > MAX_CHANNELS {
        return None;
    }
    // In vector multiplications. A transform costs about eight for each value, mostly in traffic.
    let [depth, width] = [channels, filters].map(|count| count.div_ceil(MAX_LANES) as f64);
    let weights = depth * MAX_LANES as f64 * width;
    let cost = |tile: usize, per_word: usize| {
        let tiles =
            batch as f64 * windows.map(|w| w.output.div_ceil(tile) as f64).iter().product::<f64>();
        let per_plane =
            tiles * (weights / per_word as f64 + 8.0 * (depth + width)) + 12.0 * weights;
        (kernel + tile - 1).pow(2) as f64 * per_plane
    };
    let direct = conv.output_pixels(1) as f64 * batch as f64 * conv.filter_len() as f64 * width;
    let candidates =
        [(4, cost(4, 1), matches!(kernel, 3 | 5)), (2, cost(2, 2), kernel == 3 && T::PAIRED)];
    let gains = |&(_, cost, applies): &(usize, f64, bool)| {
        applies && cost <= 0.8 * direct / T::PER_WORD as f64
    };
    candidates.into_iter().filter(gains).min_by(|a, b| a.1.total_cmp(&b.1)).map(|(tile, ..)| tile)
}

/// Evaluates `body` with the type of the planes and the sizes `A`, `R` and `S`, for a filter's and a tile's side.
macro_rules! sized {
    ($T:ident, $sides:expr, |$P:ident, $A:ident, $R:ident, $S:ident| $body:expr) => {
        match $sides {
            [3, 2] if const { $T::PAIRED } => sized!(@with $P = half::bf16, [$A, $R, $S] = [4, 3, 2], $body),
            [3, 4] => sized!(@with $P = f32, [$A, $R, $S] = [6, 3, 4], $body),
            [5, 4] => sized!(@with $P = f32, [$A, $R, $S] = [8, 5, 4], $body),
            sides => unreachable!("no transform has the sides {sides:?}"),
        }
    };
    (@with $P:ident = $type:ty, [$($name:ident),+] = [$($value:literal),+], $body:expr) => {{
        type $P = $type;
        $(#[allow(dead_code)] const $name: usize = $value;)+
        $body
    }};
}

/// The method with tiles that [`best_tile`] has given.
pub(crate) fn with_tile<T: Element>(conv: Conv, tile: usize) -> Box<dyn Method<T>> {
    sized!(T, [conv.windows[0].kernel, tile], |P, A, R, S| Box::new(Winograd::<P, A, R, S>(
        conv,
        PhantomData
    )))
}

/// The words in the planes of all filters, for the sides of a filter and of a tile.
pub(crate) fn planes_len<T: Element>(sides: [usize; 2], [channels, filters]: [usize; 2]) -> usize {
    sized!(T, sides, |P, A, R, S| Planes::of_filters::<P>(A, channels, filters).len)
}

/// Transforms filters once for many forward passes.
pub(crate) fn pack_planes<T: Element>(
    cpu: &Cpu,
    sides: [usize; 2],
    [depth, columns]: [usize; 2],
    values: &[T],
    planes: &mut [f32],
) {
    planes.fill(0.0);
    let filters = Filters { values, depth, columns, backward: false };
    sized!(T, sides, |P, A, R, S| _ = filters.spread_all::<P, A, R>(cpu, planes));
}

/// For `R × R` filters and `S × S` tiles, with planes of `P`.
struct Winograd<P, const A: usize, const R: usize, const S: usize>(Conv, PhantomData<P>);

impl<P: Element, const A: usize, const R: usize, const S: usize> Winograd<P, A, R, S> {
    /// The images that a pass reads and those that it writes, under the latter's grid. The input's
    /// gradient is itself a convolution, with the rest of the filter's reach as its padding.
    fn images(&self, backward: bool) -> [Tiled<S>; 2] {
        let Conv { windows, channels, filters, .. } = self.0;
        let mut sides =
            [(windows.map(|w| w.input), channels), (windows.map(|w| w.output), filters)];
        sides.rotate_left(usize::from(backward));
        let border = windows.map(|w| if backward { R - 1 - w.padding } else { w.padding });
        let grid = sides[1].0.map(|size| size.div_ceil(S));
        let tiled = |(size, channels), border| Tiled { size, channels, grid, border };
        [tiled(sides[0], border), tiled(sides[1], [0; 2])]
    }

    fn correlation(&self, backward: bool) -> Correlation<P, A, R, S> {
        let [source, result] = self.images(backward);
        Correlation { source, result, backward, planes: PhantomData }
    }

    fn gradient(&self) -> Gradient<P, A, R, S> {
        let [input, output] = self.images(false);
        Gradient { input, output, planes: PhantomData }
    }
}

impl<T: Element, P: Element, const A: usize, const R: usize, const S: usize> Method<T>
    for Winograd<P, A, R, S>
{
    fn forward_scratch(&self, batch: usize) -> usize {
        self.correlation(false).scratch(batch)
    }

    fn forward(
        &self,
        cpu: &Cpu,
        operands: (&[T], Weights<T>),
        finish: Finish<T>,
        y: &mut [T],
        scratch: &mut [f32],
    ) {
        self.correlation(false).run(cpu, operands, finish, y, scratch);
    }

    fn input_grad_scratch(&self, batch: usize) -> usize {
        self.correlation(true).scratch(batch)
    }

    fn input_grad(
        &self,
        cpu: &Cpu,
        [dy, w]: [&[T]; 2],
        finish: Finish<T>,
        dx: &mut [T],
        scratch: &mut [f32],
    ) {
        self.correlation(true).run(cpu, (dy, Weights::Plain(w)), finish, dx, scratch);
    }

    fn weight_grad_scratch(&self, batch: usize, threads: usize) -> usize {
        self.gradient().scratch(batch, threads)
    }

    fn weight_grad(&self, cpu: &Cpu, operands: [&[T]; 2], dw: &mut [f32], scratch: &mut [f32]) {
        self.gradient().run(cpu, operands, dw, scratch);
    }
}

/// Transforms every input tile into `scratch`, in parallel.
fn spread_all<'a, T: Element, P: Element, const A: usize, const S: usize>(
    cpu: &Cpu,
    (tiled, images): (&Tiled<S>, &[T]),
    pairs: Pairs,
    scratch: &'a mut [f32],
) -> (&'a [f32], Planes) {
    let tiles = tiled.tiles(images.len() / tiled.image_len());
    let planes = Planes::of_tiles::<P>(A, [tiles, tiled.channels], pairs);
    // Even, so that no two tasks share a word.
    let each = if tiles >= 16 * cpu.pool.threads() { 8 } else { 2 };
    let to = &Disjoint::new(&mut scratch[..planes.len]);
    cpu.pool.for_each(tiles.div_ceil(each), |task| {
        let own = task * each..tiles.min((task + 1) * each);
        let first_row = if pairs == Pairs::OfTiles { own.start / P::PER_WORD } else { own.start };
        let rows = to.start.wrapping_add(first_row * planes.row);
        // SAFETY: the planes have room for every tile, and each task has its own tiles.
        unsafe {
            tiled.spread::<T, P, A, A>(cpu, images, (own, 0..tiled.channels), (rows, planes, pairs))
        };
    });
    (scratch, planes)
}
