//! Chooses what carries the collectives between replicas: NCCL where it can, and otherwise messages.

use purine_compile::collective::{Group, is_collective, nccl::Clique};
use purine_core::{Device, Error, Graph, Rank, Result};

use super::{
    Placement, Updates, Wire,
    mesh::{Axis, Mesh},
};
use crate::{Job, gpu::is_gpu, machine::Machine};

/// It is of the same kind on all ranks.
#[derive(Clone, Default)]
pub enum Carrier {
    /// Messages, since nothing else was wanted.
    #[default]
    Messages,
    /// Messages between GPUs, for this reason.
    Fallback(Error),
    Nccl(Clique),
}

/// What a rank would have NCCL do.
struct Wish {
    /// As [`GpuOptions::nccl`](crate::GpuOptions::nccl).
    nccl: Option<bool>,
    /// What rules it out, if anything does. All ranks must give the same.
    obstacle: Option<&'static str>,
    group: Group,
    device: Device,
}

impl Carrier {
    /// Starts NCCL if it is wanted and can be used. All ranks call this together.
    fn choose(job: &Job, Wish { nccl, obstacle, group, device }: Wish) -> Result<Self> {
        if job.size() == 1 {
            return Ok(Self::Messages);
        }
        let wishes = job.all_gather(&(nccl, is_gpu(device)))?;
        let is_required = wishes.iter().any(|&(nccl, _)| nccl == Some(true));
        let is_refused = wishes.iter().any(|&(nccl, _)| nccl == Some(false));
        let has_gpus = wishes.iter().any(|&(_, on_gpu)| on_gpu);
        let is_alone = group.ranks.len() == 1;
        if !is_required && (is_refused || is_alone || !has_gpus) {
            return Ok(Self::Messages);
        }
        let obstacle = obstacle
            .or(is_refused.then_some("a rank has turned it off"))
            .or(is_alone.then_some("the model has no replicas"));
        let connected = match obstacle {
            Some(obstacle) => Err(Error::input(obstacle)),
            None => job.connect_nccl(group, device),
        };
        job.agree(match connected {
            Ok(clique) => Ok(Self::Nccl(clique)),
            Err(why) if is_required => {
                Err(Error::input(format_args!("NCCL cannot be used: {why}")))
            }
            Err(why) => Ok(Self::Fallback(why)),
        })
    }

    /// For the replicas of a model that is trained. All ranks call this together.
    pub fn for_training(placement: &Placement, machine: &Machine) -> Result<Self> {
        let Placement { job, parallel, mesh, own_gpu, .. } = placement;
        let obstacles = [
            (parallel.updates != Updates::Synchronous, "the updates are asynchronous"),
            (parallel.owner.is_some(), "one place owns all parameters"),
            (job.servers() > 0, "servers own the parameters"),
            (
                parallel.wire != Wire::F32 || parallel.two_bit.is_some(),
                "the gradients are compressed",
            ),
        ];
        let wish = Wish {
            nccl: machine.gpu.nccl,
            obstacle: obstacles.into_iter().find_map(|(holds, what)| holds.then_some(what)),
            group: mesh.group(Axis::Replicas),
            device: own_gpu.unwrap_or_default(),
        };
        Self::choose(job, wish)
    }

    /// For a step that is wired by hand, on its first GPU. All ranks call this together.
    pub fn for_replicas(step: &Graph, machine: &Machine) -> Result<Self> {
        let device = first_gpu(step, |_| true).unwrap_or_default();
        let group = Mesh::of_replicas(&machine.job).group(Axis::All);
        Self::choose(&machine.job, Wish { nccl: machine.gpu.nccl, obstacle: None, group, device })
    }

    /// The same for this rank's part of a step that lies across ranks, if that has collectives.
    pub fn for_part(part: &Graph, machine: &Machine) -> Result<Self> {
        let has_collectives = part.ops().any(|op| is_collective(&part[op].op));
        if machine.job.any(has_collectives)? {
            Self::for_replicas(part, machine)
        } else {
            Ok(Self::Messages)
        }
    }

    pub fn clique(&self) -> Option<&Clique> {
        if let Self::Nccl(clique) = self { Some(clique) } else { None }
    }

    /// What training says of it.
    pub fn notice(&self) -> Option<String> {
        match self {
            Self::Messages => None,
            Self::Fallback(why) => {
                Some(format!("gradients pass through the host, and not through NCCL: {why}"))
            }
            Self::Nccl(_) => Some("NCCL takes the gradients from GPU to GPU".into()),
        }
    }
}

/// The GPU of the first blob that is on one, among the ranks that pass the test.
pub fn first_gpu(graph: &Graph, is_wanted: impl Fn(Rank) -> bool) -> Option<Device> {
    let mut places = graph.blobs().map(|blob| graph[blob].place);
    places.find(|place| is_wanted(place.rank) && is_gpu(place.device)).map(|place| place.device)
}
