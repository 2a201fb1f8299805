//! Collectives that NCCL carries from GPU to GPU. NCCL matches calls by their order alone, so the
//! launches of a step are numbered, and the planner chains them.

mod lower;
mod transfers;

use std::sync::Arc;

pub use lower::lower;
use purine_core::{Backward, Batching, BlobType, Graph, Op, Result, bail};
use purine_cuda::{
    Address,
    nccl::{Call, Communicator},
};
use purine_ops::{Compute, Kernel, Layouts, Signature, reference::Array};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use transfers::{Position, Transfer};

use super::{Group, Tag};

/// NCCL's connection between the GPUs of a group.
#[derive(Clone)]
pub struct Clique {
    /// Its ranks, in the communicator's order.
    pub group: Group,
    /// This rank's end.
    pub communicator: Arc<Communicator>,
}

/// Which collective some ends are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
}

/// One launch of NCCL, for some ends of one kind. It has the inputs and the outputs of them all.
#[derive(Clone)]
pub struct Nccl {
    communicator: Arc<Communicator>,
    /// How many launches of the step come before it.
    turn: usize,
    kind: Kind,
    /// The names of its ends.
    tags: Vec<Tag>,
    transfers: Vec<Transfer>,
    outputs: Vec<BlobType>,
}

impl Nccl {
    /// What carries it.
    pub fn communicator(&self) -> &Arc<Communicator> {
        &self.communicator
    }

    pub(crate) fn turn(&self) -> usize {
        self.turn
    }

    /// Whether it gives sums, and not weights for the layer that follows.
    pub(crate) fn adds(&self) -> bool {
        self.kind != Kind::AllGather
    }

    /// Whether it moves sharded weights or their gradients.
    pub(crate) fn is_of_shards(&self) -> bool {
        self.tags.iter().any(|tag| tag.channel.is_paced())
    }

    /// Whether an output may take the memory of an input.
    pub(crate) fn can_overwrite(&self, input: usize, output: usize) -> bool {
        self.kind == Kind::AllReduce && input == output
    }

    /// Puts it on its GPU's stream for collectives.
    pub fn queue(&self, inputs: &[Address], outputs: &[Address]) -> purine_cuda::Result<()> {
        let address = |operands: &[Address], position: Option<Position>| {
            position.map_or(Address::NULL, |it| operands[it.operand] + it.byte)
        };
        let call = |&Transfer { pattern, dtype, count, from, to }: &Transfer| Call {
            pattern,
            dtype,
            count,
            from: address(inputs, from),
            to: address(outputs, to),
        };
        self.communicator.queue(self.transfers.iter().map(call).collect())
    }
}

/// A line for each launch of a graph, in order, with all that the members must agree on.
pub fn outline(graph: &Graph) -> Vec<String> {
    let describe = |launch: &Nccl| {
        let transfers = launch.transfers.iter();
        let calls = transfers.map(|it| format!("{:?} of {} {}", it.pattern, it.count, it.dtype));
        format!("{:?}: {}", launch.tags, calls.collect::<Vec<_>>().join(", "))
    };
    graph.ops().filter_map(|op| graph[op].op.downcast().map(describe)).collect()
}

impl Serialize for Nccl {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([("turn", self.turn), ("calls", self.transfers.len())])
    }
}

impl<'de> Deserialize<'de> for Nccl {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(D::Error::custom("a launch of NCCL cannot be part of a graph file"))
    }
}

impl Op for Nccl {
    const NAME: &'static str = "purine.nccl";
    const HAS_EFFECT: bool = true;

    fn infer(&self, _: &[BlobType]) -> Result<Vec<BlobType>> {
        Ok(self.outputs.clone())
    }

    fn gradient(&self, backward: &mut Backward) -> Result<()> {
        backward.undefined()
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Mixes
    }
}

impl Compute for Nccl {
    fn reference(&self, _: &[Array], _: &mut [Array]) {}

    fn cpu(&self, _: &Signature) -> Result<Kernel> {
        bail!("NCCL runs only on GPUs")
    }

    // The members choose their layouts apart, so the operands have a fixed one: that of state.
    fn layouts(&self) -> Layouts {
        Layouts::ChannelsLast
    }
}
