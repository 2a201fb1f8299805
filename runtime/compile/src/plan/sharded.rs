//! In a step with sharded weights, whole weights and gradients exist only for a while. So what travels
//! there reuses memory, though that can make an op wait for the network.

use std::collections::HashMap;

use purine_core::{BlobId, Graph, OpId};

use crate::{
    collective::nccl::Nccl,
    message::{Channel, Direction, Message},
};

/// Smaller blobs are not worth waiting for.
const SMALL: usize = 8 << 10;

fn message(graph: &Graph, op: OpId) -> Option<&Message> {
    graph[op].op.downcast()
}

fn launch_of_shards(graph: &Graph, op: OpId) -> Option<&Nccl> {
    graph[op].op.downcast::<Nccl>().filter(|launch| launch.is_of_shards())
}

pub fn is_sharded(graph: &Graph) -> bool {
    graph.ops().filter_map(|op| message(graph, op)).any(|it| it.route.channel.is_paced())
        || graph.ops().any(|op| launch_of_shards(graph, op).is_some())
}

/// Whether a blob that travels in such a step shares its memory. A rank's own slices do not: it must
/// be able to send them whenever another rank asks, wherever it is in its own step.
pub fn shares_memory(graph: &Graph, blob: BlobId) -> bool {
    let ty = &graph[blob].ty;
    let mut sends = graph.consumers(blob).filter_map(|reader| message(graph, reader));
    !ty.shape.has_batch()
        && ty.bytes(0).is_ok_and(|bytes| bytes >= SMALL)
        && !sends.any(|send| send.route.channel == Channel::ShardWeights)
}

/// For each gradient that is sent, the op by which it should have gone: the one that reads the next
/// gradient to be received, NCCL's next reduce-scatter, or else the last. Whatever reused its memory
/// sooner would wait for it.
pub fn sent_by(graph: &Graph) -> HashMap<BlobId, OpId> {
    let mut sent_by = HashMap::new();
    let mut end = graph.ops().next_back();
    for op in graph.ops().rev() {
        if launch_of_shards(graph, op).is_some_and(Nccl::adds) {
            sent_by.extend(graph[op].inputs.iter().filter_map(|&gradient| Some((gradient, end?))));
            end = Some(op);
        }
        let gradient = message(graph, op).filter(|it| it.route.channel == Channel::ShardGradient);
        match gradient.map(|message| &message.direction) {
            Some(Direction::Receive { .. }) => {
                end = graph.consumers(graph[op].outputs[0]).max().or(end);
            }
            Some(Direction::Send { .. }) => {
                sent_by.extend(end.map(|end| (graph[op].inputs[0], end)))
            }
            None => {}
        }
    }
    sent_by
}
