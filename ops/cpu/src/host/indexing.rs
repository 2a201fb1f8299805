//! The primitives that move elements along one axis.

use purine_core::{
    DType, Result,
    expr::{Fold, Scalar},
    primitive::{Picking, Resample},
};

use crate::{Io, Kernel, axis, element::Element};

pub(super) fn resample(resample: &Resample) -> Result<Kernel> {
    let narrowed = |&(at, weight): &(usize, Scalar)| (at, weight.value() as f32);
    let taps: axis::Taps =
        resample.taps.iter().map(|taps| taps.iter().map(narrowed).collect()).collect();
    let sizes = [resample.len, resample.inner];
    Kernel::new(move |io| axis::resample(io.cpu, &taps, io.input(0), sizes, io.output(0)))
}

/// The sizes in this step, and the indices, which are all within the table.
fn checked<'a>(picking: Picking, io: &Io<'a>) -> Result<(axis::Picking, &'a [i64])> {
    let [len, count, inner] =
        [picking.len, picking.count, picking.inner].map(|size| size.at(io.batch()));
    let indices: &[i64] = io.input(1);
    match indices.iter().find(|&&index| !(0..len as i64).contains(&index)) {
        Some(&stray) => Err(Picking::out_of_range(stray, len)),
        None => Ok((axis::Picking { len, count, inner, whole_rows: picking.whole_rows }, indices)),
    }
}

pub(super) fn gather(picking: Picking, dtype: DType) -> Result<Kernel> {
    Kernel::fallible(move |io| {
        let (picking, indices) = checked(picking, io)?;
        match dtype.size() {
            1 => picking.gather::<u8>(io.cpu, io.input(0), indices, io.output(0)),
            2 => picking.gather::<u16>(io.cpu, io.input(0), indices, io.output(0)),
            4 => picking.gather::<u32>(io.cpu, io.input(0), indices, io.output(0)),
            _ => picking.gather::<u64>(io.cpu, io.input(0), indices, io.output(0)),
        }
        Ok(())
    })
}

pub(super) fn scatter<T: Element>(picking: Picking) -> Result<Kernel> {
    Kernel::fallible(move |io| {
        let (picking, indices) = checked(picking, io)?;
        let add = |sum: f32, value: T| sum + value.widened();
        picking.scatter(io.cpu, io.input(0), indices, io.output(0), add);
        Ok(())
    })
}

pub(super) fn scatter_integers(picking: Picking, fold: Fold) -> Result<Kernel> {
    Kernel::fallible(move |io| {
        let (picking, indices) = checked(picking, io)?;
        let step = |so_far, value| fold.apply(Scalar::integer(so_far), Scalar::integer(value)).bits;
        picking.scatter(io.cpu, io.input(0), indices, io.output(0), step);
        Ok(())
    })
}

pub(super) fn concat(runs: &[usize], dtype: DType) -> Result<Kernel> {
    let runs: Vec<usize> = runs.iter().map(|run| run * dtype.size()).collect();
    let width: usize = runs.iter().sum();
    Kernel::new(move |io| {
        let joined = io.output::<u8>(0);
        io.cpu.rows(joined, width, width / size_of::<f32>(), |row, mut rest| {
            for (input, &run) in io.inputs.iter().zip(&runs) {
                rest[..run].copy_from_slice(&input[row * run..][..run]);
                rest = &mut rest[run..];
            }
        });
    })
}
