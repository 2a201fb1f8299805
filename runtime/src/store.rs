//! The values of state, by name. Plans for training, validation and prediction all work in the
//! same store, in place. A spooled value stays in its file until a plan needs it.

#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use purine_core::{
    BlobType, Context, DType, ErrorKind, Layout, Result, State, Tensor, bail, file::Tensors,
};
use purine_cuda::{Gpu, Memory};
use purine_ops::layout::relayout;

use crate::arena::Arena;

#[derive(Default)]
pub struct Store {
    entries: Mutex<BTreeMap<String, Slot>>,
    /// Held by whoever touches the entries' bytes.
    access: RwLock<()>,
}

enum Slot {
    Resident(Arc<Entry>),
    Spooled(Tensor),
}

/// One state's value. Each GPU that uses it has a copy, and those that are behind catch up on demand.
pub struct Entry {
    ty: BlobType,
    pub host: Arc<Arena>,
    copies: Mutex<Copies>,
}

#[derive(Default)]
struct Copies {
    /// Each with whether it is up to date.
    on_gpus: Vec<(Arc<Memory>, bool)>,
    host_is_behind: bool,
    /// How often the value may have changed.
    version: u64,
}

/// The right to use a store's bytes.
pub enum Lease<'a> {
    Read { _guard: RwLockReadGuard<'a, ()> },
    Write { _guard: RwLockWriteGuard<'a, ()> },
}

impl Store {
    fn entries(&self) -> MutexGuard<'_, BTreeMap<String, Slot>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lease(&self, write: bool) -> Lease<'_> {
        match write {
            true => {
                Lease::Write { _guard: self.access.write().unwrap_or_else(PoisonError::into_inner) }
            }
            false => {
                Lease::Read { _guard: self.access.read().unwrap_or_else(PoisonError::into_inner) }
            }
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries().contains_key(name)
    }

    /// A state's entry, which gets its first value if it has none yet.
    pub fn bind(&self, state: &State, ty: &BlobType, seed: u64) -> Result<Arc<Entry>> {
        if !self.has(&state.name) {
            // Without the lock, so that several threads can draw values.
            let first = Slot::Resident(Entry::holding(&state.first_value(ty, seed)?)?);
            self.entries().entry(state.name.clone()).or_insert(first);
        }
        let mut entries = self.entries();
        let Some(slot) = entries.get_mut(&state.name) else {
            bail!("`{}` was removed while a step was being planned", state.name);
        };
        let entry = match slot {
            Slot::Resident(entry) => entry.clone(),
            Slot::Spooled(tensor) => Entry::holding(tensor)?,
        };
        *slot = Slot::Resident(entry.clone());
        entry.ty.expect("the stored value", ty).within(&state.name)?;
        Ok(entry)
    }

    /// Moves a value to pinned memory, unless a plan is already bound to it. Copies between it and
    /// a GPU are right either way, but only then do they leave the host free.
    pub fn pin(&self, name: &str, gpu: &'static Gpu) -> Result<()> {
        let mut entries = self.entries();
        let Some(Slot::Resident(entry)) = entries.get_mut(name) else { return Ok(()) };
        let unbound = Arc::get_mut(entry);
        let Some(entry) = unbound.filter(|entry| !entry.host.is_pinned()) else { return Ok(()) };
        let len = entry.ty.bytes(0)?;
        let pinned = Arena::pinned(len, gpu)?;
        // SAFETY: nobody else has either memory.
        unsafe { pinned.write(0..len).copy_from_slice(entry.host.read(0..len)) };
        entry.host = Arc::new(pinned);
        Ok(())
    }

    /// Sets values. Plans that are already bound to them see the change.
    pub fn set(&self, tensors: &Tensors) -> Result<()> {
        let _lease = self.lease(true);
        let mut entries = self.entries();
        for (name, tensor) in tensors {
            match entries.get(name) {
                Some(slot @ Slot::Resident(entry))
                    if entry.ty == tensor.ty() && (slot.is_bound() || !tensor.is_spooled()) =>
                {
                    // SAFETY: the lease keeps every run and every reader out.
                    unsafe { entry.write(tensor)? }
                }
                _ if tensor.is_spooled() => {
                    entries.insert(name.clone(), Slot::Spooled(tensor.clone()));
                }
                _ => _ = entries.insert(name.clone(), Slot::Resident(Entry::holding(tensor)?)),
            }
        }
        Ok(())
    }

    /// Moves the values whose names pass the test to temporary files, unless a plan is bound to them.
    pub fn spool(&self, wanted: impl Fn(&str) -> bool) -> Result<()> {
        for name in self.names(wanted) {
            if let Some(value) = self.value(&name)? {
                self.set(&[(name, value.spooled()?)].into())?;
            }
        }
        Ok(())
    }

    pub fn names(&self, wanted: impl Fn(&str) -> bool) -> Vec<String> {
        self.entries().keys().filter(|name| wanted(name)).cloned().collect()
    }

    /// Copies of the values whose names pass the test.
    pub fn get(&self, wanted: impl Fn(&str) -> bool) -> Result<Tensors> {
        let lease = self.lease(false);
        let copy =
            |(name, slot): (&String, &Slot)| Ok((name.clone(), slot.copy(&lease).within(name)?));
        self.entries().iter().filter(|(name, _)| wanted(name)).map(copy).collect()
    }

    /// A copy of one value.
    pub fn value(&self, name: &str) -> Result<Option<Tensor>> {
        let lease = self.lease(false);
        self.entries().get(name).map(|slot| slot.copy(&lease).within(name)).transpose()
    }

    /// Whether any element of an `f32` state passes the test. Nothing is copied.
    pub fn any(&self, name: &str, test: impl Fn(f32) -> bool) -> Result<bool> {
        let _lease = self.lease(false);
        let entries = self.entries();
        let passes = |bytes: &[u8]| bytemuck::cast_slice(bytes).iter().copied().any(test);
        match entries.get(name) {
            Some(Slot::Spooled(tensor)) if tensor.dtype() == DType::F32 => Ok(tensor.read(passes)),
            Some(Slot::Resident(entry)) if entry.ty.dtype == DType::F32 => {
                entry.refresh(None, false).within(name)?;
                // SAFETY: the lease keeps every writer out.
                Ok(passes(unsafe { entry.host.read(0..entry.ty.bytes(0)?) }))
            }
            _ => Ok(false),
        }
    }

    /// The memory that its values take on a GPU, or else on the host.
    pub fn bytes_on(&self, gpu: Option<&'static Gpu>) -> usize {
        let bytes = |slot: &Slot| match slot {
            Slot::Resident(entry) if gpu.is_none_or(|gpu| entry.is_on(gpu)) => {
                entry.ty.bytes(0).ok()
            }
            _ => None,
        };
        self.entries().values().filter_map(bytes).sum()
    }

    /// Runs work that adds values. If it runs out of memory, those are forgotten again, which leaves
    /// room for finding out what would fit.
    pub fn tentatively<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before: HashSet<String> = self.entries().keys().cloned().collect();
        work().inspect_err(|error| {
            if error.kind() == ErrorKind::Memory {
                self.forget(|name| !before.contains(name));
            }
        })
    }

    /// Forgets the values whose names pass the test, so that they start afresh.
    pub fn forget(&self, unwanted: impl Fn(&str) -> bool) {
        self.entries().retain(|name, _| !unwanted(name));
    }

    /// Forgets the values that no plan is bound to.
    pub fn forget_unbound(&self) {
        self.entries().retain(|_, slot| slot.is_bound());
    }
}

impl Slot {
    fn is_bound(&self) -> bool {
        matches!(self, Self::Resident(entry) if Arc::strong_count(entry) > 1)
    }

    fn copy(&self, _: &Lease) -> Result<Tensor> {
        let entry = match self {
            Self::Resident(entry) => entry,
            Self::Spooled(tensor) => return Ok(tensor.clone()),
        };
        entry.refresh(None, false)?;
        let mut tensor = Tensor::zeros(entry.ty.dtype, &entry.ty.shape.dims(0))?;
        // SAFETY: the lease keeps every writer out.
        tensor.bytes_mut().copy_from_slice(unsafe { entry.host.read(0..entry.ty.bytes(0)?) });
        relayout(&tensor, Layout::ChannelsLast, Layout::Standard)
    }
}

impl Entry {
    fn holding(tensor: &Tensor) -> Result<Arc<Self>> {
        let host = Arc::new(Arena::new(tensor.bytes().len())?);
        let entry = Self { ty: tensor.ty(), host, copies: Mutex::default() };
        // SAFETY: nobody else has this memory yet.
        unsafe { entry.write(tensor)? };
        Ok(Arc::new(entry))
    }

    /// A number that differs after anything has had the right to change the value.
    pub fn version(&self) -> u64 {
        self.copies().version
    }

    fn copies(&self) -> MutexGuard<'_, Copies> {
        self.copies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_on(&self, gpu: &Gpu) -> bool {
        self.copies().on_gpus.iter().any(|(memory, _)| std::ptr::eq(memory.gpu(), gpu))
    }

    /// The value's memory on a GPU.
    pub fn on(&self, gpu: &'static Gpu) -> Result<Arc<Memory>> {
        let on_gpus = &mut self.copies().on_gpus;
        if let Some((memory, _)) =
            on_gpus.iter().find(|(memory, _)| std::ptr::eq(memory.gpu(), gpu))
        {
            return Ok(memory.clone());
        }
        let memory = Arc::new(Memory::new(gpu, self.ty.bytes(0)?)?);
        on_gpus.push((memory.clone(), false));
        Ok(memory)
    }

    /// Brings one of its memories on GPUs up to date, or else the host's. If that is about to be
    /// changed, all others are then behind. The caller has a lease that allows what it will do.
    pub fn refresh(&self, wanted: Option<&Arc<Memory>>, changes: bool) -> Result<()> {
        let (Copies { on_gpus, host_is_behind, version }, len) =
            (&mut *self.copies(), self.ty.bytes(0)?);
        let index =
            wanted.and_then(|wanted| on_gpus.iter().position(|(own, _)| Arc::ptr_eq(own, wanted)));
        if !index.is_some_and(|index| on_gpus[index].1) {
            if let Some((newest, _)) =
                on_gpus.iter().find(|(_, current)| *current && *host_is_behind)
            {
                // SAFETY: nothing uses memory that is behind, and the lock keeps others from here.
                newest.read(unsafe { self.host.write(0..len) })?;
                *host_is_behind = false;
            }
            if let Some((memory, current)) = index.map(|index| &mut on_gpus[index]) {
                // SAFETY: the lease keeps every writer out.
                memory.write(unsafe { self.host.read(0..len) })?;
                *current = true;
            }
        }
        if changes {
            on_gpus
                .iter_mut()
                .enumerate()
                .for_each(|(i, (_, current))| *current = Some(i) == index);
            *host_is_behind = index.is_some();
            *version += 1;
        }
        Ok(())
    }

    /// # Safety
    /// Nothing else may be using the entry's memory.
    unsafe fn write(&self, tensor: &Tensor) -> Result<()> {
        let stored = tensor.read(|_| relayout(tensor, Layout::Standard, Layout::ChannelsLast))?;
        // SAFETY: the caller's promise.
        stored.read(|bytes| unsafe { self.host.write(0..bytes.len()) }.copy_from_slice(bytes));
        self.copies().host_is_behind = false;
        self.refresh(None, true)
    }
}
