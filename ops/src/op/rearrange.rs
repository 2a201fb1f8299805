//! Ops that mirror, rotate, repeat or blank the elements of a blob of any type, by their positions.

use purine_core::{DType, Dim, Result, Shape, Size, expr::Expr};

use super::{
    convert::{arange_sized, cast},
    exact::integer,
    permute::broadcast_to,
    pointwise::map,
    select::{counting, index, index_select, permuted},
    shape::{collapse, reshape, unsqueeze},
    size::size_value,
};
use crate::{Blob, cases::Case};

/// The matrices in the last two dimensions, with zeros above a diagonal. The main one is 0, and
/// those above it are positive.
#[track_caller]
pub fn tril(x: &Blob, diagonal: i64) -> Blob {
    triangle(x, diagonal, |own, boundary| own.not_above(boundary))
}

/// The matrices in the last two dimensions, with zeros below a diagonal.
#[track_caller]
pub fn triu(x: &Blob, diagonal: i64) -> Blob {
    triangle(x, diagonal, |own, boundary| boundary.not_above(own))
}

#[track_caller]
fn triangle(x: &Blob, diagonal: i64, keeps: for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>) -> Blob {
    x.attempt(|| {
        let sides = [x.dim(-2)?, x.dim(-1)?];
        let [row, column] = [0, 1].map(|axis| counting(x.builder(), &sides, axis));
        let kept = map([x, &row, &column], |[x, row, column]| {
            keeps(column - row, x.scope().integer(diagonal)).select(x, 0.0)
        });
        Ok(cast(&kept, x.ty()?.dtype))
    })
}

/// A diagonal of two dimensions, which are removed, as the new last one. The main diagonal is 0, and
/// a positive one starts that far along `dim2`.
#[track_caller]
pub fn diagonal(x: &Blob, offset: i64, dim1: isize, dim2: isize) -> Blob {
    x.attempt(|| {
        let shape = x.ty()?.shape;
        let axes = [x.axis(dim1)?, x.axis(dim2)?];
        x.require(axes[0] != axes[1], "a diagonal needs two different dimensions")?;
        let starts = [offset.saturating_neg().max(0), offset.max(0)];
        let [down, across] = [0, 1].map(|side| shape[axes[side]].formula() - starts[side]);
        let len = down.at_most(across);
        let exists = len.is_at_most(&Size::from(0)) != Some(true);
        x.require(exists, format_args!("it has no diagonal {offset}"))?;
        let steps = arange_sized(x.builder(), len);
        let others = (0..shape.len()).filter(|axis| !axes.contains(axis));
        if offset == 0 && axes.iter().all(|&axis| shape[axis].has_batch()) {
            // Two batch dimensions cannot be indexed as one, so each row gives its own entry.
            let order: Vec<usize> = axes.into_iter().chain(others).collect();
            let picked = index(&permuted(x, &order), &[Some(&steps), Some(&steps)]);
            return Ok(permuted(&picked, &Vec::from_iter((1..shape.len() - 1).chain([0]))));
        }

        let [rows, columns] =
            starts.map(|start| map([&steps], |[at]| at + at.scope().integer(start)));
        let order: Vec<usize> = others.chain(axes).collect();
        let mut indices = vec![None; shape.len() - 2];
        indices.extend([Some(&rows), Some(&columns)]);
        Ok(index(&permuted(x, &order), &indices))
    })
}

/// `x` with its entries in reverse order along some dimensions.
#[track_caller]
pub fn flip(x: &Blob, dims: &[isize]) -> Blob {
    x.attempt(|| {
        dims.iter().try_fold(x.clone(), |x, &dim| {
            let from_the_end = map([&arange_sized(x.builder(), x.dim(dim)?)], |[at]| -1.0 - at);
            Ok(index_select(&x, dim, &from_the_end))
        })
    })
}

/// `x` with its entries moved on by a shift along each of some dimensions, and those that leave at
/// one end put in at the other. With no dimensions, all elements move as one row.
#[track_caller]
pub fn roll(x: &Blob, shifts: &[i64], dims: &[isize]) -> Blob {
    x.attempt(|| {
        if let ([shift], []) = (shifts, dims) {
            let shape = x.ty()?.shape;
            let row = reshape(x, [collapse(&shape)?]);
            return Ok(reshape(&rolled(&row, *shift, 0)?, shape));
        }
        x.require(shifts.len() == dims.len(), "it takes one shift for each dimension")?;
        shifts.iter().zip(dims).try_fold(x.clone(), |x, (&shift, &dim)| rolled(&x, shift, dim))
    })
}

fn rolled(x: &Blob, shift: i64, dim: isize) -> Result<Blob> {
    let builder = x.builder();
    let len = x.dim(dim)?;
    let operands = [
        &arange_sized(builder, len),
        &integer(builder, shift),
        &size_value(builder, len, DType::I64),
    ];
    Ok(index_select(x, dim, &map(operands, |[at, shift, len]| (at - shift.fmod(len)).fmod(len))))
}

/// Copies of `x` side by side, so many along each of its last dimensions. Further counts add
/// dimensions in front.
#[track_caller]
pub fn tile(x: &Blob, times: impl Into<Shape>) -> Blob {
    let times = times.into();
    x.attempt(|| {
        let shape = x.ty()?.shape;
        let added = vec![Dim::Fixed(1); times.len().saturating_sub(shape.len())];
        let mut tiled = reshape(x, [&added[..], &shape].concat());
        let rank = added.len() + shape.len();
        for (axis, &count) in (0..rank).rev().zip(times.iter().rev()) {
            tiled = repeated(&tiled, axis, axis, count)?;
        }
        Ok(tiled)
    })
}

/// `x` with each entry along a dimension so many times in a row.
#[track_caller]
pub fn repeat_interleave(x: &Blob, repeats: impl Into<Dim>, dim: isize) -> Blob {
    let repeats = repeats.into();
    x.attempt(|| {
        let axis = x.axis(dim)?;
        repeated(x, axis, axis + 1, repeats)
    })
}

/// `x` repeated along a new axis, which is then merged with its neighbour `axis`.
fn repeated(x: &Blob, axis: usize, new_axis: usize, count: Dim) -> Result<Blob> {
    let shape = x.ty()?.shape;
    if count == Dim::Fixed(1) {
        return Ok(x.clone());
    }
    let single = unsqueeze(x, new_axis as isize);
    let copies = broadcast_to(&single, single.ty()?.shape.with(new_axis, count));
    Ok(reshape(&copies, shape.with(axis, collapse(&[shape[axis], count])?)))
}

pub(crate) fn case(case: &mut Case) -> Blob {
    let [rows, columns] = case.pair(2..=7);
    let channels = case.width();
    let x = case.images(&[channels, rows, columns]);
    let dim = case.rng.isize(0..4);
    match case.size(0..=5) {
        0 => [tril, triu][case.size(0..=1)](&x, case.rng.i64(-2..=2)),
        1 => diagonal(&x, case.rng.i64(-1..=1), -1, 2),
        2 => flip(&x, &[dim]),
        3 => roll(&x, &[case.rng.i64(-9..=9), 1], &[dim, -1]),
        4 => tile(&x, case.pair(1..=3)),
        _ => repeat_interleave(&x, case.size(1..=3), dim),
    }
}
