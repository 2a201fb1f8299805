//! Chooses the kernel for each primitive.

mod indexing;
mod layers;
mod lines;
mod packing;

use half::bf16;
use purine_core::{
    DType, Extent, Result, bail, ensure,
    primitive::{Backend, Call, Convolution, Epilogue, Pass, PoolPass, Primitive, Work},
};

use crate::{Kernel, attention, element::typed, loops, recurrence};

/// The CPU as a back end.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// The threads of the device that will run the kernels.
    pub threads: usize,
}

impl Backend for Host {
    type Kernel = Kernel;

    fn supports(primitive: &Primitive) -> bool {
        let plain = primitive.epilogue == Epilogue::default();
        let dtype = primitive.outputs.first().map(|ty| ty.dtype);
        let in_f32 = dtype == Some(DType::F32);
        let in_floats = in_f32 || dtype == Some(DType::BF16);
        match &primitive.work {
            _ if primitive.epilogue.row_sums => false,
            Work::Loop(body) => plain && loops::supports(body),
            Work::Product(product) => in_floats && (plain || product.count == Extent::ONE),
            Work::Convolution(Convolution { pass: Pass::WeightGrad, .. }) => in_f32 && plain,
            Work::Convolution(_) => in_floats,
            Work::Pool(pool) if pool.pass == PoolPass::Route => {
                in_floats && !primitive.epilogue.bias
            }
            Work::Pool(_) | Work::Attention(_) => in_floats && plain,
            Work::Resample(_) | Work::Scatter(_) | Work::Pack(_) => in_f32 && plain,
            Work::Gather(_)
            | Work::ScatterIntegers(..)
            | Work::Sort(_)
            | Work::Scan(_)
            | Work::Concat(_) => plain,
            Work::Recurrence(_) => plain,
            Work::Loops(_) | Work::Unpack(_) => false,
        }
    }

    fn prepare(&self, primitive: &Primitive, call: &Call) -> Result<Kernel> {
        ensure!(Self::supports(primitive), "a CPU cannot run this {}", primitive.name());
        let ending = layers::Ending::new(primitive.epilogue, call);
        let read = call.inputs.first().map_or(DType::F32, |ty| ty.dtype);
        let is_packed = primitive.packed.is_some();
        match &primitive.work {
            Work::Loop(body) => loops::prepare(body, &primitive.outputs, call, self.threads),
            Work::Product(product) if primitive.outputs[0].dtype == DType::BF16 => {
                layers::product::<bf16, bf16>(*product, ending, is_packed)
            }
            Work::Product(product)
                if !is_packed && layers::is_long_sum(product, primitive.epilogue) =>
            {
                typed!(read, |T| layers::long_sum::<T>(*product, call.batch, self.threads))
            }
            Work::Product(product) => {
                typed!(read, |T| layers::product::<T, f32>(*product, ending, is_packed))
            }
            Work::Convolution(convolution) => {
                let load = [call.batch, self.threads];
                typed!(read, |T| layers::convolution::<T>(
                    *convolution,
                    ending,
                    primitive.packed,
                    load
                ))
            }
            Work::Pack(packing) => typed!(read, |T| packing::prepare::<T>(*packing)),
            Work::Attention(attention) => {
                typed!(read, |T| attention::prepare::<T>(attention, call.batch, self.threads))
            }
            Work::Recurrence(pass) => recurrence::prepare(*pass),
            Work::Pool(pool) => typed!(read, |T| layers::pool::<T>(*pool, ending, call)),
            Work::Resample(resample) => indexing::resample(resample),
            Work::Gather(picking) => indexing::gather(*picking, call.inputs[0].dtype),
            Work::Scatter(picking) => typed!(read, |T| indexing::scatter::<T>(*picking)),
            Work::ScatterIntegers(picking, fold) => indexing::scatter_integers(*picking, *fold),
            Work::Sort(sort) => lines::sort(*sort, call.inputs[0].dtype),
            Work::Scan(scan) => lines::scan(*scan, call.inputs[0].dtype),
            Work::Concat(runs) => indexing::concat(runs, primitive.outputs[0].dtype),
            Work::Loops(_) | Work::Unpack(_) => bail!("only a GPU runs this {}", primitive.name()),
        }
    }
}
