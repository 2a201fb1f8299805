//! Every method against plain loops in `f64`, at sizes that take each way of dividing the work. The
//! ops' own tests cover the odd corners, on sizes too small for that.

use half::bf16;

use super::*;
use crate::{Isa, Pool, Window};

/// The output and the two gradients.
fn naive(conv: Conv, batch: usize, [x, w, dy]: [&[f32]; 3]) -> [Vec<f64>; 3] {
    let Conv { windows: [down, across], channels, filters, .. } = conv;
    let [mut y, mut dx, mut dw] = [dy, x, w].map(|like| vec![0.0; like.len()]);
    let pixel = |w: Window, at: usize, tap: usize| {
        (at * w.stride + tap * w.dilation).checked_sub(w.padding).filter(|&p| p < w.input)
    };
    for (out, tap) in (0..conv.output_pixels(batch))
        .flat_map(|out| (0..down.kernel * across.kernel).map(move |tap| (out, tap)))
    {
        let (image, row, column) = (
            out / across.output / down.output,
            out / across.output % down.output,
            out % across.output,
        );
        let Some((v, h)) =
            pixel(down, row, tap / across.kernel).zip(pixel(across, column, tap % across.kernel))
        else {
            continue;
        };
        for filter in 0..filters {
            let first = filter / conv.group_filters() * conv.group_channels();
            let at_x = ((image * down.input + v) * across.input + h) * channels + first;
            let (at_w, at_y) =
                (filter * conv.filter_len() + tap * conv.group_channels(), out * filters + filter);
            for c in 0..conv.group_channels() {
                let [x, w, dy] = [x[at_x + c], w[at_w + c], dy[at_y]].map(f64::from);
                y[at_y] += x * w;
                dx[at_x + c] += dy * w;
                dw[at_w + c] += dy * x;
            }
        }
    }
    [y, dx, dw]
}

fn error<T: Element>(got: &[T], expected: &[f64]) -> f64 {
    let off: f64 = got
        .iter()
        .zip(expected)
        .map(|(&got, expected)| (f64::from(got.widened()) - expected).powi(2))
        .sum();
    (off / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

#[test]
fn every_method_is_within_2e_5_of_plain_loops() {
    check_methods(|x| x, |_| [2e-5; 3]);
}

/// The operands are exact, so only the results are rounded, and the planes of 2 × 2 tiles.
#[test]
fn in_bf16_every_method_is_within_a_rounding_of_plain_loops() {
    check_methods(
        bf16::from_f32,
        |tile| if tile == Some(2) { [6e-3; 3] } else { [2.5e-3, 2.5e-3, 2e-5] },
    );
}

/// `tolerances` gives those of the three passes, for the side of Winograd's tiles.
fn check_methods<T: Element>(narrow: fn(f32) -> T, tolerances: fn(Option<usize>) -> [f64; 3]) {
    let narrowed = |values: &[f32]| values.iter().map(|&x| narrow(x)).collect::<Vec<T>>();
    let mut tiles = std::collections::BTreeSet::new();
    // The least batch, side, channels and filters, and the kernel, stride and whether it is depthwise.
    let families = [
        (3, 30, 17, 30, 3, 1, false),
        (12, 33, 8, 17, 5, 1, false),
        (2, 5, 130, 150, 3, 1, false),
        (3, 7, 40, 100, 5, 1, false),
        (4, 20, 200, 220, 3, 1, false),
        (2, 9, 120, 70, 3, 2, false),
        (3, 20, 380, 390, 1, 1, false),
        (2, 50, 1, 60, 7, 2, false),
        (3, 20, 30, 0, 3, 1, true),
        (3, 20, 30, 0, 5, 2, true),
        (3, 14, 256, 70, 1, 1, false),
        (2, 9, 3, 0, 3, 2, true),
        (2, 9, 20, 0, 7, 1, true),
        (2, 13, 61, 58, 3, 1, false),
    ];
    for (seed, &(batch, side, channels, filters, kernel, stride, depthwise)) in
        (0..).zip(families.iter().cycle().take(21))
    {
        let mut rng = fastrand::Rng::with_seed(seed);
        let windows = [(); 2].map(|()| {
            let (input, padding) = (side + rng.usize(..4), rng.usize(..kernel));
            Window {
                input,
                output: (input + 2 * padding - kernel) / stride + 1,
                kernel,
                stride,
                padding,
                dilation: 1,
            }
        });
        let [channels, filters] = [channels, filters].map(|least| match least {
            0 | 1 => least + rng.usize(..3),
            256 => least, // A stride that crowds the cache.
            _ => least + rng.usize(..20),
        });
        let (filters, groups) = if depthwise { (channels, channels) } else { (filters, 1) };
        let conv = Conv { windows, channels, filters, groups };
        let lens = [
            batch * windows[0].input * windows[1].input * channels,
            filters * conv.filter_len(),
            conv.output_pixels(batch) * filters,
        ];
        let mut draw =
            |len: usize| (0..len).map(|_| narrow(rng.f32() - 0.5).widened()).collect::<Vec<_>>();
        let ([x, w, dy], bias, sum) = (lens.map(&mut draw), draw(filters), draw(lens[0]));

        let mut expected = naive(conv, batch, [&x, &w, &dy]);
        for (y, bias) in expected[0].iter_mut().zip(bias.iter().cycle()) {
            *y = (*y + f64::from(*bias)).max(0.0);
        }
        for (i, dx) in expected[1].iter_mut().enumerate() {
            *dx = if x[i] > 0.0 { *dx + f64::from(sum[i]) } else { 0.0 };
        }
        let [x, w, dy, bias, sum] = [x, w, dy, bias, sum].map(|values| narrowed(&values));
        for isa in Isa::available() {
            // The batch is short, as the last one of an epoch is.
            let planned = batch * rng.usize(1..=8);
            let threads = rng.choice([1, 2, 3, 64]).unwrap();
            let cpu = Cpu::new(Pool::pretending(threads), isa);
            let method = method::<T>(conv, planned);
            let stale = |len: usize| vec![f32::NAN; len];
            let mut y = narrowed(&stale(dy.len()));
            let mut dx = sum.clone();
            let mut dw = stale(w.len());
            let finish = Finish { bias: &bias, relu: true, ..Finish::NONE };
            let mut scratch = stale(method.forward_scratch(planned));
            method.forward(&cpu, (&x, Weights::Plain(&w)), finish, &mut y, &mut scratch);
            let finish = Finish { accumulate: true, gate: &x, ..Finish::NONE };
            let mut scratch = stale(method.input_grad_scratch(planned));
            method.input_grad(&cpu, [&dy, &w], finish, &mut dx, &mut scratch);
            let mut scratch = stale(method.weight_grad_scratch(planned, threads));
            method.weight_grad(&cpu, [&dy, &x], &mut dw, &mut scratch);
            let errors =
                [error(&y, &expected[0]), error(&dx, &expected[1]), error(&dw, &expected[2])];
            let tile = winograd::best_tile::<T>(conv, planned);
            tiles.insert(tile);
            let is_within = errors.iter().zip(tolerances(tile)).all(|(&error, most)| error < most);
            assert!(is_within, "{conv:?} on {threads} threads of {isa}: {errors:?}");
        }
    }
    assert_eq!(tiles.len(), if T::PAIRED { 3 } else { 2 }, "only {tiles:?} were tried");
}
