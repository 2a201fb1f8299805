//! What a caller can say about how work is spread.

use std::str::FromStr;

use purine_compile::collective::codec::Code;
use purine_core::{Error, Place, Result, ensure};
use serde::{Deserialize, Serialize};

const MAX_MICRO_BATCHES: usize = 1024;

/// How a model is spread over devices and ranks. It is no part of a saved model or checkpoint, and
/// every rank must give the same, except for [`workers`](Self::workers).
///
/// By default each device of each rank has a replica, and each rank owns some of the parameters.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Parallel {
    /// Every replica with its batch, in place of each rank's devices and batch size. Only rank 0's
    /// list counts. See [`Worker::read_config`].
    #[serde(skip)]
    pub workers: Vec<Worker>,
    /// Measures each replica's speed, and divides the global batch to match.
    pub balance: bool,
    /// The one place that sums the gradients and updates all parameters.
    pub owner: Option<Place>,
    /// Whether owners wait for every rank's gradient.
    pub updates: Updates,
    /// Layers to move, each given by a pattern in which `*` matches any text. A layer that no pattern
    /// matches stays with its input. A model that has layers on several ranks is a pipeline.
    pub places: Vec<(String, Place)>,
    /// How many copies of a pipeline the job runs, each on neighbouring ranks and with the batch of
    /// its first. The job must have that many times the pipeline's ranks. By default there is one.
    pub replicas: Option<usize>,
    /// Into how many parts each replica cuts its batch. On one device they take turns, which saves
    /// memory; along a chain of places they form a pipeline.
    pub micro_batches: usize,
    /// Whether the backward pass computes most activations again, where they would otherwise be kept
    /// for it. That saves memory and costs at most one more forward pass. The results stay the same.
    pub recompute: bool,
    /// Whether each rank keeps only its share of the weights, the gradients and the optimiser's state,
    /// and gathers each layer just ahead of its use. The results stay the same, up to rounding.
    pub shard: bool,
    /// Whether batch norm sees the whole batch, rather than one replica's or micro-batch's samples.
    pub sync_batch_norm: bool,
    /// How gradients and weights travel between replicas and owners.
    pub wire: Wire,
    /// Sends each gradient in two bits, as this threshold, its negative or zero, and keeps the rest
    /// for later steps. As in MXNet, the threshold is for a gradient summed over the batch.
    pub two_bit: Option<f32>,
}

/// A replica: where it runs, and how many samples of each step it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    /// Its rank and device.
    pub place: Place,
    /// Its samples.
    pub batch: usize,
}

/// When an owner updates its parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Updates {
    /// Once in each step, with the gradient of the global batch.
    #[default]
    Synchronous,
    /// Whenever a rank's gradient comes, with that one.
    Asynchronous {
        /// The most steps that a rank may be ahead of the slowest.
        staleness: Option<u64>,
    },
}

/// A number format for the wire. Owners sum and update in `f32` whatever it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Wire {
    /// Exact.
    #[default]
    F32,
    /// Half the bytes, with 11 bits of precision.
    F16,
    /// Half the bytes, with 8 bits of precision and the range of `f32`.
    BF16,
}

impl Wire {
    /// The code of its messages, unless they are exact.
    pub(crate) fn code(self) -> Option<Code> {
        match self {
            Self::F32 => None,
            Self::F16 => Some(Code::F16),
            Self::BF16 => Some(Code::Bf16),
        }
    }
}

impl FromStr for Wire {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "f16" | "fp16" | "float16" => Ok(Self::F16),
            "bf16" | "bfloat16" => Ok(Self::BF16),
            _ => Err(Error::input(format_args!("`{name}` is not f32, f16 or bf16"))),
        }
    }
}

impl Default for Parallel {
    fn default() -> Self {
        Self {
            workers: Vec::new(),
            balance: false,
            owner: None,
            updates: Updates::default(),
            places: Vec::new(),
            replicas: None,
            micro_batches: 1,
            recompute: false,
            shard: false,
            sync_batch_norm: false,
            wire: Wire::default(),
            two_bit: None,
        }
    }
}

impl Parallel {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_MICRO_BATCHES).contains(&self.micro_batches),
            "there can be 1 to {MAX_MICRO_BATCHES} micro-batches, not {}",
            self.micro_batches
        );
        ensure!(self.replicas != Some(0), "there must be at least one replica");
        ensure!(
            self.two_bit.is_none_or(|threshold| threshold > 0.0 && threshold.is_finite()),
            "the threshold of 2-bit gradients must be positive"
        );
        ensure!(
            !self.sync_batch_norm || self.updates == Updates::Synchronous,
            "batch norm cannot be synchronised between ranks that do not wait for each other"
        );
        Ok(())
    }
}
