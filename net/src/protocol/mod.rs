//! What ranks say to each other, whichever transport carries it: which frame goes next, where a
//! frame lands, who has fallen silent, and when the job is over. It does no input or output.

pub(crate) mod frame;
pub(crate) mod fuzzing;
mod inbox;
mod outbox;
pub(crate) mod pace;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::endpoint::{Done, Endpoint, Request};
use crate::{Error, Result, Tag};
use frame::{HEADER, Header};
use inbox::Inbox;
use outbox::{Outbox, Urgency};

/// A failure's text is cut to this many bytes on its way to the peers.
pub(crate) const MAX_CAUSE: usize = 2000;
/// How long a rank that has failed stays to tell its peers why.
pub(crate) const GRACE: Duration = Duration::from_secs(3);

/// The part of a message that one frame carries.
pub(crate) struct Piece {
    id: u64,
    range: Range<usize>,
}

impl Piece {
    pub fn len(&self) -> usize {
        self.range.len()
    }
}

/// A frame to send.
pub(crate) struct Frame {
    pub header: [u8; HEADER],
    pub piece: Option<Piece>,
}

impl Frame {
    /// Its length on the wire.
    pub fn len(&self) -> usize {
        HEADER + self.piece.as_ref().map_or(0, Piece::len)
    }
}

/// How far one direction of a link has come.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Stage {
    #[default]
    Open,
    Goodbye,
    Closed,
}

#[derive(Clone, Default)]
struct Peer {
    said: Stage,
    heard: Stage,
    /// Silence is counted in this thread's ticks, not read off a clock, so that a rank which was
    /// itself stopped blames nobody for the gap.
    silent_ticks: u32,
    spoken_to: bool,
    owed_heartbeat: bool,
}

pub(crate) struct Protocol {
    endpoint: Arc<Endpoint>,
    outbox: Outbox,
    inbox: Inbox,
    peers: Vec<Peer>,
    done: Vec<Done>,
    finishing: bool,
    timeout: Duration,
    tick: Duration,
    next_tick: Instant,
    bytes_sent: u64,
    bytes_received: u64,
}

impl Protocol {
    pub fn new(endpoint: Arc<Endpoint>, timeout: Duration) -> Self {
        let ranks = endpoint.hosts.len();
        let mut peers = vec![Peer::default(); ranks];
        peers[endpoint.rank] =
            Peer { said: Stage::Closed, heard: Stage::Closed, ..Peer::default() };
        let tick = (timeout / 16).min(Duration::from_millis(500));
        Self {
            endpoint,
            outbox: Outbox::new(ranks),
            inbox: Inbox::new(ranks),
            peers,
            done: Vec::new(),
            finishing: false,
            timeout,
            tick,
            next_tick: Instant::now() + tick,
            bytes_sent: 0,
            bytes_received: 0,
        }
    }

    /// Takes up what callers have asked for. Fails if the job has.
    pub fn take_requests(&mut self) -> Result<()> {
        let mut result = Ok(());
        // Every request is filed even after an error, so that each is handed back in the end.
        for request in self.endpoint.take_requests()? {
            result = result.and(self.file(request));
        }
        self.meter();
        result
    }

    fn file(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Send { to, tag, priority, message } => {
                self.outbox.push(to, tag, priority, message);
            }
            Request::Receive { from, tag, receiver } => {
                let posted = self.inbox.post(from, tag, receiver);
                self.done.extend(posted.map_err(|offence| self.endpoint.blame(from, &offence))?);
                self.check_nothing_is_owed(from)?;
            }
            Request::Finish => self.finishing = true,
        }
        Ok(())
    }

    /// The messages that have completed since the last call.
    pub fn take_done(&mut self) -> Vec<Done> {
        self.meter();
        std::mem::take(&mut self.done)
    }

    /// Closes the endpoint, and gives up every message that has not been handed back.
    pub fn abandon(&mut self) -> Vec<Done> {
        self.endpoint.meter(self.bytes_sent, self.bytes_received, false);
        let held = self.done.drain(..).chain(self.outbox.drain()).chain(self.inbox.drain());
        held.chain(self.endpoint.close()).collect()
    }

    /// Whether a message is on its way in or out.
    pub fn is_busy(&self) -> bool {
        self.outbox.is_busy() || self.inbox.is_busy()
    }

    /// Whether the network thread may sleep, in which case the endpoint will wake it when needed.
    pub fn may_sleep(&self) -> bool {
        // A receive needs attention at once only if it could complete or fail at once.
        let goodbyes = self.peers.iter().filter(|peer| peer.heard > Stage::Open).count();
        self.endpoint.may_sleep(self.inbox.has_early() || goodbyes > 1)
    }

    /// Whether every link has been closed from both ends.
    pub fn is_over(&self) -> bool {
        self.finishing
            && self.peers.iter().all(|p| p.said == Stage::Closed && p.heard == Stage::Closed)
    }

    fn meter(&self) {
        self.endpoint.meter(self.bytes_sent, self.bytes_received, self.is_busy());
    }
}

/// Sending.
impl Protocol {
    /// Of the peers whose links have room, the one that is owed the most urgent frame.
    pub fn most_urgent(&self, has_room: impl Fn(usize) -> bool) -> Option<usize> {
        let ready = (0..self.peers.len()).filter(|&to| has_room(to));
        ready.filter_map(|to| Some((self.urgency(to)?, to))).min().map(|(_, to)| to)
    }

    fn urgency(&self, to: usize) -> Option<Urgency> {
        self.outbox.urgency(to).or_else(|| self.signal(to).map(|_| (0, 0)))
    }

    /// What to tell a peer for which no message is waiting.
    fn signal(&self, to: usize) -> Option<Header> {
        let peer = &self.peers[to];
        match peer.said {
            Stage::Open if self.finishing => Some(Header::Goodbye),
            Stage::Goodbye if peer.heard > Stage::Open => Some(Header::Close),
            Stage::Closed => None,
            _ => peer.owed_heartbeat.then_some(Header::Heartbeat),
        }
    }

    /// Commits to a peer's next frame, with at most `limit` bytes of payload.
    pub fn next_frame(&mut self, to: usize, limit: usize) -> Option<Frame> {
        let (header, piece) = match self.outbox.cut(to, limit) {
            Some((header, piece)) => (header, Some(piece)),
            None => (self.signal(to)?, None),
        };
        let peer = &mut self.peers[to];
        (peer.spoken_to, peer.owed_heartbeat) = (true, false);
        match header {
            Header::Goodbye => peer.said = Stage::Goodbye,
            Header::Close => peer.said = Stage::Closed,
            _ => {}
        }
        Some(Frame { header: header.encode(), piece })
    }

    pub fn payload(&self, frame: &Frame) -> &[u8] {
        frame.piece.as_ref().map_or(&[], |piece| self.outbox.bytes(piece))
    }

    /// The transport no longer needs this frame, nor any earlier one for the same peer.
    pub fn sent(&mut self, frame: &Frame) {
        self.bytes_sent += frame.len() as u64;
        self.done.extend(frame.piece.as_ref().and_then(|piece| self.outbox.sent(piece)));
    }

    /// The frame that tells a peer why the job failed, unless that link is closed.
    pub fn last_words(&self, to: usize, cause: &Error) -> Option<Vec<u8>> {
        let cause = cause.to_string();
        let size = cause.floor_char_boundary(MAX_CAUSE);
        let header = Header::Start { size, tag: Tag::ABORT, length: size as u64 };
        let is_open = self.peers[to].said < Stage::Closed;
        is_open.then(|| [&header.encode(), &cause.as_bytes()[..size]].concat())
    }
}

/// Receiving.
impl Protocol {
    /// Takes a header. If it opens a piece, the transport fills its `room` and says `landed`.
    pub fn header(&mut self, from: usize, bytes: &[u8; HEADER]) -> Result<Option<Piece>> {
        self.heard(from);
        self.bytes_received += HEADER as u64;
        let size = match (Header::decode(bytes), self.peers[from].heard) {
            (Some(Header::Start { size, tag, length }), _) => {
                let started = self.inbox.start(from, tag, length);
                started.map_err(|offence| self.endpoint.blame(from, &offence))?;
                size
            }
            (Some(Header::More { size }), _) => size,
            (Some(Header::Heartbeat), _) => return Ok(None),
            (Some(Header::Goodbye), Stage::Open) => {
                self.peers[from].heard = Stage::Goodbye;
                return self.check_nothing_is_owed(from).map(|()| None);
            }
            (Some(Header::Close), Stage::Goodbye) => {
                self.peers[from].heard = Stage::Closed;
                return Ok(None);
            }
            _ => return Err(self.garbled(from)),
        };
        self.inbox.announce(from, size).map(Some).ok_or_else(|| self.garbled(from))
    }

    pub fn room(&mut self, piece: &Piece) -> &mut [u8] {
        self.inbox.room(piece)
    }

    /// Takes a piece that has been filled. Fails if it holds a peer's last words.
    pub fn landed(&mut self, from: usize, piece: &Piece) -> Result<()> {
        self.heard(from);
        self.bytes_received += piece.len() as u64;
        if self.inbox.tag(piece) == Some(Tag::ABORT) {
            self.peers[from].heard = Stage::Closed;
            return Err(Error::failed(String::from_utf8_lossy(self.room(piece))));
        }
        self.done.extend(self.inbox.landed(piece));
        Ok(())
    }

    /// Whether more frames will come from a peer.
    pub fn listens_to(&self, from: usize) -> bool {
        self.peers[from].heard < Stage::Closed
    }

    fn garbled(&self, from: usize) -> Error {
        self.endpoint.blame(from, " sent a garbled frame")
    }

    fn check_nothing_is_owed(&self, from: usize) -> Result<()> {
        if self.peers[from].heard == Stage::Open || !self.inbox.awaits(from) {
            return Ok(());
        }
        let name = self.endpoint.roles().name(self.endpoint.rank);
        Err(self.endpoint.blame(from, &format!(" finished while {name} still waits for it")))
    }
}

/// Telling a silent peer from a slow one.
impl Protocol {
    /// Any byte from a peer shows that it lives.
    pub fn heard(&mut self, from: usize) {
        self.peers[from].silent_ticks = 0;
    }

    pub fn until_tick(&self) -> Duration {
        self.next_tick.saturating_duration_since(Instant::now())
    }

    /// If a tick is due, schedules heartbeats, looks for silent peers, and returns true.
    pub fn tick(&mut self) -> Result<bool> {
        if !self.until_tick().is_zero() {
            return Ok(false);
        }
        // Ticks keep their rhythm through small delays, but never catch up after a long one.
        self.next_tick = (self.next_tick + self.tick).max(Instant::now() + self.tick / 2);
        for peer in &mut self.peers {
            peer.owed_heartbeat |= !std::mem::take(&mut peer.spoken_to);
            peer.silent_ticks += u32::from(peer.heard < Stage::Closed);
        }
        let (ranks, timeout) = (self.peers.len(), self.timeout);
        let quietest = (0..ranks).max_by_key(|&rank| self.silence(rank));
        let Some(lost) = quietest.filter(|&rank| self.silence(rank) >= timeout) else {
            return Ok(true);
        };
        Err(if ranks > 2 && (0..ranks).filter(|&rank| self.seems_lost(rank)).count() == ranks - 1 {
            self.endpoint
                .blame(self.endpoint.rank, &format!(" was cut off from all others for {timeout:?}"))
        } else {
            self.endpoint.blame(lost, &format!(" stopped answering: silent for {timeout:?}"))
        })
    }

    /// Whether a peer has been silent for so long that it is not worth waiting for at the end.
    pub fn seems_lost(&self, rank: usize) -> bool {
        self.silence(rank) >= self.timeout / 2
    }

    fn silence(&self, rank: usize) -> Duration {
        self.tick * self.peers[rank].silent_ticks
    }
}
