//! Lets a pass wire ops with the functions that users wire them with.

use purine_core::{AnyOp, BlobId, BlobType, Graph, Result, Site};

use crate::{Blob, Builder};

/// Adds to a graph what `wire` makes of some of its blobs, all at one site.
pub(crate) fn extend<const N: usize>(
    graph: &mut Graph,
    inputs: [BlobId; N],
    site: &Site,
    wire: impl FnOnce(&[Blob; N]) -> Result<Blob>,
) -> Result<BlobId> {
    let one = |blobs: &[Blob]| Ok(vec![wire(&std::array::from_fn(|index| blobs[index].clone()))?]);
    Ok(extend_many(graph, &inputs, site, one)?[0])
}

/// Adds to a graph what `wire` makes of any number of its blobs, all at one site.
pub fn extend_many(
    graph: &mut Graph,
    inputs: &[BlobId],
    site: &Site,
    wire: impl FnOnce(&[Blob]) -> Result<Vec<Blob>>,
) -> Result<Vec<BlobId>> {
    let builder = Builder::default();
    builder.forget_lines();
    let stand_in = |(index, ty): (usize, BlobType)| builder.input_of(&index.to_string(), ty);
    let stand_ins: Vec<Blob> = graph.types(inputs).into_iter().enumerate().map(stand_in).collect();
    let outputs = wire(&stand_ins)?;
    let mut body = builder.edit(std::mem::take);
    for (index, output) in outputs.iter().enumerate() {
        body.add_output(&index.to_string(), output.id()?)?;
    }
    let apply = |graph: &mut Graph, op: &AnyOp, inputs: &[BlobId]| {
        graph.apply_many(op.clone(), inputs, site)
    };
    Ok(graph.inline(&body, inputs, apply)?.into_vec())
}
