//! Graphs wired by hand.

use purine::{
    BlobType, DType, Dim, ErrorKind, Graph, Init, Model, Shape, Tensor, nn,
    nn::Layer,
    ops,
    optim::{Milestone, Optimizer, Schedule},
};

use crate::toy::{assert_close, refusal};

fn floats(dims: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(dims, values.to_vec()).unwrap()
}

#[test]
fn a_gradient_across_devices_follows_the_formula_at_any_batch_size() {
    let g = Graph::new();
    let x = g.input("x", Shape::batch_of(&[2]));
    let w = g.parameter("w", &[2, 1], Init::Values(floats(&[2, 1], &[1.0, -1.0])));
    let loss = g.on("cpu:1", || ops::sum(&ops::relu(&ops::matmul(&x, &w)))).unwrap();
    let dw = g.gradients(&loss, &[&w]).unwrap().remove(0);
    let mut step = g.compile(&[("dw", &dw)], &[]).unwrap();
    // The gradient is the sum of the rows that the ReLU lets through.
    let rows = [3.0, 1.0, 1.0, 2.0, 5.0, 4.0];
    for (batch, expected) in [(1, [3.0, 1.0]), (3, [8.0, 5.0]), (2, [3.0, 1.0])] {
        let outputs = step.run(&[("x", &floats(&[batch, 2], &rows[..2 * batch]))]).unwrap();
        assert_close(&outputs["dw"], expected);
    }
}

#[test]
fn steps_of_one_graph_share_its_state() {
    let g = Graph::new();
    let state = |name, first| g.state(name, BlobType::f32([1]), Init::Constant(first));
    let (a, b) = (state("a", 0.0), state("b", 1.0));
    let mut advance = g.compile(&[], &[(a.clone(), b.clone()), (b.clone(), &a + &b)]).unwrap();
    let mut look = g.compile(&[("a", &a)], &[]).unwrap();
    for fibonacci in [1.0, 1.0, 2.0, 3.0, 5.0, 8.0, 13.0] {
        advance.run(&[]).unwrap();
        assert_close(&look.run(&[]).unwrap()["a"], [fibonacci]);
    }
}

/// A weight of 1 after three steps down the slope of w², and after those that `rule` takes by hand.
#[track_caller]
fn assert_descends_as(optimizer: Optimizer, mut rule: impl FnMut(f64, i32) -> f64) {
    let g = Graph::new();
    let w = g.parameter("w", &[1], Init::Constant(1.0));
    let mut step = g.compile(&[], &optimizer.minimize(&ops::sum(&(&w * &w))).unwrap()).unwrap();
    let mut expected = 1.0;
    for number in 1..=3 {
        step.run(&[]).unwrap();
        expected = rule(expected, number);
    }
    assert_close(&g.state_dict().unwrap()["w"], [expected]);
}

#[test]
fn optimisers_follow_pytorchs_arithmetic() {
    for nesterov in [false, true] {
        let (sgd, mut velocity) = (Optimizer::sgd(0.1).momentum(0.9).weight_decay(0.5), 0.0);
        assert_descends_as(sgd.nesterov(nesterov), |w, _| {
            velocity = 0.9 * velocity + 2.5 * w;
            w - 0.1 * if nesterov { 2.5 * w + 0.9 * velocity } else { velocity }
        });
    }
    for (adam, coupled) in [(Optimizer::adam(0.1), 0.5), (Optimizer::adamw(0.1), 0.0)] {
        let (mut mean, mut square) = (0.0, 0.0);
        assert_descends_as(adam.betas(0.8, 0.9).weight_decay(0.5), |w, step| {
            let grad = (2.0 + coupled) * w;
            (mean, square) = (0.8 * mean + 0.2 * grad, 0.9 * square + 0.1 * grad * grad);
            let spread = (square / (1.0 - 0.9f64.powi(step))).sqrt();
            w - 0.1 * ((0.5 - coupled) * w + mean / (1.0 - 0.8f64.powi(step)) / spread)
        });
    }
}

#[test]
fn clipping_multipliers_and_schedules_scale_the_step() {
    let sgd = || Optimizer::sgd(0.1);
    assert_descends_as(sgd().clip_norm(0.5), |w, _| w - 0.1 * 0.5);
    assert_descends_as(sgd().weight_decay(1.0).multiply("w", 2.0, 0.5), |w, _| w - 0.2 * 2.5 * w);
    let steps = Schedule::step(0.5, [Milestone::Step(1)]);
    assert_descends_as(sgd().schedule(steps), |w, step| w - if step > 1 { 0.1 } else { 0.2 } * w);
    let cosine = |w, step: i32| w - 0.2 * w * [1.0, 0.75, 0.25][step as usize - 1];
    assert_descends_as(sgd().schedule(Schedule::cosine().over(3)), cosine);
}

#[test]
fn a_shape_mismatch_names_the_layer_the_shapes_and_the_line() {
    let g = Graph::new();
    let x = g.input("x", Shape::batch_of(&[3, 4, 4]));
    let (y, line) = (x >> nn::Conv2d::new(8, 5).named("wide") >> nn::ReLU, line!());
    let causes = ["wide", "f32[batch, 3, 4, 4]", &format!("graphs.rs:{line}")];
    assert_eq!(refusal(g.compile(&[("y", &y)], &[]), &causes).kind(), ErrorKind::Input);
}

#[test]
fn each_bad_feed_is_refused_by_its_cause_and_the_step_still_works() {
    let g = Graph::new();
    let x = g.input("x", Shape::batch_of(&[2]));
    let y = g.input_of("y", BlobType::new(DType::I64, [Dim::BATCH]));
    let mut step = g.compile(&[("loss", &ops::cross_entropy(&x, &y))], &[]).unwrap();
    let (logits, label) = (floats(&[1, 2], &[4.0, 4.0]), |value| floats(&[1], &[value]));

    refusal(step.run(&[("x", &logits)]), &["`y`", "must be fed"]);
    refusal(step.run(&[("z", &logits)]), &["no input `z`"]);
    refusal(step.run(&[("x", &floats(&[1, 1], &[0.0])), ("y", &label(0.0))]), &["f32[1, 1]"]);
    refusal(step.run(&[("x", &logits), ("y", &floats(&[2], &[0.0; 2]))]), &["batch of 1"]);
    refusal(step.run(&[("x", &logits), ("y", &label(0.5))]), &["cannot hold"]);
    refusal(step.run(&[("x", &logits), ("y", &label(2.0))]), &["label", "2"]);
    let outputs = step.run(&[("x", &logits), ("y", &label(1.0))]).unwrap();
    assert_close(&outputs["loss"], [std::f64::consts::LN_2]);
}

#[test]
fn sizes_beyond_the_machine_are_refused_before_they_are_allocated() {
    let total = |dims: &[usize]| {
        let g = Graph::new();
        g.compile(&[("sum", &ops::sum(&g.parameter("w", dims, Init::ZEROS)))], &[])
    };
    refusal(total(&[1 << 40, 1 << 40]), &["too large"]);
    assert_eq!(refusal(total(&[1 << 22, 1 << 22]), &["memory"]).kind(), ErrorKind::Memory);
}

#[test]
fn blobs_of_two_graphs_and_gradients_that_do_not_exist_are_refused() {
    let (g, other) = (Graph::new(), Graph::new());
    let (a, b) = (g.input("a", [1]), g.input("b", [1]));
    refusal(g.compile(&[("sum", &(&a + &other.input("c", [1])))], &[]), &["two graphs"]);
    refusal(g.gradients(&ops::sum(&a), &[&b]), &["does not depend on `b`"]);
}

#[test]
fn a_saved_graph_keeps_its_values_and_names() {
    let g = Graph::new();
    let scale = g.parameter("scale", &[2], Init::ZEROS);
    let product = g.input("a", [2]) * &scale;
    g.load_state_dict(&[("scale".into(), floats(&[2], &[2.0, 3.0]))].into()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    g.save(&file, &[("product", &product)]).unwrap();

    let outputs = Model::load(&file).unwrap().run(&[("a", &floats(&[2], &[5.0, 7.0]))], &[]);
    assert_close(&outputs.unwrap()["product"], [10.0, 21.0]);
}
