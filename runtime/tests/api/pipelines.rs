//! Model parallelism: graphs and models that lie across ranks, against the same in one process.

use purine::{
    BlobType, DType, Dim, Fit, Graph, Init, Job, Model, Step, Tensor, nn, nn::Layer, ops,
    optim::Optimizer,
};

use crate::{
    team::{error_of_change, on_ranks},
    toy::{self, assert_all_close, assert_close, refusal},
};

fn model() -> Model {
    let middle = nn::Sequential::new()
        .then(nn::BatchNorm2d::new().named("norm"))
        .then(nn::Dropout::new(0.2).named("drop"))
        .then(nn::Conv2d::new(4, 2).named("inner"))
        .named("middle");
    let net = nn::Sequential::new()
        .then(nn::Conv2d::new(5, 3).bias(false))
        .then(middle)
        .then(nn::Flatten)
        .then(nn::Linear::new(toy::CLASSES).named("head"));
    let mut model = Model::new(&net, &toy::SHAPE).unwrap();
    (model.recipe.batch_size, model.parallel.sync_batch_norm) = (10, true);
    model.recipe.optimizer.clip_norm = Some(0.5);
    model
}

#[test]
fn a_pipeline_trains_validates_and_resumes_as_one_process_does() {
    let data = toy::data(23).with_validation(toy::images(11));
    let (start, mut alone) = (model().state_dict().unwrap(), model());
    let expected = alone.fit(&data, Fit::new().steps(5)).unwrap().validation.unwrap();
    for micro_batches in [1, 4] {
        let folder = tempfile::tempdir().unwrap();
        on_ranks(3, |job| {
            let data = job.data_on_rank_0(|| Ok(data.clone())).unwrap();
            let run = |steps, places: &[(&str, &str)]| {
                let mut model = model();
                model.set_job(job);
                let place = |&(layer, place): &(&str, &str)| (layer.into(), place.parse().unwrap());
                model.parallel.places = places.iter().map(place).collect();
                model.parallel.micro_batches = micro_batches;
                let fit = Fit::new().steps(steps).out(folder.path()).resume(true);
                (model.fit(&data, fit).unwrap().validation.unwrap(), model)
            };
            run(2, &[("middle", "1/cpu:0"), ("head", "2/cpu:0")]);
            let (found, model) = run(5, &[("*.drop", "2/cpu:1"), ("head", "0/cpu:0")]);
            assert_eq!((found.samples, found.accuracy), (11, expected.accuracy));
            let weights = [&model, &alone].map(|model| model.state_dict().unwrap());
            assert!(error_of_change(&start, &weights[0], &weights[1]) < 1e-3);
        });
    }
}

/// The model as a pipeline of two stages, with so many replicas.
fn in_two_stages(job: &Job, replicas: usize) -> Model {
    let mut model = model();
    model.set_job(job);
    model.parallel.places = vec![("*.drop".into(), "1/cpu:0".parse().unwrap())];
    model.parallel.replicas = Some(replicas);
    model
}

#[test]
fn replicas_of_a_pipeline_train_validate_and_resume_as_one_process_does() {
    let data = toy::data(23).with_validation(toy::images(11));
    let start = model().state_dict().unwrap();
    let mut alone = model();
    let expected = alone.fit(&data, Fit::new().steps(5)).unwrap().validation.unwrap();
    let weights = alone.state_dict().unwrap();
    for (batches, micro_batches, is_fed) in [(&[7, 3][..], 1, false), (&[5, 1, 4], 3, true)] {
        let folder = tempfile::tempdir().unwrap();
        let fit = |steps| Fit::new().steps(steps).out(folder.path()).resume(true);
        model().fit(&data, fit(1)).unwrap();
        on_ranks(2 * batches.len(), |job| {
            let opened = || Ok(data.clone());
            let data = if is_fed { job.data_on_rank_0(opened) } else { opened() }.unwrap();
            let mut model = in_two_stages(job, batches.len());
            model.parallel.micro_batches = micro_batches;
            model.fit(&data, fit(3).batch_size(batches[job.rank() / 2])).unwrap();
            let found = model.fit(&data, fit(4)).unwrap().validation.unwrap();
            assert_eq!(found.samples, 11);
            let measured = model.evaluate(data.validation.as_ref().unwrap()).unwrap();
            assert!((measured.loss - found.loss).abs() < 1e-5);
        });
        let mut resumed = model();
        let found = resumed.fit(&data, fit(5)).unwrap().validation.unwrap();
        assert!((found.loss - expected.loss).abs() < 1e-4);
        assert!(error_of_change(&start, &resumed.state_dict().unwrap(), &weights) < 1e-3);
    }
}

#[test]
fn replicas_that_do_not_fit_the_job_are_refused_on_every_rank() {
    let data = toy::data(23);
    on_ranks(3, |job| {
        refusal(in_two_stages(job, 2).fit(&data, Fit::new()), &["4 ranks", "no multiple of 2"]);
        refusal(in_two_stages(job, 0).fit(&data, Fit::new()), &["at least one replica"]);
        let differing = in_two_stages(job, 1 + job.rank() % 2).fit(&data, Fit::new());
        refusal(differing, &["rank 1", "replicas = 2"]);
    });
    on_ranks(4, |job| {
        refusal(in_two_stages(job, 3).fit(&data, Fit::new()), &["6 ranks", "has 4", "to 2"]);
        let mut model = in_two_stages(job, 2);
        model.parallel.balance = true;
        refusal(model.fit(&data, Fit::new()), &["replicas of a pipeline cannot use balancing"]);
    });
}

/// A classifier whose input, hidden layer and labels are on the three places.
fn classifier(g: &Graph, [first, second, third]: [&str; 3]) -> Step {
    let x = g.on(first, || g.input("x", [Dim::BATCH, 4.into()]) >> nn::Linear::new(6)).unwrap();
    let hidden = g.on(second, || ops::tanh(&x) >> nn::Linear::new(6)).unwrap();
    let loss = g.on(third, || {
        let labels = g.input_of("y", BlobType::new(DType::I64, [Dim::BATCH]));
        ops::cross_entropy(&((&hidden + &x) >> nn::Linear::new(3)), &labels)
    });
    let loss = loss.unwrap();
    let updates = Optimizer::adam(0.01).minimize(&loss).unwrap();
    g.compile(&[("loss", &loss), ("hidden", &hidden)], &updates).unwrap()
}

fn batch(size: usize) -> [Tensor; 2] {
    let x = Tensor::from_fn(DType::F32, &[size, 4], |i| (i as f64).sin());
    [x.unwrap(), Tensor::from_fn(DType::I64, &[size], |i| (i % 3) as f64).unwrap()]
}

#[test]
fn each_rank_feeds_its_own_inputs_and_gets_its_own_outputs() {
    on_ranks(4, |job| {
        let (across, alone) = (Graph::new().job(job), Graph::new());
        let mut step = classifier(&across, ["0/cpu:0", "1/cpu:0", "2/cpu:1"]);
        let mut whole = classifier(&alone, ["cpu:0"; 3]);
        for size in [3, 8, 5] {
            let [x, y] = batch(size);
            let own: [&[_]; 4] = [&[("x", &x)], &[], &[("y", &y)], &[]];
            let mut expected = whole.run(&[("x", &x), ("y", &y)]).unwrap();
            expected.retain(|name, _| name == ["", "hidden", "loss", ""][job.rank()]);
            assert_all_close(&step.run(own[job.rank()]).unwrap(), &expected);
        }
        assert_all_close(&across.state_dict().unwrap(), &alone.state_dict().unwrap());
    });
}

#[test]
fn a_state_can_go_to_another_rank_and_back_while_its_old_value_is_still_needed() {
    on_ranks(2, |job| {
        let g = Graph::new().job(job);
        let count = g.state("count", BlobType::f32([2]), Init::Constant(1.0));
        let next = &count + &count;
        let both = g.on("1/cpu:0", || 10.0 * &next).unwrap() + &count;
        let mut step = g.compile(&[("both", &both)], &[(count, next)]).unwrap();
        for expected in [21.0, 42.0] {
            step.run(&[]).unwrap().values().for_each(|both| assert_close(both, [expected; 2]));
        }
    });
}

#[test]
fn mistakes_on_one_rank_are_errors_on_all() {
    on_ranks(2, |job: &Job| {
        let g = Graph::new().job(job);
        let mut step = classifier(&g, ["0/cpu:0", "0/cpu:0", "1/cpu:0"]);
        let ([x, _], [_, y]) = (batch(3), batch(4));
        refusal(step.run(&[("x", &x)]), &["rank 1", "`y`", "must be fed"]);
        refusal(step.run(&[("x", &x), ("y", &y)]), &["batches of 3 and of 4"]);
        let far = ops::copy(&g.input("z", [1]), "2/cpu:0");
        refusal(g.compile(&[("far", &far)], &[]), &["no 2/cpu:0"]);

        let unknown = Tensor::new(&[3], vec![0i64, 7, 1]).unwrap();
        refusal(step.run(&[("x", &x), ("y", &unknown)]), &["label 7 is out of range"]);
    });
}
