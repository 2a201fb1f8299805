//! Ops among blobs that lie on several places. Each takes one blob from every member of a group, and
//! gives each member a result on its own place.

use purine_core::{
    AnyOp, Backward, Batching, BlobId, BlobType, DType, Dim, Graph, Op, Place, Result, Site, Size,
    bail, ensure,
    structural::{Add, Copy},
};
use serde::{Deserialize, Serialize};

use super::{
    convert::cast,
    shape::{builder_of, concat, split_sized},
    structural::copy,
};
use crate::{Blob, cases::Case, definition::Composite, extend::extend_many};

/// The sum of blobs of one type, on the place of each.
#[track_caller]
pub fn all_reduce(blobs: &[&Blob]) -> Vec<Blob> {
    among(blobs, |_| Ok(AllReduce.into()))
}

/// The sum of blobs of one type, cut along `dim` into one piece for the place of each. The pieces are
/// as even as they can be.
#[track_caller]
pub fn reduce_scatter(blobs: &[&Blob], dim: isize) -> Vec<Blob> {
    among(blobs, |first| {
        let whole = first.dim(dim)?.formula();
        let cut = |index: usize| whole.clone() * index / blobs.len();
        let sizes = (0..blobs.len()).map(|index| cut(index + 1) - cut(index)).collect();
        Ok(ReduceScatter { dim, sizes }.into())
    })
}

/// The blobs joined along `dim`, on the place of each.
#[track_caller]
pub fn all_gather(blobs: &[&Blob], dim: isize) -> Vec<Blob> {
    among(blobs, |_| Ok(AllGather { dim }.into()))
}

/// Wires the op that `choose` gives for the first blob. After a mistake, every result carries it.
#[track_caller]
fn among(blobs: &[&Blob], choose: impl FnOnce(&Blob) -> Result<AnyOp>) -> Vec<Blob> {
    let builder = builder_of(blobs);
    builder.note(std::panic::Location::caller());
    let wire = || {
        let Some(first) = blobs.first() else { bail!("a collective needs at least one blob") };
        let op = choose(first)?;
        let places = blobs.iter().map(|x| place_of(x)).collect::<Result<Vec<_>>>()?;
        // Each member widens its own blob, which would otherwise travel to the first for that.
        let dtype = first.ty()?.dtype;
        let wide = if dtype.is_half() { DType::F32 } else { dtype };
        let mut inputs = Vec::new();
        for (x, &place) in blobs.iter().zip(&places) {
            x.require(x.ty()?.dtype == dtype, format_args!("each blob must hold {dtype}"))?;
            inputs.push(builder.at(place, || cast(x, wide)));
        }
        let (attributes, inputs) = (op.attributes()?, Vec::from_iter(&inputs));
        let results =
            builder.at(places[0], || builder.apply_named(op.name(), attributes, &inputs))?;
        let placed = |(result, place): (Blob, Place)| {
            builder.at(place, || cast(&result.apply(Copy, &[]), dtype))
        };
        Ok(results.into_iter().zip(places).map(placed).collect())
    };
    wire().unwrap_or_else(|error| vec![builder.failed(error); blobs.len().max(1)])
}

fn place_of(x: &Blob) -> Result<Place> {
    let id = x.id()?;
    Ok(x.builder().edit(|graph| graph[id].place))
}

fn sum_of(terms: &[Blob]) -> Blob {
    terms[0].builder().apply(Add, &Vec::from_iter(terms))
}

/// Gives each input the gradient that another collective makes of the outputs' gradients.
fn give_all(b: &mut Backward, op: impl Into<AnyOp>) -> Result<()> {
    let grads = b.grads().to_vec();
    let given = b.apply_many(op, &grads)?;
    given.into_iter().enumerate().try_for_each(|(input, grad)| b.give(input, grad))
}

/// How an op that cuts or joins along `dim` treats samples.
fn batching_along(dim: isize, ty: &BlobType) -> Batching {
    let mixes = ty.shape.axis(dim).is_ok_and(|axis| ty.shape[axis].has_batch());
    if mixes { Batching::Mixes } else { Batching::PerSample }
}

/// See [`all_reduce`].
#[derive(Serialize, Deserialize)]
pub struct AllReduce;

impl Op for AllReduce {
    const NAME: &'static str = "purine.all_reduce";
    const SPLITS_ON_ANY_AXIS: bool = true;

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        Ok(vec![Add.infer(inputs)?.remove(0); inputs.len()])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        give_all(b, Self)
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::PerSample
    }
}

impl Composite for AllReduce {
    fn compose(&self, inputs: &[Blob]) -> Result<Vec<Blob>> {
        Ok(vec![sum_of(inputs); inputs.len()])
    }
}

/// See [`reduce_scatter`].
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReduceScatter {
    dim: isize,
    /// Of each member's piece.
    sizes: Vec<Size>,
}

impl ReduceScatter {
    /// Cuts one member's term into the pieces for all.
    pub fn cut(&self, graph: &mut Graph, term: BlobId, site: &Site) -> Result<Vec<BlobId>> {
        extend_many(graph, &[term], site, |term| Ok(split_sized(&term[0], &self.sizes, self.dim)))
    }
}

impl Op for ReduceScatter {
    const NAME: &'static str = "purine.reduce_scatter";
    const SPLITS_ON_ANY_AXIS: bool = true;

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let total = Add.infer(inputs)?.remove(0);
        let axis = total.shape.axis(self.dim)?;
        let whole = total.shape[axis];
        let members = inputs.len();
        ensure!(self.sizes.len() == members, "it needs one size for each input");
        let piece = |size: &Size| {
            let dim = Dim::try_from(size.clone()).ok().filter(|&dim| dim != Dim::Fixed(0));
            let Some(dim) = dim.filter(|dim| dim.has_batch() == whole.has_batch()) else {
                bail!("a dimension of {whole} cannot be cut into {members} pieces");
            };
            Ok(total.with_shape(total.shape.with(axis, dim)))
        };
        let pieces = self.sizes.iter().map(piece).collect::<Result<_>>()?;
        let covered = Dim::try_from(self.sizes.iter().cloned().sum::<Size>())?;
        ensure!(covered.may_equal(whole), "its pieces make {covered}, not {whole}");
        Ok(pieces)
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        give_all(b, AllGather { dim: self.dim })
    }

    fn batching(&self, inputs: &[BlobType]) -> Batching {
        batching_along(self.dim, &inputs[0])
    }
}

impl Composite for ReduceScatter {
    fn compose(&self, inputs: &[Blob]) -> Result<Vec<Blob>> {
        Ok(split_sized(&sum_of(inputs), &self.sizes, self.dim))
    }
}

/// See [`all_gather`].
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AllGather {
    dim: isize,
}

impl AllGather {
    /// Joins the blobs of all members into the result of one.
    pub fn join(&self, graph: &mut Graph, blobs: &[BlobId], site: &Site) -> Result<BlobId> {
        Ok(extend_many(graph, blobs, site, |blobs| Ok(vec![self.joined(blobs)]))?[0])
    }

    fn joined(&self, blobs: &[Blob]) -> Blob {
        concat(&Vec::from_iter(blobs), self.dim)
    }

    /// The size of a member's blob along the dimension.
    fn size_of(&self, ty: &BlobType) -> Result<Size> {
        Ok(ty.shape[ty.shape.axis(self.dim)?].formula())
    }
}

impl Op for AllGather {
    const NAME: &'static str = "purine.all_gather";
    const SPLITS_ON_ANY_AXIS: bool = true;

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let [first, ..] = inputs else { bail!("it needs at least one input") };
        let axis = first.shape.axis(self.dim)?;
        let with = |size: Size| {
            Dim::try_from(size).map(|dim| first.with_shape(first.shape.with(axis, dim)))
        };
        let mut total = Size::from(0);
        for input in inputs {
            let size = self.size_of(input)?;
            input.expect("each input", &with(size.clone())?)?;
            total = total + size;
        }
        Ok(vec![with(total)?; inputs.len()])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        let sizes = b.inputs().iter().map(|&input| self.size_of(&b.ty(input)));
        let sizes = sizes.collect::<Result<_>>()?;
        give_all(b, ReduceScatter { dim: self.dim, sizes })
    }

    fn batching(&self, inputs: &[BlobType]) -> Batching {
        batching_along(self.dim, &inputs[0])
    }
}

impl Composite for AllGather {
    fn compose(&self, inputs: &[Blob]) -> Result<Vec<Blob>> {
        Ok(vec![self.joined(inputs); inputs.len()])
    }
}

pub(crate) fn case(case: &mut Case) -> Blob {
    let members = case.size(1..=3);
    let width = members + case.size(0..=4);
    let shape = [Dim::BATCH, case.size(1..=3).into(), case.varying(width)];
    let member = |index: usize| copy(&case.input(shape), &format!("cpu:{}", index % 2));
    let blobs: Vec<Blob> = (0..members).map(member).collect();
    let blobs = Vec::from_iter(&blobs);
    let results = match case.size(0..=3) {
        0 => all_reduce(&blobs),
        1 => reduce_scatter(&blobs, -1),
        2 => all_gather(&Vec::from_iter(&reduce_scatter(&blobs, 2)), 2),
        _ => all_gather(&blobs, 0),
    };
    let weighted: Vec<Blob> = results.iter().map(|result| result * case.like(result)).collect();
    concat(&Vec::from_iter(&weighted), -1)
}
