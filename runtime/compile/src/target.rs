//! What a graph is compiled for.

use purine_core::{
    DType, Place,
    primitive::{Backend, Primitive},
};
use purine_cuda::Math;

use crate::gpu::{GpuOptions, is_gpu};

/// What the passes and the planner know of the devices. It is plain data, so a graph can be compiled
/// for devices that are not there.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    /// The threads that the CPU devices share.
    pub threads: usize,
    /// How the GPUs compute.
    pub gpu: GpuOptions,
    /// Whether CPUs keep activations in `bf16`, and multiply in it.
    pub cpu_bf16: bool,
    /// Whether the graph will be planned for other sizes too, which should share a GPU's kernels.
    pub sizes_vary: bool,
    /// Whether activations are computed again for the backward pass, to save memory.
    pub recompute: bool,
}

impl Target {
    /// The threads of each of so many CPU devices.
    pub fn threads_each(&self, devices: usize) -> usize {
        (self.threads / devices.max(1)).max(1)
    }

    /// What a GPU's libraries may do.
    pub(crate) fn math(&self) -> Math {
        Math { sizes_vary: self.sizes_vary, ..self.gpu.math() }
    }

    /// The 16-bit type that a place keeps activations in, if it does.
    pub(crate) fn half_at(&self, place: Place) -> Option<DType> {
        if is_gpu(place.device) {
            Some(self.gpu.dtype).filter(|dtype| dtype.is_half())
        } else {
            self.cpu_bf16.then_some(DType::BF16)
        }
    }

    /// Whether the back end of a place can run a primitive.
    pub(crate) fn supports(&self, place: Place, primitive: &Primitive) -> bool {
        if is_gpu(place.device) {
            purine_cuda::Device::supports(primitive)
        } else {
            purine_cpu::Host::supports(primitive)
        }
    }
}
