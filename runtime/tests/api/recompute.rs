//! Computing activations again saves memory, and changes no result.

use purine::{
    Blob, DType, Data, Dataset, Device, Fit, Job, Model, Tensor, Tensors,
    nn::{self, Layer},
    ops,
    optim::Optimizer,
};
use purine_emulator::Emulator;

use crate::{
    team::{error_of_change, on_ranks},
    toy,
};

const CPU: (&str, DType) = ("cpu", DType::F32);
const GPU: (&str, DType) = ("sm_90", DType::BF16);

fn stack<L: Layer + 'static>(count: usize, block: impl Fn() -> L) -> nn::Sequential {
    (0..count).fold(nn::Sequential::new(), |blocks, _| blocks.then(block()))
}

fn transformer(layers: usize, sample: [usize; 2], dropout: f64) -> Model {
    let [_, width] = sample;
    let block = || {
        let layer = nn::TransformerEncoderLayer::new(4, 4 * width);
        layer.dropout(dropout).gelu(true).norm_first(true).is_causal(true)
    };
    let net = nn::Sequential::new()
        .then(stack(layers, block).named("blocks"))
        .then(nn::Flatten)
        .then(nn::Linear::new(toy::CLASSES).named("head"));
    Model::new(&net, &sample).unwrap()
}

fn residual_network() -> Model {
    let block = || {
        |x: &Blob| {
            let y = x >> nn::Conv2d::new(4, 3).padding(1) >> nn::BatchNorm2d::new() >> nn::ReLU;
            let y = y >> nn::Dropout::new(0.2) >> nn::Conv2d::new(5, 1) >> nn::BatchNorm2d::new();
            ops::silu(&(y + x))
        }
    };
    toy::model(stack(6, block).named("blocks"))
}

/// The planned bytes that grow with the batch, and the arithmetic, of a training step.
fn cost(model: &mut Model, (target, dtype): (&str, DType), recompute: bool) -> [f64; 2] {
    model.parallel.recompute = recompute;
    let [small, large] = [64, 128].map(|batch| {
        model.recipe.batch_size = batch;
        let json = model.inspect(true).unwrap().target(target, dtype).unwrap().json().unwrap();
        serde_json::from_str::<serde_json::Value>(&json).unwrap()
    });
    ["memory", "flops"].map(|key| large[key].as_f64().unwrap() - small[key].as_f64().unwrap())
}

/// What recomputing makes of the two costs, as fractions.
fn ratios(mut model: Model, target: (&str, DType)) -> [f64; 2] {
    let [plain, thrifty] = [false, true].map(|recompute| cost(&mut model, target, recompute));
    [thrifty[0] / plain[0], thrifty[1] / plain[1]]
}

#[test]
fn twelve_transformer_layers_need_under_a_third_of_their_activation_memory() {
    for target in [CPU, GPU] {
        for (sample, dropout) in [([128, 256], 0.0), ([1024, 256], 0.1), ([512, 768], 0.1)] {
            let [memory, flops] = ratios(transformer(12, sample, dropout), target);
            assert!(memory < 0.33 && flops < 1.3, "{target:?} {sample:?}: {memory}, {flops}");
        }
    }
}

#[test]
fn resnet50_needs_under_half() {
    let [memory, flops] = ratios(Model::zoo("resnet50", &[3, 224, 224], 1000).unwrap(), CPU);
    assert!(memory < 0.5 && flops < 1.3, "{memory}, {flops}");
}

fn sequences() -> Data {
    let samples = Tensor::from_fn(DType::F32, &[13, 6, 8], |i| (i as f64 * 0.7).sin()).unwrap();
    let labels = Tensor::from_fn(DType::I64, &[13], |i| (i % toy::CLASSES) as f64).unwrap();
    Dataset::new(samples, labels).unwrap().into()
}

/// Networks with dropout and batch norm, and their data. The last batch of each is short.
const CASES: [fn() -> (Model, Data); 2] =
    [|| (residual_network(), toy::data(13)), || (transformer(5, [6, 8], 0.2), sequences())];

/// The weights and the running statistics before and after a few steps.
fn trained(case: usize, recompute: bool, prepare: impl Fn(&mut Model)) -> [Tensors; 2] {
    let (mut model, data) = CASES[case]();
    model.set_threads(1).unwrap();
    model.parallel.recompute = recompute;
    prepare(&mut model);
    let start = model.state_dict().unwrap();
    let optimizer = Optimizer::sgd(0.02).momentum(0.9);
    model.fit(&data, Fit::new().steps(4).batch_size(5).optimizer(optimizer)).unwrap();
    [start, model.state_dict().unwrap()]
}

#[test]
fn it_gives_the_same_bits_with_dropout_and_batch_norm() {
    let ways: [fn(&mut Model); 3] = [
        |_| (),
        |model| model.parallel.micro_batches = 2,
        |model| model.set_devices(&[Device::Cpu(0), Device::Cpu(1)]).unwrap(),
    ];
    for (case, build) in CASES.iter().enumerate() {
        let [memory, flops] = ratios(build().0, CPU);
        assert!(memory < 0.7 && flops > 1.0, "case {case} repeats too little: {memory}, {flops}");
        for (index, way) in ways.into_iter().enumerate() {
            assert!(trained(case, true, way) == trained(case, false, way), "{case}, {index}");
        }
    }
}

#[test]
fn replicas_and_pipelines_give_the_same_bits() {
    let ways: [fn(&mut Model); 2] = [
        |model| model.parallel.sync_batch_norm = true,
        |model| {
            model.parallel.places = vec![("blocks.3*".into(), "1/cpu:0".parse().unwrap())];
            model.parallel.micro_batches = 2;
        },
    ];
    for case in 0..CASES.len() {
        for (index, way) in ways.into_iter().enumerate() {
            let in_job = |job: &Job, recompute| {
                trained(case, recompute, |model| {
                    model.set_job(job);
                    way(model);
                })
            };
            let agree = on_ranks(2, |job| in_job(job, true) == in_job(job, false));
            assert_eq!(agree, [true; 2], "{case}, {index}");
        }
    }
}

#[test]
fn a_gpu_trains_as_the_cpu_does() {
    if !Emulator::gpus_here() {
        return;
    }
    let [start, expected] = trained(1, false, |_| ());
    let [_, found] = trained(1, true, |model| model.set_devices(&[Device::Gpu(0)]).unwrap());
    let error = error_of_change(&start, &found, &expected);
    assert!(error < 1e-3, "{error}");
}
