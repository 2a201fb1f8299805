//! Max and average pooling, and their gradients.

// Indices, not iterators: the loops must unroll fully for the values to stay in registers.
#![allow(clippy::needless_range_loop)]

use crate::{
    Cpu, Finish, Window,
    element::Element,
    parallel::Disjoint,
    simd::Vector,
    stencil::{Spot, Stencil, load, load_bytes, spots},
};

/// A pooling, prepared. Every window must cover at least one pixel.
pub(crate) struct Pooling {
    windows: [Window; 2],
    forward: Stencil,
    backward: Stencil,
}

/// The largest value under a window, and the first tap that holds it. A NaN is found by its effect on
/// the window's sum, and wins over everything but infinity.
#[inline(always)]
fn largest<V: Vector, const N: usize, T: Element>(x: &[T], spot: &Spot) -> [[V; N]; 2] {
    let (mut best, mut sum) = ([V::splat(f32::NEG_INFINITY); N], [V::zero(); N]);
    let mut winner = [V::splat(spot.first_tap()); N];
    spot.each(
        #[inline(always)]
        |at, tap: V| {
            let values = load::<V, N, _>(&x[at..]);
            for j in 0..N {
                let better = values[j].greater(best[j]);
                (best[j], winner[j]) =
                    (V::select(better, values[j], best[j]), V::select(better, tap, winner[j]));
                sum[j] = sum[j] + values[j];
            }
        },
    );
    for j in 0..N {
        let finite = V::select(sum[j].equal(sum[j]), best[j], sum[j]);
        best[j] = V::select(best[j].equal(V::splat(f32::INFINITY)), best[j], finite);
    }
    [best, winner]
}

/// The sum under a window, times `weight`.
#[inline(always)]
fn total<V: Vector, const N: usize, T: Element>(x: &[T], spot: &Spot, weight: f32) -> [V; N] {
    let mut sum = [V::zero(); N];
    spot.each(
        #[inline(always)]
        |at, _: V| {
            let values = load::<V, N, _>(&x[at..]);
            for j in 0..N {
                sum[j] = values[j].mul_add(V::splat(weight), sum[j]);
            }
        },
    );
    sum
}

impl Pooling {
    /// A pooling down and across images, of each channel separately.
    pub fn new(windows: [Window; 2], channels: usize) -> Self {
        let (forward, backward) =
            (Stencil::forward(windows, channels), Stencil::backward(windows, channels));
        Self { windows, forward, backward }
    }

    /// One over the number of pixels that an average is taken over.
    #[inline(always)]
    fn weight(&self, [y, x]: [usize; 2], count_padding: bool) -> f32 {
        let [down, across] = self.windows;
        let count = match count_padding {
            true => down.padded_len(y) * across.padded_len(x),
            false => down.covered(y).len() * across.covered(x).len(),
        };
        1.0 / count as f32
    }

    /// The largest value in each window, or NaN if there is one. Unless `winners` is empty, it gets
    /// the number of the first tap that holds that value.
    pub fn max<T: Element>(&self, cpu: &Cpu, x: &[T], y: &mut [T], winners: &mut [u8]) {
        let (recorded, winners) = (usize::from(!winners.is_empty()), Disjoint::new(winners));
        self.forward.rows(cpu, y, |row, y| {
            let len = recorded * y.len();
            // SAFETY: each row is visited once.
            let winners = unsafe { winners.part(row * len..(row + 1) * len) };
            spots!(cpu, self.forward, (x, row), |V, N, spot| {
                let [best, winner] = largest::<V, N, _>(x, &spot);
                spot.write(best, &Finish::NONE, y, spot.at);
                if !winners.is_empty() {
                    // Surplus lanes land on later spots, which overwrite them.
                    for j in 0..N {
                        winner[j].store_bytes(&mut winners[spot.at + j * V::LANES..]);
                    }
                }
            });
        });
    }

    /// Sends each window's gradient to its winner.
    pub fn route<T: Element>(
        &self,
        cpu: &Cpu,
        dy: &[T],
        winners: &[u8],
        finish: Finish<T>,
        dx: &mut [T],
    ) {
        self.backward.rows(cpu, dx, |row, dx| {
            let finish = finish.from(row * dx.len(), 0);
            spots!(cpu, self.backward, (dy, row), |V, N, spot| {
                let mut sum = [V::zero(); N];
                spot.each(
                    #[inline(always)]
                    |at, tap: V| {
                        let grads = load::<V, N, _>(&dy[at..]);
                        let winners = load_bytes::<V, N>(&winners[at..]);
                        for j in 0..N {
                            sum[j] = sum[j] + grads[j].kept(winners[j].equal(tap));
                        }
                    },
                );
                spot.write(sum, &finish, dx, spot.at);
            });
        });
    }

    /// [`route`](Self::route) for windows of any size, which finds the winners again.
    pub fn max_grad<T: Element>(&self, cpu: &Cpu, [dy, x, y]: [&[T]; 3], dx: &mut [T]) {
        let image_len = self.windows[0].input * self.backward.row_len();
        let (rows, width) = (self.windows[0].output, self.forward.row_len());
        cpu.rows(dx, image_len, image_len, |image, dx| {
            let x = &x[image * image_len..];
            dx.fill(T::default());
            for row in 0..rows {
                let [dy, y] = [dy, y].map(|all| &all[(image * rows + row) * width..]);
                spots!(cpu, self.forward, (x, row), |V, N, spot| {
                    let (best, mut unclaimed) =
                        (load::<V, N, _>(&y[spot.at..]), load::<V, N, _>(&dy[spot.at..]));
                    spot.each(
                        #[inline(always)]
                        |at, _: V| {
                            let mut claimed = load::<V, N, _>(&x[at..]);
                            for j in 0..N {
                                let found = claimed[j].equal(best[j]);
                                claimed[j] = V::select(found, unclaimed[j], V::zero());
                                unclaimed[j] = V::select(found, V::zero(), unclaimed[j]);
                            }
                            spot.write(
                                claimed,
                                &Finish { accumulate: true, ..Finish::NONE },
                                dx,
                                at,
                            );
                        },
                    );
                });
            }
        });
    }

    /// The mean of each window.
    pub fn average<T: Element>(&self, cpu: &Cpu, count_padding: bool, x: &[T], y: &mut [T]) {
        self.forward.rows(cpu, y, |row, y| {
            spots!(cpu, self.forward, (x, row), |V, N, spot| {
                let mean = total::<V, N, _>(x, &spot, self.weight(spot.position, count_padding));
                spot.write(mean, &Finish::NONE, y, spot.at);
            });
        });
    }

    /// Spreads each window's gradient evenly over it. `scratch` is as long as `dy`.
    pub fn average_grad<T: Element>(
        &self,
        cpu: &Cpu,
        count_padding: bool,
        dy: &[T],
        dx: &mut [T],
        scratch: &mut [f32],
    ) {
        let shares = &mut scratch[..dy.len()];
        let ([down, across], channels) = (self.windows, self.forward.channels);
        cpu.rows(shares, channels, channels, |pixel, shares| {
            let position = [pixel / across.output % down.output, pixel % across.output];
            let weight = self.weight(position, count_padding);
            shares
                .iter_mut()
                .zip(&dy[pixel * channels..])
                .for_each(|(share, dy)| *share = dy.widened() * weight);
        });
        let shares = &*shares;
        self.backward.rows(cpu, dx, |row, dx| {
            spots!(cpu, self.backward, (shares, row), |V, N, spot| {
                spot.write(total::<V, N, _>(shares, &spot, 1.0), &Finish::NONE, dx, spot.at);
            });
        });
    }
}
