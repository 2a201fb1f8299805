//! Raw memory that many threads work in at once. The plan's edges, not the borrow checker, keep
//! them apart.

#![allow(unsafe_code)]

use std::{any::Any, ops::Range};

use memmap2::MmapMut;
use purine_core::{Result, memory};
use purine_cuda::{Gpu, Pinned};

use crate::plan::ALIGNMENT;

/// From this size on, memory is mapped by itself and asks for huge pages.
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes at a fixed address.
pub struct Arena {
    start: *mut u8,
    len: usize,
    pinned: bool,
    owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the bytes belong to `owner`, and are reached only through the unsafe methods below.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    pub fn new(len: usize) -> Result<Self> {
        if len < HUGE_PAGE {
            let mut bytes = memory::zeros::<u8>(len + ALIGNMENT)?;
            let start = bytes.as_mut_ptr();
            let start = start.wrapping_add(start.align_offset(ALIGNMENT));
            return Ok(Self { start, len, pinned: false, owner: Box::new(bytes) });
        }
        let mut map = MmapMut::map_anon(len).map_err(|_| memory::exhausted(len))?;
        // Only advice: without it, convolutions miss the TLB more often.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { start: map.as_mut_ptr(), len, pinned: false, owner: Box::new(map) })
    }

    /// Memory that GPUs can copy from and to while the host goes on.
    pub fn pinned(len: usize, gpu: &'static Gpu) -> Result<Self> {
        let pinned = Pinned::new(gpu, len)?;
        Ok(Self { start: pinned.start(), len, pinned: true, owner: Box::new(pinned) })
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned
    }

    /// Gives its pages back to the system until they are next touched, where that can be done.
    ///
    /// # Safety
    /// As for [`write`](Self::write), of all its bytes.
    pub unsafe fn release(&self) {
        let Some(_map) = self.owner.downcast_ref::<MmapMut>() else { return };
        // SAFETY: this zeroes the bytes, which the caller lets us write.
        #[cfg(target_os = "linux")]
        let _ = unsafe { _map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }

    /// # Safety
    /// Nothing may write these bytes while the slice is in use.
    pub unsafe fn read(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the allocation, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// Nothing else may read or write these bytes while the slice is in use.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn write(&self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the allocation, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// Gives the system back the memory that the allocator holds free. Compiling a step and drawing its
/// weights leave megabytes of that, which the steps would never use again.
pub fn release_free_memory() {
    // SAFETY: it touches no memory that is in use.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
