//! Bytes that lie in an unnamed temporary file, and take this process's memory only while they are
//! read. This is how a model that is too large for one process passes through it.

#![allow(unsafe_code)]

use std::io::{self, Write};

use memmap2::Mmap;

use crate::{Error, Result, memory};

/// The file goes when this is dropped, or when the process ends in any way.
pub struct Spool(Mmap);

impl Spool {
    pub fn holding(bytes: &[u8]) -> Result<Self> {
        Self::write(bytes).map_err(|error| {
            let size = memory::describe(bytes.len());
            let folder = std::env::temp_dir();
            Error::failed(format_args!("cannot put {size} away in {}: {error}", folder.display()))
                .hint("Set TMPDIR to a folder on a disk that has room", [])
        })
    }

    fn write(bytes: &[u8]) -> io::Result<Self> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes)?;
        // SAFETY: the file has no name, and this is its only handle, so nothing can change it.
        unsafe { Mmap::map(&file) }.map(Self)
    }

    /// They start on a page, so they are aligned for any type.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Gives back the memory that reading has taken.
    pub fn evict(&self) {
        // SAFETY: the pages are a file's that never changes, so a reader gets the same bytes again.
        #[cfg(unix)]
        let _ = unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }
}
