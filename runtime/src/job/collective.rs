//! Calls that all ranks make together, between steps. For a process alone they do nothing.

use std::time::Instant;

use purine_core::{
    DType, Error, Rank, Result, Tensor,
    file::{Document, Tensors},
};
use purine_ops::registry;
use serde::{Serialize, de::DeserializeOwned};

use super::{Job, from_net};

/// The most bytes of a tensor in one message of a broadcast.
const PART_BYTES: usize = 4 << 20;

fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::failed)
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|_| out_of_step())
}

fn out_of_step() -> Error {
    Error::failed("the ranks are out of step: all must make the same calls in the same order")
}

fn encode_tensors(tensors: Tensors) -> Result<Vec<u8>> {
    Document { tensors, ..Document::default() }.to_bytes()
}

fn decode_tensors(bytes: &[u8]) -> Result<Tensors> {
    Ok(Document::from_bytes(bytes, registry::parse).map_err(|_| out_of_step())?.tensors)
}

impl Job {
    /// The transport, for a new call.
    fn call(&self) -> Option<&purine_net::Job> {
        self.member.iter().for_each(|member| *member.agreed() = None);
        self.count_call();
        self.net()
    }

    /// Gives every rank the value that `make` returns on rank 0, or its error. No other rank calls it.
    pub fn broadcast<T>(&self, make: impl FnOnce() -> Result<T>) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let Some(net) = self.call() else { return make() };
        let made = if self.rank() == 0 { encode(&make())? } else { Vec::new() };
        let made: Result<T> = decode(&net.broadcast(made).map_err(from_net)?)?;
        made.map_err(|error| self.agreed(error))
    }

    /// Gives each rank its own result if all have succeeded, and otherwise the first rank's error.
    /// The job can go on after that.
    pub fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let errors = self.all_gather(&result.as_ref().err().cloned())?;
        let mut failed = errors.iter().enumerate().filter_map(|(i, e)| Some((i, e.clone()?)));
        match failed.next() {
            None => result,
            Some((_, error)) if errors.iter().all(|other| *other == errors[0]) => {
                Err(self.agreed(error))
            }
            Some((rank, error)) => Err(self.agreed(error.within(self.name(rank)))),
        }
    }

    /// Notes that every rank is about to return this error.
    pub(crate) fn agreed(&self, error: Error) -> Error {
        if let Some(member) = &self.member {
            *member.agreed() = Some(error.clone());
        }
        error
    }

    /// Runs something that all ranks do together. If it fails here alone, the others hear why.
    pub(crate) fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().inspect_err(|error| self.fail(error))
    }

    /// Every rank's value, on every rank.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, mine: &T) -> Result<Vec<T>> {
        self.all_gather_bytes(encode(mine)?)?.iter().map(|bytes| decode(bytes)).collect()
    }

    pub(crate) fn all_gather_bytes(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let Some(net) = self.call() else { return Ok(vec![mine]) };
        net.all_gather(mine).map_err(from_net)
    }

    /// Every rank's value on rank 0, and nothing on the others.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&self, mine: &T) -> Result<Vec<T>> {
        self.gather_bytes(encode(mine)?)?.iter().map(|bytes| decode(bytes)).collect()
    }

    /// Every rank's bytes on rank 0, and nothing on the others.
    pub(crate) fn gather_bytes(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let Some(net) = self.call() else { return Ok(vec![mine]) };
        net.gather(mine).map_err(from_net)
    }

    /// Whether this is true on any rank.
    pub(crate) fn any(&self, mine: bool) -> Result<bool> {
        Ok(self.all_gather(&mine)?.contains(&true))
    }

    /// Rank 0's tensors, on every rank. They travel in parts, so their size has no limit.
    pub(crate) fn broadcast_tensors(&self, from_rank_0: Tensors) -> Result<Tensors> {
        let describe =
            |(name, it): (&String, &Tensor)| (name.clone(), it.dtype(), it.dims().into());
        let listed: Vec<(String, DType, Vec<usize>)> =
            self.broadcast(|| Ok(from_rank_0.iter().map(describe).collect()))?;
        let Some(net) = self.call() else { return Ok(from_rank_0) };
        if self.rank() == 0 {
            let send = |part: &[u8]| net.broadcast(part.into()).map(drop).map_err(from_net);
            for tensor in from_rank_0.values() {
                tensor.read(|bytes| bytes.chunks(PART_BYTES).try_for_each(send))?;
            }
            return Ok(from_rank_0);
        }
        let mut tensors = Tensors::new();
        for (name, dtype, dims) in listed {
            let mut tensor = Tensor::zeros(dtype, &dims)?;
            for room in tensor.bytes_mut().chunks_mut(PART_BYTES) {
                let part = net.broadcast(Vec::new()).map_err(from_net)?;
                if part.len() != room.len() {
                    return Err(out_of_step());
                }
                room.copy_from_slice(&part);
            }
            tensors.insert(name, tensor);
        }
        Ok(tensors)
    }

    /// Gives each rank the tensors that `part` makes for it on rank 0. No other rank calls that.
    pub(crate) fn scatter_tensors(
        &self,
        part: impl Fn(Rank) -> Result<Tensors>,
    ) -> Result<Tensors> {
        let Some(net) = self.call() else { return part(Rank(0)) };
        let mut failure = None;
        let encoded = |rank| {
            let bytes = part(Rank(rank as u32)).and_then(encode_tensors);
            bytes.inspect_err(|error| self.fail(failure.insert(error.clone()))).unwrap_or_default()
        };
        let mine = net.scatter(encoded).map_err(from_net);
        failure.map_or_else(|| decode_tensors(&mine?), Err)
    }

    /// Every rank's tensors, on every rank.
    pub(crate) fn all_gather_tensors(&self, mine: Tensors) -> Result<Vec<Tensors>> {
        let all = self.all_gather_bytes(encode_tensors(mine)?)?;
        all.into_iter().map(|bytes| decode_tensors(&bytes)).collect()
    }

    /// Every rank's tensors on rank 0, and nothing on the others.
    pub(crate) fn gather_tensors(&self, mine: Tensors) -> Result<Vec<Tensors>> {
        let all = self.gather_bytes(encode_tensors(mine)?)?;
        all.into_iter().map(|bytes| decode_tensors(&bytes)).collect()
    }

    /// One and the same moment, on each rank's own clock.
    pub(crate) fn shared_epoch(&self) -> Result<Instant> {
        self.net().map_or(Ok(Instant::now()), |net| net.shared_epoch().map_err(from_net))
    }
}
