//! A model of the AVX-512 instructions that Purine uses, lane by lane as Intel's manual defines them.
//! With it, a processor that has only AVX2 can test the kernels for 16 lanes and for `bf16`.
//!
//! Each function hides the intrinsic of its name, and asks of its caller what that one does.

pub use std::arch::x86_64::*;
use std::{array::from_fn, mem::transmute};

const LANES: usize = 16;

fn floats(vector: __m512) -> [f32; LANES] {
    // SAFETY: both types have the same size, and take any bits.
    unsafe { transmute(vector) }
}

fn integers(vector: __m512i) -> [u32; LANES] {
    // SAFETY: as above.
    unsafe { transmute(vector) }
}

fn of_floats(lane: impl FnMut(usize) -> f32) -> __m512 {
    // SAFETY: as above.
    unsafe { transmute(from_fn::<_, LANES, _>(lane)) }
}

fn of_integers(lane: impl FnMut(usize) -> u32) -> __m512i {
    // SAFETY: as above.
    unsafe { transmute(from_fn::<_, LANES, _>(lane)) }
}

fn mask_of(holds: impl Fn(usize) -> bool) -> __mmask16 {
    (0..LANES).filter(|&lane| holds(lane)).map(|lane| 1 << lane).sum()
}

fn selects(mask: __mmask16, lane: usize) -> bool {
    mask >> lane & 1 == 1
}

/// Defines instructions that compute each lane from the same lane of their operands.
macro_rules! by_lane {
    ($from:ident: $operand:ty => $into:ident: $result:ty; $($name:ident($($x:ident),+) = $lane:expr;)+) => {$(
        pub unsafe fn $name($($x: $operand),+) -> $result {
            $(let $x = $from($x);)+
            $into(|lane| {
                $(let $x = $x[lane];)+
                $lane
            })
        }
    )+};
}

by_lane! { floats: __m512 => of_floats: __m512;
    _mm512_add_ps(a, b) = a + b;
    _mm512_sub_ps(a, b) = a - b;
    _mm512_mul_ps(a, b) = a * b;
    _mm512_div_ps(a, b) = a / b;
    _mm512_fmadd_ps(a, b, c) = a.mul_add(b, c);
    _mm512_sqrt_ps(a) = a.sqrt();
    _mm512_abs_ps(a) = a.abs();
    _mm512_max_ps(a, b) = if a > b { a } else { b };
    _mm512_min_ps(a, b) = if a < b { a } else { b };
}

by_lane! { floats: __m512 => of_integers: __m512i;
    _mm512_castps_si512(a) = a.to_bits();
    _mm512_cvtps_epi32(a) = i32::try_from(a.round_ties_even() as i64).unwrap_or(i32::MIN) as u32;
}

by_lane! { integers: __m512i => of_floats: __m512;
    _mm512_castsi512_ps(a) = f32::from_bits(a);
    _mm512_cvtepi32_ps(a) = a as i32 as f32;
}

by_lane! { integers: __m512i => of_integers: __m512i;
    _mm512_add_epi32(a, b) = a.wrapping_add(b);
    _mm512_and_si512(a, b) = a & b;
    _mm512_or_si512(a, b) = a | b;
}

by_lane! { integers: __m512i => mask_of: __mmask16;
    _mm512_test_epi32_mask(a, b) = a & b != 0;
}

pub unsafe fn _mm512_set1_ps(value: f32) -> __m512 {
    of_floats(|_| value)
}

pub unsafe fn _mm512_set1_epi32(value: i32) -> __m512i {
    of_integers(|_| value as u32)
}

pub unsafe fn _mm512_slli_epi32<const BITS: u32>(a: __m512i) -> __m512i {
    of_integers(|lane| integers(a)[lane] << BITS)
}

pub unsafe fn _mm512_srli_epi32<const BITS: u32>(a: __m512i) -> __m512i {
    of_integers(|lane| integers(a)[lane] >> BITS)
}

pub unsafe fn _mm512_cmp_ps_mask<const PREDICATE: i32>(a: __m512, b: __m512) -> __mmask16 {
    let [a, b] = [a, b].map(floats);
    mask_of(|lane| match PREDICATE {
        _CMP_GT_OQ => a[lane] > b[lane],
        _CMP_GE_OQ => a[lane] >= b[lane],
        _CMP_EQ_OQ => a[lane] == b[lane],
        _CMP_UNORD_Q => a[lane].is_nan() || b[lane].is_nan(),
        _ => unreachable!("the model lacks the predicate {PREDICATE}"),
    })
}

pub unsafe fn _mm512_mask_blend_ps(mask: __mmask16, no: __m512, yes: __m512) -> __m512 {
    of_floats(|lane| floats(if selects(mask, lane) { yes } else { no })[lane])
}

pub unsafe fn _mm512_mask_add_epi32(
    no: __m512i,
    mask: __mmask16,
    a: __m512i,
    b: __m512i,
) -> __m512i {
    let [no, a, b] = [no, a, b].map(integers);
    of_integers(|lane| if selects(mask, lane) { a[lane].wrapping_add(b[lane]) } else { no[lane] })
}

pub unsafe fn _mm512_mask_or_epi32(
    no: __m512i,
    mask: __mmask16,
    a: __m512i,
    b: __m512i,
) -> __m512i {
    let [no, a, b] = [no, a, b].map(integers);
    of_integers(|lane| if selects(mask, lane) { a[lane] | b[lane] } else { no[lane] })
}

pub unsafe fn _mm512_cvtepu8_epi32(bytes: __m128i) -> __m512i {
    of_integers(|lane| bytemuck::cast::<_, [u8; LANES]>(bytes)[lane].into())
}

pub unsafe fn _mm512_cvtepu16_epi32(shorts: __m256i) -> __m512i {
    of_integers(|lane| bytemuck::cast::<_, [u16; LANES]>(shorts)[lane].into())
}

pub unsafe fn _mm512_cvtepi32_epi8(a: __m512i) -> __m128i {
    bytemuck::cast(integers(a).map(|lane| lane as u8))
}

pub unsafe fn _mm512_cvtepi32_epi16(a: __m512i) -> __m256i {
    bytemuck::cast(integers(a).map(|lane| lane as u16))
}

/// The second products are added first. Denormal numbers, read or computed, become zero.
pub unsafe fn _mm512_dpbf16_ps(sum: __m512, a: __m512bh, b: __m512bh) -> __m512 {
    // SAFETY: both types have the same size, and take any bits.
    let [a, b] = unsafe { transmute::<[__m512bh; 2], [[[u16; 2]; LANES]; 2]>([a, b]) };
    let flushed = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    let widened = |bits: u16| flushed(f32::from_bits(u32::from(bits) << 16));
    of_floats(|lane| {
        let add = |sum: f32, half: usize| {
            flushed(widened(a[lane][half]).mul_add(widened(b[lane][half]), sum))
        };
        [1, 0].into_iter().fold(flushed(floats(sum)[lane]), add)
    })
}

/// Reads only the lanes that the mask selects.
unsafe fn read<T: Default>(mask: __mmask16, from: *const T) -> [T; LANES] {
    // SAFETY: the caller's promise.
    let lane = |lane: usize| unsafe { from.add(lane).read_unaligned() };
    from_fn(|index| if selects(mask, index) { lane(index) } else { T::default() })
}

/// Writes only the lanes that the mask selects.
unsafe fn write<T: Copy>(to: *mut T, mask: __mmask16, lanes: [T; LANES]) {
    for lane in (0..LANES).filter(|&lane| selects(mask, lane)) {
        // SAFETY: the caller's promise.
        unsafe { to.add(lane).write_unaligned(lanes[lane]) };
    }
}

pub unsafe fn _mm512_loadu_ps(from: *const f32) -> __m512 {
    // SAFETY: the caller's promise.
    unsafe { from.cast::<__m512>().read_unaligned() }
}

pub unsafe fn _mm512_maskz_loadu_ps(mask: __mmask16, from: *const f32) -> __m512 {
    // SAFETY: the caller's promise.
    let lanes = unsafe { read(mask, from) };
    of_floats(|lane| lanes[lane])
}

pub unsafe fn _mm256_maskz_loadu_epi16(mask: __mmask16, from: *const i16) -> __m256i {
    // SAFETY: the caller's promise.
    bytemuck::cast(unsafe { read(mask, from) })
}

pub unsafe fn _mm512_storeu_ps(to: *mut f32, a: __m512) {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<__m512>().write_unaligned(a) }
}

pub unsafe fn _mm512_stream_ps(to: *mut f32, a: __m512) {
    assert!(to.cast::<__m512>().is_aligned(), "the instruction faults at {to:?}");
    // SAFETY: the caller's promise.
    unsafe { _mm512_storeu_ps(to, a) }
}

pub unsafe fn _mm512_mask_storeu_ps(to: *mut f32, mask: __mmask16, a: __m512) {
    // SAFETY: the caller's promise.
    unsafe { write(to, mask, floats(a)) }
}

pub unsafe fn _mm256_mask_storeu_epi16(to: *mut i16, mask: __mmask16, a: __m256i) {
    // SAFETY: the caller's promise.
    unsafe { write(to, mask, bytemuck::cast(a)) }
}
