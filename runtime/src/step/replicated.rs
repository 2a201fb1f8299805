//! A step that every rank of a job runs on samples of its own, as one process would on them all.
//!
//! Before each run the ranks tell each other what they were fed. Each then knows where its samples lie
//! in the whole batch, and a mistake on one is an error on all.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crc::{CRC_32_ISCSI, Crc};
use purine_compile::collective::nccl::{self, Clique};
use purine_core::{Error, Graph, Result, Sizes, Tensor, bail, ensure, file::Tensors};
use serde::{Deserialize, Serialize};

use super::{
    inputs::{Feeds, Inputs, batch_size, fed_to},
    outputs_of, sizes,
};
use crate::{Job, batch_norm::BatchNorms, executor::Executor, machine::Machine, store::Store};

/// The most divisions of the batch whose plans are kept. Each has memory of its own.
const MAX_DIVISIONS: usize = 4;
const CHECKSUM: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// Gives this rank's replica of a step in which each rank has so many samples.
pub type Replicate = fn(&Graph, &Job, &[usize]) -> Result<Graph>;

/// The version that each state of a graph had when it was last known to be the same on all ranks.
#[derive(Clone, Default)]
pub struct SharedVersions(Arc<Mutex<HashMap<String, u64>>>);

impl SharedVersions {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Replicated {
    /// The number by which all ranks know it.
    number: u64,
    /// As one process would run it.
    graph: Graph,
    inputs: Inputs,
    replicate: Replicate,
    /// If NCCL carries its collectives.
    clique: Option<Clique>,
    /// For each rank's number of samples. The most recently used is last, on all ranks alike.
    executors: Vec<(Vec<usize>, Executor)>,
    /// Those that it trains, until a batch has given them enough values.
    unfed_batch_norms: BatchNorms,
    versions: SharedVersions,
    machine: Arc<Machine>,
    store: Arc<Store>,
    seed: u64,
}

/// What a rank tells the others before a run.
#[derive(Clone, Serialize, Deserialize)]
struct Call {
    step: u64,
    samples: Option<usize>,
    /// Of the inputs that have no batch dimension.
    fingerprints: Vec<Fingerprint>,
    /// The states that something other than a replicated step may have changed.
    changed: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Fingerprint {
    input: String,
    /// They differ between ranks only by named sizes, and then the values cannot be compared.
    dims: Vec<usize>,
    checksum: u32,
}

/// What this rank was fed.
struct Fed {
    tensors: Tensors,
    sizes: Sizes,
    call: Call,
}

impl Replicated {
    /// `step` is the pruned part of `whole` that it runs.
    pub fn new(
        whole: &Graph,
        step: Graph,
        replicate: Replicate,
        (machine, store): (&Arc<Machine>, &Arc<Store>),
        seed: u64,
    ) -> Result<Self> {
        // What cannot be replicated is refused now, and not at the first run.
        replicate(&step, &machine.job, &vec![1; machine.job.size()])?;
        Ok(Self {
            number: 0,
            inputs: Inputs::new(whole, &step)?,
            graph: step,
            replicate,
            clique: None,
            executors: Vec::new(),
            unfed_batch_norms: BatchNorms::default(),
            versions: SharedVersions::default(),
            machine: machine.clone(),
            store: store.clone(),
            seed,
        })
    }

    /// Makes it the step that all ranks know by `number`, among those that keep these versions.
    pub fn shared_as(self, number: u64, versions: &SharedVersions) -> Self {
        Self { number, versions: versions.clone(), ..self }
    }

    /// Has NCCL carry its collectives, if a clique is given.
    pub fn with_clique(self, clique: Option<Clique>) -> Self {
        Self { clique, ..self }
    }

    /// Makes it refuse a first batch that gives one of these a single value in each channel.
    pub fn with_batch_norms(self, unfed_batch_norms: BatchNorms) -> Self {
        Self { unfed_batch_norms, ..self }
    }

    pub fn run(&mut self, feeds: Feeds) -> Result<Tensors> {
        let job = self.machine.job.clone();
        job.together(|| {
            let fed = self.read(feeds);
            let calls = job.all_gather(&fed.as_ref().ok().map(|fed| fed.call.clone()))?;
            let Some(calls) = calls.into_iter().collect::<Option<Vec<Call>>>() else {
                job.agree(fed)?;
                bail!("the ranks are out of step: all must make the same calls in the same order");
            };
            let Fed { tensors, sizes, .. } = fed?;
            let batches = self.compare(&calls).map_err(|error| job.agreed(error))?;
            self.select(&batches, &sizes)?;
            self.take_from_rank_0(&calls)?;
            let outputs = self.run_on(&tensors, batches.iter().sum())?;
            let versions = self.current_versions()?;
            self.versions.lock().extend(versions);
            Ok(outputs)
        })
    }

    fn read(&self, feeds: Feeds) -> Result<Fed> {
        self.inputs.check_names(feeds)?;
        let sizes = self.read_sizes(feeds)?;
        let mut tensors = Tensors::new();
        let mut samples = None;
        let mut fingerprints = Vec::new();
        for (name, blob) in self.graph.inputs() {
            let ty = &self.graph[blob].ty;
            let tensor = fed_to(name, &ty.with_shape(ty.shape.at(&sizes)?), feeds, &mut samples)?;
            if !ty.shape.has_batch() {
                let checksum = CHECKSUM.checksum(tensor.bytes());
                fingerprints.push(Fingerprint {
                    input: name.into(),
                    dims: tensor.dims().into(),
                    checksum,
                });
            }
            tensors.insert(name.into(), tensor);
        }
        let mut changed = self.current_versions()?;
        let shared = self.versions.lock();
        changed.retain(|(name, version)| shared.get(name) != Some(version));
        let changed = changed.into_iter().map(|(name, _)| name).collect();
        Ok(Fed { tensors, sizes, call: Call { step: self.number, samples, fingerprints, changed } })
    }

    /// The named sizes. A rank without samples has them too, as if it had one.
    fn read_sizes(&self, feeds: Feeds) -> Result<Sizes> {
        let mut stand_ins = HashMap::new();
        for (name, tensor) in feeds.iter().filter(|(_, tensor)| tensor.is_empty()) {
            let dims: Vec<usize> = tensor.dims().iter().map(|&size| size.max(1)).collect();
            stand_ins.insert(name, Tensor::zeros(tensor.dtype(), &dims)?);
        }
        let filled = feeds.iter().map(|(name, own)| (*name, stand_ins.get(name).unwrap_or(own)));
        let mut sizes = self.inputs.read_sizes(&filled.collect::<Vec<_>>())?;
        sizes.remove(sizes::BATCH);
        Ok(sizes)
    }

    /// Those of the step's states, each of which has a value from then on.
    fn current_versions(&self) -> Result<Vec<(String, u64)>> {
        let mut versions = Vec::new();
        for (state, blob) in self.graph.states() {
            let entry = self.store.bind(state, &self.graph[blob].ty, self.seed)?;
            versions.push((state.name.clone(), entry.version()));
        }
        Ok(versions)
    }

    /// Each rank's number of samples, if the calls fit together.
    fn compare(&self, calls: &[Call]) -> Result<Vec<usize>> {
        let first = &calls[0];
        let is_one_step = calls.iter().all(|call| call.step == first.step);
        ensure!(is_one_step, "the ranks are running different steps");
        for (rank, call) in calls.iter().enumerate() {
            for (own, expected) in call.fingerprints.iter().zip(&first.fingerprints) {
                if own.dims == expected.dims && own.checksum != expected.checksum {
                    return Err(fed_differently(&own.input, &self.machine.job.name(rank)));
                }
            }
        }
        let batches = calls.iter().map(|call| batch_size(&self.graph, call.samples));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        ensure!(batches.iter().any(|&batch| batch > 0), "no rank is fed any samples");
        Ok(batches)
    }

    /// Makes the last executor the one for these batches, with its plan for these sizes.
    fn select(&mut self, batches: &[usize], sizes: &Sizes) -> Result<()> {
        let job = &self.machine.job;
        let total = batches.iter().sum();
        let Some(known) = self.executors.iter().position(|(other, _)| other == batches) else {
            let executor = job.agree(self.plan(batches, sizes))?;
            job.compare_launches(self.clique.as_ref(), executor.graph())?;
            self.unfed_batch_norms = BatchNorms::default();
            if self.executors.len() == MAX_DIVISIONS {
                self.executors.remove(0);
            }
            self.executors.push((batches.into(), executor));
            return Ok(());
        };
        self.executors[known..].rotate_left(1);
        match self.executors.last_mut() {
            Some((_, executor)) if self.inputs.have_named_sizes() => {
                job.agree(executor.select(sizes, total))
            }
            _ => Ok(()),
        }
    }

    fn plan(&self, batches: &[usize], sizes: &Sizes) -> Result<Executor> {
        let total = batches.iter().sum();
        self.unfed_batch_norms.check(total, sizes)?;
        let replica = (self.replicate)(&self.graph, &self.machine.job, batches)?;
        let replica = nccl::lower(replica, self.clique.as_ref())?;
        let mut executor = Executor::of(replica, &self.machine, &self.store, self.seed)?;
        executor.select(sizes, total)?;
        Ok(executor)
    }

    /// Gives every rank rank 0's value of each state that may differ between them.
    fn take_from_rank_0(&self, calls: &[Call]) -> Result<()> {
        let job = &self.machine.job;
        let changed: BTreeSet<&str> =
            calls.iter().flat_map(|call| &call.changed).map(String::as_str).collect();
        if changed.is_empty() {
            return Ok(());
        }
        let values = self.store.get(|name| job.rank() == 0 && changed.contains(name))?;
        self.store.set(&job.broadcast_tensors(values)?)
    }

    fn run_on(&mut self, tensors: &Tensors, batch: usize) -> Result<Tensors> {
        let (_, executor) = self.executors.last_mut().expect("one has been selected");
        let feeds: Vec<&[u8]> =
            executor.graph().inputs().map(|(name, _)| tensors[name].bytes()).collect();
        let mut run = executor.start();
        // The inputs of a rank without samples have room for one, which nothing reads.
        run.submit(batch, |index, input| input[..feeds[index].len()].copy_from_slice(feeds[index]));
        outputs_of(&mut run, batch)
    }
}

fn fed_differently(input: &str, rank: &str) -> Error {
    Error::input(format_args!(
        "the input `{input}` has no batch dimension, so all ranks must feed it the same values, \
         but {rank} and rank 0 differ. If it holds samples, make their dimension the batch"
    ))
}
