//! Which device of which rank works on which samples. All ranks hold the same table.

use std::sync::Arc;

use purine_core::{Device, Graph, Place, Rank, Result, Share, bail, ensure, passes::Part};
use purine_data::Dataset;
use serde::{Deserialize, Serialize};

use super::{
    Carrier, Parallel, Updates, Worker, carrier::first_gpu, mesh::Mesh, places, service,
    shard::Shards,
};
use crate::{Job, gpu::is_gpu};

pub const MAX_BATCH: usize = 1 << 40;

#[derive(Clone)]
pub struct Placement {
    pub job: Job,
    pub parallel: Parallel,
    pub mesh: Mesh,
    /// In the order of their samples. A pipeline has one, on its first rank.
    pub workers: Vec<Worker>,
    /// Whether the batches are those of a list, rather than of each rank's batch size.
    pub listed: bool,
    /// The ranks that have no data of their own.
    pub fed: Vec<Rank>,
    /// If each rank keeps only some slices of the weights.
    pub shards: Option<Arc<Shards>>,
    /// The GPU that sums and updates this rank's weights, if one does.
    pub own_gpu: Option<Device>,
    pub carrier: Carrier,
}

/// What this rank wants placed, and how.
#[derive(Clone, Copy)]
pub struct PlacementRequest<'a> {
    pub job: &'a Job,
    /// Before its layers are moved to the places that `parallel` names.
    pub graph: &'a Graph,
    pub parallel: &'a Parallel,
    pub devices: &'a [Device],
}

impl PlacementRequest<'_> {
    fn mesh(&self, job: &Job) -> Result<Mesh> {
        let placed = places::move_layers(self.graph, &self.parallel.places)?;
        Mesh::new(job, places::stages_of(&placed, job)?, self.parallel.replicas)
    }
}

/// What a rank brings to the job.
#[derive(Serialize, Deserialize)]
struct Offer {
    workers: Vec<Worker>,
    fed: bool,
}

/// `total` in whole parts, in proportion to `weights`.
pub fn apportion(total: usize, weights: &[f64]) -> Vec<usize> {
    let (sum, mut so_far, mut given) = (weights.iter().sum::<f64>(), 0.0, 0);
    let part = |weight: &f64| {
        so_far += weight;
        let end = ((total as f64 * so_far / sum).round() as usize).min(total);
        end - std::mem::replace(&mut given, end)
    };
    weights.iter().map(part).collect()
}

impl Placement {
    /// Asks every rank for its devices and its `batch`, unless rank 0 has a list of them all.
    pub fn of(request: PlacementRequest, batch: usize, data: &Dataset) -> Result<Self> {
        let PlacementRequest { job, parallel, devices, .. } = request;
        let checked = || {
            ensure!(batch > 0, "the batch size must be at least 1");
            ensure!(batch <= MAX_BATCH, "the batch size can be at most {MAX_BATCH}");
            parallel.check()?;
            request.mesh(job)
        };
        let mesh = job.agree(checked())?;
        let batches = apportion(batch, &vec![1.0; devices.len()]);
        let worker = |(&device, batch)| Worker { place: Place { rank: job.me(), device }, batch };
        let workers = devices.iter().zip(batches).map(worker).collect();
        let offers = job.all_gather(&Offer { workers, fed: data.is_stand_in() })?;

        let list = job.broadcast(|| Ok(parallel.workers.clone()))?;
        let mut placement = Self {
            job: job.clone(),
            parallel: parallel.clone(),
            mesh,
            listed: !list.is_empty(),
            workers: list,
            fed: job.ranks().filter(|rank| offers[rank.0 as usize].fed).collect(),
            shards: None,
            own_gpu: None,
            carrier: Carrier::Messages,
        };
        if !placement.listed {
            let first_stages = offers.iter().step_by(mesh.stages);
            placement.workers = first_stages.flat_map(|offer| offer.workers.clone()).collect();
        }
        job.agree(placement.check().and_then(|()| placement.shard_if_asked(request.graph)))?;
        placement.own_gpu = placement.find_own_gpu(request.graph)?;
        if placement.is_asynchronous() && placement.servers().is_empty() {
            service::start(job)?;
        }
        Ok(placement)
    }

    /// A job that is not there, in which each rank has `batch` samples on one CPU device.
    pub fn imagined(request: PlacementRequest, batch: usize, ranks: usize) -> Result<Self> {
        let job = Job::imagined(ranks);
        request.parallel.check()?;
        let mesh = request.mesh(&job)?;
        let worker = |rank| Worker { place: Place { rank, device: Device::default() }, batch };
        let workers = job.ranks().step_by(mesh.stages).map(worker).collect();
        let parallel = request.parallel.clone();
        let mut placement = Self { parallel, mesh, ..Self::of_workers(job, workers) };
        placement.check()?;
        placement.shard_if_asked(request.graph).map(|()| placement)
    }

    /// Divides the weights of a graph among the ranks, if the options say so. A lone rank has them all.
    pub fn shard_if_asked(&mut self, graph: &Graph) -> Result<()> {
        if self.parallel.shard && self.job.size() > 1 {
            self.shards = Some(Shards::new(graph, self)?.into());
        }
        Ok(())
    }

    /// Rank 0 of a job that is not there, in which so many ranks have this one's devices and samples.
    pub fn repeated(&self, ranks: usize) -> Self {
        let job = Job::imagined(ranks);
        let own = self.workers.iter().filter(|worker| worker.place.rank == self.job.me());
        let moved_to =
            |rank| own.clone().map(move |&it| Worker { place: Place { rank, ..it.place }, ..it });
        Self {
            workers: job.ranks().flat_map(moved_to).collect(),
            mesh: Mesh::of_replicas(&job),
            job,
            fed: Vec::new(),
            shards: None,
            ..self.clone()
        }
    }

    /// Each rank of a job has so many samples, and batch norm sees them all.
    pub fn of_batches(job: &Job, batches: &[usize]) -> Self {
        let worker = |(rank, &batch)| Worker { place: Place { rank, ..Place::default() }, batch };
        let parallel = Parallel { sync_batch_norm: true, ..Parallel::default() };
        let workers = job.ranks().zip(batches).map(worker).collect();
        Self { parallel, ..Self::of_workers(job.clone(), workers) }
    }

    /// One device of this process, with no job.
    pub fn alone(&self, device: Device, batch: usize) -> Self {
        let Parallel { micro_batches, recompute, .. } = self.parallel;
        let parallel = Parallel { micro_batches, recompute, ..Parallel::default() };
        let workers = vec![Worker { place: device.into(), batch }];
        Self { parallel, ..Self::of_workers(Job::default(), workers) }
    }

    /// Plain replicas, which exchange messages.
    fn of_workers(job: Job, workers: Vec<Worker>) -> Self {
        Self {
            mesh: Mesh::of_replicas(&job),
            job,
            parallel: Parallel::default(),
            workers,
            listed: false,
            fed: Vec::new(),
            shards: None,
            own_gpu: None,
            carrier: Carrier::Messages,
        }
    }

    /// This rank's home if that is a GPU, or else the first GPU that a layer of its stage is on.
    fn find_own_gpu(&self, graph: &Graph) -> Result<Option<Device>> {
        let home = Some(self.home_of(self.job.me())).filter(|&home| is_gpu(home));
        if home.is_some() || self.parallel.owner.is_some() {
            return Ok(home);
        }
        let placed = places::move_layers(graph, &self.parallel.places)?;
        Ok(first_gpu(&placed, |stage| stage == self.mesh.stage()))
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.fed.contains(&Rank(0)), "rank 0 must have the data");
        let total = self.workers.iter().fold(0usize, |sum, w| sum.saturating_add(w.batch));
        ensure!((1..=MAX_BATCH).contains(&total), "a global batch of {total} is out of range");
        for place in self.workers.iter().map(|worker| worker.place).chain(self.parallel.owner) {
            places::check_rank(place, &self.job)?;
            if place.rank == self.job.me() {
                crate::machine::check_device(place.device)?;
            }
        }
        if self.mesh.stages > 1 { self.check_pipeline() } else { Ok(()) }
    }

    fn check_pipeline(&self) -> Result<()> {
        let Parallel { owner, updates, wire, two_bit, balance, .. } = self.parallel;
        let replicas = self.mesh.replicas;
        let compresses = wire != Default::default() || two_bit.is_some();
        let unfit = [
            (self.workers.len() > replicas || self.listed, "several devices or a parallel config"),
            (owner.is_some(), "an owner"),
            (updates != Updates::Synchronous, "asynchronous updates"),
            (compresses && replicas == 1, "compression"),
            (balance, "balancing"),
            (self.job.servers() > 0 && replicas > 1, "servers"),
        ];
        let Some((_, what)) = unfit.iter().find(|(asked, _)| *asked) else { return Ok(()) };
        ensure!(replicas == 1, "the replicas of a pipeline cannot use {what}");
        bail!("a model with layers on several ranks has no replicas, so it cannot use {what}")
    }

    /// The samples of a step, on all ranks together.
    pub fn batch(&self) -> usize {
        self.workers.iter().map(|worker| worker.batch).sum()
    }

    /// Divides another global batch in the same proportions.
    pub fn resize(&mut self, batch: usize) {
        if batch != self.batch() {
            self.divide(batch, &self.workers.iter().map(|w| w.batch as f64).collect::<Vec<_>>());
        }
    }

    pub fn divide(&mut self, batch: usize, weights: &[f64]) {
        let batches = apportion(batch, weights);
        self.workers.iter_mut().zip(batches).for_each(|(worker, batch)| worker.batch = batch);
    }

    /// Whether ranks train without waiting for each other.
    pub fn is_asynchronous(&self) -> bool {
        self.parallel.updates != Updates::Synchronous && self.job.size() > 1
    }

    /// The servers, unless one place was chosen to own the parameters.
    pub fn servers(&self) -> Vec<Rank> {
        if self.parallel.owner.is_some() { Vec::new() } else { self.job.server_ranks() }
    }

    /// The device that holds a rank's state.
    pub fn home_of(&self, rank: Rank) -> Device {
        let mut places =
            self.parallel.owner.into_iter().chain(self.workers.iter().map(|w| w.place));
        places.find(|place| place.rank == rank).unwrap_or_default().device
    }

    /// The micro-batches of a rank's replica, device by device. One without samples has one that is
    /// empty, since it still takes part in every sum.
    pub fn parts(&self, rank: Rank) -> Vec<Part> {
        let rank = self.mesh.first_of(rank);
        let (mut parts, mut start) = (Vec::new(), 0);
        for &Worker { place, batch } in &self.workers {
            if place.rank != rank {
                start += batch;
                continue;
            }
            for len in apportion(batch, &vec![1.0; self.parallel.micro_batches.min(batch)]) {
                parts.push(Part { share: Share { start, len }, place: Some(place.device.into()) });
                start += len;
            }
        }
        if parts.is_empty() {
            parts.push(Part { share: Share { start, len: 0 }, place: None });
        }
        let is_in_lockstep = self.shards.is_some() || self.carrier.clique().is_some();
        if is_in_lockstep { self.padded(&parts) } else { parts }
    }

    /// Sharded weights are gathered for each micro-batch, and NCCL needs one order on all ranks, so
    /// every device needs as many micro-batches. The empty ones that this adds lie past the end of the
    /// batch, where each can have a share of its own.
    fn padded(&self, parts: &[Part]) -> Vec<Part> {
        let largest = self.workers.iter().map(|worker| worker.batch).max().unwrap_or(1);
        let count = self.parallel.micro_batches.min(largest);
        let mut padded = Vec::new();
        for device in parts.chunk_by(|a, b| a.place == b.place) {
            padded.extend(device);
            for _ in device.len()..count {
                let share = Share { start: self.batch() + 1 + padded.len(), len: 0 };
                padded.push(Part { share, place: device[0].place });
            }
        }
        padded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_add_up_to_the_whole_and_are_within_one_of_their_due() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..500 {
            let weights: Vec<f64> = (0..rng.usize(1..9)).map(|_| rng.f64() + 0.01).collect();
            let (total, sum) = (rng.usize(..300), weights.iter().sum::<f64>());
            let parts = apportion(total, &weights);
            assert_eq!(parts.iter().sum::<usize>(), total);
            let due = weights.iter().map(|weight| total as f64 * weight / sum);
            assert!(parts.iter().zip(due).all(|(&part, due)| (part as f64 - due).abs() <= 1.0));
        }
    }
}
