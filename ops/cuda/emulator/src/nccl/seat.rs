//! How the ranks of a communicator reach each other: by files in a folder that their id names.
//!
//! Each rank keeps a file locked for as long as it is there. For each group of calls it writes a
//! letter, which holds a line about the calls and then the bytes that it gives.

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader},
    ops::Range,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use cudarc::{
    driver::sys::CUresult::CUDA_ERROR_LAUNCH_FAILED,
    nccl::sys::{ncclResult_t, ncclResult_t::*},
};

use super::{Outcome, call::Call, has_fault, require};
use crate::{driver::uuid_of, machine::Fault, memory::View};

/// One rank's place in a communicator.
pub struct Seat {
    pub rank: usize,
    pub size: usize,
    pub device: usize,
    folder: PathBuf,
    lock: File,
    has_left: AtomicBool,
    failure: OnceLock<ncclResult_t>,
}

impl Seat {
    pub fn take(id: &str, rank: usize, size: usize, device: usize) -> Outcome<Self> {
        let folder = env::temp_dir().join(id);
        let draft = folder.join(format!("draft.{rank}"));
        let sit = || {
            fs::create_dir_all(&folder)?;
            fs::write(&draft, format!("{size} {:?}", uuid_of(device)))?;
            let lock = File::open(&draft)?;
            lock.lock()?;
            fs::hard_link(&draft, folder.join(format!("seat.{rank}")))?;
            fs::remove_file(&draft).map(|()| lock)
        };
        let lock = sit();
        require(lock.is_ok(), ncclInvalidUsage, "the rank is taken, or the others have left")?;
        let lock = lock.unwrap();
        Ok(Self {
            rank,
            size,
            device,
            folder,
            lock,
            has_left: false.into(),
            failure: OnceLock::new(),
        })
    }

    pub fn health(&self) -> Outcome {
        self.failure.get().map_or(Ok(()), |&status| Err(status))
    }

    /// Notes the first asynchronous error.
    pub fn fail(&self, status: ncclResult_t, cause: &str) {
        self.failure.get_or_init(|| require(false, status, cause).unwrap_err());
    }

    fn path_of(&self, rank: usize) -> PathBuf {
        self.folder.join(format!("seat.{rank}"))
    }

    pub fn all_have_joined(&self) -> bool {
        let read = |rank| fs::read_to_string(self.path_of(rank)).ok();
        let Some(seats) = (0..self.size).map(read).collect::<Option<Vec<_>>>() else {
            return false;
        };
        if !seats.iter().all(|seat| seat.starts_with(&format!("{} ", self.size))) {
            self.fail(ncclInvalidUsage, "the ranks disagree on how many they are");
        } else if (0..self.size).any(|rank| seats[..rank].contains(&seats[rank])) {
            self.fail(ncclInvalidUsage, "two ranks have the same GPU");
        }
        true
    }

    /// Whether a rank has aborted or died. One that is frozen is still there.
    fn is_gone(&self, rank: usize) -> bool {
        File::open(self.path_of(rank)).map_or(true, |seat| seat.try_lock_shared().is_ok())
    }

    pub fn leave(&self) {
        self.has_left.store(true, SeqCst);
        _ = self.lock.unlock();
        if (0..self.size).all(|rank| self.is_gone(rank)) {
            _ = fs::remove_dir_all(&self.folder);
        }
    }

    pub fn exchange(self: &Arc<Self>, turn: usize, calls: Vec<Call>) -> Exchange {
        let described: Vec<_> = calls.iter().map(Call::to_string).collect();
        Exchange { seat: self.clone(), turn, calls, heading: described.join(", ") + "\n" }
    }
}

/// One group of calls, as a kernel runs it.
pub struct Exchange {
    seat: Arc<Seat>,
    turn: usize,
    calls: Vec<Call>,
    heading: String,
}

/// Some of a GPU's memory.
#[allow(clippy::mut_from_ref)]
fn memory(view: &View, range: Range<usize>) -> Result<&mut [u8], Fault> {
    if range.is_empty() {
        return Ok(&mut []);
    }
    view.reach(range.start, range.len())?;
    // SAFETY: the bytes are allocated, and one task runs at a time.
    Ok(unsafe { std::slice::from_raw_parts_mut(range.start as *mut u8, range.len()) })
}

impl Exchange {
    fn letter_path(&self, turn: usize, rank: usize) -> PathBuf {
        self.seat.folder.join(format!("letter.{turn}.{rank}"))
    }

    fn own_letter(&self, view: &View) -> Result<Vec<u8>, Fault> {
        let mut letter = self.heading.clone().into_bytes();
        for call in &self.calls {
            letter.extend_from_slice(memory(view, call.source(&self.seat))?);
        }
        Ok(letter)
    }

    pub fn send(&self, view: &View) -> Result<(), Fault> {
        let path = self.letter_path(self.turn, self.seat.rank);
        let draft = path.with_added_extension("draft");
        let letter = self.own_letter(view)?;
        if !self.seat.has_left.load(SeqCst)
            && let Err(error) = fs::write(&draft, letter).and_then(|()| fs::rename(draft, path))
        {
            self.seat.fail(ncclSystemError, &error.to_string());
        }
        Ok(())
    }

    /// Whether all ranks have made the same calls, or this one has aborted.
    pub fn can_end(&self) -> bool {
        let has_come = |rank| self.has_come(rank);
        self.seat.has_left.load(SeqCst) || (0..self.seat.size).all(has_come)
    }

    fn has_come(&self, rank: usize) -> bool {
        let is_gone = self.seat.is_gone(rank);
        let Ok(letter) = File::open(self.letter_path(self.turn, rank)) else {
            if is_gone {
                self.seat.fail(ncclRemoteError, "a remote process has exited");
            }
            return false;
        };
        let mut theirs = String::new();
        _ = BufReader::new(letter).read_line(&mut theirs);
        if theirs != self.heading {
            let cause = format!(
                "the ranks' calls are not in one order: rank {} has {}, but rank {rank} has {}",
                self.seat.rank,
                self.heading.trim(),
                theirs.trim()
            );
            self.seat.fail(ncclInvalidUsage, &cause);
        }
        theirs == self.heading
    }

    pub fn receive(&self, view: &View) -> Result<(), Fault> {
        let seat = &*self.seat;
        let letters = (0..seat.size).map(|rank| fs::read(self.letter_path(self.turn, rank)).ok());
        let letters = letters.collect::<Option<Vec<_>>>().filter(|_| !seat.has_left.load(SeqCst));
        let Some(letters) = letters else {
            let spoil = |call: &Call| memory(view, call.target(seat)).map(|bytes| bytes.fill(0xff));
            return self.calls.iter().try_for_each(spoil);
        };
        if letters[seat.rank] != self.own_letter(view)? {
            return Err(Fault(CUDA_ERROR_LAUNCH_FAILED, "an operand changed while it ran".into()));
        }
        let mut unread: Vec<_> =
            letters.iter().map(|letter| &letter[self.heading.len()..]).collect();
        for call in &self.calls {
            let mut given = Vec::new();
            for (rank, rest) in unread.iter_mut().enumerate() {
                given.push(rest.split_off(..call.given_by(rank, seat.size)).unwrap());
            }
            let mut result = call.result(seat.rank, &given);
            if has_fault("wrong") {
                result.fill(0);
            }
            memory(view, call.target(seat))?.copy_from_slice(&result);
        }
        // Every rank has begun this turn, so all have read the last one's letters.
        if let Some(last) = self.turn.checked_sub(1) {
            _ = fs::remove_file(self.letter_path(last, seat.rank));
        }
        Ok(())
    }
}
