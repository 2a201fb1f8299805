//! Vectors for AVX-512.

#[cfg(not(feature = "avx512-model"))]
use std::arch::x86_64::*;

use half::bf16;

#[cfg(feature = "avx512-model")]
use super::avx512_model::*;
use super::{Avx2, BELOW_HALF, HIGH_HALF, QUIET};
use crate::simd::{MAX_LANES, Vector, operators, present};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

impl Avx512 {
    #[target_feature(enable = "avx2,fma")]
    #[cfg_attr(not(feature = "avx512-model"), target_feature(enable = "avx512f,avx512bw,avx512vl"))]
    pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[target_feature(enable = "avx2,fma")]
    #[cfg_attr(
        not(feature = "avx512-model"),
        target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")
    )]
    pub fn enabled_with_bf16<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    /// `sum` plus the dot product of the two pairs in each lane. Denormal numbers count as zero.
    ///
    /// # Safety
    /// The processor must have AVX512-BF16.
    #[inline(always)]
    pub unsafe fn dot_pairs(self, other: Self, sum: Self) -> Self {
        use std::mem::transmute;
        // SAFETY: the caller's promise, and any bits are a vector of `bf16`.
        unsafe {
            let left = transmute::<__m512, __m512bh>(self.0);
            let right = transmute::<__m512, __m512bh>(other.0);
            Self(_mm512_dpbf16_ps(sum.0, left, right))
        }
    }

    /// Selects the first `len` lanes.
    #[inline(always)]
    fn first(len: usize) -> __mmask16 {
        ((1u32 << len.min(16)) - 1) as __mmask16
    }
}

operators!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE: usize = 4;
    const SQUARE: usize = Avx2::SQUARE;
    type Mask = __mmask16;

    #[inline(always)]
    unsafe fn stream(self, to: *mut f32) {
        // SAFETY: the caller's promise, and the vector shows that the instruction is present.
        unsafe { _mm512_stream_ps(to, self.0) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(present!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(present!(_mm512_fmadd_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(present!(_mm512_sqrt_ps(self.0)))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(present!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0)))))
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self::Mask {
        present!(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0))
    }

    // These two instructions give their second operand where either is NaN.
    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self(present!(_mm512_max_ps(floor.0, self.0)))
    }

    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        Self(present!(_mm512_min_ps(ceiling.0, self.0)))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(present!(_mm512_abs_ps(self.0)))
    }

    #[inline(always)]
    fn greater_or_equal(self, other: Self) -> Self::Mask {
        present!(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self::Mask {
        present!(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self {
        Self(present!(_mm512_mask_blend_ps(mask, no.0, yes.0)))
    }

    #[inline(always)]
    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { _mm512_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    fn load_short(from: &[f32]) -> Self {
        // SAFETY: lanes past the slice are masked off, and are not touched.
        Self(unsafe { _mm512_maskz_loadu_ps(Self::first(from.len()), from.as_ptr()) })
    }

    #[inline(always)]
    fn store_short(self, to: &mut [f32]) {
        // SAFETY: lanes past the slice are masked off, and are not touched.
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr(), Self::first(to.len()), self.0) }
    }

    #[inline(always)]
    fn from_bytes(bytes: [u8; MAX_LANES]) -> Self {
        Self(present!(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytemuck::cast(bytes)))))
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; MAX_LANES] {
        bytemuck::cast(present!(_mm512_cvtepi32_epi8(_mm512_cvtps_epi32(self.0))))
    }

    // The instruction for this would flush denormal numbers, and not every processor has it.
    #[inline(always)]
    fn rounded(self) -> Self {
        Self(present!({
            let bits = _mm512_castps_si512(self.0);
            let is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(1 << 16));
            let raised = _mm512_add_epi32(bits, _mm512_set1_epi32(BELOW_HALF));
            let raised = _mm512_mask_add_epi32(raised, is_odd, raised, _mm512_set1_epi32(1));
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
            let chosen = _mm512_mask_or_epi32(raised, is_nan, bits, _mm512_set1_epi32(QUIET));
            _mm512_castsi512_ps(_mm512_and_si512(chosen, _mm512_set1_epi32(HIGH_HALF)))
        }))
    }

    #[inline(always)]
    fn paired(self, second: Self) -> Self {
        let first = present!(_mm512_srli_epi32::<16>(_mm512_castps_si512(self.0)));
        Self(present!(_mm512_castsi512_ps(_mm512_or_si512(first, _mm512_castps_si512(second.0)))))
    }

    #[inline(always)]
    fn unpaired(self) -> [Self; 2] {
        let bits = present!(_mm512_castps_si512(self.0));
        let first = present!(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits)));
        let second = present!(_mm512_and_si512(bits, _mm512_set1_epi32(HIGH_HALF)));
        [Self(first), Self(present!(_mm512_castsi512_ps(second)))]
    }

    #[inline(always)]
    fn load_bf16(from: &[bf16]) -> Self {
        // SAFETY: lanes past the slice are masked off, and are not touched.
        let numbers =
            unsafe { _mm256_maskz_loadu_epi16(Self::first(from.len()), from.as_ptr().cast()) };
        Self(present!(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(numbers)))))
    }

    #[inline(always)]
    fn store_bf16(self, to: &mut [bf16]) {
        let bits = present!(_mm512_srli_epi32::<16>(_mm512_castps_si512(self.0)));
        let numbers = present!(_mm512_cvtepi32_epi16(bits));
        // SAFETY: lanes past the slice are masked off, and are not touched.
        unsafe { _mm256_mask_storeu_epi16(to.as_mut_ptr().cast(), Self::first(to.len()), numbers) }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        // SAFETY: the same promise, and AVX-512 is offered only beside AVX2.
        unsafe { Avx2::transpose(from, from_stride, to, to_stride) }
    }
}
