//! The `.purine` file, safetensors, and writing either so that a crash leaves the old file whole.

mod atomic;
#[rustfmt::skip]
#[allow(warnings, unsafe_code, missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod purine_generated;
mod read;
pub mod safetensors;
#[cfg(test)]
mod tests;
mod value;
mod write;

use std::collections::BTreeMap;

pub use atomic::write_atomically;

use crate::{AnyOp, Attributes, Graph, Result, Tensor};

/// The first bytes of every graph file. The last one reveals a transfer in text mode.
pub const MAGIC: &[u8; 8] = b"\x89PURINE\n";
/// The format that this release writes, and the newest that it reads.
const VERSION: u32 = 2;
/// Magic, version, the header's CRC-32 and the header's length.
const PREAMBLE: usize = 24;
/// Tensor data starts at multiples of this, so that it can be mapped and used in place.
const ALIGNMENT: usize = 64;
/// The tensors of a larger file are spooled as they are read, so that none need stay in memory.
const LARGEST_IN_MEMORY: u64 = 16 << 20;

/// Tensors by name.
pub type Tensors = BTreeMap<String, Tensor>;

/// Makes an op from its name and attributes.
pub type Parser = fn(&str, Attributes) -> Result<AnyOp>;

/// Everything in a graph file.
#[derive(Clone, Debug, Default)]
pub struct Document {
    /// The logical graph.
    pub graph: Graph,
    /// The values of its state. A checkpoint also has the optimiser's.
    pub tensors: Tensors,
    /// The recipe, class names and whatever else the layers above keep with a graph.
    pub metadata: Attributes,
}

/// The zeros between a section that ends at `position` and the next tensor.
fn padding(position: u64) -> &'static [u8] {
    &[0; ALIGNMENT][..(position.next_multiple_of(ALIGNMENT as u64) - position) as usize]
}
