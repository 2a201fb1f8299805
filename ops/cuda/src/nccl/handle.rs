//! NCCL's own communicator, whose calls all return at once.

use std::ptr;

use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclResult_t::ncclInProgress, ncclUniqueId};

use super::{Call, Membership};
use crate::{Result, Role, Stream, context::Current, foreign, library};

/// Leaves a field of the configuration to NCCL.
const UNSET: i32 = i32::MIN;

/// What `NCCL_CONFIG_INITIALIZER` gives in the oldest release that we load, but non-blocking.
#[doc(hidden)]
pub const CONFIG: ncclConfig_t = ncclConfig_t {
    size: size_of::<ncclConfig_t>(),
    magic: 0xcafe_beef,
    version: library::OLDEST_NCCL as u32,
    blocking: 0,
    cgaClusterSize: UNSET,
    minCTAs: UNSET,
    maxCTAs: UNSET,
    netName: ptr::null(),
    splitShare: UNSET,
};

/// Where the ranks of a new communicator meet. One rank makes it, and passes it to the others.
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; size_of::<ncclUniqueId>()]);

impl UniqueId {
    /// A new one, at which this process listens.
    pub fn new() -> Result<Self> {
        library::nccl()?;
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: the pointer is to a local.
        unsafe { call!(nccl::ncclGetUniqueId(&mut id)) }?;
        Ok(Self(bytemuck::cast(id.internal)))
    }
}

/// Whether the call that gave this status has ended. It is an error if the call has failed.
pub fn has_ended(status: u32, function: &str) -> Result<bool> {
    if status == ncclInProgress as u32 {
        return Ok(false);
    }
    foreign::nccl::LIBRARY.check(status, function).map(|()| true)
}

/// It stays on the thread that made it, where NCCL keeps the state of a call in progress.
pub struct Handle {
    raw: ncclComm_t,
    stream: Stream,
    _current: Current,
}

impl Handle {
    /// Begins to join the other ranks.
    pub fn new(Membership { id, gpu, rank, size }: Membership) -> Result<Self> {
        let stream = gpu.stream(Role::Collective);
        let mut handle = Self { raw: ptr::null_mut(), stream, _current: gpu.make_current()? };
        let id = ncclUniqueId { internal: bytemuck::cast(id.0) };
        let mut config = CONFIG;
        // SAFETY: NCCL is done with both pointers when it returns.
        unsafe {
            begin!(ncclCommInitRankConfig(
                &mut handle.raw,
                size as i32,
                id,
                rank as i32,
                &mut config
            ))
        }?;
        Ok(handle)
    }

    /// Whether the last call has ended. It is an error if that has failed, or a kernel has.
    pub fn is_ready(&self, what: &str) -> Result<bool> {
        let mut status = 0u32;
        // SAFETY: the handle is alive, and the pointer is to a local of the status's size.
        unsafe { call!(nccl::ncclCommGetAsyncError(self.raw, (&raw mut status).cast())) }?;
        has_ended(status, what)
    }

    /// Begins to put calls on the stream, as one group. The last call must have ended.
    pub fn launch(&self, calls: &[Call]) -> Result<()> {
        // SAFETY: the handle is alive, and this thread's alone. A group is ended even if it fails.
        unsafe {
            call!(nccl::ncclGroupStart())?;
            let added = calls.iter().try_for_each(|call| call.add_to_group(self.raw, self.stream));
            let ended = begin!(ncclGroupEnd());
            added.and(ended)
        }
    }
}

/// NCCL's orderly end waits for the other ranks, which may be gone. Aborting frees as much.
impl Drop for Handle {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: this is the handle's one owner.
            let _ = unsafe { call!(nccl::ncclCommAbort(self.raw)) };
        }
    }
}
