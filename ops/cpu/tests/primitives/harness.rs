//! Runs one primitive on blobs of its own.

use std::{ops::Range, sync::LazyLock};

use half::{bf16, f16};
use purine_core::{
    BlobType, DType, Result,
    expr::{Number, Scalar},
    primitive::{Backend, Call, Primitive},
};
use purine_cpu::{Cpu, Host, Io, Isa, Pool};

/// For each instruction set, devices of one, two and three threads.
pub static CPUS: LazyLock<Vec<[Cpu; 3]>> = LazyLock::new(|| {
    let devices = |isa| [1, 2, 3].map(|threads| Cpu::new(Pool::with_caller(threads).unwrap(), isa));
    Isa::available().into_iter().map(devices).collect()
});

/// Aligned elements of any type.
#[derive(Clone, Debug, PartialEq)]
pub struct Blob {
    pub dtype: DType,
    len: usize,
    words: Vec<u64>,
}

impl Blob {
    pub fn new(dtype: DType, values: &[Scalar]) -> Self {
        let mut blob = Self::garbage(dtype, values.len());
        for (bytes, scalar) in blob.bytes_mut().chunks_mut(dtype.size()).zip(values) {
            let narrow = scalar.value() as f32;
            let bits = match dtype {
                DType::F32 => narrow.to_bits().into(),
                DType::F16 => f16::from_f32(narrow).to_bits().into(),
                DType::BF16 => bf16::from_f32(narrow).to_bits().into(),
                DType::U8 => (narrow as u8).into(),
                _ => scalar.bits,
            };
            bytes.copy_from_slice(&bits.to_le_bytes()[..dtype.size()]);
        }
        blob
    }

    pub fn floats(values: &[f32]) -> Self {
        let mut blob = Self::garbage(DType::F32, values.len());
        blob.bytes_mut().copy_from_slice(bytemuck::cast_slice(values));
        blob
    }

    /// The nearest floats of a type.
    pub fn rounded(dtype: DType, values: &[f32]) -> Self {
        let scalars: Vec<_> = values.iter().map(|&x| Scalar::new(Number::F32, x.into())).collect();
        Self::new(dtype, &scalars)
    }

    pub fn integers(values: &[i64]) -> Self {
        Self::new(
            DType::I64,
            &values.iter().map(|&value| Scalar::integer(value)).collect::<Vec<_>>(),
        )
    }

    /// As floats it is all NaN.
    pub fn garbage(dtype: DType, len: usize) -> Self {
        Self { dtype, len, words: vec![u64::MAX; (len * dtype.size()).div_ceil(8)] }
    }

    pub fn ty(&self) -> BlobType {
        BlobType::new(self.dtype, [self.len])
    }

    /// The same bytes as another type of the same size.
    pub fn retyped(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub fn as_slice<T: bytemuck::Pod>(&self) -> &[T] {
        bytemuck::cast_slice(
            &bytemuck::cast_slice::<_, u8>(&self.words)[..self.len * self.dtype.size()],
        )
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len * self.dtype.size()]
    }

    pub fn scalars(&self) -> Vec<Scalar> {
        let number = Number::of(self.dtype);
        let scalar = |at: usize| match self.dtype {
            DType::F32 => Scalar::new(number, self.as_slice::<f32>()[at].into()),
            DType::F16 => Scalar::new(number, f16::from_bits(self.as_slice()[at]).into()),
            DType::BF16 => Scalar::new(number, bf16::from_bits(self.as_slice()[at]).into()),
            DType::U8 => Scalar::new(number, self.as_slice::<u8>()[at].into()),
            _ => Scalar { number, bits: self.as_slice()[at] },
        };
        (0..self.len).map(scalar).collect()
    }
}

/// A primitive with its operands.
#[derive(Clone)]
pub struct Case {
    pub primitive: Primitive,
    pub inputs: Vec<Blob>,
    /// What the outputs hold beforehand, unless they overwrite an input.
    pub outputs: Vec<Blob>,
    pub overwritten_by: Vec<Option<usize>>,
    pub samples: Range<usize>,
    /// The batch that it is prepared for.
    pub batch: usize,
}

impl Case {
    pub fn new(work: purine_core::primitive::Work, inputs: Vec<Blob>, outputs: Vec<Blob>) -> Self {
        let primitive = Primitive::new(work, outputs.iter().map(Blob::ty).collect());
        Self {
            primitive,
            overwritten_by: vec![None; inputs.len()],
            inputs,
            outputs,
            samples: 0..1,
            batch: 1,
        }
    }

    pub fn run(&self, cpu: &Cpu) -> Result<Vec<Blob>> {
        let call = Call {
            inputs: self.inputs.iter().map(Blob::ty).collect(),
            overwritten_by: self.overwritten_by.clone(),
            batch: self.batch,
        };
        let kernel = Host { threads: cpu.pool.threads() }.prepare(&self.primitive, &call)?;
        let mut outputs = self.outputs.clone();
        let mut inputs = Vec::new();
        for (input, overwritten_by) in self.inputs.iter().zip(&self.overwritten_by) {
            if let &Some(output) = overwritten_by {
                outputs[output] = input.clone().retyped(outputs[output].dtype);
            }
            inputs.push(if overwritten_by.is_some() { &[] } else { input.as_slice() });
        }
        let mut scratch = Blob::garbage(DType::U8, kernel.scratch_bytes());
        kernel.run(&mut Io {
            cpu,
            samples: self.samples.clone(),
            inputs: inputs.into(),
            outputs: outputs.iter_mut().map(Blob::bytes_mut).collect(),
            scratch: scratch.bytes_mut(),
        })?;
        Ok(outputs)
    }

    /// The results on each instruction set, which must not depend on the threads.
    pub fn run_everywhere(&self, label: &str) -> Vec<Vec<Blob>> {
        let on_one_set = |[first, others @ ..]: &[Cpu; 3]| {
            let results = self.run(first).unwrap();
            let agree = others.iter().all(|cpu| self.run(cpu).unwrap() == results);
            assert!(agree, "{label}: the threads change the results on {}", first.isa());
            results
        };
        CPUS.iter().map(on_one_set).collect()
    }
}

/// The same as [`random_floats`], but numbers that a type has.
pub fn random_floats_of(dtype: DType, rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    let scalars = Blob::rounded(dtype, &random_floats(rng, len)).scalars();
    scalars.into_iter().map(|scalar| scalar.value() as f32).collect()
}

/// Uniform from −1 to 1.
pub fn random_floats(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

/// Whether two numbers are the same, or differ by a fraction of the expected one, or of one.
pub fn is_close(got: f64, expected: f64, tolerance: f64) -> bool {
    got == expected
        || got.is_nan() && expected.is_nan()
        || expected.is_finite() && (got - expected).abs() <= tolerance * expected.abs().max(1.0)
}

#[track_caller]
pub fn assert_close(got: &Blob, expected: &[f64], tolerance: f64, label: &str) {
    let got = got.scalars();
    assert_eq!(got.len(), expected.len(), "{label}");
    for (at, (got, &expected)) in got.iter().zip(expected).enumerate() {
        assert!(
            is_close(got.value(), expected, tolerance),
            "{label}: {} at {at}, not {expected}",
            got.value()
        );
    }
}
