//! Checks the tensors that a step is fed against its inputs.

use std::collections::{BTreeMap, HashSet};

use purine_core::{
    BlobId, BlobType, Context, Dim, Graph, Result, Sizes, Tensor, bail, ensure, passes::prune,
};

use super::sizes;

/// Tensors by the names of their inputs.
pub type Feeds<'a> = &'a [(&'a str, &'a Tensor)];

pub struct Inputs {
    /// Every input of the whole graph. Feeding one that this step does not need is harmless.
    known: BTreeMap<String, BlobType>,
    /// If the whole graph has named sizes: the inputs that this step needs.
    needed: Option<HashSet<String>>,
}

impl Inputs {
    pub fn new(whole: &Graph, step: &Graph) -> Result<Self> {
        let typed = |(name, blob): (&str, BlobId)| (name.into(), whole[blob].ty.clone());
        let mut needed = None;
        if !whole.size_names().is_empty() {
            needed = Some(prune(step)?.inputs().map(|(name, _)| name.into()).collect());
        }
        Ok(Self { known: whole.inputs().map(typed).collect(), needed })
    }

    pub fn have_named_sizes(&self) -> bool {
        self.needed.is_some()
    }

    pub fn check_names(&self, feeds: Feeds) -> Result<()> {
        let unknown = feeds.iter().find(|(name, _)| !self.known.contains_key(*name));
        let Some((unknown, _)) = unknown else { return Ok(()) };
        let known: Vec<_> = self.known.keys().collect();
        bail!("the graph has no input `{unknown}`. It has {known:?}")
    }

    /// The values of the named sizes and of the batch size, if the graph has named sizes.
    pub fn read_sizes(&self, feeds: Feeds) -> Result<Sizes> {
        let Some(needed) = &self.needed else { return Ok(Sizes::new()) };
        self.check_names(feeds)?;
        let mut essential = Vec::new();
        let mut others = Vec::new();
        for (name, ty) in &self.known {
            let tensor = feeds.iter().find(|(fed, _)| fed == name).map(|(_, tensor)| tensor);
            let fed = tensor.map(|tensor| (name.as_str(), ty, tensor.dims()));
            if needed.contains(name) {
                let Some(fed) = fed else { bail!("the input `{name}` ({ty}) must be fed, once") };
                essential.push(fed);
            } else {
                others.extend(fed);
            }
        }
        let essential = sizes::read(&essential)?;
        // A step may need nothing of an input but its size.
        let mut sizes = sizes::read(&others).unwrap_or_default();
        sizes.remove(sizes::BATCH);
        sizes.extend(essential);
        Ok(sizes)
    }
}

/// The tensor for an input, in its type. The first batch dimension met decides the batch size.
pub fn fed_to(
    name: &str,
    ty: &BlobType,
    feeds: Feeds,
    batch: &mut Option<usize>,
) -> Result<Tensor> {
    let mut given = feeds.iter().filter(|(other, _)| *other == name);
    let (Some((_, tensor)), None) = (given.next(), given.next()) else {
        bail!("the input `{name}` ({ty}) must be fed, once");
    };
    conform(tensor, ty, batch).within(format_args!("input `{name}`"))
}

fn conform(tensor: &Tensor, ty: &BlobType, batch: &mut Option<usize>) -> Result<Tensor> {
    for (dim, &size) in ty.shape.iter().zip(tensor.dims()) {
        if let Dim::Batch(times) = dim {
            batch.get_or_insert(size / times);
        }
    }
    let size = batch.filter(|_| ty.shape.has_batch());
    let note = size.map(|batch| format!(" with a batch of {batch}")).unwrap_or_default();
    ensure!(
        ty.shape.dims(size.unwrap_or(0)) == tensor.dims(),
        "it must be {ty}{note}, not {}",
        tensor.ty()
    );
    let converted = tensor.cast(ty.dtype)?;
    let exact =
        ty.dtype.is_float() || tensor.dtype() == ty.dtype || converted.iter().eq(tensor.iter());
    ensure!(exact, "it must be {ty}, which cannot hold the values of this {}", tensor.ty());
    Ok(converted)
}

/// The batch size of a step, given the one that its inputs say. One without samples counts as 1.
pub fn batch_size(graph: &Graph, fed: Option<usize>) -> Result<usize> {
    let has_samples = || graph.blobs().any(|blob| graph[blob].ty.shape.has_batch());
    ensure!(
        fed.is_some() || !has_samples(),
        "the step has a batch dimension, but no input gives its size"
    );
    Ok(fed.unwrap_or(1))
}
