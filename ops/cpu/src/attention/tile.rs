//! What both passes of attention do to a tile: copy operands, multiply, mask and drop out.

use std::ops::Range;

use purine_core::{DType, primitive::Attention, random};

use super::{BAND, Band, Matrix, Problem, TILE_KEYS};
use crate::{
    Cpu, Finish,
    element::Element,
    gemm::{Axis, Block, Layout, Span, pack},
    loops::transfer::{self, Grid},
    simd::{MAX_LANES, Vector, zip},
};

/// The left factor of a product. Its columns are words.
#[derive(Clone, Copy)]
pub(super) struct Left<'a, T>(Matrix<'a, T>);

/// Multiplies small matrices on one thread, and copies their factors into words.
pub(super) struct Multiplier<'a> {
    pub cpu: &'a Cpu,
    /// Room for the offsets of the left matrix's rows and columns, and of the result's rows.
    pub tables: [&'a mut [usize]; 3],
}

/// The words that hold a factor of so many rows and columns, whichever way it is copied.
pub(super) fn room_for(rows: usize, columns: usize) -> usize {
    rows.next_multiple_of(MAX_LANES) * columns.next_multiple_of(MAX_LANES)
}

/// The matrices that these methods take have adjacent columns, and `sizes` are their rows and columns.
impl Multiplier<'_> {
    /// The length of each table.
    pub fn table_len(sizes: &Attention) -> usize {
        TILE_KEYS.max(sizes.width).max(sizes.value_width)
    }

    /// A matrix as a right factor.
    pub fn right<'r, S: Element, T: Element>(
        &mut self,
        matrix: Matrix<S>,
        [rows, columns]: [usize; 2],
        room: &'r mut [f32],
    ) -> &'r [f32] {
        let offsets = Axis::steps(matrix.steps[0], &mut self.tables[0][..rows]);
        let pitch = columns.next_multiple_of(self.cpu.lanes());
        pack::rows::<S, T>(self.cpu, (matrix.values, offsets), columns, (room, pitch));
        room
    }

    /// Its transpose as a right factor.
    pub fn right_transposed<'r, T: Element>(
        &self,
        matrix: Matrix<T>,
        [rows, columns]: [usize; 2],
        room: &'r mut [f32],
    ) -> &'r [f32] {
        let pitch = rows.next_multiple_of(self.cpu.lanes());
        pack::columns(self.cpu, (matrix.values, matrix.steps[0]), [columns, rows], (room, pitch));
        room
    }

    /// A matrix as a left factor. It is copied only if it is not made of words of `T`.
    pub fn left<'r, S: Element, T: Element>(
        &mut self,
        matrix: Matrix<'r, S>,
        [rows, columns]: [usize; 2],
        room: &'r mut [f32],
    ) -> Left<'r, T> {
        if S::PAIRED == T::PAIRED && columns.is_multiple_of(T::PER_WORD) {
            let steps = [matrix.steps[0], T::PER_WORD];
            return Left(Matrix { values: bytemuck::cast_slice(matrix.values), steps });
        }
        let offsets = Axis::steps(matrix.steps[0], &mut self.tables[0][..rows]);
        let pitch = columns.next_multiple_of(MAX_LANES);
        let copy = bytemuck::cast_slice_mut(room);
        pack::runs::<S, T>(self.cpu, (matrix.values, offsets), columns, (copy, pitch));
        Left(Matrix { values: copy, steps: [pitch, T::PER_WORD] })
    }

    /// The transpose of a matrix of `f32` as a left factor.
    pub fn left_transposed<'r, T: Element>(
        &mut self,
        matrix: Matrix<'r>,
        sizes: [usize; 2],
        room: &'r mut [f32],
    ) -> Left<'r, T> {
        let words = if T::PAIRED {
            let pitch = sizes[1].next_multiple_of(self.cpu.lanes());
            Matrix::with_pitch(self.right::<f32, T>(matrix, sizes, room), pitch)
        } else {
            matrix
        };
        let steps = words.transposed().steps.map(|step| step * T::PER_WORD);
        Left(Matrix { values: bytemuck::cast_slice(words.values), steps })
    }

    /// An m × k matrix times a k × n one, into dense rows of n. With `accumulate` it is added.
    pub fn multiply<T: Element>(
        &mut self,
        [m, n, k]: [usize; 3],
        (Left(left), right): (Left<T>, &[f32]),
        out: &mut [f32],
        accumulate: bool,
    ) {
        let words = k.div_ceil(T::PER_WORD);
        let last = || (m - 1) * left.steps[0] + (words - 1) * left.steps[1] + T::PER_WORD - 1;
        assert!(m == 0 || words == 0 || last() < left.values.len());
        let [rows, depth, out_rows] = &mut self.tables;
        let block = Block {
            left: left.values.as_ptr(),
            rows: Axis::steps(left.steps[0], &mut rows[..m]),
            depth: Axis::steps(left.steps[1], &mut depth[..words]),
            right,
            right_layout: Layout::Rows(n.next_multiple_of(self.cpu.lanes())),
            columns: n,
            out: out[..m * n].as_mut_ptr(),
            out_rows: Axis::steps(n, &mut out_rows[..m]),
            finish: Finish { accumulate, ..Finish::NONE },
            ahead: [Span::default(); 3],
        };
        // SAFETY: the left matrix was checked, and the slice holds the result.
        unsafe { block.multiply(self.cpu) };
    }
}

/// The floats in a tile of scores.
pub(super) const TILE_LEN: usize = TILE_KEYS * BAND;

/// A tile of scores, with a row for each key. They are −∞ where it is hidden.
pub(super) struct Scores<'a> {
    pub values: &'a mut [f32],
    /// The positive factor that they still lack.
    pub scale: f32,
}

impl<T: Element> Problem<'_, T> {
    /// The floats that [`scores`](Self::scores) needs as its spare room.
    pub(super) fn spare_len(&self) -> usize {
        room_for(TILE_KEYS, BAND.max(self.sizes.width).max(self.sizes.value_width))
    }

    /// A band's queries as the right factor of its scores.
    pub(super) fn query_columns<'r>(
        &self,
        multiplier: &Multiplier,
        band: &Band,
        room: &'r mut [f32],
    ) -> &'r [f32] {
        let queries = self.queries.matrix(band.sample, band.head, [band.queries.start, 0]);
        multiplier.right_transposed(queries, [band.queries.len(), self.sizes.width], room)
    }

    pub(super) fn scores<'a>(
        &self,
        multiplier: &mut Multiplier,
        (band, query_columns): (&Band, &[f32]),
        tile: &Range<usize>,
        room: &'a mut [f32],
        spare: &mut [f32],
    ) -> Scores<'a> {
        let cpu = multiplier.cpu;
        let values = &mut room[..tile.len() * band.pitch];
        let keys = self.keys.matrix(band.sample, band.key_head, [tile.start, 0]);
        let keys: Left<T> = multiplier.left(keys, [tile.len(), self.sizes.width], spare);
        multiplier.multiply(
            [tile.len(), band.pitch, self.sizes.width],
            (keys, query_columns),
            values,
            false,
        );
        let mut scale = self.scale;
        if tile.end > band.sight.open || scale <= 0.0 {
            let terms = &mut spare[..values.len()];
            self.mask_terms(cpu, band, tile, terms);
            vectorised!(cpu, |V| zip::<V, _, _>(
                [&mut *values],
                [terms],
                #[inline(always)]
                |[score], [term]| [score.mul_add(V::splat(scale), term)]
            ));
            scale = 1.0;
        }
        if self.sizes.causal && tile.end > band.queries.start {
            for (key, row) in tile.clone().zip(values.chunks_exact_mut(band.pitch)) {
                row[..key.saturating_sub(band.queries.start)].fill(f32::NEG_INFINITY);
            }
        }
        Scores { values, scale }
    }

    /// What the mask adds to a tile's scores.
    fn mask_terms(&self, cpu: &Cpu, band: &Band, tile: &Range<usize>, terms: &mut [f32]) {
        let Some(mask) = &self.mask else { return terms.fill(0.0) };
        let mask =
            mask.matrix(band.sample, band.head, [band.queries.start, tile.start]).transposed();
        if mask.steps[1] == 0 {
            let rows = terms.chunks_exact_mut(band.pitch).enumerate();
            return vectorised!(cpu, |_V| for (key, row) in rows {
                row.fill(mask.values[key * mask.steps[0]]);
            });
        }
        if band.queries.len() < band.pitch {
            terms.fill(0.0);
        }
        let sizes = [tile.len(), band.queries.len()];
        mask.check(sizes);
        let from = Grid { start: mask.values.as_ptr().cast_mut().cast(), steps: mask.steps };
        let to = Grid::dense(terms[..tile.len() * band.pitch].as_mut_ptr().cast(), band.pitch);
        // SAFETY: both were checked, and only the borrowed one is written.
        unsafe { transfer::load(cpu, DType::F32, from, to, sizes) };
    }

    /// The factor that dropout puts on each weight of a tile, unless there is no dropout.
    pub(super) fn dropout_factors<'a>(
        &self,
        cpu: &Cpu,
        band: &Band,
        tile: &Range<usize>,
        room: &'a mut [f32],
    ) -> Option<&'a [f32]> {
        let random_key = (self.dropout > 0.0).then(|| self.random_keys[band.sample] as u64)?;
        let keys = self.sizes.keys;
        let first = (band.head * self.sizes.queries + band.queries.start) * keys;
        let factors = &mut room[..tile.len() * band.pitch];
        vectorised!(cpu, |_V| for (key, row) in
            tile.clone().zip(factors.chunks_exact_mut(band.pitch))
        {
            draw_factors(random_key, (first + key) as u32, keys as u32, self.dropout, row);
        });
        Some(factors)
    }
}

/// The compiler vectorises this only while it takes its numbers by value.
#[inline(always)]
fn draw_factors(key: u64, mut index: u32, step: u32, dropout: f32, factors: &mut [f32]) {
    let scale = 1.0 / (1.0 - dropout);
    for factor in factors {
        *factor = if random::fraction(key, index) >= dropout { scale } else { 0.0 };
        index = index.wrapping_add(step);
    }
}
