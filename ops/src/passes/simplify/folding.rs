//! Folds a batch norm that uses its running statistics into the convolution or product before it.

use purine_core::{BlobId, BlobType, DType, Graph, OpNode, Result};

use super::patch::{self, Patch};
use crate::{
    Blob, Builder,
    op::{
        conv::Conv2d, convert::cast, linear::MatMul, norm::BatchNorm, pointwise::map,
        shape::reshape, structural::full,
    },
};

/// The graph with that done wherever the step leaves the weights alone. The new weights then follow
/// from constants, and are kept between steps.
pub fn fold_batch_norms(graph: &Graph) -> Result<Graph> {
    let may_fold = |node: &OpNode| {
        node.op.is::<BatchNorm>() && node.inputs.len() == BatchNorm::INFERENCE_INPUTS
    };
    if !graph.ops().any(|op| may_fold(&graph[op])) {
        return Ok(graph.clone());
    }
    patch::apply(graph, |patch, node| may_fold(node).then(|| fold(patch, node))?)
}

fn fold(patch: &mut Patch, norm: &OpNode) -> Option<Result<BlobId>> {
    let old = patch.old;
    let eps = norm.op.downcast::<BatchNorm>()?.eps;
    let layer = patch.feeder(norm, norm.inputs[0])?;
    let has_a_row_per_channel = layer.op.is::<Conv2d>()
        || layer.op.downcast::<MatMul>().is_some_and(|product| product.transpose_b);
    let weights = [&norm.inputs[1..], layer.inputs.get(1..)?].concat();
    let stays = |&blob: &BlobId| old[blob].state().is_some() && old.next_of(blob).is_none();
    if !has_a_row_per_channel || !weights.iter().all(stays) {
        return None;
    }
    let mut wire = || {
        let body = folded_weights(&old.types(&weights), eps)?;
        let weights = patch.new_blobs(&weights);
        let folded = patch.rewriter.new.inline(&body, &weights, |graph, op, inputs| {
            graph.apply_many(op.clone(), inputs, &layer.site)
        })?;
        let inputs = [&patch.new_blobs(&layer.inputs[..1])[..], &folded].concat();
        patch.wire(layer.op.clone(), &inputs, layer)
    };
    Some(wire())
}

/// Gives a weight and a bias, from the norm's four vectors, the layer's weight and any bias of its.
fn folded_weights(types: &[BlobType], eps: f64) -> Result<Graph> {
    let g = Builder::default();
    let input = |(index, ty): (usize, &BlobType)| g.input_of(&index.to_string(), ty.clone());
    let inputs: Vec<Blob> = types.iter().enumerate().map(input).collect();
    let [factor, term, mean, variance, weight] = std::array::from_fn(|index| &inputs[index]);
    let bias = inputs.get(5).cloned().unwrap_or_else(|| full(&g, types[0].shape.clone(), 0.0));

    let scale = map([factor, variance], |[factor, variance]| {
        factor.cast(DType::F64) / (variance.cast(DType::F64) + eps).sqrt()
    });
    let scale = cast(&scale, DType::F32);
    let shape = &types[4].shape;
    let column = (1..shape.len()).fold(shape.clone(), |column, axis| column.with(axis, 1));
    let outputs = [weight * reshape(&scale, column), (bias - mean) * scale + term];
    let mut body = g.snapshot();
    for (name, output) in ["weight", "bias"].into_iter().zip(&outputs) {
        body.add_output(name, g.id_of(output)?)?;
    }
    Ok(body)
}
