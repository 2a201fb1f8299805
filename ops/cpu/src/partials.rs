//! Adds up the partial results that the tasks of a kernel have made.

use crate::{Cpu, element::Element, simd::Vector};

/// Adds up, in order, each slice of the length of `out` in `terms`. With `accumulate`, what `out`
/// holds comes first.
pub(crate) fn add_up<T: Element>(cpu: &Cpu, out: &mut [T], terms: &[f32], accumulate: bool) {
    /// The floats that are summed at a time, in the first-level cache.
    const RUN: usize = 1024;
    let len = out.len();
    if accumulate && terms.is_empty() {
        return;
    }
    cpu.row_runs([out], 1, terms.len() / len.max(1), |first, [out]| {
        vectorised!(cpu, |V| for (index, out) in out.chunks_mut(RUN).enumerate() {
            let mut sums = [0.0; RUN];
            let sums = &mut sums[..out.len()];
            if accumulate {
                sums.iter_mut().zip(&*out).for_each(|(sum, value)| *sum = value.widened());
            }
            for term in terms.chunks_exact(len) {
                let term = &term[first + index * RUN..][..sums.len()];
                sums.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
            }
            for (out, sums) in out.chunks_mut(V::LANES).zip(sums.chunks(V::LANES)) {
                T::store(V::load(sums), out);
            }
        });
    });
}
