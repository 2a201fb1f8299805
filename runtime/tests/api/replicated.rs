//! Loops of the user's own that are data-parallel, against one process that is fed the whole batch.

use purine::{
    Blob, BlobType, DType, Dim, Graph, Init, Job, Size, Step, Tensor, Tensors, nn, nn::Layer, ops,
    optim::Optimizer,
};

use crate::{
    team::on_ranks,
    toy::{assert_all_close, assert_close, refusal},
};

/// Each rank's samples in each step.
const BATCHES: [[usize; 3]; 4] = [[4, 1, 2], [4, 1, 2], [2, 0, 3], [4, 1, 2]];

/// The samples of a step that fall to a rank, or all of them to a process alone.
fn own(job: &Job, batches: [usize; 3]) -> std::ops::Range<usize> {
    if job.size() == 1 {
        return 0..batches.iter().sum();
    }
    let start = batches[..job.rank()].iter().sum();
    start..start + batches[job.rank()]
}

fn rows(step: usize, samples: std::ops::Range<usize>, width: usize) -> Tensor {
    let value = |i: usize| ((samples.start * width + i) as f64 * 0.7 + step as f64).sin();
    Tensor::from_fn(DType::F32, &[samples.len(), width], value).unwrap()
}

/// What `run` gives alone, and then on each of three ranks.
fn alone_and_replicated<T: Send>(run: impl Fn(&Job) -> T + Sync) -> (T, Vec<T>) {
    (run(&Job::default()), on_ranks(3, run))
}

/// The steps of a discriminator and of a generator. Both give the fakes.
fn gan(g: &Graph) -> [Step; 2] {
    let generator = nn::Sequential::new()
        .then(nn::Linear::new(8).bias(false))
        .then(nn::BatchNorm1d::new())
        .then(nn::Tanh)
        .then(nn::Linear::new(70))
        .named("maker");
    // Its first gradient is too large to wait for others, or to be sent whole to every rank.
    let discriminator = nn::Sequential::new()
        .then(nn::Linear::new(64))
        .then(nn::Tanh)
        .then(nn::Dropout::new(0.3))
        .then(nn::Linear::new(1));
    let judge = |x: &Blob| g.scope("judge", || discriminator.apply(x)).unwrap();
    let real = g.input("real", [Dim::BATCH, 70.into()]);
    let noise = ops::random(g, [Dim::BATCH, 3.into()], Init::Normal { mean: 0.0, std: 1.0 });
    let fake = &noise >> generator;
    let on_real = judge(&real);
    let on_fake = g.sharing(true, || judge(&fake));
    let judge_loss = ops::mean(&ops::softplus(&-&on_real)) + ops::mean(&ops::softplus(&on_fake));
    let maker_loss = ops::mean(&ops::softplus(&(on_real - on_fake)));
    [(judge_loss, "maker*"), (maker_loss, "judge*")].map(|(loss, others)| {
        let optimizer = Optimizer::sgd(0.2).momentum(0.5).clip_norm(0.5).freeze(others);
        let updates = optimizer.minimize(&loss).unwrap();
        g.compile(&[("loss", &loss), ("fake", &fake)], &updates).unwrap()
    })
}

#[test]
fn a_gan_on_uneven_ranks_trains_as_one_process_does() {
    let run = |job: &Job| {
        // Rank 0's starting values and random numbers count.
        let g = Graph::new().seed(job.rank() as u64).job(job).replicate(true);
        let mut steps = gan(&g);
        let mut outputs = Vec::new();
        for (number, batches) in BATCHES.into_iter().enumerate() {
            let real = rows(number, own(job, batches), 70);
            outputs.extend(steps.iter_mut().map(|step| step.run(&[("real", &real)]).unwrap()));
        }
        (outputs, g.state_dict().unwrap())
    };
    let ((expected, weights), ranks) = alone_and_replicated(run);
    assert_all_close(&ranks[0].1, &weights);
    for (step, expected) in expected.iter().enumerate() {
        let of_ranks = || ranks.iter().map(|(outputs, _)| &outputs[step]);
        assert!(of_ranks().all(|outputs| outputs["loss"] == ranks[0].0[step]["loss"]));
        assert_close(&ranks[0].0[step]["loss"], expected["loss"].iter());
        assert_close(&expected["fake"], of_ranks().flat_map(|outputs| outputs["fake"].iter()));
    }
}

/// A loss that tells each sample's second view from those of all the others.
pub fn contrastive_loss(g: &Graph, x: &Blob) -> Blob {
    let [first, second] = ["first", "second"].map(|name| {
        let tower = nn::Sequential::new().then(nn::Dropout::new(0.2)).then(nn::Linear::new(5));
        ops::tanh(&(x >> tower.named(name)))
    });
    let scale = g.parameter("scale", &[], Init::Constant(2.0));
    let logits = ops::matmul(&first, &ops::transpose(&second, 0, 1)) * scale;
    let matches = ops::arange_sized(g, Size::batch());
    ops::cross_entropy(&logits, &matches)
        + ops::cross_entropy(&ops::transpose(&logits, 0, 1), &matches)
}

#[test]
fn the_ops_of_losses_that_pair_the_samples_match_their_references_and_finite_differences() {
    let g = Graph::new();
    let [a, b] = ["a", "b"].map(|name| g.input(name, [Dim::BATCH, 3.into()]));
    let differences = ops::unsqueeze(&a, 1) - ops::unsqueeze(&b, 0);
    let distances = ops::sum_over(&(&differences * &differences), &[2], false);
    let own = ops::diagonal(&differences, 0, 0, 1);
    let outputs = [("own", &own), ("expected", &ops::transpose(&(&a - &b), 0, 1))];
    let inputs = [("a", &rows(0, 0..4, 3)), ("b", &rows(1, 0..4, 3))];
    let found = g.compile(&outputs, &[]).unwrap().run(&inputs).unwrap();
    assert_eq!(found["own"], found["expected"]);

    let matches = ops::arange_sized(&g, Size::batch());
    let loss = ops::cross_entropy(&-&distances, &matches) + ops::mean(&ops::sin(&own));
    purine::custom::check(&loss, 4, &[]).unwrap();
}

#[test]
fn a_step_that_mixes_samples_sees_those_of_all_ranks() {
    let run = |job: &Job| {
        let g = Graph::new().job(job).replicate(true);
        let x = g.input("x", [Dim::BATCH, 6.into()]);
        let loss = contrastive_loss(&g, &x);
        let so_far = ops::cumsum(&ops::transpose(&x, 0, 1), 1);
        let so_far = ops::transpose(&so_far, 0, 1);
        let updates = Optimizer::sgd(0.3).minimize(&loss).unwrap();
        let mut step = g.compile(&[("loss", &loss), ("so_far", &so_far)], &updates).unwrap();
        let mut run = |(number, batches)| step.run(&[("x", &rows(number, own(job, batches), 6))]);
        let last = BATCHES.into_iter().enumerate().map(|step| run(step).unwrap()).last();
        (last.unwrap(), g.state_dict().unwrap())
    };
    let ((expected, weights), ranks) = alone_and_replicated(run);
    assert_all_close(&ranks[0].1, &weights);
    assert_close(&ranks[2].0["loss"], expected["loss"].iter());
    assert_close(&expected["so_far"], ranks.iter().flat_map(|(last, _)| last["so_far"].iter()));
}

#[test]
fn ranks_may_feed_other_lengths_and_the_batch_need_not_come_first() {
    on_ranks(3, |job| {
        let g = Graph::new().job(job).replicate(true);
        let dims = [Dim::named("length").unwrap(), Dim::BATCH];
        let tokens = g.input_of("tokens", BlobType::new(DType::I64, dims));
        let total = ops::sum(&tokens);
        let mut step = g.compile_inference(&[("total", &total), ("same", &tokens)]).unwrap();
        let dims = [[2, 3], [5, 0], [4, 2]][job.rank()];
        let tokens = Tensor::from_fn(DType::I64, &dims, |i| i as f64).unwrap();
        let outputs = step.run(&[("tokens", &tokens)]).unwrap();
        assert_close(&outputs["total"], [15.0 + 28.0]);
        assert_eq!(outputs["same"], tokens);
    });
}

/// A step that gives a state as it was, and adds all samples to it.
fn tally(g: &Graph) -> Step {
    let total = g.state("total", BlobType::f32([1]), Init::ZEROS);
    let added = ops::sum(&g.input("x", [Dim::BATCH])) * g.input("factor", [1]);
    g.compile(&[("before", &total)], &[(total.clone(), &total + added)]).unwrap()
}

fn numbers(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values.to_vec()).unwrap()
}

#[test]
fn state_that_is_loaded_on_rank_0_alone_reaches_the_others() {
    on_ranks(2, |job| {
        let g = Graph::new().job(job).replicate(true);
        let mut step = tally(&g);
        let one = numbers(&[1.0]);
        let mut before = || step.run(&[("x", &one), ("factor", &one)]).unwrap()["before"].clone();
        assert_eq!([before(), before()], [numbers(&[0.0]), numbers(&[2.0])]);
        if job.rank() == 0 {
            g.load_state_dict(&Tensors::from([("total".into(), numbers(&[40.0]))])).unwrap();
        }
        assert_eq!([before(), before()], [numbers(&[40.0]), numbers(&[42.0])]);
    });
}

#[test]
fn ranks_that_disagree_are_told_so_and_can_go_on() {
    on_ranks(2, |job| {
        let is_first = job.rank() == 0;
        let g = Graph::new().job(job).replicate(true);
        let mut step = tally(&g);
        let [none, one] = [numbers(&[]), numbers(&[1.0])];
        let factor = numbers(&[job.rank() as f32]);
        refusal(step.run(&[("x", &one), ("factor", &factor)]), &["`factor`", "same values"]);
        refusal(step.run(&[("x", &none), ("factor", &one)]), &["no rank is fed any samples"]);
        let fed = [("factor", &one), ("x", &one)];
        refusal(step.run(&fed[..2 - job.rank()]), &["rank 1", "`x`", "must be fed"]);

        let tokens = g.input("tokens", [Dim::BATCH, Dim::named("length").unwrap()]);
        let outputs = [("total", &ops::sum(&tokens))];
        refusal(g.clone().replicate(is_first).compile(&outputs, &[]), &["replicate = false"]);
        let mut other = g.compile(&outputs, &[]).unwrap();
        let found = if is_first {
            step.run(&fed)
        } else {
            other.run(&[("tokens", &Tensor::zeros(DType::F32, &[1, 2]).unwrap())])
        };
        refusal(found, &["different steps"]);
        let mixed = ops::softmax(&tokens, 0);
        refusal(g.compile(&[("mixed", &mixed)], &[]), &["mixes the samples", "named size"]);
        let far = ops::copy(&tokens, "1/cpu:0");
        refusal(g.compile(&[("far", &far)], &[]), &["cannot be replicated", "1/cpu:0"]);
        assert_eq!(step.run(&fed).unwrap()["before"], numbers(&[0.0]));
    });
}
