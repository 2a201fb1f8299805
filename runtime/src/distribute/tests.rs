//! The shapes of the graphs that ranks plan. What they compute is tested through the public API.

use purine_compile::{check::check_kernels, collective::codec::Code};
use purine_core::{BlobType, DType, passes::prune};
use purine_ops::{
    Builder,
    nn::{self, Layer},
};

use super::*;
use crate::{Model, machine::Machine, model::training_graph, plan::Plan};

fn plan(model: &Model, placement: &Placement) -> Plan {
    let data = model.conform(&model.synthetic_data(1).unwrap()).unwrap();
    let (graph, _) = training_graph(model, &data, &model.recipe, &Default::default()).unwrap();
    let optimizer = Optimizer::sgd(0.1).momentum(0.9);
    let local = distribute(&graph, Some(&optimizer), placement).unwrap();
    let machine = Machine::new(1).unwrap();
    machine.plan(&local.graph, placement.batch()).unwrap()
}

fn imagined(model: &Model, ranks: usize) -> Placement {
    Placement::imagined(model.placement_request(), model.recipe.batch_size, ranks).unwrap()
}

fn replica(model: &Model, ranks: usize) -> Plan {
    plan(model, &imagined(model, ranks))
}

#[test]
fn a_ranks_plan_grows_no_faster_than_the_job_and_its_memory_hardly_at_all() {
    let model = Model::zoo("nin", &[3, 32, 32], 10).unwrap();
    let [small, large] = [8, 256].map(|ranks| replica(&model, ranks));
    let edges = |plan: &Plan| {
        plan.nodes.iter().map(|n| n.edges.same_step.len() + n.edges.next_step.len()).sum::<usize>()
    };
    assert!(large.nodes.len() < 32 * small.nodes.len() && edges(&large) < 32 * edges(&small));
    let [small, large] = [small, large].map(|plan| plan.memory().iter().sum::<usize>());
    assert!(large < small + small / 10, "{large} bytes against {small}");
}

#[test]
fn the_first_layer_of_a_step_does_not_wait_for_the_last_layers_weights() {
    let plan = replica(&Model::zoo("nin", &[3, 32, 32], 10).unwrap(), 3);
    let site = |node: usize| &plan.graph[plan.nodes[node].op].site;
    let mut held = vec![[false; 2]; plan.nodes.len()];
    for (index, node) in plan.nodes.iter().enumerate() {
        let message = plan.graph[node.op].op.is::<Message>();
        held[index][0] |= message && &*site(index).path == "nin3.conv.weight";
    }
    for step in 0..2 {
        for (index, node) in plan.nodes.iter().enumerate() {
            let is_held = held[index][step];
            node.edges.same_step.iter().for_each(|&to| held[to as usize][step] |= is_held);
            node.edges
                .next_step
                .iter()
                .for_each(|&to| held[to as usize][1] |= is_held && step == 0);
        }
    }
    let computes = |node: &usize| plan.graph.touches_samples(plan.nodes[*node].op);
    let first_held = (0..plan.nodes.len()).filter(computes).find(|&node| held[node][1]);
    assert_eq!(&*site(first_held.unwrap()).path, "nin3.conv");
    assert!(!(0..plan.nodes.len()).filter(computes).any(|node| held[node][0]));
}

#[test]
fn a_large_first_layer_sends_its_gradient_while_four_times_as_many_weights_get_theirs() {
    let layer = |number| nn::Linear::new(32).named(&format!("layer{number}"));
    let net = (0..40).map(layer).fold(nn::Sequential::new(), |net, layer| net.then(layer));
    // The first layer is four times as large as each of the others.
    let plan = replica(&Model::new(&net, &[128]).unwrap(), 2);
    let ops = plan.nodes.iter().map(|node| &plan.graph[node.op]);
    let products = ops.filter(|op| op.site.backward && op.op.name() == "product");
    let layers: Vec<_> = products.map(|op| op.site.path.to_string()).collect();
    let expected: Vec<_> = (0..=16).map(|number| format!("layer{number}")).collect();
    assert_eq!(layers[layers.len() - 17..], expected);
}

fn chain() -> Model {
    let block = |name| nn::Sequential::new().then(nn::Linear::new(64)).then(nn::Tanh).named(name);
    let net =
        ["a", "b", "c", "d"].into_iter().map(block).fold(nn::Sequential::new(), |n, b| n.then(b));
    let mut model = Model::new(&net, &[4]).unwrap();
    model.recipe.batch_size = 4096;
    model
}

#[test]
fn micro_batches_on_one_device_take_turns_in_the_same_memory() {
    let mut model = chain();
    let [whole, _] = replica(&model, 1).memory();
    model.parallel.micro_batches = 8;
    let [cut, _] = replica(&model, 1).memory();
    assert!(cut < whole / 4, "{cut} bytes against {whole}");
}

#[test]
fn a_stage_of_a_pipeline_sends_its_next_micro_batch_before_any_gradient_comes_back() {
    let mut model = chain();
    model.parallel.micro_batches = 4;
    model.parallel.places = vec![("c".into(), "1/cpu:0".parse().unwrap())];
    let plan = replica(&model, 2);

    let (mut waits, mut free_sends) = (vec![false; plan.nodes.len()], 0);
    for (index, node) in plan.nodes.iter().enumerate() {
        let op = &plan.graph[node.op];
        let message = op.op.is::<Message>() && op.site.path.starts_with(['b', 'c']);
        let is_held = waits[index] || message && op.inputs.is_empty();
        node.edges.same_step.iter().for_each(|&to| waits[to as usize] |= is_held);
        free_sends += usize::from(message && !is_held);
    }
    assert!(free_sends >= 2, "only {free_sends} micro-batches are under way at once");
}

#[test]
fn the_kernels_that_cut_and_code_match_their_references() {
    register_ops().unwrap();
    let g = Builder::default();
    let [a, b] = [g.input("a", [3, 5, 2, 2]), g.input("b", [9])].map(|x| g.id_of(&x).unwrap());
    let (mut graph, site) = (g.snapshot(), Site::default());
    let filters = splice::splice(&mut graph, &[(a, 7..48), (b, 2..9)], [2, 4, 3, 2].into(), &site);
    let flat = splice::flatten(&mut graph, &[(filters.unwrap(), 1..46)], &site).unwrap();
    for code in [Code::F16, Code::Bf16, Code::TwoBit(0.5)] {
        let message = codec::encode(&mut graph, Some(code), flat, "owed", &site).unwrap();
        let bytes = if code == Code::TwoBit(0.5) { 4 + 12 } else { 4 + 90 };
        assert_eq!(graph[message].ty, BlobType::new(DType::U8, [bytes]));
        let values = codec::decode(&mut graph, Some(code), message, 45, &site).unwrap();
        graph.add_output(&format!("{code:?}"), values).unwrap();
    }
    check_kernels(&prune(&graph).unwrap(), 1, &[]).unwrap();
}
