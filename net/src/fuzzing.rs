//! Lets a fuzzer be whoever tells a rank anything. An error is a right answer, and a panic is not.

use crate::environment::{Position, Variables};
pub use crate::protocol::fuzzing::hear;
pub use crate::rendezvous::fuzzing::{JOB, Part, meet, read_messages, shake_hands};
use crate::{Choice, Error, Result};

/// The version that a greeting must have.
pub const VERSION: u32 = crate::protocol::frame::VERSION;

/// Reads the first message of an MPI job.
pub fn read_card(bytes: &[u8]) -> Result<()> {
    let card = bytes.first_chunk().ok_or_else(|| Error::failed("the card is cut"))?;
    crate::mpi::read_card(1, card).map(drop)
}

/// Finds a place in a job from a launcher's variables, each given as `NAME=VALUE`.
pub fn read_variables(text: &str) -> Result<()> {
    let pairs = || text.split_whitespace().filter_map(|pair| pair.split_once('='));
    // With it, the number of another process would be looked up.
    let is_known = |name: &str| name != "SLURM_TASK_PID";
    let get = |name: &str| Some(pairs().find(|pair| pair.0 == name && is_known(name))?.1.into());
    let variables = Variables(&get);
    if variables.dmlc(Choice::Auto)?.is_some() {
        return Ok(());
    }
    let launch = variables.launch(Choice::Auto)?.ok_or_else(|| Error::usage("there is no job"))?;
    for Position { rank, size } in launch.local.into_iter().chain([launch.world]) {
        assert!(rank < size, "rank {rank} of {size} was accepted");
    }
    variables.roles(launch.world.size).map(drop)
}
