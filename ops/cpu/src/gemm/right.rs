//! The right matrix of a product, which is read in [`Panels`] of words.

use std::ops::Range;

use super::{Axis, Panels, pack};
use crate::{Cpu, element::Element, parallel::Disjoint, simd::MAX_LANES, workspace};

/// How the right matrix lies in memory.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a, T> {
    /// Its rows are contiguous, at these offsets.
    Rows(&'a [T], Axis),
    /// Its columns are contiguous, and this far apart.
    Columns(&'a [T], usize),
    /// All of it is in panels already.
    Packed(&'a [f32]),
}

/// The words of a whole matrix in panels, on any instruction set.
pub(crate) fn packed_len<T: Element>([depth, columns]: [usize; 2]) -> usize {
    depth.div_ceil(T::PER_WORD) * columns.next_multiple_of(MAX_LANES)
}

impl<T: Element> Right<'_, T> {
    /// Copies part of the matrix into panels. `table` has room for an offset at each depth.
    pub(super) fn pack(
        self,
        cpu: &Cpu,
        [depth, columns]: [Range<usize>; 2],
        table: &mut [usize],
        packed: &mut [f32],
    ) {
        let height = depth.len().div_ceil(T::PER_WORD);
        match self {
            _ if height == 0 => {}
            Self::Rows(values, axis) => {
                let from = (&values[columns.start..], axis.list(depth, table));
                pack::panels(cpu, from, columns.len(), packed);
            }
            Self::Columns(values, stride) => {
                for panel in cpu.panels(columns.len()) {
                    let to = (&mut packed[panel.start * height..panel.end * height], panel.len());
                    let first = columns.start + panel.start;
                    let width = panel.len().min(columns.end - first);
                    let from = (&values[first * stride + depth.start..], stride);
                    pack::columns(cpu, from, [depth.len(), width], to);
                }
            }
            Self::Packed(_) => unreachable!("it is read where it lies"),
        }
    }

    /// Packs all of it in parallel, for [`Right::Packed`].
    pub fn pack_all(self, cpu: &Cpu, [depth, columns]: [usize; 2], packed: &mut [f32]) {
        let height = depth.div_ceil(T::PER_WORD);
        let panels = cpu.panels(columns);
        let count = panels.clone().count();
        let (used, unused) = packed.split_at_mut(panels.columns(0..count).end * height);
        unused.fill(0.0);
        let used = Disjoint::new(used);
        cpu.pool.for_each(count, |index| {
            let panel = panels.columns(index..index + 1);
            // SAFETY: each panel is packed once.
            let to = unsafe { used.part(panel.start * height..panel.end * height) };
            let own = [0..depth, panel.start..columns.min(panel.end)];
            workspace::with([], [depth], |[], [table]| self.pack(cpu, own, table, to));
        });
    }
}

impl Cpu {
    /// The panels of so many columns.
    pub(crate) fn panels(&self, columns: usize) -> Panels {
        vectorised!(self, |V| Panels::new::<V>(columns))
    }
}
