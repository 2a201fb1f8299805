//! What workers say to a shard service, and how it travels: two lengths, then JSON and any tensors.

use std::{ops::Range, sync::mpsc::channel};

use purine_compile::collective::codec::Code;
use purine_core::{
    BlobType, DType, Error, Rank, Result, Tensor, ensure,
    file::{Document, Tensors},
};
use purine_net::{Incoming, Outgoing, Tag};
use purine_ops::{optim::Optimizer, registry};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::stalls::Stall;
use crate::{
    Job,
    distribute::{holdings::Piece, portion::Portion},
    job::from_net,
};

/// No route of a graph has a tag as large.
const SERVICE: u64 = 1 << 62;
pub const REQUEST: Tag = Tag(SERVICE);
pub const REPLY: Tag = Tag(SERVICE + 1);
/// From worker to worker, at the end of a series of asynchronous steps.
pub const SERIES_END: Tag = Tag(SERVICE + 2);

/// The tag of one payload, by the count of those that its worker has had in a table.
pub fn payload_tag(table: u64, number: u64, is_push: bool) -> u64 {
    SERVICE | 1 << 61 | u64::from(is_push) << 60 | (table % (1 << 28)) << 32 | (number % (1 << 32))
}

#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "each worker sends only one of the small kind")]
pub enum Request {
    /// About the table of this number.
    Table(u64, Order),
    /// The worker's last, after this many collective calls.
    Leave { calls: u64 },
}

/// An [`Exchange`] is taken up at once. Any other order waits for the payloads announced before it.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Exchange(Exchange),
    /// The worker will push no more, so nobody is to wait for it.
    Rest,
    /// It rests, and needs the table no longer.
    Close,
    Stalled(Stall),
    Ask(Question),
}

/// An order that has a reply.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Adds shards, by their numbers. They start as zeros.
    Add { version: String, terms: Terms, shards: Vec<(usize, Portion)> },
    /// Sets how all shards, later ones too, are updated.
    Rule(Rule),
    /// The reply lists the pieces of state.
    Pieces,
    /// The reply has these pieces, and each shard's count of updates.
    Get(Vec<String>),
    /// Sets the pieces that come with it, and these counts.
    Set(Vec<(usize, u64)>),
    /// The reply just shows that all earlier pushes have arrived.
    Flush,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Terms {
    /// Whether an update takes the sum of one push from every worker, or else each push alone.
    pub synchronous: bool,
    /// The most pushes that a worker's pull may be ahead of the slowest worker.
    pub staleness: Option<u64>,
    /// The code of what is pulled.
    pub code: Option<Code>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rule {
    pub optimizer: Optimizer,
    /// The factor on each gradient.
    pub scale: f32,
}

/// Announces payloads, so that the service can post receives and knows where to answer.
#[derive(Serialize, Deserialize)]
pub struct Exchange {
    pub turn: Turn,
    pub moves: Vec<Move>,
}

/// What holds for all the pushes of an exchange.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Turn {
    /// The steps before it, which decide the learning rate. By default, the shard's own updates.
    pub step: Option<u64>,
    /// The learning rate, if the rule must be fed it. Of several workers', the first's counts.
    pub rate: Option<f64>,
    /// Without samples there is nothing to learn, and momentum must not move the weights either.
    pub is_empty: bool,
    pub code: Option<Code>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Move {
    pub shard: usize,
    /// The tag of a gradient that is on its way.
    pub push: Option<u64>,
    /// The tag and priority with which to send the weights, once all pushes so far have counted.
    pub pull: Option<(u64, u64)>,
}

impl Piece {
    /// Fails unless a piece that another rank describes lies within its tensor.
    pub(super) fn check(&self) -> Result<()> {
        let Self { whole, dims, range, .. } = self;
        let len = dims.iter().try_fold(1, |len: usize, &dim| len.checked_mul(dim));
        let is_within = range.start <= range.end && len.is_some_and(|len| range.end <= len);
        ensure!(is_within, "`{whole}` is {dims:?}, and has no elements {range:?}");
        Ok(())
    }
}

/// A message that shares a tensor's bytes. If it fails, so do the receives that wait for an answer.
pub struct Letter(pub Tensor, pub Range<usize>);

impl Letter {
    pub fn of(tensor: Tensor) -> Box<Self> {
        let all = 0..tensor.bytes().len();
        Box::new(Self(tensor, all))
    }
}

impl Outgoing for Letter {
    fn bytes(&self) -> &[u8] {
        &self.0.bytes()[self.1.clone()]
    }

    fn done(self: Box<Self>, _: purine_net::Result<()>) {}
}

struct Room<F>(Tensor, F);

impl<F: FnOnce(Result<Tensor>) + Send> Incoming for Room<F> {
    fn bytes(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }

    fn done(self: Box<Self>, result: purine_net::Result<()>) {
        let Self(tensor, arrived) = *self;
        arrived(result.map(|()| tensor).map_err(from_net));
    }
}

/// The lengths of a note's JSON and of its tensors, which go before it.
pub struct Lengths([usize; 2]);

impl Lengths {
    pub fn ty() -> BlobType {
        BlobType::new(DType::I64, [2])
    }

    pub fn read(message: &Tensor) -> Result<Self> {
        let words = message.values::<i64>()?;
        Ok(Self([words[0] as usize, words[1] as usize]))
    }

    pub fn body(&self) -> BlobType {
        BlobType::new(DType::U8, [self.0[0].saturating_add(self.0[1])])
    }

    pub fn open<T: DeserializeOwned>(&self, body: &Tensor) -> Result<(T, Tensors)> {
        let (json, tensors) = body.bytes().split_at(self.0[0]);
        let note = serde_json::from_slice(json).map_err(|error| {
            Error::failed(format_args!("a peer runs another version of Purine: {error}"))
        })?;
        if tensors.is_empty() {
            return Ok((note, Tensors::new()));
        }
        Ok((note, Document::from_bytes(tensors, registry::parse)?.tensors))
    }
}

impl Job {
    /// Fills `room` with a message, and hands it to `arrived`, which must not block.
    pub(crate) fn expect(
        &self,
        from: Rank,
        tag: Tag,
        room: Tensor,
        arrived: impl FnOnce(Result<Tensor>) + Send + 'static,
    ) {
        self.receive(from, tag, Box::new(Room(room, arrived)));
    }

    pub(super) fn send_note(
        &self,
        to: Rank,
        tag: Tag,
        note: &impl Serialize,
        tensors: Tensors,
    ) -> Result<()> {
        let mut body = serde_json::to_vec(note).map_err(Error::failed)?;
        let json = body.len();
        if !tensors.is_empty() {
            body.extend(Document { tensors, ..Document::default() }.to_bytes()?);
        }
        let lengths = Tensor::new(&[2], vec![json as i64, (body.len() - json) as i64])?;
        for message in [lengths, Tensor::new(&[body.len()], body)?] {
            self.send(to, tag, 0, Letter::of(message));
        }
        Ok(())
    }

    pub(super) fn await_note<T: DeserializeOwned>(
        &self,
        from: Rank,
        tag: Tag,
    ) -> Result<(T, Tensors)> {
        let hear = |ty: BlobType| {
            let (sender, arrival) = channel();
            self.expect(from, tag, room(&ty)?, move |message| _ = sender.send(message));
            arrival.recv().map_err(Error::failed)?
        };
        let lengths = Lengths::read(&hear(Lengths::ty())?)?;
        lengths.open(&hear(lengths.body())?)
    }
}

pub fn room(ty: &BlobType) -> Result<Tensor> {
    Tensor::zeros(ty.dtype, &ty.shape.dims(0))
}
