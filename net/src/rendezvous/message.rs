//! What ranks that have passed the handshake tell each other until the job begins.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream};

use serde::{Deserialize, Serialize};

use super::scheduler::Application;
use crate::{Error, Remedy};

const MAX_MESSAGE: u64 = 16 << 20;

/// Where a rank listens.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Listing {
    pub host: String,
    /// `None` stands for rank 0's machine, at whichever address the reader reached it.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

/// Travels as JSON, under the names that the first release gave.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// Opens a line to the scheduler, where there is one.
    Apply(Application),
    /// The rank that the scheduler gives.
    #[serde(rename = "Seat")]
    Rank(usize),
    /// Where rank 0 waits. No address stands for the scheduler's machine.
    #[serde(rename = "Venue")]
    RootAddress {
        ip: Option<IpAddr>,
        port: u16,
    },
    /// Opens a rank's line to rank 0.
    Register {
        rank: usize,
        size: usize,
        #[serde(rename = "card")]
        listing: Listing,
    },
    /// Who rank 0 is still waiting for.
    Notice(String),
    /// Everyone's listing, in order of rank.
    Roster(Vec<Listing>),
    /// Opens the connection that will carry two ranks' messages.
    Link {
        rank: usize,
    },
    /// The sender has all its links.
    Ready,
    /// So has everyone.
    Go,
    Failed(String),
    /// A failure that has a remedy.
    Mendable(String, Remedy),
}

impl Message {
    /// Passes an error on in these words.
    pub fn failure(cause: String, error: &Error) -> Self {
        match error.remedy() {
            Some(remedy) => Self::Mendable(cause, remedy),
            None => Self::Failed(cause),
        }
    }

    pub fn write(&self, mut stream: &TcpStream) -> io::Result<()> {
        let json = serde_json::to_vec(self)?;
        stream.write_all(&[&(json.len() as u64).to_le_bytes(), &*json].concat())
    }

    pub fn read(mut stream: impl Read) -> io::Result<Self> {
        let mut length = [0; 8];
        stream.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if length > MAX_MESSAGE {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut json = Vec::new();
        if (stream.take(length).read_to_end(&mut json)? as u64) < length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_slice(&json)?)
    }

    /// Reads a message if one has begun to arrive.
    pub fn poll(stream: &TcpStream) -> io::Result<Option<Self>> {
        stream.set_nonblocking(true)?;
        let peeked = stream.peek(&mut [0]);
        stream.set_nonblocking(false)?;
        match peeked {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            _ => Self::read(stream).map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_must_have_the_length_that_it_announces() {
        let read = |length: u64| Message::read(&*[&length.to_le_bytes()[..], b"\"Go\""].concat());
        assert!(matches!(read(4), Ok(Message::Go)));
        let refusals = [5, MAX_MESSAGE + 1].map(|length| read(length).err().map(|it| it.kind()));
        assert_eq!(refusals, [Some(ErrorKind::UnexpectedEof), Some(ErrorKind::InvalidData)]);
    }
}
