//! Cuts a loop's indices into tiles, and shares the tiles out as tasks. Up to 16 threads,
//! only the sizes decide, so results do not depend on the number of threads.
//!
//! A tile is some whole rows, or a block of a long one. The tiles whose values go into the same
//! totals form a *cell*. Where cells are few, each is summed in *pieces*.

use std::ops::Range;

use purine_core::{Extent, View, primitive::Loop};
use smallvec::SmallVec;

use super::strip::MAX_STRIP;
use crate::parallel::{GRAIN, portion};

/// The most pieces of all cells together, unless the threads need more.
const MAX_PIECES: usize = 32;
/// The fewest rows in a piece of totals by column, which must pay for combining them.
const PIECE_ROWS: usize = 16;
/// The rows of a tile that is transposed: two cache lines of each row of its source.
const SQUARE_ROWS: usize = 32;
/// From this length on, one row is worth a tile if that saves copying it.
const LONG_ROW: usize = 256;
/// The longest period that is made of several rows.
const MAX_SHORT_PERIOD: usize = 512;

/// One number for each axis.
pub(super) type Index = SmallVec<[usize; 8]>;

pub(super) fn has_short_rows(body: &Loop) -> bool {
    body.row().constant().is_some_and(|len| len <= Loop::MAX_ROW)
}

/// The form of the tiles.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    /// As many rows as fit.
    Rows,
    /// One row at most.
    Line,
    /// Several rows even if they must be cut, since some view runs down them.
    Square,
}

/// The roles of a loop's axes.
pub(super) struct Space {
    pub axes: Vec<Extent>,
    /// The outer axes that tell cells apart.
    kept: Vec<usize>,
    /// The axis along which a tile's rows follow each other.
    pub down: Option<usize>,
    /// The remaining outer axes.
    walked: Vec<usize>,
    form: Form,
    /// The length of the rows, if they are never cut.
    pub whole_row: Option<usize>,
    /// The length of the rows in the largest batch.
    pub longest_row: usize,
    /// The most pieces of all cells together.
    pub most_pieces: usize,
    has_totals: bool,
    has_column_totals: bool,
}

impl Space {
    pub fn new(body: &Loop, batch: usize, threads: usize) -> Self {
        let last = body.axes.len() - 1;
        let size = |axis: usize| body.axes[axis].at(batch);
        let reduced = body.totals().next();
        let (mut walked, kept): (Vec<usize>, Vec<usize>) =
            (0..last).partition(|axis| reduced.is_none_or(|bits| bits >> axis & 1 == 1));
        let views = || body.loads.iter().chain(body.stores.iter().map(|(_, view)| view));

        let mut crosswise = views().filter(|view| view.inner() > Extent::ONE);
        let adjacent = crosswise.find_map(|view| {
            walked.iter().copied().find(|&axis| view.strides[axis] == Extent::ONE)
        });
        let innermost = walked.last().copied().filter(|&axis| size(axis) * size(last) >= MAX_STRIP);
        let longest = walked.iter().copied().max_by_key(|&axis| size(axis));
        let down = adjacent.or(innermost).or(longest);
        walked.retain(|&axis| Some(axis) != down);

        let may_cut = reduced.is_none() && !body.needs_whole_rows();
        let has_gaps = |view: &View, down: usize| {
            let is_hoisted = view.order() == [last] && has_short_rows(body);
            view.inner() == Extent::ONE && view.strides[down] != body.row() && !is_hoisted
        };
        let form = match down {
            None => Form::Line,
            Some(_) if adjacent.is_some() && may_cut && size(last) > 2 * SQUARE_ROWS => {
                Form::Square
            }
            Some(down) if size(last) >= LONG_ROW && views().any(|view| has_gaps(view, down)) => {
                Form::Line
            }
            Some(_) => Form::Rows,
        };
        let is_whole =
            has_short_rows(body) && form != Form::Square && (last > 0 || body.needs_whole_rows());
        let by_column =
            |(id, view): &(usize, View)| body.is_total(*id) && view.inner() != Extent::ZERO;
        Self {
            axes: body.axes.clone(),
            kept,
            down,
            walked,
            form,
            whole_row: is_whole.then(|| size(last)),
            longest_row: size(last),
            most_pieces: MAX_PIECES.max(2 * threads),
            has_totals: reduced.is_some(),
            has_column_totals: body.stores.iter().any(by_column),
        }
    }

    /// Whether the elements of every tile lie one after another in a view.
    pub fn is_dense(&self, view: &View) -> bool {
        let row = self.axes[self.axes.len() - 1];
        let rows_adjoin = match self.form {
            Form::Rows => self.down.is_some_and(|down| view.strides[down] == row),
            Form::Line => true,
            Form::Square => false,
        };
        view.inner() == Extent::ONE && rows_adjoin
    }

    /// The tiles of about `area` elements in one step. `cost` is an element's work, counted in
    /// elements moved.
    #[inline]
    pub fn tiling(&self, batch: usize, area: usize, cost: usize) -> Tiling<'_> {
        let sizes: Index = self.axes.iter().map(|size| size.at(batch)).collect();
        let count = |axes: &[usize]| axes.iter().map(|&axis| sizes[axis]).product::<usize>();
        let columns = sizes[sizes.len() - 1];
        let rows = count(self.down.as_slice());
        let widest = match self.form {
            Form::Square => area / rows.clamp(1, SQUARE_ROWS),
            _ => self.whole_row.unwrap_or(area),
        };
        let width = columns.min(widest).max(1);
        let height = if self.form == Form::Line { 1 } else { height(area, width) };
        let blocks = columns.div_ceil(width);
        let bands = rows.div_ceil(height);
        let [cell_blocks, own_blocks] =
            if self.has_column_totals { [blocks, 1] } else { [1, blocks] };
        let cells = count(&self.kept) * cell_blocks;
        let tiles = count(&self.walked) * bands * own_blocks;

        let grains = sizes.iter().product::<usize>().saturating_mul(cost) / GRAIN;
        let mut pieces = tiles.min(grains);
        if self.has_totals && pieces > 1 {
            pieces = pieces.min(grains.min(self.most_pieces) / cells);
        }
        if self.has_column_totals {
            pieces = pieces.min(count(&self.walked) * rows / PIECE_ROWS);
        }
        let tasks = if pieces > 1 { cells * pieces } else { grains.max(1).min(cells) };
        let pieces = pieces.max(1);
        let period = period(width);
        Tiling {
            space: self,
            sizes,
            width,
            height,
            blocks,
            bands,
            cells,
            tiles,
            pieces,
            tasks,
            period,
        }
    }
}

/// The rows in a tile. Where they can, they make whole strips.
fn height(area: usize, width: usize) -> usize {
    let fitting = (area / width).max(1);
    let unit = MAX_STRIP >> width.trailing_zeros().min(MAX_STRIP.ilog2());
    if fitting >= unit { fitting & !(unit - 1) } else { fitting }
}

/// The length of some whole rows that hold a strip, and if it can be had cheaply, whole cache lines.
pub(super) fn period(width: usize) -> usize {
    if width >= MAX_STRIP {
        return width;
    }
    let aligned = width << 4_u32.saturating_sub(width.trailing_zeros());
    MAX_STRIP.next_multiple_of(if aligned <= MAX_SHORT_PERIOD { aligned } else { width })
}

/// Room for the period of any tile that is at most this wide, and for a strip that starts within it.
pub(super) fn period_room(width: usize) -> usize {
    width.max(MAX_SHORT_PERIOD) + MAX_STRIP
}

/// The tiles of one run.
pub(super) struct Tiling<'a> {
    space: &'a Space,
    pub sizes: Index,
    /// The most columns in a tile.
    pub width: usize,
    height: usize,
    /// The tiles along a row.
    blocks: usize,
    /// The tiles along [`Space::down`].
    bands: usize,
    pub cells: usize,
    /// The tiles in a cell.
    tiles: usize,
    /// The pieces of a cell.
    pub pieces: usize,
    pub tasks: usize,
    /// After this many elements of a tile, its columns repeat.
    pub period: usize,
}

/// A part of the space.
#[derive(Clone)]
pub(super) struct Tile {
    /// Its first index.
    pub start: Index,
    pub rows: usize,
    pub columns: usize,
}

/// Takes the last digit off a number in mixed bases.
#[inline]
fn digit(number: &mut usize, base: usize) -> usize {
    // Most axes need no division.
    if *number < base {
        return std::mem::take(number);
    }
    let digit = *number % base;
    *number /= base;
    digit
}

impl Tiling<'_> {
    /// The cells of a task, and its tiles in each.
    pub fn task(&self, task: usize) -> (Range<usize>, Range<usize>) {
        if self.tasks == 1 {
            return (0..self.cells, 0..self.tiles);
        }
        if self.pieces == 1 {
            return (portion(self.cells, self.tasks, task), 0..self.tiles);
        }
        let cell = task / self.pieces;
        (cell..cell + 1, portion(self.tiles, self.pieces, task % self.pieces))
    }

    /// The most elements in a tile, and no fewer than in one of its rows.
    pub fn largest_tile(&self) -> usize {
        self.width * self.space.down.map_or(1, |down| self.sizes[down].clamp(1, self.height))
    }

    /// The whole of the first row.
    pub fn first_row(&self) -> Tile {
        Tile { start: smallvec::smallvec![0; self.sizes.len()], rows: 1, columns: self.width }
    }

    /// Moves `tile` to where a cell's totals are stored.
    pub fn enter_cell(&self, mut cell: usize, tile: &mut Tile) {
        if self.space.has_column_totals {
            self.enter_block(digit(&mut cell, self.blocks), tile);
        }
        for &axis in self.space.kept.iter().rev() {
            tile.start[axis] = digit(&mut cell, self.sizes[axis]);
        }
    }

    /// Moves `tile` within its cell.
    #[inline]
    pub fn enter_tile(&self, mut number: usize, tile: &mut Tile) {
        if !self.space.has_column_totals {
            self.enter_block(digit(&mut number, self.blocks), tile);
        }
        if let Some(down) = self.space.down {
            let first = digit(&mut number, self.bands) * self.height;
            tile.start[down] = first;
            tile.rows = self.height.min(self.sizes[down] - first);
        }
        for &axis in self.space.walked.iter().rev() {
            tile.start[axis] = digit(&mut number, self.sizes[axis]);
        }
    }

    fn enter_block(&self, block: usize, tile: &mut Tile) {
        let last = self.sizes.len() - 1;
        tile.start[last] = block * self.width;
        tile.columns = self.width.min(self.sizes[last] - block * self.width);
    }
}
