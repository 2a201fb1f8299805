//! Moves samples between ops that work on different shares of a batch.
//!
//! An op knows only the number of its own samples. So they pass through a **table** of fixed size,
//! with one row for each sample that a share can have. The rows that a short batch lacks are zeros.

use purine_core::{
    BlobId, BlobType, DType, Dim, Graph, Result, Shape, Share, Site, Size, bail, expr::Fold,
};

use crate::{
    Blob,
    extend::extend,
    op::{
        convert::{arange_sized, cast},
        permute::transpose,
        pointwise::map,
        shape::{Concat, Reshape},
        take::{Put, Take},
    },
};

/// The type of a table with so many rows, for the samples of a blob of type `ty`.
pub fn table_type(ty: &BlobType, rows: usize) -> Result<BlobType> {
    Ok(BlobType::new(element_for(ty.dtype), [rows.into(), width_of(&ty.shape)?]))
}

/// The table of a blob's samples, which are those of `share`.
pub fn to_table(graph: &mut Graph, blob: BlobId, share: Share, site: &Site) -> Result<BlobId> {
    let ty = graph[blob].ty.clone();
    extend(graph, [blob], site, |[x]| {
        let rows = as_rows(&cast(x, element_for(ty.dtype)), &ty.shape, Dim::BATCH)?;
        let put = Put { axis: 0, len: share.len.into(), fold: Fold::Sum };
        Ok(rows.apply(put, &[&positions(x, share.start)]))
    })
}

/// The tables of neighbouring shares as one.
pub fn join_tables(graph: &mut Graph, tables: &[BlobId], site: &Site) -> Result<BlobId> {
    graph.apply(Concat { dim: 0 }, tables, site)
}

/// The samples of the site's share as a blob of type `ty`, from a table whose first row is sample `start`.
pub fn from_table(
    graph: &mut Graph,
    table: BlobId,
    start: usize,
    ty: &BlobType,
    site: &Site,
) -> Result<BlobId> {
    extend(graph, [table], site, |[table]| picked(table, start, ty))
}

/// Adds an input that is fed the samples of `share` alone, and gives them as a blob of type `ty`. The
/// input has a number in place of the batch size, and room for at least one sample.
pub fn input_of_share(
    graph: &mut Graph,
    name: &str,
    ty: &BlobType,
    share: Share,
    site: &Site,
) -> Result<BlobId> {
    let count = share.len.max(1);
    let axis = batch_axis(&ty.shape)?;
    let entries = Dim::try_from(ty.shape[axis].formula() / Size::batch() * count)?;
    let input = graph.input(name, ty.with_shape(ty.shape.with(axis, entries)), site.place)?;
    extend(graph, [input], site, |[x]| {
        picked(&as_rows(x, &ty.shape, count.into())?, share.start, ty)
    })
}

/// Each sample's row in a table whose first is sample `start`.
fn positions(beside: &Blob, start: usize) -> Blob {
    let in_whole_batch = arange_sized(beside.builder(), Size::batch());
    map([&in_whole_batch], |[position]| position - position.scope().integer(start as i64))
}

/// A matrix with one row for each sample of `x`, whose samples lie as they do in `shape`.
fn as_rows(x: &Blob, shape: &Shape, rows: Dim) -> Result<Blob> {
    let leading = transpose(x, 0, batch_axis(shape)? as isize);
    Ok(leading.apply(Reshape { shape: [rows, width_of(shape)?].into() }, &[]))
}

fn picked(table: &Blob, start: usize, ty: &BlobType) -> Result<Blob> {
    let axis = batch_axis(&ty.shape)?;
    let rows = table.apply(Take { axis: 0 }, &[&positions(table, start)]);
    let shape = ty.shape.with(0, ty.shape[axis]).with(axis, ty.shape[0]);
    let leading = rows.apply(Reshape { shape }, &[]);
    Ok(cast(&transpose(&leading, 0, axis as isize), ty.dtype))
}

/// The elements of one sample.
fn width_of(shape: &Shape) -> Result<Dim> {
    Dim::try_from(shape.count() / Size::batch())
}

/// The type in which a table keeps elements. `f32` holds all narrower ones exactly.
fn element_for(dtype: DType) -> DType {
    if dtype.size() < 4 { DType::F32 } else { dtype }
}

fn batch_axis(shape: &Shape) -> Result<usize> {
    let mut axes = (0..shape.len()).filter(|&axis| shape[axis].has_batch());
    let (Some(axis), None) = (axes.next(), axes.next()) else {
        bail!("{shape} has more than one batch dimension, so its samples cannot be told apart");
    };
    Ok(axis)
}
