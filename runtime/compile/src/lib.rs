//! From a graph of ops to a plan that an executor can run. [`compile`] runs the one list of
//! [`passes`] for a [`Target`], and [`plan`] gives the result its kernels, addresses and edges.

pub mod check;
pub mod collective;
pub mod cost;
pub mod gpu;
mod kernel;
pub mod message;
pub mod passes;
pub mod plan;
mod target;

pub use passes::compile;
pub use target::Target;
