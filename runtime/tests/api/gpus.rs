//! GPUs against the CPU. They are emulated, unless `PURINE_TEST_REAL_GPUS` is set.

use purine::nn::Layer;
use purine::{
    Blob, BlobType, DType, Dataset, Device, Dim, Fit, GpuOptions, Graph, Init, Job, Model, Tensor,
    Tensors, Wire, nn, ops,
    optim::{Milestone, Optimizer, Schedule},
};
use purine_emulator::Emulator;

use crate::{
    replicated::contrastive_loss,
    reports,
    team::{error_of_change, on_ranks},
    toy::{self, refusal},
};

const CPU: Device = Device::Cpu(0);
const GPU: Device = Device::Gpu(0);
const STEPS: u64 = 7;

fn has_gpus(count: usize) -> bool {
    let enough = Emulator::gpus_here() && purine::gpus().unwrap().len() >= count;
    if !enough && Emulator::is_replaced() {
        eprintln!("skipped a part that needs {count} GPUs");
    }
    enough
}

/// Has every kind of layer that the zoo has, and every kind of chance.
fn network(devices: &[Device], change: impl Fn(&mut GpuOptions)) -> Model {
    network_of(ops::relu, ops::max_pool2d, devices, change)
}

/// Has no ReLU and no maximum, which rounding would flip.
fn smooth_network(devices: &[Device], change: impl Fn(&mut GpuOptions)) -> Model {
    network_of(ops::silu, ops::avg_pool2d, devices, change)
}

fn network_of(
    activation: fn(&Blob) -> Blob,
    pool: fn(&Blob, ops::PoolOptions) -> Blob,
    devices: &[Device],
    change: impl Fn(&mut GpuOptions),
) -> Model {
    let conv = |filters, size: usize| nn::Conv2d::new(filters, size).padding(size / 2);
    let block = move |x: &Blob| {
        let y = x >> conv(8, 3).bias(false).named("inner") >> nn::BatchNorm2d::new().named("norm");
        let branches = [&activation(&(y + x)), &ops::local_response_norm(x, 3, 0.1, 0.75, 1.0)];
        pool(&ops::concat(&branches, 1), ops::PoolOptions::new(3).stride(2))
    };
    let net = nn::Sequential::new()
        .then(conv(8, 3).named("first"))
        .then(activation)
        .then(block)
        .then(nn::Dropout::new(0.3))
        .then(conv(5, 1).named("last"))
        .then(nn::Tanh)
        .then(nn::Flatten)
        .then(nn::Linear::new(toy::CLASSES).named("head"));
    let mut model = Model::new(&net, &toy::SHAPE).unwrap();
    (model.recipe.crop_padding, model.recipe.mirror, model.recipe.normalize) = (1, true, true);
    model.recipe.optimizer = Optimizer::sgd(0.02).momentum(0.9).schedule(Schedule::cosine());
    model.parallel.sync_batch_norm = true;
    let mut options = GpuOptions::default();
    change(&mut options);
    model
        .set_gpu_options(options)
        .and(model.set_devices(devices))
        .and(model.set_threads(1))
        .unwrap();
    model
}

/// Enough steps to launch plainly, capture, and replay. The sixth is short, and leaves some devices
/// with nothing.
fn trained(model: &mut Model, batch: usize) -> Tensors {
    model.fit(&toy::data(62), Fit::new().steps(STEPS).batch_size(batch)).unwrap();
    model.state_dict().unwrap()
}

/// How far training ends from the CPU's, relative to how far that went.
fn error(prepare: impl Fn(&mut Model), train: impl FnOnce(&dyn Fn(&mut Model)) -> Tensors) -> f64 {
    let mut alone = network(&[CPU], |_| ());
    prepare(&mut alone);
    let start = alone.state_dict().unwrap();
    error_of_change(&start, &train(&prepare), &trained(&mut alone, 12))
}

fn error_of(mut model: Model) -> f64 {
    error(|_| (), |_| trained(&mut model, 12))
}

#[test]
fn a_loss_over_the_whole_batch_sees_the_samples_of_a_gpu_and_a_cpu() {
    if !has_gpus(1) {
        return;
    }
    let model = |devices: &[Device]| {
        let g = Graph::new();
        let x = ops::flatten(&g.input("x", purine::Shape::batch_of(&toy::SHAPE)), 1);
        let mut model = Model::from_graph(&g, &[("loss", &contrastive_loss(&g, &x))]).unwrap();
        model.set_devices(devices).unwrap();
        model
    };
    let start = model(&[CPU]).state_dict().unwrap();
    let [found, expected] = [&[GPU, CPU][..], &[CPU]].map(|on| trained(&mut model(on), 12));
    assert!(error_of_change(&start, &found, &expected) < 1e-3);
}

#[test]
fn one_gpu_trains_as_the_cpu_does_in_every_mode() {
    if !has_gpus(1) {
        return;
    }
    let exact: [fn(&mut GpuOptions); _] = [
        |_| (),
        |options| options.graphs = false,
        |options| options.cudnn = false,
        |options| options.deterministic = true,
    ];
    for (index, change) in exact.into_iter().enumerate() {
        let error = error_of(network(&[GPU], change));
        assert!(error < 1e-3, "mode {index}: {error}");
    }
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let mut model = smooth_network(&[GPU], |options| {
            options.dtype = dtype;
            options.tf32 = true;
        });
        assert_only_rounding_differs(&trained(&mut model, 12), dtype);
    }
}

/// Compares the weights that a smooth network has learnt in a coarser type with the CPU's.
fn assert_only_rounding_differs(found: &Tensors, dtype: DType) {
    let mut alone = smooth_network(&[CPU], |_| ());
    let start = alone.state_dict().unwrap();
    let error = error_of_change(&start, found, &trained(&mut alone, 12));
    // `f16` and TF32 keep three more bits than `bf16`.
    let allowed = if dtype == DType::BF16 { 0.03 } else { 0.005 };
    assert!(error < allowed, "in {dtype}: {error}");
}

#[test]
fn adam_with_clipping_and_micro_batches_trains_as_on_the_cpu() {
    if !has_gpus(1) {
        return;
    }
    let prepare = |model: &mut Model| {
        model.recipe.optimizer = Optimizer::adamw(0.002).clip_norm(0.5);
        model.parallel.micro_batches = 2;
    };
    let error = error(prepare, |prepare| {
        let mut model = network(&[GPU], |_| ());
        prepare(&mut model);
        trained(&mut model, 12)
    });
    assert!(error < 1e-2, "{error}");
}

#[test]
fn several_gpus_and_cpus_share_a_batch() {
    let [second, third] = [Device::Gpu(1), Device::Gpu(2)];
    let teams: [(usize, &[Device]); 4] =
        [(1, &[GPU, CPU]), (1, &[CPU, GPU]), (2, &[GPU, second]), (3, &[third, GPU, CPU, second])];
    for (_, devices) in teams.into_iter().filter(|&(gpus, _)| has_gpus(gpus)) {
        let error = error_of(network(devices, |_| ()));
        assert!(error < 1e-3, "{devices:?}: {error}");
    }
}

#[test]
fn layers_on_several_devices_form_a_pipeline() {
    if !has_gpus(2) {
        return;
    }
    let mut model = network(&[CPU], |_| ());
    let places = [("*inner", "gpu:0"), ("last", "gpu:1"), ("head", "cpu:1")];
    model.parallel.places =
        places.map(|(layer, place)| (layer.into(), place.parse().unwrap())).into();
    model.parallel.micro_batches = 3;
    let error = error_of(model);
    assert!(error < 1e-3, "{error}");
}

#[test]
fn ranks_with_gpus_train_as_one_process_does() {
    let second = Device::Gpu(1);
    let jobs: [(usize, [&[Device]; 2], DType); 4] = [
        (1, [&[GPU], &[GPU]], DType::F32),
        (1, [&[CPU], &[GPU]], DType::F32),
        (1, [&[GPU], &[GPU]], DType::F16),
        (2, [&[GPU, second], &[second]], DType::F32),
    ];
    for (_, devices, dtype) in jobs.into_iter().filter(|job| has_gpus(job.0)) {
        let rank = |job: &Job| {
            let own = devices[job.rank()];
            let mut model = match dtype {
                DType::F32 => network(own, |_| ()),
                _ => smooth_network(own, |options| options.dtype = dtype),
            };
            model.set_job(job);
            trained(&mut model, [7, 5][job.rank()])
        };
        let found = on_ranks(2, rank).remove(1);
        if dtype == DType::F32 {
            let error = error(|_| (), |_| found);
            assert!(error < 1e-3, "{devices:?}: {error}");
        } else {
            assert_only_rounding_differs(&found, dtype);
        }
    }
}

#[test]
fn weights_follow_a_model_from_device_to_device() {
    if !has_gpus(1) {
        return;
    }
    let (mut model, images) = (network(&[GPU], |_| ()), toy::images(21));
    model.recipe.normalize = false;
    let (start, predictor) = (model.state_dict().unwrap(), model.predictor().unwrap());
    let samples = images.samples().unwrap();
    let before = predictor.predict(&samples).unwrap();
    trained(&mut model, 12);
    let (after, metrics) = (predictor.predict(&samples).unwrap(), model.evaluate(&images).unwrap());
    assert_ne!(before, after);

    model.set_devices(&[CPU]).unwrap();
    toy::assert_close(&after, model.predict(&samples).unwrap().iter());
    assert_eq!(metrics.accuracy, model.evaluate(&images).unwrap().accuracy);
    trained(&mut model, 12);
    toy::assert_close(
        &predictor.predict(&samples).unwrap(),
        model.predict(&samples).unwrap().iter(),
    );
    model.load_state_dict(&start).unwrap();
    assert_eq!(predictor.predict(&samples).unwrap(), before);
}

/// Trains one weight, whose gradient is `value` in every step, from 0 at a rate of 1.
fn tally(value: f64, steps: u64, prepare: impl FnOnce(&mut Model)) -> f64 {
    let g = Graph::new();
    let (x, w) = (g.input("x", [Dim::BATCH, 1.into()]), g.parameter("w", &[1, 1], Init::ZEROS));
    let mut model = Model::from_graph(&g, &[("loss", &ops::mean(&ops::matmul(&x, &w)))]).unwrap();
    model.recipe.optimizer = Optimizer::sgd(1.0);
    model.set_devices(&[GPU]).unwrap();
    prepare(&mut model);
    let samples = Tensor::from_fn(DType::F32, &[64, 1], |_| value).unwrap();
    let data = Dataset::new(samples, Tensor::zeros(DType::I64, &[64]).unwrap()).unwrap();
    model.fit(&data.into(), Fit::new().steps(steps).batch_size(2)).unwrap();
    model.state_dict().unwrap()["w"].iter().sum()
}

#[test]
fn a_rate_that_falls_to_zero_stops_the_weights_of_a_replayed_step() {
    if !has_gpus(1) {
        return;
    }
    let halfway = Schedule::step(0.0, [Milestone::Fraction(0.5)]);
    assert_eq!(tally(1.0, 10, |model| model.recipe.optimizer.schedule = halfway), -5.0);
}

#[test]
fn gradients_whose_sum_would_overflow_f16_arrive_whole_from_gpus() {
    if !has_gpus(1) {
        return;
    }
    let rank = |job: &Job| {
        tally(30_000.0, 1, |model| {
            model.parallel.wire = Wire::F16;
            model.set_job(job);
        })
    };
    assert_eq!(on_ranks(4, rank), [-30_000.0; 4]);
}

/// Checks a loss and its gradients in each precision against the CPU's. `wire` gets five samples of
/// shape `[4, 6, 8]`, six numbers under 8 for each, and a way to make parameters.
fn agrees_in_every_precision(
    wire: impl Fn(&Blob, &Blob, &mut dyn FnMut(&[usize]) -> Blob) -> Blob,
) {
    let x = Tensor::from_fn(DType::F32, &[5, 4, 6, 8], |i| ((i * i) as f64).sin()).unwrap();
    let tokens = Tensor::from_fn(DType::I64, &[5, 6], |i| (i * i / 3 % 8) as f64).unwrap();
    let results = |place: &str, dtype| {
        let mut options = GpuOptions::default();
        options.dtype = dtype;
        let (g, mut weights) = (Graph::new().gpu_options(options).unwrap(), Vec::new());
        let loss = g.on(place, || {
            let x = g.input("x", [Dim::BATCH, 4.into(), 6.into(), 8.into()]);
            let tokens = g.input_of("tokens", BlobType::new(DType::I64, [Dim::BATCH, 6.into()]));
            let loss = wire(&x, &tokens, &mut |dims| {
                let (name, init) =
                    (format!("w{}", weights.len()), Init::Normal { mean: 0.0, std: 0.3 });
                weights.push(g.parameter(&name, dims, init));
                weights[weights.len() - 1].clone()
            });
            loss + 0.0 * (ops::sum(&x) + ops::sum(&ops::cast(&tokens, DType::F32)))
        });
        let loss = loss.unwrap();
        let grads = g.gradients(&loss, &Vec::from_iter(&weights)).unwrap();
        let names: Vec<_> = (0..=grads.len()).map(|i| format!("result {i}")).collect();
        let outputs = names.iter().map(String::as_str).zip(grads.iter().chain([&loss]));
        let mut step = g.compile(&Vec::from_iter(outputs), &[]).unwrap();
        // The last is a replay, and by then the loss scale has settled.
        let runs = [(); 8].map(|()| step.run(&[("x", &x), ("tokens", &tokens)]).unwrap());
        runs.into_iter().last().unwrap()
    };
    let expected = results("cpu:0", DType::F32);
    for (dtype, allowed) in [(DType::F32, 1e-4), (DType::BF16, 0.1), (DType::F16, 0.02)] {
        for (name, found) in results("gpu:0", dtype) {
            let pairs = || found.iter().zip(expected[&name].iter());
            let squares = pairs().map(|(a, b)| (a - b).powi(2)).sum::<f64>();
            let error = (squares / pairs().map(|(_, b)| b * b).sum::<f64>()).sqrt();
            assert!(error < allowed, "{name} in {dtype} is off by {error}");
        }
    }
}

#[test]
fn a_transformer_has_the_cpus_gradients() {
    if !has_gpus(1) {
        return;
    }
    agrees_in_every_precision(|_, tokens, weight| {
        let x = ops::embedding(tokens, &weight(&[8, 16])) + weight(&[6, 16]);
        let normed = ops::layer_norm(&x, &[16], Some(&weight(&[16])), Some(&weight(&[16])), 1e-5);
        let [query, key, value] = [(); 3].map(|()| {
            let heads = [Dim::BATCH, 6.into(), 2.into(), 8.into()];
            ops::transpose(
                &ops::reshape(&ops::linear(&normed, &weight(&[16, 16]), None), heads),
                1,
                2,
            )
        });
        let causal = ops::AttentionOptions::new().is_causal(true);
        let attended = ops::scaled_dot_product_attention(&query, &key, &value, causal);
        let x = x + ops::flatten(&ops::transpose(&attended, 1, 2), 2);
        let logits = ops::linear(&ops::gelu(&x), &weight(&[8, 16]), Some(&weight(&[8])));
        ops::mean(&ops::gather(&ops::log_softmax(&logits, -1), 2, &ops::unsqueeze(tokens, 2)))
    });
}

#[test]
fn an_autoencoder_has_the_cpus_gradients() {
    if !has_gpus(1) {
        return;
    }
    agrees_in_every_precision(|x, _, weight| {
        let (plain, halving) = (ops::ConvOptions::new(), ops::ConvOptions::new().stride(2));
        let padded = ops::pad(x, &[1, 1, 1, 1], ops::Padding::Reflect);
        let code = ops::conv2d(&padded, &weight(&[8, 4, 3, 3]), None, halving);
        let code = ops::silu(&ops::group_norm(&code, 2, Some(&weight(&[8])), None, 1e-5));
        let code = &code * ops::sigmoid(&ops::mean_over(&code, &[2, 3], true));
        let learnt =
            ops::conv_transpose2d(&code, &weight(&[8, 3, 2, 2]), Some(&weight(&[3])), halving, 0);
        let smooth = ops::interpolate(&code, [6, 8], ops::Interpolation::Bilinear);
        let y =
            ops::conv2d(&ops::concat(&[&learnt, &smooth], 1), &weight(&[4, 11, 1, 1]), None, plain);
        ops::mse_loss(&y, x, ops::Reduction::Mean)
    });
}

#[test]
fn a_product_of_two_gradients_is_scaled_once() {
    if !has_gpus(1) {
        return;
    }
    let mut options = GpuOptions::default();
    options.dtype = DType::F16;
    let g = Graph::new().gpu_options(options).unwrap();
    let second = g.on("gpu:0", || {
        let x = g.input("x", [Dim::BATCH, 8.into()]);
        let w = g.parameter("w", &[8, 8], Init::Constant(0.5));
        let slope = g.gradients(&(ops::sum(&ops::matmul(&x, &w)) * 1e-3), &[&x]).unwrap().remove(0);
        g.gradients(&ops::sum(&(&slope * &x)), &[&w]).unwrap().remove(0)
    });
    let x = Tensor::from_fn(DType::F32, &[4, 8], |_| 0.25).unwrap();
    let results =
        g.compile(&[("second", &second.unwrap())], &[]).unwrap().run(&[("x", &x)]).unwrap();
    assert!(results["second"].iter().all(|value| (value / 1e-3 - 1.0).abs() < 1e-2), "{results:?}");
}

#[test]
fn an_index_out_of_range_is_an_error() {
    if !has_gpus(1) {
        return;
    }
    let g = Graph::new();
    let rows = g.on("gpu:0", || {
        let tokens = g.input_of("tokens", BlobType::new(DType::I64, [Dim::BATCH]));
        ops::embedding(&tokens, &g.parameter("table", &[5, 3], Init::ZEROS))
    });
    let mut step = g.compile(&[("rows", &rows.unwrap())], &[]).unwrap();
    let tokens = Tensor::new(&[2], vec![4i64, 77]).unwrap();
    refusal(step.run(&[("tokens", &tokens)]), &["77", "out of range"]);
}

/// A step whose loss is `factor` times a sum of products, and so are its gradients.
fn products(graph: &Graph, factor: f64) -> purine::Step {
    let (loss, grad) = graph
        .on("gpu:0", || {
            let (x, w) = (
                graph.input("x", [Dim::BATCH, 8.into()]),
                graph.parameter("w", &[8, 8], Init::Constant(0.5)),
            );
            let loss = factor * ops::sum(&ops::matmul(&x, &w));
            (loss.clone(), graph.gradients(&loss, &[&w]).unwrap().remove(0))
        })
        .unwrap();
    graph.compile(&[("loss", &loss), ("grad", &grad)], &[]).unwrap()
}

#[test]
fn loss_scaling_saves_small_gradients_and_backs_off_from_large_ones() {
    if !has_gpus(1) {
        return;
    }
    let mut options = GpuOptions::default();
    options.dtype = DType::F16;
    let x = Tensor::from_fn(DType::F32, &[4, 8], |_| 1.0).unwrap();
    let slope = |step: &mut purine::Step| {
        step.run(&[("x", &x)]).unwrap()["grad"].iter().next().unwrap() / 4.0
    };
    // The smallest `f16` is 6e-8, and the largest 65504.
    let small = slope(&mut products(&Graph::new().gpu_options(options).unwrap(), 1e-8));
    assert!((small / 1e-8 - 1.0).abs() < 1e-3, "{small}");
    let mut large = products(&Graph::new().gpu_options(options).unwrap(), 5.0);
    assert_eq!([(); 5].map(|()| slope(&mut large)), [0.0, 0.0, 0.0, 5.0, 5.0]);
}

#[test]
fn a_label_out_of_range_is_an_error_and_the_step_works_afterwards() {
    if !has_gpus(1) {
        return;
    }
    let graph = Graph::new();
    let loss = graph
        .on("gpu:0", || {
            let labels = graph.input_of("y", BlobType::new(DType::I64, [Dim::BATCH]));
            ops::cross_entropy(&graph.input("x", [Dim::BATCH, 4.into()]), &labels)
        })
        .unwrap();
    let (mut step, x) = (
        graph.compile(&[("loss", &loss)], &[]).unwrap(),
        Tensor::zeros(DType::F32, &[2, 4]).unwrap(),
    );
    let mut run =
        |label: i64| step.run(&[("x", &x), ("y", &Tensor::new(&[2], vec![0, label]).unwrap())]);
    for _ in 0..3 {
        refusal(run(-7), &["label -7 is out of range", "4 classes"]);
        toy::assert_close(&run(3).unwrap()["loss"], [4f64.ln()]);
    }
}

#[test]
fn a_run_on_a_gpu_reports_its_confusion_its_norms_and_its_bursts() {
    if !has_gpus(1) {
        return;
    }
    let norms =
        [(CPU, DType::F32), (GPU, DType::F32), (GPU, DType::BF16)].map(|(device, dtype)| {
            let (folder, mut model) =
                (tempfile::tempdir().unwrap(), network(&[device], |options| options.dtype = dtype));
            let fit = Fit::new().steps(STEPS).batch_size(8).norms_every(4).out(folder.path());
            model.fit(&toy::data(20).with_validation(toy::images(11)), fit).unwrap();
            let facts = reports::page(folder.path()).1;
            assert_eq!(facts["confusion"], reports::confusion(&model, 11));
            assert_eq!(
                facts["ranks"][0]["bars"].to_string().contains("gpu:0 compute"),
                device == GPU
            );
            reports::scalar(folder.path(), "gradient_norm/first.weight")
        });
    assert!((norms[1] / norms[0] - 1.0).abs() < 1e-3 && (norms[2] / norms[0] - 1.0).abs() < 0.1);
}

#[test]
fn inference_on_a_gpu_draws_the_fresh_noise_that_the_cpu_draws() {
    if !has_gpus(1) {
        return;
    }
    let losses = |device| {
        let mut model = toy::model(crate::noise::noisy);
        model.set_devices(&[device]).unwrap();
        [(); 4].map(|()| model.evaluate(&toy::images(12)).unwrap().loss)
    };
    let expected = losses(CPU);
    assert!(expected.windows(2).all(|pair| (pair[0] - pair[1]).abs() > 1e-3), "{expected:?}");
    for (found, expected) in losses(GPU).into_iter().zip(expected) {
        assert!((found - expected).abs() < 1e-4, "{found} is not {expected}");
    }
}
