//! Every family's generated cases, on each instruction set of this processor.

use std::collections::BTreeSet;

use purine_compile::{
    Target,
    check::{Processor, Trial, check, check_gradients, check_kernels, cpus, evaluate, inputs_of},
};
use purine_core::{DType, Dim};
use purine_ops::{
    cases::{Case, FAMILIES, Wire, op_names},
    nn::BatchNorm2d,
    op::*,
};

use crate::{gpu::rounded, gradients, seeds, with_gradients};

fn check_case(seed: u64, wire: Wire) -> purine_core::Result<()> {
    let mut case = Case::new(seed);
    let output = wire(&mut case);
    if case.differentiable {
        return check(&output, case.batch, &case.feeds);
    }
    output.ty().and(check_kernels(&case.g.snapshot(), case.batch, &case.feeds)).map(drop)
}

/// Lists the first failure of each family.
fn assert_of_every_family(check: impl Fn(u64, Wire) -> purine_core::Result<()>) {
    // Bytes are unpacked only on GPUs.
    let families = FAMILIES.iter().filter(|(name, _)| *name != "pixels");
    let failure = |&(name, wire): &(&str, Wire)| {
        seeds().find_map(|seed| Some(format!("{name}, seed {seed}: {}", check(seed, wire).err()?)))
    };
    let failures: Vec<String> = families.filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_op_matches_its_reference_and_finite_differences() {
    assert_of_every_family(check_case);
}

#[test]
fn every_op_that_multiplies_matches_its_reference_in_bf16() {
    let cpus = cpus().unwrap();
    // The best instruction set may have the instruction, and the first runs its model.
    let trials = [&cpus[0], &cpus[cpus.len() - 1]].map(|cpu| Trial {
        processor: Processor::Cpu(cpu),
        target: Target { cpu_bf16: true, ..Target::default() },
        optimised: true,
    });
    assert_of_every_family(|seed, wire| {
        let (case, graph) = with_gradients(seed, wire);
        let products: Vec<_> = graph.ops().filter(|&op| flops(&graph, op) > 0.0).collect();
        if products.is_empty() {
            return Ok(());
        }
        let values = evaluate(&graph, case.batch, &case.feeds)?;
        for op in products {
            let types = graph.types(&graph[op].inputs);
            let inputs = rounded(&inputs_of(&graph, op, &values)?, &types, DType::BF16);
            trials
                .iter()
                .try_for_each(|trial| trial.check_op(&graph, op, &inputs, case.batch, 1.5e-2))?;
        }
        Ok(())
    });
}

#[test]
fn every_gradient_can_be_differentiated_again() {
    assert_of_every_family(|seed, wire| {
        let mut case = Case::new(seed);
        let output = wire(&mut case);
        // Squared, so that even a linear op has a second derivative.
        let grads = gradients(&mut case, &(&output * &output));
        let penalty =
            grads.iter().map(|grad| arithmetic::mean(&(grad * grad))).reduce(|a, b| a + b);
        let penalty = penalty.filter(|_| seed.is_multiple_of(3));
        penalty
            .map_or(Ok(()), |penalty| check_gradients(&penalty, case.batch, &case.feeds).map(drop))
    });
}

#[test]
fn every_op_is_in_some_case() {
    let mut seen = BTreeSet::new();
    for &(_, wire) in FAMILIES {
        for (_, graph) in (0..40).map(|seed| with_gradients(seed, wire)) {
            seen.extend(graph.ops().map(|op| graph[op].op.name()));
        }
    }
    assert_eq!(seen, op_names().into_iter().collect());
}

/// Generated cases are too small to be shared among threads or cut into blocks.
pub const LARGE: [Wire; 9] = [
    |case| {
        let x = case.batch_of(&[20, 23, 25]);
        activation::relu(&((&x >> BatchNorm2d::new()) + &x))
    },
    |case| pool::max_pool2d(&case.batch_of(&[20, 23, 25]), pool::PoolOptions::new(2)),
    |case| {
        let x = case.batch_of(&[3, 40, 37]);
        conv::conv2d(&x, &case.input([17, 3, 3, 3]), None, conv::ConvOptions::new().padding(1))
    },
    |case| {
        let x = case.batch_of(&[70, 5, 4]);
        let weight = case.input([210, 70, 3, 3]);
        conv::conv2d(&x, &weight, Some(&case.input([210])), conv::ConvOptions::new().stride([1, 2]))
    },
    |case| {
        let x = case.input([Dim::Batch(30), 601.into()]);
        linear::linear(&x, &case.input([75, 601]), Some(&case.input([75])))
    },
    |case| {
        let x = &case.batch_of(&[24, 45, 41]) >> BatchNorm2d::new();
        pool::max_pool2d(&activation::tanh(&x), pool::PoolOptions::new(3).stride(2))
    },
    |case| {
        let x = case.batch_of(&[130, 300]);
        shape::concat(&[&softmax::softmax(&x, 1), &random::dropout(&x, 0.3)], 1)
    },
    |case| loss::cross_entropy(&case.batch_of(&[9000]), &case.labels(9000)),
    |case| {
        let [query, key, value] = [(); 3].map(|()| case.batch_of(&[1, 150, 8]));
        let options = attention::AttentionOptions::new().is_causal(true).dropout_p(0.1);
        attention::scaled_dot_product_attention(&query, &key, &value, options)
    },
];

#[test]
fn kernels_are_right_on_blobs_that_span_many_tasks() {
    for (index, wire) in LARGE.into_iter().enumerate() {
        check_case(1, wire).unwrap_or_else(|error| panic!("case {index}: {error}"));
    }
}

#[test]
fn differentiating_through_an_op_without_a_gradient_names_it() {
    let mut case = Case::new(0);
    let logits = case.batch_of(&[3]);
    let labels = case.labels(3);
    let accuracy = case.g.scope("head", || loss::accuracy(&logits, &labels, 1));
    let error = check(&accuracy, case.batch, &case.feeds).unwrap_err().to_string();
    assert!(error.starts_with("head: op `top_k` has no gradient"), "{error}");
}
