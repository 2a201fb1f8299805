//! Kernels along one axis. They see a blob as `[outer, len, inner]`, with the axis in the middle.

use crate::{
    Cpu,
    simd::{Vector, zip},
};

/// For each position on the result's axis, the positions of the source that it adds up, with weights.
pub type Taps = Vec<Vec<(usize, f32)>>;

/// A sparse matrix applied along the axis, whose length in `x` is `len`.
pub fn resample(cpu: &Cpu, taps: &Taps, x: &[f32], [len, inner]: [usize; 2], out: &mut [f32]) {
    cpu.rows(out, taps.len() * inner, 2 * taps.len() * inner, |outer, out| {
        let x = &x[outer * len * inner..];
        vectorised!(cpu, |V| for (out, taps) in out.chunks_exact_mut(inner).zip(taps) {
            if let [only] = out {
                *only = taps.iter().map(|&(at, weight)| weight * x[at]).sum();
                continue;
            }
            out.fill(0.0);
            for &(at, weight) in taps {
                zip::<V, _, _>(
                    [&mut *out],
                    [&x[at * inner..][..inner]],
                    #[inline(always)]
                    |[sum], [x]| [x.mul_add(V::splat(weight), sum)],
                );
            }
        });
    });
}

/// How indices pick from a table `[outer, len, inner]`, to give `[outer, count, inner]`.
#[derive(Clone, Copy, Debug)]
pub struct Picking {
    /// The table's length along the axis. Every index must be below it.
    pub len: usize,
    /// The result's length along the axis.
    pub count: usize,
    /// The distance between neighbours along the axis.
    pub inner: usize,
    /// Whether there is one index for each `inner` values, and not one for each value.
    pub whole_rows: bool,
}

impl Picking {
    /// Reads the table.
    pub fn gather<T: Copy + Send + Sync>(
        &self,
        cpu: &Cpu,
        table: &[T],
        indices: &[i64],
        out: &mut [T],
    ) {
        let Self { len, count, inner, whole_rows } = *self;
        cpu.rows(out, inner, inner + 8, |row, out| {
            let table = &table[row / count * len * inner..];
            if whole_rows {
                return out.copy_from_slice(&table[indices[row] as usize * inner..][..inner]);
            }
            for (column, (out, &index)) in out.iter_mut().zip(&indices[row * inner..]).enumerate() {
                *out = table[index as usize * inner + column];
            }
        });
    }

    /// Makes a table of zeros, and folds each value in where its index points, in order.
    pub fn scatter<S: Copy + Sync, T: Copy + Default + Send>(
        &self,
        cpu: &Cpu,
        values: &[S],
        indices: &[i64],
        table: &mut [T],
        fold: impl Fn(T, S) -> T + Sync,
    ) {
        let Self { len, count, inner, whole_rows } = *self;
        // Each task goes through all the indices, and takes those that point at its own rows.
        let cost = inner.min((32 << 10) * cpu.pool.threads() / len.max(1)).max(1);
        cpu.row_runs([table], inner, cost, |first, [own]| {
            own.fill(T::default());
            let own_rows = first..first + own.len() / inner;
            for row in first / len * count..own_rows.end.div_ceil(len) * count {
                let start = |index: i64| {
                    Some(row / count * len + index as usize)
                        .filter(|at| own_rows.contains(at))
                        .map(|at| (at - first) * inner)
                };
                let values = &values[row * inner..][..inner];
                if !whole_rows {
                    for (column, (value, &index)) in
                        values.iter().zip(&indices[row * inner..]).enumerate()
                    {
                        if let Some(at) = start(index) {
                            own[at + column] = fold(own[at + column], *value);
                        }
                    }
                } else if let Some(at) = start(indices[row]) {
                    for (so_far, &value) in own[at..].iter_mut().zip(values) {
                        *so_far = fold(*so_far, value);
                    }
                }
            }
        });
    }
}
