//! Tagged bytes between the ranks of a job, over TCP or MPI. This crate knows no graph.
//!
//! [`Job::join`] finds the other ranks from a launcher's variables. From then on one network thread
//! moves messages straight between the callers' buffers, the most urgent first. A failure on any
//! rank completes every message on every rank with its cause.
//!
//! ```
//! use purine_net::{Job, Options};
//!
//! let ranks = Job::loopback(3, &Options::default())?;
//! std::thread::scope(|scope| {
//!     for job in &ranks {
//!         scope.spawn(move || {
//!             assert_eq!(job.all_gather(vec![job.rank() as u8]).unwrap(), [[0], [1], [2]]);
//!             job.finish().unwrap();
//!         });
//!     }
//! });
//! # Ok::<(), purine_net::Error>(())
//! ```

mod collective;
mod deadline;
mod dmlc;
mod endpoint;
mod environment;
mod error;
#[doc(hidden)]
pub mod fuzzing;
mod job;
mod join;
mod message;
mod mpi;
mod options;
mod process;
mod protocol;
mod rendezvous;
mod roles;
mod scheduling;
mod tcp;
#[doc(hidden)]
pub mod variables;

pub use endpoint::Traffic;
pub use error::{Error, Remedy, Result};
pub use job::Job;
pub use message::{Incoming, Outgoing, Tag};
pub use options::{Choice, Options};
pub use roles::Role;
pub use variables::Restarts;

/// What `purine-launch` shares with this crate. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::environment::Position;
    pub use crate::error::Context;
    pub use crate::join::host_name;
    pub use crate::mpi::describe_library as describe_mpi_library;
    pub use crate::rendezvous::{Secret, listen, own_addresses};
}
