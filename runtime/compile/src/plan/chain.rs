//! Orders the launches of NCCL, which every rank must make in the same order.

use purine_core::{Error, Graph, Result};

use super::Node;
use crate::collective::nccl::Nccl;

/// Makes each launch wait for the one before it, and the first for the last of the step before.
pub fn chain_collectives(graph: &Graph, nodes: &mut [Node]) -> Result<()> {
    let mut chain = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let Some(launch) = graph[node.op].op.downcast::<Nccl>() else { continue };
        if launch.turn() != chain.len() {
            return Err(Error::failed("a pass has changed the order of the collectives"));
        }
        chain.push(index);
    }
    for &[earlier, later] in chain.array_windows() {
        nodes[earlier].edges.same_step.push(later as u32);
        nodes[later].edges.from_same_step += 1;
    }
    if let Some((&first, &last)) = chain.first().zip(chain.last()) {
        nodes[last].edges.next_step.push(first as u32);
        nodes[first].edges.from_last_step += 1;
    }
    Ok(())
}
