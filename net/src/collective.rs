//! Blocking calls that every worker makes, in the same order, built on ordinary messages.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crate::endpoint::{Receiver, Request};
use crate::{Error, Job, Outgoing, Result, Role, Tag};

/// A call's bytes travel as messages of this size, and then a shorter one that ends them.
const PART_BYTES: usize = 64 << 20;
const ROUND_TRIPS: usize = 8;

impl Job {
    /// Gives every rank the bytes of rank 0. Other ranks' arguments are ignored.
    pub fn broadcast(&self, from_rank_0: Vec<u8>) -> Result<Vec<u8>> {
        match self.rank() {
            0 => self.tell(1..self.size(), Tag::BROADCAST, from_rank_0),
            _ => self.hear(0, Tag::BROADCAST),
        }
    }

    /// Gives each rank the bytes that `part` makes for it on rank 0. No other rank calls that.
    pub fn scatter(&self, mut part: impl FnMut(usize) -> Vec<u8>) -> Result<Vec<u8>> {
        if self.rank() > 0 {
            return self.hear(0, Tag::SCATTER);
        }
        for rank in 1..self.size() {
            self.tell([rank], Tag::SCATTER, part(rank))?;
        }
        Ok(part(0))
    }

    /// Gives rank 0 the bytes of every rank. The others get an empty list.
    pub fn gather(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        match self.rank() {
            0 => self.hear_all(Tag::GATHER, mine),
            _ => self.tell([0], Tag::GATHER, mine).map(|_| Vec::new()),
        }
    }

    /// Gives every rank the bytes of every rank.
    pub fn all_gather(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let others = (0..self.size()).filter(|&rank| rank != self.rank());
        self.hear_all(Tag::ALL_GATHER, self.tell(others, Tag::ALL_GATHER, mine)?)
    }

    /// One and the same moment, on each rank's own clock: times measured from it share a timeline.
    /// The error is at most half of the best of several round trips to rank 0.
    pub fn shared_epoch(&self) -> Result<Instant> {
        let start = Instant::now();
        if self.rank() == 0 {
            for rank in 1..self.size() {
                for _ in 0..ROUND_TRIPS {
                    self.hear(rank, Tag::CLOCK)?;
                    let nanoseconds = start.elapsed().as_nanos() as u64;
                    self.tell([rank], Tag::CLOCK, nanoseconds.to_le_bytes().into())?;
                }
            }
            return Ok(start);
        }
        let mut best = (Duration::MAX, start);
        for _ in 0..ROUND_TRIPS {
            let asked = Instant::now();
            self.tell([0], Tag::CLOCK, Vec::new())?;
            let answer = self.hear(0, Tag::CLOCK)?.try_into().map(u64::from_le_bytes);
            let trip = asked.elapsed();
            let age = answer.ok().map(Duration::from_nanos);
            let epoch = age.and_then(|age| (asked + trip / 2).checked_sub(age));
            let garbled = || self.endpoint.fail(self.endpoint.blame(0, " sent an impossible time"));
            best = best.min((trip, epoch.ok_or_else(garbled)?));
        }
        Ok(best.1)
    }

    /// Sends the same bytes to some ranks, and returns them when they have gone.
    fn tell(
        &self,
        ranks: impl IntoIterator<Item = usize>,
        tag: Tag,
        bytes: Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.check_may_call()?;
        let bytes = Arc::new(bytes);
        let (done, results) = mpsc::channel();
        for to in ranks {
            for start in (0..=bytes.len()).step_by(PART_BYTES) {
                let part = start..bytes.len().min(start + PART_BYTES);
                let message = Box::new(Shared { bytes: bytes.clone(), part, done: done.clone() });
                self.endpoint.submit(Request::Send { to, tag, priority: 0, message });
            }
        }
        drop(done);
        results.iter().collect::<std::result::Result<(), Error>>()?;
        Ok(Arc::unwrap_or_clone(bytes))
    }

    fn check_may_call(&self) -> Result<()> {
        if self.role() != Role::Worker {
            return Err(Error::usage("only workers do this. Any other process must serve the job"));
        }
        self.check_may_block()
    }

    fn hear(&self, from: usize, tag: Tag) -> Result<Vec<u8>> {
        self.check_may_call()?;
        let mut bytes = self.hear_part(from, tag)?;
        let mut last_len = bytes.len();
        while last_len == PART_BYTES {
            let part = self.hear_part(from, tag)?;
            last_len = part.len();
            bytes.extend_from_slice(&part);
        }
        Ok(bytes)
    }

    fn hear_part(&self, from: usize, tag: Tag) -> Result<Vec<u8>> {
        let (channel, bytes) = mpsc::channel();
        self.endpoint.submit(Request::Receive { from, tag, receiver: Receiver::Whole(channel) });
        bytes.recv().map_err(|_| self.endpoint.why_closed())
    }

    fn hear_all(&self, tag: Tag, mut mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let from = |rank| match rank == self.rank() {
            true => Ok(std::mem::take(&mut mine)),
            false => self.hear(rank, tag),
        };
        (0..self.size()).map(from).collect()
    }
}

struct Shared {
    bytes: Arc<Vec<u8>>,
    part: Range<usize>,
    done: mpsc::Sender<Result<()>>,
}

impl Outgoing for Shared {
    fn bytes(&self) -> &[u8] {
        &self.bytes[self.part.clone()]
    }

    fn done(self: Box<Self>, result: Result<()>) {
        drop(self.bytes);
        _ = self.done.send(result);
    }
}
