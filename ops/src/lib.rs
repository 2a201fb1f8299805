//! What each op means and which primitives it becomes, and all that is composed from ops: layers,
//! optimisers and the zoo. No op names a device.

mod builder;
pub mod cases;
pub mod custom;
mod definition;
pub mod extend;
pub mod layout;
mod lower;
pub mod measure;
pub mod network;
pub mod nn;
pub mod op;
pub mod optim;
pub mod passes;
pub mod pattern;
mod recipe;
pub mod reference;
pub mod registry;
pub mod rows;
pub mod zoo;

pub use builder::{Blob, Builder};
pub use custom::{Compute, Layouts, Signature};
pub use purine_cpu::{Io, Kernel};
pub use recipe::Recipe;
