//! Finds the settings with which a step that has run out of memory would fit, by compiling it with each.

use std::{collections::BTreeSet, sync::Arc};

use memmap2::MmapMut;
use purine_compile::{Target, compile, cost::StepCost};
use purine_core::{DType, Error, ErrorKind, Graph, Hint, Rank, Result, Setting, Sizes, memory};
use purine_cuda::Gpu;
use purine_ops::optim::Optimizer;

use super::{Placement, distribute, is_sharded};
use crate::{executor::at_sizes, gpu, machine::Machine, plan::Plan, store::Store};

/// The part of a memory that a step may fill. The program, its data and validation need the rest.
const USABLE: f64 = 0.9;
/// Micro-batches are not tried if they would give a step more ops than this.
const MAX_OPS: usize = 1 << 15;
/// The sizes of job that may be named, for weights that need more ranks than there are.
const LARGER_JOBS: [usize; 8] = [2, 4, 8, 16, 32, 64, 128, 256];
/// How many of those are tried, from the first that has a chance.
const JOBS_TRIED: usize = 3;
/// A replica holds at most so many values for each weight: itself, its owner's copy, its gradient,
/// that from another rank, two moments and an average.
const COPIES_OF_WEIGHTS: f64 = 7.0;

/// A step as [`Bound::new`](super::Bound::new) is given it, with settings that can be changed.
#[derive(Clone)]
pub struct Trial<'a> {
    graph: &'a Graph,
    optimizer: Option<&'a Optimizer>,
    /// The largest value of each named size.
    sizes: Sizes,
    placement: Placement,
    machine: Arc<Machine>,
    /// What the step that failed has left here, any other would use again.
    store: &'a Store,
}

/// A setting that saves memory and keeps the batch.
#[derive(Clone, Copy)]
enum Switch {
    Recompute,
    Shard,
    Bf16,
}

/// What a step asks of the memory that it fills the most.
#[derive(Clone, Copy)]
struct Demand {
    bytes: usize,
    /// Above one, the step does not fit.
    fullness: f64,
}

impl Switch {
    fn setting(self) -> Setting {
        match self {
            Self::Recompute => Setting::on("recompute"),
            Self::Shard => Setting::on("shard"),
            Self::Bf16 => Setting::to("dtype", "bf16"),
        }
    }
}

impl<'a> Trial<'a> {
    pub fn new(
        graph: &'a Graph,
        optimizer: Option<&'a Optimizer>,
        placement: &Placement,
        (machine, store): (&Arc<Machine>, &'a Arc<Store>),
        sizes: Sizes,
    ) -> Self {
        let placement = placement.clone();
        Self { graph, optimizer, sizes, placement, machine: machine.clone(), store }
    }

    /// Gives an error a hint for each way to make this step fit, if its size is the error's cause.
    pub fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Memory || self.fit().is_some() {
            return error;
        }
        let Ok(hints) = self.hints() else { return error };
        // The hints that it has are guesses.
        let bare = Error::new(ErrorKind::Memory, error.cause());
        let bare = error.places().iter().rev().fold(bare, Error::within);
        hints.into_iter().fold(bare, Error::with_hint)
    }

    fn hints(&self) -> Result<Vec<Hint>> {
        let switches = self.unused_switches();
        let mut hints: Vec<Hint> = switches.iter().filter_map(|&one| self.hint(&[one])).collect();
        if hints.is_empty() && switches.len() > 1 {
            hints.extend(self.hint(&switches));
        }
        if hints.is_empty() {
            hints.extend(self.more_ranks_hint());
        }
        if let Some((batch, demand)) = self.largest_batch()? {
            hints.extend(self.micro_batches_hint(batch));
            hints.push(self.batch_hint(batch, demand, &[]));
        } else if hints.is_empty() {
            let thrifty = self.with(&switches)?;
            hints.push(match thrifty.largest_batch()? {
                Some((batch, demand)) => self.batch_hint(batch, demand, &switches),
                None => {
                    let least = memory::describe(thrifty.with_batch(1).count()?.1.bytes);
                    Hint::new(format!("No smaller batch would fit: one sample needs {least}"), [])
                }
            });
        }
        Ok(hints)
    }

    fn unused_switches(&self) -> Vec<Switch> {
        let trains = self.optimizer.is_some();
        let Placement { job, parallel, .. } = &self.placement;
        let switches = [
            (Switch::Recompute, trains && !parallel.recompute),
            (Switch::Shard, job.size() > 1 && !parallel.shard),
            (Switch::Bf16, self.machine.target().gpu.dtype == DType::F32),
        ];
        let unused = switches.into_iter().filter(|&(_, is_unused)| is_unused);
        let Ok((_, without)) = self.count() else { return Vec::new() };
        let saves = |&switch: &Switch| {
            let counted = self.with(&[switch]).and_then(|changed| changed.count());
            counted.is_ok_and(|(_, with)| with.fullness < without.fullness)
        };
        unused.map(|(switch, _)| switch).filter(saves).collect()
    }

    /// Fails if a switch cannot be combined with the other settings.
    fn with(&self, switches: &[Switch]) -> Result<Self> {
        let mut changed = self.clone();
        for switch in switches {
            match switch {
                Switch::Recompute => changed.placement.parallel.recompute = true,
                Switch::Shard => {
                    changed.placement.parallel.shard = true;
                    changed.placement.shard_if_asked(self.graph)?;
                }
                Switch::Bf16 => changed.machine = self.machine.with_dtype(DType::BF16)?.into(),
            }
        }
        Ok(changed)
    }

    /// The batch size as the user gives it: rank 0's, unless a list has every device's.
    fn batch(&self) -> usize {
        let Placement { workers, listed, .. } = &self.placement;
        let counted = workers.iter().filter(|worker| *listed || worker.place.rank == Rank(0));
        counted.map(|worker| worker.batch).sum::<usize>().max(1)
    }

    fn with_batch(&self, batch: usize) -> Self {
        let ranks = self.placement.batch() as f64 / self.batch() as f64;
        let mut changed = self.clone();
        changed.placement.resize((batch as f64 * ranks).round() as usize);
        changed
    }

    /// The largest smaller power of two that fits as the batch size.
    fn largest_batch(&self) -> Result<Option<(usize, Demand)>> {
        // Memory falls no faster than the batch does.
        let bound = (self.batch() as f64 / self.count()?.1.fullness) as usize;
        let powers = (0..=bound.max(1).ilog2()).rev().map(|exponent| 1 << exponent);
        let mut smaller = powers.filter(|&batch| batch < self.batch());
        Ok(smaller.find_map(|batch| Some((batch, self.with_batch(batch).fit()?))))
    }

    fn hint(&self, switches: &[Switch]) -> Option<Hint> {
        let demand = self.with(switches).ok()?.fit()?;
        Some(fits_with("It", switches.iter().map(|switch| switch.setting()).collect(), demand))
    }

    /// Sharding over a larger job, in which each rank has the memory and the batch of this one.
    fn more_ranks_hint(&self) -> Option<Hint> {
        let graph = self.graph;
        let weights = graph.blobs().filter(|&blob| is_sharded(graph, blob));
        let weights: f64 = weights.filter_map(|it| Some(graph[it].ty.bytes(0).ok()? as f64)).sum();
        let (_, demand) = self.count().ok()?;
        let room = demand.bytes as f64 / demand.fullness;
        let undivided = (demand.bytes as f64 - COPIES_OF_WEIGHTS * weights).max(0.0);
        let has_a_chance = |&ranks: &usize| {
            ranks > self.placement.job.size() && undivided + weights / ranks as f64 <= room
        };
        LARGER_JOBS.into_iter().filter(has_a_chance).take(JOBS_TRIED).find_map(|ranks| {
            let larger = Self { placement: self.placement.repeated(ranks), ..self.clone() };
            let bytes = memory::describe(larger.with(&[Switch::Shard]).ok()?.fit()?.bytes);
            let sentence = format!("On {ranks} ranks it would fit with {{}}, in {bytes} on each");
            Some(Hint::new(sentence, [Switch::Shard.setting()]))
        })
    }

    /// `fitting` is a batch size that fits. Parts of that size need a little more, for their sums.
    fn micro_batches_hint(&self, fitting: usize) -> Option<Hint> {
        let fewest = self.placement.parallel.micro_batches * self.batch().div_ceil(fitting);
        let ops = self.graph.ops().count();
        let mut counts = [fewest, 2 * fewest].into_iter().filter(|count| count * ops <= MAX_OPS);
        counts.find_map(|count| {
            let mut changed = self.clone();
            changed.placement.parallel.micro_batches = count;
            changed.placement.parallel.check().ok()?;
            let setting = Setting::to("micro_batches", &count.to_string());
            Some(fits_with("It", vec![setting], changed.fit()?))
        })
    }

    fn batch_hint(&self, batch: usize, demand: Demand, switches: &[Switch]) -> Hint {
        let mut settings: Vec<Setting> = switches.iter().map(|switch| switch.setting()).collect();
        if self.placement.listed {
            return fits_with(&format!("A smaller batch, of {batch} in all,"), settings, demand);
        }
        settings.insert(0, Setting::to("batch_size", &batch.to_string()));
        fits_with("A smaller batch", settings, demand)
    }

    /// The compiled step, and the demand of its blobs and its state. It prepares no kernel.
    fn count(&self) -> Result<(Graph, Demand)> {
        let local = distribute(self.graph, self.optimizer, &self.placement)?.graph;
        let local = if self.sizes.is_empty() { local } else { at_sizes(&local, &self.sizes)? };
        let recompute = self.placement.parallel.recompute;
        let graph = compile(&local, &Target { recompute, ..self.machine.target() })?;

        let devices = BTreeSet::from_iter(graph.blobs().map(|blob| graph[blob].place.device));
        let mut demands = Vec::new();
        let mut on_host: usize = 0;
        for device in devices {
            let bytes = StepCost::of(&graph, self.placement.batch(), device)?.memory;
            match gpu::of(device)? {
                Some(gpu) => demands.push(self.demand_on_gpu(gpu, &graph, bytes)?),
                None => on_host = on_host.saturating_add(bytes),
            }
        }
        // The host also has a copy of the GPUs' state.
        for (_, blob) in graph.states().filter(|&(_, blob)| gpu::is_gpu(graph[blob].place.device)) {
            on_host = on_host.saturating_add(graph[blob].ty.bytes(0)?);
        }
        let fuller = |a: Demand, b: Demand| if a.fullness < b.fullness { b } else { a };
        Ok((graph, demands.into_iter().fold(self.demand_on_host(on_host), fuller)))
    }

    /// The step's demand with its kernels' scratch space, if the step can run and fits.
    fn fit(&self) -> Option<Demand> {
        let (graph, counted) = self.count().ok().filter(|(_, demand)| demand.fits())?;
        // Planning for a GPU tries its libraries' kernels out, which may take minutes.
        if gpu::uses_gpus(&graph) {
            return Some(counted);
        }
        let plan = Plan::new(graph, self.placement.batch(), &self.machine.target()).ok()?;
        let [arenas, state] = plan.memory();
        Some(self.demand_on_host(arenas.saturating_add(state))).filter(|it| it.fits())
    }

    /// The ranks on a machine share its memory, and `ulimit -v` may leave each of them less.
    fn demand_on_host(&self, bytes: usize) -> Demand {
        let installed = most_bytes(|bytes| memory::check(bytes, "").is_ok());
        let granted = most_bytes(|bytes| MmapMut::map_anon(bytes).is_ok());
        let share = installed / self.placement.job.local_size();
        Demand::of(bytes, share.min(granted.saturating_add(self.store.bytes_on(None))))
    }

    /// Adds the largest workspace that cuBLAS or cuDNN is given to the bytes of blobs and state.
    fn demand_on_gpu(&self, gpu: &'static Gpu, graph: &Graph, bytes: usize) -> Result<Demand> {
        let [free, total] = gpu.memory()?;
        let mut workspace = if gpu.capability() >= 90 { 32 << 20 } else { 4 << 20 };
        if graph.ops().any(|op| graph[op].op.name() == "convolution") {
            workspace = (total / 8).clamp(workspace, 1 << 30);
        }
        Ok(Demand::of(bytes.saturating_add(workspace), free + self.store.bytes_on(Some(gpu))))
    }
}

impl Demand {
    fn of(bytes: usize, room: usize) -> Self {
        Self { bytes, fullness: bytes as f64 / (USABLE * room as f64) }
    }

    fn fits(self) -> bool {
        self.fullness <= 1.0
    }
}

/// The largest size that is granted.
fn most_bytes(is_granted: impl Fn(usize) -> bool) -> usize {
    let bits = (0..isize::MAX.ilog2()).rev().map(|exponent| 1 << exponent);
    bits.fold(0, |room, bit| if is_granted(room + bit) { room + bit } else { room })
}

/// `It would fit with {} and {}, in 1.5 GiB`.
fn fits_with(subject: &str, settings: Vec<Setting>, demand: Demand) -> Hint {
    let with = if settings.is_empty() { "" } else { " with " };
    let blanks = vec!["{}"; settings.len()].join(" and ");
    let bytes = memory::describe(demand.bytes);
    Hint::new(format!("{subject} would fit{with}{blanks}, in {bytes}"), settings)
}
