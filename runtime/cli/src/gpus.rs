//! The options that choose GPUs, and how they compute.

use std::str::FromStr;

use clap::{Args, ValueEnum};
use purine::{DType, Device, Error, GpuOptions, Job, Model, Result};

const GPUS: &str = "GPUs";

#[derive(Args)]
pub struct Gpus {
    /// Divide each batch among these NVIDIA GPUs; `all` shares a machine's among its ranks
    #[arg(long, value_name = "0,1|all", help_heading = GPUS, conflicts_with_all = ["devices", "parallel_config"])]
    gpus: Option<List>,
    /// What activations and products are kept in; weights stay f32, and f16 is for GPUs
    #[arg(
        long,
        value_name = "TYPE",
        help_heading = "Hardware",
        ignore_case = true,
        default_value = "f32"
    )]
    dtype: Precision,
    /// Let f32 products round their factors to ten bits, and so run on tensor cores
    #[arg(long, help_heading = GPUS)]
    tf32: bool,
    /// Give the same bits in every run, as CPUs always do, at some cost in speed
    #[arg(long, help_heading = GPUS)]
    deterministic: bool,
    /// Convolve through cuBLAS, and use Purine's own attention
    #[arg(long, help_heading = GPUS)]
    no_cudnn: bool,
    /// Launch kernels one by one
    #[arg(long, help_heading = GPUS)]
    no_cuda_graphs: bool,
    /// Send gradients between ranks through the host, even where NCCL could carry them
    #[arg(long, help_heading = GPUS)]
    no_nccl: bool,
}

#[derive(Clone)]
enum List {
    All,
    These(Vec<Device>),
}

impl FromStr for List {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        let numbers = text.split(',').map(|number| number.trim().parse().map(Device::Gpu));
        numbers
            .collect::<Result<_, _>>()
            .map(Self::These)
            .or(Err("give numbers such as 0,1, or `all`"))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Precision {
    #[value(aliases = ["fp32", "float32"])]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["fp16", "float16"])]
    F16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::BF16,
            Precision::F16 => Self::F16,
        }
    }
}

impl Gpus {
    /// Gives a model its GPUs and their options, once it has all its other places. All ranks call
    /// this together.
    pub fn apply(&self, model: &mut Model, job: &Job, requires_nccl: bool) -> Result<()> {
        job.agree(self.choose(model, job, requires_nccl))?;
        let in_use = job.all_gather(&model.uses_gpus())?.contains(&true);
        let given = [
            (self.dtype == Precision::F16, "--dtype f16"),
            (self.tf32, "--tf32"),
            (self.no_cudnn, "--no-cudnn"),
            (self.no_cuda_graphs, "--no-cuda-graphs"),
            (self.no_nccl, "--no-nccl"),
        ];
        job.agree(match given.into_iter().find(|&(given, _)| given && !in_use) {
            Some((_, flag)) => Err(Error::input(format_args!("{flag} is for GPUs. Add --gpus 0"))),
            None => Ok(()),
        })
    }

    fn choose(&self, model: &mut Model, job: &Job, requires_nccl: bool) -> Result<()> {
        match &self.gpus {
            Some(List::These(gpus)) => model.set_devices(gpus)?,
            Some(List::All) => {
                model.set_devices(share(&purine::gpus()?, job.local_rank(), job.local_size()))?
            }
            None => {}
        }
        let mut options = GpuOptions::default();
        (options.tf32, options.deterministic) = (self.tf32, self.deterministic);
        (options.cudnn, options.graphs) = (!self.no_cudnn, !self.no_cuda_graphs);
        options.nccl = match (requires_nccl, self.no_nccl) {
            (true, true) => {
                return Err(Error::input("give --kv-store nccl or --no-nccl, not both"));
            }
            (true, false) => Some(true),
            (false, true) => Some(false),
            (false, false) => None,
        };
        model.set_gpu_options(options)?;
        model.set_dtype(self.dtype.into())
    }
}

/// One rank's part of a machine's GPUs. Ranks that outnumber them share one with their neighbours.
fn share(gpus: &[Device], rank: usize, ranks: usize) -> &[Device] {
    let [start, end] = [rank, rank + 1].map(|rank| rank * gpus.len() / ranks);
    &gpus[start..end.max(start + 1).min(gpus.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_gets_a_gpu_and_every_gpu_a_rank() {
        let sizes = |gpus: u16, ranks| {
            let gpus: Vec<_> = (0..gpus).map(Device::Gpu).collect();
            let shares: Vec<_> = (0..ranks).map(|rank| share(&gpus, rank, ranks)).collect();
            assert!(gpus.iter().all(|gpu| shares.concat().contains(gpu)));
            shares.iter().map(|share| share.len()).collect::<Vec<_>>()
        };
        assert_eq!([sizes(8, 2), sizes(4, 3), sizes(2, 5)], [&[4, 4][..], &[1, 1, 2], &[1; 5]]);
    }
}
