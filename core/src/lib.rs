//! The bipartite graph of ops and blobs, and everything that can be done to it without running it:
//! checking shapes, differentiating, rewriting, saving and loading.

#[cfg(target_endian = "big")]
compile_error!("Purine's files and messages are little-endian, and so must the machine be");

pub mod autodiff;
mod dim;
pub mod dot;
mod error;
pub mod expr;
pub mod file;
mod graph;
pub mod memory;
mod op;
pub mod passes;
mod place;
pub mod primitive;
pub mod random;
mod rewrite;
mod shape;
mod size;
mod spool;
mod state;
pub mod structural;
mod tensor;
mod view;

pub use autodiff::Backward;
pub use dim::Dim;
pub use error::{Context, Error, ErrorKind, Hint, Result, Setting, Spelling};
pub use graph::{BlobId, BlobNode, Graph, OpId, OpNode, Origin, Site, Update};
pub use op::{AnyOp, Attributes, Batching, Op, arity};
pub use place::{Device, Place, Rank, Share};
pub use rewrite::Rewriter;
pub use shape::{BlobType, Layout, Shape};
pub use size::{Size, SizeStep, Sizes};
pub use state::{Init, State};
pub use tensor::{DType, Element, Tensor};
pub use view::{Extent, View};
