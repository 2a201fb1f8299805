//! Runs whose lengths change from step to step, and differ from rank to rank.

use std::sync::Arc;

use purine::{
    Blob, DType, Dataset, Device, Dim, Fit, Graph, Init, Job, Model, Tensor, Tensors, ops,
    optim::Optimizer,
};

use crate::{
    team::{error_of_change, on_ranks, with_servers},
    toy::refusal,
};

/// For each step, the length on each of two ranks.
const LENGTHS: [[usize; 2]; 6] = [[3, 9], [3, 4], [7, 7], [1, 9], [3, 2], [3, 9]];
const BATCH: usize = 4;
const WIDTH: usize = 3;

fn optimizer() -> Optimizer {
    Optimizer::sgd(0.2).momentum(0.9)
}

/// The samples and the targets of one rank in one step.
fn batch(step: usize, rank: usize) -> [Tensor; 2] {
    let dims = [BATCH, LENGTHS[step][rank], WIDTH];
    let wave = |phase: f64| move |i: usize| ((i + 5 * step + 11 * rank) as f64 + phase).sin();
    [0.0, 2.0].map(|phase| Tensor::from_fn(DType::F32, &dims, wave(phase)).unwrap())
}

/// A table of positions, and a matrix.
fn parameters(g: &Graph) -> [Blob; 2] {
    let init = || Init::Normal { mean: 0.0, std: 1.0 };
    [g.parameter("positions", &[9, WIDTH], init()), g.parameter("w", &[WIDTH, WIDTH], init())]
}

fn network(x: &Blob, [positions, w]: &[Blob; 2]) -> Blob {
    let own = ops::narrow_sized(positions, 0, 0, x.dim(1).unwrap());
    let placed = ops::tanh(&(x + own));
    x.builder().scope("head", || ops::linear(&placed, w, None))
}

fn model_with(network: impl Fn(&Blob, &[Blob; 2]) -> Blob) -> Model {
    let g = Graph::new();
    let shape = [Dim::BATCH, Dim::named("length").unwrap(), WIDTH.into()];
    let [x, y] = ["x", "y"].map(|name| g.input(name, shape));
    let output = network(&x, &parameters(&g));
    let error = &output - y;
    let loss = ops::mean(&(&error * &error));
    let mut model = Model::from_graph(&g, &[("output", &output), ("loss", &loss)]).unwrap();
    model.recipe.optimizer = optimizer();
    model.recipe.batch_size = BATCH;
    model
}

/// The weights after these ranks' batches, from a graph of fixed sizes for each step.
fn expected(ranks: usize) -> Tensors {
    let mut state = Tensors::new();
    for (step, lengths) in LENGTHS.into_iter().enumerate() {
        let g = Graph::new();
        let parameters = parameters(&g);
        let mut constant = |name: String, tensor: &Tensor| {
            state.insert(name.clone(), tensor.clone());
            g.state(&name, tensor.ty(), Init::ZEROS)
        };
        let mut squares = Vec::new();
        for rank in 0..ranks {
            let [x, y] = batch(step, rank);
            let error = network(&constant(format!("x{rank}"), &x), &parameters)
                - constant(format!("y{rank}"), &y);
            squares.push(ops::sum(&(&error * &error)));
        }
        let count = BATCH * WIDTH * lengths[..ranks].iter().sum::<usize>();
        let loss = squares.into_iter().reduce(|a, b| a + b).unwrap() / count as f64;
        let mut step = g.compile(&[], &optimizer().minimize(&loss).unwrap()).unwrap();
        g.load_state_dict(&state).unwrap();
        step.run(&[]).unwrap();
        state = g.state_dict().unwrap();
    }
    state.retain(|name, _| name == "positions" || name == "w");
    state
}

/// The batches of one rank among so many.
fn stream(model: &Model, rank: usize, ranks: usize) -> Dataset {
    let conformed = |step| {
        let [x, y] = batch(step, rank);
        Arc::new(model.conform(&Dataset::new(x, y).unwrap()).unwrap())
    };
    let batches: Vec<_> = (0..LENGTHS.len()).map(conformed).collect();
    let first = Dataset::clone(&batches[0]);
    first.streamed(LENGTHS.len() * ranks * BATCH, move |_, position| {
        Ok((batches[position / (ranks * BATCH)].clone(), position % BATCH))
    })
}

/// How far a run ends from where it should, relative to how far that is.
fn error(job: &Job, replicas: usize, prepare: impl Fn(&mut Model)) -> f64 {
    let mut model = model_with(network);
    let start = model.state_dict().unwrap();
    let data = stream(&model, job.rank() % replicas, replicas);
    model.set_job(job);
    prepare(&mut model);
    model.fit(&data.into(), Fit::new().epochs(1)).unwrap();
    error_of_change(&start, &model.state_dict().unwrap(), &expected(replicas))
}

#[test]
fn two_ranks_with_different_lengths_train_as_one_process_does_on_both_batches() {
    type Prepare = fn(&mut Model);
    let ways: [(usize, Prepare); 5] = [
        (0, |_| ()),
        (0, |model| model.parallel.shard = true),
        (0, |model| model.parallel.micro_batches = 2),
        (0, |model| model.set_devices(&[Device::Cpu(0), Device::Cpu(1)]).unwrap()),
        (2, |_| ()),
    ];
    for (way, (servers, prepare)) in ways.into_iter().enumerate() {
        let errors = with_servers(2, servers, |job| error(job, 2, prepare));
        assert!(errors.iter().all(|&error| error < 1e-4), "way {way}: {errors:?}");
    }
}

#[test]
fn a_pipeline_takes_changing_lengths() {
    let cut = |model: &mut Model| {
        model.parallel.places = vec![("head".into(), "1/cpu:0".parse().unwrap())];
        model.parallel.micro_batches = 2;
    };
    let errors = on_ranks(2, |job| error(job, 1, cut));
    assert!(errors.iter().all(|&error| error < 1e-4), "{errors:?}");
}

#[test]
fn a_trace_and_a_resumed_run_go_on_across_plans() {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    let start = model_with(network).state_dict().unwrap();
    let run = |steps| {
        let mut model = model_with(network);
        let data = stream(&model, 0, 1).into();
        let fit = Fit::new().steps(steps).out(folder.path().join("run")).resume(true);
        model.fit(&data, fit.trace(&trace).norms_every(2)).unwrap();
        model.state_dict().unwrap()
    };
    run(2);
    assert!(error_of_change(&start, &run(6), &expected(1)) < 1e-4);
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(trace).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let steps: std::collections::BTreeSet<_> =
        events.filter_map(|event| event["args"]["step"].as_u64()).collect();
    assert_eq!(Vec::from_iter(steps), [3, 4, 5, 6]);
}

#[test]
fn a_sum_over_the_batch_that_keeps_the_length_is_refused_on_several_ranks() {
    on_ranks(2, |job| {
        let centred = |x: &Blob, parameters: &[Blob; 2]| {
            network(&(x - ops::mean_over(x, &[0], true)), parameters)
        };
        let mut model = model_with(centred);
        let data = stream(&model, job.rank(), 2).into();
        model.set_job(job);
        refusal(model.fit(&data, Fit::new().epochs(1)), &["sum over the batch", "named size"]);
    });
}

#[test]
fn rank_0_feeds_another_rank_samples_of_uneven_length() {
    let uneven = || {
        let sample = |index: usize| {
            let value = |i| ((i + index) as f64).sin();
            Tensor::from_fn(DType::F32, &[1 + index * 5 % 9, WIDTH], value).unwrap()
        };
        let column = |name| (name, Vec::from_iter((0..27).map(sample)).into());
        Ok(Dataset::from_columns(["x", "y"].map(column))?.into())
    };
    let trained = |job: &Job| {
        let mut model = model_with(network);
        model.set_job(job);
        let data = job.data_on_rank_0(uneven).unwrap();
        model.fit(&data, Fit::new().epochs(2).batch_size(BATCH / job.size())).unwrap();
        model.state_dict().unwrap()
    };
    let start = model_with(network).state_dict().unwrap();
    let expected = trained(&Job::default());
    for found in on_ranks(2, trained) {
        assert!(error_of_change(&start, &found, &expected) < 1e-4);
    }
}
