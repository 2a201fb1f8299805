//! One arena for each device, which all plans of a graph use in turn. No plan expects anything of
//! the bytes that it finds there.

use std::{collections::HashMap, sync::Arc};

use purine_core::{Device, Result};
use purine_cuda::Gpu;

use super::memory::copiers;
use crate::{
    arena::Arena,
    gpu,
    plan::{Plan, Region},
};

#[derive(Default)]
pub struct Arenas(HashMap<Device, Block>);

/// One device's arena.
pub struct Block {
    bytes: usize,
    /// Empty if the device is a GPU.
    pub host: Arc<Arena>,
    pub gpu: Option<Arc<purine_cuda::Memory>>,
}

/// What a plan asks of one device's arena.
struct Need {
    device: Device,
    bytes: usize,
    /// A GPU that copies from or to it, so that it must be pinned.
    copier: Option<&'static Gpu>,
}

impl Arenas {
    /// Whether a plan and its prologue fit as they are.
    pub fn hold(&self, plan: &Plan) -> bool {
        needs(plan).iter().all(|need| self.meet(need))
    }

    /// Replaces each arena that is too small for a plan. The old one is freed first, unless
    /// something still holds it.
    pub fn grow_for(&mut self, plan: &Plan) -> Result<()> {
        for mut need in needs(plan) {
            if self.meet(&need) {
                continue;
            }
            need.bytes = need.bytes.max(self.0.remove(&need.device).map_or(0, |old| old.bytes));
            self.0.insert(need.device, Block::new(&need)?);
        }
        Ok(())
    }

    /// The arena of a device that a plan which fits uses.
    pub fn of(&self, device: Device) -> &Block {
        &self.0[&device]
    }

    /// The bytes of each.
    pub fn sizes(&self) -> impl Iterator<Item = (Device, usize)> {
        self.0.iter().map(|(&device, block)| (device, block.bytes))
    }

    /// Gives the system the host's memory back until the next step. None may be in flight.
    pub fn release(&mut self) {
        for block in self.0.values() {
            // SAFETY: only steps use these bytes, and they expect nothing of them.
            unsafe { block.host.release() };
        }
    }

    fn meet(&self, need: &Need) -> bool {
        self.0.get(&need.device).is_some_and(|block| {
            block.bytes >= need.bytes && (need.copier.is_none() || block.host.is_pinned())
        })
    }
}

impl Block {
    fn new(&Need { device, bytes, copier }: &Need) -> Result<Self> {
        let gpu = gpu::of(device)?.map(|gpu| purine_cuda::Memory::new(gpu, bytes)).transpose()?;
        let host = match (&gpu, copier) {
            (Some(_), _) => Arena::new(0)?,
            (None, Some(copier)) => Arena::pinned(bytes, copier)?,
            (None, None) => Arena::new(bytes)?,
        };
        Ok(Self { bytes, host: host.into(), gpu: gpu.map(Arc::new) })
    }
}

/// A prologue runs only between steps, so it uses the same arenas.
fn needs(plan: &Plan) -> Vec<Need> {
    let mut needs = plan.prologue.as_deref().map(needs).unwrap_or_default();
    for (region, copier) in plan.regions.iter().zip(copiers(plan)) {
        if let &Region::Arena { bytes, device } = region {
            needs.push(Need { device, bytes, copier });
        }
    }
    needs
}
