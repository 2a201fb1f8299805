//! One collective call of NCCL.

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t::ncclSum};
use purine_core::DType;

use crate::{Address, Error, Result, Stream};

/// Who gives and who gets. Ranks are counted within the communicator, and every reduction is a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Every rank gets the sum.
    AllReduce,
    /// Every rank gives one block for each rank, and gets the sum of its own.
    ReduceScatter,
    /// Every rank gives one block, and gets those of all ranks.
    AllGather,
    /// Only this rank gets the sum.
    Reduce(usize),
    /// Only this rank gives, and all get.
    Broadcast(usize),
}

/// This rank's part in a collective. All ranks must agree on everything but the addresses.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// Who gives and who gets.
    pub pattern: Pattern,
    /// The type of the elements.
    pub dtype: DType,
    /// The elements of one block.
    pub count: usize,
    /// What this rank gives, or null.
    pub from: Address,
    /// What it gets, or null. For an all-reduce, this may be the same as `from`.
    pub to: Address,
}

impl Call {
    /// # Safety
    /// The communicator must be alive, and in use by no other thread.
    pub(super) unsafe fn add_to_group(&self, comm: ncclComm_t, stream: Stream) -> Result<()> {
        let dtype = data_type(self.dtype)?;
        let count = self.count;
        let from = self.from.pointer().cast_const();
        let to = self.to.pointer();
        let stream = stream.raw.cast();
        // SAFETY: the caller's promise. The addresses are only a GPU's.
        unsafe {
            match self.pattern {
                Pattern::AllReduce => {
                    begin!(ncclAllReduce(from, to, count, dtype, ncclSum, comm, stream))
                }
                Pattern::ReduceScatter => {
                    begin!(ncclReduceScatter(from, to, count, dtype, ncclSum, comm, stream))
                }
                Pattern::AllGather => begin!(ncclAllGather(from, to, count, dtype, comm, stream)),
                Pattern::Reduce(root) => {
                    begin!(ncclReduce(from, to, count, dtype, ncclSum, root as i32, comm, stream))
                }
                Pattern::Broadcast(root) => {
                    begin!(ncclBroadcast(from, to, count, dtype, root as i32, comm, stream))
                }
            }
        }
    }
}

fn data_type(dtype: DType) -> Result<ncclDataType_t> {
    Ok(match dtype {
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::F64 => ncclDataType_t::ncclFloat64,
        DType::F16 => ncclDataType_t::ncclFloat16,
        DType::BF16 => ncclDataType_t::ncclBfloat16,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::U8 => ncclDataType_t::ncclUint8,
        other => return Err(Error::unavailable(format_args!("NCCL has no {other}"))),
    })
}
