//! Convolution with one filter for each channel. It has no matrix product in it, so vectors run along
//! the channels, and a tile is one vector of each of a few pixels in a row.

// Indices, not iterators: the loops must unroll fully for the values to stay in registers.
#![allow(clippy::needless_range_loop)]

mod sweep;

use smallvec::SmallVec;
use sweep::{MAX_TAPS, PIXELS, Sources, Sweep};

use super::{Conv, Method, Weights};
use crate::{
    Cpu, Finish,
    element::Element,
    gemm::{Span, Stream, wanted_tasks},
    parallel::{Disjoint, GRAIN, portion},
    partials,
    simd::Vector,
};

/// The fewest rows in a partial sum of a weight gradient.
const PART_ROWS: usize = 2;

pub(super) struct Depthwise {
    /// The filter's height and width.
    kernel: [usize; 2],
    channels: usize,
    /// The floats for each staged pixel, and for each tap of the weights.
    pitch: usize,
    output_height: usize,
    forward: Sweep,
    backward: Sweep,
}

/// One run of taps in one row of the filter, as the first tile of a phase meets it.
#[derive(Clone, Copy)]
struct Meeting {
    /// The first staged pixel.
    source: *const f32,
    /// The weights of each tap, or their gradients.
    weights: [*mut f32; MAX_TAPS],
    taps: usize,
}

/// One vector of channels, in some pixels of a phase.
#[derive(Clone, Copy)]
struct Tile {
    channel: usize,
    lanes: usize,
    /// How far its staged pixels are from a meeting's, and from each other.
    source: usize,
    source_step: usize,
    /// Where its pixels are in their row, how far apart, and how many of them the row has.
    start: usize,
    step: usize,
    pixels: usize,
}

type Sums<V> = [[V; 1]; PIXELS];

/// Each of these needs a meeting's pointers to be valid for the tile, and for `N` taps.
impl Tile {
    /// The staged pixels under the taps.
    #[inline(always)]
    unsafe fn window<V: Vector, const N: usize>(
        self,
        meeting: &Meeting,
    ) -> [V; PIXELS + MAX_TAPS - 1] {
        let mut window = [V::zero(); PIXELS + MAX_TAPS - 1];
        for pixel in 0..PIXELS + N - 1 {
            // SAFETY: the caller's promise.
            window[pixel] =
                unsafe { V::read(meeting.source.add(self.source + pixel * self.source_step)) };
        }
        window
    }

    /// Adds the weighted pixels to the sums.
    #[inline(always)]
    unsafe fn weigh<V: Vector, const N: usize>(self, meeting: &Meeting, sums: &mut Sums<V>) {
        // SAFETY: the caller's promise.
        unsafe {
            let window = self.window::<V, N>(meeting);
            for tap in 0..N {
                let weight = V::read(meeting.weights[tap].add(self.channel));
                for pixel in 0..PIXELS {
                    sums[pixel][0] = window[pixel + tap].mul_add(weight, sums[pixel][0]);
                }
            }
        }
    }

    /// Adds the pixels, times the output's gradient, to the weights' gradients.
    #[inline(always)]
    unsafe fn correlate<V: Vector, const N: usize>(self, meeting: &Meeting, grads: &Sums<V>) {
        // SAFETY: the caller's promise.
        unsafe {
            let window = self.window::<V, N>(meeting);
            for tap in 0..N {
                let total = meeting.weights[tap].add(self.channel);
                let mut sum = V::read(total);
                for pixel in 0..PIXELS {
                    sum = window[pixel + tap].mul_add(grads[pixel][0], sum);
                }
                sum.write(total);
            }
        }
    }

    /// Whether it has all its pixels and lanes, as nearly every tile does.
    #[inline(always)]
    fn is_whole<V: Vector>(self) -> bool {
        self.pixels == PIXELS && self.lanes == V::LANES
    }

    /// The offset of a pixel in its row, and its lanes: none beyond the row's end.
    #[inline(always)]
    fn cell(self, pixel: usize) -> (usize, usize) {
        if pixel < self.pixels { (self.start + pixel * self.step, self.lanes) } else { (0, 0) }
    }
}

/// Calls a method of a tile for each meeting.
macro_rules! meet {
    ($meetings:expr, $tile:ident.$method:ident::<$V:ident>($vectors:expr)) => {
        for meeting in $meetings {
            match meeting.taps {
                1 => $tile.$method::<$V, 1>(meeting, $vectors),
                2 => $tile.$method::<$V, 2>(meeting, $vectors),
                3 => $tile.$method::<$V, 3>(meeting, $vectors),
                _ => $tile.$method::<$V, 4>(meeting, $vectors),
            }
        }
    };
}

impl Depthwise {
    pub fn new(Conv { windows, channels, .. }: Conv) -> Self {
        Self {
            kernel: windows.map(|window| window.kernel),
            channels,
            pitch: sweep::pitch(channels),
            output_height: windows[0].output,
            forward: Sweep::forward(windows, channels),
            backward: Sweep::backward(windows, channels),
        }
    }

    fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The floats in the weights, with a row for each tap.
    fn by_tap_len(&self) -> usize {
        self.taps() * self.pitch
    }

    fn weight_grad_parts(&self, batch: usize, threads: usize) -> usize {
        wanted_tasks(threads).min(batch * self.output_height / PART_ROWS).max(1)
    }

    /// Visits the tiles of a row with their meetings, and meanwhile fetches some spans.
    #[inline(always)]
    fn each_tile<V: Vector>(
        &self,
        (sweep, sources): (&Sweep, &Sources),
        by_tap: *mut f32,
        ahead: [Span; 4],
        mut visit: impl FnMut(Tile, &[Meeting]),
    ) {
        /// The tiles between two rounds of prefetching.
        const STRETCH: usize = 2;
        let across: usize = sweep.phases.iter().map(|phase| phase.pixels.div_ceil(PIXELS)).sum();
        let stretches = across * self.channels.div_ceil(STRETCH * V::LANES);
        let mut ahead = ahead.map(|span| Stream::new(span, stretches));
        let source_step = sweep.source_step * self.pitch;
        let mut meetings: SmallVec<[Meeting; 16]> = SmallVec::new();
        for phase in &sweep.phases {
            meetings.clear();
            for &(tap_row, staged) in sources.rows {
                let weights =
                    |tap: usize| by_tap.wrapping_add((tap_row * self.kernel[1] + tap) * self.pitch);
                meetings.extend(phase.runs.iter().map(|run| Meeting {
                    source: staged.wrapping_add(run.column * self.pitch),
                    weights: run.taps.map(weights),
                    taps: run.len,
                }));
            }
            let meetings = &meetings[..];
            let step = phase.step * self.channels;
            for x in (0..phase.pixels).step_by(PIXELS) {
                for (index, channel) in (0..self.channels).step_by(V::LANES).enumerate() {
                    if index.is_multiple_of(STRETCH) {
                        ahead.iter_mut().for_each(Stream::advance);
                    }
                    let tile = Tile {
                        channel,
                        lanes: V::LANES.min(self.channels - channel),
                        source: x * source_step + channel,
                        source_step,
                        start: phase.first * self.channels + x * step + channel,
                        step,
                        pixels: PIXELS.min(phase.pixels - x),
                    };
                    visit(tile, meetings);
                }
            }
        }
    }

    /// Either of the passes that weigh a source's pixels.
    fn gather<T: Element>(
        &self,
        cpu: &Cpu,
        sweep: &Sweep,
        [source, w]: [&[T]; 2],
        finish: Finish<T>,
        out: &mut [T],
        scratch: &mut [f32],
    ) {
        let by_tap = &mut scratch[..self.by_tap_len()];
        cpu.rows(by_tap, self.pitch, 4 * self.pitch, |tap, row| {
            let weights = w[tap..].iter().step_by(self.taps());
            row.iter_mut().zip(weights).for_each(|(to, weight)| *to = weight.widened());
            row[self.channels..].fill(0.0);
        });
        finish.check(out.len());
        let len = sweep.width * self.channels;
        let rows = out.len() / len;
        // Long runs of rows, since neighbours share most of their source.
        let grains = rows * sweep.row_cost() * self.kernel[0] / GRAIN;
        let tasks = grains.clamp(1, wanted_tasks(cpu.pool.threads())).min(rows);
        let by_tap = &*by_tap;
        let out = Disjoint::new(out);
        cpu.pool.for_each(tasks, |task| {
            sweep.each_row(cpu, source, portion(rows, tasks, task), |row, sources| {
                // SAFETY: each row is one task's.
                let out = unsafe { out.part(row * len..(row + 1) * len) };
                self.gather_row(cpu, sweep, sources, by_tap, &finish.from(row * len, 0), out);
                cpu.pool.run_urgent();
            });
        });
    }

    /// One row of the result. The finish's operands start there too.
    fn gather_row<T: Element>(
        &self,
        cpu: &Cpu,
        sweep: &Sweep,
        sources: &Sources,
        by_tap: &[f32],
        finish: &Finish<T>,
        out: &mut [T],
    ) {
        let next_row = |blob: &[T]| Span::within(blob, out.len(), out.len());
        let [residual, gate] = finish.operands().map(next_row);
        let ahead = [sources.next, next_row(out), residual, gate];
        let out = out.as_mut_ptr();
        vectorised!(cpu, |V| self.each_tile::<V>(
            (sweep, sources),
            by_tap.as_ptr().cast_mut(),
            ahead,
            #[inline(always)]
            |tile, meetings| {
                let mut sums = [[finish.bias_at::<V>(tile.channel)]; PIXELS];
                // SAFETY: the staged rows hold whole tiles, the weights are only read, and the cells
                // lie in the row.
                unsafe {
                    meet!(meetings, tile.weigh::<V>(&mut sums));
                    if tile.is_whole::<V>() {
                        finish.store(
                            sums,
                            out,
                            #[inline(always)]
                            |pixel, _| (tile.start + pixel * tile.step, V::LANES),
                        );
                    } else {
                        finish.store(
                            sums,
                            out,
                            #[inline(always)]
                            |pixel, _| tile.cell(pixel),
                        );
                    }
                }
            }
        ));
    }

    /// Adds a row of the output's gradient to the weights' gradients.
    fn add_row<T: Element>(&self, cpu: &Cpu, sources: &Sources, dy: &[T], by_tap: &mut [f32]) {
        let none = Span::default();
        let ahead = [sources.next, Span::within(dy, dy.len(), dy.len()), none, none];
        vectorised!(cpu, |V| self.each_tile::<V>(
            (&self.forward, sources),
            by_tap.as_mut_ptr(),
            ahead,
            #[inline(always)]
            |tile, meetings| {
                let mut grads = [[V::zero()]; PIXELS];
                // SAFETY: the cells lie in the row, the staged rows hold whole tiles, and the sums are
                // borrowed.
                unsafe {
                    for pixel in 0..PIXELS {
                        let (at, lanes) = tile.cell(pixel);
                        grads[pixel] = [T::read(dy.as_ptr().add(at), lanes)];
                    }
                    meet!(meetings, tile.correlate::<V>(&grads));
                }
            }
        ));
    }
}

impl<T: Element> Method<T> for Depthwise {
    fn forward_scratch(&self, _: usize) -> usize {
        self.by_tap_len()
    }

    fn forward(
        &self,
        cpu: &Cpu,
        (x, w): (&[T], Weights<T>),
        finish: Finish<T>,
        y: &mut [T],
        scratch: &mut [f32],
    ) {
        let Weights::Plain(w) = w else { unreachable!("grouped filters are not packed") };
        self.gather(cpu, &self.forward, [x, w], finish, y, scratch);
    }

    fn input_grad_scratch(&self, _: usize) -> usize {
        self.by_tap_len()
    }

    fn input_grad(
        &self,
        cpu: &Cpu,
        operands: [&[T]; 2],
        finish: Finish<T>,
        dx: &mut [T],
        scratch: &mut [f32],
    ) {
        self.gather(cpu, &self.backward, operands, finish, dx, scratch);
    }

    fn weight_grad_scratch(&self, batch: usize, threads: usize) -> usize {
        self.weight_grad_parts(batch, threads) * self.by_tap_len()
    }

    fn weight_grad(&self, cpu: &Cpu, [dy, x]: [&[T]; 2], dw: &mut [f32], scratch: &mut [f32]) {
        let len = self.forward.width * self.channels;
        let rows = dy.len() / len;
        let parts = self.weight_grad_parts(rows / self.output_height, cpu.pool.threads());
        let sums = &mut scratch[..parts * self.by_tap_len()];
        cpu.rows(sums, self.by_tap_len(), GRAIN, |part, sums| {
            sums.fill(0.0);
            self.forward.each_row(cpu, x, portion(rows, parts, part), |row, sources| {
                self.add_row(cpu, sources, &dy[row * len..][..len], sums);
                cpu.pool.run_urgent();
            });
        });
        let (total, others) = sums.split_at_mut(self.by_tap_len());
        partials::add_up(cpu, total, others, true);
        cpu.rows(dw, self.taps(), 4 * self.taps(), |channel, filter| {
            let grads = total[channel..].iter().step_by(self.pitch);
            filter.iter_mut().zip(grads).for_each(|(to, &grad)| *to = grad);
        });
    }
}
