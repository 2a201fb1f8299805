//! The library as its users see it.

mod custom;
mod gpus;
mod graphs;
mod models;
mod pipelines;
mod replicas;
mod reports;
mod stored;
mod stores;
mod team;
mod toy;
mod training;
