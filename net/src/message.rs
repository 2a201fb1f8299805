//! What travels between ranks: a tag, and bytes that the caller lends until the message is done.

use crate::Result;

/// Pairs a send with its receive. The top bit is reserved for this crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

impl Tag {
    const RESERVED: u64 = 1 << 63;
    pub(crate) const ABORT: Self = Self(Self::RESERVED);
    pub(crate) const BROADCAST: Self = Self(Self::RESERVED + 1);
    pub(crate) const GATHER: Self = Self(Self::RESERVED + 2);
    pub(crate) const ALL_GATHER: Self = Self(Self::RESERVED + 3);
    pub(crate) const CLOCK: Self = Self(Self::RESERVED + 4);
    pub(crate) const SCATTER: Self = Self(Self::RESERVED + 5);

    pub(crate) fn is_reserved(self) -> bool {
        self.0 >= Self::RESERVED
    }
}

/// A message to send, straight from the caller's memory.
pub trait Outgoing: Send {
    /// The bytes. Every call must give the same memory.
    fn bytes(&self) -> &[u8];

    /// Says that the bytes are no longer needed, which does not mean that they have arrived.
    ///
    /// Called exactly once, with no lock held, and usually on the network thread. It may send and
    /// receive, but must not block: that would stop the heartbeats.
    fn done(self: Box<Self>, result: Result<()>);
}

/// Room for a message, which is read straight into the caller's memory.
pub trait Incoming: Send {
    /// The room, exactly as long as the message. Every call must give the same memory.
    fn bytes(&mut self) -> &mut [u8];

    /// Says that the message has arrived, or never will. Called as [`Outgoing::done`] is.
    fn done(self: Box<Self>, result: Result<()>);
}
