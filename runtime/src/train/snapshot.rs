//! A copy of all that steps change, from which a run can go through them again to the same bits.
//!
//! Steps update their state in place, two at a time, so the weights that a step had are gone before
//! its loss is seen. Keeping them would cost every step a copy. A snapshot now and then costs little.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
};

use purine_core::{BlobType, Error, Result, Tensor, file::Tensors};

use super::progress::Position;
use crate::{Model, distribute::Bound, store::Store};

/// The rest of a larger copy goes to a temporary file, so that a run needs no more memory for it.
const MAX_IN_MEMORY: usize = 16 << 20;

/// Tensors that are put away.
#[derive(Default)]
struct Spool {
    in_memory: Tensors,
    bytes_in_memory: usize,
    file: Option<File>,
    in_file: Vec<(String, BlobType)>,
}

impl Spool {
    /// Returns whether they are all finite.
    fn append(&mut self, tensors: Tensors) -> io::Result<bool> {
        let are_finite = tensors.values().all(Tensor::is_finite);
        for (name, tensor) in tensors {
            let bytes = tensor.bytes();
            if self.bytes_in_memory + bytes.len() <= MAX_IN_MEMORY {
                self.bytes_in_memory += bytes.len();
                self.in_memory.insert(name, tensor);
                continue;
            }
            let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
            self.file.insert(file).write_all(bytes)?;
            self.in_file.push((name, tensor.ty()));
        }
        Ok(are_finite)
    }

    fn read_into(&mut self, store: &Store) -> Result<()> {
        store.set(&self.in_memory)?;
        let Some(file) = &mut self.file else { return Ok(()) };
        file.rewind().map_err(Error::failed)?;
        for (name, ty) in &self.in_file {
            let mut tensor = Tensor::zeros(ty.dtype, &ty.shape.dims(0))?;
            file.read_exact(tensor.bytes_mut()).map_err(Error::failed)?;
            store.set(&[(name.clone(), tensor)].into())?;
        }
        Ok(())
    }
}

/// Each rank has its own. All take and restore theirs together.
pub struct Snapshot {
    pub position: Position,
    own: Spool,
    /// On rank 0, what shard services hold.
    served: Spool,
}

impl Snapshot {
    /// Gives none if some rank has a value that is not finite, or no room for its copy.
    pub fn take(model: &Model, step: &Bound, position: Position) -> Result<Option<Self>> {
        let mut snapshot = Self { position, own: Spool::default(), served: Spool::default() };
        let mut is_sound = snapshot.served.append(served_state(model, step)?).unwrap_or(false);
        for name in updated_states(step) {
            let value = model.store.value(name)?.map(|it| (name.into(), it)).into_iter().collect();
            is_sound = is_sound && snapshot.own.append(value).unwrap_or(false);
        }
        Ok((!model.machine.job.any(!is_sound)?).then_some(snapshot))
    }

    pub fn restore(&mut self, model: &Model, step: &Bound) -> Result<()> {
        let mut restore = || {
            let served = Store::default();
            self.own.read_into(&model.store)?;
            self.served.read_into(&served)?;
            step.holdings.deal(&served)
        };
        model.machine.job.agree(restore())
    }
}

/// The name of a state that some rank has a NaN or an infinity in. All ranks call this together.
pub fn unsound_state(model: &Model, step: &Bound) -> Result<Option<String>> {
    let served = served_state(model, step)?.into_iter();
    let mut names: Vec<_> =
        served.filter(|(_, it)| !it.is_finite()).map(|(name, _)| name).collect();
    for name in updated_states(step) {
        if model.store.any(name, |value| !value.is_finite())? {
            let piece = step.holdings.pieces.iter().find(|piece| piece.stored == name);
            names.push(piece.map_or(name, |piece| &piece.whole).into());
        }
    }
    // A weight means more to a user than its momentum does.
    let all = model.machine.job.all_gather(&names)?.into_iter().flatten();
    Ok(all.min_by_key(|name| (!model.has_weight(name), name.clone())))
}

fn updated_states(step: &Bound) -> impl Iterator<Item = &str> {
    let graph = step.executor.graph();
    graph.updates().iter().map(|update| graph.label(update.state))
}

fn served_state(model: &Model, step: &Bound) -> Result<Tensors> {
    match step.holdings.table {
        Some(_) => step.holdings.gather(&model.machine.job, &model.store, |_| true),
        None => Ok(Tensors::new()),
    }
}
