//! Random graphs of ops, with their gradients, give the same values fused and unfused.

use purine_compile::{
    Target,
    check::{Processor, Trial, cpus, evaluate},
};
use purine_core::{DType, Graph, passes::prune};
use purine_cuda::{Device, Gpu};
use purine_emulator::Emulator;
use purine_ops::{
    Blob,
    cases::Case,
    nn,
    op::{activation::*, attention::*, pool::*, reduce::*, shape::*, *},
    reference::Array,
};

use crate::{gpu, gradients, seeds};

/// An op of one or two blobs that keeps their shape.
fn random_op(case: &mut Case, x: &Blob, y: &Blob, is_smooth: bool) -> Blob {
    let shape = x.ty().unwrap().shape;
    let axis = case.size(1..=3);
    let dim = axis as isize;
    let size = x.size(dim).unwrap();
    let channels = x.size(1).unwrap();
    match case.size(0..=if is_smooth { 16 } else { 21 }) {
        0 => x + y,
        1 => tanh(&(x * y)),
        2 => x * case.input(&shape.with(axis, 1)[1..]) + case.input(&shape[3..]),
        3 => gelu(x) - silu(y),
        4 => x - mean_over(y, &[dim], true),
        5 => x / sqrt(&(mean_over(&(x * x), &[dim], true) + 0.5)),
        6 => softmax::softmax(x, dim) * size as f64,
        7 => x >> nn::LayerNorm::new().eps(0.1),
        8 => x >> nn::BatchNorm2d::new().eps(0.1),
        9 => random::dropout(x, 0.2),
        10 => narrow(&concat(&[x, y, x], dim), dim, case.size(0..=2 * size), size),
        11 => reshape(&sigmoid(&permute::transpose(x, 1, dim)), shape),
        12 => x * arithmetic::mean(&sigmoid(y)) + mean_over(y, &[0, dim], true),
        13 => (x >> nn::Linear::new(x.size(3).unwrap())) + y,
        14 => (x >> nn::Conv2d::new(channels, 3).padding(1)) + y,
        15 => x >> nn::AvgPool2d::new(3).stride(1).padding(1),
        16 => scaled_dot_product_attention(
            x,
            y,
            y,
            AttentionOptions::new().is_causal(case.rng.bool()),
        ),
        17 => relu(&(x >> nn::Conv2d::new(channels, 1))),
        18 => relu(&((x >> nn::Linear::new(x.size(3).unwrap())) + y)),
        19 => max_pool2d(&tanh(&(x + case.like(x))), PoolOptions::new(3).stride(1).padding(1)),
        20 => x - amax(&(y + case.like(y)), &[dim], true),
        _ => broadcast::r#where(&broadcast::gt(&case.like(x), y), x, &-y),
    }
}

/// A graph whose outputs are two of its values and all its gradients. A smooth one has no choices
/// that rounding could turn.
fn random_graph(seed: u64, is_smooth: bool) -> (Case, Graph) {
    let mut case = Case::new(seed);
    let sample = [case.size(2..=9), case.size(1..=5), case.width() + 1];
    let mut blobs = vec![case.batch_of(&sample), case.batch_of(&sample)];
    for _ in 0..case.size(2..=9) {
        let [x, y] =
            [2, 4].map(|back| blobs[blobs.len().saturating_sub(case.size(1..=back))].clone());
        blobs.push(random_op(&mut case, &x, &y, is_smooth));
    }
    let last = &blobs[blobs.len() - 1] + &blobs[blobs.len() - 2];
    let mut outputs = gradients(&mut case, &last);
    outputs.extend([blobs.swap_remove(case.size(0..=blobs.len() - 1)), last]);
    let mut graph = case.g.snapshot();
    for (index, output) in outputs.iter().enumerate() {
        graph.add_output(&index.to_string(), case.g.id_of(output).unwrap()).unwrap();
    }
    (case, prune(&graph).unwrap())
}

/// Compares each trial's outputs with the reference, and gives the ops that each has run.
fn compare(seed: u64, trials: &[Trial], tolerance: f64) -> Vec<usize> {
    let Target { gpu, cpu_bf16, .. } = trials[0].target;
    let (case, graph) = random_graph(seed, gpu.dtype.is_half() || cpu_bf16);
    let values = evaluate(&graph, case.batch, &case.feeds).unwrap();
    let source = |name: &str| graph.find(name).map(|blob| &values[blob.index()]);
    let norm = |x: &Array| x.values.iter().map(|x| x * x).sum::<f64>().sqrt();
    let expected: Vec<&Array> =
        graph.outputs().iter().map(|(_, blob)| &values[blob.index()]).collect();
    // A gradient may cancel to nothing, as that of a softmax's shift does.
    let floor = 0.1 * expected.iter().map(|x| norm(x)).fold(0.0, f64::max);
    let run = |trial: &Trial| {
        let compiled = trial.compile(&graph).unwrap();
        let outputs = trial.run(&compiled, source, case.batch, 0..case.batch).unwrap();
        for (index, (got, expected)) in outputs.iter().zip(&expected).enumerate() {
            let error = got.relative_error(expected) * norm(expected).max(1e-30)
                / norm(expected).max(floor);
            assert!(
                error < tolerance,
                "seed {seed}, fused: {}, output {index} is off by {error:e}",
                trial.optimised
            );
        }
        compiled.ops().count()
    };
    trials.iter().map(run).collect()
}

/// The unfused trial comes first.
fn assert_same_with_fewer_ops(
    seeds: impl Iterator<Item = u64>,
    trials: [Trial; 2],
    tolerance: f64,
) {
    let counts: Vec<Vec<usize>> = seeds.map(|seed| compare(seed, &trials, tolerance)).collect();
    let [unfused, fused] = [0, 1].map(|trial| counts.iter().map(|both| both[trial]).sum::<usize>());
    assert!(fused < unfused, "{fused} fused ops against {unfused}");
}

#[test]
fn on_each_instruction_set() {
    for cpu in &cpus().unwrap() {
        let trial = |optimised| Trial {
            processor: Processor::Cpu(cpu),
            target: Target::default(),
            optimised,
        };
        assert_same_with_fewer_ops(0..5 * seeds().end, [false, true].map(trial), 5e-5);
    }
}

#[test]
fn on_each_instruction_set_in_bf16() {
    for cpu in &cpus().unwrap() {
        let target = Target { cpu_bf16: true, ..Target::default() };
        let trial = |optimised| Trial { processor: Processor::Cpu(cpu), target, optimised };
        // The graph of seed 1 magnifies its roundings to 6%, on any back end.
        assert_same_with_fewer_ops(2..2 + seeds().end, [false, true].map(trial), 3e-2);
    }
}

#[test]
fn on_a_gpu_in_each_precision() {
    if !Emulator::gpus_here() {
        return;
    }
    let device = Device { gpu: Gpu::get(0).unwrap(), math: gpu::PLAIN };
    for (dtype, seeds, tolerance) in [(DType::F32, 0..10, 2e-4), (DType::BF16, 10..15, 3e-2)] {
        let trials = [false, true].map(|optimised| gpu::trial(&device, dtype, optimised));
        assert_same_with_fewer_ops(seeds, trials, tolerance);
    }
}
