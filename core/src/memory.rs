//! Refuses sizes that the machine cannot hold, before they are allocated. Operating systems grant
//! such requests and kill the process later, so the allocator's answer is not enough.

use std::sync::LazyLock;

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::{Error, ErrorKind, Result};

/// The machine's memory and swap, or its container's limit if that is lower.
static LIMIT: LazyLock<u64> = LazyLock::new(|| {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::everything());
    let system = System::new_with_specifics(memory);
    let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    if total == 0 { u64::MAX } else { total.saturating_add(system.total_swap()) }
});

/// Fails if `what`, of this many bytes, cannot fit in memory.
pub fn check(bytes: usize, what: impl std::fmt::Display) -> Result<()> {
    if bytes as u64 <= *LIMIT {
        return Ok(());
    }
    let (needed, limit) = (describe(bytes), describe(*LIMIT as usize));
    let message = format!("{what} needs {needed} of memory, but this machine has {limit}");
    Err(Error::new(ErrorKind::Memory, message))
}

/// A vector of `len` zeros, or an error if it does not fit.
pub fn zeros<T: bytemuck::Pod>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    check(bytes, "a tensor")?;
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| exhausted(bytes))
}

/// The error for an allocation that the system refused.
pub fn exhausted(bytes: usize) -> Error {
    Error::new(ErrorKind::Memory, format!("out of memory while allocating {}", describe(bytes)))
}

/// The bytes that this process has in the machine's memory.
pub fn resident() -> Option<u64> {
    let (own, mut system) = (sysinfo::get_current_pid().ok()?, System::new());
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, wanted);
    Some(system.process(own)?.memory())
}

/// A size in the unit that suits it, such as `1.5 MiB`.
pub fn describe(bytes: usize) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} B"),
        unit => format!("{:.1} {}", bytes as f64 / 1024f64.powi(unit as i32), UNITS[unit as usize]),
    }
}
