//! A plan's nodes and edges as JSON, which `bench/simulation.py` plays against a model of links.

use std::collections::HashMap;

use purine_compile::{
    cost::StepCost,
    message::{Channel, Direction, Message},
};
use purine_core::{Device, OpId, Result};
use serde_json::{Value, json};

use crate::plan::{Action, Node, Operand, Plan};

/// One line for each node of a plan for a CPU. Nodes name each other by their lines, from 0.
pub fn json_lines(plan: &Plan) -> Result<String> {
    let graph = &plan.graph;
    let costs = StepCost::of(graph, plan.batch, Device::default())?.ops;
    let costs: HashMap<_, _> = costs.iter().map(|cost| (cost.op, cost)).collect();
    let lines: HashMap<OpId, usize> = plan.nodes.iter().map(|node| node.op).zip(0..).collect();
    let mut text = String::new();
    for node in &plan.nodes {
        let op = &graph[node.op];
        let producers = op.inputs.iter().filter_map(|&input| lines.get(&graph[input].producer()?));
        // What is no primitive only moves what it writes.
        let copied = 2 * bytes(plan, node, &node.outputs);
        let cost = costs.get(&node.op);
        let message = match &node.action {
            Action::Message(message) => describe_message(plan, node, message),
            _ => Value::Null,
        };
        let line = json!({
            "name": format!("{} {}", op.op.name(), op.site.path),
            "priority": node.priority as u8,
            "flops": cost.map_or(0.0, |cost| cost.flops),
            "bytes_moved": cost.map_or(copied, |cost| cost.bytes_moved),
            "reads": Vec::from_iter(producers),
            "same_step": node.edges.same_step[..],
            "next_step": node.edges.next_step[..],
            "message": message,
        });
        text += &format!("{line}\n");
    }
    Ok(text)
}

fn describe_message(plan: &Plan, node: &Node, message: &Message) -> Value {
    let route = message.route;
    let size = match &message.direction {
        Direction::Send { bytes: Some(range) } => range.len(),
        Direction::Send { bytes: None } => bytes(plan, node, &node.inputs[..1]),
        Direction::Receive { .. } => bytes(plan, node, &node.outputs),
    };
    json!({
        "is_send": matches!(message.direction, Direction::Send { .. }),
        "peer": route.peer.0,
        "channel": format!("{:?}", route.channel),
        "number": route.number as usize % Channel::CAPACITY,
        "size": size,
        "priority": route.priority(0),
        "priority_per_step": route.priority(1) - route.priority(0),
    })
}

fn bytes(plan: &Plan, node: &Node, operands: &[Operand]) -> usize {
    let samples = node.share.samples(plan.batch).len();
    operands.iter().map(|operand| operand.range(0, samples).len()).sum()
}
