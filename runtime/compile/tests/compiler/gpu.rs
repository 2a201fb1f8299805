//! Every family's generated cases on a GPU: a real one if there is one, and otherwise the emulator.

use std::collections::BTreeSet;

use purine_compile::{
    Target,
    check::{Processor, Trial, evaluate, inputs_of},
};
use purine_core::{BlobType, DType};
use purine_cuda::{Device, Gpu, Math};
use purine_emulator::Emulator;
use purine_ops::{
    cases::{FAMILIES, op_names},
    op::flops,
    reference::Array,
};

use crate::with_gradients;

pub const PLAIN: Math =
    Math { tf32: false, deterministic: false, without_cudnn: false, sizes_vary: false };

pub fn trial(device: &Device, dtype: DType, optimised: bool) -> Trial<'_> {
    let mut target = Target::default();
    target.gpu.dtype = dtype;
    Trial { processor: Processor::Gpu(device), target, optimised }
}

/// Floats as a type holds them. Otherwise a sum that nearly cancels would magnify their rounding.
pub fn rounded(inputs: &[Array], types: &[BlobType], dtype: DType) -> Vec<Array> {
    let round = |(input, ty): (&Array, &BlobType)| match ty.dtype {
        DType::F32 => Array::from(&input.to_tensor(dtype).unwrap()),
        _ => input.clone(),
    };
    inputs.iter().zip(types).map(round).collect()
}

#[test]
fn every_op_matches_its_reference_in_every_precision() {
    if !Emulator::gpus_here() {
        return;
    }
    // The options of cuBLAS and cuDNN, and the 16-bit types, reach an op alone only if it multiplies.
    // cuDNN may choose Winograd's method or an FFT.
    let for_products = [
        (DType::F32, PLAIN, 1e-4),
        (DType::F32, Math { tf32: true, ..PLAIN }, 5e-3),
        (DType::F32, Math { deterministic: true, ..PLAIN }, 1e-4),
        (DType::F32, Math { without_cudnn: true, ..PLAIN }, 1e-4),
        (DType::BF16, PLAIN, 1.5e-2),
        (DType::BF16, Math { without_cudnn: true, ..PLAIN }, 1.5e-2),
        (DType::F16, PLAIN, 2e-3),
    ];
    let gpu = Gpu::get(0).unwrap();
    // Every failure is listed, since time on a real GPU is scarce.
    let mut failures = Vec::new();
    let mut seen = BTreeSet::new();
    for &(family, wire) in FAMILIES {
        for seed in 0..40 {
            let (case, graph) = with_gradients(seed, wire);
            // Each new loop is a compilation, so later seeds run only the ops that earlier ones lacked.
            let ops: Vec<_> =
                graph.ops().filter(|&op| seen.insert(graph[op].op.name()) || seed < 4).collect();
            if ops.is_empty() {
                continue;
            }
            let values = evaluate(&graph, case.batch, &case.feeds).unwrap();
            for op in ops {
                let inputs = inputs_of(&graph, op, &values).unwrap();
                let modes = if flops(&graph, op) > 0.0 {
                    &for_products[..]
                } else {
                    &[(DType::F32, PLAIN, 2e-5)]
                };
                for &(dtype, math, tolerance) in modes {
                    let device = Device { gpu, math };
                    let inputs = rounded(&inputs, &graph.types(&graph[op].inputs), dtype);
                    let checked = trial(&device, dtype, true)
                        .check_op(&graph, op, &inputs, case.batch, tolerance);
                    failures.extend(
                        checked
                            .err()
                            .map(|error| format!("{family}, seed {seed}, {math:?}: {error}")),
                    );
                }
            }
        }
    }
    assert!(
        failures.is_empty(),
        "{} failures:\n{}",
        failures.len(),
        failures[..failures.len().min(40)].join("\n")
    );
    assert_eq!(seen, op_names().into_iter().collect());
}
