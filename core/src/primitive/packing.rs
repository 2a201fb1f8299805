//! Weights in the form that a kernel multiplies by, so that a step need not make it again.

use super::Matrices;

/// Packs the right factor of a product. Filters are such a factor, with a column for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// The factor's rows and columns.
    pub sizes: [usize; 2],
    /// Where it lies.
    pub factor: Matrices,
    /// What it becomes.
    pub form: Form,
}

/// What packed weights are. Only the back end knows the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// Strips of a few columns.
    Panels,
    /// Those, and then the weights as they were, for batches that take another method.
    PanelsAndPlain,
    /// Transformed for Winograd's method.
    Winograd {
        /// The side of a filter.
        kernel: usize,
        /// The side of a tile of outputs.
        tile: usize,
    },
}
