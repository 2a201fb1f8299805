//! Ops that move elements without changing them.

use std::ops::Range;

use purine_core::{
    Backward, Batching, BlobType, DType, Dim, Error, Op, Result, Shape, Size, arity, bail, ensure,
    primitive::Work, structural::Constant,
};
use serde::{Deserialize, Serialize};

use super::{border::Pad, linear::product_by_samples};
use crate::{
    Blob, Builder,
    cases::Case,
    definition::Basic,
    lower::{Lowering, Value},
    reference::Array,
};

/// The same elements under other dimensions.
#[track_caller]
pub fn reshape(x: &Blob, shape: impl Into<Shape>) -> Blob {
    let shape = shape.into();
    product_by_samples(x, &shape).unwrap_or_else(|| x.apply(Reshape { shape }, &[]))
}

/// Merges every dimension from `start_dim` on into one.
#[track_caller]
pub fn flatten(x: &Blob, start_dim: isize) -> Blob {
    x.attempt(|| {
        let shape = x.ty()?.shape;
        let (kept, merged) = shape.split_at(shape.axis(start_dim).map_err(|error| x.blame(error))?);
        Ok(reshape(x, [kept, &[collapse(merged)?]].concat()))
    })
}

/// `x` with a new dimension of size one, which is `dim` in the result.
#[track_caller]
pub fn unsqueeze(x: &Blob, dim: isize) -> Blob {
    x.attempt(|| {
        let mut dims = [&x.ty()?.shape[..], &[Dim::Fixed(1)]].concat();
        let axis = Shape::from(&dims[..]).axis(dim).map_err(|error| x.blame(error))?;
        dims[axis..].rotate_right(1);
        Ok(reshape(x, dims))
    })
}

/// `x` without a dimension, if its size is one.
#[track_caller]
pub fn squeeze(x: &Blob, dim: isize) -> Blob {
    x.attempt(|| {
        let (mut dims, axis) = (x.ty()?.shape.to_vec(), x.axis(dim)?);
        Ok(if dims.remove(axis) == Dim::Fixed(1) { reshape(x, dims) } else { x.clone() })
    })
}

/// Joins blobs of one shape along a new dimension.
#[track_caller]
pub fn stack(blobs: &[&Blob], dim: isize) -> Blob {
    builder_of(blobs).note(std::panic::Location::caller());
    let layers: Vec<_> = blobs.iter().map(|blob| unsqueeze(blob, dim)).collect();
    concat(&layers.iter().collect::<Vec<_>>(), dim)
}

/// Joins blobs along `dim`.
#[track_caller]
pub fn concat(blobs: &[&Blob], dim: isize) -> Blob {
    let Some(first) = blobs.first().filter(|x| x.dim(dim).is_ok_and(Dim::has_batch)) else {
        return builder_of(blobs).apply(Concat { dim }, blobs);
    };
    first.attempt(|| {
        let axis = first.axis(dim)?;
        let parts = blobs.iter().map(|x| as_batches(x, axis)).collect::<Result<Vec<_>>>()?;
        let joined = first.builder().apply(Concat { dim: axis as isize }, &Vec::from_iter(&parts));
        merge_batches(&joined, axis)
    })
}

/// The `length` entries from `start` along `dim`.
#[track_caller]
pub fn narrow(x: &Blob, dim: isize, start: usize, length: usize) -> Blob {
    narrow_sized(x, dim, start, length)
}

/// [`narrow`] by sizes that may vary. Along the batch, both must be multiples of the batch size.
#[track_caller]
pub fn narrow_sized(x: &Blob, dim: isize, start: impl Into<Size>, length: impl Into<Size>) -> Blob {
    let slice = Slice::new(dim, start, length);
    let Some(whole) = x.dim(dim).ok().filter(|whole| whole.has_batch()) else {
        return x.apply(slice, &[]);
    };
    x.attempt(|| {
        if slice == Slice::new(dim, 0, whole) {
            return Ok(x.clone());
        }
        let axis = x.axis(dim)?;
        let start = count_batches(x, slice.start)?;
        let length = count_batches(x, slice.length)?;
        let kept = as_batches(x, axis)?.apply(Slice::new(axis as isize, start, length), &[]);
        merge_batches(&kept, axis)
    })
}

/// Cuts a blob along `dim` into pieces of these sizes, which must add up to its own.
#[track_caller]
pub fn split(x: &Blob, sizes: &[usize], dim: isize) -> Vec<Blob> {
    split_sized(x, &Vec::from_iter(sizes.iter().map(|&size| size.into())), dim)
}

/// [`split`] into pieces whose sizes may vary.
#[track_caller]
pub fn split_sized(x: &Blob, sizes: &[Size], dim: isize) -> Vec<Blob> {
    let x = x.attempt(|| {
        let whole = x.dim(dim)?;
        match Dim::try_from(sizes.iter().cloned().sum::<Size>()) {
            Ok(total) if total == whole => Ok(x.clone()),
            // The reshape is refused at the values for which the pieces leave something over.
            Ok(total) if total.may_equal(whole) => {
                Ok(reshape(x, x.ty()?.shape.with(x.axis(dim)?, total)))
            }
            _ => {
                let sizes = Vec::from_iter(sizes.iter().map(Size::to_string)).join(", ");
                Err(x.blame(Error::input(format_args!("pieces of [{sizes}] do not make {whole}"))))
            }
        }
    });
    if sizes.is_empty() {
        return vec![x]; // It carries the error.
    }
    let mut start = Size::from(0);
    let mut pieces = Vec::new();
    for size in sizes {
        pieces.push(narrow_sized(&x, dim, start.clone(), size.clone()));
        start = start + size.clone();
    }
    pieces
}

/// How many times the batch size a size is.
fn count_batches(x: &Blob, size: Size) -> Result<Size> {
    let count = size.clone() / Size::batch();
    x.require(
        size.constant() == Some(0) || size.has_batch() && !count.has_batch(),
        format_args!("along the batch it takes only multiples of the batch size, not {size}"),
    )?;
    Ok(count)
}

/// `x` with an axis of `n*batch` entries as two, of `n` and of `batch`.
fn as_batches(x: &Blob, axis: usize) -> Result<Blob> {
    let count = count_batches(x, x.dim(axis as isize)?.formula())?;
    let mut dims = x.ty()?.shape.to_vec();
    dims.splice(axis..=axis, [count.try_into()?, Dim::BATCH]);
    Ok(reshape(x, dims))
}

/// The reverse of [`as_batches`].
fn merge_batches(x: &Blob, axis: usize) -> Result<Blob> {
    let dims = x.ty()?.shape;
    Ok(reshape(x, [&dims[..axis], &[collapse(&dims[axis..axis + 2])?], &dims[axis + 2..]].concat()))
}

/// The graph of the first blob. With none, an empty graph in which the op can report that.
pub(super) fn builder_of(blobs: &[&Blob]) -> Builder {
    blobs.first().map(|blob| blob.builder().clone()).unwrap_or_default()
}

/// One dimension with as many elements as all of these.
pub(super) fn collapse(dims: &[Dim]) -> Result<Dim> {
    let shape = Shape::from(dims);
    let batches = dims.iter().filter(|dim| dim.has_batch()).count();
    ensure!(batches < 2, "two batch dimensions cannot be merged");
    if shape.is_named() {
        return shape.count().try_into();
    }
    let size = shape.elements(1)?;
    Ok(if batches == 0 { Dim::Fixed(size) } else { Dim::Batch(size) })
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Reshape {
    pub shape: Shape,
}

impl Op for Reshape {
    const NAME: &'static str = "reshape";
    const SPLITS_ON_ANY_AXIS: bool = true;

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let [x] = arity(inputs)?;
        // No dimension can count the elements of a blob that pairs the samples with each other.
        let is_pairwise = x.shape.iter().filter(|dim| dim.has_batch()).count() > 1;
        let fits = if is_pairwise {
            x.shape.count().check()?;
            x.shape.count() == self.shape.count()
        } else {
            collapse(&x.shape)?.may_equal(collapse(&self.shape)?)
        };
        ensure!(
            fits,
            "shape {} holds {} elements, but the input has {}",
            self.shape,
            self.shape.count(),
            x.shape.count()
        );
        Ok(vec![BlobType::new(x.dtype, self.shape.clone())])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        b.give_op(0, Self { shape: b.ty(b.input(0)).shape }, &[b.grad()])
    }

    // A sample keeps its elements if as many blocks of samples lie one after another as before.
    fn batching(&self, inputs: &[BlobType]) -> Batching {
        let blocks = |shape: &Shape| {
            shape.iter().copied().take_while(|dim| !dim.has_batch()).collect::<Shape>().count()
        };
        let keeps_samples = blocks(&inputs[0].shape) == blocks(&self.shape);
        if keeps_samples { Batching::PerSample } else { Batching::Mixes }
    }
}

impl Basic for Reshape {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        outputs[0].values.clone_from(&inputs[0].values);
    }

    fn lower(&self, to: &mut Lowering, inputs: &[Value], _: &[BlobType]) -> Result<Vec<Value>> {
        Ok(vec![reshaped(to, &inputs[0], &self.shape)?])
    }
}

/// The axis that `dim` names, and its size. It must lie within a sample.
pub(crate) fn sample_axis(ty: &BlobType, dim: isize) -> Result<(usize, Size)> {
    let axis = ty.shape.axis(dim)?;
    ensure!(!ty.shape[axis].has_batch(), "it cannot work along a batch dimension");
    Ok((axis, ty.shape[axis].formula()))
}

/// The elements of one whole run along an axis, when the axes lie in `order`.
pub(super) fn run_of(shape: &Shape, order: &[usize], axis: usize) -> Result<usize> {
    order.iter().skip_while(|&&other| other != axis).map(|&inner| shape[inner].fixed()).product()
}

/// A view if there is one, and otherwise one of a row-major copy.
pub(super) fn reshaped(to: &mut Lowering, x: &Value, shape: &Shape) -> Result<Value> {
    to.viewed(x, |x| x.reshaped(shape))
}

pub(super) fn narrowed(
    to: &mut Lowering,
    x: &Value,
    axis: usize,
    start: usize,
    length: usize,
) -> Result<Value> {
    if let Some(view) = x.narrowed(axis, start, length) {
        return Ok(view);
    }
    // A view cannot start at an offset that depends on the batch size.
    let samples = to.stored(x, x.stored(), &x.order_within_samples())?;
    to.viewed(&samples, |x| x.narrowed(axis, start, length))
}

/// Values side by side along an axis, in the order in which the largest lies.
pub(super) fn joined(
    to: &mut Lowering,
    parts: &[Value],
    axis: usize,
    output: &BlobType,
) -> Result<Value> {
    let largest =
        parts.iter().max_by_key(|part| (part.view.order().len(), part.ty.shape[axis].size(1)));
    let order = largest.expect("there is at least one part").order_within_samples();
    let dtype = if output.dtype == DType::F32 { to.factor_type(parts) } else { output.dtype };
    let runs =
        parts.iter().map(|part| run_of(&part.ty.shape, &order, axis)).collect::<Result<_>>()?;
    let blobs =
        parts.iter().map(|part| to.dense(part, dtype, &order)).collect::<Result<Vec<_>>>()?;
    let stored = BlobType::new(dtype, output.shape.clone());
    Ok(to.emit_dense(Work::Concat(runs), &blobs, stored, &order)?.with_dtype(output.dtype))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Concat {
    pub dim: isize,
}

impl Op for Concat {
    const NAME: &'static str = "concat";
    const SPLITS_ON_ANY_AXIS: bool = true;

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let [first, ..] = inputs else { bail!("it needs at least one input") };
        let (axis, _) = sample_axis(first, self.dim)?;
        let with = |size: Size| size.try_into().map(|dim: Dim| first.shape.with(axis, dim));
        let mut total = Size::from(0);
        for input in inputs {
            let (_, size) = sample_axis(input, self.dim)?;
            input.expect("each input", &first.with_shape(with(size.clone())?))?;
            total = total + size;
        }
        Ok(vec![first.with_shape(with(total)?)])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        let mut start = Size::from(0);
        for input in 0..b.inputs().len() {
            let (_, length) = sample_axis(&b.ty(b.input(input)), self.dim)?;
            b.give_op(input, Slice::new(self.dim, start.clone(), length.clone()), &[b.grad()])?;
            start = start + length;
        }
        Ok(())
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::PerSample
    }
}

impl Basic for Concat {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let axis = self.dim.rem_euclid(inputs[0].dims.len() as isize) as usize;
        let runs = |x: &Array| x.dims[axis] * x.stride(axis);
        let outer = 0..inputs[0].dims[..axis].iter().product();
        let joined = outer
            .flat_map(|i| inputs.iter().flat_map(move |x| &x.values[i * runs(x)..][..runs(x)]));
        outputs[0].values = joined.copied().collect();
    }

    fn lower(
        &self,
        to: &mut Lowering,
        inputs: &[Value],
        outputs: &[BlobType],
    ) -> Result<Vec<Value>> {
        let (axis, _) = sample_axis(&outputs[0], self.dim)?;
        Ok(vec![joined(to, inputs, axis, &outputs[0])?])
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Slice {
    pub dim: isize,
    start: Size,
    length: Size,
}

impl Slice {
    pub fn new(dim: isize, start: impl Into<Size>, length: impl Into<Size>) -> Self {
        Self { dim, start: start.into(), length: length.into() }
    }

    fn end(&self) -> Size {
        self.start.clone() + self.length.clone()
    }

    /// The entries that it keeps, once its sizes are numbers.
    fn kept(&self) -> Result<Range<usize>> {
        Ok(Dim::try_from(self.start.clone())?.fixed()?..Dim::try_from(self.end())?.fixed()?)
    }
}

impl Op for Slice {
    const NAME: &'static str = "slice";
    const SPLITS_ON_ANY_AXIS: bool = true;

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let [x] = arity(inputs)?;
        let (axis, size) = sample_axis(x, self.dim)?;
        let Self { start, length, .. } = self;
        let end = self.end();
        end.check()?;
        let is_outside = Size::from(0).exceeds(start.clone()) || end.exceeds(size.clone());
        ensure!(
            !is_outside && !start.has_batch() && !length.has_batch(),
            "entries {start}..{end} are outside a dimension of {size}"
        );
        ensure!(
            !Size::from(1).exceeds(length.clone()),
            "entries {start}..{end} leave nothing of a dimension of {size}"
        );
        Ok(vec![x.with_shape(x.shape.with(axis, Dim::try_from(length.clone())?))])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        let x = b.ty(b.input(0));
        let (axis, size) = sample_axis(&x, self.dim)?;
        let amounts = [self.start.clone(), size - self.end()];
        let [Some(before), Some(after)] = amounts.each_ref().map(Size::constant) else {
            return b.give_op(0, Pad { dim: self.dim, amounts, value: 0.0 }, &[b.grad()]);
        };
        let mut zeros = |size: i64| {
            let ty = BlobType::new(x.dtype, x.shape.with(axis, size as usize));
            (size > 0).then(|| b.apply(Constant::new(0.0, &ty), &[])).transpose()
        };
        let before = zeros(before)?;
        let after = zeros(after)?;
        let pieces: Vec<_> = [before, Some(b.grad()), after].into_iter().flatten().collect();
        b.give_op(0, Concat { dim: self.dim }, &pieces)
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::PerSample
    }
}

impl Basic for Slice {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let x = &inputs[0];
        let kept = self.kept().expect("a graph that is run has no named sizes");
        let axis = self.dim.rem_euclid(x.dims.len() as isize) as usize;
        let positions = (0..x.values.len()).filter(|&i| kept.contains(&x.coordinate(i, axis)));
        outputs[0].values = positions.map(|i| x.values[i]).collect();
    }

    fn lower(&self, to: &mut Lowering, inputs: &[Value], _: &[BlobType]) -> Result<Vec<Value>> {
        let (axis, _) = sample_axis(&inputs[0].ty, self.dim)?;
        let kept = self.kept()?;
        Ok(vec![narrowed(to, &inputs[0], axis, kept.start, kept.len())?])
    }
}

pub(crate) fn case(case: &mut Case) -> Blob {
    let x = case.features();
    let shape = x.ty().unwrap().shape;
    let axis = case.size(1..=shape.len() - 1);
    let (dim, size) =
        (axis as isize - (case.size(0..=1) * shape.len()) as isize, case.number(shape[axis]));
    match case.size(0..=5) {
        5 => {
            let both = concat(&[&x, &case.like(&x), &x], 0);
            narrow_sized(&both, 0, Size::batch(), Size::batch() * 2)
        }
        4 => {
            let ahead_of_batch = stack(&[&x, &case.like(&x)], 0);
            narrow(&concat(&[&ahead_of_batch, &case.like(&ahead_of_batch)], 0), 0, 1, 2)
        }
        3 => squeeze(&unsqueeze(&stack(&[&x, &case.like(&x)], dim), 1), 1),
        0 => reshape(&flatten(&x, 1), [collapse(&shape).unwrap(), Dim::Fixed(1)]),
        1 => {
            let width = case.width();
            let other = shape.with(axis, case.varying(width));
            concat(&[&x, &case.input(other), &x], dim)
        }
        _ => {
            let start = case.size(0..=size - 1);
            let length = case.size(1..=size - start);
            narrow_sized(&x, dim, start, case.varying(length))
        }
    }
}
