//! Which pixels of a source make each pixel of a result, and the copies of the source's rows that the
//! kernels read.
//!
//! A row is *staged* once for all the rows of the result that need it: widened to `f32`, between borders
//! of zeros, and with whole vectors for each pixel. So the kernels have no special cases.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{
    Cpu, Window,
    element::Element,
    gemm::{Axis, Span, pack},
    simd::MAX_LANES,
    workspace,
};

/// The pixels in a tile, which share each load of a weight.
pub const PIXELS: usize = 8;
/// The most taps in a [`Run`].
pub const MAX_TAPS: usize = 4;

/// Taps of one row of a filter that read neighbouring pixels, so that a tile loads each pixel once
/// for all of them.
pub struct Run {
    /// The staged pixel that the phase's first pixel reads through the first tap.
    pub column: usize,
    /// The columns of the filter, of which the first `len` count.
    pub taps: [usize; MAX_TAPS],
    pub len: usize,
}

/// The pixels of a result's row that meet the same taps. Only a strided gradient has several.
pub struct Phase {
    pub first: usize,
    pub step: usize,
    pub pixels: usize,
    pub runs: Vec<Run>,
}

pub struct Sweep {
    /// For each row of the result: the rows of the filter that count, with the source's row.
    rows: Vec<Vec<(usize, usize)>>,
    pub phases: Vec<Phase>,
    /// The pixels in a row of the result.
    pub width: usize,
    /// The staged pixels between those that neighbours in a phase read.
    pub source_step: usize,
    /// The source's height and width.
    source: [usize; 2],
    /// The zeros before a staged row, and all its pixels.
    border: usize,
    staged_width: usize,
    /// The rows that are kept staged.
    ring: usize,
    channels: usize,
}

/// What one row of the result reads.
pub struct Sources<'a> {
    /// For each row of the filter that counts: its number, and the staged row.
    pub rows: &'a [(usize, *const f32)],
    /// The part of the source that the next row adds.
    pub next: Span,
}

/// The floats in a staged pixel. A large power of two would crowd a few sets of the cache.
pub fn pitch(channels: usize) -> usize {
    let lines = channels.div_ceil(MAX_LANES);
    (lines + usize::from(lines.is_multiple_of(8))) * MAX_LANES
}

/// Joins taps, each with its column, into runs of nearly equal lengths.
fn runs(mut taps: Vec<(usize, usize)>, step: usize) -> Vec<Run> {
    taps.sort_by_key(|&(column, _)| (column % step, column));
    let neighbours = taps.chunk_by(|a, b| a.0 + step == b.0);
    let runs =
        neighbours.flat_map(|all| all.chunks(all.len().div_ceil(all.len().div_ceil(MAX_TAPS))));
    let run = |taps: &[(usize, usize)]| Run {
        column: taps[0].0,
        taps: std::array::from_fn(|index| taps.get(index).map_or(0, |&(_, tap)| tap)),
        len: taps.len(),
    };
    runs.map(run).collect()
}

impl Sweep {
    /// Makes outputs from inputs.
    pub fn forward([down, across]: [Window; 2], channels: usize) -> Self {
        let source_step = if across.output > 1 { across.stride } else { 1 };
        let taps = (0..across.kernel).map(|tap| (tap * across.dilation, tap));
        let runs = runs(taps.collect(), source_step);
        Self {
            rows: (0..down.output).map(|row| down.taps(row).collect()).collect(),
            phases: vec![Phase { first: 0, step: 1, pixels: across.output, runs }],
            width: across.output,
            source_step,
            source: [down.input, across.input],
            border: across.padding,
            staged_width: 0,
            ring: 0,
            channels,
        }
        .with_room()
    }

    /// Makes inputs from outputs.
    pub fn backward([down, across]: [Window; 2], channels: usize) -> Self {
        let mut rows = vec![Vec::new(); down.input];
        for output in 0..down.output {
            down.taps(output).for_each(|(tap, input)| rows[input].push((tap, output)));
        }
        let Window { input, kernel, stride, padding, dilation, .. } = across;
        let border = ((kernel - 1) * dilation).div_ceil(stride);
        let phase = |first: usize| {
            let reaches =
                (0..kernel).map(|tap| (first + padding + border * stride - tap * dilation, tap));
            let met = reaches.filter(|(reach, _)| reach % stride == 0);
            let taps = met.map(|(reach, tap)| (reach / stride, tap)).collect();
            Phase {
                first,
                step: stride,
                pixels: (input - first).div_ceil(stride),
                runs: runs(taps, 1),
            }
        };
        Self {
            rows,
            phases: (0..stride.min(input)).map(phase).collect(),
            width: input,
            source_step: 1,
            source: [down.output, across.output],
            border,
            staged_width: 0,
            ring: 0,
            channels,
        }
        .with_room()
    }

    /// Makes the staged rows wide enough for whole tiles, and many enough for any row of the result.
    fn with_room(mut self) -> Self {
        let reaches = self.phases.iter().flat_map(|phase| {
            let last = phase.pixels.next_multiple_of(PIXELS) - 1;
            phase.runs.iter().map(move |run| (run.column, last + run.len - 1))
        });
        let ends = reaches.map(|(column, steps)| column + steps * self.source_step + 1);
        self.staged_width = ends.fold(self.border + self.source[1], usize::max);
        let span =
            |links: &Vec<(usize, usize)>| Some(links.first()?.1.abs_diff(links.last()?.1) + 1);
        self.ring = self.rows.iter().filter_map(span).max().unwrap_or(1);
        self
    }

    /// The elements that a row of the result moves, at the most.
    pub fn row_cost(&self) -> usize {
        self.width.max(self.source[1]) * self.channels
    }

    /// Visits some rows of the result, which are counted through the batch.
    pub fn each_row<T: Element>(
        &self,
        cpu: &Cpu,
        source: &[T],
        rows: Range<usize>,
        mut visit: impl FnMut(usize, &Sources),
    ) {
        let [height, width] = self.source;
        let pitch = pitch(self.channels);
        let staged_len = self.staged_width * pitch;
        let source_len = width * self.channels;
        workspace::with([self.ring * staged_len], [self.ring, width], |[ring], [held, pixels]| {
            held.fill(usize::MAX);
            let pixels = Axis::steps(self.channels, pixels);
            let mut staged: SmallVec<[_; 8]> = SmallVec::new();
            for row in rows {
                let top = row / self.rows.len() * height;
                let links = &self.rows[row % self.rows.len()];
                for from in links.iter().map(|&(_, from)| top + from) {
                    let to = &mut ring[from % self.ring * staged_len..][..staged_len];
                    let before = std::mem::replace(&mut held[from % self.ring], from);
                    if before == usize::MAX {
                        to[..self.border * pitch].fill(0.0);
                        to[(self.border + width) * pitch..].fill(0.0);
                    }
                    if before != from {
                        let from = (&source[from * source_len..], pixels);
                        pack::runs(
                            cpu,
                            from,
                            self.channels,
                            (&mut to[self.border * pitch..], pitch),
                        );
                    }
                }
                let start = |from: usize| ring[(top + from) % self.ring * staged_len..].as_ptr();
                staged.clear();
                staged.extend(links.iter().map(|&(tap_row, from)| (tap_row, start(from))));
                let seen = links.iter().map(|&(_, from)| from + 1).max().unwrap_or(0);
                let fresh = height.div_ceil(self.rows.len()) * source_len;
                let next = Span::new(source.as_ptr(), (top + seen) * source_len, fresh);
                visit(row, &Sources { rows: &staged, next });
            }
        });
    }
}
