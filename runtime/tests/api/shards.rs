//! Sharded weights, against one process that trains on the whole batch.

use std::{path::Path, sync::Mutex};

use purine::{
    BlobType, DType, Dim, ErrorKind, Event, Fit, Graph, Init, Job, Model, Parallel, Shape, Tensors,
    Updates, Weights, Wire, nn,
    nn::Layer,
    ops,
    optim::{Optimizer, Schedule},
};

use crate::{
    team::{error_of_change, on_ranks},
    toy::{self, refusal},
};

const BATCHES: [usize; 4] = [7, 2, 5, 1];
const TOTAL: usize = 14;

/// Has small tensors to bundle, a filter to cut, and more layers than a window holds.
fn network() -> Model {
    let hidden = |net: nn::Sequential, name: &str| {
        net.then(nn::Linear::new(100).named(name)).then(nn::Tanh).then(nn::Dropout::new(0.2))
    };
    let net = nn::Sequential::new()
        .then(nn::Conv2d::new(60, 3).stride(3).bias(false))
        .then(nn::BatchNorm2d::new())
        .then(nn::Tanh)
        .then(nn::Conv2d::new(50, 2))
        .then(nn::Flatten);
    let net = ["a", "b", "c", "d"].into_iter().fold(net, hidden);
    let mut model = Model::new(&net.then(nn::Linear::new(toy::CLASSES)), &toy::SHAPE).unwrap();
    model.recipe.mirror = true;
    model.recipe.optimizer = Optimizer::sgd(0.05).momentum(0.9).multiply("*.bias", 2.0, 0.0);
    model.parallel.sync_batch_norm = true;
    model.set_threads(1).unwrap();
    model
}

/// One weight is read first and, transposed, last. Another has a penalty.
fn tied_network() -> Model {
    let g = Graph::new();
    let x = ops::flatten(&g.input("x", Shape::batch_of(&toy::SHAPE)), 1);
    let y = g.input_of("y", BlobType::new(DType::I64, [Dim::BATCH]));
    let weight = |name, dims| g.parameter(name, dims, Init::Normal { mean: 0.0, std: 0.1 });
    let tied = weight("tied", &[126, 100]);
    let hidden = ["a", "b", "c"].map(|name| weight(name, &[100, 100]));
    let layer = |x, weight| ops::tanh(&ops::matmul(&x, weight));
    let features = hidden.iter().fold(layer(x, &tied), layer);
    let logits = ops::matmul(&features, &ops::transpose(&tied, 0, 1));
    let penalty = ops::mean(&(&hidden[1] * &hidden[1]));
    let loss = ops::cross_entropy(&logits, &y) + penalty * 100.0;
    let mut model = Model::from_graph(&g, &[("output", &logits), ("loss", &loss)]).unwrap();
    model.set_threads(1).unwrap();
    model
}

fn sharded(mut model: Model, job: &Job) -> Model {
    model.set_job(job);
    model.parallel.shard = true;
    model
}

/// After three steps, the last of which is short. All ranks must end with the same weights.
fn error(ranks: usize, make: impl Fn() -> Model + Sync) -> f64 {
    let total: usize = BATCHES[..ranks].iter().sum();
    let train = |mut model: Model, batch| {
        model.fit(&toy::data(2 * total + 3), Fit::new().steps(3).batch_size(batch)).unwrap();
        model.state_dict().unwrap()
    };
    let all = on_ranks(ranks, |job| train(sharded(make(), job), BATCHES[job.rank()]));
    assert!(all.iter().all(|weights| *weights == all[0]));
    let mut alone = make();
    alone.parallel = Parallel::default();
    alone.parallel.sync_batch_norm = true;
    let mut expected = train(alone, total);
    let start = make().state_dict().unwrap();
    expected.retain(|name, weight| {
        let has_changed = *weight != start[name];
        assert!(has_changed || all[0][name] == *weight, "`{name}` should not have changed");
        has_changed
    });
    error_of_change(&start, &all[0], &expected)
}

fn changed(make: fn() -> Model, change: fn(&mut Model)) -> impl Fn() -> Model + Sync {
    move || {
        let mut model = make();
        change(&mut model);
        model
    }
}

#[test]
fn uneven_batches_with_dropout_change_the_weights_as_one_process_does() {
    let ways: [fn(&mut Model); 7] = [
        |_| {},
        |model| model.parallel.micro_batches = 3,
        |model| model.set_devices(&["cpu:1", "cpu:0"].map(|it| it.parse().unwrap())).unwrap(),
        |model| model.recipe.optimizer = Optimizer::adamw(0.01).clip_norm(0.1),
        |model| model.recipe.optimizer.frozen = vec!["b".into(), "c.bias".into()],
        |model| model.recipe.optimizer.ema = Some(0.5),
        |model| model.parallel.recompute = true,
    ];
    for (index, way) in ways.into_iter().enumerate() {
        let ranks = 2 + index % 3;
        let error = error(ranks, changed(network, way));
        assert!(error < 1e-3, "way {index} on {ranks} ranks: {error}");
    }
}

#[test]
fn a_tied_weight_and_a_penalty_count_once_in_any_number_of_micro_batches() {
    let ways: [fn(&mut Model); 2] = [|_| {}, |model| model.parallel.micro_batches = 3];
    for way in ways {
        let error = error(4, changed(tied_network, way));
        assert!(error < 1e-3, "{error}");
    }
}

#[test]
fn half_precision_on_the_wire_is_close_but_not_exact() {
    let error = error(3, changed(network, |model| model.parallel.wire = Wire::F16));
    assert!((1e-5..0.05).contains(&error), "{error}");
}

#[test]
fn ranks_with_other_devices_and_no_data_keep_in_step() {
    let train = |job: &Job, shard| {
        let mut model = sharded(tied_network(), job);
        model.parallel.shard = shard;
        model.parallel.micro_batches = 2;
        if job.rank() == 1 {
            model.set_devices(&["cpu:0", "cpu:1"].map(|it| it.parse().unwrap())).unwrap();
        }
        let data = job.data_on_rank_0(|| Ok(toy::data(30))).unwrap();
        model.fit(&data, Fit::new().steps(3).batch_size([6, 3, 1][job.rank()])).unwrap();
        model.state_dict().unwrap()
    };
    let [found, expected] = [true, false].map(|shard| on_ranks(3, |job| train(job, shard)));
    let error = error_of_change(&tied_network().state_dict().unwrap(), &found[0], &expected[0]);
    assert!(error < 1e-3, "{error}");
}

/// Takes the run in a folder on to so many steps, and gives its weights.
fn run_on(ranks: usize, shard: bool, steps: u64, folder: &Path) -> Tensors {
    let mut all = on_ranks(ranks, |job| {
        let mut model = sharded(network(), job);
        model.parallel.shard = shard;
        model.recipe.optimizer = Optimizer::adam(0.01).schedule(Schedule::cosine().over(9));
        model.recipe.optimizer.frozen = vec!["b".into()];
        let mut fit = Fit::new().steps(steps).ema(0.5).resume(true).out(folder);
        if !folder.join("checkpoints").exists() {
            fit = fit.batch_size(BATCHES[job.rank()]);
        }
        model.fit(&toy::data(2 * TOTAL + 3), fit).unwrap();
        model.state_dict().unwrap()
    });
    assert_eq!(Weights::load(folder.join("weights.safetensors")).unwrap().tensors, all[0]);
    all.remove(0)
}

#[test]
fn a_checkpoint_resumes_to_the_same_bits_and_on_any_ranks_with_or_without_shards() {
    let scratch = tempfile::tempdir().unwrap();
    let [unbroken, resumed, moved] = ["1", "2", "3"].map(|name| scratch.path().join(name));
    let expected = run_on(3, true, 5, &unbroken);
    run_on(3, true, 2, &resumed);
    assert_eq!(run_on(3, true, 5, &resumed), expected);
    let last = |run: &Path| std::fs::read(run.join("checkpoints/step-00000005.purine")).unwrap();
    assert!(last(&resumed) == last(&unbroken));

    run_on(3, true, 1, &moved);
    run_on(1, false, 2, &moved);
    run_on(4, true, 3, &moved);
    run_on(2, false, 4, &moved);
    let found = run_on(2, true, 5, &moved);
    let mut trained = expected;
    trained.retain(|name, _| !name.starts_with("b."));
    let error = error_of_change(&network().state_dict().unwrap(), &found, &trained);
    assert!(error < 1e-2, "{error}");
}

#[test]
fn validation_listeners_and_the_best_model_see_rank_0s_weights_as_they_are_trained() {
    let scratch = tempfile::tempdir().unwrap();
    let validation = toy::images(11);
    let train = |job: &Job, batch, folder: &str| {
        let mut model = sharded(network(), job);
        if job.rank() == 0 {
            let mut other = network();
            other.recipe.seed = 5;
            model.load_state_dict(&other.state_dict().unwrap()).unwrap();
        }
        let losses = Mutex::new(Vec::new());
        let fit = Fit::new().epochs(2).batch_size(batch).ema(0.5).keep_best("val_loss");
        let fit = fit.norms_every(2).out(scratch.path().join(folder)).on_event(|event| {
            if let Event::Epoch { model, validation: Some(measured), .. } = event {
                let alone = Model::from_bytes(&model.to_bytes().unwrap()).unwrap();
                let own = alone.evaluate(&validation).unwrap().loss;
                losses.lock().unwrap().extend([measured.loss, own]);
            }
        });
        model.fit(&toy::data(20).with_validation(validation.clone()), fit).unwrap();
        let mut losses = losses.into_inner().unwrap();
        losses.push(model.evaluate(&validation).unwrap().loss);
        let best = Model::load(scratch.path().join(folder).join("best.purine")).unwrap();
        losses.push(best.evaluate(&validation).unwrap().loss);
        losses
    };
    let expected = train(&Job::default(), 9, "alone");
    assert_eq!(expected.len(), 6);
    for found in on_ranks(2, |job| train(job, BATCHES[job.rank()], "sharded")) {
        let is_close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4);
        assert!(is_close && found.len() == 6, "{found:?} is not {expected:?}");
    }
}

#[test]
fn a_run_that_diverges_names_the_op() {
    for error in on_ranks(2, |job| {
        let mut model = sharded(tied_network(), job);
        let fit = Fit::new().steps(9).batch_size(2).optimizer(Optimizer::sgd(1e30));
        refusal(model.fit(&toy::data(40), fit), &["In step"])
    }) {
        assert_eq!(error.kind(), ErrorKind::Diverged);
    }
}

#[test]
fn settings_that_need_a_whole_model_are_refused() {
    type Change = fn(&mut Parallel);
    let ways: [(Change, &str); 5] = [
        (|it| it.places = vec![("c".into(), "1/cpu:0".parse().unwrap())], "places"),
        (|it| it.owner = Some("0/cpu:0".parse().unwrap()), "owner"),
        (|it| it.updates = Updates::Asynchronous { staleness: None }, "asynchronous"),
        (|it| it.two_bit = Some(0.5), "2-bit"),
        (|it| it.balance = true, "balancing"),
    ];
    on_ranks(2, |job| {
        for (way, cause) in ways {
            let mut model = sharded(network(), job);
            model.parallel.sync_batch_norm = false;
            way(&mut model.parallel);
            refusal(model.fit(&toy::data(8), Fit::new().steps(1)), &["sharded", cause]);
        }
    });
}
