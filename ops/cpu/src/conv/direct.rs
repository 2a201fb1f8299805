//! Convolution and its two gradients, each as a matrix product that reads the image in place.
//! The only copy is one that adds the border of zeros.

use super::{Conv, Method, Weights};
use crate::{
    Cpu, Finish, Window,
    element::Element,
    gemm::{self, Axis, Product, Right},
    transpose,
};

/// The method that suits every convolution.
pub(super) struct Direct(pub Conv);

impl std::ops::Deref for Direct {
    type Target = Conv;

    fn deref(&self) -> &Conv {
        &self.0
    }
}

/// A batch of images with a border of zeros.
#[derive(Clone, Copy)]
struct Bordered {
    size: [usize; 2],
    before: [usize; 2],
    after: [usize; 2],
    channels: usize,
}

impl Bordered {
    fn extent(&self, axis: usize) -> usize {
        self.before[axis] + self.size[axis] + self.after[axis]
    }

    /// The distances to the next image, row and column.
    fn strides(&self) -> [usize; 3] {
        let row = self.extent(1) * self.channels;
        [self.extent(0).saturating_mul(row), row, self.channels]
    }

    /// The elements that [`fill`](Self::fill) writes.
    fn len(&self, batch: usize) -> usize {
        if [self.before, self.after] == [[0; 2]; 2] {
            0
        } else {
            self.strides()[0].saturating_mul(batch)
        }
    }

    fn scratch<T: Element>(&self, batch: usize) -> usize {
        self.len(batch).div_ceil(T::PER_WORD)
    }

    /// The images with their border, in `scratch` unless there is none to add.
    fn fill<'a, T: Element>(
        &self,
        cpu: &Cpu,
        batch: usize,
        images: &'a [T],
        scratch: &'a mut [f32],
    ) -> &'a [T] {
        if self.len(batch) == 0 {
            return images;
        }
        let bordered = &mut bytemuck::cast_slice_mut(scratch)[..self.len(batch)];
        let (width, len) = (self.strides()[1], self.size[1] * self.channels);
        cpu.rows(bordered, width, width, |index, row| {
            let (image, y) = (index / self.extent(0), index % self.extent(0));
            let Some(y) = y.checked_sub(self.before[0]).filter(|&y| y < self.size[0]) else {
                return row.fill(T::default());
            };
            let (left, rest) = row.split_at_mut(self.before[1] * self.channels);
            left.fill(T::default());
            rest[..len].copy_from_slice(&images[(image * self.size[0] + y) * len..][..len]);
            rest[len..].fill(T::default());
        });
        bordered
    }
}

/// The input pixels along one axis that lie the same way between the strides, and so meet the same
/// taps. Their gradient is a convolution of the output's gradient with just those taps, reversed.
struct Phase {
    pixels: usize,
    taps: usize,
    first_tap: usize,
    tap_step: usize,
    /// The position in the bordered output that the first pixel meets through the first tap.
    origin: usize,
    /// How far back that position moves from tap to tap.
    retreat: usize,
}

impl Phase {
    fn new(window: &Window, border: usize, first_pixel: usize) -> Self {
        let Window { input, kernel, stride, padding, dilation, .. } = *window;
        let reach = first_pixel + padding + border * stride;
        let mut met = (0..kernel).filter(|tap| tap * dilation % stride == reach % stride);
        let taps = met.clone().count();
        let first_tap = met.next().unwrap_or(0);
        let tap_step = met.next().map_or(0, |second| second - first_tap);
        Self {
            pixels: (input - first_pixel).div_ceil(stride),
            taps,
            first_tap,
            tap_step,
            origin: (reach - first_tap * dilation) / stride,
            retreat: tap_step * dilation / stride,
        }
    }
}

impl Direct {
    fn input(&self) -> Bordered {
        let (size, border) = (self.windows.map(|w| w.input), self.windows.map(|w| w.padding));
        Bordered { size, before: border, after: border, channels: self.channels }
    }

    /// The output, with enough border for every input pixel to meet a position through every tap.
    fn output(&self) -> Bordered {
        let before = |w: Window| ((w.kernel - 1) * w.dilation).saturating_sub(w.padding) / w.stride;
        let after = |w: Window| ((w.input - 1 + w.padding) / w.stride).saturating_sub(w.output - 1);
        Bordered {
            size: self.windows.map(|w| w.output),
            before: self.windows.map(before),
            after: self.windows.map(after),
            channels: self.filters,
        }
    }

    /// The bordered input as a matrix with a row for each output pixel and a column for each tap.
    fn patches(&self, batch: usize, group: usize) -> (Axis, Axis) {
        let ([down, across], channels) = (self.windows, self.group_channels());
        let [image, row, column] = self.input().strides().map(|stride| stride as isize);
        let pixels = [
            (batch, image),
            (down.output, row * down.stride as isize),
            (across.output, column * across.stride as isize),
        ];
        let taps = [
            (down.kernel, row * down.dilation as isize),
            (across.kernel, column * across.dilation as isize),
            (channels, 1),
        ];
        (Axis::nested(0, pixels), Axis::nested(group * channels, taps))
    }

    fn phase_product<'a, T: Element>(
        &self,
        batch: usize,
        group: usize,
        first_pixel: [usize; 2],
        [dy, w]: [&'a [T]; 2],
        finish: Finish<'a, T>,
    ) -> Product<'a, T> {
        let (output, [down, across]) = (self.output(), self.windows);
        let [v, h] = [0, 1].map(|i| Phase::new(&self.windows[i], output.before[i], first_pixel[i]));
        let (filters, channels) = (self.group_filters(), self.group_channels());
        let pixels = |start, [image, row, column]: [usize; 3]| {
            let counts = [(batch, image), (v.pixels, row), (h.pixels, column)];
            Axis::nested(start, counts.map(|(count, stride)| (count, stride as isize)))
        };
        let taps = |start, [row, column, filter]: [isize; 3]| {
            Axis::nested(start, [(v.taps, row), (h.taps, column), (filters, filter)])
        };

        let [_, dy_row, dy_column] = output.strides();
        let dy_start = v.origin * dy_row + h.origin * dy_column + group * filters;
        let retreat = [v.retreat * dy_row, h.retreat * dy_column].map(|step| -(step as isize));
        let w_row = across.kernel * channels;
        let w_start =
            group * filters * self.filter_len() + v.first_tap * w_row + h.first_tap * channels;
        let w_steps = [v.tap_step * w_row, h.tap_step * channels, self.filter_len()];
        let dx_row = across.input * self.channels;
        let dx_start = first_pixel[0] * dx_row + first_pixel[1] * self.channels + group * channels;
        let dx_steps = [down.input * dx_row, down.stride * dx_row, across.stride * self.channels];
        Product {
            left: dy,
            rows: pixels(0, output.strides()),
            depth: taps(dy_start, [retreat[0], retreat[1], 1]),
            right: Right::Rows(w, taps(w_start, w_steps.map(|step| step as isize))),
            columns: channels,
            out_rows: pixels(dx_start, dx_steps),
            finish: finish.from(0, group * channels),
        }
    }

    fn weight_grad_parts(&self, batch: usize, threads: usize) -> usize {
        let sizes = [self.filter_len(), self.group_filters(), self.output_pixels(batch)];
        gemm::depth_parts(sizes, threads)
    }

    /// Whether the weight gradient's vectors run along the channels, which gives it as it is stored.
    /// Otherwise they run along the filters, where even a first layer is wide, and it is transposed.
    fn sums_along_channels(&self) -> bool {
        let [channels, filters] = [self.group_channels(), self.group_filters()];
        let waste = |width: usize| width.next_multiple_of(16) as f64 / width as f64;
        let is_wide = channels >= 48 && waste(channels) <= 1.05 * waste(filters);
        self.filter_len() == channels && (is_wide || channels >= 2 * filters)
    }
}

impl<T: Element> Method<T> for Direct {
    fn forward_scratch(&self, batch: usize) -> usize {
        self.input().scratch::<T>(batch)
    }

    fn forward(
        &self,
        cpu: &Cpu,
        (x, w): (&[T], Weights<T>),
        finish: Finish<T>,
        y: &mut [T],
        scratch: &mut [f32],
    ) {
        let batch = y.len() / (self.output_pixels(1) * self.filters);
        let x = self.input().fill(cpu, batch, x, scratch);
        for group in 0..self.groups {
            let (pixels, taps) = self.patches(batch, group);
            let first = group * self.group_filters();
            let product = Product {
                left: x,
                rows: pixels,
                depth: taps,
                right: match w {
                    Weights::Plain(w) => {
                        Right::Columns(&w[first * self.filter_len()..], self.filter_len())
                    }
                    Weights::Packed(panels) => Right::Packed(panels),
                },
                columns: self.group_filters(),
                out_rows: Axis::even(first, pixels.len(), self.filters),
                finish: finish.from(0, first),
            };
            product.run(cpu, y);
        }
    }

    fn input_grad_scratch(&self, batch: usize) -> usize {
        self.output().scratch::<T>(batch)
    }

    fn input_grad(
        &self,
        cpu: &Cpu,
        [dy, w]: [&[T]; 2],
        finish: Finish<T>,
        dx: &mut [T],
        scratch: &mut [f32],
    ) {
        let batch = dy.len() / (self.output_pixels(1) * self.filters);
        let dy = self.output().fill(cpu, batch, dy, scratch);
        let [rows, columns] = self.windows.map(|window| window.stride.min(window.input));
        for group in 0..self.groups {
            for first_pixel in (0..rows).flat_map(|row| (0..columns).map(move |x| [row, x])) {
                self.phase_product(batch, group, first_pixel, [dy, w], finish).run(cpu, dx);
            }
        }
    }

    fn weight_grad_scratch(&self, batch: usize, threads: usize) -> usize {
        let len = self.filter_len() * self.group_filters();
        let transposed = if self.sums_along_channels() { 0 } else { len };
        let sums = transposed + gemm::parts_scratch(self.weight_grad_parts(batch, threads), len);
        self.input().scratch::<T>(batch).saturating_add(sums)
    }

    fn weight_grad(&self, cpu: &Cpu, [dy, x]: [&[T]; 2], dw: &mut [f32], scratch: &mut [f32]) {
        let batch = dy.len() / (self.output_pixels(1) * self.filters);
        let filters = self.group_filters();
        let len = self.filter_len() * filters;
        let parts = self.weight_grad_parts(batch, cpu.pool.threads());
        let (sums, scratch) = scratch.split_at_mut(gemm::parts_scratch(parts, len));
        let (transposed, scratch) =
            scratch.split_at_mut(if self.sums_along_channels() { 0 } else { len });
        let x = self.input().fill(cpu, batch, x, scratch);
        for (group, dw) in dw.chunks_exact_mut(len).enumerate() {
            let (pixels, taps) = self.patches(batch, group);
            let grad_rows = Axis::even(group * filters, pixels.len(), self.filters);
            if self.sums_along_channels() {
                let product = Product {
                    left: dy,
                    rows: Axis::even(0, filters, 1),
                    depth: grad_rows,
                    right: Right::Rows(x.get(group * taps.len()..).unwrap_or_default(), pixels),
                    columns: taps.len(),
                    out_rows: Axis::even(0, filters, taps.len()),
                    finish: Finish::NONE,
                };
                product.sum_in_parts(cpu, parts, dw, sums);
                continue;
            }
            let product = Product {
                left: x,
                rows: taps,
                depth: pixels,
                right: Right::Rows(dy, grad_rows),
                columns: filters,
                out_rows: Axis::even(0, taps.len(), filters),
                finish: Finish::NONE,
            };
            product.sum_in_parts(cpu, parts, transposed, sums);
            transpose::matrices(cpu, [taps.len(), filters], transposed, dw);
        }
    }
}
