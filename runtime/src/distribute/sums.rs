//! Sums over ranks that each of them needs: sample counts, metrics, batch statistics, a norm. They are
//! first only marked, and those that are still needed in the end become all-reduces.

use purine_compile::{
    collective::{AllReduce, Group, Tag},
    message::Channel,
};
use purine_core::{
    AnyOp, Backward, Batching, BlobId, BlobType, DType, Graph, Op, OpId, Result, Rewriter, Share,
    Site, arity,
    structural::{Add, Copy},
};
use serde::{Deserialize, Serialize};

use super::mesh::{Axis, Mesh};

/// A larger sum does not wait for others to travel with.
const MAX_BUNDLED_BYTES: usize = 1 << 14;

/// Marks its input as this rank's term of a sum, and stands for that sum until [`Sums::expand`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SumOverRanks {
    /// Names the sum on all ranks alike, though their graphs may differ in size and order.
    number: usize,
    #[serde(skip)]
    axis: Axis,
}

impl SumOverRanks {
    /// The sum of the flags by which ranks ask to stop.
    pub const STOP: Self = Self { number: 0, axis: Axis::All };
    /// The sum of the gradients' squares.
    pub const NORM: Self = Self { number: 1, axis: Axis::All };
    /// The same, where each replica of a pipeline has its stage's whole gradients.
    pub const NORM_OF_STAGES: Self = Self { axis: Axis::Stages, ..Self::NORM };
    /// The learning rate that rank 0 is fed.
    pub const RATE: Self = Self { number: 2, axis: Axis::All };

    /// The sum over the replicas that makes this blob of the graph that they all share.
    pub fn of(blob: BlobId) -> AnyOp {
        Self::numbered(blob.index())
    }

    /// A sum over the replicas that has no such blob, by a number that none of them has.
    pub fn numbered(number: usize) -> AnyOp {
        Self { number: 3 + number, axis: Axis::Replicas }.into()
    }

    /// The sum that takes the output of this index to every stage.
    pub fn of_output(index: usize) -> AnyOp {
        Self { number: 3 + index, axis: Axis::Stages }.into()
    }
}

impl Op for SumOverRanks {
    const NAME: &'static str = "sum_over_ranks";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        Add.infer(arity::<1>(inputs)?)
    }

    fn gradient(&self, backward: &mut Backward) -> Result<()> {
        backward.undefined()
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Mixes
    }
}

/// This rank's term of a blob, if the blob is a sum over the ranks.
pub fn own_term(graph: &mut Graph, blob: BlobId) -> Result<Option<BlobId>> {
    let Some(node) = graph[blob].producer().map(|op| graph[op].clone()) else { return Ok(None) };
    if !node.op.is::<Add>() && !node.op.is::<Copy>() {
        return Ok(node.op.is::<SumOverRanks>().then(|| node.inputs[0]));
    }
    let terms = node.inputs.iter().map(|&input| own_term(graph, input));
    let terms = terms.collect::<Result<Option<Vec<_>>>>()?;
    terms.map(|terms| graph.apply(node.op, &terms, &node.site)).transpose()
}

/// The graph with one sum over the ranks wherever several were added up, as for the gradient of a
/// weight that is used twice. All ranks must have the same ops in the same order.
pub fn merge_sums(graph: &Graph) -> Result<Graph> {
    let sums = graph.ops().filter_map(|op| graph[op].op.downcast::<SumOverRanks>());
    let mut number = sums.map(|sum| sum.number).max().unwrap_or(0);
    let mut rewriter = Rewriter::new(graph)?;
    for op in graph.ops() {
        rewriter.keep(op)?;
        let node = &graph[op];
        let (true, &[output]) = (node.op.is::<Add>(), &node.outputs[..]) else { continue };
        let added = rewriter.get(output);
        if let Some(term) = own_term(&mut rewriter.new, added)? {
            number += 1;
            let sum = SumOverRanks { number, axis: Axis::Replicas };
            let total = rewriter.new.apply(sum, &[term], &node.site)?;
            rewriter.map(output, total);
        }
    }
    rewriter.finish()
}

/// Wires the all-reduces of one step.
pub struct Sums {
    mesh: Mesh,
    site: Site,
}

/// Sums that travel together, each with its op.
type Bundle = Vec<(SumOverRanks, OpId)>;

impl Sums {
    /// The sums are to be urgent ops at `site`.
    pub fn new(mesh: Mesh, site: &Site) -> Self {
        Self { mesh, site: Site { path: "sums".into(), ..site.clone() } }
    }

    /// Replaces each [`SumOverRanks`]. Small ones that nothing urgent waits for travel together.
    pub fn expand(&self, graph: &Graph) -> Result<Graph> {
        let awaited = awaited(graph);
        let mut rewriter = Rewriter::new(graph)?;
        let mut bundled = Bundle::new();
        let mut late = Vec::new();
        let mut postponed = vec![false; graph.node_count()];
        for op in graph.ops() {
            let node = &graph[op];
            if let Some(&sum) = node.op.downcast::<SumOverRanks>() {
                if awaited[op.index()] || graph[node.inputs[0]].ty.bytes(0)? > MAX_BUNDLED_BYTES {
                    self.replace(graph, &mut rewriter, &[(sum, op)])?;
                    continue;
                }
                bundled.push((sum, op));
            } else if node.inputs.iter().any(|input| postponed[input.index()]) {
                late.push(op);
            } else {
                keep(graph, &mut rewriter, op)?;
                continue;
            }
            node.outputs.iter().for_each(|output| postponed[output.index()] = true);
        }
        for bundle in self.sort_into_bundles(graph, bundled) {
            self.replace(graph, &mut rewriter, &bundle)?;
        }
        late.into_iter().try_for_each(|op| keep(graph, &mut rewriter, op))?;
        rewriter.finish()
    }

    /// The sum of a blob over the ranks, added in their order.
    pub fn wire(&self, graph: &mut Graph, sum: &SumOverRanks, term: BlobId) -> Result<BlobId> {
        graph.apply(self.all_reduce(sum), &[term], &self.site)
    }

    fn all_reduce(&self, sum: &SumOverRanks) -> AllReduce {
        let tag = Tag { channel: Channel::Sum, number: 2 * sum.number };
        AllReduce { group: self.mesh.group(sum.axis), tag }
    }

    /// One bundle for each group and type of element, in the same order on all ranks.
    fn sort_into_bundles(&self, graph: &Graph, mut sums: Bundle) -> Vec<Bundle> {
        sums.sort_by_key(|(sum, _)| sum.number);
        let mut bundles: Vec<((Group, DType), Bundle)> = Vec::new();
        for (sum, op) in sums {
            let key = (self.mesh.group(sum.axis), graph[graph[op].inputs[0]].ty.dtype);
            match bundles.iter_mut().find(|(other, _)| *other == key) {
                Some((_, bundle)) => bundle.push((sum, op)),
                None => bundles.push((key, vec![(sum, op)])),
            }
        }
        bundles.into_iter().map(|(_, bundle)| bundle).collect()
    }

    /// Wires one all-reduce for some sums, under the first one's number.
    fn replace(
        &self,
        graph: &Graph,
        rewriter: &mut Rewriter,
        sums: &[(SumOverRanks, OpId)],
    ) -> Result<()> {
        let terms: Vec<_> = sums.iter().map(|&(_, op)| rewriter.inputs(op)[0]).collect();
        let totals = rewriter.new.apply_many(self.all_reduce(&sums[0].0), &terms, &self.site)?;
        for (&(_, op), total) in sums.iter().zip(totals) {
            rewriter.map(graph[op].outputs[0], total);
        }
        Ok(())
    }
}

/// For each op by its index: whether work on samples, another rank or another sum waits for it.
fn awaited(graph: &Graph) -> Vec<bool> {
    let mut awaited = vec![false; graph.node_count()];
    for op in graph.ops().rev() {
        let waits = |reader: OpId| awaited[reader.index()] || graph[reader].op.is::<SumOverRanks>();
        let mut readers = graph[op].outputs.iter().flat_map(|&blob| graph.consumers(blob));
        awaited[op.index()] =
            graph.touches_samples(op) || graph[op].op.has_effect() || readers.any(waits);
    }
    awaited
}

/// Carries an op over. One that only goes on with a sum is urgent too.
fn keep(graph: &Graph, rewriter: &mut Rewriter, op: OpId) -> Result<()> {
    let inputs = rewriter.inputs(op);
    let site = &graph[op].site;
    let follows_a_sum = !graph.touches_samples(op)
        && site.share == Share::ALL
        && inputs.iter().any(|&input| rewriter.new.site_of(input).urgent);
    rewriter.keep_at(op, &inputs, &Site { urgent: site.urgent || follows_a_sum, ..site.clone() })
}
