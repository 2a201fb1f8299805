//! The interpreter of `f32` arithmetic: a machine with one accumulator, which is a strip of eight
//! vectors in registers. Choosing an instruction takes a few cycles, which the eight then hide; and
//! a chain of nodes stores nothing until its end.

// Indices, not iterators: the loops must unroll fully for the accumulator to stay in registers.
#![allow(clippy::needless_range_loop)]

use std::{
    hint::black_box,
    slice::{from_raw_parts, from_raw_parts_mut},
};

use half::bf16;
use purine_core::expr::Unary;

use super::known::Known;
use crate::{
    Cpu,
    simd::{MAX_LANES, Vector, math, prefetch},
};

/// The vectors in a strip: half of AVX2's registers.
const VECTORS: usize = 8;
/// The most floats in a strip.
pub(super) const MAX_STRIP: usize = VECTORS * MAX_LANES;

/// The floats in a cache line.
pub(super) const LINE_FLOATS: usize = 16;
/// How many floats ahead a blob is fetched. One load serves every operand in turn, so the processor
/// sees no stride in it.
pub(super) const LEAD: usize = 2048;

/// What becomes of the accumulator `a`, given the operands `x` and `y`. A truth is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Code {
    /// It stays.
    Keep,
    /// x.
    Load,
    /// It stays, and is written to x.
    Save,
    /// It stays, and is added to x.
    AddTo,
    Add,
    Sub,
    /// x − a.
    SubFrom,
    Mul,
    Div,
    /// x / a.
    DivInto,
    AtLeast,
    AtMost,
    Equal,
    Unequal,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// y + a·x.
    MulAdd,
    /// y − a·x.
    MulSubFrom,
    /// a + x·y.
    AddProduct,
    /// a − x·y.
    SubProduct,
    /// x where a is true, and y elsewhere.
    Choose,
    /// a where x is true, and y elsewhere.
    KeepIf,
    /// y where x is true, and a elsewhere.
    ReplaceIf,
    /// a where x < y, and zero elsewhere.
    GateLess,
    /// a where x ≤ y, and zero elsewhere.
    GateLessOrEqual,
    Square,
    Abs,
    Sqrt,
    Flush,
    /// The nearest number that `bf16` has.
    Round,
    Exp,
    Log,
    Tanh,
    Sigmoid,
    Softplus,
    Gaussian,
}

impl Code {
    /// Whether it takes a dozen operations or more.
    pub fn is_long(self) -> bool {
        use Code::{Exp, Gaussian, Log, Sigmoid, Softplus, Tanh};
        matches!(self, Exp | Log | Tanh | Sigmoid | Softplus | Gaussian)
    }
}

/// How an operand's address follows the strip. The last two are single numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Walk {
    /// Through a tile.
    Tile,
    /// Through a tile of `bf16`. Only moves walk so, and what is saved has been rounded.
    HalfTile,
    /// Round and round a period of columns.
    Period,
    /// Not at all: it is one strip long.
    Temporary,
    /// From row to row.
    Row,
    /// Not at all.
    #[default]
    Uniform,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Operand {
    /// The index of its address.
    pub value: u32,
    pub walk: Walk,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Instruction {
    pub code: Code,
    pub x: Operand,
    pub y: Operand,
}

impl Operand {
    fn is_single(self) -> bool {
        self.walk >= Walk::Row
    }
}

/// One number for a code and the kinds of its operands, so that one jump finds the arithmetic.
const fn opcode(code: Code, x_is_single: bool, y_is_single: bool) -> u8 {
    4 * code as u8 + 2 * x_is_single as u8 + y_is_single as u8
}

/// An instruction, and the moves that follow it. The branch around a move costs less than choosing
/// another instruction does.
#[derive(Clone, Copy)]
struct Bundle {
    opcode: u8,
    x: Operand,
    y: Operand,
    has_moves: bool,
    /// The operands of [`Code::Save`], [`Code::AddTo`] and [`Code::Load`], in this order.
    moves: [Option<Operand>; 3],
    /// Whether its save goes past the caches.
    bypasses: bool,
}

impl Bundle {
    fn new(Instruction { code, x, y }: Instruction) -> Self {
        let opcode = opcode(code, x.is_single(), y.is_single());
        Self { opcode, x, y, has_moves: false, moves: [None; 3], bypasses: false }
    }
}

/// Instructions, ready to run.
pub(super) struct Routine {
    /// What the accumulator starts as.
    first: Option<Operand>,
    bundles: Vec<Bundle>,
    /// The values that lie in blobs and are fetched ahead of their use.
    streams: Vec<Operand>,
    known: Option<Known>,
}

impl Routine {
    /// What is saved to the `bypassing` values goes past the caches.
    pub fn new(instructions: &[Instruction], streams: Vec<Operand>, bypassing: &[u32]) -> Self {
        let known = Known::find(instructions, bypassing);
        let mut routine = Self { first: None, bundles: Vec::new(), streams, known };
        for (index, &instruction @ Instruction { code, x, .. }) in instructions.iter().enumerate() {
            let place = [Code::Save, Code::AddTo, Code::Load].iter().position(|&own| own == code);
            match place.filter(|_| !x.is_single()) {
                None => routine.bundles.push(Bundle::new(instruction)),
                Some(_) if index == 0 && code == Code::Load => routine.first = Some(x),
                Some(place) => routine.add_move(place, x),
            }
        }
        for bundle in &mut routine.bundles {
            bundle.bypasses = bundle.moves[0].is_some_and(|save| bypassing.contains(&save.value));
        }
        routine
    }

    fn add_move(&mut self, place: usize, operand: Operand) {
        let is_taken = |last: &Bundle| last.moves[place..].iter().any(Option::is_some);
        if self.bundles.last().is_none_or(is_taken) {
            let unused = Operand::default();
            self.bundles.push(Bundle::new(Instruction { code: Code::Keep, x: unused, y: unused }));
        }
        let last = self.bundles.last_mut().expect("there is one by now");
        last.has_moves = true;
        last.moves[place] = Some(operand);
    }

    /// Runs on `rows` runs of `len` elements, which follow each other in a tile.
    ///
    /// # Safety
    /// Each operand must have an address, with as many floats as its walk covers. Those that are
    /// written must not be in use elsewhere.
    #[inline(never)]
    pub unsafe fn run(
        &self,
        cpu: &Cpu,
        addresses: &[*mut u8],
        [rows, len]: [usize; 2],
        period: usize,
    ) {
        // SAFETY: the caller's promise.
        vectorised!(cpu, |V| unsafe { self.run_as::<V>(addresses, rows, len, period) });
    }

    #[inline(always)]
    unsafe fn run_as<V: Vector>(
        &self,
        addresses: &[*mut u8],
        rows: usize,
        len: usize,
        period: usize,
    ) {
        let mut offsets = [0; 6];
        for row in 0..rows {
            offsets[Walk::Row as usize] = row * size_of::<f32>();
            let [done, mut phase] = match &self.known {
                // SAFETY: the caller's promise.
                Some(known) if row == 0 => unsafe { known.run::<V>(addresses, len, period) },
                _ => [0, 0],
            };
            let mut at = row * len + done;
            let end = (row + 1) * len;
            macro_rules! strip {
                ($vectors:expr) => {{
                    offsets[Walk::Tile as usize] = at * size_of::<f32>();
                    offsets[Walk::HalfTile as usize] = at * size_of::<bf16>();
                    offsets[Walk::Period as usize] = phase * size_of::<f32>();
                    let strip = Strip { addresses, offsets: &offsets, left: end - at };
                    // SAFETY: the caller's promise, and no strip goes past the end of its run.
                    unsafe { strip.run::<V, { $vectors }>(self) };
                    at += $vectors * V::LANES;
                    phase += $vectors * V::LANES;
                    if phase >= period {
                        phase -= period;
                    }
                }};
            }
            while at + VECTORS * V::LANES <= end {
                strip!(VECTORS);
            }
            if at + VECTORS / 2 * V::LANES <= end {
                strip!(VECTORS / 2);
            }
            while at < end {
                strip!(1);
            }
        }
    }
}

struct Strip<'a> {
    addresses: &'a [*mut u8],
    /// For each walk, how many bytes it has come.
    offsets: &'a [usize; 6],
    /// The elements from here to the end of the run.
    left: usize,
}

/// All of these need what [`Routine::run`] does. Only a strip of one vector may be partly filled.
impl Strip<'_> {
    #[inline(always)]
    unsafe fn address(&self, operand: Operand) -> *mut f32 {
        // SAFETY: each operand has an address.
        let start = unsafe { *self.addresses.get_unchecked(operand.value as usize) };
        start.wrapping_add(self.offsets[operand.walk as usize]).cast()
    }

    #[inline(always)]
    unsafe fn read<V: Vector, const N: usize>(&self, from: *const f32, vector: usize) -> V {
        // SAFETY: the operand has the elements that are left, which fill any strip of several vectors.
        unsafe {
            if N == 1 && self.left < V::LANES {
                return V::load_short(from_raw_parts(from, self.left));
            }
            V::read(from.add(vector * V::LANES))
        }
    }

    #[inline(always)]
    unsafe fn write<V: Vector, const N: usize>(&self, value: V, to: *mut f32, vector: usize) {
        // SAFETY: as for reading, and the elements are this strip's alone.
        unsafe {
            if N == 1 && self.left < V::LANES {
                return value.store_short(from_raw_parts_mut(to, self.left));
            }
            value.write(to.add(vector * V::LANES));
        }
    }

    /// One vector's elements of an operand of `bf16`.
    #[inline(always)]
    fn halves<V: Vector, const N: usize>(&self, start: *mut f32, vector: usize) -> *mut [bf16] {
        let lanes = if N == 1 { self.left.min(V::LANES) } else { V::LANES };
        std::ptr::slice_from_raw_parts_mut(
            start.cast::<bf16>().wrapping_add(vector * V::LANES),
            lanes,
        )
    }

    #[inline(always)]
    unsafe fn run<V: Vector, const N: usize>(&self, routine: &Routine) {
        let mut accumulator = [V::zero(); N];
        // SAFETY: the caller's promise.
        unsafe {
            for &operand in &routine.streams {
                let ahead = self.address(operand).wrapping_add(LEAD);
                let lines = N * V::LANES / LINE_FLOATS;
                let fetch = |line: usize| prefetch(ahead.wrapping_add(line * LINE_FLOATS));
                (0..lines / 2).for_each(fetch);
                if operand.walk == Walk::Tile {
                    (lines / 2..lines).for_each(fetch);
                }
            }
            if let Some(first) = routine.first {
                accumulator = self.load(first);
            }
            for bundle in &routine.bundles {
                self.compute(bundle, &mut accumulator);
                if !bundle.has_moves {
                    continue;
                }
                let [save, add_to, load] = &bundle.moves;
                if let Some(operand) = *save {
                    let to = self.address(operand);
                    if operand.walk == Walk::HalfTile {
                        for i in 0..N {
                            accumulator[i].store_bf16(&mut *self.halves::<V, N>(to, i));
                        }
                    } else if N > 1 && bundle.bypasses && to.addr().is_multiple_of(LINE_FLOATS * 4)
                    {
                        for i in 0..N {
                            accumulator[i].stream(to.add(i * V::LANES));
                        }
                    } else {
                        for i in 0..N {
                            self.write::<V, N>(accumulator[i], to, i);
                        }
                    }
                }
                if let Some(operand) = *add_to {
                    let to = self.address(operand);
                    for i in 0..N {
                        self.write::<V, N>(accumulator[i] + self.read::<V, N>(to, i), to, i);
                    }
                }
                if let Some(operand) = *load {
                    accumulator = self.load(operand);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn load<V: Vector, const N: usize>(&self, operand: Operand) -> [V; N] {
        let mut loaded = [V::zero(); N];
        // SAFETY: the caller's promise.
        unsafe {
            let from = self.address(operand);
            if operand.walk == Walk::HalfTile {
                for i in 0..N {
                    loaded[i] = V::load_bf16(&*self.halves::<V, N>(from, i));
                }
            } else {
                for i in 0..N {
                    loaded[i] = self.read::<V, N>(from, i);
                }
            }
        }
        loaded
    }

    #[inline(always)]
    unsafe fn compute<V: Vector, const N: usize>(&self, bundle: &Bundle, accumulator: &mut [V; N]) {
        let zero = V::zero();
        let one = V::splat(1.0);
        let chosen = bundle.opcode;
        // The arithmetic for one opcode. The compiler makes one table of all their tests.
        macro_rules! case {
            ($code:ident, [$x_is_single:expr, $y_is_single:expr], |$a:pat_param $(, $name:ident: $field:ident $is_single:literal)*| $new:expr) => {
                if chosen == const { opcode(Code::$code, $x_is_single, $y_is_single) } {
                    $(let from = self.address(bundle.$field);
                    let $name = (from, if $is_single { V::splat(*from) } else { zero });)*
                    for i in 0..N {
                        let $a = accumulator[i];
                        $(let $name = if $is_single { $name.1 } else { self.read::<V, N>($name.0, i) };)*
                        accumulator[i] = $new;
                    }
                    return;
                }
            };
        }
        // An operand that a code lacks counts as single.
        macro_rules! code {
            ($code:ident, |$a:pat_param| $new:expr) => {
                case!($code, [true, true], |$a| $new);
            };
            ($code:ident, |$a:pat_param, $x:ident| $new:expr) => {
                case!($code, [false, true], |$a, $x: x false| $new);
                case!($code, [true, true], |$a, $x: x true| $new);
            };
            ($code:ident, |$a:pat_param, $x:ident, $y:ident| $new:expr) => {
                case!($code, [false, false], |$a, $x: x false, $y: y false| $new);
                case!($code, [false, true], |$a, $x: x false, $y: y true| $new);
                case!($code, [true, false], |$a, $x: x true, $y: y false| $new);
                case!($code, [true, true], |$a, $x: x true, $y: y true| $new);
            };
        }
        // A long function goes through memory that the compiler cannot see into. Otherwise it finds
        // too few registers, and keeps part of the accumulator in memory for every other code too.
        macro_rules! long_code {
            ($code:ident, |$a:ident| $new:expr) => {
                if chosen == const { opcode(Code::$code, true, true) } {
                    let mut copy = [zero; N];
                    for i in 0..N {
                        copy[i] = accumulator[i];
                    }
                    for value in black_box(&mut copy[..]) {
                        let $a = *value;
                        *value = $new;
                    }
                    for i in 0..N {
                        accumulator[i] = copy[i];
                    }
                    return;
                }
            };
        }
        // SAFETY: the caller's promise covers each operand that a code uses.
        unsafe {
            code!(Load, |_, x| x);
            code!(Add, |a, x| a + x);
            code!(Sub, |a, x| a - x);
            code!(SubFrom, |a, x| x - a);
            code!(Mul, |a, x| a * x);
            code!(Div, |a, x| a / x);
            code!(DivInto, |a, x| x / a);
            code!(AtLeast, |a, x| a.at_least(x));
            code!(AtMost, |a, x| a.at_most(x));
            code!(Equal, |a, x| one.kept(a.equal(x)));
            code!(Unequal, |a, x| one.dropped(a.equal(x)));
            code!(Less, |a, x| one.kept(x.greater(a)));
            code!(LessOrEqual, |a, x| one.kept(x.greater_or_equal(a)));
            code!(Greater, |a, x| one.kept(a.greater(x)));
            code!(GreaterOrEqual, |a, x| one.kept(a.greater_or_equal(x)));
            code!(MulAdd, |a, x, y| a.mul_add(x, y));
            code!(MulSubFrom, |a, x, y| a.mul_add(x * V::splat(-1.0), y));
            code!(AddProduct, |a, x, y| x.mul_add(y, a));
            code!(SubProduct, |a, x, y| x.mul_add(y * V::splat(-1.0), a));
            code!(Choose, |a, x, y| V::select(a.equal(zero), y, x));
            code!(KeepIf, |a, x, y| V::select(x.equal(zero), y, a));
            code!(ReplaceIf, |a, x, y| V::select(x.equal(zero), a, y));
            code!(GateLess, |a, x, y| a.kept(y.greater(x)));
            code!(GateLessOrEqual, |a, x, y| a.kept(y.greater_or_equal(x)));
            code!(Square, |a| a * a);
            code!(Abs, |a| a.abs());
            code!(Sqrt, |a| a.sqrt());
            code!(Flush, |a| a.dropped(V::splat(Unary::TINY as f32).greater(a.abs())));
            code!(Round, |a| a.rounded());
            long_code!(Exp, |a| math::exp(a));
            long_code!(Log, |a| math::ln(a));
            long_code!(Tanh, |a| math::tanh(a));
            long_code!(Sigmoid, |a| math::sigmoid(a));
            long_code!(Softplus, |a| math::softplus(a));
            long_code!(Gaussian, |a| math::gaussian(a).0);
        }
        debug_assert_eq!(chosen, opcode(Code::Keep, true, true), "the other codes are moves");
    }
}
