//! A model's GPUs, and the precision of its devices.

use std::sync::Arc;

use purine_core::{DType, Device, Graph, Result};

use super::Model;
use crate::{GpuOptions, distribute::at_home, gpu};

impl Model {
    /// Sets how GPUs compute. [`set_devices`](Self::set_devices) chooses them.
    pub fn set_gpu_options(&mut self, options: GpuOptions) -> Result<()> {
        self.machine = Arc::new(self.machine.with_gpu_options(options)?);
        Ok(())
    }

    /// Sets what every device keeps activations in and multiplies in: `f32`, `bf16` or, on GPUs alone,
    /// `f16`. Weights and sums stay `f32`. It goes before [`GpuOptions::dtype`], and is no part of a
    /// saved model. A CPU that lacks the type computes in `f32`; see [`dtype_notice`](Self::dtype_notice).
    pub fn set_dtype(&mut self, dtype: DType) -> Result<()> {
        self.machine = Arc::new(self.machine.with_dtype(dtype)?);
        Ok(())
    }

    /// Why it does not compute in the type that was set, if it does not. Training gives this as a notice.
    pub fn dtype_notice(&self) -> Option<String> {
        self.machine.cpu_dtype_notice().filter(|_| !self.uses_gpus())
    }

    /// Whether some part of the model runs on a GPU of this rank.
    pub fn uses_gpus(&self) -> bool {
        self.first_gpu().is_some()
    }

    /// Why its GPUs are slower than they could be, if they are. Training gives this as a notice.
    pub fn gpu_notice(&self) -> Option<String> {
        let convolves = self.graph.ops().any(|op| self.graph[op].op.name() == "conv2d");
        let gpu =
            gpu::of(self.first_gpu().filter(|_| convolves && self.machine.gpu.cudnn)?).ok()??;
        Some(format!("convolutions are slower without cuDNN: {}", gpu.cudnn_version().err()?))
    }

    fn first_gpu(&self) -> Option<Device> {
        let parallel = &self.parallel;
        let job = &self.machine.job;
        let stages = parallel.replicas.and_then(|replicas| job.size().checked_div(replicas));
        let stage = stages.and_then(|stages| job.rank().checked_rem(stages)).unwrap_or(job.rank());
        let listed = parallel.workers.iter().map(|worker| worker.place).chain(parallel.owner);
        let listed = listed.filter(|place| place.rank == job.me());
        let layers = parallel.places.iter().map(|&(_, place)| place);
        let layers = layers.chain(self.graph.blobs().map(|blob| self.graph[blob].place));
        let layers = layers.filter(|place| place.rank.0 as usize == stage);
        let mine = listed.chain(layers).map(|place| place.device);
        self.devices.iter().copied().chain(mine).find(|&device| gpu::is_gpu(device))
    }

    /// A graph for inference, on the model's first device if that is a GPU.
    pub(super) fn at_home(&self, graph: Graph) -> Result<Graph> {
        match self.devices[0] {
            gpu if gpu::is_gpu(gpu) => at_home(&graph, gpu.into()),
            _ => Ok(graph),
        }
    }
}
