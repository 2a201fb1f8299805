//! The few things that devices do. Every built-in op is lowered to these, and a [`Backend`] knows
//! nothing else.
//!
//! To a primitive, a blob is memory: its element type and its size matter, and its shape does not.

mod attention;
mod lines;
mod loops;
mod packing;
mod recurrence;
mod reference;
mod window;

use std::sync::Arc;

pub use attention::Attention;
pub use lines::{Scan, ScanOperator, Sort};
pub use loops::{Level, Loop};
pub use packing::{Form, Packing};
pub use recurrence::{Cell, Recurrence};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
pub use window::{Conv, Convolution, Pass, Pool, PoolPass, Window};

use crate::{
    Backward, Batching, BlobType, Error, Extent, Op, Result,
    expr::{Fold, Number, Scalar},
};

/// One kind of device.
pub trait Backend {
    /// A primitive that is ready to run.
    type Kernel;

    /// Whether the device can run a primitive. The answer is yes for all that lowering gives, and
    /// the passes ask before they merge loops or add an epilogue. It needs no device to be present.
    fn supports(primitive: &Primitive) -> bool;

    /// Prepares a primitive, once for each plan.
    fn prepare(&self, primitive: &Primitive, call: &Call) -> Result<Self::Kernel>;
}

/// What a primitive is prepared for.
#[derive(Clone, Debug)]
pub struct Call {
    /// The types of the inputs.
    pub inputs: Vec<BlobType>,
    /// For each input, the output that takes its memory, if one does.
    pub overwritten_by: Vec<Option<usize>>,
    /// The largest batch. A step may have fewer samples, or none.
    pub batch: usize,
}

/// An op of a lowered graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Primitive {
    /// What it computes.
    pub work: Work,
    /// What then happens to the result.
    pub epilogue: Epilogue,
    /// The form of its second operand, if a [`Work::Pack`] has made that.
    pub packed: Option<Form>,
    /// The types of its outputs.
    pub outputs: Vec<BlobType>,
}

/// The kinds of primitive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// Pointwise arithmetic, reductions, and copies between views.
    Loop(Loop),
    /// Independent loops with one program, each along one axis and with no reduction, such as the
    /// updates of many parameters. The inputs are those of each loop in turn, and so are the outputs.
    Loops(Vec<Loop>),
    /// Matrix products.
    Product(Product),
    /// One pass of a convolution.
    Convolution(Convolution),
    /// Puts weights into the form that a product or a convolution on a CPU reads.
    Pack(Packing),
    /// One pass of attention.
    Attention(Box<Attention>),
    /// One pass of a recurrent layer.
    Recurrence(Recurrence),
    /// Pooling.
    Pool(Pool),
    /// Resizing or padding along an axis.
    Resample(Resample),
    /// Reads a table at indices. Inputs: the table and the indices.
    Gather(Picking),
    /// Adds values to a table of zeros, in order. Inputs: the values and the indices.
    Scatter(Picking),
    /// Folds `i64` values into a table of zeros. Inputs: the values and the indices.
    ScatterIntegers(Picking, Fold),
    /// The order of the elements in each row.
    Sort(Sort),
    /// Running sums or products along an axis.
    Scan(Scan),
    /// Takes a run of this many elements from each input in turn, again and again.
    Concat(Vec<usize>),
    /// Makes a network's input from bytes.
    Unpack(Unpack),
}

/// Steps that a primitive with two operands takes on its result before storing it, in this order.
/// The operands of the steps are its further inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// Adds a value for each column or channel.
    pub bias: bool,
    /// Adds a blob that lies as the result does.
    pub residual: bool,
    /// Makes negative results zero.
    pub relu: bool,
    /// Makes results zero where a blob that lies as they do is not positive: ReLU's gradient.
    pub gate: bool,
    /// Gives a second output, in `f32`: the sum of each row of a product's first factor. Beside the
    /// gradient of a layer's weight, that is the gradient of its bias.
    pub row_sums: bool,
}

impl Epilogue {
    /// The indices among the inputs of the bias, the residual and the gate.
    pub fn inputs(self) -> [Option<usize>; 3] {
        let mut next = 2..;
        [self.bias, self.residual, self.gate].map(|taken| taken.then(|| next.next()).flatten())
    }
}

/// `count` products of an m × k matrix and a k × n one. The results lie densely, row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// The number of products.
    pub count: Extent,
    /// m, n and k.
    pub sizes: [Extent; 3],
    /// Where the two factors lie.
    pub factors: [Matrices; 2],
}

/// Where the matrices of one factor lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// The first element of the first.
    pub offset: usize,
    /// From one to the next.
    pub step: Extent,
    /// From one stored row to the next. The elements of a stored row are adjacent.
    pub stride: Extent,
    /// Whether the stored rows are the factor's columns.
    pub transposed: bool,
}

/// A sparse matrix, applied along the middle axis of `[outer, len, inner]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resample {
    /// For each position in the result, the positions of the source that it adds up, with weights.
    pub taps: Arc<[Vec<(usize, Scalar)>]>,
    /// The source's length along the axis.
    pub len: usize,
    /// The distance between neighbours along the axis.
    pub inner: usize,
}

/// How indices pick from a table `[outer, len, inner]`, to give `[outer, count, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Picking {
    /// The table's length along the axis.
    pub len: Extent,
    /// The result's length along the axis.
    pub count: Extent,
    /// The distance between neighbours along the axis.
    pub inner: Extent,
    /// Whether there is one index for each `inner` values, and not one for each value.
    pub whole_rows: bool,
}

impl Picking {
    /// The error for an index that a table of this length lacks.
    pub fn out_of_range(index: i64, len: usize) -> Error {
        Error::input(format_args!("index {index} is out of range: there are {len} entries, from 0"))
    }
}

/// Scales, shifts and mirrors NCHW bytes into NHWC floats. Inputs: the bytes, and for each image how
/// far down and to the right it moves, and whether it is then mirrored.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unpack {
    /// The channels, the height and the width.
    pub planes: [usize; 3],
    /// The factor and the term for each channel.
    pub affine: Vec<[Scalar; 2]>,
}

impl Primitive {
    /// One with no epilogue.
    pub fn new(work: Work, outputs: Vec<BlobType>) -> Self {
        Self { work, epilogue: Epilogue::default(), packed: None, outputs }
    }

    /// The primitive that copies a blob of this type within a device.
    pub fn copy(ty: &BlobType) -> Self {
        let body = Loop::copy(Extent::of(&ty.shape), Number::of(ty.dtype));
        Self::new(Work::Loop(body), vec![ty.clone()])
    }

    /// Its loop, if it is one.
    pub fn as_loop(&self) -> Option<&Loop> {
        if let Work::Loop(body) = &self.work { Some(body) } else { None }
    }

    /// What reports and messages call it.
    pub fn name(&self) -> &'static str {
        match &self.work {
            Work::Loop(_) => "loop",
            Work::Loops(_) => "loops",
            Work::Product(_) => "product",
            Work::Pack(_) => "pack",
            Work::Convolution(Convolution { pass, .. }) => match pass {
                Pass::Forward => "convolution",
                Pass::InputGrad => "convolution_input_grad",
                Pass::WeightGrad => "convolution_weight_grad",
            },
            Work::Attention(attention) if attention.grad.is_some() => "attention_grad",
            Work::Attention(_) => "attention",
            Work::Recurrence(Recurrence { is_gradient: true, .. }) => "recurrence_grad",
            Work::Recurrence(_) => "recurrence",
            Work::Pool(Pool { pass: PoolPass::Max | PoolPass::Average { .. }, .. }) => "pool",
            Work::Pool(_) => "pool_grad",
            Work::Resample(_) => "resample",
            Work::Gather(_) => "gather",
            Work::Scatter(_) | Work::ScatterIntegers(..) => "scatter",
            Work::Sort(_) => "sort",
            Work::Scan(_) => "scan",
            Work::Concat(_) => "concat",
            Work::Unpack(_) => "unpack",
        }
    }

    /// Whether an output may take the memory of an input of type `ty`.
    pub fn can_overwrite(&self, input: usize, ty: &BlobType, output: usize) -> bool {
        let result = &self.outputs[output];
        let [_, residual, _] = self.epilogue.inputs();
        let in_step = match &self.work {
            Work::Loop(body) => body.can_overwrite(input, output),
            Work::Loops(bodies) => {
                let loads = bodies[0].loads.len();
                let stores = bodies[0].stores.len();
                input / loads == output / stores
                    && bodies[input / loads].can_overwrite(input % loads, output % stores)
            }
            _ => residual == Some(input) && output == 0,
        };
        in_step
            && ty.dtype.size() == result.dtype.size()
            && Extent::of(&ty.shape) == Extent::of(&result.shape)
    }

    /// The multiplications and additions of products, convolutions, attention and recurrences. The
    /// others are limited by memory, not arithmetic, and count as none.
    pub fn flops(&self, batch: usize) -> f64 {
        match &self.work {
            Work::Product(Product { count, sizes, .. }) => {
                2.0 * sizes.iter().chain([count]).map(|size| size.at(batch) as f64).product::<f64>()
            }
            Work::Convolution(Convolution { conv, images, .. }) => {
                let [_, filters, _] = conv.lens(0);
                2.0 * conv.output_pixels(1) as f64 * images.at(batch) as f64 * filters as f64
            }
            Work::Attention(attention) => attention.flops(batch),
            Work::Recurrence(recurrence) => recurrence.flops(batch),
            _ => 0.0,
        }
    }
}

impl Op for Primitive {
    const NAME: &'static str = "primitive";

    fn infer(&self, _: &[BlobType]) -> Result<Vec<BlobType>> {
        Ok(self.outputs.clone())
    }

    // Graphs are differentiated and split before they are lowered.
    fn gradient(&self, backward: &mut Backward) -> Result<()> {
        backward.undefined()
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Mixes
    }
}

/// Gives only the steps of the epilogue and whether weights are packed, for people to read.
impl Serialize for Primitive {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Epilogue { bias, residual, relu, gate, row_sums } = self.epilogue;
        let steps = [
            ("bias", bias),
            ("residual", residual),
            ("relu", relu),
            ("gate", gate),
            ("row_sums", row_sums),
            ("packed", self.packed.is_some()),
        ];
        serializer.collect_map(steps.into_iter().filter(|&(_, taken)| taken))
    }
}

impl<'de> Deserialize<'de> for Primitive {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(D::Error::custom("a primitive cannot be part of a graph file"))
    }
}
