//! The SIMD layer. A kernel is written once over [`Vector`], and `vectorised!` compiles it for each
//! instruction set and picks one at run time.
//!
//! Everything on the way from `vectorised!` to an intrinsic must be `#[inline(always)]`, since only
//! the outermost function has the instruction set enabled. The vector types are sound only because
//! that macro alone names them.

use std::{
    array::from_fn,
    ops::{Add, Div, Mul, Sub},
};

use half::bf16;

#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

/// The most lanes of any [`Vector`].
pub(crate) const MAX_LANES: usize = 16;

/// One register of `f32`.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    /// How many vectors wide the matrix product's six-row tile is, so that it fills the registers.
    const TILE: usize;
    /// The side of the square that [`transpose`](Self::transpose) turns.
    const SQUARE: usize;
    /// One flag per lane.
    type Mask: Copy;

    fn splat(value: f32) -> Self;
    /// `self * factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Shifts each lane's bits left by 23, so that its lowest eight become the exponent.
    fn low_bits_as_exponent(self) -> Self;
    /// False where either is NaN.
    fn greater(self, other: Self) -> Self::Mask;
    /// False where either is NaN.
    fn greater_or_equal(self, other: Self) -> Self::Mask;
    /// False where either is NaN.
    fn equal(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;

    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn read(from: *const f32) -> Self;

    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn write(self, to: *mut f32);

    /// Loads a slice shorter than the vector, with zeros after it.
    #[inline(always)]
    fn load_short(from: &[f32]) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        lanes[..from.len()].copy_from_slice(from);
        // SAFETY: no vector is wider than `lanes`.
        unsafe { Self::read(lanes.as_ptr()) }
    }

    /// Stores the first lanes in a slice shorter than the vector.
    #[inline(always)]
    fn store_short(self, to: &mut [f32]) {
        to.copy_from_slice(&self.lanes()[..to.len()]);
    }

    /// The first bytes of a slice as numbers, with zeros after its end.
    #[inline(always)]
    fn load_bytes(from: &[u8]) -> Self {
        let mut bytes = [0; MAX_LANES];
        match from.get(..Self::LANES) {
            Some(whole) => bytes[..Self::LANES].copy_from_slice(whole),
            None => bytes[..from.len()].copy_from_slice(from),
        }
        Self::from_bytes(bytes)
    }

    /// Stores as many lanes as fit. They must be whole numbers up to 255.
    #[inline(always)]
    fn store_bytes(self, to: &mut [u8]) {
        match to.get_mut(..Self::LANES) {
            Some(whole) => whole.copy_from_slice(&self.to_bytes()[..Self::LANES]),
            None => to.copy_from_slice(&self.to_bytes()[..to.len()]),
        }
    }

    #[inline(always)]
    fn from_bytes(bytes: [u8; MAX_LANES]) -> Self {
        Self::load(&bytes.map(f32::from))
    }

    #[inline(always)]
    fn to_bytes(self) -> [u8; MAX_LANES] {
        self.lanes().map(|lane| lane as u8)
    }

    /// Applies a function to the bits of each lane.
    #[inline(always)]
    fn map_bits(self, change: impl Fn(usize, u32) -> u32) -> Self {
        let mut lanes = self.lanes();
        for (index, lane) in lanes[..Self::LANES].iter_mut().enumerate() {
            *lane = f32::from_bits(change(index, lane.to_bits()));
        }
        Self::load(&lanes)
    }

    /// The nearest numbers that `bf16` has.
    #[inline(always)]
    fn rounded(self) -> Self {
        self.map_bits(|_, bits| u32::from(bf16::from_f32(f32::from_bits(bits)).to_bits()) << 16)
    }

    /// A *pair* in each lane: two `bf16` in the bits of one `f32`. Both must have been rounded.
    #[inline(always)]
    fn paired(self, second: Self) -> Self {
        let seconds = second.lanes();
        self.map_bits(|lane, first| first >> 16 | seconds[lane].to_bits())
    }

    /// The first and the second number of each pair.
    #[inline(always)]
    fn unpaired(self) -> [Self; 2] {
        [self.map_bits(|_, pair| pair << 16), self.map_bits(|_, pair| pair & 0xffff_0000)]
    }

    /// As [`load`](Self::load).
    #[inline(always)]
    fn load_bf16(from: &[bf16]) -> Self {
        Self::zero().map_bits(|lane, _| from.get(lane).map_or(0, |x| u32::from(x.to_bits()) << 16))
    }

    /// As [`store`](Self::store). The lanes must have been rounded.
    #[inline(always)]
    fn store_bf16(self, to: &mut [bf16]) {
        for (to, lane) in to.iter_mut().zip(&self.lanes()[..Self::LANES]) {
            *to = bf16::from_bits((lane.to_bits() >> 16) as u16);
        }
    }

    /// Transposes a square whose rows are the given strides apart.
    ///
    /// # Safety
    /// Both squares must be within bounds, and apart.
    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for row in 0..Self::SQUARE {
            for column in 0..Self::SQUARE {
                // SAFETY: both are within the squares.
                unsafe {
                    *to.add(column * to_stride + row) = *from.add(row * from_stride + column)
                };
            }
        }
    }

    /// The start of a slice, with zeros after its end.
    #[inline(always)]
    fn load(from: &[f32]) -> Self {
        if from.len() < Self::LANES {
            return Self::load_short(from);
        }
        // SAFETY: the slice is long enough.
        unsafe { Self::read(from.as_ptr()) }
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        if to.len() < Self::LANES {
            return self.store_short(to);
        }
        // SAFETY: the slice is long enough.
        unsafe { self.write(to.as_mut_ptr()) }
    }

    /// The lanes, with zeros after them.
    #[inline(always)]
    fn lanes(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector is wider than `lanes`.
        unsafe { self.write(lanes.as_mut_ptr()) };
        lanes
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The lanes where the mask holds, and zero elsewhere.
    #[inline(always)]
    fn kept(self, mask: Self::Mask) -> Self {
        Self::select(mask, self, Self::zero())
    }

    /// As [`write`](Self::write), but past the caches if the processor can. That saves reading the
    /// line first. [`finish_streaming`] must follow before anything else uses the memory.
    ///
    /// # Safety
    /// As for `write`, and `to` must be a multiple of the vector's size.
    #[inline(always)]
    unsafe fn stream(self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { self.write(to) }
    }

    /// Zero where the mask holds, and the lanes elsewhere.
    #[inline(always)]
    fn dropped(self, mask: Self::Mask) -> Self {
        Self::select(mask, Self::zero(), self)
    }

    /// Combines the lanes in pairs, until one is left.
    #[inline(always)]
    fn fold_lanes(self, combine: impl Fn(Self, Self) -> Self) -> f32 {
        let mut folded = self;
        for half in [8, 4, 2, 1] {
            if half < Self::LANES {
                folded = combine(folded, folded.lowered(half));
            }
        }
        folded.lanes()[0]
    }

    /// Moves the second `half` lanes into the first. The others become arbitrary.
    #[inline(always)]
    fn lowered(self, half: usize) -> Self {
        let lanes = self.lanes();
        Self::load(&from_fn::<_, MAX_LANES, _>(|lane| lanes[lane ^ half]))
    }

    /// Raises lanes to `floor`. NaN stays NaN, so that a diverging run is noticed.
    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self::select(floor.greater(self), floor, self)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.at_least(Self::zero() - self)
    }

    /// Lowers lanes to `ceiling`. NaN stays NaN.
    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        Self::select(self.greater(ceiling), ceiling, self)
    }
}

/// Orders what this thread has [streamed](Vector::stream) before its later writes.
pub(crate) fn finish_streaming() {
    // SAFETY: every x86-64 processor has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// Asks for the cache line at any address, valid or not, in the second-level cache.
#[inline(always)]
pub(crate) fn prefetch<T>(at: *const T) {
    // SAFETY: a prefetch is only a hint, and cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(at.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) at, options(nostack, readonly, preserves_flags));
    }
    let _ = at;
}

/// Implements the four operators of a vector type through its intrinsics.
macro_rules! operators {
    ($type:ident: $($trait:ident $method:ident $intrinsic:ident),+) => {$(
        impl std::ops::$trait for $type {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(present!($intrinsic(self.0, other.0)))
            }
        }
    )+};
}

/// Calls intrinsics that touch no memory.
macro_rules! present {
    ($call:expr) => {
        // SAFETY: a vector type is named only where its instruction set is known to be present.
        unsafe { $call }
    };
}
use {operators, present};

/// Makes a closure literal `FnOnce` and nothing more. One that could be called again is called
/// through a shim, which is not inlined and so lacks the instruction set.
#[inline(always)]
pub(crate) fn called_once<R, F: FnOnce() -> R>(body: F) -> F {
    body
}

/// Evaluates `body` with `V` as the vector type of the device's instruction set.
macro_rules! vectorised {
    (@arm $V:ident, $type:ty, $body:expr) => {{
        type $V = $type;
        let body = $crate::simd::called_once(
            #[inline(always)]
            || $body,
        );
        // SAFETY: an `Isa` exists only for an instruction set that this machine has.
        unsafe { <$type>::enabled(body) }
    }};
    ($cpu:expr, |$V:ident| $body:expr) => {
        match $cpu.isa.0 {
            $crate::isa::Level::Portable => vectorised!(@arm $V, $crate::simd::portable::Portable, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Level::Avx2 => vectorised!(@arm $V, $crate::simd::x86::Avx2, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Level::Avx512 => vectorised!(@arm $V, $crate::simd::x86::Avx512, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Level::Neon => vectorised!(@arm $V, $crate::simd::neon::Neon, $body),
        }
    };
}

// Declared here because its tests use the macro above.
pub(crate) mod math;

/// Replaces the outputs by `formula(outputs, inputs)`, a vector at a time. All are equally long.
#[inline(always)]
pub(crate) fn zip<V: Vector, const O: usize, const I: usize>(
    outputs: [&mut [f32]; O],
    inputs: [&[f32]; I],
    formula: impl Fn([V; O], [V; I]) -> [V; O],
) {
    let len = outputs[0].len();
    assert!(outputs.iter().all(|s| s.len() == len) && inputs.iter().all(|s| s.len() == len));
    let (mut old, mut read) = ([V::zero(); O], [V::zero(); I]);
    let whole = len - len % V::LANES;
    for at in (0..whole).step_by(V::LANES) {
        // SAFETY: every slice has `len` elements, so a whole vector from `at`.
        unsafe {
            for i in 0..O {
                old[i] = V::read(outputs[i].as_ptr().add(at));
            }
            for i in 0..I {
                read[i] = V::read(inputs[i].as_ptr().add(at));
            }
            let new = formula(old, read);
            for i in 0..O {
                new[i].write(outputs[i].as_mut_ptr().add(at));
            }
        }
    }
    if whole < len {
        for i in 0..O {
            old[i] = V::load_short(&outputs[i][whole..]);
        }
        for i in 0..I {
            read[i] = V::load_short(&inputs[i][whole..]);
        }
        let new = formula(old, read);
        for i in 0..O {
            new[i].store_short(&mut outputs[i][whole..]);
        }
    }
}
