//! NVIDIA GPUs as devices of a graph: how they compute, and which there are.

use purine_core::{DType, Device, Graph, Result, ensure};
use purine_cuda::{Gpu, Math};

/// How GPUs compute. It is no part of a saved model or checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuOptions {
    /// What activations and the factors of products are stored as: `f32`, `bf16` or `f16`. Weights
    /// are always `f32`. With `f16`, the loss is scaled.
    pub dtype: DType,
    /// Whether `f32` products may round their factors to ten bits, to run on tensor cores.
    pub tf32: bool,
    /// Whether a run must give the same bits each time. cuDNN's algorithms are then not timed.
    pub deterministic: bool,
    /// Whether convolutions and attention use cuDNN, where it is installed.
    pub cudnn: bool,
    /// Whether runs of kernels are replayed as CUDA graphs.
    pub graphs: bool,
    /// Whether NCCL carries collectives between the GPUs of a job's ranks. By default it does where
    /// it can. With `Some(true)` on any rank, it is an error if it cannot.
    pub nccl: Option<bool>,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self {
            dtype: DType::F32,
            tf32: false,
            deterministic: false,
            cudnn: true,
            graphs: true,
            nccl: None,
        }
    }
}

impl GpuOptions {
    /// Fails unless GPUs can compute so.
    #[doc(hidden)]
    pub fn check(self) -> Result<Self> {
        let known = matches!(self.dtype, DType::F32 | DType::BF16 | DType::F16);
        ensure!(known, "GPUs compute in f32, bf16 or f16, not in {}", self.dtype);
        Ok(self)
    }

    pub(crate) fn math(self) -> Math {
        Math {
            tf32: self.tf32,
            deterministic: self.deterministic,
            without_cudnn: !self.cudnn,
            sizes_vary: false,
        }
    }
}

/// The NVIDIA GPUs that this process can use. It is an error, which says why, if there are none.
pub fn gpus() -> Result<Vec<Device>> {
    Ok((0..Gpu::count()? as u16).map(Device::Gpu).collect())
}

/// The GPU that a device is, if it is one.
pub fn of(device: Device) -> Result<Option<&'static Gpu>> {
    let Device::Gpu(index) = device else { return Ok(None) };
    Ok(Some(Gpu::get(index.into())?))
}

/// Whether any blob of a graph is on a GPU.
pub fn uses_gpus(graph: &Graph) -> bool {
    graph.blobs().any(|blob| is_gpu(graph[blob].place.device))
}

/// Whether a device is a GPU.
pub fn is_gpu(device: Device) -> bool {
    matches!(device, Device::Gpu(_))
}
