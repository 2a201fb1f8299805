//! Data parallelism, against one process that trains on the whole batch.

use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use purine::{
    Cancel, DType, Data, Dataset, Dim, Event, Fit, Graph, Init, Job, Model, Parallel, Tensor,
    Tensors, Updates, Wire, nn, ops,
    optim::{Milestone, Optimizer, Schedule},
};

use crate::{
    replicated::contrastive_loss,
    team::{error_of_change, on_ranks, with_servers},
    toy::{self, refusal},
};

const BATCHES: [usize; 5] = [7, 2, 5, 1, 4];
const ASYNCHRONOUS: Updates = Updates::Asynchronous { staleness: None };
/// Each with its number of servers.
const STORES: [(Updates, usize); 4] =
    [(Updates::Synchronous, 0), (Updates::Synchronous, 2), (ASYNCHRONOUS, 0), (ASYNCHRONOUS, 2)];

/// Has small tensors to bundle, a large one to split, and statistics too large to send whole.
fn network() -> Model {
    let net = nn::Sequential::new()
        .then(nn::Conv2d::new(180, 3).stride(3).bias(false))
        .then(nn::BatchNorm2d::new())
        .then(nn::Tanh)
        .then(nn::Dropout::new(0.3))
        .then(nn::Conv2d::new(32, 2))
        .then(nn::Flatten)
        .then(nn::Linear::new(toy::CLASSES));
    let mut model = Model::new(&net, &toy::SHAPE).unwrap();
    (model.recipe.crop_padding, model.recipe.mirror, model.recipe.normalize) = (1, true, true);
    model.recipe.optimizer = Optimizer::sgd(0.05).momentum(0.9).multiply("*.bias", 2.0, 0.0);
    model.parallel.sync_batch_norm = true;
    model.set_threads(1).unwrap();
    model
}

/// The weights after three steps, the last of which is short. All ranks must end with the same.
fn train(ranks: usize, make: impl Fn(&Job) -> Model + Sync) -> [Tensors; 2] {
    let total: usize = BATCHES[..ranks].iter().sum();
    let run = |job: &Job, mut model: Model, batch| {
        model.set_job(job);
        model.fit(&toy::data(2 * total + 3), Fit::new().steps(3).batch_size(batch)).unwrap();
        model.state_dict().unwrap()
    };
    let mut all = on_ranks(ranks, |job| run(job, make(job), BATCHES[job.rank()]));
    assert!(all.iter().all(|weights| *weights == all[0]));
    let mut alone = make(&Job::default());
    (alone.parallel, alone.parallel.sync_batch_norm) = (Parallel::default(), true);
    [all.remove(0), run(&Job::default(), alone, total)]
}

fn error(ranks: usize, make: impl Fn(&Job) -> Model + Sync) -> f64 {
    let start = make(&Job::default()).state_dict().unwrap();
    let [found, expected] = train(ranks, make);
    error_of_change(&start, &found, &expected)
}

fn changed(change: fn(&mut Model)) -> impl Fn(&Job) -> Model + Sync {
    move |_| {
        let mut model = network();
        change(&mut model);
        model
    }
}

#[test]
fn every_way_of_replicating_changes_the_weights_as_one_process_does() {
    let ways: [fn(&mut Model); 6] = [
        |_| {},
        |model| model.parallel.owner = Some("1/cpu:1".parse().unwrap()),
        |model| model.parallel.micro_batches = 3,
        |model| model.set_devices(&["cpu:1", "cpu:0"].map(|d| d.parse().unwrap())).unwrap(),
        |model| model.recipe.optimizer = Optimizer::adamw(0.01).clip_norm(0.1),
        |model| model.recipe.optimizer.clip_norm = Some(0.1),
    ];
    for (index, way) in ways.into_iter().enumerate() {
        for ranks in [2, 3, 5] {
            let error = error(ranks, changed(way));
            assert!(error < 1e-3, "way {index} on {ranks} ranks: {error}");
        }
    }
}

#[test]
fn servers_give_the_same_bits_as_workers_do_and_resume_their_runs() {
    let ways: [fn(&mut Model); 4] = [
        |_| {},
        |model| {
            model.recipe.optimizer = Optimizer::adamw(0.01).schedule(Schedule::cosine().over(9))
        },
        |model| model.recipe.optimizer.clip_norm = Some(0.1),
        |model| model.parallel.micro_batches = 2,
    ];
    for (index, way) in ways.into_iter().enumerate() {
        let folder = tempfile::tempdir().unwrap();
        let run = |name: &str, servers, steps| {
            with_servers(3, servers, |job| {
                let mut model = changed(way)(job);
                model.set_job(job);
                let fit = Fit::new().steps(steps).batch_size(BATCHES[job.rank()]).resume(true);
                model.fit(&toy::data(31), fit.out(folder.path().join(name))).unwrap();
                model.state_dict().unwrap()
            })
        };
        run("served", 1, 2);
        run("served", 2, 4);
        assert_eq!(run("served", 0, 5), run("alone", 0, 5), "way {index}");
    }
}

#[test]
fn with_servers_a_worker_sends_one_model_in_a_step() {
    let sent = [0, 2].map(|servers| {
        let times = with_servers(4, servers, |job| {
            let (mut model, fit) = (tally(job, 100_000, true), Fit::new().steps(8).batch_size(1));
            model.fit(&model.synthetic_data(4).unwrap().into(), fit).unwrap().step_times
        });
        (times[0][1].bytes_sent / 40_000.0).round() / 10.0
    });
    assert_eq!(sent, [1.5, 1.0]);
}

#[test]
fn batch_norm_is_each_replicas_own_unless_it_is_synchronised() {
    assert!(error(2, changed(|model| model.parallel.sync_batch_norm = false)) > 0.05);
}

#[test]
fn half_precision_on_the_wire_is_close_but_not_exact() {
    let f16 = error(3, changed(|model| model.parallel.wire = Wire::F16));
    let bf16 = error(3, changed(|model| model.parallel.wire = Wire::BF16));
    assert!(1e-5 < f16 && f16 < bf16 && bf16 < 0.05, "{f16} and {bf16}");
}

#[test]
fn shared_weights_and_a_penalty_on_them_count_once() {
    let make = |_: &Job| {
        let g = Graph::new();
        let x = ops::flatten(&g.input("x", purine::Shape::batch_of(&toy::SHAPE)), 1);
        let y = g.input_of("y", purine::BlobType::new(DType::I64, [Dim::BATCH]));
        let weight = |name, dims| g.parameter(name, dims, Init::Normal { mean: 0.0, std: 0.2 });
        let (penalised, shared) = (weight("penalised", &[126, 3]), weight("shared", &[3, 3]));
        let logits = [&penalised, &shared, &shared].iter().fold(x, |x, w| ops::matmul(&x, w));
        let loss = ops::cross_entropy(&logits, &y) + ops::sum(&(&penalised * &penalised));
        Model::from_graph(&g, &[("loss", &loss)]).unwrap()
    };
    assert!(error(3, make) < 1e-3);
}

fn contrastive(_: &Job) -> Model {
    let g = Graph::new();
    let x = ops::flatten(&g.input("x", purine::Shape::batch_of(&toy::SHAPE)), 1);
    let mut model = Model::from_graph(&g, &[("loss", &contrastive_loss(&g, &x))]).unwrap();
    model.recipe.optimizer = Optimizer::sgd(0.05);
    model
}

#[test]
fn a_loss_over_the_whole_batch_sees_the_samples_of_all_devices_and_ranks() {
    let ways: [fn(&mut Model); 5] = [
        |_| {},
        |model| model.parallel.micro_batches = 3,
        |model| model.set_devices(&["cpu:1", "cpu:0"].map(|d| d.parse().unwrap())).unwrap(),
        |model| (model.parallel.shard, model.parallel.micro_batches) = (true, 2),
        |model| model.parallel.recompute = true,
    ];
    for (index, way) in ways.into_iter().enumerate() {
        for ranks in [1, 3] {
            let error = error(ranks, |job| {
                let mut model = contrastive(job);
                if job.transport().is_some() {
                    way(&mut model);
                }
                model
            });
            assert!(error < 1e-3, "way {index} on {ranks} ranks: {error}");
        }
    }
}

#[test]
fn a_loss_over_the_whole_batch_serves_replicas_of_a_pipeline_but_not_ranks_that_run_apart() {
    let data = toy::data(19);
    let mut alone = contrastive(&Job::default());
    let start = alone.state_dict().unwrap();
    alone.fit(&data, Fit::new().steps(3).batch_size(8)).unwrap();
    on_ranks(4, |job| {
        let mut model = contrastive(job);
        model.set_job(job);
        model.parallel.updates = ASYNCHRONOUS;
        refusal(model.fit(&data, Fit::new().batch_size(2)), &["mixes", "do not wait"]);

        model.parallel = Parallel::default();
        model.parallel.places = vec![("first".into(), "1/cpu:0".parse().unwrap())];
        model.parallel.replicas = Some(2);
        model.parallel.micro_batches = 2;
        model.fit(&data, Fit::new().steps(3).batch_size([5, 3][job.rank() / 2])).unwrap();
        let [found, expected] = [&model, &alone].map(|model| model.state_dict().unwrap());
        assert!(error_of_change(&start, &found, &expected) < 1e-3);
    });
}

/// One weight for each of `width` features, which starts at 0 and whose gradient is that feature's sum
/// over the batch, or its mean.
fn tally(job: &Job, width: usize, mean: bool) -> Model {
    let g = Graph::new();
    let x = g.input("x", [Dim::BATCH, width.into()]);
    let products = ops::matmul(&x, &g.parameter("w", &[width, 1], Init::ZEROS));
    let loss = if mean { ops::mean(&products) } else { ops::sum(&products) };
    let mut model = Model::from_graph(&g, &[("loss", &loss)]).unwrap();
    model.recipe.optimizer = Optimizer::sgd(1.0);
    model.set_job(job);
    model
}

fn rows(count: usize, width: usize, value: impl Fn(usize, usize) -> f64) -> Data {
    let samples = Tensor::from_fn(DType::F32, &[count, width], |i| value(i / width, i % width));
    Dataset::new(samples.unwrap(), Tensor::zeros(DType::I64, &[count]).unwrap()).unwrap().into()
}

fn weights(model: &Model) -> Vec<f64> {
    model.state_dict().unwrap()["w"].iter().collect()
}

#[test]
fn each_sample_is_seen_once_an_epoch_even_where_a_last_batch_is_empty() {
    let data = rows(97, 97, |row, column| f64::from(row == column));
    for (updates, fed, servers) in [
        (Updates::Synchronous, false, 0),
        (Updates::Synchronous, true, 0),
        (Updates::Synchronous, true, 2),
        (ASYNCHRONOUS, false, 0),
        (ASYNCHRONOUS, true, 0),
        (ASYNCHRONOUS, false, 2),
    ] {
        with_servers(3, servers, |job| {
            let mut model = tally(job, 97, false);
            model.parallel.updates = updates;
            let data =
                if fed { job.data_on_rank_0(|| Ok(data.clone())).unwrap() } else { data.clone() };
            let summary = model.fit(&data, Fit::new().epochs(4).batch_size(16)).unwrap();
            assert_eq!((summary.steps, summary.train.unwrap().samples), (12, 97));
            assert_eq!(weights(&model), [-4.0; 97]);
        });
    }
}

#[test]
fn gradients_whose_sum_would_overflow_f16_arrive_whole() {
    on_ranks(4, |job| {
        for (mean, expected) in [(true, -30_000.0), (false, -120_000.0)] {
            let mut model = tally(job, 5, mean);
            model.parallel.wire = Wire::F16;
            model.fit(&rows(4, 5, |_, _| 30_000.0), Fit::new().steps(1).batch_size(1)).unwrap();
            assert_eq!(weights(&model), [expected; 5]);
        }
    });
}

#[test]
fn two_bit_gradients_keep_what_they_do_not_send() {
    // Rank 1 pushes 0.375, 0.125, 0.25 and 0.25 to rank 0, whose own gradient is zero.
    let data = rows(8, 1, |row, _| [0.0, 0.375, 0.0, 0.125, 0.0, 0.25, 0.0, 0.25][row]);
    on_ranks(2, |job| {
        let after = [1, 2, 3, 4].map(|steps| {
            let mut model = tally(job, 1, true);
            (model.recipe.shuffle, model.parallel.two_bit) = (false, Some(0.5));
            model.parallel.owner = Some("0/cpu:0".parse().unwrap());
            model.fit(&data, Fit::new().steps(steps).batch_size(1)).unwrap();
            -2.0 * weights(&model)[0]
        });
        assert_eq!(after, [0.0, 0.5, 0.5, 1.0]);
    });
}

#[test]
fn a_rank_runs_ahead_of_a_stalled_one_by_its_staleness_and_no_more() {
    for (staleness, expected) in [(Some(0), 1..=2), (Some(3), 4..=5), (None, 30..=30)] {
        let (ahead, reached) = (AtomicU64::new(0), Mutex::new(0));
        on_ranks(2, |job| {
            let mut model = tally(job, 4, true);
            model.parallel.updates = Updates::Asynchronous { staleness };
            // The first three steps are a series of their own. Rank 1 then stalls after one more,
            // with the gradient of a second on its way or not.
            let fit = Fit::new().steps(33).batch_size(1).on_event(|event| match *event {
                Event::Step { step, .. } if job.rank() == 0 => {
                    ahead.store(step.saturating_sub(3), SeqCst)
                }
                Event::Step { step: 4, .. } => {
                    while ahead.load(SeqCst) < *expected.start() {
                        std::thread::yield_now();
                    }
                    std::thread::sleep(std::time::Duration::from_millis(100));
                    *reached.lock().unwrap() = ahead.load(SeqCst);
                }
                _ => {}
            });
            model.fit(&rows(100, 4, |_, _| 1.0), fit).unwrap();
            assert_eq!(weights(&model), [-66.0; 4]);
        });
        assert!(expected.contains(&*reached.lock().unwrap()), "{staleness:?}");
    }
}

#[test]
fn a_rate_that_falls_to_zero_stops_the_weights_in_every_store() {
    for (updates, servers) in STORES {
        with_servers(3, servers, |job| {
            let mut model = tally(job, 4, false);
            model.parallel.updates = updates;
            model.recipe.optimizer.schedule = Schedule::step(0.0, [Milestone::Fraction(0.5)]);
            model.fit(&rows(100, 4, |_, _| 1.0), Fit::new().steps(10).batch_size(2)).unwrap();
            assert_eq!(weights(&model), [-30.0; 4]);
        });
    }
}

#[test]
fn a_compressed_run_resumes_to_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(3, |job| {
        let run = |name: &str, steps| {
            let mut model = network();
            (model.parallel.wire, model.parallel.two_bit) = (Wire::BF16, Some(0.05));
            model.set_job(job);
            let fit = Fit::new().steps(steps).batch_size(BATCHES[job.rank()]);
            model.fit(&toy::data(50), fit.out(folder.path().join(name)).resume(true)).unwrap();
            model.state_dict().unwrap()
        };
        assert_ne!(run("broken", 3), run("whole", 6));
        assert_eq!(run("broken", 6), run("whole", 6));
    });
}

#[test]
fn any_one_rank_can_cancel_the_run_for_all() {
    for (updates, servers) in STORES {
        let ends = with_servers(3, servers, |job| {
            let (mut model, cancel) = (tally(job, 4, true), Cancel::new());
            model.parallel.updates = updates;
            let fit = Fit::new().steps(1 << 40).batch_size(2).cancel(&cancel).on_event(|event| {
                if matches!(event, Event::Step { step: 9, .. }) && job.rank() == 2 {
                    cancel.cancel();
                }
            });
            let summary = model.fit(&model.synthetic_data(6).unwrap().into(), fit).unwrap();
            (summary.cancelled, summary.steps, weights(&model))
        });
        assert!(ends[0].0 && ends.iter().all(|end| *end == ends[0]), "{ends:?}");
    }
}

#[test]
fn a_refusal_reaches_every_rank_and_leaves_the_job_fit_for_more() {
    on_ranks(3, |job| {
        let (mut model, data) = (tally(job, 4, true), rows(20, 4, |_, _| 1.0));
        let rate = if job.rank() == 2 { 0.5 } else { 1.0 };
        let refused = model.fit(&data, Fit::new().optimizer(Optimizer::sgd(rate)));
        refusal(refused, &["rank 2", "optimizer.lr from 1.0 to 0.5"]);
        model.parallel.micro_batches = 1 + job.rank() % 2;
        refusal(model.fit(&data, Fit::new()), &["rank 1", "micro_batches = 2"]);
        (model.parallel.micro_batches, model.parallel.owner) = (1, "3/cpu:0".parse().ok());
        refusal(model.fit(&data, Fit::new()), &["no 3/cpu:0", "ranks 0 to 2"]);
        model.parallel.owner = None;
        assert_eq!(model.fit(&data, Fit::new().steps(2)).unwrap().steps, 2);
    });
}

#[test]
fn a_run_that_diverges_ends_on_every_rank() {
    for (updates, servers) in STORES {
        with_servers(2, servers, |job| {
            let mut model = tally(job, 4, true);
            model.parallel.updates = updates;
            refusal(
                model.fit(&rows(99, 4, |_, _| 1e30), Fit::new().batch_size(1)),
                &["the loss became"],
            );
        });
    }
}
