//! What this process runs plans on: its threads, divided among CPU devices, and its job.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Mutex, PoisonError},
};

use purine_compile::Target;
use purine_core::{DType, Device, Error, Result, ensure};
use purine_cpu::{Cpu, Isa, Pool};

use crate::{GpuOptions, Job, gpu, plan::GpuLane};

const MAX_THREADS: usize = 1024;
/// Set to 1, it makes any processor compute in bf16 when asked to, more slowly than in f32.
const EMULATE_BF16: &str = "PURINE_EMULATE_BF16";

type Cpus = Vec<Arc<Cpu>>;

/// Starts threads when a plan first needs them, and shares them among all later plans.
#[derive(Default)]
pub struct Machine {
    pub job: Job,
    pub gpu: GpuOptions,
    /// What every device keeps activations in, if that was chosen. It goes before the GPUs' option.
    pub dtype: Option<DType>,
    /// If they were chosen.
    threads: Option<usize>,
    /// By the process, since a fork copies no thread, and the number of devices that share them.
    started: Mutex<HashMap<(u32, usize), Cpus>>,
    gpu_lanes: Mutex<HashMap<GpuLane, Arc<Cpu>>>,
}

/// Fails unless this process has the device.
pub fn check_device(device: Device) -> Result<()> {
    gpu::of(device).map(drop)
}

fn has_bf16() -> bool {
    let is_emulated = std::env::var_os(EMULATE_BF16).is_some_and(|value| value == "1");
    is_emulated || Isa::chosen().is_ok_and(Isa::has_bf16)
}

fn device(pool: std::io::Result<Pool>) -> Result<Arc<Cpu>> {
    let pool =
        pool.map_err(|error| Error::failed(format_args!("cannot start a thread: {error}")))?;
    Ok(Arc::new(Cpu::new(pool, Isa::chosen().map_err(Error::input)?)))
}

impl Machine {
    pub fn new(threads: usize) -> Result<Self> {
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            "threads must be from 1 to {MAX_THREADS}, not {threads}"
        );
        Ok(Self { threads: Some(threads), ..Self::default() })
    }

    /// A machine in the same job, with another number of threads.
    pub fn with_threads(&self, threads: usize) -> Result<Self> {
        Ok(Self { threads: Self::new(threads)?.threads, ..self.with_job(&self.job) })
    }

    /// A machine in another job, with the same choice of threads.
    pub fn with_job(&self, job: &Job) -> Self {
        let Self { gpu, dtype, threads, .. } = *self;
        Self { job: job.clone(), gpu, dtype, threads, ..Self::default() }
    }

    /// The same machine with other options for its GPUs.
    pub fn with_gpu_options(&self, options: GpuOptions) -> Result<Self> {
        Ok(Self { gpu: options.check()?, ..self.with_job(&self.job) })
    }

    /// The same machine with another type for activations.
    pub fn with_dtype(&self, dtype: DType) -> Result<Self> {
        let is_known = matches!(dtype, DType::F32 | DType::BF16 | DType::F16);
        ensure!(is_known, "activations are kept in f32, bf16 or f16, not in {dtype}");
        Ok(Self { dtype: Some(dtype), ..self.with_job(&self.job) })
    }

    /// Why its CPUs do not compute in the type that was chosen, if they do not.
    pub fn cpu_dtype_notice(&self) -> Option<String> {
        let cause = match self.dtype? {
            DType::F16 => "f16 is for GPUs",
            DType::BF16 if !has_bf16() => {
                "this processor has no bf16 instructions that Purine uses"
            }
            _ => return None,
        };
        Some(format!("{cause}, so the CPU computes in f32"))
    }

    /// A thread that works for a GPU. It mostly sleeps, so it does not count among the threads.
    pub fn gpu_lane(&self, lane: GpuLane) -> Result<Arc<Cpu>> {
        let mut lanes = self.gpu_lanes.lock().unwrap_or_else(PoisonError::into_inner);
        match lanes.entry(lane) {
            Entry::Occupied(entry) => Ok(entry.get().clone()),
            Entry::Vacant(entry) => Ok(entry.insert(device(Pool::new(1))?).clone()),
        }
    }

    /// What its graphs are compiled for.
    pub fn target(&self) -> Target {
        let threads = self.threads.unwrap_or_else(|| self.job.cores().min(MAX_THREADS));
        let mut gpu = self.gpu;
        gpu.dtype = self.dtype.unwrap_or(gpu.dtype);
        let cpu_bf16 = self.dtype == Some(DType::BF16) && has_bf16();
        Target { threads, gpu, cpu_bf16, ..Target::default() }
    }

    /// Compiles a graph, and plans it for up to `batch` samples.
    #[cfg(test)]
    pub fn plan(&self, graph: &purine_core::Graph, batch: usize) -> Result<crate::plan::Plan> {
        let target = self.target();
        crate::plan::Plan::new(purine_compile::compile(graph, &target)?, batch, &target)
    }

    /// The threads of each of `devices` devices.
    pub fn threads_each(&self, devices: usize) -> usize {
        self.target().threads_each(devices)
    }

    /// This many CPU devices. The thread that waits for a step works for the first.
    pub fn cpus(&self, devices: usize) -> Result<Vec<Arc<Cpu>>> {
        ensure!(devices <= MAX_THREADS, "a process can have {MAX_THREADS} devices, not {devices}");
        let mut started = self.started.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (std::process::id(), devices);
        if let Some(cpus) = started.get(&key) {
            return Ok(cpus.clone());
        }
        let threads = self.threads_each(devices);
        let start = |index| {
            device(if index == 0 { Pool::with_caller(threads) } else { Pool::new(threads) })
        };
        let cpus = (0..devices).map(start).collect::<Result<Vec<_>>>()?;
        Ok(started.entry(key).or_insert(cpus).clone())
    }
}
