//! Frames over MPI, which offers nothing to sleep on: the thread polls, and naps in between.
//!
//! A frame's header travels as one MPI message, the envelope. A small payload rides inside it; a
//! large one follows on its own, straight between the callers' buffers. The receiver confirms each
//! envelope, so the window bounds what is in flight even where MPI would take everything at once.
//! A payload is not confirmed, since UCX would then copy it, and send it 8 KiB at a time.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use super::library::{Mpi, Request};
use super::link::{Flight, Link};
use super::naps::{self, Situation};
use super::saturation::Saturation;
use super::{ENVELOPE, PAYLOAD, Shared};
use crate::protocol::frame::{HEADER, Header};
use crate::protocol::{GRACE, MAX_CAUSE};
use crate::{Error, Result, Tag};

/// The largest payload inside an envelope. A failure's cause always fits.
const ENCLOSED: usize = MAX_CAUSE;
/// Envelopes opened, or probes repeated, before the thread looks for something to send.
const TURN: usize = 64;

/// Over UCX's TCP, MPICH's `MPI_Finalize` flushes each link, and then stops answering. If a rank
/// that still polls answers a flush early, its own is never answered. So all stop polling first.
const BEFORE_FINALIZE: Duration = Duration::from_millis(200);

/// Serves the endpoint until the job finishes or fails. MPI is finalised only if it finishes.
pub(super) fn serve(mpi: Mpi, shared: &Shared) -> Result<()> {
    let (endpoint, this) = (&shared.endpoint, thread::current());
    endpoint.attach(move || this.unpark());
    let links = endpoint.hosts.iter().map(|_| Link::default()).collect();
    let envelope = vec![0; HEADER + ENCLOSED];
    // Leaked on failure, when requests are left open.
    let mut pump = ManuallyDrop::new(Pump {
        mpi,
        shared,
        links,
        envelope,
        opening: None,
        idle_probe: Duration::from_millis(1),
    });
    match pump.run() {
        Ok(()) => {
            thread::sleep(BEFORE_FINALIZE);
            ManuallyDrop::into_inner(pump).mpi.finalize()
        }
        Err(error) => pump.part(&endpoint.fail(error)),
    }
}

struct Pump<'a> {
    mpi: Mpi,
    shared: &'a Shared,
    links: Vec<Link>,
    /// Room for the next envelope, and its sender and MPI's request while it is being filled.
    envelope: Vec<u8>,
    opening: Option<(usize, Request)>,
    /// The least time that a probe has taken: the cost of one that finds nothing to do.
    idle_probe: Duration,
}

impl Pump<'_> {
    fn run(&mut self) -> Result<()> {
        let Shared { endpoint, protocol, pulse } = self.shared;
        let mut last_move = Instant::now();
        let mut saturation = Saturation::new();
        loop {
            pulse.store(true, Ordering::Relaxed);
            protocol.lock().take_requests()?;
            protocol.lock().tick()?;
            let moved = self.open_envelopes()? | self.land()? | self.confirm()? | self.launch()?;
            self.invite()?;
            let done = protocol.lock().take_done();
            endpoint.hand_back(done, &Ok(()));
            if protocol.lock().is_over() && self.links.iter().all(Link::is_settled) {
                return Ok(());
            }
            if moved {
                last_move = Instant::now();
            } else if protocol.lock().may_sleep() {
                let situation = Situation {
                    quiet: last_move.elapsed(),
                    saturated: saturation.lasted(),
                    is_under_way: !self.links.iter().all(Link::is_settled),
                };
                thread::park_timeout(situation.nap());
            }
        }
    }

    /// Starts the most urgent frames that the windows allow. Like `confirm`, `open_envelopes` and
    /// `land`, it returns whether part of a message moved.
    fn launch(&mut self) -> Result<bool> {
        let mut moved = false;
        loop {
            let mut protocol = self.shared.protocol.lock();
            let Some(to) = protocol.most_urgent(|to| self.links[to].has_room()) else { break };
            let link = &mut self.links[to];
            let Some(frame) = protocol.next_frame(to, link.pace.frame()) else { break };
            let (is_data, payload) = (frame.piece.is_some(), protocol.payload(&frame));
            let (enclosed, apart) = match payload.len() {
                ..=ENCLOSED => (payload, None),
                _ => (&[][..], Some(&raw const *payload)),
            };
            // Leaked on an error, when a request may be left open.
            let envelope = ManuallyDrop::new([&frame.header, enclosed].concat());
            drop(protocol);
            let send = |bytes: *const [u8], tag, confirmed| {
                // SAFETY: the flight keeps the envelope, and the outbox the message, until
                // `confirm` has seen both requests complete, or MPI is called no more.
                let request = unsafe { self.mpi.send(bytes, to, tag, confirmed) };
                request.map_err(|error| self.shared.lost(to, &error))
            };
            let mut requests = vec![send(&envelope[..], ENVELOPE, is_data)?];
            requests.extend(apart.map(|payload| send(payload, PAYLOAD, false)).transpose()?);
            link.in_flight += frame.len();
            let _envelope = ManuallyDrop::into_inner(envelope);
            link.flights.push_back(Flight { frame, _envelope, requests });
            moved |= is_data;
        }
        Ok(moved)
    }

    fn confirm(&mut self) -> Result<bool> {
        let mut moved = false;
        for (to, link) in self.links.iter_mut().enumerate() {
            while let Some(flight) = link.flights.front_mut() {
                if let Some(request) = flight.requests.last_mut() {
                    match self.mpi.test(request).map_err(|error| self.shared.lost(to, &error))? {
                        true => _ = flight.requests.pop(),
                        false => break,
                    }
                } else if let Some(Flight { frame, .. }) = link.flights.pop_front() {
                    link.in_flight -= frame.len();
                    link.pace.record(frame.len(), Instant::now());
                    self.shared.protocol.lock().sent(&frame);
                    moved |= frame.piece.is_some();
                }
            }
        }
        Ok(moved)
    }

    fn open_envelopes(&mut self) -> Result<bool> {
        let mut moved = false;
        for _ in 0..TURN {
            let Some((from, header)) = self.next_envelope()? else { break };
            let mut protocol = self.shared.protocol.lock();
            let Some(piece) = protocol.header(from, &header)? else { continue };
            if piece.len() <= ENCLOSED {
                let room = protocol.room(&piece);
                room.copy_from_slice(&self.envelope[HEADER..][..room.len()]);
                protocol.landed(from, &piece)?;
            } else {
                self.links[from].announced.push_back(piece);
            }
            moved = true;
        }
        Ok(moved)
    }

    /// Posts receives for announced payloads, which invites their senders to go ahead.
    fn invite(&mut self) -> Result<()> {
        for (from, link) in self.links.iter_mut().enumerate() {
            while link.may_invite()
                && let Some(piece) = link.announced.pop_front()
            {
                let room = &raw mut *self.shared.protocol.lock().room(&piece);
                // SAFETY: the inbox keeps the message and leaves this piece alone until `land` has
                // seen the request complete, or MPI is called no more.
                let request = unsafe { self.mpi.receive(room, from, PAYLOAD) };
                let request = request.map_err(|error| self.shared.lost(from, &error))?;
                link.landings.push_back((piece, request));
            }
        }
        Ok(())
    }

    fn land(&mut self) -> Result<bool> {
        let mut moved = false;
        for (from, link) in self.links.iter_mut().enumerate() {
            while let Some((piece, request)) = link.landings.front_mut()
                && self.mpi.test(request).map_err(|error| self.shared.lost(from, &error))?
            {
                self.shared.protocol.lock().landed(from, piece)?;
                link.pace.record(piece.len(), Instant::now());
                link.landings.pop_front();
                moved = true;
            }
        }
        Ok(moved)
    }

    /// The sender and header of an envelope, if one has come. It stays readable until the next call.
    fn next_envelope(&mut self) -> Result<Option<(usize, [u8; HEADER])>> {
        if self.opening.is_none()
            && let Some(from) = self.probe()?
        {
            // SAFETY: the envelope is never resized, and is read only while there is no request.
            let request = unsafe { self.mpi.receive(&raw mut self.envelope[..], from, ENVELOPE) };
            self.opening = Some((from, request.map_err(|error| self.shared.lost(from, &error))?));
        }
        let Some((from, ref mut request)) = self.opening else { return Ok(None) };
        if !self.mpi.test(request).map_err(|error| self.shared.lost(from, &error))? {
            return Ok(None);
        }
        self.opening = None;
        Ok(Some((from, std::array::from_fn(|i| self.envelope[i]))))
    }

    /// Looks for an envelope. It probes because a receive from any rank can stall under MPICH 5
    /// with UCX.
    ///
    /// A library may move only a few kilobytes in each call, and does not say when it has. A slow
    /// call is the sign, and is followed by another rather than by a nap.
    fn probe(&mut self) -> Result<Option<usize>> {
        let endpoint = &self.shared.endpoint;
        for _ in 0..TURN {
            let start = Instant::now();
            let found = self.mpi.probe(ENVELOPE);
            let took = start.elapsed();
            if found != Ok(None) {
                return found.map_err(|error| endpoint.blame(endpoint.rank, &format!(": {error}")));
            }
            self.idle_probe = self.idle_probe.min(took);
            if took < 3 * self.idle_probe + Duration::from_micros(1) {
                break;
            }
        }
        Ok(None)
    }

    /// Tells every peer the cause, and stays until each has answered with its own last words and
    /// the payloads under way have landed, so that MPI has nothing more to write.
    fn part(&mut self, cause: &Error) -> Result<()> {
        let Shared { protocol, pulse, .. } = self.shared;
        let (mut unsent, mut awaited) = (Vec::new(), Vec::new());
        for peer in 0..self.links.len() {
            let Some(words) = protocol.lock().last_words(peer, cause) else { continue };
            // SAFETY: the words are leaked, so they stay in place.
            let request = unsafe { self.mpi.send(words.leak(), peer, ENVELOPE, false) };
            let protocol = protocol.lock();
            if !protocol.seems_lost(peer) {
                unsent.extend(request);
                awaited.extend(protocol.listens_to(peer).then_some(peer));
            }
        }
        let start = Instant::now();
        while start.elapsed() < GRACE {
            pulse.store(true, Ordering::Relaxed);
            while let Some((from, header)) = self.next_envelope()? {
                if let Some(Header::Start { tag: Tag::ABORT, .. } | Header::Close) =
                    Header::decode(&header)
                {
                    awaited.retain(|&peer| peer != from);
                }
            }
            unsent.retain_mut(|request| self.mpi.test(request) == Ok(false));
            self.land()?;
            let has_landed = |(from, link): (usize, &Link)| {
                link.landings.is_empty() || protocol.lock().seems_lost(from)
            };
            if unsent.is_empty()
                && awaited.is_empty()
                && self.links.iter().enumerate().all(has_landed)
            {
                break;
            }
            thread::sleep(naps::SHORTEST);
        }
        Ok(())
    }
}

impl Shared {
    fn lost(&self, peer: usize, error: &Error) -> Error {
        self.endpoint.blame(peer, &format!(" cannot be reached: {error}"))
    }
}
