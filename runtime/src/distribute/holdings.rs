//! State that is spread over the ranks: dealing it out before a run, and gathering it for a checkpoint.
//! Whole tensors have the names and layouts that one process gives them, so a checkpoint fits any placement.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use purine_core::{DType, Error, Layout, Result, Tensor, ensure, file::Tensors};
use purine_ops::layout::relayout;
use serde::{Deserialize, Serialize};

use super::{owners::Owners, service::Table};
use crate::{Job, store::Store};

/// A stretch of a tensor, kept as a state of its own.
#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    pub stored: String,
    /// The tensor's name and dimensions.
    pub whole: String,
    pub dims: Vec<usize>,
    /// Of its elements, as they lie in memory.
    pub range: Range<usize>,
}

/// The state whose true value is on this rank.
#[derive(Default)]
pub struct Holdings {
    pub pieces: Vec<Piece>,
    /// Where the pieces are.
    pub store: Arc<Store>,
    /// The pieces that shard services hold. Rank 0 deals and gathers those for all.
    pub table: Option<Table>,
    /// Whole tensors, in the model's store.
    pub tensors: BTreeSet<String>,
    /// Whether the weights in some rank's store can differ from the true ones.
    pub replicas_differ: bool,
    /// Whether no rank has room for all the pieces, so that whole tensors are spooled.
    pub is_sharded: bool,
}

pub fn as_stored(tensor: &Tensor) -> Result<Tensor> {
    relayout(tensor, Layout::Standard, Layout::ChannelsLast)
}

pub fn floats(tensor: &mut Tensor) -> &mut [f32] {
    bytemuck::cast_slice_mut(tensor.bytes_mut())
}

impl Piece {
    /// The same stretch of a tensor that the optimiser keeps for this piece's weight.
    pub fn of(&self, whole: &str) -> Self {
        Self { stored: format!("{whole}[{:?}]", self.range), whole: whole.into(), ..self.clone() }
    }

    /// Its stored name, and its part of a tensor whose elements lie as they do in memory.
    pub fn cut_from(&self, tensor: &Tensor) -> Result<(String, Tensor)> {
        let Self { stored, whole, dims, range } = self;
        ensure!(tensor.dims() == dims, "`{whole}` is {}, not {dims:?}", tensor.ty());
        let values = tensor.values::<f32>()?[range.clone()].to_vec();
        Ok((stored.clone(), Tensor::new(&[range.len()], values)?))
    }
}

/// The tensors that these are the pieces of.
pub fn join(pieces: impl IntoIterator<Item = (Piece, Tensor)>) -> Result<Tensors> {
    let mut all = Tensors::new();
    for (Piece { whole, dims, range, .. }, part) in pieces {
        if !all.contains_key(&whole) {
            all.insert(whole.clone(), Tensor::zeros(DType::F32, &dims)?);
        }
        all.entry(whole).and_modify(|tensor| {
            floats(tensor)[range].copy_from_slice(bytemuck::cast_slice(part.bytes()));
        });
    }
    Ok(all)
}

impl Holdings {
    fn own_table(&self) -> Option<&Table> {
        self.table.as_ref().filter(|table| table.job.rank() == 0)
    }

    /// Cuts this rank's pieces from the whole tensors that the model's store has. The others start
    /// as zeros.
    pub fn deal(&self, from: &Store) -> Result<()> {
        let served = self.own_table().map(Table::pieces).transpose()?.unwrap_or_default();
        let own = self.pieces.iter().map(|piece| (None, piece));
        let mut by_tensor: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for (owner, piece) in served.iter().map(|(owner, piece)| (Some(*owner), piece)).chain(own) {
            by_tensor.entry(&piece.whole).or_default().push((owner, piece));
        }
        let mut abroad = Vec::new();
        for (name, tensor) in from.get(|name| by_tensor.contains_key(name))? {
            let tensor = as_stored(&tensor)?;
            for (owner, piece) in &by_tensor[&*name] {
                match (owner, piece.cut_from(&tensor)?) {
                    (Some(owner), value) => abroad.push((*owner, value)),
                    (None, value) => self.store.set(&[value].into())?,
                }
            }
        }
        self.own_table().map_or(Ok(()), |table| table.set(abroad, &[]))
    }

    /// On rank 0, every held tensor whose name passes the test, whole. The others get none.
    pub fn gather(
        &self,
        job: &Job,
        store: &Store,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Tensors> {
        let mut all = self.join_pieces(job, &wanted, false)?;
        if let Some(table) = self.own_table() {
            for (name, tensor) in join(table.get(&wanted)?.pieces)? {
                all.insert(name, relayout(&tensor, Layout::ChannelsLast, Layout::Standard)?);
            }
        }
        let mine = store.get(|name| self.tensors.contains(name) && wanted(name))?;
        all.extend(job.gather_tensors(mine)?.into_iter().flatten());
        Ok(all)
    }

    /// The tensors that the ranks have pieces of and whose names pass the test, on rank 0 or on all.
    /// They travel one at a time.
    pub fn join_pieces(
        &self,
        job: &Job,
        wanted: impl Fn(&str) -> bool,
        on_all_ranks: bool,
    ) -> Result<Tensors> {
        let mut own: BTreeMap<&str, Vec<&Piece>> = BTreeMap::new();
        for piece in self.pieces.iter().filter(|piece| wanted(&piece.whole)) {
            own.entry(&piece.whole).or_default().push(piece);
        }
        let listed: Vec<Vec<String>> = job.gather(&own.keys().map(|&it| it.into()).collect())?;
        let names: BTreeSet<String> =
            job.broadcast(|| Ok(listed.into_iter().flatten().collect()))?;
        let mut all = Tensors::new();
        for name in &names {
            let mine = self.values_of(own.get(&**name).map_or(&[], Vec::as_slice))?;
            let parts =
                if on_all_ranks { job.all_gather_tensors(mine) } else { job.gather_tensors(mine) };
            let joined = self.whole_from(parts?);
            // Without this wait, all that the others send would pile up in rank 0's memory.
            all.extend(if self.is_sharded { job.agree(joined) } else { joined }?);
        }
        Ok(all)
    }

    /// The values of some own pieces, each under a description of the piece.
    fn values_of(&self, pieces: &[&Piece]) -> Result<Tensors> {
        let mut values = Tensors::new();
        for piece in pieces {
            let key = serde_json::to_string(piece).map_err(Error::failed)?;
            values.extend(self.store.value(&piece.stored)?.map(|value| (key, value)));
        }
        Ok(values)
    }

    /// Joins what each rank has given as its [`values_of`](Self::values_of) one tensor.
    fn whole_from(&self, parts: Vec<Tensors>) -> Result<Tensors> {
        let described = |(key, part): (String, Tensor)| {
            Ok((serde_json::from_str(&key).map_err(Error::failed)?, part))
        };
        let mut whole =
            join(parts.into_iter().flatten().map(described).collect::<Result<Vec<_>>>()?)?;
        for tensor in whole.values_mut() {
            *tensor = relayout(tensor, Layout::ChannelsLast, Layout::Standard)?;
            if self.is_sharded {
                *tensor = tensor.spooled()?;
            }
        }
        Ok(whole)
    }

    /// The true value of each tensor that passes the test, on every rank. For those that nobody
    /// holds, that is rank 0's.
    pub fn true_values(
        &self,
        job: &Job,
        store: &Store,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Tensors> {
        let held = self.gather(job, store, &wanted)?;
        let mut all =
            store.get(|name| job.rank() == 0 && wanted(name) && !held.contains_key(name))?;
        all.extend(held);
        job.broadcast_tensors(all)
    }

    /// Puts the [`true_values`](Self::true_values) into every rank's store.
    pub fn spread(&self, job: &Job, store: &Store, wanted: impl Fn(&str) -> bool) -> Result<()> {
        store.set(&self.true_values(job, store, wanted)?)
    }
}

impl Owners<'_> {
    /// Rounds the replica's weights as the wire does, so that a resumed run goes on to the same bits.
    pub fn round_replica(&self, store: &Store) -> Result<()> {
        let Some(code) = self.down else { return Ok(()) };
        let stored = store.get(|_| true)?;
        let tensors = self.parameters.iter().map(|(name, _)| as_stored(&stored[name]));
        let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
        for slice in &self.slices {
            let mut values = Vec::new();
            for (parameter, range) in &slice.pieces {
                values.extend_from_slice(&floats(&mut tensors[*parameter])[range.clone()]);
            }
            code.round(&mut values);
            for (parameter, range) in slice.pieces.iter().rev() {
                let rounded = values.split_off(values.len() - range.len());
                floats(&mut tensors[*parameter])[range.clone()].copy_from_slice(&rounded);
            }
        }
        let restore = |((name, _), tensor): (&(String, _), Tensor)| {
            Ok((name.clone(), relayout(&tensor, Layout::ChannelsLast, Layout::Standard)?))
        };
        store.set(&self.parameters.iter().zip(tensors).map(restore).collect::<Result<_>>()?)
    }
}
