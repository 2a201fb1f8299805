//! Gives a plan's regions their memory, on the host and on GPUs.

use std::sync::Arc;

use purine_core::Result;
use purine_cuda::Gpu;

use super::instance::Resources;
use crate::{
    arena::Arena,
    gpu,
    plan::{Plan, Region, Work},
    store::Entry,
};

pub struct Memory {
    /// For each region. That of a region on a GPU is not used.
    pub host: Vec<Arc<Arena>>,
    /// For each region, if it is on a GPU.
    pub gpu: Vec<Option<Arc<purine_cuda::Memory>>>,
    /// Each state's region and entry, and whether the plan changes it.
    states: Vec<(usize, Arc<Entry>, bool)>,
}

/// For each region of the host's, a GPU that copies from it or to it.
pub fn copiers(plan: &Plan) -> Vec<Option<&'static Gpu>> {
    let mut copiers = vec![None; plan.regions.len()];
    let bursts = plan.nodes.iter().filter_map(|node| node.burst());
    for (node, launch) in bursts.flat_map(|burst| burst.launches()) {
        match launch.work {
            Work::Upload => copiers[node.inputs[0].region] = Some(launch.gpu),
            Work::Download => copiers[node.outputs[0].region] = Some(launch.gpu),
            Work::Kernel(_) | Work::Fetch(_) | Work::Collective(_) => {}
        }
    }
    copiers
}

impl Memory {
    /// State that is not derived and that the store lacks gets its first value.
    pub fn new(plan: &Plan, resources: &Resources) -> Result<Self> {
        let &Resources { store: ref common, ref derived, ref arenas, seed, .. } = resources;
        let mut memory = Self { host: Vec::new(), gpu: Vec::new(), states: Vec::new() };
        for (index, (region, copier)) in plan.regions.iter().zip(copiers(plan)).enumerate() {
            let (host, on_gpu) = match (region, gpu::of(plan.device_of(region))?) {
                (&Region::Arena { device, .. }, _) => {
                    let block = arenas.of(device);
                    (block.host.clone(), block.gpu.clone())
                }
                (&Region::State(blob), gpu) => {
                    let node = &plan.graph[blob];
                    let state = node.state().expect("the planner found it to be state");
                    let store = if derived.has(&state.name) { derived } else { &**common };
                    if let Some(gpu) = copier {
                        store
                            .bind(state, &node.ty, seed)
                            .map(drop)
                            .and(store.pin(&state.name, gpu))?;
                    }
                    let entry = store.bind(state, &node.ty, seed)?;
                    memory.states.push((index, entry.clone(), plan.graph.next_of(blob).is_some()));
                    (entry.host.clone(), gpu.map(|gpu| entry.on(gpu)).transpose()?)
                }
            };
            memory.host.push(host);
            memory.gpu.push(on_gpu);
        }
        Ok(memory)
    }

    /// The versions of the states that the plan only reads.
    pub fn versions(&self) -> Vec<u64> {
        let read = self.states.iter().filter(|(_, _, changes)| !changes);
        read.map(|(_, entry, _)| entry.version()).collect()
    }

    /// Brings each state to where the plan reads it. The caller has the store's lease.
    pub fn refresh(&self) -> Result<()> {
        let mut states = self.states.iter();
        states.try_for_each(|(region, entry, changes)| {
            entry.refresh(self.gpu[*region].as_ref(), *changes)
        })
    }
}
