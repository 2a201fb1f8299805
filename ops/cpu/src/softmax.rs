//! Softmax over the rows of a matrix, and what cross entropy needs of it.

use crate::{
    Cpu,
    simd::{self, Vector, math, zip},
};

/// An exponential costs about as much as moving this many elements.
const COST: usize = 4;

/// Ignores NaNs. The lanes are independent, so the compiler makes a vector of them.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    let larger = |top: f32, value: &f32| if *value > top { *value } else { top };
    let (mut tops, (chunks, rest)) = ([f32::NEG_INFINITY; 8], values.as_chunks::<8>());
    for chunk in chunks {
        tops = std::array::from_fn(|lane| larger(tops[lane], &chunk[lane]));
    }
    tops.iter().chain(rest).fold(f32::NEG_INFINITY, larger)
}

/// Replaces a row by its softmax times `scale`, and returns the logarithm of its normaliser.
pub fn row(cpu: &Cpu, row: &mut [f32], scale: f32) -> f32 {
    vectorised!(cpu, |V| {
        let top = largest(row);
        zip::<V, _, _>(
            [&mut *row],
            [],
            #[inline(always)]
            |[x], []| [math::exp(x - V::splat(top))],
        );
        let total = simd::sum::<V>(row);
        zip::<V, _, _>(
            [&mut *row],
            [],
            #[inline(always)]
            |[x], []| [x * V::splat(scale / total)],
        );
        top + total.ln()
    })
}

/// Replaces each row by its softmax.
pub fn rows(cpu: &Cpu, x: &mut [f32], width: usize) {
    cpu.rows(x, width, COST * width, |_, x| _ = row(cpu, x, 1.0));
}

/// Turns the gradient of the softmax `y` into that of its input.
pub fn gradient(cpu: &Cpu, grad: &mut [f32], y: &[f32], width: usize) {
    cpu.rows(grad, width, width, |index, grad| {
        let y = &y[index * width..][..width];
        vectorised!(cpu, |V| {
            let expected = V::splat(simd::dot::<V>(grad, y));
            zip::<V, _, _>(
                [&mut *grad],
                [y],
                #[inline(always)]
                |[grad], [y]| [y * (grad - expected)],
            );
        });
    });
}
