//! Data parallelism. A reduce-scatter takes each slice of the gradients to that slice's owner, which
//! applies the optimiser. An all-gather takes the weights back to the replicas.

use std::collections::BTreeSet;

use purine_compile::{
    collective::{AllGather, Group, Partition, ReduceScatter, Tag, codec::Code},
    message::{Channel, Route},
};
use purine_core::{
    BlobId, BlobType, DType, Graph, Rank, Result, Site, Update, structural::Constant,
};
use purine_ops::optim::Optimizer;

use super::{
    Placement, Updates,
    holdings::Piece,
    mesh::Axis,
    owner_site,
    portion::Portion,
    service::{Rule, Table, Terms},
    slices::{self, Bucket, Slice},
    sums::{SumOverRanks, Sums},
    urgent_site,
};

/// What the replicas of a stage agree on about its parameters.
pub struct Owners<'a> {
    pub placement: &'a Placement,
    pub optimizer: &'a Optimizer,
    pub group: Group,
    /// Names and types, in the order in which the forward pass needs them.
    pub parameters: Vec<(String, BlobType)>,
    pub slices: Vec<Slice>,
    /// Whether the owners are shard services, rather than parts of their ranks' steps.
    pub are_services: bool,
    /// The codes of gradients and of weights.
    pub up: Option<Code>,
    pub down: Option<Code>,
    /// Where the slices are summed and updated.
    pub site: Site,
}

/// The routes of a slice's gradient and of its weights.
pub fn routes(slice: usize, peer: Rank) -> [Route; 2] {
    [Channel::Gradient, Channel::Weights]
        .map(|channel| Tag { channel, number: slice }.route(0, peer))
}

impl<'a> Owners<'a> {
    /// `samples` is how many a gradient is the mean of.
    pub fn new(
        placement: &'a Placement,
        optimizer: &'a Optimizer,
        parameters: Vec<(String, BlobType)>,
        samples: usize,
    ) -> Result<Self> {
        let parallel = &placement.parallel;
        let (servers, apart) = (placement.servers(), placement.is_asynchronous());
        // The norm of a step's whole gradient is a sum over its owners, which only a step can take.
        let by_servers = !servers.is_empty() && (apart || optimizer.clip_norm.is_none());
        let group = placement.mesh.group(Axis::Replicas);
        let owners: Vec<_> = match parallel.owner {
            Some(place) => vec![place.rank],
            None if by_servers => servers,
            None => group.ranks.clone(),
        };
        let sizes = parameters.iter().map(|(_, ty)| ty.shape.elements(0));
        let slices = slices::cut(&sizes.collect::<Result<Vec<_>>>()?, &owners);
        let down = parallel.wire.code();
        let two_bit = |threshold: f32| Code::TwoBit(threshold / samples.max(1) as f32);
        let up = parallel.two_bit.map(two_bit).or(down);
        let are_services = by_servers || apart;
        let site = if are_services { urgent_site(placement) } else { owner_site(placement) };
        Ok(Self { placement, optimizer, group, parameters, slices, are_services, up, down, site })
    }

    /// The indices of a bucket's parameters.
    pub fn parameters_in(&self, bucket: &Bucket) -> impl Iterator<Item = usize> {
        self.slices[bucket.start].pieces.iter().map(|&(parameter, _)| parameter)
    }

    /// The slices of a bucket that this rank owns.
    fn mine(&self, bucket: &Bucket) -> impl Iterator<Item = &Slice> {
        self.slices[bucket.clone()].iter().filter(|slice| slice.owner == self.group.me)
    }

    fn site_of(&self, bucket: &Bucket) -> Site {
        let (first, _) = self.slices[bucket.start].pieces[0];
        Site { path: self.parameters[first].0.as_str().into(), ..self.site.clone() }
    }

    fn partition(&self, bucket: &Bucket) -> Partition {
        Partition { served: self.are_services, ..slices::partition(&self.slices[bucket.clone()]) }
    }

    /// The sum of each slice of a bucket that this rank owns, given its term of every gradient.
    pub fn reduce_scatter(
        &self,
        graph: &mut Graph,
        bucket: &Bucket,
        grads: &[BlobId],
    ) -> Result<Vec<BlobId>> {
        let scatter = ReduceScatter {
            group: self.group.clone(),
            tag: Tag { channel: Channel::Gradient, number: bucket.start },
            partition: self.partition(bucket),
            code: self.up,
        };
        let terms: Vec<_> = self.parameters_in(bucket).map(|parameter| grads[parameter]).collect();
        Ok(graph.apply_many(scatter, &terms, &self.site_of(bucket))?.into_vec())
    }

    /// The parameters of a bucket, given the slices of it that this rank owns.
    pub fn all_gather(
        &self,
        graph: &mut Graph,
        bucket: &Bucket,
        mine: &[BlobId],
    ) -> Result<Vec<BlobId>> {
        let shape = |parameter: usize| self.parameters[parameter].1.shape.clone();
        let gather = AllGather {
            group: self.group.clone(),
            tag: Tag { channel: Channel::Weights, number: bucket.start },
            partition: self.partition(bucket),
            code: self.down,
            dtype: DType::F32,
            shapes: self.parameters_in(bucket).map(shape).collect(),
        };
        Ok(graph.apply_many(gather, mine, &self.site_of(bucket))?.into_vec())
    }

    /// Ends a synchronous step, given this rank's term of each gradient. Gives the state that this
    /// rank keeps as an owner.
    pub fn wire(&self, graph: &mut Graph, grads: &[BlobId], sums: &Sums) -> Result<Vec<Piece>> {
        let site = &self.site;
        let buckets = slices::buckets(&self.slices);
        let mut pairs = Vec::new();
        for bucket in &buckets {
            for (slice, total) in self.mine(bucket).zip(self.reduce_scatter(graph, bucket, grads)?)
            {
                pairs.extend(self.portion(slice).pairs(graph, total, site)?);
            }
        }

        let step = count_steps(graph, site)?;
        let settings = [wire_rate(graph, self.optimizer, step, sums, self.group.me, site)?, step];
        self.optimizer.wire_clip(graph, &mut pairs, site, |graph, mine| {
            sums.wire(graph, &SumOverRanks::NORM, mine)
        })?;
        let mut pairs = &pairs[..];
        let mut pieces = Vec::new();
        for bucket in &buckets {
            let mut mine = Vec::new();
            for slice in self.mine(bucket) {
                let own;
                (own, pairs) = pairs.split_at(slice.pieces.len());
                let portion = self.portion(slice);
                let next =
                    portion.update(graph, self.optimizer, own, settings, site, &mut pieces)?;
                mine.push(portion.join(graph, &next, site)?);
            }
            self.update_replica(graph, bucket, &mine)?;
        }
        Ok(pieces)
    }

    /// Ends a step in which every slice goes to its owner's shard service.
    pub fn wire_served(&self, graph: &mut Graph, grads: &[BlobId]) -> Result<()> {
        let mut pairs: Vec<_> = grads.iter().map(|&grad| (grad, grad)).collect();
        self.optimizer.wire_clip(graph, &mut pairs, &self.site, |_, squares| Ok(squares))?;
        let grads: Vec<_> = pairs.into_iter().map(|(_, grad)| grad).collect();
        for bucket in slices::buckets(&self.slices) {
            self.reduce_scatter(graph, &bucket, &grads)?;
            self.update_replica(graph, &bucket, &[])?;
        }
        count_steps(graph, &self.site).map(drop)
    }

    /// Makes the owners' weights of a bucket the next values of the replica's parameters.
    fn update_replica(&self, graph: &mut Graph, bucket: &Bucket, mine: &[BlobId]) -> Result<()> {
        let weights = self.all_gather(graph, bucket, mine)?;
        for (parameter, next) in self.parameters_in(bucket).zip(weights) {
            // A parameter that no op reads any more is still updated, and saved from its owners.
            let Some(state) = graph.find(&self.parameters[parameter].0) else { continue };
            graph.add_update(Update { state, next, required: true })?;
        }
        Ok(())
    }

    fn portion(&self, slice: &Slice) -> Portion {
        Portion::of(slice, &self.parameters)
    }

    /// This rank's handle on the slices in their owners' services, where rank 0 puts them.
    pub fn open_table(&self) -> Result<Table> {
        let (job, code) = (&self.placement.job, self.down);
        let terms = match self.placement.parallel.updates {
            Updates::Synchronous => Terms { synchronous: true, staleness: None, code },
            Updates::Asynchronous { staleness } => Terms { synchronous: false, staleness, code },
        };
        let owners: BTreeSet<_> = self.slices.iter().map(|slice| slice.owner).collect();
        let table = Table::open(job, owners.into_iter().collect(), terms);
        if job.rank() == 0 {
            let slices = self.slices.iter().enumerate();
            table
                .add(slices.map(|(number, slice)| (slice.owner, (number, self.portion(slice)))))?;
            table.set_rule(&Rule { optimizer: self.optimizer.clone(), scale: 1.0 })?;
        }
        Ok(table)
    }
}

/// The state that counts the steps.
pub fn count_steps(graph: &mut Graph, site: &Site) -> Result<BlobId> {
    let (state, next) = Optimizer::wire_step(graph, "step", site)?;
    graph.add_update(Update { state, next, required: true }).map(|()| state)
}

/// The rate of a step. One that is fed is rank 0's, so that no two owners can take different ones.
pub fn wire_rate(
    graph: &mut Graph,
    optimizer: &Optimizer,
    step: BlobId,
    sums: &Sums,
    me: Rank,
    site: &Site,
) -> Result<BlobId> {
    let mut rate = optimizer.wire_rate(graph, step, site)?;
    if !optimizer.schedule.is_fed() {
        return Ok(rate);
    }
    if me != Rank(0) {
        rate = graph.apply(Constant::new(0.0, &graph[rate].ty), &[], site)?;
    }
    sums.wire(graph, &SumOverRanks::RATE, rate)
}

/// The names of the states in which a step's two-bit coding keeps what it still owes.
pub fn residuals(graph: &Graph) -> impl Iterator<Item = String> {
    let nodes = graph.ops().map(|op| &graph[op]);
    let names = nodes
        .filter_map(|node| Some(node.op.downcast::<ReduceScatter>()?.residuals(&node.site.path)));
    names.flatten().flatten()
}
