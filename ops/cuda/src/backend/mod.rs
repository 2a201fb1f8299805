//! The [`Backend`] for NVIDIA GPUs: which kernels run each primitive.

mod attention;
mod concat;
pub(crate) mod epilogue;
pub(crate) mod flash;
mod kernel;
mod lines;
mod movement;
mod picking;
mod pooling;
mod products;
mod recurrence;
mod scatter;

pub use kernel::Kernel;
pub(crate) use kernel::{Io, Refusal};
use purine_core::{
    BlobType, DType, Error, Extent, Result, ensure,
    primitive::{Backend, Call, Epilogue, Loop, Pool, PoolPass, Primitive, Work},
};

use crate::{
    Function, Gpu, MAX_ELEMENTS, Math, conv, loops,
    sources::{KernelFile, Module, SIZES},
};

/// A GPU, and what its libraries may do.
#[derive(Clone, Copy)]
pub struct Device {
    /// The GPU.
    pub gpu: &'static Gpu,
    /// What cuBLAS and cuDNN may do.
    pub math: Math,
}

impl Backend for Device {
    type Kernel = Kernel;

    fn supports(primitive: &Primitive) -> bool {
        if let Work::Product(product) = &primitive.work {
            return products::supports(product, primitive.epilogue);
        }
        if let Work::Convolution(convolution) = &primitive.work {
            return conv::supports(convolution.pass, primitive.epilogue);
        }
        let bare = primitive.epilogue == Epilogue::default();
        bare && match &primitive.work {
            Work::Loop(body) => loops::supports(body),
            Work::Loops(bodies) => loops::many::supports(bodies),
            _ => true,
        }
    }

    fn prepare(&self, primitive: &Primitive, call: &Call) -> Result<Kernel> {
        if !Self::supports(primitive) {
            return Err(Error::failed(format_args!("GPUs cannot run this {}", primitive.name())));
        }
        let Self { gpu, math } = *self;
        let on = &Setup {
            gpu,
            math,
            inputs: &call.inputs,
            outputs: &primitive.outputs,
            overwritten_by: &call.overwritten_by,
            batch: call.batch,
        };
        let takes_any_size = matches!(primitive.work, Work::Loop(_) | Work::Product(_));
        for ty in on.inputs.iter().chain(on.outputs) {
            ensure!(
                ty.shape.elements(on.batch)? <= MAX_ELEMENTS || takes_any_size,
                "{ty} is too large for a GPU, where each blob of this {} has under 2^31 elements. \
                 Try a smaller batch",
                primitive.name()
            );
            if ty.dtype == DType::BF16 {
                gpu.require_bf16()?;
            }
        }
        match &primitive.work {
            Work::Loop(body) => loops::prepare(body, on),
            Work::Loops(bodies) => loops::many::prepare(bodies, on),
            Work::Product(product) => products::multiply(*product, primitive, on),
            Work::Convolution(convolution) => conv::prepare(*convolution, primitive, on),
            Work::Attention(attention) => flash::prepare(attention, primitive, on),
            Work::Recurrence(pass) => recurrence::prepare(*pass, on),
            Work::Pool(pool) => pooling::prepare(*pool, on),
            Work::Resample(resample) => movement::resample(resample, on),
            Work::Gather(picking) => picking::gather(*picking, on),
            Work::Scatter(picking) => scatter::prepare(*picking, on),
            Work::ScatterIntegers(picking, fold) => picking::scatter_integers(*picking, *fold, on),
            Work::Sort(sort) => lines::sort(*sort, on),
            Work::Scan(scan) => lines::scan(*scan, on),
            Work::Concat(runs) => concat::prepare(runs, on),
            Work::Pack(_) => Err(Error::failed("only a CPU packs its weights")),
            Work::Unpack(unpack) => movement::unpack(unpack, on),
        }
    }
}

/// The most kernels and fills that a primitive queues in a step. A product or a convolution counts as
/// one with its epilogue, whatever its library or its trial makes of it. This needs no GPU.
pub fn launches(primitive: &Primitive) -> usize {
    match &primitive.work {
        Work::Loops(bodies) => loops::many::launches(bodies),
        Work::Attention(attention) => flash::launches(attention, primitive.outputs[0].dtype),
        Work::Pool(Pool { pass: PoolPass::MaxGrad, .. }) => 2,
        Work::Scatter(picking) => scatter::launches(*picking, &primitive.outputs[0]),
        Work::ScatterIntegers(..) => 2,
        Work::Sort(sort) => lines::sort_launches(*sort),
        Work::Scan(scan) => lines::scan_launches(*scan),
        Work::Recurrence(pass) => recurrence::launches(*pass),
        Work::Concat(runs) => concat::launches(runs),
        _ => 1,
    }
}

/// The text that is generated for a primitive on inputs of these types and up to so many samples, if
/// it is a loop that GPUs support. This needs no GPU.
pub fn generated(primitive: &Primitive, inputs: &[BlobType], batch: usize) -> Option<Module> {
    if let Work::Loops(bodies) = &primitive.work {
        return Some(loops::many::Generated::new(bodies, inputs, &primitive.outputs)?.module);
    }
    let generated =
        loops::Generated::new(primitive.as_loop()?, [inputs, &primitive.outputs], batch)?;
    Some(generated.module)
}

/// What a primitive is prepared for.
pub(crate) struct Setup<'a> {
    pub gpu: &'static Gpu,
    pub math: Math,
    pub inputs: &'a [BlobType],
    pub outputs: &'a [BlobType],
    /// For each input, the output that takes its memory, if one does.
    pub overwritten_by: &'a [Option<usize>],
    /// The largest batch. A step may have fewer samples, or none.
    pub batch: usize,
}

impl Setup<'_> {
    /// A kernel that computes on operands of this type, which consist of rows of `row` elements.
    fn computing(
        &self,
        source: &'static KernelFile,
        name: &str,
        dtype: DType,
        row: usize,
    ) -> Result<Function> {
        Ok(self.gpu.function(source.variant(dtype, row), name)?)
    }

    /// A kernel that only moves the first output's elements, so that one serves all types of a size.
    fn moving(&self, source: &'static KernelFile, name: &str, row: usize) -> Result<Function> {
        let size = self.outputs[0].dtype.size();
        let element =
            *SIZES.iter().find(|dtype| dtype.size() == size).expect("all sizes are listed");
        Ok(self.gpu.function(source.variant(element, row), name)?)
    }

    /// A loop that is a part of this primitive's kernel, or of its trial.
    pub fn part(&self, body: &Loop, inputs: &[BlobType], outputs: &[BlobType]) -> Result<Kernel> {
        let overwritten_by = &vec![None; inputs.len()];
        loops::prepare(body, &Setup { inputs, outputs, overwritten_by, ..*self })
    }

    /// The elements of the first output.
    pub fn output_len(&self) -> Extent {
        Extent::of(&self.outputs[0].shape)
    }
}
