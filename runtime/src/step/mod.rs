//! A compiled step that is fed whole tensors by name, and waits for its outputs.

mod inputs;
mod placed;
mod replicated;
pub mod sizes;

use std::sync::Arc;

pub use placed::Placed;
use purine_core::{BlobType, Graph, Result, Tensor, file::Tensors};
pub use replicated::{Replicated, SharedVersions};

use crate::{executor::Run, machine::Machine, store::Store};

/// A compiled step. It takes any batch size, and plans again only when one is the largest so far.
///
/// It reads named sizes from the tensors that it is fed. It makes a plan for each set of values that
/// it meets, and keeps the most recent, which share their memory.
pub struct Step(Kind);

enum Kind {
    Placed(Box<Placed>),
    Replicated(Box<Replicated>),
}

impl Step {
    pub(crate) fn new(
        whole: &Graph,
        graph: &Graph,
        machine: &Arc<Machine>,
        store: &Arc<Store>,
        seed: u64,
    ) -> Result<Self> {
        Placed::new(whole, graph, machine, store, seed).map(Self::placed)
    }

    pub(crate) fn placed(step: Placed) -> Self {
        Self(Kind::Placed(step.into()))
    }

    pub(crate) fn replicated(step: Replicated) -> Self {
        Self(Kind::Replicated(step.into()))
    }

    /// Runs the step on these inputs, and gives its outputs by name. Numbers are converted to the
    /// input's type, except that fractions are never rounded to integers.
    pub fn run(&mut self, inputs: &[(&str, &Tensor)]) -> Result<Tensors> {
        match &mut self.0 {
            Kind::Placed(step) => step.run(inputs),
            Kind::Replicated(step) => step.run(inputs),
        }
    }
}

/// Waits for the one step in flight, which has `batch` samples on all ranks together.
fn outputs_of(run: &mut Run, batch: usize) -> Result<Tensors> {
    let graph = run.graph();
    let describe = |(name, blob): &(String, purine_core::BlobId)| {
        let blob = &graph[*blob];
        (name.clone(), blob.ty.clone(), blob.share.samples(batch).len())
    };
    let outputs: Vec<_> = graph.outputs().iter().map(describe).collect();
    let named = outputs.into_iter().zip(run.wait()?);
    named.map(|((name, ty, samples), bytes)| Ok((name, fetch(&ty, samples, bytes)?))).collect()
}

/// An output's bytes as a tensor.
pub fn fetch(ty: &BlobType, batch: usize, bytes: &[u8]) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(ty.dtype, &ty.shape.dims(batch))?;
    tensor.bytes_mut().copy_from_slice(bytes);
    Ok(tensor)
}
