//! The first messages of an MPI job, in a form that every version can read.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::thread;
use std::time::Duration;

use super::GREETING;
use super::library::Mpi;
use crate::environment::Position;
use crate::join::host_name;
use crate::protocol::frame::VERSION;
use crate::{Error, Result};

/// A rank's version, and then its host name, padded with zeros.
type Card = [u8; 256];

/// Exchanges versions with every rank, and returns their host names.
pub(super) fn greet(mpi: &Mpi, position: Position) -> Result<Vec<String>> {
    let text = [&VERSION.to_le_bytes(), host_name().as_bytes()].concat();
    let mine: Card = std::array::from_fn(|index| text.get(index).copied().unwrap_or(0));
    // Leaked on an error, when requests may be left open.
    let mut cards = ManuallyDrop::new(vec![mine; position.size]);
    let mut requests = Vec::new();
    for peer in (0..position.size).filter(|&peer| peer != position.rank) {
        // SAFETY: the cards are neither moved nor touched until every request has completed.
        unsafe {
            requests.push(mpi.receive(&raw mut cards[peer][..], peer, GREETING)?);
            requests.push(mpi.send(&raw const cards[position.rank][..], peer, GREETING, false)?);
        }
    }
    for request in &mut requests {
        while !mpi.test(request)? {
            thread::sleep(Duration::from_millis(1));
        }
    }
    let cards = ManuallyDrop::into_inner(cards);
    cards.iter().enumerate().map(|(rank, card)| read_card(rank, card)).collect()
}

/// The host name on a rank's card, unless the rank speaks another version.
pub(crate) fn read_card(rank: usize, card: &Card) -> Result<String> {
    let host = String::from_utf8_lossy(&card[4..]).trim_end_matches('\0').to_owned();
    match u32::from_le_bytes([card[0], card[1], card[2], card[3]]) {
        VERSION => Ok(host),
        theirs => Err(Error::failed(format!(
            "rank {rank} ({host}) speaks protocol version {theirs}, and this rank version \
             {VERSION}. Run the same build everywhere"
        ))),
    }
}
