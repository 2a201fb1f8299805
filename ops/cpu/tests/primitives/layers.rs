//! Strided products, epilogues, and the primitives that index.

use fastrand::Rng;
use purine_core::{
    DType, Extent,
    primitive::{
        Conv, Convolution, Epilogue, Matrices, Pass, Picking, Pool, PoolPass, Product, Window, Work,
    },
};

use purine_cpu::{Cpu, Host};

use crate::harness::{Blob, CPUS, Case, assert_close, random_floats};

fn random_blob(rng: &mut Rng, dtype: DType, len: usize) -> Blob {
    Blob::rounded(dtype, &random_floats(rng, len))
}

/// The error of a result of this type, whose operands are exact.
fn tolerance(dtype: DType) -> f64 {
    if dtype == DType::BF16 { 4e-3 } else { 1e-4 }
}

/// The same case with its second operand packed beforehand, if it can be.
fn packed(case: &Case, cpu: &Cpu) -> Option<Case> {
    let (packing, len) = Host::packing(&case.primitive.work, case.inputs[1].dtype)?;
    let pack = Case::new(
        Work::Pack(packing),
        vec![case.inputs[1].clone()],
        vec![Blob::garbage(DType::F32, len)],
    );
    let mut case = case.clone();
    case.inputs[1] = pack.run(cpu).unwrap().remove(0);
    case.primitive.packed = Some(packing.form);
    Some(case)
}

fn widened(blob: &Blob) -> Vec<f64> {
    blob.scalars().into_iter().map(|scalar| scalar.value()).collect()
}

/// Adds the steps whose bits are set to a case, and to the results that are expected without them.
fn add_epilogue(rng: &mut Rng, case: &mut Case, steps: u8, channels: usize, expected: &mut [f64]) {
    let [bias, residual, relu, gate] = [1, 2, 4, 8].map(|bit| steps & bit != 0);
    case.primitive.epilogue = Epilogue { bias, residual, relu, gate, row_sums: false };
    let overwrites = rng.bool();
    let mut operand = |len: usize, overwritten: bool| {
        case.inputs.push(random_blob(rng, case.outputs[0].dtype, len));
        case.overwritten_by.push(overwritten.then_some(0));
        widened(&case.inputs[case.inputs.len() - 1])
    };
    let bias = bias.then(|| operand(channels, false));
    let residual = residual.then(|| operand(expected.len(), overwrites));
    let gate = gate.then(|| operand(expected.len(), false));
    for (at, value) in expected.iter_mut().enumerate() {
        *value += bias.as_ref().map_or(0.0, |bias| bias[at % channels]);
        *value += residual.as_ref().map_or(0.0, |residual| residual[at]);
        if relu && *value < 0.0 || gate.as_ref().is_some_and(|gate| gate[at] <= 0.0) {
            *value = 0.0;
        }
    }
}

#[test]
fn strided_products_agree_with_plain_loops() {
    for seed in 0..180 {
        let mut rng = Rng::with_seed(seed);
        let dtype = if seed < 90 { DType::F32 } else { DType::BF16 };
        let result_dtype = if seed < 150 { dtype } else { DType::F32 };
        let count = rng.choice([0, 1, 1, 1, 3]).unwrap();
        let [m, n] = [(); 2].map(|()| rng.choice([1, 5, 8, 17, 70]).unwrap());
        let k = rng.choice([0, 1, 9, 128, 1100, 2111]).unwrap();
        let mut inputs = Vec::new();
        let factors = [[m, k], [k, n]].map(|[rows, columns]| {
            let transposed = rng.bool();
            let [stored_rows, row] = if transposed { [columns, rows] } else { [rows, columns] };
            let stride = row + rng.choice([0, 0, 3]).unwrap();
            let step = rng.choice([0, stored_rows * stride + 2]).unwrap();
            let offset = rng.usize(..3);
            inputs.push(random_blob(&mut rng, dtype, offset + count * step + stored_rows * stride));
            Matrices {
                offset,
                step: Extent::fixed(step),
                stride: Extent::fixed(stride),
                transposed,
            }
        });
        let values = [widened(&inputs[0]), widened(&inputs[1])];
        let element = |factor: usize, index: usize, row: usize, column: usize| {
            let Matrices { offset, step, stride, transposed } = factors[factor];
            let [outer, inner] = if transposed { [column, row] } else { [row, column] };
            values[factor][offset + index * step.at(1) + outer * stride.at(1) + inner]
        };
        let result = |at: usize| -> f64 {
            let index = at / (m * n);
            (0..k)
                .map(|depth| {
                    element(0, index, at / n % m, depth) * element(1, index, depth, at % n)
                })
                .sum()
        };
        let mut expected: Vec<f64> = (0..count * m * n).map(result).collect();
        let product =
            Product { count: Extent::fixed(count), sizes: [m, n, k].map(Extent::fixed), factors };
        let mut case = Case::new(
            Work::Product(product),
            inputs,
            vec![Blob::garbage(result_dtype, expected.len())],
        );
        let steps = if count == 1 && rng.u8(..4) > 0 { rng.u8(..16) } else { 0 };
        add_epilogue(&mut rng, &mut case, steps, n, &mut expected);
        let label = format!("seed {seed}");
        // The threads decide how the columns are cut, and so how the depth is blocked.
        for cpu in CPUS.iter().flatten() {
            let results = case.run(cpu).unwrap();
            assert_close(&results[0], &expected, tolerance(result_dtype), &label);
            let again = packed(&case, cpu).filter(|_| cpu.pool.threads() == 2);
            match again {
                Some(again) => assert_close(
                    &again.run(cpu).unwrap()[0],
                    &expected,
                    tolerance(result_dtype),
                    &label,
                ),
                None => assert!(case.run(cpu).unwrap() == results, "{label}"),
            }
        }
    }
}

fn window(input: usize, kernel: usize, stride: usize) -> Window {
    let padding = kernel / 2;
    Window {
        input,
        output: (input + 2 * padding - kernel) / stride + 1,
        kernel,
        stride,
        padding,
        dilation: 1,
    }
}

/// Checks these epilogues against the same case with none.
fn check_epilogues(rng: &mut Rng, plain: &Case, epilogues: &[u8], channels: usize, label: &str) {
    for [_, cpu, _] in CPUS.iter() {
        let without = widened(&plain.run(cpu).unwrap()[0]);
        for &steps in epilogues {
            let mut case = plain.clone();
            let mut expected = without.clone();
            add_epilogue(rng, &mut case, steps, channels, &mut expected);
            assert_close(
                &case.run(cpu).unwrap()[0],
                &expected,
                1e-4,
                &format!("{label} with {steps:b}"),
            );
        }
    }
}

#[test]
fn every_method_of_convolution_takes_every_step_of_an_epilogue() {
    let mut rng = Rng::with_seed(0);
    // The side, channels, filters, groups, kernel and stride.
    let layers = [
        [9, 6, 10, 2, 3, 2],
        [8, 5, 7, 1, 1, 2],
        [9, 19, 19, 19, 3, 2],
        [30, 35, 41, 1, 3, 1],
        [6, 130, 150, 1, 3, 1],
    ];
    for [side, channels, filters, groups, kernel, stride] in layers {
        let conv = Conv { windows: [window(side, kernel, stride); 2], channels, filters, groups };
        let [x, w, y] = conv.lens(3);
        for (pass, read, written, channels) in
            [(Pass::Forward, x, y, filters), (Pass::InputGrad, y, x, channels)]
        {
            let work = Work::Convolution(Convolution { conv, pass, images: Extent::fixed(3) });
            let inputs = [read, w].map(|len| random_blob(&mut rng, DType::F32, len)).into();
            let plain = Case::new(work, inputs, vec![Blob::garbage(DType::F32, written)]);
            check_epilogues(
                &mut rng,
                &plain,
                &[1, 7, 10, 15],
                channels,
                &format!("{pass:?} of {conv:?}"),
            );
        }
    }
}

#[test]
fn packed_filters_give_what_plain_ones_do_in_every_form() {
    let mut rng = Rng::with_seed(0);
    let mut forms = std::collections::HashSet::new();
    // The batch, side, channels, filters, kernel and stride.
    let layers = [
        [1, 9, 3, 70, 7, 2],
        [1, 14, 66, 100, 3, 1],
        [2, 30, 35, 41, 3, 1],
        [1, 16, 127, 125, 3, 1],
        [1, 20, 33, 40, 5, 1],
        [1, 4, 64, 80, 3, 1],
        [20, 4, 64, 80, 3, 1],
    ];
    for ([batch, side, channels, filters, kernel, stride], dtype) in
        layers.into_iter().flat_map(|layer| [(layer, DType::F32), (layer, DType::BF16)])
    {
        let conv =
            Conv { windows: [window(side, kernel, stride); 2], channels, filters, groups: 1 };
        let [x, w, y] = conv.lens(batch);
        let work = Work::Convolution(Convolution {
            conv,
            pass: Pass::Forward,
            images: Extent::fixed(batch),
        });
        let inputs = [x, w].map(|len| random_blob(&mut rng, dtype, len));
        let plain = Case::new(work, inputs.into(), vec![Blob::garbage(dtype, y)]);
        for [_, cpu, _] in CPUS.iter() {
            let packed = packed(&plain, cpu).unwrap();
            forms.extend(packed.primitive.packed);
            let [got, expected] = [&packed, &plain].map(|case| widened(&case.run(cpu).unwrap()[0]));
            let error: f64 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let norm: f64 = expected.iter().map(|x| x * x).sum();
            assert!((error / norm).sqrt() < 2.0 * tolerance(dtype), "{conv:?} in {dtype}");
        }
    }
    assert_eq!(forms.len(), 5, "only {forms:?} were tried");
}

#[test]
fn max_pooling_routes_gradients_to_its_winners_through_an_epilogue() {
    let pool = |pass| Work::Pool(Pool { windows: [window(2, 3, 2); 2], channels: 1, pass });
    let outputs = vec![Blob::garbage(DType::F32, 1), Blob::garbage(DType::U8, 1)];
    let forward =
        Case::new(pool(PoolPass::Max), vec![Blob::floats(&[1.0, 4.0, 3.0, 2.0])], outputs);
    let [largest, winners]: [Blob; 2] = forward.run(&CPUS[0][0]).unwrap().try_into().unwrap();
    assert_eq!(largest.as_slice::<f32>(), [4.0]);
    let route = Case::new(
        pool(PoolPass::Route),
        vec![Blob::floats(&[7.0]), winners],
        vec![Blob::garbage(DType::F32, 4)],
    );
    assert_eq!(route.run(&CPUS[0][0]).unwrap()[0].as_slice::<f32>(), [0.0, 7.0, 0.0, 0.0]);
    check_epilogues(&mut Rng::with_seed(0), &route, &[2, 4, 8, 14], 1, "route");
}

#[test]
fn gathering_and_scattering_follow_indices_and_refuse_those_outside() {
    let cpu = &CPUS[0][0];
    let [len, count, inner] = [3, 2, 2].map(Extent::fixed);
    let picking = Picking { len, count, inner, whole_rows: true };
    let gather = |indices: &[i64]| {
        let inputs = vec![Blob::integers(&[1, 2, 3, 4, 5, 6]), Blob::integers(indices)];
        Case::new(Work::Gather(picking), inputs, vec![Blob::garbage(DType::I64, 4)]).run(cpu)
    };
    assert_eq!(gather(&[2, 0]).unwrap()[0].as_slice::<i64>(), [5, 6, 1, 2]);
    assert_eq!(gather(&[2, 3]).unwrap_err().to_string(), Picking::out_of_range(3, 3).to_string());
    let inputs = vec![Blob::floats(&[1.0, 2.0, 3.0, 4.0]), Blob::integers(&[1, 1])];
    let scatter = Case::new(Work::Scatter(picking), inputs, vec![Blob::garbage(DType::F32, 6)]);
    assert_eq!(scatter.run(cpu).unwrap()[0].as_slice::<f32>(), [0.0, 0.0, 4.0, 6.0, 0.0, 0.0]);
}

#[test]
fn concatenation_takes_runs_of_elements_in_turn() {
    let inputs = vec![Blob::integers(&[1, 2]), Blob::integers(&[3, 4, 5, 6])];
    let case = Case::new(Work::Concat(vec![1, 2]), inputs, vec![Blob::garbage(DType::I64, 6)]);
    assert_eq!(case.run(&CPUS[0][0]).unwrap()[0].as_slice::<i64>(), [1, 3, 4, 2, 5, 6]);
}
