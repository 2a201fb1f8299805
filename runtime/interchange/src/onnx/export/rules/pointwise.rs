//! Pointwise ops: each step of their expression becomes an operator or a few.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, PI};

use purine_core::{
    DType, Dim, Result, Shape, bail,
    expr::{Binary, Node, Number, Program, Unary},
};
use purine_ops::registry;

use crate::onnx::{
    export::{
        attribute::{flag, float, text},
        draft::{held, stored},
        value::Value,
        walk::Call,
    },
    proto::DataType,
};

/// Runtimes fuse these activations with their neighbours, if they come as one operator.
pub fn activation<'d>(call: &Call<'_, 'd>) -> Result<Value<'d>> {
    let [x] = call.operands();
    if let Some(slope) = call.attribute("function/leaky_relu")? {
        return Ok(x.apply("LeakyRelu", &[], &[float("alpha", slope)]));
    }
    Ok(match call.attribute::<serde_json::Value>("function")?.as_str() {
        Some("relu") => x.unary("Relu"),
        Some("relu6") => x.clip(0.0, 6.0),
        Some("gelu") => x.unary("Gelu"),
        Some("gelu_tanh") => x.apply("Gelu", &[], &[text("approximate", "tanh")]),
        Some("hardswish") => x.unary("HardSwish"),
        Some("hardsigmoid") => x.apply("HardSigmoid", &[], &[float("alpha", 1.0 / 6.0)]),
        _ => expression(call)?,
    })
}

pub fn expression<'d>(call: &Call<'_, 'd>) -> Result<Value<'d>> {
    let Some(program) = registry::expression(&call.node.op, &call.input_types()) else {
        bail!("ONNX has no such operator");
    };
    let mut values: Vec<Value> = Vec::new();
    for (id, node) in program.nodes().iter().enumerate() {
        let ty = computed_as(program.number(id));
        let value = match *node {
            Node::Operand(index, _) => call.inputs[index],
            Node::Constant(number) if number.number == Number::I64 => {
                call.draft.integer(number.bits)
            }
            Node::Constant(number) => call.draft.number(number.value(), ty),
            Node::Unary(function, x) => unary(function, values[x])?,
            Node::Binary(function, a, b) => binary(function, values[a], values[b])?,
            Node::Select(condition, yes, no) => values[condition].select(values[yes], values[no]),
            Node::Cast(dtype, x) => rounded(values[x], dtype),
            // ONNX has no way to end a run.
            Node::Require(_, x, _) => values[x],
            _ => bail!("ONNX has nothing like {node:?}"),
        };
        values.push(value.cast(ty));
    }
    let output = call.output();
    let result = values[program.result()].cast(held(output.dtype));
    let read: Vec<&Shape> = operands_read(&program).map(|index| call.input_shape(index)).collect();
    Ok(if fill(&read, &output.shape) { result } else { result.expand(&output.shape) })
}

fn computed_as(number: Number) -> DataType {
    match number {
        Number::F32 => DataType::Float,
        Number::F64 => DataType::Double,
        Number::I64 => DataType::Int64,
    }
}

/// The operands that the result is computed from, without those that are only checked.
fn operands_read(program: &Program) -> impl Iterator<Item = usize> {
    let mut read = Vec::new();
    let mut needed = vec![false; program.nodes().len()];
    needed[program.result()] = true;
    for (id, node) in program.nodes().iter().enumerate().rev() {
        match *node {
            _ if !needed[id] => {}
            Node::Operand(index, _) => read.push(index),
            Node::Require(_, x, _) => needed[x] = true,
            _ => node.arguments().into_iter().for_each(|argument| needed[argument] = true),
        }
    }
    read.into_iter()
}

/// Whether broadcasting these shapes together gives the whole one.
fn fill(parts: &[&Shape], whole: &Shape) -> bool {
    whole.iter().rev().enumerate().all(|(from_end, &dim)| {
        let mut own = parts.iter().filter_map(|part| part.iter().rev().nth(from_end));
        own.any(|&own| own == dim || own != Dim::Fixed(1))
    })
}

/// The nearest element of a type.
pub fn rounded(x: Value<'_>, dtype: DType) -> Value<'_> {
    let fits_a_byte = matches!(x.narrowest().port.ty, DataType::Bool | DataType::Uint8);
    let in_range = if dtype == DType::U8 && !fits_a_byte { x.clip(0.0, 255.0) } else { x };
    in_range.cast(stored(dtype)).cast(held(dtype))
}

fn unary(function: Unary, x: Value<'_>) -> Result<Value<'_>> {
    let operator = match function {
        Unary::Abs => "Abs",
        Unary::Sqrt => "Sqrt",
        Unary::Exp => "Exp",
        Unary::Log => "Log",
        Unary::Tanh => "Tanh",
        Unary::Sigmoid => "Sigmoid",
        Unary::Softplus => "Softplus",
        Unary::Sin => "Sin",
        Unary::Cos => "Cos",
        Unary::Tan => "Tan",
        Unary::Asin => "Asin",
        Unary::Acos => "Acos",
        Unary::Atan => "Atan",
        Unary::Sinh => "Sinh",
        Unary::Cosh => "Cosh",
        Unary::Asinh => "Asinh",
        Unary::Acosh => "Acosh",
        Unary::Atanh => "Atanh",
        Unary::Floor => "Floor",
        Unary::Ceil => "Ceil",
        Unary::Round => "Round",
        _ => return unary_by_formula(function, x),
    };
    Ok(x.unary(operator))
}

/// The functions that ONNX lacks. Those that are for small arguments keep their digits.
fn unary_by_formula(function: Unary, x: Value<'_>) -> Result<Value<'_>> {
    let is_below = |bound: f64| x.unary("Abs").compare("Less", bound);
    Ok(match function {
        Unary::Gaussian => ((x * FRAC_1_SQRT_2).unary("Erf") + 1.0) * 0.5,
        Unary::Expm1 => {
            let near_zero = (x * 0.5).unary("Sinh") * (x * 0.5).unary("Exp") * 2.0;
            is_below(0.5).select(near_zero, x.unary("Exp") - 1.0)
        }
        Unary::Log1p => {
            is_below(0.5).select((x / (x + 2.0)).unary("Atanh") * 2.0, (x + 1.0).unary("Log"))
        }
        Unary::Trunc => x.compare("Less", 0.0).select(x.unary("Ceil"), x.unary("Floor")),
        Unary::Flush => is_below(Unary::TINY).select(x.number(0.0), x),
        _ => bail!("ONNX has nothing like {function:?}"),
    })
}

/// It has the sign of `a`. ONNX's has that of `b`, or else goes through floats.
fn integer_remainder<'d>(a: Value<'d>, b: Value<'d>) -> Value<'d> {
    let floored = a.binary("Mod", b);
    let signs_differ = a.compare("Less", 0.0).compare("Xor", b.compare("Less", 0.0));
    floored.compare("Equal", 0.0).select(floored, signs_differ.select(floored - b, floored))
}

fn binary<'d>(function: Binary, a: Value<'d>, b: Value<'d>) -> Result<Value<'d>> {
    Ok(match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        // ONNX Runtime rewrites 1 / b * c as c / b, even for integers. It leaves an exact division alone.
        Binary::Div if a.port.ty == DataType::Int64 => (a - integer_remainder(a, b)) / b,
        Binary::Div => a / b,
        Binary::Rem if a.port.ty == DataType::Int64 => integer_remainder(a, b),
        Binary::Rem => a.apply("Mod", &[b], &[flag("fmod", true)]),
        Binary::Pow if a.port.ty == DataType::Int64 => integer_power(a, b),
        Binary::Pow => a.binary("Pow", b),
        Binary::Atan2 => angle(a, b),
        Binary::And => a.binary("BitwiseAnd", b),
        Binary::Or => a.binary("BitwiseOr", b),
        Binary::Xor => a.binary("BitwiseXor", b),
        Binary::ShiftLeft => is_within(b, 63.0).select(a * power_of_two(b, 63.0), 0.0),
        Binary::ShiftRight => {
            let divisor = power_of_two(b, 62.0);
            let sign = a.compare("Less", 0.0).select(a.number(-1.0), 0.0);
            is_within(b, 62.0).select((a - a.binary("Mod", divisor)) / divisor, sign)
        }
        Binary::AtLeast => a.binary("Max", b),
        Binary::AtMost => a.binary("Min", b),
        Binary::Equal => a.compare("Equal", b),
        Binary::Unequal => a.compare("Equal", b).unary("Not"),
        Binary::Less => a.compare("Less", b),
        Binary::LessOrEqual => a.compare("LessOrEqual", b),
        Binary::Bits | Binary::Fraction => bail!("ONNX has nothing like {function:?}"),
    })
}

/// Runtimes take powers in `f64`, which loses the last digits. This squares for each bit of any
/// exponent that can give a large result without overflow.
fn integer_power<'d>(base: Value<'d>, exponent: Value<'d>) -> Value<'d> {
    let mut power = base.number(1.0);
    let mut square = base;
    for bit in 0..i64::BITS.ilog2() {
        power = power * exponent.binary("BitwiseAnd", f64::from(1 << bit)).select(square, 1.0);
        square = square * square;
    }
    is_within(exponent, 63.0).select(power, base.binary("Pow", exponent))
}

fn angle<'d>(y: Value<'d>, x: Value<'d>) -> Value<'d> {
    let slope = (y / x).unary("Atan");
    let half_turn = y.compare("Less", 0.0).select(y.number(-PI), PI);
    let off_axis = x.compare("Less", 0.0).select(slope + half_turn, slope);
    x.compare("Equal", 0.0).select(y.unary("Sign") * FRAC_PI_2, off_axis)
}

/// Whether a number is from 0 to `most`.
fn is_within(x: Value<'_>, most: f64) -> Value<'_> {
    x.clip(0.0, most).compare("Equal", x)
}

/// ONNX shifts only unsigned integers, so a shift is a product or a quotient.
fn power_of_two(shift: Value<'_>, most: f64) -> Value<'_> {
    let powers: Vec<i64> = (0..i64::BITS).map(|bits| 1 << bits).collect();
    shift.draft.integers(&powers).gather(0, shift.clip(0.0, most))
}
