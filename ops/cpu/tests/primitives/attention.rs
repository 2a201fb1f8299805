//! Attention and its gradients against plain loops over whole rows of scores.

use fastrand::Rng;
use purine_core::{
    DType, Dim, Extent, View,
    expr::{Number, Scalar},
    primitive::{Attention, Work},
    random,
};

use crate::harness::{Blob, Case, assert_close, random_floats, random_floats_of};

/// Values, and how they are viewed.
struct Operand {
    values: Vec<f32>,
    view: View,
}

impl Operand {
    /// It moves along the axes in `order`, from the outermost, with a gap after the innermost.
    fn new(rng: &mut Rng, dtype: DType, sizes: [usize; 4], order: &[usize]) -> Self {
        let mut view = View { offset: rng.usize(..3), ..View::repeated(4) };
        let mut stride = 1;
        for (depth, &axis) in order.iter().rev().enumerate() {
            view.strides[axis] = Extent::fixed(stride);
            stride = stride * sizes[axis] + if depth == 0 { rng.usize(..2) } else { 0 };
        }
        Self { values: random_floats_of(dtype, rng, view.reach(&sizes, 1)), view }
    }

    fn at(&self, index: [usize; 4]) -> f64 {
        let moved: usize =
            index.iter().zip(&self.view.strides).map(|(at, stride)| at * stride.at(1)).sum();
        self.values[self.view.offset + moved].into()
    }
}

/// The output, the logarithms of the normalisers, and the three gradients.
fn naive(
    sizes: &Attention,
    samples: usize,
    [q, k, v, grad]: &[Operand; 4],
    mask: Option<&Operand>,
    random_keys: &[i64],
) -> [Vec<f64>; 5] {
    let Attention { heads, key_heads, queries, keys, width, value_width, causal, .. } = *sizes;
    let [scale, dropout] = [sizes.scale.value(), sizes.dropout.value()];
    let mut output = vec![0.0; samples * queries * heads * value_width];
    let mut logarithms = Vec::new();
    let mut dq = vec![0.0; samples * queries * heads * width];
    let mut dk = vec![0.0; samples * keys * key_heads * width];
    let mut dv = vec![0.0; samples * keys * key_heads * value_width];
    for row in 0..samples * heads * queries {
        let [s, h, i] = [row / queries / heads, row / queries % heads, row % queries];
        let g = h / (heads / key_heads);
        let power = |j: usize| {
            let product: f64 = (0..width).map(|c| q.at([s, h, i, c]) * k.at([s, g, j, c])).sum();
            let score = scale * product + mask.map_or(0.0, |mask| mask.at([s, h, i, j]));
            if causal && j > i { 0.0 } else { score.exp() }
        };
        let powers: Vec<f64> = (0..keys).map(power).collect();
        let normaliser: f64 = powers.iter().sum();
        logarithms.push(if normaliser == 0.0 { f64::INFINITY } else { normaliser.ln() });
        if normaliser == 0.0 {
            continue;
        }
        let factor = |j: usize| {
            let fraction =
                random::fraction(random_keys[s] as u64, ((h * queries + i) * keys + j) as u32);
            if f64::from(fraction) >= dropout { 1.0 / (1.0 - dropout) } else { 0.0 }
        };
        let weight_grad = |j: usize| {
            factor(j)
                * (0..value_width).map(|c| grad.at([s, h, i, c]) * v.at([s, g, j, c])).sum::<f64>()
        };
        let weight_grads: Vec<f64> = (0..keys).map(weight_grad).collect();
        let mean = powers.iter().zip(&weight_grads).map(|(power, grad)| power * grad).sum::<f64>()
            / normaliser;
        let query = (s * queries + i) * heads + h;
        for j in 0..keys {
            let key = (s * keys + j) * key_heads + g;
            let weight = powers[j] / normaliser;
            let kept = weight * factor(j);
            for c in 0..value_width {
                output[query * value_width + c] += kept * v.at([s, g, j, c]);
                dv[key * value_width + c] += kept * grad.at([s, h, i, c]);
            }
            let product_grad = scale * weight * (weight_grads[j] - mean);
            for c in 0..width {
                dq[query * width + c] += product_grad * k.at([s, g, j, c]);
                dk[key * width + c] += product_grad * q.at([s, h, i, c]);
            }
        }
    }
    [output, logarithms, dq, dk, dv]
}

/// Makes a mask zero for some keys and hides all from a later one on, as padding and causality do.
fn make_triangular(rng: &mut Rng, mask: &mut Operand, [queries, keys]: [usize; 2]) {
    let hiding = rng.choice([f32::NEG_INFINITY, f32::MIN]).unwrap();
    let blur = rng.choice([0, 9]).unwrap();
    let step = mask.view.strides[2].at(1);
    for query in 0..queries {
        let row = &mut mask.values[mask.view.offset + query * step..][..keys];
        let seen = keys.min(query + 1 + rng.usize(..3));
        row[..seen].copy_from_slice(&random_floats(rng, seen));
        row[..seen.saturating_sub(blur)].fill(0.0);
        row[seen..].fill(hiding);
    }
}

fn check(
    seed: u64,
    dtype: DType,
    [samples, key_heads, group, queries, keys, width, value_width]: [usize; 7],
) {
    let mut rng = Rng::with_seed(seed);
    let heads = key_heads * group;
    let shapes = [
        [heads, queries, width],
        [key_heads, keys, width],
        [key_heads, keys, value_width],
        [heads, queries, value_width],
    ];
    let operands = shapes.map(|[heads, tokens, width]| {
        let order = rng.choice([[0, 1, 2, 3], [0, 2, 1, 3], [2, 0, 1, 3]]).unwrap();
        Operand::new(&mut rng, dtype, [samples, heads, tokens, width], &order)
    });
    let mask = rng.bool().then(|| {
        let orders: [&[usize]; 7] =
            [&[0, 1, 2, 3], &[2, 3], &[2, 3], &[2, 3], &[3, 2], &[0, 3], &[1, 2]];
        let order = rng.choice(orders).unwrap();
        let mut mask = Operand::new(&mut rng, DType::F32, [samples, heads, queries, keys], order);
        mask.values
            .iter_mut()
            .filter(|value| **value < -0.3)
            .for_each(|value| *value = f32::NEG_INFINITY);
        if order == [2, 3] && samples > 0 {
            make_triangular(&mut rng, &mut mask, [queries, keys]);
        }
        mask
    });
    let dropout = rng.choice([0.0, 0.25]).unwrap();
    let random_keys: Vec<i64> = (0..samples).map(|_| rng.i64(..)).collect();
    let mut sizes = Attention {
        samples: Dim::Batch(1).into(),
        heads,
        key_heads,
        queries,
        keys,
        width,
        value_width,
        scale: Scalar::new(Number::F32, 0.75),
        dropout: Scalar::new(Number::F32, dropout),
        causal: seed.is_multiple_of(2),
        operands: [0, 1, 2].map(|index| operands[index].view.clone()),
        mask: mask.as_ref().map(|mask| mask.view.clone()),
        grad: None,
    };
    let expected = naive(&sizes, samples, &operands, mask.as_ref(), &random_keys);

    let label = format!("seed {seed}");
    let run = |sizes: &Attention, further: &[Blob], expected: &[Vec<f64>]| {
        let mut inputs: Vec<Blob> =
            operands[..3].iter().map(|operand| Blob::rounded(dtype, &operand.values)).collect();
        inputs.extend_from_slice(further);
        inputs.extend(mask.as_ref().map(|mask| Blob::floats(&mask.values)));
        inputs.extend((dropout > 0.0).then(|| Blob::integers(&random_keys)));
        let is_normaliser = |index: usize| sizes.grad.is_none() && index == 1;
        let output = |(index, values): (usize, &Vec<f64>)| {
            Blob::garbage(if is_normaliser(index) { DType::F32 } else { dtype }, values.len())
        };
        let outputs = expected.iter().enumerate().map(output).collect();
        let work = Work::Attention(Box::new(sizes.clone()));
        let case = Case {
            samples: 0..samples,
            batch: samples + seed as usize % 2,
            ..Case::new(work, inputs, outputs)
        };
        let mut results = case.run_everywhere(&label);
        for (got, expected) in results.iter().flat_map(|results| results.iter().zip(expected)) {
            // The weights and their gradients are rounded too, and a gradient adds up hundreds of them.
            assert_close(got, expected, if got.dtype == DType::F32 { 3e-5 } else { 4e-2 }, &label);
        }
        results.swap_remove(0)
    };
    let mut further = run(&sizes, &[], &expected[..2]);
    further.push(Blob::rounded(dtype, &operands[3].values));
    sizes.grad = Some(operands[3].view.clone());
    run(&sizes, &further, &expected[2..]);
}

#[test]
fn short_attention_agrees_with_plain_loops() {
    for seed in 0..120 {
        let mut rng = Rng::with_seed(!seed);
        let [queries, keys] = [(); 2].map(|()| rng.choice([1, 2, 7, 32, 51, 101]).unwrap());
        let [width, value_width] = [(); 2].map(|()| rng.choice([1, 5, 16, 21]).unwrap());
        check(
            seed,
            if seed < 80 { DType::F32 } else { DType::BF16 },
            [rng.usize(..3), rng.usize(1..3), rng.usize(1..3), queries, keys, width, value_width],
        );
    }
}

#[test]
fn long_attention_that_is_summed_in_parts_agrees_with_plain_loops() {
    for seed in 0..2 {
        check(seed, DType::F32, [1, 1, 3, 200, 230, 8, 9]);
        check(seed + 2, DType::F32, [2, 1, 1, 530, 300, 4, 8]);
        check(seed + 4, DType::BF16, [1, 1, 2, 200, 230, 16, 10]);
    }
}

#[test]
fn a_row_of_the_lowest_float_shares_its_weight_among_all_keys() {
    let keys = 40;
    let view = |strides: [usize; 4]| View {
        offset: 0,
        strides: strides.map(Extent::fixed).into_iter().collect(),
    };
    let sizes = Attention {
        samples: Extent::ONE,
        heads: 1,
        key_heads: 1,
        queries: 2,
        keys,
        width: 1,
        value_width: 1,
        scale: Scalar::new(Number::F32, 1.0),
        dropout: Scalar::new(Number::F32, 0.0),
        causal: false,
        operands: [(); 3].map(|()| view([0, 0, 1, 1])),
        mask: Some(view([0, 0, keys, 1])),
        grad: None,
    };
    let mut mask = vec![f32::MIN; 2 * keys];
    mask[0] = 0.0;
    let values: Vec<f32> = (1..=keys).map(|value| value as f32).collect();
    let inputs = [&[0.0; 2][..], &vec![0.0; keys], &values, &mask].map(Blob::floats);
    let case = Case::new(
        Work::Attention(sizes.into()),
        inputs.into(),
        vec![Blob::garbage(DType::F32, 2); 2],
    );
    for results in case.run_everywhere("lowest") {
        assert_close(&results[0], &[1.0, 20.5], 1e-6, "lowest");
    }
}
