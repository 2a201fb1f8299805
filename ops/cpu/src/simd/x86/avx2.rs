//! Vectors for AVX2 with FMA.

use std::arch::x86_64::*;

use half::bf16;

use super::{BELOW_HALF, HIGH_HALF, QUIET};
use crate::simd::{MAX_LANES, Vector, operators, present};

/// A short slice, with zeros after it. AVX2 has no masks for 16-bit lanes.
#[cold]
fn padded(from: &[bf16]) -> [bf16; 8] {
    std::array::from_fn(|lane| from.get(lane).copied().unwrap_or_default())
}

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256);

impl Avx2 {
    #[target_feature(enable = "avx2,fma")]
    pub fn enabled<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    /// Selects the first `len` lanes.
    #[inline(always)]
    fn first(len: usize) -> __m256i {
        let lanes = present!(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        present!(_mm256_cmpgt_epi32(_mm256_set1_epi32(len.min(8) as i32), lanes))
    }
}

operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE: usize = 2;
    const SQUARE: usize = 8;
    type Mask = __m256;

    #[inline(always)]
    unsafe fn stream(self, to: *mut f32) {
        // SAFETY: the caller's promise, and the vector shows that the instruction is present.
        unsafe { _mm256_stream_ps(to, self.0) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(present!(_mm256_set1_ps(value)))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(present!(_mm256_fmadd_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(present!(_mm256_sqrt_ps(self.0)))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(present!(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0)))))
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self::Mask {
        present!(_mm256_cmp_ps::<_CMP_GT_OQ>(self.0, other.0))
    }

    // These two instructions give their second operand where either is NaN.
    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self(present!(_mm256_max_ps(floor.0, self.0)))
    }

    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        Self(present!(_mm256_min_ps(ceiling.0, self.0)))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(present!(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)))
    }

    #[inline(always)]
    fn kept(self, mask: Self::Mask) -> Self {
        Self(present!(_mm256_and_ps(mask, self.0)))
    }

    #[inline(always)]
    fn dropped(self, mask: Self::Mask) -> Self {
        Self(present!(_mm256_andnot_ps(mask, self.0)))
    }

    #[inline(always)]
    fn lowered(self, half: usize) -> Self {
        Self(match half {
            4 => present!(_mm256_castps128_ps256(_mm256_extractf128_ps::<1>(self.0))),
            2 => present!(_mm256_permute_ps::<0b1110>(self.0)),
            _ => present!(_mm256_movehdup_ps(self.0)),
        })
    }

    #[inline(always)]
    fn greater_or_equal(self, other: Self) -> Self::Mask {
        present!(_mm256_cmp_ps::<_CMP_GE_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self::Mask {
        present!(_mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self {
        Self(present!(_mm256_blendv_ps(no.0, yes.0, mask)))
    }

    #[inline(always)]
    unsafe fn read(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { _mm256_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    fn load_short(from: &[f32]) -> Self {
        // SAFETY: lanes past the slice are masked off, and are not touched.
        Self(unsafe { _mm256_maskload_ps(from.as_ptr(), Self::first(from.len())) })
    }

    #[inline(always)]
    fn store_short(self, to: &mut [f32]) {
        // SAFETY: lanes past the slice are masked off, and are not touched.
        unsafe { _mm256_maskstore_ps(to.as_mut_ptr(), Self::first(to.len()), self.0) }
    }

    #[inline(always)]
    fn from_bytes(bytes: [u8; MAX_LANES]) -> Self {
        Self(present!(_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytemuck::cast(bytes)))))
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; MAX_LANES] {
        let ints = present!(_mm256_cvtps_epi32(self.0));
        let halves = present!([_mm256_castsi256_si128(ints), _mm256_extracti128_si256::<1>(ints)]);
        let shorts = present!(_mm_packs_epi32(halves[0], halves[1]));
        bytemuck::cast(present!(_mm_packus_epi16(shorts, shorts)))
    }

    #[inline(always)]
    fn rounded(self) -> Self {
        Self(present!({
            let bits = _mm256_castps_si256(self.0);
            let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let raised =
                _mm256_add_epi32(_mm256_add_epi32(bits, is_odd), _mm256_set1_epi32(BELOW_HALF));
            let quiet = _mm256_or_ps(self.0, _mm256_castsi256_ps(_mm256_set1_epi32(QUIET)));
            let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0);
            let chosen = _mm256_blendv_ps(_mm256_castsi256_ps(raised), quiet, is_nan);
            _mm256_and_ps(chosen, _mm256_castsi256_ps(_mm256_set1_epi32(HIGH_HALF)))
        }))
    }

    #[inline(always)]
    fn paired(self, second: Self) -> Self {
        let first = present!(_mm256_srli_epi32::<16>(_mm256_castps_si256(self.0)));
        Self(present!(_mm256_or_ps(_mm256_castsi256_ps(first), second.0)))
    }

    #[inline(always)]
    fn unpaired(self) -> [Self; 2] {
        let bits = present!(_mm256_castps_si256(self.0));
        let first = present!(_mm256_slli_epi32::<16>(bits));
        let second = present!(_mm256_and_si256(bits, _mm256_set1_epi32(HIGH_HALF)));
        [Self(bytemuck::cast(first)), Self(bytemuck::cast(second))]
    }

    #[inline(always)]
    fn load_bf16(from: &[bf16]) -> Self {
        let numbers = from.first_chunk().copied().unwrap_or_else(|| padded(from));
        let wide = present!(_mm256_cvtepu16_epi32(bytemuck::cast::<[bf16; 8], _>(numbers)));
        Self(present!(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))))
    }

    #[inline(always)]
    fn store_bf16(self, to: &mut [bf16]) {
        let bits = present!(_mm256_srli_epi32::<16>(_mm256_castps_si256(self.0)));
        let [low, high]: [__m128i; 2] = bytemuck::cast(bits);
        let numbers: [bf16; 8] = bytemuck::cast(present!(_mm_packus_epi32(low, high)));
        match to.first_chunk_mut() {
            Some(whole) => *whole = numbers,
            None => to.copy_from_slice(&numbers[..to.len()]),
        }
    }

    /// Each register is loaded with half of row `i` and half of row `i + 4`, which leaves only
    /// four-by-four transposes within its halves.
    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for half in [0, 4] {
            // SAFETY: the caller's promise covers eight rows of eight on both sides.
            unsafe {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (i, row) in rows.iter_mut().enumerate() {
                    let low = from.add(i * from_stride + half);
                    *row = _mm256_loadu2_m128(low.add(4 * from_stride), low);
                }
                let [a, b, c, d] = rows;
                let (ac_low, ac_high) = (_mm256_unpacklo_ps(a, c), _mm256_unpackhi_ps(a, c));
                let (bd_low, bd_high) = (_mm256_unpacklo_ps(b, d), _mm256_unpackhi_ps(b, d));
                let to = to.add(half * to_stride);
                _mm256_storeu_ps(to, _mm256_unpacklo_ps(ac_low, bd_low));
                _mm256_storeu_ps(to.add(to_stride), _mm256_unpackhi_ps(ac_low, bd_low));
                _mm256_storeu_ps(to.add(2 * to_stride), _mm256_unpacklo_ps(ac_high, bd_high));
                _mm256_storeu_ps(to.add(3 * to_stride), _mm256_unpackhi_ps(ac_high, bd_high));
            }
        }
    }
}
