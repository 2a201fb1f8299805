//! Decides which blobs share a buffer, and how long each buffer must last.

use std::collections::{HashMap, HashSet};

use purine_core::{BlobId, Context, Graph, OpId, OpNode, Origin, Place, Result};

use super::{ALIGNMENT, sharded};
use crate::{
    gpu::{is_gpu, uses_gpus},
    kernel::can_overwrite,
};

/// A blob with more readers than this keeps its memory to itself. Whatever reused it would need an
/// edge from each of them, and the edges could grow as the square of the graph.
const MAX_SHARED_READERS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Life {
    /// Its memory is reused once it is dead.
    Shared,
    /// Its memory is its own, so that one lane never waits for another just to reuse it.
    Private,
    /// It has one place for even steps and one for odd ones. The caller can then feed a step, and
    /// loaders fill it, while the step before is running.
    Alternating,
    /// It is a state's memory in the store.
    State(BlobId),
}

pub struct Buffer {
    pub life: Life,
    pub lane: usize,
    /// A multiple of the alignment.
    pub bytes: usize,
    /// The positions of the first and the last op that use it.
    pub span: [usize; 2],
}

pub struct Buffers {
    pub all: Vec<Buffer>,
    by_blob: Vec<usize>,
    /// For the op at each position.
    pub scratch: Vec<Option<usize>>,
    alignment: usize,
}

impl Buffers {
    pub fn of(&self, blob: BlobId) -> usize {
        self.by_blob[blob.index()]
    }

    pub fn of_blobs(graph: &Graph, batch: usize, lane: impl Fn(Place) -> usize) -> Result<Self> {
        let alignment = if uses_gpus(graph) { purine_cuda::ALIGNMENT } else { ALIGNMENT };
        let by_blob = vec![0; graph.node_count()];
        let mut buffers = Self { all: Vec::new(), by_blob, scratch: Vec::new(), alignment };
        let mut uses = Uses::new(graph);
        for blob in graph.blobs() {
            let node = &graph[blob];
            let shared = match uses.becomes.get(&blob) {
                Some(&state) => Some(buffers.of(state)),
                None => uses.take_input_for(blob).map(|input| buffers.of(input)),
            };
            let (life, [first, last]) = (uses.life(blob), uses.span(blob));
            let index = match shared {
                Some(index) => index,
                None => {
                    let bytes =
                        node.ty.bytes(node.share.samples(batch).len()).within(graph.label(blob))?;
                    buffers.add(life, lane(node.place), bytes, first)
                }
            };
            let buffer = &mut buffers.all[index];
            (buffer.life, buffer.span[1]) = (buffer.life.max(life), buffer.span[1].max(last));
            buffers.by_blob[blob.index()] = index;
        }
        Ok(buffers)
    }

    /// For each input of an op, the output that is the same buffer, if one is.
    pub fn overwritten_by(&self, node: &OpNode) -> Vec<Option<usize>> {
        let outputs = node.outputs.iter().enumerate();
        let by_buffer: HashMap<_, _> =
            outputs.map(|(index, &blob)| (self.of(blob), index)).collect();
        node.inputs.iter().map(|&input| by_buffer.get(&self.of(input)).copied()).collect()
    }

    /// Gives scratch memory to the next op, which is at `position`.
    pub fn add_scratch(
        &mut self,
        position: usize,
        bytes: usize,
        lane: usize,
        life: Life,
    ) -> Result<()> {
        purine_core::memory::check(bytes, "a kernel's scratch space")?;
        let buffer = (bytes > 0).then(|| self.add(life, lane, bytes, position));
        self.scratch.push(buffer);
        Ok(())
    }

    fn add(&mut self, life: Life, lane: usize, bytes: usize, position: usize) -> usize {
        let bytes = bytes.max(1).next_multiple_of(self.alignment);
        self.all.push(Buffer { life, lane, bytes, span: [position; 2] });
        self.all.len() - 1
    }
}

/// What happens to each blob.
struct Uses<'a> {
    graph: &'a Graph,
    /// Of each op, by its index.
    positions: Vec<usize>,
    /// The state that a blob is the next value of.
    becomes: HashMap<BlobId, BlobId>,
    fetched: HashSet<BlobId>,
    /// For each blob by its index: its last reader, and how many times that op reads it.
    last_read: Vec<Option<(OpId, usize)>>,
    /// The blobs whose buffers an output has taken over.
    overwritten: HashSet<BlobId>,
    is_sharded: bool,
    /// The blobs that are kept past their last read, and until which op.
    kept_until: HashMap<BlobId, OpId>,
}

impl<'a> Uses<'a> {
    fn new(graph: &'a Graph) -> Self {
        let (mut positions, mut last_read) =
            (vec![0; graph.node_count()], vec![None; graph.node_count()]);
        for (position, op) in graph.ops().enumerate() {
            positions[op.index()] = position;
            for input in &graph[op].inputs {
                let so_far = last_read[input.index()].filter(|&(reader, _)| reader == op);
                last_read[input.index()] = Some((op, so_far.map_or(1, |(_, times)| times + 1)));
            }
        }
        let becomes = graph.updates().iter().map(|update| (update.next, update.state)).collect();
        Self {
            graph,
            positions,
            becomes,
            fetched: graph.outputs().iter().map(|&(_, blob)| blob).collect(),
            last_read,
            overwritten: HashSet::new(),
            is_sharded: sharded::is_sharded(graph),
            kept_until: sharded::sent_by(graph),
        }
    }

    fn span(&self, blob: BlobId) -> [usize; 2] {
        let first = self.graph[blob].producer().map_or(0, |op| self.positions[op.index()]);
        let last_read = self.last_read[blob.index()].map(|(op, _)| op);
        let last = last_read.max(self.kept_until.get(&blob).copied());
        [first, last.map_or(first, |op| self.positions[op.index()])]
    }

    fn life(&self, blob: BlobId) -> Life {
        let (graph, place) = (self.graph, self.graph[blob].place);
        let producer = match graph[blob].origin {
            Origin::State(_) => return Life::State(blob),
            Origin::Input(_) => return Life::Alternating,
            Origin::Op(op) => &graph[op],
        };
        let fed = |&input: &BlobId| matches!(graph[input].origin, Origin::Input(_));
        let runs_ahead = !producer.inputs.is_empty() && producer.inputs.iter().all(fed);
        let arrives = producer.inputs.first().is_some_and(|&input| graph[input].place != place);
        let leaves = graph.consumers(blob).any(|reader| graph[reader].site.place != place);
        let mut users = graph.consumers(blob).map(|reader| &graph[reader]).chain([producer]);
        let travels = users.any(|user| user.site.urgent || user.op.has_effect());
        // A batch is uploaded during the step before its own.
        let early =
            arrives && is_gpu(place.device) && self.life(producer.inputs[0]) == Life::Alternating;
        if self.fetched.contains(&blob) || runs_ahead || early {
            Life::Alternating
        } else if self.is_sharded && sharded::shares_memory(graph, blob) {
            Life::Shared
        } else if arrives || leaves || travels || graph.consumers(blob).count() > MAX_SHARED_READERS
        {
            Life::Private
        } else {
            Life::Shared
        }
    }

    /// The input whose buffer an output takes over, because its op can work in place and nothing
    /// needs that input afterwards.
    fn take_input_for(&mut self, output: BlobId) -> Option<BlobId> {
        let graph = self.graph;
        let op = graph[output].producer()?;
        let position = graph[op].outputs.iter().position(|&other| other == output)?;
        let is_free = |&(index, input): &(usize, &BlobId)| {
            self.last_read[input.index()] == Some((op, 1))
                && graph[*input].state().is_none()
                && !self.becomes.contains_key(input)
                && !self.fetched.contains(input)
                && !self.overwritten.contains(input)
                && can_overwrite(graph, op, index, position)
        };
        let (_, &input) = graph[op].inputs.iter().enumerate().find(is_free)?;
        self.overwritten.insert(input);
        Some(input)
    }
}
