//! Which kernel runs each op on an NVIDIA GPU.
//!
//! To give an op one: write it in `cuda/kernels`, implement `Cuda` in the file of the op's family
//! here, and add the op to `find`. Its test cases then run on the GPU too.

mod channels;
mod elementwise;
mod fused;
mod kernel;
mod movement;
mod narrow;
mod pixels;
mod products;
mod random;
mod rows;
mod scaling;
mod strided;
#[cfg(test)]
mod tests;
mod update;
mod windows;

pub(crate) use fused::GatedSums;
use kernel::{Io, Setup};
pub use kernel::{Kernel, failure};
use narrow::{Cast, Narrowed, Precision};
pub use narrow::{narrow, unwrapped};
pub use pixels::Unpack;
use purine_core::{
    AnyOp, Error, Graph, OpId, Result, ensure,
    structural::{Add, Constant, Copy},
};
use purine_cuda::{Gpu, MAX_ELEMENTS, Math};

use crate::{op, passes::layout_of};

/// How an op is computed on a GPU.
trait Cuda {
    /// Prepares the kernel, once per plan. Unlike on the CPU, it gets the inputs that it works on in
    /// place, which may or may not be the same memory as its outputs.
    fn cuda(&self, on: &Setup) -> Result<Kernel>;

    /// What becomes of the op in half precision.
    fn precision(&self) -> Precision {
        Precision::Full
    }
}

macro_rules! ops {
    ($($op:ty),+ $(,)?) => {
        /// An op's GPU side, if it has one.
        fn find(op: &AnyOp) -> Option<&dyn Cuda> {
            None$(.or_else(|| op.downcast::<$op>().map(|op| op as &dyn Cuda)))+
        }

        #[cfg(test)]
        const NAMES: &[&str] = &[$(<$op as purine_core::Op>::NAME),+];
    };
}

ops![
    Add,
    Cast,
    Constant,
    Copy,
    GatedSums,
    Narrowed,
    Unpack,
    op::activation::Activate,
    op::activation::ActivateGrad,
    op::arithmetic::Broadcast,
    op::arithmetic::Count,
    op::arithmetic::Div,
    op::arithmetic::Mul,
    op::arithmetic::Sum,
    op::arithmetic::WeightedSum,
    op::batched::BatchedMatMul,
    op::broadcast::Binary,
    op::broadcast::Compare,
    op::conv::Conv2d,
    op::conv::InputGrad,
    op::conv::WeightGrad,
    op::fused::FusedGrad,
    op::fused::RecordingMaxPool,
    op::fused::ResidualNorm,
    op::convert::Arange,
    op::convert::Convert,
    op::index::Gather,
    op::index::Scatter,
    op::layout::Relayout,
    op::linear::BiasAdd,
    op::linear::ChannelSum,
    op::linear::MatMul,
    op::loss::CrossEntropy,
    op::loss::CrossEntropyGrad,
    op::loss::TopK,
    op::lrn::Lrn,
    op::lrn::LrnGrad,
    op::norm::AffineGrad,
    op::norm::BatchNorm,
    op::norm::InputGrad,
    op::norm::Moments,
    op::norm::RunningMoments,
    op::permute::Expand,
    op::permute::Permute,
    op::pool::Pool2d,
    op::pool::Pool2dGrad,
    op::random::Dropout,
    op::random::Random,
    op::random::Tick,
    op::reduce::Reduce,
    op::resample::Resample,
    op::shape::Concat,
    op::shape::Reshape,
    op::shape::Slice,
    op::softmax::Softmax,
    op::softmax::SoftmaxGrad,
    op::standardize::Standardize,
    op::standardize::StandardizeGrad,
    op::structural::StopGradient,
    op::update::Adam,
    op::update::ClipFactor,
    op::update::Rate,
    op::update::Sgd,
    op::update::SumOfSquares,
    scaling::Rescale,
    scaling::Unscale,
];

/// Prepares the kernel of an op of a lowered graph, for up to `batch` samples.
pub fn prepare(
    graph: &Graph,
    op: OpId,
    batch: usize,
    gpu: &'static Gpu,
    math: Math,
) -> Result<Kernel> {
    let node = &graph[op];
    let (inputs, outputs) = (graph.types(&node.inputs), graph.types(&node.outputs));
    let on = Setup { gpu, math, inputs, outputs, layout: layout_of(graph, op), batch };
    prepare_on(&node.op, &on).map_err(|error| graph.blame(node, error))
}

fn prepare_on(op: &AnyOp, on: &Setup) -> Result<Kernel> {
    let missing = || Error::input("the op has no GPU kernel. Place it on a CPU");
    let cuda = find(op).ok_or_else(missing)?;
    for ty in on.inputs.iter().chain(&on.outputs) {
        ensure!(
            ty.shape.elements(on.batch)? <= MAX_ELEMENTS,
            "{ty} is too large for a GPU, where a blob has under 2^31 elements. Try a smaller batch"
        );
    }
    cuda.cuda(on)
}
