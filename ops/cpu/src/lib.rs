//! The CPU back end. [`Host`] turns each primitive into a [`Kernel`], which runs on a [`Cpu`]'s threads.
//!
//! Images are channels-last (NHWC) and filters OHWI, so that vectors run along the channels. Kernels
//! that share room among threads take a scratch slice and say how long it must be; what one task needs
//! for itself is in its thread's workspace. Results never depend on which thread ran which chunk. Each
//! kernel is checked against a naive reference, on every instruction set that the machine has.

#![allow(unsafe_code)]

#[macro_use]
mod simd;

mod attention;
mod axis;
mod conv;
mod element;
mod finish;
mod gemm;
mod host;
mod isa;
mod kernel;
mod loops;
mod parallel;
mod partials;
mod peak;
mod pool;
mod pooling;
mod recurrence;
mod stencil;
mod threads;
mod transpose;
mod workspace;

use finish::Finish;
use purine_core::primitive::Window;

pub use host::Host;
pub use isa::Isa;
pub use kernel::{Io, Kernel};
pub use pool::{Pool, Priority, Work};

/// One CPU device: its threads, and the instructions that its kernels use.
pub struct Cpu {
    /// The threads.
    pub pool: Pool,
    isa: Isa,
}

impl Cpu {
    /// A device whose kernels run on `pool`.
    pub fn new(pool: Pool, isa: Isa) -> Self {
        Self { pool, isa }
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The floats in a vector.
    fn lanes(&self) -> usize {
        vectorised!(self, |V| <V as simd::Vector>::LANES)
    }
}
