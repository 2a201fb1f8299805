//! The real cuDNN has an engine for each convolution and attention of the benchmarks' networks, on
//! GPUs that are only described. `.ci/extended cudnn` runs this. It shows neither values nor speed.
//!
//! `PURINE_TEST_ONLY` holds words, all of which a case's line must have.

use std::{env, time::Instant};

use purine_core::{
    BlobType, DType, Dim, Extent, Shape, View,
    expr::{Number, Scalar},
    primitive::{Attention, Call, Conv, Convolution, Epilogue, Pass, Primitive, Window, Work},
};
use purine_cuda::{DescribedGpu, Math};

const BARE: Epilogue =
    Epilogue { bias: false, residual: false, relu: false, gate: false, row_sums: false };
const PLAIN: Math =
    Math { tf32: false, deterministic: false, without_cudnn: false, sizes_vary: false };

/// The properties that differ among the GPUs: each one's name, and its values.
const GPUS: [&str; 3] = ["h100", "a100", "rtx4090"];
const PROPERTIES: [(&str, [usize; 3]); 10] = [
    ("totalGlobalMem", [80 << 30, 80 << 30, 24 << 30]),
    ("deviceVer", [900, 800, 890]),
    ("multiProcessorCount", [132, 108, 128]),
    ("maxSharedMemoryPerBlockOptin", [232_448, 166_912, 101_376]),
    ("maxCtasPerSM", [32, 32, 24]),
    ("maxThreadsPerSM", [2048, 2048, 1536]),
    ("smClockRateKHz", [1_980_000, 1_410_000, 2_520_000]),
    ("memClockRateKHz", [2_619_000, 1_593_000, 10_501_000]),
    ("memoryBusWidth", [5120, 5120, 384]),
    ("l2CacheSize", [50 << 20, 40 << 20, 72 << 20]),
];
const SHARED_PROPERTIES: &str = r#"
    "warpSize": 32, "maxThreadsPerBlock": 1024, "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2147483647, 65535, 65535], "regsPerBlock": 65536, "maxRegistersPerSM": 65536,
    "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
    "oversizedSharedMemoryPerBlock": 0, "supportCoopLaunch": 1, "isTccDriver": 0, "pciDeviceId": 0,
    "cudaDeviceId": 0, "smCountOrigin": 0, "driverVer": 13000"#;

fn described(gpu: usize) -> DescribedGpu {
    let own = PROPERTIES.map(|(name, values)| format!("{name:?}: {}", values[gpu])).join(", ");
    let json = format!("{{\"deviceName\": {:?}, {own}, {SHARED_PROPERTIES}}}", GPUS[gpu]);
    DescribedGpu::new(&json, PROPERTIES[0].1[gpu]).unwrap()
}

struct Case {
    name: String,
    primitive: Primitive,
    inputs: Vec<BlobType>,
    batch: usize,
}

/// A square convolution that keeps the size of its images, apart from its stride.
fn conv(side: usize, channels: usize, filters: usize, kernel: usize, stride: usize) -> Conv {
    let output = side.div_ceil(stride);
    let padding = if kernel == stride { 0 } else { kernel / 2 };
    let window = Window { input: side, output, kernel, stride, padding, dilation: 1 };
    Conv { windows: [window; 2], channels, filters, groups: 1 }
}

fn nin() -> Vec<Conv> {
    let blocks =
        [(32, 5, [3, 192, 160, 96]), (16, 5, [96, 192, 192, 192]), (8, 3, [192, 192, 192, 10])];
    let block = |(side, kernel, widths): (usize, usize, [usize; 4])| {
        [0, 1, 2].map(|at| conv(side, widths[at], widths[at + 1], [kernel, 1, 1][at], 1))
    };
    blocks.into_iter().flat_map(block).collect()
}

fn googlenet() -> Vec<Conv> {
    let mut all = vec![conv(224, 3, 64, 7, 2), conv(56, 64, 64, 1, 1), conv(56, 64, 192, 3, 1)];
    let mut channels = 192;
    for [side, one, to_three, three, to_five, five, pooled] in [
        [28, 64, 96, 128, 16, 32, 32],
        [28, 128, 128, 192, 32, 96, 64],
        [14, 192, 96, 208, 16, 48, 64],
        [14, 160, 112, 224, 24, 64, 64],
        [14, 128, 128, 256, 24, 64, 64],
        [14, 112, 144, 288, 32, 64, 64],
        [14, 256, 160, 320, 32, 128, 128],
        [7, 256, 160, 320, 32, 128, 128],
        [7, 384, 192, 384, 48, 128, 128],
    ] {
        all.extend([one, to_three, to_five, pooled].map(|width| conv(side, channels, width, 1, 1)));
        all.extend([conv(side, to_three, three, 3, 1), conv(side, to_five, five, 5, 1)]);
        channels = one + three + five + pooled;
    }
    all
}

/// ResNet-18 with an expansion of one, and ResNet-50 with four.
fn resnet(expansion: usize) -> Vec<Conv> {
    let mut all = vec![conv(224, 3, 64, 7, 2)];
    let mut side = 56;
    let mut channels = 64;
    for (width, first_stride) in [(64, 1), (128, 2), (256, 2), (512, 2)] {
        let output = width * expansion;
        for stride in [first_stride, 1] {
            all.extend((channels != output).then(|| conv(side, channels, output, 1, stride)));
            if expansion == 1 {
                all.push(conv(side, channels, width, 3, stride));
            } else {
                all.push(conv(side, channels, width, 1, 1));
                all.push(conv(side, width, width, 3, stride));
                all.push(conv(side / stride, width, output, 1, 1));
            }
            side /= stride;
            channels = output;
        }
    }
    all
}

fn convolutions(dtype: DType) -> Vec<Case> {
    // With batch norm, training has only the shortcuts' gradients to add. Inference folds it away.
    let residual = Epilogue { residual: true, ..BARE };
    let activated = Epilogue { bias: true, relu: true, ..BARE };
    let of_resnets = [Epilogue { residual: true, ..activated }, residual];
    let of_relus = [activated, Epilogue { gate: true, ..BARE }];
    let networks = [
        ("nin", nin(), 128, of_relus),
        ("googlenet", googlenet(), 128, of_relus),
        ("resnet18", resnet(1), 256, of_resnets),
        ("resnet50", resnet(4), 256, of_resnets),
        ("vit", vec![conv(224, 3, 384, 16, 16)], 128, [Epilogue { bias: true, ..BARE }, BARE]),
    ];
    let mut cases = Vec::new();
    for (network, layers, batch, [forward, backward]) in networks {
        for (index, &conv) in layers.iter().enumerate() {
            if layers[..index].contains(&conv) {
                continue;
            }
            let passes =
                [(Pass::Forward, forward), (Pass::WeightGrad, BARE), (Pass::InputGrad, backward)];
            // The images need no gradient.
            for &(pass, epilogue) in &passes[..if index == 0 { 2 } else { 3 }] {
                let Window { input, kernel, stride, .. } = conv.windows[0];
                let Conv { channels, filters, .. } = conv;
                let name =
                    format!("{network} {input}:{channels}>{filters}:{kernel}/{stride} {pass:?}");
                // cuDNN is told only the types' elements.
                let ty = BlobType::new(dtype, [1]);
                let work = Work::Convolution(Convolution { conv, pass, images: Dim::BATCH.into() });
                let primitive = Primitive { epilogue, ..Primitive::new(work, vec![ty.clone()]) };
                cases.push(Case { name, primitive, inputs: vec![ty; 4], batch });
            }
        }
    }
    cases
}

/// Its queries, keys and values lie side by side, as one product leaves them.
fn self_attention(heads: usize, key_heads: usize, length: usize, causal: bool) -> Attention {
    let width = 64;
    let view = |all_heads: usize, first_head: usize| {
        let shape = Shape::batch_of(&[all_heads, length, width]);
        View { offset: first_head * width, ..View::dense(&shape, &Attention::ORDER) }
    };
    Attention {
        samples: Extent::from(Dim::BATCH),
        heads,
        key_heads,
        queries: length,
        keys: length,
        width,
        value_width: width,
        scale: Scalar::new(Number::F32, 0.125),
        dropout: Scalar::new(Number::F32, 0.0),
        causal,
        operands: [0, heads, heads + key_heads].map(|first| view(heads + 2 * key_heads, first)),
        mask: None,
        grad: Some(view(heads, 0)),
    }
}

fn attentions(dtype: DType) -> Vec<Case> {
    let masked = |attention: Attention, rows: usize| {
        let mask = View::dense(&Shape::batch_of(&[1, rows, attention.keys]), &[0, 1, 2, 3]);
        Attention { mask: Some(mask), ..attention }
    };
    let mut cases = Vec::new();
    for (name, batch, backward) in [
        ("gpt2", 8, self_attention(12, 12, 1024, true)),
        ("vit", 128, self_attention(6, 6, 197, false)),
        ("grouped", 8, self_attention(12, 4, 256, true)),
        ("padded", 32, masked(self_attention(12, 12, 128, false), 1)),
        ("masked", 3, masked(self_attention(4, 4, 37, true), 37)),
    ] {
        let forward = Attention { grad: None, ..backward.clone() };
        for (pass, attention) in [("Forward", forward), ("Backward", backward)] {
            let ty = BlobType::new(dtype, [1]);
            let primitive = Primitive::new(Work::Attention(attention.into()), vec![ty.clone()]);
            cases.push(Case {
                name: format!("{name} attention {pass}"),
                primitive,
                inputs: vec![ty],
                batch,
            });
        }
    }
    cases
}

/// Each setting with its cases: all in `bf16`, and a sample in the others.
fn settings() -> Vec<(&'static str, Math, Vec<Case>)> {
    let all = |dtype| {
        let mut cases = convolutions(dtype);
        cases.extend(attentions(dtype).into_iter().filter(|_| dtype != DType::F32));
        cases
    };
    let sample = |dtype| {
        let is_sampled =
            |case: &Case| ["resnet18", "vit"].iter().any(|it| case.name.starts_with(it));
        all(dtype).into_iter().filter(is_sampled).collect()
    };
    vec![
        ("bf16", PLAIN, all(DType::BF16)),
        ("half", PLAIN, sample(DType::F16)),
        ("deterministic", Math { deterministic: true, ..PLAIN }, sample(DType::BF16)),
        ("tf32", Math { tf32: true, ..PLAIN }, sample(DType::F32)),
        ("float", PLAIN, sample(DType::F32)),
    ]
}

#[test]
#[ignore = "needs the real cuDNN, and a stand-in for the driver"]
fn each_convolution_and_attention_has_an_engine() {
    let only = env::var("PURINE_TEST_ONLY").unwrap_or_default();
    let mut asked = 0;
    let mut refused = Vec::new();
    for (index, name) in GPUS.iter().enumerate() {
        let gpu = described(index);
        for (setting, math, cases) in settings() {
            for Case { name: case, primitive, inputs, batch } in cases {
                let line = format!("{name} {setting} {case}");
                if !only.split_whitespace().all(|word| line.contains(word)) {
                    continue;
                }
                let call = Call { overwritten_by: vec![None; inputs.len()], inputs, batch };
                let start = Instant::now();
                let answers =
                    gpu.ask(&primitive, &call, math).unwrap_or_else(|why| panic!("{line}: {why}"));
                println!("{line} ({:.1} s)", start.elapsed().as_secs_f64());
                for answer in &answers {
                    let verdict = answer.workspace.map(|bytes| format!("{} KiB", bytes >> 10));
                    println!("    {}: {}", answer.name, verdict.as_deref().unwrap_or("no engine"));
                }
                // The last graph is the one that needs no help, and the others only add candidates.
                if answers.last().is_none_or(|answer| answer.workspace.is_none()) {
                    refused.push(line);
                }
                asked += 1;
            }
        }
    }
    assert!(
        asked > 0 && refused.is_empty(),
        "of {asked} cases, these have no engine: {refused:#?}"
    );
}
