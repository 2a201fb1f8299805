//! One collective call: which bytes a rank gives and gets, and what it gets.

use std::{ffi::c_void, fmt, ops::Range};

use cudarc::nccl::sys::{ncclDataType_t, ncclDataType_t::*, ncclResult_t::ncclInvalidArgument};
use half::{bf16, f16};

use super::{Outcome, require, seat::Seat};
use crate::memory::{Allocations, Owner};

/// The last two name their root.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    AllReduce,
    ReduceScatter,
    AllGather,
    Reduce(usize),
    Broadcast(usize),
}

pub struct Call {
    pattern: Pattern,
    from: usize,
    to: usize,
    count: usize,
    dtype: ncclDataType_t,
}

/// All that the ranks must agree on.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {:?}", self.pattern, self.count, self.dtype)
    }
}

impl Call {
    pub fn new(
        pattern: Pattern,
        from: *const c_void,
        to: *mut c_void,
        count: usize,
        dtype: ncclDataType_t,
    ) -> Self {
        Self { pattern, from: from as usize, to: to as usize, count, dtype }
    }

    /// The bytes of `count` elements.
    fn block(&self) -> usize {
        self.count * self.element()
    }

    fn element(&self) -> usize {
        match self.dtype {
            ncclFloat64 | ncclInt64 | ncclUint64 => 8,
            ncclFloat32 | ncclInt32 | ncclUint32 => 4,
            ncclFloat16 | ncclBfloat16 => 2,
            _ => 1,
        }
    }

    /// How many bytes a rank gives.
    pub fn given_by(&self, rank: usize, size: usize) -> usize {
        match self.pattern {
            Pattern::ReduceScatter => size * self.block(),
            Pattern::Broadcast(root) if root != rank => 0,
            _ => self.block(),
        }
    }

    pub fn source(&self, seat: &Seat) -> Range<usize> {
        self.from..self.from + self.given_by(seat.rank, seat.size)
    }

    pub fn target(&self, seat: &Seat) -> Range<usize> {
        let len = match self.pattern {
            Pattern::AllGather => seat.size * self.block(),
            Pattern::Reduce(root) if root != seat.rank => 0,
            _ => self.block(),
        };
        self.to..self.to + len
    }

    pub fn check(&self, seat: &Seat, allocations: &Allocations) -> Outcome {
        if let Pattern::Reduce(root) | Pattern::Broadcast(root) = self.pattern {
            require(root < seat.size, ncclInvalidArgument, "the root is no rank")?;
        }
        let source = self.source(seat);
        let target = self.target(seat);
        for buffer in [&source, &target].into_iter().filter(|buffer| !buffer.is_empty()) {
            let owner = allocations.holding(buffer.start, buffer.len()).map(|found| found.owner);
            let rule = "a buffer must lie within one allocation of the communicator's GPU";
            require(owner == Some(Owner::Gpu(seat.device)), ncclInvalidArgument, rule)?;
            let is_aligned = buffer.start.is_multiple_of(self.element());
            require(is_aligned, ncclInvalidArgument, "a buffer is misaligned")?;
        }
        let own_block = seat.rank * self.block();
        let is_in_place = match self.pattern {
            Pattern::ReduceScatter => self.to == self.from + own_block,
            Pattern::AllGather => self.from == self.to + own_block,
            _ => self.from == self.to,
        };
        let overlap = source.start.max(target.start) < source.end.min(target.end);
        require(
            is_in_place || !overlap,
            ncclInvalidArgument,
            "the buffers overlap, but not in place",
        )
    }

    /// What a rank gets, from what each has given.
    pub fn result(&self, rank: usize, given: &[&[u8]]) -> Vec<u8> {
        let block = self.block();
        match self.pattern {
            Pattern::AllGather => given.concat(),
            Pattern::Broadcast(root) => given[root].to_vec(),
            Pattern::Reduce(root) if root != rank => Vec::new(),
            Pattern::AllReduce | Pattern::Reduce(_) => self.sum(given, 0..block),
            Pattern::ReduceScatter => self.sum(given, rank * block..(rank + 1) * block),
        }
    }

    /// NCCL promises no order of the terms, so this one starts from the last rank.
    fn sum(&self, given: &[&[u8]], bytes: Range<usize>) -> Vec<u8> {
        let mut total = vec![0; bytes.len()];
        macro_rules! add_as {
            ($number:ty) => {
                for term in given.iter().rev() {
                    let terms = term[bytes.clone()].as_chunks().0;
                    for (sum, term) in total.as_chunks_mut().0.iter_mut().zip(terms) {
                        let next = <$number>::from_ne_bytes(*sum) + <$number>::from_ne_bytes(*term);
                        *sum = next.to_ne_bytes();
                    }
                }
            };
        }
        match self.dtype {
            ncclFloat64 => add_as!(f64),
            ncclFloat32 => add_as!(f32),
            ncclFloat16 => add_as!(f16),
            ncclBfloat16 => add_as!(bf16),
            ncclInt64 => add_as!(i64),
            ncclUint8 => add_as!(u8),
            other => panic!("sums of {other:?} are not emulated"),
        }
        total
    }
}
