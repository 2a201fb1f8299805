//! This process's part in a job of several.

mod collective;
mod mailbox;
mod nccl;
mod serving;

use std::{
    fmt,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
};

use mailbox::Mailbox;
use nccl::Communicators;
use purine_core::{Error, Hint, Rank, Result, Setting, ensure};
pub use purine_net::{Choice as Transport, Options as JobOptions};
use purine_net::{Incoming, Outgoing, Remedy, Tag, Traffic};
use serde_json::{Value, json};
use serving::{Calls, Serving};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// The processes that train one model or run one graph together. The default is this one alone.
///
/// Give it to [`Model::set_job`](crate::Model::set_job) or [`Graph::job`](crate::Graph::job). Every
/// rank must then make the same calls in the same order, one at a time, and end with
/// [`finish`](Self::finish). A rank that drops its last handle without that fails the job.
///
/// ```
/// use purine::{Data, Fit, Job, JobOptions, Model};
///
/// let job = Job::join(&JobOptions::default())?;
/// if !job.is_worker() {
///     return job.serve();
/// }
/// let mut model = Model::zoo("mlp", &[1, 28, 28], 10)?;
/// model.set_job(&job);
/// model.fit(&Data::sample()?, Fit::new().steps(10))?;
/// job.finish()?;
/// # Ok::<(), purine::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Job {
    member: Option<Arc<Member>>,
    serving: Option<Arc<Serving>>,
    /// `None` unless each rank is a process of its own.
    communicators: Option<Arc<Communicators>>,
    /// The number of other workers.
    peers: usize,
}

struct Member {
    /// `None` for a process alone, which sends messages only to itself.
    net: Option<purine_net::Job>,
    /// How many ranks run on this one's cores.
    neighbours: usize,
    mailbox: Mailbox,
    /// The error that every rank has returned from the last collective call, which leaves them in step.
    agreed: Mutex<Option<Error>>,
    calls: Mutex<Calls>,
}

impl Member {
    fn agreed(&self) -> MutexGuard<'_, Option<Error>> {
        self.agreed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn from_net(error: purine_net::Error) -> Error {
    let hint = error.remedy().map(|remedy| match remedy {
        Remedy::MpiLauncher => {
            Hint::new("Start it with mpirun, or use {}", [Setting::to("transport", "tcp")])
        }
        Remedy::DefaultTransport => Hint::new("Leave {} out", [Setting::named("transport")]),
        Remedy::OtherNetwork => Hint::new(
            "Choose another network with {}, or open {}",
            [Setting::named("interface"), Setting::named("ports")],
        ),
        Remedy::OtherPort => Hint::new(
            "If another job is there, choose another MASTER_PORT, or other {}",
            [Setting::named("ports")],
        ),
    });
    let error = if error.is_usage() { Error::input(error) } else { Error::failed(error) };
    hint.into_iter().fold(error, Error::with_hint)
}

impl Job {
    /// Joins the job that this process was launched in, by `mpirun`, torchrun, `srun` or MXNet's
    /// launcher, and waits for all its ranks. Without a launcher, the job is this process alone.
    pub fn join(options: &JobOptions) -> Result<Self> {
        let Some(net) = purine_net::Job::join(options).map_err(from_net)? else {
            return Ok(Self::default());
        };
        let job = Self::greet(net)?;
        Ok(Self { communicators: Some(Communicators::new(&job, options.timeout)), ..job })
    }

    /// The name and the value of a variable for the processes that a rank starts. They inherit the
    /// launcher's variables, and with this one [`join`](Self::join) leaves them alone all the same.
    pub fn variable_for_children() -> (&'static str, String) {
        purine_net::Job::variable_for_children()
    }

    /// All the ranks of a job over TCP, in this process, to be given to a thread each. This is for
    /// trying a distributed program out.
    pub fn loopback(ranks: usize) -> Result<Vec<Self>> {
        Self::loopback_with_servers(ranks, 0)
    }

    /// As [`loopback`](Self::loopback), with servers after the workers.
    pub fn loopback_with_servers(workers: usize, servers: usize) -> Result<Vec<Self>> {
        let all = purine_net::Job::loopback_with_servers(workers, servers, &JobOptions::default());
        Ok(all.map_err(from_net)?.into_iter().map(|net| Self::around(Some(net), workers)).collect())
    }

    fn around(net: Option<purine_net::Job>, neighbours: usize) -> Self {
        let (mailbox, agreed, calls) = Default::default();
        let peers = net.as_ref().map_or(0, |net| net.size() - 1);
        let member = Some(Arc::new(Member { net, neighbours, mailbox, agreed, calls }));
        let job = Self { member, serving: None, communicators: None, peers };
        Self { serving: Some(Serving::new(&job)), ..job }
    }

    /// This job, or for a process alone one in which it can send messages to itself.
    pub(crate) fn with_mailbox(&self) -> Self {
        if self.member.is_some() { self.clone() } else { Self::around(None, 1) }
    }

    /// Rank 0 of a job that is not there. A step can be planned for it, but not run.
    pub(crate) fn imagined(size: usize) -> Self {
        Self { peers: size - 1, ..Self::default() }
    }

    /// Every release must begin with this exchange, so that any two can tell that they differ.
    fn greet(net: purine_net::Job) -> Result<Self> {
        if net.role() != purine_net::Role::Worker {
            return Ok(Self::around(Some(net), 1));
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores = status.lines().find(|line| line.starts_with("Cpus_allowed_list"));
        let mine = json!({"version": VERSION, "host": net.host(net.rank()), "cores": cores});
        let all = net.all_gather(mine.to_string().into_bytes()).map_err(from_net)?;
        let all: Vec<Value> =
            all.iter().map(|bytes| serde_json::from_slice(bytes).unwrap_or_default()).collect();
        let version = |rank: usize| all[rank]["version"].as_str().unwrap_or("of an unknown kind");
        for rank in 1..all.len() {
            if version(rank) != version(0) {
                let _ = net.finish();
            }
            ensure!(
                version(rank) == version(0),
                "rank {rank} ({}) runs Purine {}, but rank 0 ({}) runs {}. Give all the same version",
                net.host(rank),
                version(rank),
                net.host(0),
                version(0)
            );
        }
        // A launcher that pins ranks has divided the cores already.
        let neighbours = all.iter().filter(|other| **other == mine).count().min(net.local_size());
        Ok(Self::around(Some(net), neighbours))
    }

    fn net(&self) -> Option<&purine_net::Job> {
        self.member.as_ref()?.net.as_ref()
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.net().map_or(0, purine_net::Job::rank)
    }

    /// The number of workers.
    pub fn size(&self) -> usize {
        self.peers + 1
    }

    /// This process's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.net().map_or(0, purine_net::Job::local_rank)
    }

    /// The number of processes on this machine.
    pub fn local_size(&self) -> usize {
        self.net().map_or(1, purine_net::Job::local_size)
    }

    /// `"tcp"` or `"mpi"`, or `None` for a process alone.
    pub fn transport(&self) -> Option<&'static str> {
        self.net().map(purine_net::Job::transport)
    }

    /// Ends the job on every rank with this cause, unless they all have returned it already.
    pub fn fail(&self, cause: &Error) {
        let Some(member) = &self.member else { return };
        let is_known = member.agreed().as_ref().is_some_and(|known| known.cause() == cause.cause());
        if !is_known {
            // The settings to change are this rank's, and it names them itself.
            self.abort(&cause.spelled(|_| None));
        }
    }

    fn abort(&self, cause: &str) {
        self.net().inspect(|net| net.abort(cause));
        self.close_mailbox(cause);
    }

    /// Completes every message to this rank itself with the job's failure, or else with `cause`.
    fn close_mailbox(&self, cause: &str) {
        let failure = self.net().and_then(purine_net::Job::failure);
        let failure = failure.unwrap_or_else(|| purine_net::Error::failed(cause));
        self.member.iter().for_each(|member| member.mailbox.close(Some(failure.clone())));
    }

    /// Why the job has failed, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.net()?.failure().map(from_net)
    }

    /// The last part of [`finish`](Self::finish), once the services have been left.
    pub(crate) fn disconnect(&self) -> Result<()> {
        let finished = self.net().map_or(Ok(()), |net| net.finish().map_err(from_net));
        self.communicators.iter().for_each(|communicators| communicators.close());
        finished
    }

    pub(crate) fn me(&self) -> Rank {
        Rank(self.rank() as u32)
    }

    pub(crate) fn ranks(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        (0..self.size() as u32).map(Rank)
    }

    /// A rank as messages call it: `rank 2 (node-b)`.
    pub(crate) fn name(&self, rank: usize) -> String {
        self.net().map_or_else(|| format!("rank {rank}"), |net| net.name(rank))
    }

    /// This rank's share of the cores that it may run on.
    pub(crate) fn cores(&self) -> usize {
        (*CORES / self.member.as_ref().map_or(1, |member| member.neighbours.max(1))).max(1)
    }

    pub(crate) fn traffic(&self) -> Traffic {
        self.net().map(purine_net::Job::traffic).unwrap_or_default()
    }

    fn member(&self) -> &Member {
        self.member.as_ref().expect("only the graph of a job of several ranks has messages")
    }

    /// Queues a message for any rank, even this one.
    pub(crate) fn send(&self, to: Rank, tag: Tag, priority: u64, message: Box<dyn Outgoing>) {
        match self.net().filter(|_| to != self.me()) {
            Some(net) => net.send(to.0 as usize, tag, priority, message),
            None => self.member().mailbox.send(tag, message),
        }
    }

    /// Posts room for a message from any rank, even this one.
    pub(crate) fn receive(&self, from: Rank, tag: Tag, message: Box<dyn Incoming>) {
        match self.net().filter(|_| from != self.me()) {
            Some(net) => net.receive(from.0 as usize, tag, message),
            None => self.member().mailbox.receive(tag, message),
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())
    }
}
