//! The functions of `purine.ops`, with a table for each family.

mod activations;
mod arithmetic;
mod collectives;
mod images;
mod indexing;
mod integers;
mod logic;
mod losses;
mod products;
mod reductions;
mod shapes;
mod volumes;
mod windows;

pub use activations::gelu;
pub use images::aligned;

pub fn entries() -> Vec<super::Entry> {
    let families = [
        arithmetic::entries,
        logic::entries,
        integers::entries,
        activations::entries,
        reductions::entries,
        products::entries,
        images::entries,
        volumes::entries,
        windows::entries,
        shapes::entries,
        indexing::entries,
        losses::entries,
        collectives::entries,
    ];
    families.into_iter().flat_map(|entries| entries()).collect()
}
