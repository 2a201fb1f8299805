//! Compiles a graph for a processor, runs it on given values, and compares with the reference.

use std::ops::Range;

use purine_core::{
    Batching, BlobId, BlobType, DType, Graph, Layout, OpId, Result, Shape, Tensor, ensure,
    passes::{batching, relocate},
};
use purine_ops::{
    Builder,
    layout::relayout,
    op::permute::permute,
    reference::{self, Array},
    registry,
};

use super::{Direct, Processor};
use crate::{
    Target,
    passes::{self, PASSES},
};

/// The passes that turn ops into loops one by one, and those that then make the loops fewer.
const LOWERING: [&str; 3] = ["precision", "decompose", "lower"];
const OPTIMISING: [&str; 7] =
    ["simplify", "fold", "parts", "duplicates", "epilogues", "recompute", "fuse"];

/// A way to compute graphs.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    /// What runs the kernels.
    pub processor: Processor<'a>,
    /// What the graph is compiled for.
    pub target: Target,
    /// Whether the optimising passes run.
    pub optimised: bool,
}

impl Trial<'_> {
    /// The graph as primitives on the processor.
    pub fn compile(&self, graph: &Graph) -> Result<Graph> {
        let is_wanted =
            |name: &str| LOWERING.contains(&name) || self.optimised && OPTIMISING.contains(&name);
        let graph = relocate(graph, |_| self.processor.place())?;
        passes::run(PASSES.iter().filter(|pass| is_wanted(pass.name)), &graph, &self.target)
    }

    /// The outputs of a compiled graph on some samples of a batch. `source` gives each input and
    /// state, by its name, for the whole batch.
    pub fn run<'v>(
        &self,
        compiled: &Graph,
        source: impl Fn(&str) -> Option<&'v Array>,
        batch: usize,
        samples: Range<usize>,
    ) -> Result<Vec<Array>> {
        let part = |blob: BlobId| {
            let node = &compiled[blob];
            let Some(whole) = source(compiled.label(blob)) else {
                return node.state().expect("only passes add state").first_value(&node.ty, 0);
            };
            let dims = node.ty.shape.dims(samples.len());
            // Each entry of the dimensions ahead of the batch has a block of all the samples.
            let blocks = blocks_of_samples(&node.ty.shape);
            let block = whole.values.len() / blocks;
            let kept = dims.iter().product::<usize>() / blocks;
            let skipped = if node.ty.shape.has_batch() { block / batch * samples.start } else { 0 };
            let value = |i: usize| whole.values[i / kept * block + skipped + i % kept];
            let tensor = Tensor::from_fn(node.ty.dtype, &dims, value)?;
            let layout =
                if node.state().is_some() { Layout::ChannelsLast } else { Layout::Standard };
            relayout(&tensor, Layout::Standard, layout)
        };
        // Parts of a batch also try writing over their inputs.
        let in_place = samples.len() < batch || self.optimised;
        let direct = Direct {
            processor: self.processor,
            samples: samples.clone(),
            largest_batch: batch + 1,
            in_place,
        };
        Ok(direct.run(compiled, part)?.iter().map(Array::from).collect())
    }

    /// Fails unless one op matches its reference within a relative L2 error: with its images in
    /// either layout, and with its batch split as it says that it can be.
    pub fn check_op(
        &self,
        graph: &Graph,
        op: OpId,
        inputs: &[Array],
        batch: usize,
        tolerance: f64,
    ) -> Result<()> {
        let node = &graph[op];
        let reloaded = registry::parse(node.op.name(), node.op.attributes()?)?;
        ensure!(
            reloaded.attributes()? == node.op.attributes()?,
            "its attributes change when saved"
        );

        let expected = reference::apply(graph, op, inputs, batch)?;
        let compare = |outputs: Vec<Array>, how: &str| {
            for (got, expected) in outputs.iter().zip(&expected) {
                let error = scaled_error(got, expected, inputs);
                ensure!(error <= tolerance, "{how}, {:?} is off by {error:e}", node.op);
            }
            Ok(())
        };
        let has_images = inputs.iter().any(|input| input.dims.len() == 4);
        for layout in
            [Layout::Standard, Layout::ChannelsLast].into_iter().take(1 + usize::from(has_images))
        {
            let (alone, given) = alone_in(layout, graph, op, inputs)?;
            let compiled = self.compile(&alone)?;
            let source = |name: &str| given.get(name.parse::<usize>().ok()?);
            let run = |samples: Range<usize>| self.run(&compiled, source, batch, samples);
            let how = format!("on {} in layout {layout:?}", self.name());
            compare(run(0..batch)?, &how)?;
            if let Ok(Some(batching)) = batching(graph, op) {
                let parts =
                    [0..1, 1..batch, batch..batch].map(run).into_iter().collect::<Result<_>>()?;
                let whole = combined(parts, batching, &graph.types(&node.outputs));
                compare(whole, &format!("{how} with the batch split"))?;
            }
        }
        Ok(())
    }

    fn name(&self) -> String {
        match self.processor {
            Processor::Cpu(cpu) if self.target.cpu_bf16 => format!("{} in bf16", cpu.isa()),
            Processor::Cpu(cpu) => cpu.isa().to_string(),
            Processor::Gpu(device) => format!("{} in {}", device.gpu, self.target.gpu.dtype),
        }
    }
}

/// The L2 error, relative to the result. A result that cancels to nearly nothing keeps the rounding
/// error of its terms, so it is taken to be at least a tenth of the smallest input that is not zero.
/// It is also taken to be no smaller than its first input if it is a total.
fn scaled_error(got: &Array, expected: &Array, inputs: &[Array]) -> f64 {
    let norm =
        |x: &Array| x.values.iter().filter(|x| x.is_finite()).map(|x| x * x).sum::<f64>().sqrt();
    let is_total = expected.values.len() == 1;
    let terms = inputs.first().filter(|_| is_total).map_or(0.0, norm);
    let smallest = inputs.iter().map(norm).filter(|&norm| norm > 0.0).fold(1.0, f64::min);
    let scale = norm(expected).max(terms).max(0.1 * smallest);
    got.relative_error(expected) * norm(expected).max(1e-30) / scale
}

/// A graph of one op whose four-dimensional inputs lie as `layout` says, with its inputs' values.
fn alone_in(
    layout: Layout,
    graph: &Graph,
    op: OpId,
    inputs: &[Array],
) -> Result<(Graph, Vec<Array>)> {
    let builder = Builder::default();
    let mut given = inputs.to_vec();
    let mut operands = Vec::new();
    for (index, ty) in graph.types(&graph[op].inputs).into_iter().enumerate() {
        let name = index.to_string();
        let operand = if layout == Layout::ChannelsLast && ty.shape.len() == 4 {
            let tensor = inputs[index].to_tensor(DType::F64)?;
            given[index].values = relayout(&tensor, Layout::Standard, layout)?.iter().collect();
            let moved =
                builder.input_of(&name, ty.with_shape([0, 2, 3, 1].map(|axis| ty.shape[axis])));
            permute(&moved, &[0, 3, 1, 2])
        } else {
            builder.input_of(&name, ty)
        };
        operands.push(builder.id_of(&operand)?);
    }
    let mut alone = builder.snapshot();
    let outputs = alone.apply_many(graph[op].op.clone(), &operands, &graph[op].site)?;
    for (index, output) in outputs.into_iter().enumerate() {
        alone.add_output(&index.to_string(), output)?;
    }
    Ok((alone, given))
}

/// The elements of the dimensions ahead of the batch.
fn blocks_of_samples(shape: &Shape) -> usize {
    shape.iter().take_while(|dim| !dim.has_batch()).map(|dim| dim.size(1)).product()
}

/// The outputs for a whole batch, from those for its parts.
fn combined(parts: Vec<Vec<Array>>, batching: Batching, types: &[BlobType]) -> Vec<Array> {
    let join = |mut whole: Vec<Array>, part: Vec<Array>| {
        for ((whole, part), ty) in whole.iter_mut().zip(part).zip(types) {
            let axis = ty.shape.iter().position(|dim| dim.has_batch());
            if let Some(axis) = axis.filter(|_| batching == Batching::PerSample) {
                let blocks = blocks_of_samples(&ty.shape);
                let block = |x: &Array, index: usize| {
                    let len = x.values.len() / blocks;
                    x.values[index * len..][..len].to_vec()
                };
                let joined = (0..blocks).flat_map(|i| [block(whole, i), block(&part, i)].concat());
                whole.values = joined.collect();
                whole.dims[axis] += part.dims[axis];
            } else {
                whole.values.iter_mut().zip(part.values).for_each(|(sum, term)| *sum += term);
            }
        }
        whole
    };
    parts.into_iter().reduce(join).unwrap_or_default()
}
