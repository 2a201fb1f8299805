//! Attention in tiles, with no matrix of scores.
//!
//! A *band* of one head's queries meets the keys a tile at a time. Scores are held with a row for each
//! key and a column for each query. So the keys are multiplied where they lie, and the softmax runs
//! down the columns, with no sums across the lanes of a vector.

mod backward;
mod forward;
mod sight;
mod tile;

use std::ops::Range;

use purine_core::{Result, View, primitive::Attention};
use sight::{Sight, Sights};

use crate::{Io, Kernel, element::Element, gemm::ROWS};

/// The most queries in a band: one panel of a product.
const BAND: usize = 64;
/// The most keys in a tile.
const TILE_KEYS: usize = 96;
/// The fewest multiplications that are worth a task of their own.
const TASK_WORK: usize = 1 << 19;

pub(crate) fn prepare<T: Element>(
    attention: &Attention,
    batch: usize,
    threads: usize,
) -> Result<Kernel> {
    let attention = attention.clone();
    if attention.grad.is_none() {
        return Kernel::new(move |io| forward::run(&Problem::<T>::new(&attention, io), io));
    }
    let parts = backward::parts(&attention, batch, threads);
    let scratch = backward::scratch(&attention, batch, parts);
    Kernel::with_scratch(scratch, move |io| {
        backward::run(&Problem::<T>::new(&attention, io), parts, io)
    })
}

/// A matrix of floats. Its slice starts at its first element.
#[derive(Clone, Copy)]
struct Matrix<'a, T = f32> {
    values: &'a [T],
    /// To the next row, and to the next column.
    steps: [usize; 2],
}

impl<'a, T> Matrix<'a, T> {
    fn with_pitch(values: &'a [T], pitch: usize) -> Self {
        Self { values, steps: [pitch, 1] }
    }

    fn transposed(self) -> Self {
        Self { values: self.values, steps: [self.steps[1], self.steps[0]] }
    }

    /// Panics unless it has so many rows and columns.
    fn check(&self, [rows, columns]: [usize; 2]) {
        let last = || (rows - 1) * self.steps[0] + (columns - 1) * self.steps[1];
        assert!(rows == 0 || columns == 0 || last() < self.values.len());
    }
}

/// A matrix for each head of each sample.
#[derive(Clone, Copy)]
struct Heads<'a, T = f32> {
    values: &'a [T],
    strides: [usize; 4],
}

impl<'a, T: Element> Heads<'a, T> {
    fn new(io: &Io<'a>, input: usize, view: &View) -> Self {
        Self {
            values: io.input(input).get(view.offset..).unwrap_or_default(),
            strides: std::array::from_fn(|axis| view.strides[axis].at(io.batch())),
        }
    }

    /// One head's matrix, from a row and a column on.
    fn matrix(&self, sample: usize, head: usize, [row, column]: [usize; 2]) -> Matrix<'a, T> {
        let index = [sample, head, row, column];
        let start: usize = index.iter().zip(self.strides).map(|(at, stride)| at * stride).sum();
        Matrix { values: &self.values[start..], steps: [self.strides[2], self.strides[3]] }
    }
}

/// The operands that both passes have, in one step.
struct Problem<'a, T> {
    sizes: &'a Attention,
    samples: usize,
    queries: Heads<'a, T>,
    keys: Heads<'a, T>,
    values: Heads<'a, T>,
    mask: Option<Heads<'a>>,
    /// What the mask lets each band see.
    sights: Option<Sights>,
    /// For each sample, unless there is no dropout.
    random_keys: &'a [i64],
    scale: f32,
    dropout: f32,
}

/// Some neighbouring queries of one head.
struct Band {
    sample: usize,
    head: usize,
    /// The head of the keys and values that serves it.
    key_head: usize,
    queries: Range<usize>,
    /// The number of queries, in whole vectors.
    pitch: usize,
    sight: Sight,
}

impl<'a, T: Element> Problem<'a, T> {
    fn new<'b: 'a>(sizes: &'a Attention, io: &Io<'b>) -> Self {
        let [queries, keys, values] =
            [0, 1, 2].map(|input| Heads::new(io, input, &sizes.operands[input]));
        let dropout = sizes.dropout.value() as f32;
        let samples = sizes.samples.at(io.batch());
        let mask = sizes.mask.as_ref().map(|view| Heads::new(io, sizes.mask_input(), view));
        Self {
            sizes,
            samples,
            queries,
            keys,
            values,
            mask,
            sights: mask.map(|mask| Sights::new(io.cpu, sizes, samples, mask)),
            random_keys: if dropout > 0.0 { io.input(sizes.keys_input()) } else { &[] },
            scale: sizes.scale.value() as f32,
            dropout,
        }
    }

    /// The bands of one head.
    fn bands(&self) -> usize {
        self.sizes.queries.div_ceil(BAND)
    }

    fn band(&self, sample: usize, head: usize, index: usize, lanes: usize) -> Band {
        let Attention { heads, key_heads, keys, causal, .. } = *self.sizes;
        let queries = index * BAND..self.sizes.queries.min((index + 1) * BAND);
        let mut sight = match &self.sights {
            Some(sights) => sights.of(sample, head, index),
            None => Sight { open: keys, seen: keys },
        };
        if causal {
            sight.seen = sight.seen.min(queries.end);
        }
        let pitch = queries.len().next_multiple_of(lanes);
        Band { sample, head, key_head: head / (heads / key_heads), queries, pitch, sight }
    }

    /// The keys that any query of a band sees, in nearly equal tiles.
    fn tiles(&self, band: &Band) -> impl Iterator<Item = Range<usize>> {
        let seen = band.sight.seen;
        let len = seen.div_ceil(seen.div_ceil(TILE_KEYS).max(1)).next_multiple_of(ROWS).max(1);
        (0..seen).step_by(len).map(move |first| first..seen.min(first + len))
    }

    /// How many items of work make a task, if each is so many queries with all the keys.
    fn items_per_task(&self, queries: usize) -> usize {
        let Attention { keys, width, value_width, .. } = *self.sizes;
        TASK_WORK.div_ceil((queries * keys * (width + value_width)).max(1))
    }
}
