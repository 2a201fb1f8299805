//! Ops among blobs that lie on several places.

use purine::{Blob, ops};

table! {
    /// The sum of blobs that lie on several places, on the place of each.
    all_reduce(tensors: Vec<Blob>) => ops::all_reduce(&Vec::from_iter(&tensors));
    /// The sum of blobs that lie on several places, cut along a dimension into one piece for each.
    reduce_scatter(tensors: Vec<Blob>, dim: isize = 0) => ops::reduce_scatter(&Vec::from_iter(&tensors), dim);
    /// Blobs that lie on several places, joined along a dimension on the place of each.
    all_gather(tensors: Vec<Blob>, dim: isize = 0) => ops::all_gather(&Vec::from_iter(&tensors), dim);
}
