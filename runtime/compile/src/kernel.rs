//! Prepares the kernel of one op of a compiled graph.

use purine_core::{
    Error, Graph, OpId, Result,
    primitive::{Backend, Call, Primitive},
    structural::Copy,
};
use purine_cpu::Host;
use purine_ops::{Signature, registry};

use crate::collective::nccl::Nccl;

/// How one op is called.
pub struct Invocation<'a> {
    pub graph: &'a Graph,
    pub op: OpId,
    /// For each input, the output that takes its memory, if one does.
    pub overwritten_by: &'a [Option<usize>],
    /// The most samples.
    pub batch: usize,
}

impl Invocation<'_> {
    pub fn on_cpu(&self, threads: usize) -> Result<purine_cpu::Kernel> {
        let kernel = match registry::custom(&self.graph[self.op].op) {
            Some(custom) => custom.cpu(&Signature::of(self.graph, self.op, self.batch, threads)),
            None => self.on(&Host { threads }),
        };
        kernel.map_err(|error| self.graph.blame(&self.graph[self.op], error))
    }

    pub fn on_gpu(&self, device: &purine_cuda::Device) -> Result<purine_cuda::Kernel> {
        self.on(device).map_err(|error| self.graph.blame(&self.graph[self.op], error))
    }

    fn on<B: Backend>(&self, backend: &B) -> Result<B::Kernel> {
        let node = &self.graph[self.op];
        let inputs = self.graph.types(&node.inputs);
        let copy = node.op.is::<Copy>().then(|| Primitive::copy(&inputs[0]));
        let primitive = copy.as_ref().or(node.op.downcast());
        let primitive =
            primitive.ok_or_else(|| Error::input("the op has no GPU kernel. Place it on a CPU"))?;
        let call = Call { inputs, overwritten_by: self.overwritten_by.into(), batch: self.batch };
        backend.prepare(primitive, &call)
    }
}

/// Whether an op can write an output over one of its inputs.
pub fn can_overwrite(graph: &Graph, op: OpId, input: usize, output: usize) -> bool {
    let node = &graph[op];
    if let Some(launch) = node.op.downcast::<Nccl>() {
        return launch.can_overwrite(input, output);
    }
    match node.op.downcast::<Primitive>() {
        Some(primitive) => primitive.can_overwrite(input, &graph[node.inputs[input]].ty, output),
        None => input == output && input < must_overwrite(graph, op),
    }
}

/// How many leading outputs of a custom op start as the inputs of the same index, even if those
/// must be copied for it.
pub fn must_overwrite(graph: &Graph, op: OpId) -> usize {
    registry::custom(&graph[op].op).map_or(0, |custom| custom.in_place())
}
