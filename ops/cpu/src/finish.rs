//! What a kernel does to its results while they are still in registers. Each step here saves a pass
//! over memory.

use crate::{element::Element, simd::Vector};

/// Steps between computing a result and storing it, in their order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Finish<'a, T = f32> {
    /// Added to each pixel or row, unless it is empty.
    pub bias: &'a [T],
    /// Whether what the output already holds is added.
    pub accumulate: bool,
    /// Otherwise this is added, unless it is empty.
    pub residual: &'a [T],
    /// Whether negative results become zero.
    pub relu: bool,
    /// Unless it is empty, results become zero where this is not positive: a ReLU's gradient.
    pub gate: &'a [T],
}

impl<T: Element> Finish<'_, T> {
    /// No steps.
    pub const NONE: Self =
        Self { bias: &[], accumulate: false, residual: &[], relu: false, gate: &[] };

    /// The same for the part of the output from `offset` on, which starts at `channel`.
    pub fn from(self, offset: usize, channel: usize) -> Self {
        Self {
            bias: self.bias.get(channel..).unwrap_or_default(),
            residual: self.residual.get(offset..).unwrap_or_default(),
            gate: self.gate.get(offset..).unwrap_or_default(),
            ..self
        }
    }

    /// The steps for one of several passes that add up in the output.
    pub fn in_pass(self, pass: usize, passes: usize) -> Self {
        let begun = if pass == 0 { self } else { Self { accumulate: true, ..Self::NONE } };
        let ended = if pass + 1 == passes { self } else { Self::NONE };
        Self { relu: ended.relu, gate: ended.gate, ..begun }
    }

    /// The residual and the gate, which lie as the output does unless they are empty.
    #[inline(always)]
    pub fn operands(&self) -> [&[T]; 2] {
        [self.residual, self.gate]
    }

    /// Panics unless its operands suit an output of this length.
    #[inline(always)]
    pub fn check(&self, out_len: usize) {
        assert!(self.residual.is_empty() || self.residual.len() >= out_len);
        assert!(self.gate.is_empty() || self.gate.len() >= out_len);
    }

    /// One vector of the bias.
    #[inline(always)]
    pub fn bias_at<V: Vector>(&self, channel: usize) -> V {
        if channel < self.bias.len() { T::load(&self.bias[channel..]) } else { V::zero() }
    }

    /// Takes the steps after the bias, and stores the results. `cell` gives the offset of each
    /// vector, and how many of its lanes count. Equal values may share a cell.
    ///
    /// # Safety
    /// The cells must lie within the output and the operands, and not otherwise be in use.
    // Indices, not iterators: the loops must unroll fully for the values to stay in registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    pub unsafe fn store<V: Vector, const R: usize, const N: usize>(
        &self,
        mut values: [[V; N]; R],
        out: *mut T,
        cell: impl Fn(usize, usize) -> (usize, usize),
    ) {
        macro_rules! each {
            (|$value:ident, $at:ident, $len:ident| $step:expr) => {
                for i in 0..R {
                    for j in 0..N {
                        let ($value, ($at, $len)) = (&mut values[i][j], cell(i, j));
                        $step
                    }
                }
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            if self.accumulate || !self.residual.is_empty() {
                let terms = if self.accumulate { out } else { self.residual.as_ptr() };
                each!(|value, at, len| *value = *value + T::read(terms.add(at), len));
            }
            if self.relu {
                each!(|value, _at, _len| *value = value.at_least(V::zero()));
            }
            if !self.gate.is_empty() {
                each!(|value, at, len| {
                    let gate: V = T::read(self.gate.as_ptr().add(at), len);
                    *value = value.kept(gate.greater(V::zero()));
                });
            }
            each!(|value, at, len| T::write(*value, out.add(at), len));
        }
    }
}
