//! Starts a job on this machine, over ssh or through `mpirun`, and sees it to its end.
//!
//! The launcher never starts a rank itself. On each host it starts an *agent*, which is its own
//! program, and talks to it over that program's standard input and output. The agent receives files,
//! starts the ranks and relays what they write. When its input closes or falls silent it ends them,
//! so no rank outlives the launcher, however the launcher dies.

mod agent;
mod attempt;
mod cluster;
mod doctor;
mod files;
#[doc(hidden)]
pub mod fuzzing;
mod heartbeat;
mod hostfile;
mod link;
mod logs;
mod mpirun;
mod placement;
mod probe;
mod process;
mod provision;
mod ssh;
mod supervisor;
mod variables;
mod wire;
mod workdir;

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use purine_net::{Error, Result};

pub use agent::serve;
pub use doctor::{Finding, Verdict, examine_cluster, examine_mpi};
pub use hostfile::Hostfile;
pub use mpirun::wrap_rank;
pub use supervisor::run;

/// The longest that any loop here goes without looking at its signals and clocks.
const TICK: Duration = Duration::from_millis(20);

/// Receives the number of a signal, SIGINT's or SIGTERM's, and is set back to 0 once that is seen.
pub type Signal = Arc<AtomicUsize>;

/// What starts the processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// All run on this machine.
    Local,
    /// The user's ssh reaches each host.
    Ssh,
    /// One `mpirun` starts them all, and MPI carries their data.
    Mpi,
}

impl FromStr for Launcher {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "local" => Ok(Self::Local),
            "ssh" => Ok(Self::Ssh),
            "mpi" => Ok(Self::Mpi),
            "sge" | "yarn" | "slurm" => Err(Error::usage(format!(
                "ask {name} for the machines, and inside that allocation use ssh or mpi"
            ))),
            _ => Err(Error::usage("use local, ssh or mpi")),
        }
    }
}

/// How hosts are reached.
#[derive(Clone, Debug)]
pub struct Access {
    /// The `purine` program. As `purine agent` it must call [`serve`], and as `purine agent --wrap`
    /// it must call [`wrap_rank`].
    pub agent: PathBuf,
    /// The ssh program, and any options for it.
    pub ssh: Vec<String>,
    /// How long a host may be silent before it counts as lost.
    pub timeout: Duration,
    /// Stops the work.
    pub signal: Signal,
}

/// A job to start.
#[derive(Clone, Debug)]
pub struct Launch {
    /// The program that every rank runs, and its arguments.
    pub command: Vec<String>,
    /// The number of workers, which are the first ranks.
    pub workers: usize,
    /// The number of servers, which are the last ranks.
    pub servers: usize,
    /// What starts the processes.
    pub launcher: Launcher,
    /// Where they run. Without one, on this machine.
    pub hostfile: Option<Hostfile>,
    /// How the hosts are reached.
    pub access: Access,
    /// MPI's launcher, and any options for it.
    pub mpirun: Vec<String>,
    /// Variables for the workers.
    pub worker_variables: Vec<(String, String)>,
    /// Variables for the servers.
    pub server_variables: Vec<(String, String)>,
    /// Files that the command names and every rank reads. A host that lacks one gets a copy.
    pub inputs: Vec<String>,
    /// Likewise, but read by rank 0 alone.
    pub inputs_of_rank_0: Vec<String>,
    /// A folder on every host, to copy the current one into and to run in.
    pub sync_to: Option<PathBuf>,
    /// Where each rank's output is kept. By default, a fresh `runs/launch-N`.
    pub log_folder: Option<PathBuf>,
    /// How many times a failed job is started again.
    pub max_restarts: usize,
    /// The job goes on without lost hosts for as long as this many workers are left.
    pub min_workers: Option<usize>,
}

/// What a launch has to show.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A rank, or with no rank `mpirun`, wrote a line. The text keeps its ending, if it has one.
    Output {
        /// Who wrote it.
        rank: Option<usize>,
        /// Whether it went to standard error.
        is_error: bool,
        /// The line.
        text: &'a str,
    },
    /// The launcher did something that the user should know of.
    Notice(&'a str),
}
