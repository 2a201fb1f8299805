//! What is under way between this rank and one peer, and how much more may be.

use std::collections::VecDeque;

use super::library::Request;
use crate::protocol::pace::Pace;
use crate::protocol::{Frame, Piece};

/// The most frames in flight, however small.
const MAX_FLIGHTS: usize = 256;

/// A frame that MPI is sending.
pub(super) struct Flight {
    pub frame: Frame,
    pub _envelope: Vec<u8>,
    pub requests: Vec<Request>,
}

#[derive(Default)]
pub(super) struct Link {
    pub flights: VecDeque<Flight>,
    /// Payloads that the peer has ready, and those that MPI is receiving.
    pub announced: VecDeque<Piece>,
    pub landings: VecDeque<(Piece, Request)>,
    /// The length of all the flights.
    pub in_flight: usize,
    /// Counts both directions, so that both ends choose the same window. Confirmations queue
    /// behind the other end's data, and would starve the end with the narrower one.
    pub pace: Pace,
}

impl Link {
    /// MPI sends a large payload only once its receive is posted, and that news also queues behind
    /// data. Inviting little at a time keeps those queues short, and both directions busy.
    pub fn may_invite(&self) -> bool {
        self.landings.iter().map(|(piece, _)| piece.len()).sum::<usize>() < self.invitation()
    }

    /// Room for two invitations: one travelling, and one announced. A third would only delay what is
    /// more urgent.
    pub fn has_room(&self) -> bool {
        self.in_flight < 2 * self.invitation() && self.flights.len() < MAX_FLIGHTS
    }

    pub fn is_settled(&self) -> bool {
        self.flights.is_empty() && self.announced.is_empty() && self.landings.is_empty()
    }

    /// One direction's half of the window.
    fn invitation(&self) -> usize {
        self.pace.window() / 2
    }
}
