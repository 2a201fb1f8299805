//! Finds where a mask adds nothing, and where it hides all the remaining keys. Exported models state
//! causality and padding as masks, and this makes those as cheap as the flag.

use purine_core::primitive::Attention;

use super::{BAND, Heads};
use crate::{Cpu, simd::MAX_LANES};

/// An entry this low hides its key, as −∞ does. Many libraries write the lowest float.
const HIDING: f32 = -1e37;
/// That holds only beside an entry above this one. Otherwise the row's keys share its weight.
const SHOWING: f32 = -1e30;

/// What some queries see.
#[derive(Clone, Copy, Default)]
pub(super) struct Sight {
    /// The mask is zero for so many keys.
    pub open: usize,
    /// The keys from this one on get no weight.
    pub seen: usize,
}

/// The sight of each band. An axis along which the mask repeats has one entry.
pub(super) struct Sights {
    all: Vec<Sight>,
    /// The samples, heads and bands.
    counts: [usize; 3],
}

impl Sights {
    pub fn new(cpu: &Cpu, sizes: &Attention, samples: usize, mask: Heads) -> Self {
        let Attention { heads, queries, keys, causal, .. } = *sizes;
        if mask.strides[3] != 1 || keys == 0 {
            return Self { all: vec![Sight { open: 0, seen: keys }], counts: [1; 3] };
        }
        let distinct =
            |axis: usize, count: usize| if mask.strides[axis] == 0 { count.min(1) } else { count };
        let rows = distinct(2, queries);
        let counts @ [_, heads, bands] =
            [distinct(0, samples), distinct(1, heads), rows.div_ceil(BAND)];
        let mut all = vec![Sight::default(); counts.iter().product()];
        cpu.rows(&mut all, 1, rows.min(BAND) * keys, |index, sight| {
            let first = index % bands * BAND;
            let mut band = Sight { open: keys, seen: 0 };
            vectorised!(cpu, |_V| for query in first..rows.min(first + BAND) {
                let matrix = mask.matrix(index / bands / heads, index / bands % heads, [query, 0]);
                // Causality may hide the entry that shows, except for the first.
                let row = of_row(&matrix.values[..keys], if causal { 1 } else { keys });
                band = Sight { open: band.open.min(row.open), seen: band.seen.max(row.seen) };
            });
            sight[0] = band;
        });
        Self { all, counts }
    }

    pub fn of(&self, sample: usize, head: usize, band: usize) -> Sight {
        let [samples, heads, bands] = self.counts;
        self.all[(sample % samples * heads + head % heads) * bands + band % bands]
    }
}

/// Only the first `sure` keys can be what shows.
#[inline(always)]
fn of_row(row: &[f32], sure: usize) -> Sight {
    // Without an early exit, the compiler tests a chunk in one vector.
    let zeros = row
        .chunks_exact(MAX_LANES)
        .take_while(|chunk| chunk.iter().fold(true, |all, &x| all & (x == 0.0)));
    let mut open = zeros.count() * MAX_LANES;
    open += row[open..].iter().take_while(|&&x| x == 0.0).count();
    let hiding = row
        .rchunks_exact(MAX_LANES)
        .take_while(|chunk| chunk.iter().fold(true, |all, &x| all & (x <= HIDING)));
    let mut seen = row.len() - hiding.count() * MAX_LANES;
    seen -= row[..seen].iter().rev().take_while(|&&x| x <= HIDING).count();
    let shows = row[..sure].iter().any(|&x| x > SHOWING);
    Sight { open, seen: if shows { seen } else { row.len() } }
}
