//! `purine save`, `purine export` and `purine inspect`.

use crate::sandbox::Sandbox;

#[test]
fn a_saved_network_trains_to_the_same_bits_as_the_zoos() {
    let sandbox = Sandbox::new();
    sandbox.tool("save mlp m.purine --input-shape 1,6,6 --classes 3").succeeds();
    sandbox.run("m.purine --data toy --steps 5 --seed 3").succeeds();
    sandbox.run("mlp --data toy --steps 5 --seed 3").succeeds();
    assert!(sandbox.weights("runs/m-1") == sandbox.weights("runs/mlp-1"));
}

#[test]
fn an_exported_network_trains_as_the_graph_file_that_it_was() {
    let sandbox = Sandbox::new();
    sandbox.run("mlp --data toy --steps 2 --out first").succeeds();
    sandbox.tool("export first/model.purine m.txt").fails(2, &["m.txt", ".onnx"]);
    sandbox.tool("export first/model.purine m.onnx").succeeds();
    sandbox.run("first/model.purine --data toy --steps 3 --out second").succeeds();
    sandbox.run("m.onnx --data toy --steps 3 --out third").succeeds();
    assert!(sandbox.weights("second") == sandbox.weights("third"));
}

#[test]
fn inspection_shows_shapes_parameters_arithmetic_and_memory() {
    let table = Sandbox::new().tool("inspect lenet").succeeds().stdout;
    // 50 filters of 20×5×5 with a bias each, at 8×8 places, at two operations a product.
    let conv2 = table.lines().find(|line| line.starts_with("conv2")).unwrap();
    assert!(["f32[batch, 50, 8, 8]", "25,050", "3.2 M"].iter().all(|cell| conv2.contains(cell)));
    assert!(table.contains("431,080") && table.contains("Planned memory"), "{table}");
}

#[test]
fn the_drawing_of_a_training_step_adds_the_optimiser() {
    let sandbox = Sandbox::new();
    let [inference, training] = ["", "--train"]
        .map(|flag| sandbox.tool(&format!("inspect mlp --dot {flag}")).succeeds().stdout);
    assert!(inference.starts_with("digraph") && inference.contains("fc1.weight"));
    assert!(training.contains("sgd") && !inference.contains("sgd"));
}

#[test]
fn a_step_is_counted_for_a_device_that_is_not_here() {
    let sandbox = Sandbox::new();
    let cost = |flags: &str| -> serde_json::Value {
        let command = format!("inspect mlp --batch-size 512 --json {flags}");
        serde_json::from_str(&sandbox.tool(&command).succeeds().stdout).unwrap()
    };
    let single = cost("--train --target sm_90");
    let half = cost("--train --target sm_90 --dtype bf16");
    assert_eq!(half["flops"], single["flops"]);
    assert_eq!(cost("--train")["flops"], single["flops"]);
    assert!(half["bytes_moved"].as_u64().unwrap() < single["bytes_moved"].as_u64().unwrap());
    assert!(
        cost("--target sm_90")["memory"].as_u64().unwrap() < single["memory"].as_u64().unwrap()
    );

    let table =
        sandbox.tool("inspect mlp --batch-size 512 --train --target sm_90").succeeds().stdout;
    let total = table.lines().find(|line| line.starts_with("total")).unwrap();
    assert_eq!(total.split_whitespace().nth(1).unwrap(), single["launches"].to_string());
}

#[test]
fn the_graph_is_shown_after_each_pass() {
    let sandbox = Sandbox::new();
    let after = |pass: &str| {
        sandbox.tool(&format!("inspect lenet --train --after {pass}")).succeeds().stdout
    };
    // `layout` is the name that the first release had for `lower`.
    for pass in "prune simplify stage copies precision decompose layout recompute commit".split(' ')
    {
        assert!(after(pass).contains("conv2"), "{pass}");
    }
    assert!(after("prune").contains("sgd") && !after("lower").contains("sgd"));
    assert!(after("fuse").lines().count() < after("lower").lines().count());
}

#[test]
fn each_mistake_is_refused_by_its_cause() {
    let sandbox = Sandbox::new();
    sandbox.tool("save alexnet a.purine").fails(2, &["alexnet", "resnet18"]);
    sandbox.tool("save lenet l.purine --input-shape 1,6,6").fails(2, &["conv2"]);
    sandbox.tool("save mlp nowhere/m.purine").fails(1, &["cannot write nowhere/m.purine"]);
    sandbox.tool("inspect mlp --after fusion").fails(2, &["no pass `fusion`", "fuse"]);
    sandbox.tool("inspect mlp --target h100").fails(2, &["`h100`", "sm_90"]);
    sandbox.tool("inspect mlp --target sm_75 --dtype bf16").fails(2, &["too old for bf16"]);
    sandbox.tool("inspect mlp --dtype f16").fails(2, &["CPUs compute in f32 or bf16"]);
}

#[test]
fn a_graph_with_a_named_size_is_shown_with_formulas_and_counted_at_a_value() {
    use purine::{Dim, Graph, nn, ops};

    let sandbox = Sandbox::new();
    let g = Graph::new();
    let x = g.input("x", [Dim::BATCH, Dim::named("length").unwrap(), 8.into()]);
    let output = x >> nn::PositionEmbedding::up_to(100) >> nn::Linear::new(4);
    let loss = ops::mean(&output);
    g.save(sandbox.path("m.purine"), &[("output", &output), ("loss", &loss)]).unwrap();

    let table = sandbox.tool("inspect m.purine").succeeds().logs("assumes --size length=64").stdout;
    assert!(table.contains("f32[batch, length, 4]") && table.contains("length = 64"), "{table}");
    let json = sandbox.tool("inspect m.purine --json --batch-size 3 --size length=10").succeeds();
    let cost: serde_json::Value = serde_json::from_str(&json.stdout).unwrap();
    assert_eq!(cost["flops"], 2.0 * 3.0 * 10.0 * 8.0 * 4.0);
    sandbox.tool("inspect m.purine --size length=101").fails(2, &["length = 101", "100"]);
    sandbox.tool("inspect m.purine --size width=3").fails(2, &["no size `width`", "length"]);
    sandbox.tool("inspect mlp --size length=3").fails(2, &["no size `length`"]);
}
