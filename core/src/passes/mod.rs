//! Functions from a graph to a graph that need to know nothing about particular ops.

mod copies;
mod prune;
mod relocate;
mod specialise;
mod split;
mod stagger;

pub use copies::insert_copies;
pub use prune::prune;
pub use relocate::relocate;
pub use specialise::{specialise, specialise_with};
pub use split::{Part, batching};
pub use stagger::stagger;

#[cfg(test)]
mod tests;
