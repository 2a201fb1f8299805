//! The steps that strips lack: arithmetic on `f64` and integers, casts, rare functions, and spreading.
//! They are plain loops over buffers, which the compiler vectorises where it can.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use bytemuck::Pod;
use half::f16;
use purine_core::{
    DType,
    expr::{Binary, Number, Scalar, Unary},
    random,
};

use super::{dataflow::Varies, size_of_number, transfer::to_byte};
use crate::{Cpu, simd::MAX_LANES};

/// A type that buffers hold.
pub(crate) trait Held: Pod + PartialOrd {
    fn scalar(self) -> Scalar;
    fn of(scalar: Scalar) -> Self;
}

impl Held for f32 {
    #[inline(always)]
    fn scalar(self) -> Scalar {
        Scalar::new(Number::F32, self.into())
    }

    #[inline(always)]
    fn of(scalar: Scalar) -> Self {
        scalar.value() as f32
    }
}

impl Held for f64 {
    #[inline(always)]
    fn scalar(self) -> Scalar {
        Scalar::new(Number::F64, self)
    }

    #[inline(always)]
    fn of(scalar: Scalar) -> Self {
        scalar.value()
    }
}

impl Held for i64 {
    #[inline(always)]
    fn scalar(self) -> Scalar {
        Scalar::integer(self)
    }

    #[inline(always)]
    fn of(scalar: Scalar) -> Self {
        scalar.bits
    }
}

/// Numbers that a step reads.
#[derive(Clone, Copy)]
pub(super) struct Numbers<'a> {
    pub number: Number,
    bytes: &'a [u8],
}

impl<'a> Numbers<'a> {
    /// # Safety
    /// So many numbers must be there, and stay unchanged for `'a`.
    pub unsafe fn new(number: Number, start: *const u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { number, bytes: unsafe { from_raw_parts(start, len * size_of_number(number)) } }
    }

    pub fn of<T: Pod>(self) -> &'a [T] {
        bytemuck::cast_slice(self.bytes)
    }

    pub fn get(self, index: usize) -> Scalar {
        match self.number {
            Number::F32 => self.of::<f32>()[index].scalar(),
            number => Scalar { number, bits: self.of()[index] },
        }
    }
}

/// The bytes that a step writes.
///
/// # Safety
/// So many numbers must be there, and not otherwise be in use for `'a`.
pub(super) unsafe fn result<'a>(number: Number, start: *mut u8, len: usize) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe { from_raw_parts_mut(start, len * size_of_number(number)) }
}

/// For functions that gain nothing from vectors, so that they are compiled only once.
fn map_singly<S: Pod, D: Pod>(x: Numbers, out: &mut [u8], function: impl Fn(S) -> D) {
    let pairs = bytemuck::cast_slice_mut(out).iter_mut().zip(x.of());
    pairs.for_each(|(out, &x)| *out = function(x));
}

fn map<S: Pod, D: Pod>(cpu: &Cpu, x: Numbers, out: &mut [u8], function: impl Fn(S) -> D) {
    let out: &mut [D] = bytemuck::cast_slice_mut(out);
    let x: &[S] = x.of();
    vectorised!(cpu, |_V| for (out, &x) in out.iter_mut().zip(x) {
        *out = function(x);
    });
}

fn zip<S: Pod, D: Pod>(
    cpu: &Cpu,
    operands: [Numbers; 2],
    out: &mut [u8],
    function: impl Fn(S, S) -> D,
) {
    let out: &mut [D] = bytemuck::cast_slice_mut(out);
    let [a, b] = operands.map(Numbers::of::<S>);
    vectorised!(cpu, |_V| for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = function(a, b);
    });
}

pub(super) fn unary(cpu: &Cpu, function: Unary, x: Numbers, out: &mut [u8]) {
    match (x.number, function) {
        (Number::F32, Unary::Sin) => map_singly(x, out, f32::sin),
        (Number::F32, Unary::Cos) => map_singly(x, out, f32::cos),
        (Number::F32, Unary::Floor) => map(cpu, x, out, f32::floor),
        (Number::F32, Unary::Round) => map(cpu, x, out, f32::round_ties_even),
        (Number::F32, _) => map_singly(x, out, |x: f32| f32::of(function.apply(x.scalar()))),
        (Number::F64, Unary::Sqrt) => map(cpu, x, out, f64::sqrt),
        (Number::F64, _) => map_singly(x, out, |x: f64| function.apply(x.scalar()).value()),
        (Number::I64, Unary::Normal) => map(cpu, x, out, random::normal),
        (Number::I64, _) => map_singly(x, out, random::uniform),
    }
}

pub(super) fn binary(cpu: &Cpu, function: Binary, operands: [Numbers; 2], out: &mut [u8]) {
    match (operands[0].number, function) {
        (Number::F32, Binary::Pow) => zip(cpu, operands, out, f32::powf),
        (Number::F32, _) => by_definition::<f32>(function, operands, out),
        (Number::F64, Binary::Add) => zip(cpu, operands, out, |a: f64, b| a + b),
        (Number::F64, Binary::Sub) => zip(cpu, operands, out, |a: f64, b| a - b),
        (Number::F64, Binary::Mul) => zip(cpu, operands, out, |a: f64, b| a * b),
        (Number::F64, Binary::Div) => zip(cpu, operands, out, |a: f64, b| a / b),
        (Number::F64, Binary::Pow) => zip(cpu, operands, out, f64::powf),
        (Number::F64, Binary::Rem | Binary::Atan2) => by_definition::<f64>(function, operands, out),
        (Number::F64, _) => ordered::<f64>(cpu, function, operands, out),
        (Number::I64, Binary::Add) => zip(cpu, operands, out, i64::wrapping_add),
        (Number::I64, Binary::Sub) => zip(cpu, operands, out, i64::wrapping_sub),
        (Number::I64, Binary::Mul) => zip(cpu, operands, out, i64::wrapping_mul),
        (Number::I64, Binary::Bits) => zip(cpu, operands, out, random::bits),
        (Number::I64, Binary::Fraction) => {
            zip(cpu, operands, out, |key: u64, index| random::fraction(key, index as u32));
        }
        (Number::I64, _) if function.compares() => ordered::<i64>(cpu, function, operands, out),
        (Number::I64, _) => by_definition::<i64>(function, operands, out),
    }
}

/// For rare functions whose result has their operands' type.
fn by_definition<T: Held>(function: Binary, operands: [Numbers; 2], out: &mut [u8]) {
    let out: &mut [T] = bytemuck::cast_slice_mut(out);
    let [a, b] = operands.map(Numbers::of::<T>);
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        *out = T::of(function.apply(a.scalar(), b.scalar()));
    }
}

/// The functions that only compare their operands.
fn ordered<T: Held>(cpu: &Cpu, function: Binary, operands: [Numbers; 2], out: &mut [u8]) {
    let truth = |holds: bool| if holds { 1.0_f32 } else { 0.0 };
    match function {
        Binary::AtLeast => zip(cpu, operands, out, |a: T, b| if a < b { b } else { a }),
        Binary::AtMost => zip(cpu, operands, out, |a: T, b| if a > b { b } else { a }),
        Binary::Equal => zip(cpu, operands, out, |a: T, b| truth(a == b)),
        Binary::Unequal => zip(cpu, operands, out, |a: T, b| truth(a != b)),
        Binary::Less => zip(cpu, operands, out, |a: T, b| truth(a < b)),
        Binary::LessOrEqual => zip(cpu, operands, out, |a: T, b| truth(a <= b)),
        _ => unreachable!("{function:?} is not defined on these numbers"),
    }
}

/// Of numbers of eight bytes.
pub(super) fn select([condition, yes, no]: [Numbers; 3], out: &mut [u8]) {
    let choices = condition.of::<f32>().iter().zip(yes.of::<u64>().iter().zip(no.of()));
    for (out, (&condition, (&yes, &no))) in bytemuck::cast_slice_mut(out).iter_mut().zip(choices) {
        *out = if condition != 0.0 { yes } else { no };
    }
}

pub(super) fn cast(cpu: &Cpu, dtype: DType, x: Numbers, out: &mut [u8]) {
    match (x.number, dtype) {
        (Number::F32, DType::F64) => map(cpu, x, out, |x: f32| f64::from(x)),
        (Number::F32, DType::U8) => map(cpu, x, out, |x: f32| f32::from(to_byte(x))),
        (Number::F32, DType::F16) => map_singly(x, out, |x: f32| f16::from_f32(x).to_f32()),
        (Number::F64, DType::F32) => map(cpu, x, out, |x: f64| x as f32),
        (Number::I64, DType::F32) => map_singly(x, out, |x: i64| x as f32),
        (Number::I64, DType::F64) => map_singly(x, out, |x: i64| x as f64),
        (Number::F32, _) => cast_singly::<f32>(dtype, x, out),
        (Number::F64, _) => cast_singly::<f64>(dtype, x, out),
        (Number::I64, _) => cast_singly::<i64>(dtype, x, out),
    }
}

fn cast_singly<T: Held>(dtype: DType, x: Numbers, out: &mut [u8]) {
    match Number::of(dtype) {
        Number::F32 => map_singly(x, out, |x: T| f32::of(x.scalar().cast(dtype))),
        Number::F64 | Number::I64 => map_singly(x, out, |x: T| x.scalar().cast(dtype).bits),
    }
}

/// Writes a value that varies less than `out` does at each of its indices. `out` has room for
/// [`MAX_LANES`] more numbers, which become arbitrary.
pub(super) fn spread(cpu: &Cpu, x: Numbers, varies: Varies, columns: usize, out: &mut [u8]) {
    match x.number {
        Number::F32 => {
            spread_as::<u32>(cpu, x.of(), varies, columns, bytemuck::cast_slice_mut(out))
        }
        _ => spread_as::<u64>(cpu, x.of(), varies, columns, bytemuck::cast_slice_mut(out)),
    }
}

fn spread_as<T: Pod>(cpu: &Cpu, x: &[T], varies: Varies, columns: usize, out: &mut [T]) {
    if varies == Varies::ByColumn {
        return repeat(x, out);
    }
    let run = if varies == Varies::Never { out.len() - MAX_LANES } else { columns };
    vectorised!(cpu, |_V| for (row, &x) in x.iter().enumerate() {
        // What runs over is overwritten by the next row.
        let blocks = &mut out[row * run..][..run.next_multiple_of(MAX_LANES)];
        for block in blocks.as_chunks_mut::<MAX_LANES>().0 {
            *block = [x; MAX_LANES];
        }
    });
}

/// Fills `out` with copies of `row`, the last of which may be cut short.
pub(super) fn repeat<T: Copy>(row: &[T], out: &mut [T]) {
    let mut filled = row.len();
    out[..filled].copy_from_slice(row);
    while filled < out.len() {
        let more = filled.min(out.len() - filled);
        out.copy_within(..more, filled);
        filled += more;
    }
}

/// The offsets of a tile that starts at `origin`.
pub(super) fn positions(
    cpu: &Cpu,
    origin: usize,
    steps: [usize; 2],
    columns: usize,
    out: &mut [i64],
) {
    vectorised!(cpu, |_V| for (row, out) in out.chunks_exact_mut(columns).enumerate() {
        let mut position = origin + row * steps[0];
        for out in out {
            *out = position as i64;
            position += steps[1];
        }
    });
}

/// The fractions at the offsets of a tile that starts at `origin`, with a key for each row. `out`
/// has room for [`MAX_LANES`] more, which become arbitrary.
pub(super) fn fractions(
    cpu: &Cpu,
    keys: &[u64],
    origin: usize,
    steps: [usize; 2],
    columns: usize,
    out: &mut [f32],
) {
    let is_one_run = steps[0] == columns * steps[1] && keys.iter().all(|&key| key == keys[0]);
    let run = if is_one_run { keys.len() * columns } else { columns };
    let keys = if is_one_run { &keys[..1] } else { keys };
    vectorised!(cpu, |_V| for (row, &key) in keys.iter().enumerate() {
        let out = &mut out[row * run..][..run.next_multiple_of(MAX_LANES)];
        draw(key, (origin + row * steps[0]) as u32, steps[1] as u32, out);
    });
}

/// The compiler vectorises this only while it takes its numbers by value.
#[inline(always)]
fn draw(key: u64, mut index: u32, step: u32, out: &mut [f32]) {
    for out in out {
        *out = random::fraction(key, index);
        index = index.wrapping_add(step);
    }
}
