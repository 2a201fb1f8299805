//! The most arithmetic that a device can do, against which benchmarks state their speed.

use std::{hint::black_box, time::Instant};

use crate::{Cpu, simd::Vector};

/// Independent sums: enough to hide the latency of two multiply-add units.
const SUMS: usize = 12;
const ROUNDS: usize = 1 << 19;

impl Cpu {
    /// Times multiply-adds that never leave the registers, on every thread. In FLOP/s.
    pub fn peak(&self) -> f64 {
        let (chunks, start) = (16 * self.pool.threads(), Instant::now());
        self.pool.for_each(chunks, |_| {
            vectorised!(self, |V| {
                let (factor, mut sums) = (V::splat(black_box(0.5)), black_box([V::zero(); SUMS]));
                for _ in 0..ROUNDS {
                    for sum in &mut sums {
                        *sum = sum.mul_add(factor, factor);
                    }
                }
                let mut total = V::zero();
                for sum in sums {
                    total = total + sum;
                }
                black_box(total);
            })
        });
        (2 * self.lanes() * SUMS * ROUNDS * chunks) as f64 / start.elapsed().as_secs_f64()
    }
}
