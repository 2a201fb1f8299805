//! Which rank keeps which slices of the weights. It follows from the model and the number of ranks
//! alone, so training and validation work on the same slices.

use std::collections::HashMap;

use purine_compile::collective::{AllGather, Group, ReduceScatter, Tag, codec::Code};
use purine_core::{BlobId, BlobType, DType, Error, Graph, Place, Rank, Result, Setting};

use crate::distribute::{
    Placement, Updates,
    holdings::Piece,
    mesh::Axis,
    portion::Portion,
    slices::{self, Bucket, Slice},
};

/// A window need not be smaller than this, unless the whole model is small.
const AMPLE_WINDOW: usize = 16 << 20;

pub struct Shards {
    /// Names and types, in the order in which the forward pass needs them.
    pub weights: Vec<(String, BlobType)>,
    pub slices: Vec<Slice>,
    pub buckets: Vec<Bucket>,
    pub group: Group,
    /// The index of each weight, by its name.
    indices: HashMap<String, usize>,
    /// The index of each weight's bucket.
    bucket_of: Vec<usize>,
    /// The bytes of weights that may be on their way at once, and likewise those of gradients.
    window: usize,
    code: Option<Code>,
}

/// Whether a state of a model is divided among the ranks. Frozen parameters are too. Running
/// statistics and constants stay whole on every rank.
pub fn is_sharded(graph: &Graph, blob: BlobId) -> bool {
    let node = &graph[blob];
    node.state().is_some_and(|state| state.trainable)
        && graph.next_of(blob).is_none()
        && node.ty.dtype == DType::F32
        && node.ty.shape.elements(0) != Ok(0)
}

impl Shards {
    /// Divides the weights of a model's graph among the ranks of a placement.
    pub fn new(graph: &Graph, placement: &Placement) -> Result<Self> {
        check(graph, placement)?;
        let mut blobs: Vec<_> = graph.blobs().filter(|&blob| is_sharded(graph, blob)).collect();
        blobs.sort_by_cached_key(|&blob| graph.consumers(blob).min());
        let weight = |&blob: &BlobId| (graph.label(blob).to_owned(), graph[blob].ty.clone());
        let weights: Vec<_> = blobs.iter().map(weight).collect();
        let sizes = weights.iter().map(|(_, ty)| ty.shape.elements(0));
        let group = placement.mesh.group(Axis::Replicas);
        let slices = slices::cut(&sizes.collect::<Result<Vec<_>>>()?, &group.ranks);
        let mut shards = Self {
            indices: weights.iter().map(|(name, _)| name.clone()).zip(0..).collect(),
            bucket_of: vec![0; weights.len()],
            buckets: slices::buckets(&slices),
            weights,
            slices,
            group,
            window: 0,
            code: placement.parallel.wire.code(),
        };
        for bucket in 0..shards.buckets.len() {
            for weight in shards.weights_in(bucket) {
                shards.bucket_of[weight] = bucket;
            }
        }
        let bytes = (0..shards.buckets.len()).map(|bucket| shards.bytes(bucket));
        shards.window = window(bytes.collect(), shards.group.ranks.len());
        Ok(shards)
    }

    /// The index of the weight of this name.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.indices.get(name).copied()
    }

    /// The index of the weight that a blob of a step is.
    pub fn index_of(&self, graph: &Graph, blob: BlobId) -> Option<usize> {
        self.find(&graph[blob].state()?.name)
    }

    pub fn bucket_of(&self, weight: usize) -> usize {
        self.bucket_of[weight]
    }

    pub fn weights_in(&self, bucket: usize) -> Vec<usize> {
        self.slices_in(bucket)[0].pieces.iter().map(|&(weight, _)| weight).collect()
    }

    fn slices_in(&self, bucket: usize) -> &[Slice] {
        &self.slices[self.buckets[bucket].clone()]
    }

    pub fn bytes(&self, bucket: usize) -> usize {
        size_of::<f32>() * self.slices_in(bucket).iter().map(Slice::len).sum::<usize>()
    }

    /// Whether a window that holds so many bytes takes a bucket too. One that is all but empty takes
    /// any.
    pub fn has_room(&self, held: usize, bucket: usize) -> bool {
        held <= self.window / 8 || held + self.bytes(bucket) <= self.window
    }

    /// The slices of a bucket that this rank keeps.
    pub fn own_portions(&self, bucket: usize) -> impl Iterator<Item = Portion> {
        let own = self.slices_in(bucket).iter().filter(|slice| slice.owner == self.group.me);
        own.map(|slice| Portion::of(slice, &self.weights))
    }

    /// All that this rank keeps of the weights.
    pub fn own_pieces(&self) -> impl Iterator<Item = Piece> {
        let portions = (0..self.buckets.len()).flat_map(|bucket| self.own_portions(bucket));
        portions.flat_map(|portion| portion.0)
    }

    /// The pieces of one weight, with the ranks that keep them.
    pub fn pieces_of(&self, weight: usize) -> Vec<(Rank, Piece)> {
        let mut pieces = Vec::new();
        for slice in self.slices_in(self.bucket_of(weight)) {
            let portion = Portion::of(slice, &self.weights).0.into_iter();
            let its = portion.filter(|piece| piece.whole == self.weights[weight].0);
            pieces.extend(its.map(|piece| (slice.owner, piece)));
        }
        pieces
    }

    pub fn all_gather(&self, bucket: usize, tag: Tag) -> AllGather {
        let shape = |weight: usize| self.weights[weight].1.shape.clone();
        AllGather {
            group: self.group.clone(),
            tag,
            partition: slices::partition(self.slices_in(bucket)),
            code: self.code,
            dtype: DType::F32,
            shapes: self.weights_in(bucket).into_iter().map(shape).collect(),
        }
    }

    pub fn reduce_scatter(&self, bucket: usize, tag: Tag) -> ReduceScatter {
        let partition = slices::partition(self.slices_in(bucket));
        ReduceScatter { group: self.group.clone(), tag, partition, code: self.code }
    }
}

/// A quarter of a rank's share, for buckets of these sizes. Transfers overlap with compute only if it
/// also holds a typical layer with its bias.
fn window(mut bytes: Vec<usize>, ranks: usize) -> usize {
    bytes.sort_unstable();
    let total: usize = bytes.iter().sum();
    let mut so_far = 0;
    let typical = bytes.into_iter().find(|&bytes| {
        so_far += bytes;
        2 * so_far >= total
    });
    let layer = typical.map_or(0, |bytes| bytes + bytes / 8);
    (total / ranks / 4).max(layer).max(AMPLE_WINDOW.min(total / 2))
}

/// Refuses the settings that need a whole model in one place, or owners that do not work in step.
fn check(graph: &Graph, placement: &Placement) -> Result<()> {
    let Placement { job, parallel, workers, .. } = placement;
    let is_placed = graph.blobs().any(|blob| graph[blob].place != Place::default());
    let mut places: Vec<_> = workers.iter().map(|worker| worker.place).collect();
    places.sort_by_key(|place| (place.rank, place.device));
    let unfit = [
        (is_placed || !parallel.places.is_empty(), "layers that have places of their own"),
        (parallel.owner.is_some(), "one owner of all parameters"),
        (parallel.updates != Updates::Synchronous, "asynchronous updates"),
        (parallel.two_bit.is_some(), "2-bit gradients, whose residuals are as large as the model"),
        (parallel.balance, "balancing, which times the whole model on each device"),
        (job.servers() > 0, "servers"),
        (places.windows(2).any(|pair| pair[0] == pair[1]), "a device that is listed twice"),
    ];
    let Some((_, what)) = unfit.iter().find(|(is_asked, _)| *is_asked) else { return Ok(()) };
    let error = Error::input(format_args!("sharded weights cannot be combined with {what}"));
    Err(error.hint("Leave that out, or else {}", [Setting::on("shard")]))
}
