//! Vectors for x86-64.

mod avx2;
mod avx512;
#[cfg(feature = "avx512-model")]
mod avx512_model;

pub(crate) use avx2::Avx2;
pub(crate) use avx512::Avx512;

/// The bits of an `f32` that a `bf16` keeps.
const HIGH_HALF: i32 = -1 << 16;
/// Just under half of its last place. Adding that and the last bit rounds ties to even.
const BELOW_HALF: i32 = 0x7fff;
/// The bit that keeps a NaN from becoming infinity when its low half is cut off.
const QUIET: i32 = 1 << 22;
