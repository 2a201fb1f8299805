//! The options that spread a run over devices and ranks, and this process's life in a job.

use std::{
    ops::RangeInclusive,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{RecvTimeoutError, channel},
    },
    thread,
    time::{Duration, Instant},
};

use clap::{Args, ValueEnum};
use purine::{Error, Job, JobOptions, Parallel, Place, Result, Transport, Updates, Wire, Worker};

use crate::log;

/// How long a rank may go on, unaware, after its job has failed. It may be loading data, say.
const GRACE: Duration = Duration::from_secs(5);
const PARALLELISM: &str = "Parallelism";
const NETWORK: &str = "Network";

#[derive(Args)]
pub struct Cluster {
    /// Triples of rank, device and batch size; devices from 0 are GPUs, and -1, -2, … are CPUs
    #[arg(long, value_name = "FILE", help_heading = PARALLELISM, conflicts_with_all = ["batch_size", "devices"])]
    pub parallel_config: Option<PathBuf>,
    /// Run the config's GPU n on cpu:n
    #[arg(long, help_heading = PARALLELISM, requires = "parallel_config")]
    gpus_as_cpus: bool,
    /// Measure each device, and divide the global batch to match
    #[arg(long, help_heading = PARALLELISM)]
    balance: bool,
    /// How the ranks share updates; MXNet's other names work too
    #[arg(long, value_name = "NAME", help_heading = PARALLELISM, ignore_case = true, default_value = "allreduce")]
    kv_store: Store,
    /// With dist_async: the most steps that a rank may be ahead of the slowest
    #[arg(long, value_name = "STEPS", help_heading = PARALLELISM)]
    staleness: Option<u64>,
    /// Sum the gradients and update all weights at this one place, such as 0/cpu:0
    #[arg(long, value_name = "PLACE", help_heading = PARALLELISM)]
    owner: Option<Place>,
    /// Move a layer, and those after it, to a place, as in nin2=1/cpu:0; may be repeated
    #[arg(long, value_name = "LAYER=PLACE", help_heading = PARALLELISM, value_delimiter = ',', value_parser = placed_layer)]
    place: Vec<(String, Place)>,
    /// Run N copies of the pipeline that --place makes, in a job with N times its ranks
    #[arg(long, value_name = "N", help_heading = PARALLELISM)]
    replicas: Option<usize>,
    /// Cut each device's batch into N parts: to save memory, or with --place to form a pipeline
    #[arg(long, value_name = "N", help_heading = PARALLELISM, alias = "accumulate", default_value_t = 1)]
    micro_batches: usize,
    /// Save memory by computing most activations again in the backward pass
    #[arg(long, help_heading = PARALLELISM)]
    recompute: bool,
    /// Keep only a share of the weights, gradients and optimiser state on each rank
    #[arg(long, help_heading = PARALLELISM)]
    pub shard: bool,
    /// Let batch norm see the global batch, and not only its own replica's samples
    #[arg(long, help_heading = PARALLELISM)]
    sync_bn: bool,
    /// Open the data on rank 0 alone, which sends the others their samples
    #[arg(long, value_name = "0", help_heading = PARALLELISM, value_parser = ["0"], hide_possible_values = true)]
    pub data_on: Option<String>,

    /// Send gradients and weights as f32, f16 or bf16
    #[arg(long, value_name = "TYPE", help_heading = NETWORK, default_value = "f32")]
    wire_dtype: Wire,
    /// Compress gradients
    #[arg(long, value_name = "TYPE", help_heading = NETWORK, default_value = "none")]
    gc_type: Compression,
    /// What a 2-bit gradient stands for, as a sum over the batch [default: 0.5]
    #[arg(long, value_name = "T", help_heading = NETWORK)]
    gc_threshold: Option<f32>,
    /// auto, mpi or tcp; auto is MPI under mpirun, and TCP under any other launcher
    #[arg(long, value_name = "NAME", help_heading = NETWORK, default_value = "auto")]
    transport: Transport,
    /// How long a rank may be missing or silent, though not how long it may be slow
    #[arg(long, value_name = "SECONDS", help_heading = NETWORK, default_value = "60", value_parser = seconds)]
    timeout: Duration,
    /// The network interface for TCP [default: the one that leads to rank 0]
    #[arg(long, value_name = "NAME", help_heading = NETWORK)]
    interface: Option<String>,
    /// The ports that TCP may listen on [default: any]
    #[arg(long, value_name = "A-B", help_heading = NETWORK, value_parser = ports)]
    ports: Option<RangeInclusive<u16>>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Store {
    Allreduce,
    #[value(aliases = ["dist", "dist_device_sync", "dist_sync_device"])]
    DistSync,
    #[value(alias = "dist_async_device")]
    DistAsync,
    Nccl,
    #[value(alias = "device")]
    Local,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Compression {
    None,
    #[value(name = "2bit")]
    TwoBit,
}

fn placed_layer(text: &str) -> Result<(String, Place)> {
    let wrong = || Error::input("write it as LAYER=PLACE, such as nin2=1/cpu:0");
    let (layer, place) = text.rsplit_once('=').ok_or_else(wrong)?;
    Ok((layer.trim().into(), place.parse()?))
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give from 0.01 to 1000000000 seconds")
}

pub fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|port| port.trim().parse()) {
        [Ok(first), Ok(last)] => Ok(first..=last),
        _ => Err("give a range such as 29600-29700"),
    }
}

impl Cluster {
    /// Joins the launcher's job, if there is one. From then on only rank 0 says anything but errors.
    pub fn join(&self) -> Result<Job> {
        if self.staleness.is_some() && self.kv_store != Store::DistAsync {
            return Err(Error::input("--staleness needs --kv-store dist_async"));
        }
        let mut options = JobOptions::default();
        (options.transport, options.timeout) = (self.transport, self.timeout);
        (options.interface, options.ports) = (self.interface.clone(), self.ports.clone());
        options.notice = Some(Arc::new(|text| log::say_on_any_rank(&format!("note: {text}"))));
        let job = Job::join(&options)?;
        log::set_silent(job.rank() > 0);
        Ok(job)
    }

    /// A flag that names ranks, and so ties the job to its size.
    pub fn flag_with_ranks(&self) -> Option<&'static str> {
        let flags = [
            (self.parallel_config.is_some(), "--parallel-config"),
            (!self.place.is_empty(), "--place"),
            (self.replicas.is_some(), "--replicas"),
            (self.owner.is_some_and(|owner| owner.rank.0 > 0), "--owner"),
        ];
        flags.into_iter().find_map(|(is_given, flag)| is_given.then_some(flag))
    }

    /// Whether the ranks must use NCCL.
    pub fn requires_nccl(&self) -> bool {
        self.kv_store == Store::Nccl
    }

    /// What the flags ask for. All ranks call this together.
    pub fn parallel(&self, job: &Job) -> Result<Parallel> {
        job.agree(match self.kv_store == Store::Local && job.size() > 1 {
            true => Err(Error::input(format_args!(
                "this --kv-store is for one process, but the job has {}. Use dist_sync",
                job.size()
            ))),
            false => Ok(()),
        })?;
        let mut parallel = Parallel::default();
        if job.broadcast(|| Ok(self.parallel_config.is_some()))? {
            let path = self.parallel_config.clone().unwrap_or_default();
            parallel.workers = Worker::read_config(path, job, self.gpus_as_cpus)?;
        }
        if self.kv_store == Store::DistAsync {
            parallel.updates = Updates::Asynchronous { staleness: self.staleness };
        }
        match (self.gc_type, self.gc_threshold) {
            (Compression::TwoBit, threshold) => parallel.two_bit = threshold.or(Some(0.5)),
            (_, Some(_)) => log::say("note: --gc-threshold does nothing without --gc-type 2bit"),
            (_, None) => {}
        }
        (parallel.balance, parallel.owner) = (self.balance, self.owner);
        (parallel.places, parallel.micro_batches) = (self.place.clone(), self.micro_batches);
        (parallel.sync_batch_norm, parallel.wire) = (self.sync_bn, self.wire_dtype);
        parallel.replicas = self.replicas;
        parallel.recompute = self.recompute;
        parallel.shard = self.shard;
        Ok(parallel)
    }
}

/// Runs `work`, but ends the process if the job fails and `work` does not notice.
pub fn supervised<T>(job: &Job, work: impl FnOnce() -> T) -> T {
    if job.size() == 1 {
        return work();
    }
    let (working, done) = channel::<()>();
    let watch = move || {
        let mut failed_at = None;
        while done.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout) {
            if let Some(cause) = job.failure()
                && failed_at.get_or_insert_with(Instant::now).elapsed() >= GRACE
            {
                std::process::exit(crate::report(&cause).into());
            }
        }
    };
    thread::scope(|scope| {
        let _watcher = thread::Builder::new().spawn_scoped(scope, watch);
        let _working = working;
        work()
    })
}
