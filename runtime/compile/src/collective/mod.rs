//! One rank's end of an all-reduce, a reduce-scatter or an all-gather. Every member of a group has an
//! end with the same [`Tag`], as both ranks have one of a message.
//!
//! The ends are wired after differentiation: by the stage that distributes a step, and by [`spread`]
//! for the collectives that users wire. The pass [`lower`] makes messages of those that
//! [`nccl`] has not taken.

pub mod codec;
mod members;
mod messages;
pub mod nccl;
mod ordering;
mod partition;
pub mod splice;

use codec::Code;
pub use members::spread;
pub use messages::lower;
pub use ordering::keep_after_inputs;
pub use partition::Partition;
use purine_core::{
    AnyOp, Backward, Batching, BlobType, DType, Op, Rank, Result, Shape, Sizes, bail, ensure,
};
use serde::{Deserialize, Serialize};

use crate::message::{Channel, Route};

/// The start of the names of what two-bit coding still owes.
const RESIDUAL: &str = "optimizer.residual.";

/// The ranks that take part in a collective.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Group {
    /// In the order in which their terms are added.
    pub ranks: Vec<Rank>,
    /// The member whose end this is.
    pub me: Rank,
}

impl Group {
    /// The other members, from the next one on. If each begins there, they do not all crowd one link.
    pub fn peers(&self) -> impl Iterator<Item = Rank> {
        let position = self.ranks.iter().position(|&rank| rank == self.me).unwrap_or(0);
        let rotated = self.ranks[position..].iter().chain(&self.ranks[..position]);
        rotated.copied().filter(|&rank| rank != self.me)
    }
}

/// Names a collective on all its members alike, though their graphs may differ in size and order.
#[derive(Clone, Copy, Debug)]
pub struct Tag {
    /// The kind of its messages.
    pub channel: Channel,
    /// The first of their numbers. An all-reduce takes two, and the others one for each segment.
    pub number: usize,
}

impl Default for Tag {
    fn default() -> Self {
        Self { channel: Channel::Sum, number: 0 }
    }
}

impl Tag {
    /// The route of a segment. Of the parameters' traffic, what the next step needs first goes first.
    pub fn route(self, segment: usize, peer: Rank) -> Route {
        let number = self.number + segment;
        let order = match self.channel {
            Channel::Sum => 0,
            Channel::Weights => 2 * number,
            Channel::Gradient => 2 * number + 1,
            _ => number,
        };
        self.channel.route(peer, number, order)
    }
}

/// Gives the sum of each input over the members, with the same bits on all.
#[derive(Clone, Serialize, Deserialize)]
pub struct AllReduce {
    /// Its members.
    #[serde(skip)]
    pub group: Group,
    /// Its name.
    #[serde(skip)]
    pub tag: Tag,
}

/// Takes this member's terms, and gives the sum over the members of each segment that it owns.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReduceScatter {
    /// Its members.
    #[serde(skip)]
    pub group: Group,
    /// Its name.
    #[serde(skip)]
    pub tag: Tag,
    /// The segments of its inputs.
    #[serde(skip)]
    pub partition: Partition,
    /// How the terms travel, if not as they are.
    pub code: Option<Code>,
}

/// Takes the segments that this member owns, and gives the blobs that all segments make up.
#[derive(Clone, Serialize, Deserialize)]
pub struct AllGather {
    /// Its members.
    #[serde(skip)]
    pub group: Group,
    /// Its name.
    #[serde(skip)]
    pub tag: Tag,
    /// The segments of its outputs.
    #[serde(skip)]
    pub partition: Partition,
    /// How the segments travel, if not as they are. Their owner's are then rounded too.
    pub code: Option<Code>,
    /// The type of the elements.
    pub dtype: DType,
    /// The shapes of its outputs.
    #[serde(skip)]
    pub shapes: Vec<Shape>,
}

/// Whether an op is an end of a collective.
pub fn is_collective(op: &AnyOp) -> bool {
    op.is::<AllReduce>() || op.is::<ReduceScatter>() || op.is::<AllGather>()
}

impl ReduceScatter {
    /// For each segment, the name of the state in which its code keeps what it has not sent, if
    /// there is one. `path` is that of the op's site. Under another partition the names differ, so
    /// the residuals start afresh.
    pub fn residuals(&self, path: &str) -> Vec<Option<String>> {
        let mut names = vec![None; self.partition.owners.len()];
        let (Some(Code::TwoBit(_)), Some(lens)) = (self.code, &self.partition.lens) else {
            return names;
        };
        let rank = self.group.me.0;
        let mut start = 0;
        for (segment, len) in lens.iter().enumerate() {
            if !self.partition.is_own(segment, &self.group) {
                names[segment] = Some(format!("{RESIDUAL}{rank}.{path}.{start}+{len}"));
            }
            start += len;
        }
        names
    }
}

impl AllGather {
    /// The same end, at these values of the named sizes.
    pub fn at(&self, sizes: &Sizes) -> Result<Self> {
        let shapes = self.shapes.iter().map(|shape| shape.at(sizes)).collect::<Result<_>>()?;
        Ok(Self { shapes, ..self.clone() })
    }

    fn outputs(&self) -> Vec<BlobType> {
        self.shapes.iter().map(|shape| BlobType::new(self.dtype, shape.clone())).collect()
    }
}

/// Work on samples is alike for each of them, since the members of its group have the same samples.
macro_rules! end_of_a_collective {
    ($name:literal) => {
        const NAME: &'static str = $name;
        const HAS_EFFECT: bool = true;
        const SPLITS_ON_ANY_AXIS: bool = true;

        fn gradient(&self, backward: &mut Backward) -> Result<()> {
            backward.undefined()
        }

        fn batching(&self, _: &[BlobType]) -> Batching {
            Batching::PerSample
        }
    };
}

impl Op for AllReduce {
    end_of_a_collective!("all_reduce");

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let Some(first) = inputs.first() else { bail!("it needs at least one input") };
        ensure!(inputs.iter().all(|ty| ty.dtype == first.dtype), "its inputs differ in their type");
        Ok(inputs.to_vec())
    }
}

impl Op for ReduceScatter {
    end_of_a_collective!("reduce_scatter");

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        self.partition.own_types(inputs, &self.group)
    }
}

impl Op for AllGather {
    end_of_a_collective!("all_gather");

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let outputs = self.outputs();
        let expected = self.partition.own_types(&outputs, &self.group)?;
        ensure!(inputs == expected, "it needs one input for each segment that this rank owns");
        Ok(outputs)
    }
}
