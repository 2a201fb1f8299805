//! Starts NCCL between the GPUs of a job's ranks, and ends it with the job.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc::channel},
    thread,
    time::{Duration, Instant},
};

use purine_compile::collective::{
    Group,
    nccl::{Clique, outline},
};
use purine_core::{Device, Error, Graph, Result, Setting, bail, ensure};
use purine_cuda::{
    Gpu,
    nccl::{self, Communicator, Membership, UniqueId},
};
use serde::{Deserialize, Serialize};

use super::Job;
use crate::gpu;

/// How often the ranks tell each other how far they have got with connecting.
const ROUND: Duration = Duration::from_millis(50);
/// How long an error of NCCL's waits for the job's own transport to name a rank.
const NAMING: Duration = Duration::from_secs(2);

/// The communicators of a rank that is a process of its own.
pub struct Communicators {
    /// A handle without these, which their threads may hold.
    job: Job,
    /// How long connecting may take.
    timeout: Duration,
    /// Every outcome is kept, so that a failure is waited for only once.
    attempts: Mutex<HashMap<Vec<Offer>, Result<Arc<Communicator>>>>,
}

/// What a rank brings.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Offer {
    /// The first member of its group.
    leader: u32,
    gpu: [u8; 16],
    version: i32,
}

impl Communicators {
    pub fn new(job: &Job, timeout: Duration) -> Arc<Self> {
        let job = Job { serving: None, ..job.clone() };
        Arc::new(Self { job, timeout, attempts: Mutex::default() })
    }

    fn attempts(&self) -> MutexGuard<'_, HashMap<Vec<Offer>, Result<Arc<Communicator>>>> {
        self.attempts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends them all. No rank may have a collective left to finish.
    pub fn close(&self) {
        self.attempts().values().flatten().for_each(|communicator| communicator.close());
    }

    fn connect(&self, group: &Group, device: Device) -> Result<Arc<Communicator>> {
        let job = &self.job;
        let (gpu, offer) = job.agree(offer(group, device))?;
        let offers = job.all_gather(&offer)?;
        self.check(&offers)?;
        let mut attempts = self.attempts();
        attempts.entry(offers).or_insert_with(|| self.start(group, gpu)).clone()
    }

    fn check(&self, offers: &[Offer]) -> Result<()> {
        let mut users = HashMap::new();
        for (rank, offer) in offers.iter().enumerate() {
            let name = self.job.name(rank);
            if let Some(other) = users.insert((offer.leader, offer.gpu), rank) {
                bail!("{} and {name} share a GPU", self.job.name(other));
            }
            ensure!(offer.version == offers[0].version, "{name} has another NCCL than rank 0");
        }
        Ok(())
    }

    fn start(&self, group: &Group, gpu: &'static Gpu) -> Result<Arc<Communicator>> {
        let job = &self.job;
        let leader = group.ranks[0];
        let own_id = (leader == group.me).then(UniqueId::new).transpose();
        let own_id = job.agree(own_id.map_err(Error::from))?;
        let ids = job.all_gather(&own_id.map(|id| id.0.to_vec()))?;
        let join = || {
            let id = ids[leader.0 as usize].as_deref().and_then(|bytes| bytes.try_into().ok());
            let id = UniqueId(id.ok_or_else(|| Error::failed("NCCL's id did not arrive whole"))?);
            let rank = group.ranks.iter().take_while(|&&rank| rank != group.me).count();
            let membership = Membership { id, gpu, rank, size: group.ranks.len() };
            let watched = job.clone();
            Ok(Communicator::new(membership, move || Some(watched.failure()?.to_string()))?)
        };
        let communicator = job.agree(join())?;
        thread::scope(|scope| {
            let (sender, receiver) = channel();
            let connecting = &communicator;
            scope.spawn(move || sender.send(connecting.connect().map_err(Error::from)));
            let all = self.wait_for_all(|| receiver.recv_timeout(ROUND).ok());
            all.inspect_err(|error| communicator.abort(error.cause()))
        })?;
        Ok(Arc::new(communicator))
    }

    /// Waits until every rank has had an outcome. NCCL does not tell a rank that another has failed
    /// to start, so they keep asking each other.
    fn wait_for_all(&self, poll: impl Fn() -> Option<Result<()>>) -> Result<()> {
        let start = Instant::now();
        let too_late = Error::failed(format_args!(
            "NCCL did not connect within {:?}. NCCL_SOCKET_IFNAME chooses its network, and \
             NCCL_DEBUG=INFO shows what it tries",
            self.timeout
        ));
        let mut outcome = None;
        loop {
            outcome = outcome.or_else(&poll);
            outcome = outcome.or((start.elapsed() > self.timeout).then(|| Err(too_late.clone())));
            self.job.agree(outcome.clone().unwrap_or(Ok(())))?;
            if !self.job.any(outcome.is_none())? {
                return Ok(());
            }
        }
    }
}

fn offer(group: &Group, device: Device) -> Result<(&'static Gpu, Offer)> {
    let gpu = gpu::of(device)?.ok_or_else(|| Error::input("the weights are on a CPU"))?;
    Ok((gpu, Offer { leader: group.ranks[0].0, gpu: gpu.uuid()?, version: nccl::version()? }))
}

impl Job {
    /// Connects this rank's device to those of its group. All ranks call this together. If it fails,
    /// it does on all, and the job can go on without NCCL.
    pub(crate) fn connect_nccl(&self, group: Group, device: Device) -> Result<Clique> {
        // They would share their streams, where each collective would wait for the other.
        let Some(communicators) = &self.communicators else {
            bail!("the ranks are in one process")
        };
        Ok(Clique { communicator: communicators.connect(&group, device)?, group })
    }

    /// Fails unless the members of each clique launch the same collectives in the same order. NCCL
    /// would hang, or mix their data up. All ranks call this together.
    pub(crate) fn compare_launches(&self, clique: Option<&Clique>, graph: &Graph) -> Result<()> {
        let Some(clique) = clique else { return Ok(()) };
        let launches = outline(graph);
        let leader = clique.group.ranks[0].0 as usize;
        let leaders =
            self.all_gather(&Some(&launches).filter(|_| self.rank() == leader).cloned())?;
        let compared = || {
            let name = self.name(leader);
            let are_alike = leaders[leader].as_ref() == Some(&launches);
            let refusal = Error::input(format_args!(
                "its collectives are not those of {name}, or come in another order, which NCCL \
                 cannot follow"
            ));
            if are_alike { Ok(()) } else { Err(refusal.hint("Try {}", [Setting::off("nccl")])) }
        };
        self.agree(compared())
    }

    /// NCCL may be the first to notice that a rank has died, but only the job can say which.
    pub(crate) fn explain_nccl(&self, error: Error) -> Error {
        let start = Instant::now();
        while self.failure().is_none() && start.elapsed() < NAMING {
            thread::sleep(ROUND);
        }
        self.failure().unwrap_or(error)
    }
}
