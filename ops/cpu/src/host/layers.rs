//! Products, convolutions and pooling, with their epilogues.

use purine_core::{
    Extent, Result,
    primitive::{Call, Convolution, Epilogue, Form, Matrices, Pass, Pool, PoolPass, Product},
};

use crate::{
    Finish, Io, Kernel,
    conv::{self, Weights},
    element::Element,
    gemm::{self, Axis, Right},
    pooling::Pooling,
};

/// An epilogue, and whether the output starts as its residual.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    epilogue: Epilogue,
    accumulate: bool,
}

impl Ending {
    pub fn new(epilogue: Epilogue, call: &Call) -> Self {
        let [_, residual, _] = epilogue.inputs();
        let accumulate = residual.is_some_and(|input| call.overwritten_by[input].is_some());
        Self { epilogue, accumulate }
    }

    fn finish<'a, T: Element>(self, io: &Io<'a>) -> Finish<'a, T> {
        let operand = |input: Option<usize>| input.map_or(&[][..], |input| io.input(input));
        let [bias, residual, gate] = self.epilogue.inputs().map(operand);
        Finish { bias, accumulate: self.accumulate, residual, relu: self.epilogue.relu, gate }
    }
}

/// The right factor of a product, which starts at `values`.
pub(super) fn right_factor<T>(
    values: &[T],
    factor: Matrices,
    depth: usize,
    batch: usize,
) -> Right<'_, T> {
    let stride = factor.stride.at(batch);
    if factor.transposed {
        Right::Columns(values, stride)
    } else {
        Right::Rows(values, Axis::even(0, depth, stride))
    }
}

/// One of a primitive's products.
fn one_of<'a, T: Element, O>(
    product: &Product,
    (io, is_packed): (&Io<'a>, bool),
    index: usize,
    finish: Finish<'a, O>,
) -> gemm::Product<'a, T, O> {
    let batch = io.batch();
    let [m, n, k] = product.sizes.map(|size| size.at(batch));
    let [left, right] = product.factors;
    let left_stride = left.stride.at(batch);
    let [row_stride, depth_stride] =
        if left.transposed { [1, left_stride] } else { [left_stride, 1] };
    let matrix = |input: usize, factor: Matrices| {
        let start = factor.offset + index * factor.step.at(batch);
        io.input::<T>(input).get(start..).unwrap_or_default()
    };
    gemm::Product {
        left: matrix(0, left),
        rows: Axis::even(0, m, row_stride),
        depth: Axis::even(0, k, depth_stride),
        right: if is_packed {
            Right::Packed(io.input(1))
        } else {
            right_factor(matrix(1, right), right, k, batch)
        },
        columns: n,
        out_rows: Axis::even(0, m, n),
        finish,
    }
}

pub(super) fn product<T: Element, O: Element>(
    product: Product,
    ending: Ending,
    is_packed: bool,
) -> Result<Kernel> {
    Kernel::new(move |io| {
        let out = io.output::<O>(0);
        let [m, n, k] = product.sizes.map(|size| size.at(io.batch()));
        io.cpu.rows(out, m * n, m * n * k / 16, |index, out| {
            one_of::<T, O>(&product, (io, is_packed), index, ending.finish(io)).run(io.cpu, out);
        });
    })
}

/// Whether a product is one long sum, as a weight's gradient is.
pub(super) fn is_long_sum(product: &Product, epilogue: Epilogue) -> bool {
    let [m, n, _] = product.sizes;
    product.count == Extent::ONE
        && product.factors[0].transposed
        && (m * n).constant().is_some()
        && epilogue == Epilogue::default()
}

pub(super) fn long_sum<T: Element>(
    product: Product,
    batch: usize,
    threads: usize,
) -> Result<Kernel> {
    let parts =
        move |batch: usize| gemm::depth_parts(product.sizes.map(|size| size.at(batch)), threads);
    let [m, n, _] = product.sizes;
    Kernel::with_scratch(gemm::parts_scratch(parts(batch), (m * n).at(batch)), move |io| {
        let out = io.output(0);
        let scratch = io.scratch();
        let sum = one_of::<T, f32>(&product, (io, false), 0, Finish::NONE);
        sum.sum_in_parts(io.cpu, parts(io.batch()), out, scratch);
    })
}

pub(super) fn convolution<T: Element>(
    Convolution { conv, pass, images }: Convolution,
    ending: Ending,
    packed: Option<Form>,
    [batch, threads]: [usize; 2],
) -> Result<Kernel> {
    let images = images.at(batch);
    let method = match packed {
        Some(Form::Winograd { tile, .. }) => conv::winograd::<T>(conv, tile),
        Some(Form::Panels) => conv::direct(conv),
        _ => conv::method(conv, images),
    };
    // Where the plain filters start in the second input, if the method reads those.
    let plain_start = match packed {
        None => Some(0),
        Some(Form::PanelsAndPlain) if conv::takes_winograd::<T>(conv, images) => {
            Some(gemm::packed_len::<T>([conv.filter_len(), conv.filters]) * T::PER_WORD)
        }
        Some(_) => None,
    };
    let scratch = match pass {
        Pass::Forward => method.forward_scratch(images),
        Pass::InputGrad => method.input_grad_scratch(images),
        Pass::WeightGrad => method.weight_grad_scratch(images, threads),
    };
    Kernel::with_scratch(scratch, move |io| {
        let operands @ [first, second] = [io.input(0), io.input(1)];
        let finish = ending.finish(io);
        let scratch = io.scratch();
        match pass {
            Pass::Forward => {
                let weights = match plain_start {
                    Some(start) => Weights::Plain(&second[start..]),
                    None => Weights::Packed(io.input(1)),
                };
                method.forward(io.cpu, (first, weights), finish, io.output(0), scratch);
            }
            Pass::InputGrad => method.input_grad(io.cpu, operands, finish, io.output(0), scratch),
            Pass::WeightGrad => method.weight_grad(io.cpu, operands, io.output(0), scratch),
        }
    })
}

pub(super) fn pool<T: Element>(pool: Pool, ending: Ending, call: &Call) -> Result<Kernel> {
    let pooling = Pooling::new(pool.windows, pool.channels);
    let scratch = match pool.pass {
        PoolPass::AverageGrad { .. } => call.inputs[0].shape.elements(call.batch)?,
        _ => 0,
    };
    Kernel::with_scratch(scratch, move |io| {
        let out = io.output::<T>(0);
        let first = io.input(0);
        match pool.pass {
            PoolPass::Max => {
                let winners = if io.outputs.len() > 1 { io.output(1) } else { &mut [] };
                pooling.max(io.cpu, first, out, winners);
            }
            PoolPass::Route => pooling.route(io.cpu, first, io.input(1), ending.finish(io), out),
            PoolPass::MaxGrad => pooling.max_grad(io.cpu, [first, io.input(1), io.input(2)], out),
            PoolPass::Average { count_padding } => {
                pooling.average(io.cpu, count_padding, first, out);
            }
            PoolPass::AverageGrad { count_padding } => {
                pooling.average_grad(io.cpu, count_padding, first, out, io.scratch());
            }
        }
    })
}
