//! The floats that the kernels read and write: `f32` and `bf16`. Sums are always `f32`.
//!
//! A product takes its factors a *word* of 32 bits at a time. A word is one `f32`, or a pair of `bf16`
//! that are neighbours along the depth. Words of either kind are stored and moved as `f32`.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::bf16;

use crate::simd::Vector;

pub(crate) trait Element: bytemuck::Pod + Default + Send + Sync {
    /// How many make a word.
    const PER_WORD: usize = size_of::<f32>() / size_of::<Self>();
    /// Whether that is two.
    const PAIRED: bool = Self::PER_WORD == 2;

    fn widened(self) -> f32;
    /// The start of a slice, with zeros after its end.
    fn load<V: Vector>(from: &[Self]) -> V;
    /// The nearest numbers that the type has.
    fn round<V: Vector>(values: V) -> V;
    /// Stores as many lanes as fit. They must have been rounded.
    fn store_rounded<V: Vector>(values: V, to: &mut [Self]);
    /// `sum` plus the dot product of the two words in each lane.
    fn dot<V: Vector>(left: V, right: V, sum: V) -> V;

    /// Rounds as many lanes as fit, and stores them.
    #[inline(always)]
    fn store<V: Vector>(values: V, to: &mut [Self]) {
        Self::store_rounded(Self::round(values), to);
    }

    /// # Safety
    /// So many values must be readable.
    #[inline(always)]
    unsafe fn read<V: Vector>(from: *const Self, lanes: usize) -> V {
        // SAFETY: the caller's promise.
        Self::load(unsafe { from_raw_parts(from, lanes) })
    }

    /// # Safety
    /// So many values must be writable.
    #[inline(always)]
    unsafe fn write<V: Vector>(values: V, to: *mut Self, lanes: usize) {
        // SAFETY: the caller's promise.
        Self::store(values, unsafe { from_raw_parts_mut(to, lanes) });
    }
}

impl Element for f32 {
    #[inline(always)]
    fn widened(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<V: Vector>(from: &[Self]) -> V {
        V::load(from)
    }

    #[inline(always)]
    fn round<V: Vector>(values: V) -> V {
        values
    }

    #[inline(always)]
    fn store_rounded<V: Vector>(values: V, to: &mut [Self]) {
        values.store(to);
    }

    #[inline(always)]
    fn dot<V: Vector>(left: V, right: V, sum: V) -> V {
        left.mul_add(right, sum)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widened(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn load<V: Vector>(from: &[Self]) -> V {
        V::load_bf16(from)
    }

    #[inline(always)]
    fn round<V: Vector>(values: V) -> V {
        values.rounded()
    }

    #[inline(always)]
    fn store_rounded<V: Vector>(values: V, to: &mut [Self]) {
        values.store_bf16(to);
    }

    /// A model of the instruction `vdpbf16ps`, so that any processor can test these kernels.
    #[inline(always)]
    fn dot<V: Vector>(left: V, right: V, sum: V) -> V {
        let [left, right] = [left.unpaired(), right.unpaired()];
        left[0].mul_add(right[0], left[1].mul_add(right[1], sum))
    }
}

/// Evaluates `body` with `T` as `bf16` if that is the data type, and otherwise as `f32`.
macro_rules! typed {
    ($dtype:expr, |$T:ident| $body:expr) => {
        if $dtype == purine_core::DType::BF16 {
            type $T = half::bf16;
            $body
        } else {
            type $T = f32;
            $body
        }
    };
}
pub(crate) use typed;
