use purine_core::{Graph, Tensor, autodiff, passes::prune};

use super::*;
use crate::{
    network::{self, Loss},
    nn::{
        BatchNorm2d, Conv2d, Dropout, Flatten, Inception, Linear, MaxPool2d, ReLU, Residual,
        Sequential, Tanh,
    },
};

fn network() -> Graph {
    let net = Sequential::new().then(Conv2d::new(4, 3)).then(ReLU).then(BatchNorm2d::new());
    let net =
        net.then(MaxPool2d::new(2)).then(Dropout::new(0.5)).then(Flatten).then(Linear::new(3));
    let mut graph = network::wire(&net, &[2, 8, 8], Loss::CrossEntropy).unwrap();
    graph.retain_outputs(|name| name == network::OUTPUT);
    prune(&graph).unwrap()
}

fn names(graph: &Graph) -> String {
    graph.ops().map(|op| graph[op].op.name()).collect::<Vec<_>>().join(" ")
}

#[test]
fn inference_has_no_dropout_no_batch_statistics_and_no_updates() {
    let graph = for_inference(&network()).unwrap();
    assert_eq!(names(&graph), "conv2d activation batch_norm pool2d reshape matmul");
    assert_eq!((network().updates().len(), graph.updates().len()), (3, 0));
}

#[test]
fn a_relu_is_fused_unless_its_input_is_wanted_too() {
    let mut graph = for_inference(&network()).unwrap();
    assert_eq!(names(&fuse(&graph).unwrap()), "conv2d batch_norm pool2d reshape matmul");
    let conv = graph.ops().next().unwrap();
    graph.add_output("before", graph[conv].outputs[0]).unwrap();
    assert_eq!(names(&fuse(&graph).unwrap()), names(&graph));
}

#[test]
fn layouts_change_only_at_the_two_ends_of_the_convolutions() {
    let graph = choose_layouts(&for_inference(&network()).unwrap()).unwrap();
    assert_eq!(
        names(&graph),
        "relayout conv2d activation batch_norm pool2d relayout reshape matmul"
    );
}

/// Fuses a network with its gradients, checks that no value changes, and counts the ops by name.
fn fused_counts<const N: usize>(net: Sequential, wanted: [&str; N]) -> [usize; N] {
    let net = net.then(Flatten).then(Linear::new(5)).then(ReLU).then(Linear::new(3));
    let mut graph = network::wire(&net, &[2, 9, 8], Loss::CrossEntropy).unwrap();
    let weights: Vec<_> =
        graph.states().filter(|(state, _)| state.trainable).map(|(_, blob)| blob).collect();
    let loss = graph.output(network::LOSS).unwrap();
    for (i, grad) in
        autodiff::gradients(&mut graph, loss, &weights).unwrap().into_iter().enumerate()
    {
        graph.add_output(&i.to_string(), grad.unwrap()).unwrap();
    }
    let graph = prune(&graph).unwrap();
    let (fused, labels) =
        (fuse(&graph).unwrap(), [("y", Tensor::new(&[2], vec![2i64, 0]).unwrap())]);
    let [before, after] =
        [&graph, &fused].map(|graph| crate::check::evaluate(graph, 2, &labels).unwrap());
    for ((name, old), (_, new)) in graph.outputs().iter().zip(fused.outputs()) {
        assert!(after[new.index()].relative_error(&before[old.index()]) < 1e-12, "{name}");
    }
    wanted.map(|name| fused.ops().filter(|&op| fused[op].op.name() == name).count())
}

#[test]
fn inception_blocks_need_no_separate_sums_and_one_gate_after_the_last() {
    let block = || Inception::new(3, [2, 4], [2, 3], 2);
    let net = Sequential::new().then(Conv2d::new(4, 1)).then(ReLU).then(block()).then(block());
    let net = net.then(MaxPool2d::new(3).stride(2).ceil_mode(true));
    assert_eq!(
        fused_counts(net, ["add", "activation", "activation_grad", "pool2d_grad"]),
        [0, 0, 1, 0]
    );
}

#[test]
fn residual_blocks_add_their_shortcuts_within_other_kernels() {
    let net = Sequential::new().then(Conv2d::new(4, 1)).then(ReLU).then(Residual::new(4, 1));
    let names = ["add", "activation", "activation_grad", "residual_batch_norm"];
    assert_eq!(fused_counts(net.then(Residual::new(6, 2)), names), [0, 0, 1, 2]);
}

#[test]
fn tanh_runs_after_max_pooling_unless_the_window_is_too_large_to_record() {
    let net = |pool| Sequential::new().then(Conv2d::new(4, 2)).then(Tanh).then(pool);
    let names = ["recording_max_pool2d", "pool2d_grad"];
    assert_eq!(fused_counts(net(MaxPool2d::new(2)), names), [1, 0]);
    assert_eq!(fused_counts(net(MaxPool2d::new(17).ceil_mode(true)), names), [0, 1]);
    let graph =
        network::wire(&net(MaxPool2d::new(2)).then(Flatten), &[2, 9, 8], Loss::CrossEntropy);
    assert!(self::names(&fuse(&graph.unwrap()).unwrap()).starts_with("conv2d pool2d activation"));
}

#[test]
fn the_gradients_of_pieces_are_joined_unless_they_overlap_or_leave_a_gap() {
    for (starts, adds) in [([0, 2, 4], 0), ([4, 0, 2], 0), ([0, 1, 4], 1), ([0, 2, 2], 1)] {
        let product = move |x: &crate::Blob| {
            let [a, b, c] = starts.map(|start| crate::op::shape::narrow(x, -1, start, 2));
            a * b * c
        };
        let net = Sequential::new().then(Linear::new(6)).then(product);
        assert_eq!(fused_counts(net, ["add"]), [adds], "{starts:?}");
    }
}
