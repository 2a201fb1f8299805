//! All that the pool takes from elsewhere to synchronise. `tests/pool` puts loom's in its place.

pub use std::{
    sync::{
        Condvar, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, fence},
    },
    thread::Builder,
    thread_local,
};

pub use crossbeam::{queue::SegQueue, utils::Backoff};

/// How long an idle thread looks for work before it sleeps. Waking one costs tens of microseconds,
/// and the gaps within a step are shorter than this.
pub const SPIN: std::time::Duration = std::time::Duration::from_micros(200);
