//! The ranks of a job as a table of replicas and stages.

use purine_compile::collective::Group;
use purine_core::{Error, Rank, Result, Setting};

use crate::Job;

/// Each replica has neighbouring ranks, one for each stage of its pipeline. Plain data parallelism
/// has one stage, and a plain pipeline one replica. The ranks in a model's places are stages.
#[derive(Clone, Copy, Debug)]
pub struct Mesh {
    pub replicas: usize,
    pub stages: usize,
    me: Rank,
}

/// The ranks that take part in a collective with this one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Axis {
    /// Those with the same stage. They have the same weights, and other samples.
    #[default]
    Replicas,
    /// Those of the same replica. They have the same samples, and other weights.
    Stages,
    All,
}

impl Mesh {
    /// Every rank is a replica.
    pub fn of_replicas(job: &Job) -> Self {
        Self { replicas: job.size(), stages: 1, me: job.me() }
    }

    /// Every rank is a stage.
    pub fn of_stages(job: &Job) -> Self {
        Self { replicas: 1, stages: job.size(), me: job.me() }
    }

    /// The mesh for a model whose layers lie on so many ranks, with as many replicas as were asked for.
    pub fn new(job: &Job, stages: usize, replicas: Option<usize>) -> Result<Self> {
        match replicas {
            None if stages == 1 => Ok(Self::of_replicas(job)),
            None => Ok(Self::of_stages(job)),
            Some(replicas) if replicas.checked_mul(stages) == Some(job.size()) => {
                Ok(Self { replicas, stages, me: job.me() })
            }
            Some(replicas) => Err(misfit(job.size(), stages, replicas)),
        }
    }

    /// This rank's replica.
    pub fn replica(&self) -> usize {
        self.me.0 as usize / self.stages
    }

    /// This rank's stage.
    pub fn stage(&self) -> Rank {
        self.stage_of(self.me)
    }

    pub fn stage_of(&self, rank: Rank) -> Rank {
        Rank(rank.0 % self.stages as u32)
    }

    /// The rank that has a stage of a replica.
    pub fn rank(&self, replica: usize, stage: Rank) -> Rank {
        Rank((replica * self.stages) as u32 + stage.0)
    }

    /// The rank that has the first stage of another's replica.
    pub fn first_of(&self, rank: Rank) -> Rank {
        Rank(rank.0 - self.stage_of(rank).0)
    }

    /// The mesh as another stage of this replica sees it.
    pub fn at_stage(&self, stage: Rank) -> Self {
        Self { me: self.rank(self.replica(), stage), ..*self }
    }

    pub fn group(&self, axis: Axis) -> Group {
        let stage = |stage| self.rank(self.replica(), Rank(stage as u32));
        let ranks = match axis {
            Axis::Replicas => (0..self.replicas).map(|it| self.rank(it, self.stage())).collect(),
            Axis::Stages => (0..self.stages).map(stage).collect(),
            Axis::All => (0..(self.replicas * self.stages) as u32).map(Rank).collect(),
        };
        Group { ranks, me: self.me }
    }
}

fn misfit(ranks: usize, stages: usize, replicas: usize) -> Error {
    let model = match stages {
        1 => "a model that lies on one rank".into(),
        _ => format!("a pipeline of {stages} ranks"),
    };
    let needed = replicas.saturating_mul(stages);
    let error = Error::input(format_args!(
        "for {replicas} × {model}, the job must have {needed} ranks, but it has {ranks}"
    ));
    if ranks.is_multiple_of(stages) {
        let advice = format!("To use them all, set {{}} to {}", ranks / stages);
        return error.hint(advice, [Setting::named("replicas")]);
    }
    error.followed_by(format_args!(", which is no multiple of {stages}"))
}
