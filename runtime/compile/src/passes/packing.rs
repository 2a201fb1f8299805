//! For prediction on a CPU, puts each weight into the form that its product or convolution reads. The
//! next pass keeps the results between steps, so that a small batch does not spend its time on packing.

use std::collections::{HashMap, hash_map::Entry};

use purine_core::{
    BlobId, BlobType, DType, Graph, OpId, Result, Rewriter,
    primitive::{Packing, Primitive, Work},
};
use purine_cpu::Host;

use super::derived::constant_blobs;
use crate::gpu::is_gpu;

/// Smaller weights are packed in about a microsecond.
const MIN_ELEMENTS: usize = 2048;
/// The packed weights are a second copy, so a large model has only this many bytes of them.
const MAX_BYTES: usize = 2 << 30;

/// The graph with such weights packed. A step with a backward pass is left as it is: its batches are
/// large enough to pay for the packing, and it is short of memory sooner.
pub fn pack_weights(graph: &Graph) -> Result<Graph> {
    if graph.ops().any(|op| graph[op].site.backward) {
        return Ok(graph.clone());
    }
    let constant = constant_blobs(graph);
    let mut rewriter = Rewriter::new(graph)?;
    let mut packed: HashMap<(BlobId, Packing), BlobId> = HashMap::new();
    let mut bytes = 0;
    for op in graph.ops() {
        let node = &graph[op];
        let wanted = packing_of(graph, op).filter(|&(_, _, len)| {
            constant.contains(&node.inputs[1]) && bytes + len * size_of::<f32>() <= MAX_BYTES
        });
        let Some((primitive, packing, len)) = wanted else {
            rewriter.keep(op)?;
            continue;
        };
        let mut inputs = rewriter.inputs(op);
        let key = (inputs[1], packing);
        if let Entry::Vacant(entry) = packed.entry(key) {
            let pack = Primitive::new(Work::Pack(packing), vec![BlobType::new(DType::F32, [len])]);
            entry.insert(rewriter.new.apply(pack, &inputs[1..2], &node.site)?);
            bytes += len * size_of::<f32>();
        }
        inputs[1] = packed[&key];
        let primitive = Primitive { packed: Some(packing.form), ..primitive.clone() };
        let result = rewriter.new.apply(primitive, &inputs, &node.site)?;
        rewriter.map(node.outputs[0], result);
    }
    rewriter.finish()
}

/// An op's primitive, how its second operand is best packed, and the floats that this takes.
fn packing_of(graph: &Graph, op: OpId) -> Option<(&Primitive, Packing, usize)> {
    let node = &graph[op];
    let primitive = node.op.downcast::<Primitive>().filter(|_| !is_gpu(node.site.place.device))?;
    let (packing, len) = Host::packing(&primitive.work, graph[*node.inputs.get(1)?].ty.dtype)?;
    let [depth, columns] = packing.sizes;
    // Padding would make a narrow matrix many times as large.
    (depth * columns >= MIN_ELEMENTS && columns >= 8).then_some((primitive, packing, len))
}
