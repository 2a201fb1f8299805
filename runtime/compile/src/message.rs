//! The op that takes a blob to or from another rank. Only the passes that distribute a step wire it.

use std::ops::Range;

use purine_core::{
    Backward, Batching, BlobId, BlobType, Graph, Op, Rank, Result, Site, Sizes, arity, bail, ensure,
};
use purine_ops::{Compute, Kernel, Layouts, Signature, reference::Array};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

/// What both ends of a message agree on.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The rank at the other end.
    pub peer: Rank,
    /// Tells the message from all others of its step, between these ranks in this direction.
    pub number: u32,
    /// Its kind.
    pub channel: Channel,
    order: u32,
}

/// The kinds of message, the small and urgent ones first. Each numbers its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// A term of a sum over the ranks.
    Sum,
    /// Samples that one rank loads for another.
    Samples,
    /// An edge of the graph between ranks.
    Edge,
    /// New weights, from their owner.
    Weights,
    /// A gradient, to the weights' owner.
    Gradient,
    /// Samples for an op that needs the whole batch.
    Rows,
    /// A segment of a collective that a user has wired.
    Wired,
    /// A slice of sharded weights, to a rank that is about to use them.
    ShardWeights,
    /// A gradient of sharded weights, to the rank that keeps that slice.
    ShardGradient,
}

impl Channel {
    /// The most messages of one kind in a step.
    pub const CAPACITY: usize = 1 << 28;

    /// Whether a message leaves only once its receiver has said that it has room. Any other leaves at
    /// once, and waits on the receiver's heap if it is early.
    pub fn is_paced(self) -> bool {
        matches!(self, Self::ShardWeights | Self::ShardGradient)
    }

    /// The smallest `order` goes first. Weights and gradients share one order.
    pub fn route(self, peer: Rank, number: usize, order: usize) -> Route {
        let number = (self as usize * Self::CAPACITY + number) as u32;
        Route { peer, number, channel: self, order: order as u32 }
    }
}

impl Route {
    /// Tells the message from all others that may be on their way.
    pub fn tag(&self, step: usize) -> u64 {
        u64::from(step as u16) << 32 | u64::from(self.number)
    }

    /// The tag under which the receiver of a [paced](Channel::is_paced) message says that it has room.
    pub fn ready_tag(&self, step: usize) -> u64 {
        1 << 48 | self.tag(step)
    }

    /// The smallest goes first. Bulk waits for all of an earlier step's, or a rank that is ahead would
    /// starve one that is behind of the very weights that it needs to catch up.
    pub fn priority(&self, step: usize) -> u64 {
        let class = match self.channel {
            Channel::Sum | Channel::Samples => self.channel as u64,
            Channel::Edge
            | Channel::Weights
            | Channel::Gradient
            | Channel::Rows
            | Channel::Wired
            | Channel::ShardWeights
            | Channel::ShardGradient => Channel::Edge as u64 + step as u64,
        };
        class.wrapping_mul(Channel::CAPACITY as u64) | u64::from(self.order)
    }
}

/// Which end of a message an op is.
#[derive(Clone, Debug)]
pub enum Direction {
    /// Sends its one input.
    Send {
        /// Only these bytes, if not all.
        bytes: Option<Range<usize>>,
    },
    /// Gives what arrives.
    Receive {
        /// The type of what arrives.
        ty: BlobType,
    },
}

/// One end of a message.
#[derive(Clone, Debug)]
pub struct Message {
    /// Where it goes, or comes from.
    pub route: Route,
    /// Which end this is.
    pub direction: Direction,
}

impl Message {
    /// The same end of the message, at these values of the named sizes.
    pub fn at(&self, sizes: &Sizes) -> Result<Self> {
        let Direction::Receive { ty } = &self.direction else { return Ok(self.clone()) };
        let ty = ty.with_shape(ty.shape.at(sizes)?);
        Ok(Self { route: self.route, direction: Direction::Receive { ty } })
    }
}

/// Sends a blob, or some of its elements as they lie in memory.
pub fn send(
    graph: &mut Graph,
    blob: BlobId,
    elements: Option<Range<usize>>,
    route: Route,
) -> Result<()> {
    let (size, site) = (graph[blob].ty.dtype.size(), graph.site_of(blob));
    let bytes = elements.map(|elements| size * elements.start..size * elements.end);
    let message = Message { route, direction: Direction::Send { bytes } };
    graph.apply_many(message, &[blob], &site.on(site.place.host())).map(drop)
}

/// The blob that the other end sends.
pub fn receive(graph: &mut Graph, ty: BlobType, route: Route, site: &Site) -> Result<BlobId> {
    let message = Message { route, direction: Direction::Receive { ty } };
    graph.apply(message, &[], &site.on(site.place.host()))
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let key = if matches!(self.direction, Direction::Send { .. }) { "to" } else { "from" };
        serializer.collect_map([(key, self.route.peer.0), ("number", self.route.number)])
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Err(D::Error::custom("a message cannot be part of a graph file"))
    }
}

impl Op for Message {
    const NAME: &'static str = "message";
    const HAS_EFFECT: bool = true;

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        match &self.direction {
            Direction::Receive { ty } => arity::<0>(inputs).map(|_| vec![ty.clone()]),
            Direction::Send { bytes } => {
                let sent = &arity::<1>(inputs)?[0];
                if let Some(bytes) = bytes {
                    let size = sent.bytes(0)?;
                    ensure!(bytes.end <= size, "it sends bytes {bytes:?} of only {size}");
                }
                Ok(Vec::new())
            }
        }
    }

    // Gradients cross ranks as any other edge does, because messages are wired after autodiff.
    fn gradient(&self, backward: &mut Backward) -> Result<()> {
        backward.undefined()
    }

    // The other end expects it in one piece.
    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Mixes
    }
}

impl Compute for Message {
    fn reference(&self, _: &[Array], _: &mut [Array]) {}

    fn cpu(&self, _: &Signature) -> Result<Kernel> {
        bail!("a message is carried by a job, not computed")
    }

    // The two ends choose their layouts apart, so the wire has a fixed one: that of state.
    fn layouts(&self) -> Layouts {
        Layouts::ChannelsLast
    }
}
