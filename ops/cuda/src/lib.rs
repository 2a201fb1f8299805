//! Primitives on NVIDIA GPUs: their memory and streams, cuBLAS, cuDNN, NCCL, and kernels that NVRTC
//! compiles on first use. [`Device`] is the back end. Nothing here knows about ops or graphs.
//!
//! The libraries are loaded when a GPU is first asked for, so the same build runs without them.
//! Work on a [`Stream`] is only queued: whoever queues it keeps its memory alive until it is done.

#![allow(unsafe_code)]

#[macro_use]
mod foreign;

mod backend;
mod blas;
mod choice;
mod compile;
mod context;
mod conv;
mod cudnn;
mod disk;
mod error;
mod gpu;
mod hardware;
mod launch;
mod library;
mod locate;
mod loops;
mod lt;
mod memory;
pub mod nccl;
mod notice;
mod replay;
mod resources;
mod self_test;
pub mod sources;
mod stream;

pub use backend::{Device, Kernel, generated, launches};
pub use blas::{Matrix, Product};
pub use compile::compile;
pub use cudnn::{Acceptance, DescribedGpu};
pub use error::{Error, ErrorKind, Result};
pub use gpu::{Gpu, Role};
pub use launch::{Argument, Function};
pub use library::libraries;
pub use memory::{ALIGNMENT, Address, Memory, Pinned};
pub use notice::{Notice, on_notice};
pub use replay::{Capture, Replay};
pub use resources::{Resources, resources};
pub use stream::{Event, Stream};

/// What cuBLAS and cuDNN may do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Math {
    /// Round the factors of `f32` products to ten bits, which lets tensor cores multiply them.
    pub tf32: bool,
    /// Use only algorithms that give the same bits each time, and choose them without timing.
    pub deterministic: bool,
    /// Do convolutions and attention without cuDNN, even where it is installed.
    pub without_cudnn: bool,
    /// Expect the same primitives at many other sizes, and share kernels and trials among them.
    pub sizes_vary: bool,
}

/// The most that 32 bits count: an operand's elements in our fixed kernels and in cuDNN, and a
/// matrix's rows or columns in cuBLAS.
const MAX_ELEMENTS: usize = i32::MAX as usize;

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
