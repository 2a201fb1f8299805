//! The ops. Each family's module holds their attributes, shape rules, gradients and definitions,
//! the functions that wire them, and a generator of test cases.

pub mod activation;
pub mod arithmetic;
pub mod attention;
pub mod batched;
pub(crate) mod border;
pub mod broadcast;
pub mod collective;
pub mod condition;
pub mod conv;
pub mod convert;
pub mod criteria;
pub mod divergence;
pub mod einsum;
pub mod exact;
pub mod index;
pub mod linear;
pub mod logic;
pub mod loss;
pub mod lrn;
pub mod math;
pub mod norm;
pub mod normalize;
pub mod patches;
pub mod permute;
pub mod pixels;
pub(crate) mod pointwise;
pub mod pool;
pub mod random;
pub mod rearrange;
pub mod rectifier;
pub(crate) mod recurrence;
pub mod recurrent;
pub mod reduce;
pub mod resample;
pub mod resize;
pub mod rotary;
pub(crate) mod scaling;
pub mod scan;
pub mod scatter;
pub mod select;
pub mod shape;
pub mod size;
pub mod softmax;
pub mod sort;
mod sparse;
pub mod standardize;
pub mod statistics;
pub mod structural;
pub(crate) mod take;
pub mod update;
pub mod volume;

use purine_core::{
    Backward, BlobId, BlobType, Dim, Graph, OpId, Result, autodiff, bail, ensure,
    primitive::Primitive,
    structural::{Add, Constant, Copy},
};

use crate::{
    Blob,
    definition::Composite,
    registry::{Entry, basic, composite, pointwise},
};

/// Ops that came after the first release have names that start with `purine.`, so that none takes
/// the name of a program's own op.
pub(crate) fn built_in() -> Vec<Entry> {
    vec![
        pointwise::<activation::Activate>(),
        pointwise::<activation::ActivateGrad>(),
        pointwise::<arithmetic::Div>(),
        pointwise::<arithmetic::Mul>(),
        pointwise::<broadcast::Binary>(),
        pointwise::<broadcast::Compare>(),
        pointwise::<convert::Convert>(),
        pointwise::<pointwise::Map>(),
        pointwise::<update::ClipFactor>(),
        pointwise::<update::Rate>(),
        composite::<arithmetic::Broadcast>(),
        composite::<arithmetic::Sum>(),
        composite::<arithmetic::WeightedSum>(),
        composite::<border::Pad>(),
        composite::<collective::AllGather>(),
        composite::<collective::AllReduce>(),
        composite::<collective::ReduceScatter>(),
        composite::<condition::ByMode>(),
        composite::<condition::RequireSize>(),
        composite::<linear::BiasAdd>(),
        composite::<linear::ChannelSum>(),
        composite::<loss::CountLabels>(),
        composite::<loss::CrossEntropy>(),
        composite::<loss::CrossEntropyGrad>(),
        composite::<loss::CrossEntropyRows>(),
        composite::<loss::TopK>(),
        composite::<lrn::Lrn>(),
        composite::<lrn::LrnGrad>(),
        composite::<norm::AffineGrad>(),
        composite::<norm::BatchNorm>(),
        composite::<norm::InputGrad>(),
        composite::<norm::RunningMoments>(),
        composite::<random::Tick>(),
        composite::<recurrence::WeightGrad>(),
        composite::<scaling::Rescale>(),
        composite::<scaling::Unscale>(),
        composite::<scan::CumprodGrad>(),
        composite::<softmax::Softmax>(),
        composite::<softmax::SoftmaxGrad>(),
        composite::<standardize::Standardize>(),
        composite::<standardize::StandardizeGrad>(),
        composite::<update::Adam>(),
        composite::<update::Sgd>(),
        composite::<update::SumOfSquares>(),
        basic::<Add>(),
        basic::<Constant>(),
        basic::<Copy>(),
        basic::<arithmetic::Count>(),
        basic::<attention::Attention>(),
        basic::<attention::AttentionGrad>(),
        basic::<batched::BatchedMatMul>(),
        basic::<conv::Conv2d>(),
        basic::<conv::InputGrad>(),
        basic::<conv::WeightGrad>(),
        basic::<convert::Arange>(),
        basic::<exact::IntegerReduce>(),
        basic::<index::Gather>(),
        basic::<index::Scatter>(),
        basic::<linear::MatMul>(),
        basic::<norm::Moments>(),
        basic::<permute::Expand>(),
        basic::<permute::Permute>(),
        basic::<pixels::Unpack>(),
        basic::<pool::Pool2d>(),
        basic::<pool::Pool2dGrad>(),
        basic::<random::Dropout>(),
        basic::<random::Random>(),
        basic::<recurrence::Recurrence>(),
        basic::<recurrence::RecurrenceGrad>(),
        basic::<reduce::Reduce>(),
        basic::<resample::Resample>(),
        basic::<resize::Resize>(),
        basic::<scan::Scan>(),
        basic::<shape::Concat>(),
        basic::<shape::Reshape>(),
        basic::<shape::Slice>(),
        basic::<size::SizeValue>(),
        basic::<sort::Argsort>(),
        basic::<structural::StopGradient>(),
        basic::<take::Put>(),
        basic::<take::Take>(),
    ]
}

/// The multiplications and additions of a product, a convolution or attention, for one sample. Other
/// ops are limited by memory, not arithmetic, and count as none. So do those with named sizes, until
/// the graph is specialised.
pub fn flops(graph: &Graph, op: OpId) -> f64 {
    let mut blobs = graph[op].inputs.iter().chain(&graph[op].outputs);
    if blobs.any(|&blob| graph[blob].ty.shape.is_named()) {
        return 0.0;
    }
    let lowered = match graph[op].op.downcast::<Primitive>() {
        Some(primitive) => return primitive.flops(1),
        None => crate::passes::lower_alone(graph, op).unwrap_or_default(),
    };
    let primitives = lowered.ops().filter_map(|op| lowered[op].op.downcast::<Primitive>());
    primitives.map(|primitive| primitive.flops(1)).sum()
}

/// The gradient of an op that needs no rule of its own: that of the ops that it is written with.
fn through(b: &mut Backward, op: &impl Composite, wanted: impl Fn(usize) -> bool) -> Result<()> {
    let types: Vec<BlobType> = b.inputs().iter().map(|&input| b.ty(input)).collect();
    b.through(&op.body(&types)?, wanted)
}

/// The gradients of `targets`, given that of `y`.
fn pulled_back(y: &Blob, grad: &Blob, targets: &[Blob]) -> Result<Vec<Blob>> {
    let loss = arithmetic::sum(&(y * grad)).id()?;
    let targets = targets.iter().map(Blob::id).collect::<Result<Vec<BlobId>>>()?;
    let grads = y.builder().edit(|graph| autodiff::gradients(graph, loss, &targets))?;
    Ok(grads.into_iter().flatten().map(|grad| y.builder().blob(Ok(grad))).collect())
}

/// A vector as one value for each channel of `like`.
fn per_channel(vector: &Blob, like: &Blob) -> Result<Blob> {
    let shape = like.ty()?.shape;
    let ones = shape[2..].iter().map(|_| Dim::Fixed(1));
    Ok(shape::reshape(vector, [shape[1]].into_iter().chain(ones).collect::<Vec<_>>()))
}

/// The sum in each channel, in one reduction.
fn sum_per_channel(x: &Blob) -> Result<Blob> {
    let rank = x.ty()?.shape.len();
    let channels_last: Vec<isize> = [0].into_iter().chain(2..rank as isize).chain([1]).collect();
    let sums = permute::permute(x, &channels_last).apply(reduce::Reduce::sum(0, rank - 1), &[]);
    Ok(shape::reshape(&sums, [x.size(1)?]))
}

/// What functions that wire several ops need, to check their arguments.
impl Blob {
    /// The axis that `dim` names.
    fn axis(&self, dim: isize) -> Result<usize> {
        self.ty()?.shape.axis(dim).map_err(|error| self.blame(error))
    }

    /// An error about this blob, unless the condition holds.
    pub(crate) fn require(&self, condition: bool, otherwise: impl std::fmt::Display) -> Result<()> {
        if condition { Ok(()) } else { Err(self.blame(purine_core::Error::input(otherwise))) }
    }
}

/// A height and a width. One number stands for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pair(pub(crate) [usize; 2]);

impl From<usize> for Pair {
    fn from(both: usize) -> Self {
        Self([both; 2])
    }
}

impl From<[usize; 2]> for Pair {
    fn from(pair: [usize; 2]) -> Self {
        Self(pair)
    }
}

/// The limit on a window's size, stride, padding and dilation, which keeps their products in range.
const MAX_WINDOW: usize = 1 << 16;

/// Checks that `ty` is a batch of `f32` images, and gives their channels, height and width.
fn image(role: &str, ty: &BlobType) -> Result<(usize, [Dim; 2])> {
    ty.expect_f32(role)?;
    let [_, channels, height, width] = ty.shape[..] else {
        bail!("{role} must be [batch, channels, height, width], not {}", ty.shape);
    };
    ensure!(
        !height.has_batch() && !width.has_batch(),
        "the height and the width of {role} cannot depend on the batch size"
    );
    Ok((channels.fixed()?, [height, width]))
}

/// Checks that `ty` is `f32[n, channels]` or a batch of images, and gives the channels.
fn channels(ty: &BlobType) -> Result<usize> {
    ty.expect_f32("the input")?;
    let suitable = matches!(ty.shape.len(), 2 | 4);
    ensure!(suitable, "the input must have 2 or 4 dimensions, not {}", ty.shape.len());
    ty.shape[1].fixed()
}
