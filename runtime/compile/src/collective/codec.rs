//! Fewer bytes on the wire. A coded message is one `f32`, the unit, and then each value as a multiple
//! of it: in half precision, or in two bits.

use half::{bf16, f16, slice::HalfFloatSliceExt};
use purine_core::{
    Backward, Batching, BlobId, BlobType, DType, Graph, Init, Op, Result, Site, State, Update,
    arity, bail,
};
use purine_ops::{Compute, Kernel, Signature, reference::Array};
use serde::{Deserialize, Serialize};

const HEADER: usize = size_of::<f32>();
/// Values are scaled in pieces of this many, on the stack.
const PIECE: usize = 512;

/// A format for `f32` values on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    /// Half precision, with a unit that suits the largest value.
    F16,
    /// The upper half of each `f32`, rounded.
    Bf16,
    /// The sender's threshold is the unit.
    TwoBit(f32),
}

impl Code {
    /// The size of the message for `len` values.
    pub fn bytes(self, len: usize) -> usize {
        HEADER + if let Self::TwoBit(_) = self { len.div_ceil(4) } else { 2 * len }
    }

    /// Codes `values`. Two-bit coding takes them together with `residual`, and leaves there what it
    /// did not send.
    pub fn encode(self, values: &[f32], residual: &mut [f32], out: &mut [u8]) {
        let (header, body) = out.split_at_mut(HEADER);
        let unit = match self {
            Self::F16 => {
                // The largest value lands near 2^14: nothing overflows, and small gradients survive.
                let largest = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
                let unit = f32::from_bits((largest >> 23).saturating_sub(14).max(1) << 23);
                let (halves, inverse) = (bytemuck::cast_slice_mut::<_, f16>(body), 1.0 / unit);
                for (to, from) in halves.chunks_mut(PIECE).zip(values.chunks(PIECE)) {
                    let scaled = &mut [0.0; PIECE][..from.len()];
                    scaled.iter_mut().zip(from).for_each(|(to, from)| *to = from * inverse);
                    to.convert_from_f32_slice(scaled);
                }
                unit
            }
            Self::Bf16 => {
                bytemuck::cast_slice_mut::<_, bf16>(body).convert_from_f32_slice(values);
                1.0
            }
            Self::TwoBit(threshold) => {
                let fours = values.chunks(4).zip(residual.chunks_mut(4));
                for (byte, (values, residual)) in body.iter_mut().zip(fours) {
                    *byte = 0;
                    for (index, (value, owed)) in values.iter().zip(residual).enumerate() {
                        *owed += value;
                        let (up, down) = (*owed >= threshold, *owed <= -threshold);
                        *owed -= threshold * (f32::from(up) - f32::from(down));
                        // Both bits together stand for NaN, which must not be lost on the way.
                        let lost = 3 * u8::from(!owed.is_finite());
                        *byte |= (u8::from(up) | u8::from(down) << 1 | lost) << (2 * index);
                    }
                }
                threshold
            }
        };
        header.copy_from_slice(&unit.to_le_bytes());
    }

    /// The values of a message.
    pub fn decode(self, message: &[u8], out: &mut [f32]) {
        let (header, body) = message.split_at(HEADER);
        let unit: f32 = bytemuck::pod_read_unaligned(header);
        match self {
            Self::F16 => {
                bytemuck::cast_slice::<_, f16>(body).convert_to_f32_slice(out);
                out.iter_mut().for_each(|value| *value *= unit);
            }
            Self::Bf16 => bytemuck::cast_slice::<_, bf16>(body).convert_to_f32_slice(out),
            Self::TwoBit(_) => {
                let levels = [0.0, unit, -unit, f32::NAN];
                for (four, byte) in out.chunks_mut(4).zip(body) {
                    for (index, value) in four.iter_mut().enumerate() {
                        *value = levels[usize::from(byte >> (2 * index) & 3)];
                    }
                }
            }
        }
    }

    /// Makes values what they would be after a trip over the wire.
    pub fn round(self, values: &mut [f32]) {
        let mut words = vec![0u32; self.bytes(values.len()).div_ceil(4)];
        let message = &mut bytemuck::cast_slice_mut(&mut words)[..self.bytes(values.len())];
        self.encode(values, &mut vec![0.0; values.len()], message);
        self.decode(message, values);
    }
}

/// The type of the message for `len` values.
pub fn message_type(code: Option<Code>, len: usize) -> BlobType {
    code.map_or(BlobType::f32([len]), |code| BlobType::new(DType::U8, [code.bytes(len)]))
}

/// The message for a vector. If the code has a residual, that is a new state of this name.
pub fn encode(
    graph: &mut Graph,
    code: Option<Code>,
    values: BlobId,
    residual: &str,
    site: &Site,
) -> Result<BlobId> {
    let Some(code) = code else { return Ok(values) };
    let Code::TwoBit(_) = code else { return graph.apply(Encode { code }, &[values], site) };
    let state = State { name: residual.into(), init: Init::ZEROS, trainable: false };
    let state = graph.state(state, graph[values].ty.clone(), site.place)?;
    let outputs = graph.apply_many(Encode { code }, &[state, values], site)?;
    graph.add_update(Update { state, next: outputs[0], required: true })?;
    Ok(outputs[1])
}

/// The `len` values of a message.
pub fn decode(
    graph: &mut Graph,
    code: Option<Code>,
    message: BlobId,
    len: usize,
    site: &Site,
) -> Result<BlobId> {
    code.map_or(Ok(message), |code| graph.apply(Decode { code, len }, &[message], site))
}

/// Inputs: the residual if the code has one, and the values. Outputs: the next residual, and the message.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Encode {
    code: Code,
}

impl Op for Encode {
    const NAME: &'static str = "encode";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let Some((residual, [values])) = inputs.split_at_checked(self.in_place()) else {
            bail!("it takes {} inputs, not {}", self.in_place() + 1, inputs.len());
        };
        let len = values.shape.elements(0)?;
        inputs.iter().try_for_each(|input| input.expect("each input", &BlobType::f32([len])))?;
        Ok([residual, &[message_type(Some(self.code), len)]].concat())
    }

    fn gradient(&self, backward: &mut Backward) -> Result<()> {
        backward.undefined()
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Mixes
    }
}

impl Compute for Encode {
    // The format's bits are its definition, so the tests check the round trip against formulas.
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let narrow = |array: &Array| array.values.iter().map(|&v| v as f32).collect::<Vec<_>>();
        let (mut residual, last) = (narrow(&inputs[0]), self.in_place());
        let mut words = vec![0u32; outputs[last].values.len().div_ceil(4)];
        let message = &mut bytemuck::cast_slice_mut(&mut words)[..outputs[last].values.len()];
        self.code.encode(&narrow(&inputs[last]), &mut residual, message);
        outputs[..last].iter_mut().for_each(|next| next.fill(|i| residual[i].into()));
        outputs[last].fill(|i| message[i].into());
    }

    fn cpu(&self, _: &Signature) -> Result<Kernel> {
        let (code, last) = (self.code, self.in_place());
        Kernel::new(move |io| {
            let residual = if last == 1 { io.output(0) } else { &mut [] };
            code.encode(io.input(last), residual, io.output(last));
        })
    }

    fn in_place(&self) -> usize {
        matches!(self.code, Code::TwoBit(_)).into()
    }
}

/// Input: a message. Output: its values.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Decode {
    code: Code,
    len: usize,
}

impl Op for Decode {
    const NAME: &'static str = "decode";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let values = BlobType::f32([self.len]);
        let expected = message_type(Some(self.code), values.shape.elements(0)?);
        arity::<1>(inputs)?[0].expect("the message", &expected).map(|()| vec![values])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<()> {
        backward.undefined()
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Mixes
    }
}

impl Compute for Decode {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let Ok(message) = inputs[0].to_tensor(DType::U8) else { return };
        let mut values = vec![0.0; self.len];
        self.code.decode(message.bytes(), &mut values);
        outputs[0].fill(|i| values[i].into());
    }

    fn cpu(&self, _: &Signature) -> Result<Kernel> {
        let code = self.code;
        Kernel::new(move |io| code.decode(io.input(0), io.output(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_precision_keeps_its_relative_error_at_any_scale() {
        for (code, tolerance) in [(Code::F16, 0.5f32.powi(11)), (Code::Bf16, 0.5f32.powi(8))] {
            for scale in [1e-30, 1e-9, 1.0, 3e4, 1e9, 1e35] {
                let exact: Vec<f32> = (0..1031).map(|i| scale * (i as f32 - 500.3)).collect();
                let mut sent = exact.clone();
                code.round(&mut sent);
                assert!(exact.iter().zip(&sent).all(|(a, b)| (a - b).abs() <= tolerance * a.abs()));
                assert!(sent != exact, "nothing was rounded");
            }
        }
    }

    #[test]
    fn two_bits_send_the_threshold_once_enough_is_owed() {
        let (code, mut residual) = (Code::TwoBit(0.5), [0.0; 5]);
        let sent = [0.4, 0.1, 0.2, 0.3].map(|value| {
            let (mut message, mut out) = ([0; HEADER + 2], [9.0; 5]);
            code.encode(&[0.0, -value, 0.0, 0.0, value], &mut residual, &mut message);
            code.decode(&message, &mut out);
            assert_eq!(out[..4], [0.0, -out[4], 0.0, 0.0]);
            out[4]
        });
        assert_eq!(sent, [0.0, 0.5, 0.0, 0.5]);
    }

    #[test]
    fn no_code_hides_a_value_that_is_not_finite() {
        for code in [Code::F16, Code::Bf16, Code::TwoBit(0.5)] {
            let mut values = [f32::NAN, f32::INFINITY, 0.0];
            code.round(&mut values);
            assert_eq!(values.map(f32::is_finite), [false, false, true]);
        }
    }
}
