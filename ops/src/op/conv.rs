//! Two-dimensional convolution. The forward pass and the two gradients are three ops.

use purine_core::{
    Backward, Batching, BlobType, DType, Dim, Layout, Op, Result, Size, arity, bail, ensure,
    primitive::{Conv, Convolution, Pass, Window, Work},
};
use serde::{Deserialize, Serialize};

use super::{
    MAX_WINDOW, Pair, image,
    linear::{ChannelSum, add_per_channel},
};
use crate::{
    Blob,
    cases::Case,
    definition::Basic,
    lower::{Lowering, Value},
    reference::Array,
};

/// Convolves images `[n, channels, h, w]` with filters `[out, channels / groups, kh, kw]`.
#[track_caller]
pub fn conv2d(x: &Blob, weight: &Blob, bias: Option<&Blob>, options: ConvOptions) -> Blob {
    let parameters: Vec<_> = [weight].into_iter().chain(bias).collect();
    x.apply(Conv2d { options }, &parameters)
}

/// The transpose of [`conv2d`], with filters `[channels, out / groups, kh, kw]`. `output_padding`,
/// which must be below the stride, picks among the sizes that convolve to that of `x`.
#[track_caller]
pub fn conv_transpose2d(
    x: &Blob,
    weight: &Blob,
    bias: Option<&Blob>,
    options: ConvOptions,
    output_padding: impl Into<Pair>,
) -> Blob {
    let (Pair(extra), ConvOptions { stride, padding, dilation, .. }) =
        (output_padding.into(), options);
    x.attempt(|| {
        let side = |i: usize| {
            x.require(extra[i] < stride[i], "the output padding must be below the stride")?;
            let axis = 2 + i as isize;
            let reach = Size::from(weight.size(axis)? - 1) * dilation[i] + extra[i];
            let whole = (x.dim(axis)?.formula() - 1) * stride[i] + reach;
            let margins = Size::from(padding[i]) * 2;
            x.require(!margins.exceeds(whole.clone()), "the padding leaves no output")?;
            Dim::try_from(whole - margins + 1).map_err(|error| x.blame(error))
        };
        let size = [side(0)?, side(1)?];
        let taken = weight.size(0)?;
        x.require(x.size(1)? == taken, format_args!("the filter takes {taken} channels"))?;
        let y = x.apply(InputGrad { options, size }, &[weight]);
        Ok(bias.into_iter().fold(y, |y, bias| super::linear::bias_add(&y, bias)))
    })
}

/// How a filter moves over an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConvOptions {
    pub(crate) stride: [usize; 2],
    pub(crate) padding: [usize; 2],
    pub(crate) dilation: [usize; 2],
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1 }
    }
}

impl ConvOptions {
    /// Stride 1, no padding, no dilation and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between the filter's positions.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: stride.into().0, ..self }
    }

    /// The zeros added on each side.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { padding: padding.into().0, ..self }
    }

    /// The distance between the filter's taps.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { dilation: dilation.into().0, ..self }
    }

    /// Into how many independent convolutions the channels are divided.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Checks images against filters, and gives the output's type.
    fn output(&self, x: &BlobType, weight: &BlobType) -> Result<BlobType> {
        let Self { stride, padding, dilation, groups } = *self;
        let (channels, size) = image("the input", x)?;
        let [filters, taken, kernel @ ..] = filter(weight)?;
        let in_range =
            [stride, dilation, kernel].as_flattened().iter().all(|n| (1..=MAX_WINDOW).contains(n));
        ensure!(in_range, "kernel size, stride and dilation must be from 1 to {MAX_WINDOW}");
        ensure!(padding.iter().all(|&n| n <= MAX_WINDOW), "padding must be at most {MAX_WINDOW}");
        ensure!(
            groups > 0 && filters % groups == 0,
            "{filters} filters do not make {groups} groups"
        );
        let taken = taken.saturating_mul(groups);
        ensure!(
            taken == channels,
            "the filter takes {taken} channels, but the input has {channels}"
        );

        let side = |i: usize| {
            let span = (kernel[i] - 1) * dilation[i] + 1;
            let room = size[i].formula() + 2 * padding[i];
            ensure!(
                !Size::from(span).exceeds(room.clone()),
                "the filter spans {span} pixels, but the padded input only {room}"
            );
            Dim::try_from((room - span) / stride[i] + 1)
        };
        Ok(BlobType::f32(x.shape.with(1, filters).with(2, side(0)?).with(3, side(1)?)))
    }

    /// The sizes that the primitive takes.
    fn resolve(&self, x: &BlobType, weight: &BlobType) -> Result<Conv> {
        let y = self.output(x, weight)?;
        let [filters, _, kernel @ ..] = filter(weight)?;
        let window = |i: usize| -> Result<Window> {
            Ok(Window {
                input: x.shape[2 + i].fixed()?,
                output: y.shape[2 + i].fixed()?,
                kernel: kernel[i],
                stride: self.stride[i],
                padding: self.padding[i],
                dilation: self.dilation[i],
            })
        };
        let windows = [window(0)?, window(1)?];
        Ok(Conv { windows, channels: x.shape[1].fixed()?, filters, groups: self.groups })
    }

    /// One pass, from its two factors. `shapes` are those of the convolution's input and filters.
    fn lower(
        &self,
        to: &mut Lowering,
        pass: Pass,
        factors: &[Value],
        [x, weight]: [&BlobType; 2],
        output: &BlobType,
    ) -> Result<Value> {
        let conv = self.resolve(x, weight)?;
        let dtype = to.factor_type(factors);
        let blobs = [to.images(&factors[0], dtype)?, to.images(&factors[1], dtype)?];
        let work = Work::Convolution(Convolution { conv, pass, images: x.shape[0].into() });
        let order = Layout::ChannelsLast.order(&output.shape);
        let stored = if pass == Pass::WeightGrad { to.filter_grad_type(dtype) } else { dtype };
        let result =
            to.emit_dense(work, &blobs, BlobType::new(stored, output.shape.clone()), &order)?;
        Ok(result.with_dtype(DType::F32))
    }

    /// Calls `visit` with the indices of the input, the filter and the output in each product.
    fn each_product(&self, [x, w, y]: [&Array; 3], mut visit: impl FnMut([[usize; 4]; 3])) {
        let taps: Vec<[usize; 4]> = w.indices().take(w.stride(0)).collect();
        for [n, filter, row, column] in y.indices() {
            let group = filter / (w.dims[0] / self.groups);
            for &[_, channel, i, j] in &taps {
                let pixel = |axis: usize, position: usize, tap: usize| {
                    let padded = position * self.stride[axis] + tap * self.dilation[axis];
                    padded.checked_sub(self.padding[axis]).filter(|&at| at < x.dims[2 + axis])
                };
                if let (Some(v), Some(h)) = (pixel(0, row, i), pixel(1, column, j)) {
                    let at_x = [n, group * w.dims[1] + channel, v, h];
                    visit([at_x, [filter, channel, i, j], [n, filter, row, column]]);
                }
            }
        }
    }
}

/// Checks that `ty` holds filters, and gives their number, channels, height and width.
fn filter(ty: &BlobType) -> Result<[usize; 4]> {
    let (channels, [height, width]) = image("the filter", ty)?;
    Ok([ty.shape[0].fixed()?, channels, height.fixed()?, width.fixed()?])
}

/// Inputs: images, filters, and optionally a bias.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Conv2d {
    pub options: ConvOptions,
}

impl Op for Conv2d {
    const NAME: &'static str = "conv2d";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let ([x, weight] | [x, weight, _]) = inputs else { bail!("it takes 2 or 3 inputs") };
        let y = self.options.output(x, weight)?;
        inputs[2..]
            .iter()
            .try_for_each(|bias| bias.expect("the bias", &BlobType::f32([y.shape[1]])))?;
        Ok(vec![y])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        let (options, x, weight) = (self.options, b.input(0), b.input(1));
        let (_, size) = image("", &b.ty(x))?;
        let [_, _, kernel @ ..] = filter(&b.ty(weight))?;
        if b.inputs().len() == 3 {
            b.give_op(2, ChannelSum, &[b.grad()])?;
        }
        b.give_op(1, WeightGrad { options, kernel }, &[b.grad(), x])?;
        b.give_op(0, InputGrad { options, size }, &[b.grad(), weight])
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::PerSample
    }
}

impl Basic for Conv2d {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let (x, w, y) = (&inputs[0], &inputs[1], &mut outputs[0]);
        let mut sums = y.clone();
        self.options.each_product([x, w, y], |[i, j, k]| sums[k] += x[i] * w[j]);
        let bias = |i| inputs.get(2).map_or(0.0, |bias| bias.values[sums.coordinate(i, 1)]);
        y.fill(|i| sums.values[i] + bias(i));
    }

    fn lower(
        &self,
        to: &mut Lowering,
        inputs: &[Value],
        outputs: &[BlobType],
    ) -> Result<Vec<Value>> {
        let shapes = [&inputs[0].ty, &inputs[1].ty];
        let y = self.options.lower(to, Pass::Forward, &inputs[..2], shapes, &outputs[0])?;
        Ok(vec![match inputs.get(2) {
            Some(bias) => add_per_channel(to, &y, bias)?,
            None => y,
        }])
    }
}

/// Inputs: the output's gradient, and the filters.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct InputGrad {
    pub options: ConvOptions,
    /// The input's height and width, which a stride makes ambiguous.
    pub size: [Dim; 2],
}

impl Op for InputGrad {
    const NAME: &'static str = "conv2d_input_grad";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let [grad, weight] = arity(inputs)?;
        image("the gradient", grad)?;
        let [_, taken, ..] = filter(weight)?;
        let channels = taken.saturating_mul(self.options.groups);
        let x =
            BlobType::f32(grad.shape.with(1, channels).with(2, self.size[0]).with(3, self.size[1]));
        grad.expect_like("the gradient", &self.options.output(&x, weight)?)?;
        Ok(vec![x])
    }

    // It is also the transposed convolution.
    fn gradient(&self, b: &mut Backward) -> Result<()> {
        let options = self.options;
        let [_, _, kernel @ ..] = filter(&b.ty(b.input(1)))?;
        b.give_op(1, WeightGrad { options, kernel }, &[b.input(0), b.grad()])?;
        b.give_op(0, Conv2d { options }, &[b.grad(), b.input(1)])
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::PerSample
    }
}

impl Basic for InputGrad {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let (dy, w, dx) = (&inputs[0], &inputs[1], &mut outputs[0]);
        self.options.each_product([&dx.clone(), w, dy], |[i, j, k]| dx[i] += dy[k] * w[j]);
    }

    fn lower(
        &self,
        to: &mut Lowering,
        inputs: &[Value],
        outputs: &[BlobType],
    ) -> Result<Vec<Value>> {
        let shapes = [&outputs[0], &inputs[1].ty];
        Ok(vec![self.options.lower(to, Pass::InputGrad, inputs, shapes, &outputs[0])?])
    }
}

/// Inputs: the output's gradient, and the images.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WeightGrad {
    pub options: ConvOptions,
    pub kernel: [usize; 2],
}

impl Op for WeightGrad {
    const NAME: &'static str = "conv2d_weight_grad";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let [grad, x] = arity(inputs)?;
        let (filters, _) = image("the gradient", grad)?;
        let (channels, _) = image("the input", x)?;
        let taken = channels / self.options.groups.max(1);
        let weight = BlobType::f32([filters, taken, self.kernel[0], self.kernel[1]]);
        grad.expect_like("the gradient", &self.options.output(x, &weight)?)?;
        Ok(vec![weight])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        let options = self.options;
        let (_, size) = image("", &b.ty(b.input(1)))?;
        b.give_op(0, Conv2d { options }, &[b.input(1), b.grad()])?;
        b.give_op(1, InputGrad { options, size }, &[b.input(0), b.grad()])
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Sums
    }
}

impl Basic for WeightGrad {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let (dy, x, dw) = (&inputs[0], &inputs[1], &mut outputs[0]);
        self.options.each_product([x, &dw.clone(), dy], |[i, j, k]| dw[j] += dy[k] * x[i]);
    }

    fn lower(
        &self,
        to: &mut Lowering,
        inputs: &[Value],
        outputs: &[BlobType],
    ) -> Result<Vec<Value>> {
        let shapes = [&inputs[1].ty, &outputs[0]];
        Ok(vec![self.options.lower(to, Pass::WeightGrad, inputs, shapes, &outputs[0])?])
    }
}

pub(crate) fn case(case: &mut Case) -> Blob {
    if case.size(0..=2) == 0 {
        return special_case(case);
    }
    let (kernel, dilation, groups) = (case.pair(1..=4), case.pair(1..=2), case.size(1..=3));
    let options = ConvOptions::new().stride(case.pair(1..=3)).padding(case.pair(0..=2));
    let [height, width] = [0, 1].map(|i| (kernel[i] - 1) * dilation[i] + case.size(1..=6));
    let (channels, filters) =
        (case.width().div_ceil(groups), case.width().div_ceil(groups) * groups);
    let images = [Dim::BATCH, Dim::Batch(2), Dim::Fixed(7)][case.size(0..=2)];
    let [height, width] = [height, width].map(|side| case.varying(side));
    let x = case.input([images, (channels * groups).into(), height, width]);
    let weight = case.input([filters, channels, kernel[0], kernel[1]]);
    let bias = case.rng.bool().then(|| case.input([filters]));
    let options = options.dilation(dilation).groups(groups);
    let y = conv2d(&x, &weight, bias.as_ref(), options);
    if case.size(0..=3) > 0 {
        return y;
    }
    let (extra, bias) = (options.stride.map(|stride| stride - 1), case.input([channels * groups]));
    conv_transpose2d(&case.like(&y), &weight, Some(&bias), options, extra)
}

/// Sizes that have a method of their own: Winograd's, or the depthwise one.
fn special_case(case: &mut Case) -> Blob {
    let (kernel, depthwise) = ([3, 5][case.size(0..=1)], case.size(0..=2) == 0);
    let options = ConvOptions::new().padding(case.pair(0..=kernel - 1));
    let ([channels, filters], [height, width]) = (case.pair(28..=36), case.pair(7..=12));
    let (options, weight) = match depthwise {
        true => {
            let options =
                options.stride(case.pair(1..=2)).dilation([case.size(1..=6 / (kernel - 1)), 1]);
            (options.groups(channels), [channels, 1, kernel, case.size(1..=4)])
        }
        false => (options, [filters, channels, kernel, kernel]),
    };
    let (x, bias) = (case.batch_of(&[channels, height, width]), case.input([weight[0]]));
    conv2d(&x, &case.input(weight), Some(&bias), options)
}
