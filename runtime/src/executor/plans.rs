//! A graph, and a bounded cache of its plans for the values of its named sizes that have been met.

use std::sync::Arc;

use purine_compile::{
    Target,
    collective::{AllGather, is_collective},
    compile,
    message::Message,
};
use purine_core::{AnyOp, Graph, Result, Sizes, passes::specialise_with};

use super::instance::{Instance, Resources};
use crate::{Job, machine::Machine, plan::Plan, store::Store};

/// The most plans that are kept: one for each length of a sequence of up to 512.
const MAX_PLANS: usize = 512;
/// The most ops that they have together, of which each takes about ten kilobytes.
const MAX_OPS: usize = 1 << 17;
/// So many plans are kept however large they are.
const MIN_PLANS: usize = 8;
/// What [`usual_sizes`] tries, in turn. A table of positions sets a limit from above, and a stack of
/// poolings one from below.
const USUAL_SIZES: [usize; 12] = [128, 64, 32, 16, 8, 4, 2, 1, 224, 256, 512, 1024];

pub struct Plans {
    /// Before any pass.
    graph: Graph,
    /// The least recently used first. The last is the current one.
    kept: Vec<Kept>,
    pub resources: Resources,
    /// Whether the plans compute activations again, to save memory.
    pub recompute: bool,
    /// The process that has the instances' threads. A forked one needs its own.
    process: u32,
}

struct Kept {
    sizes: Sizes,
    plan: Arc<Plan>,
    /// Made again after an arena has grown, since it and its CUDA graphs hold the old addresses.
    instance: Option<Instance>,
}

/// The graph at these values of its named sizes.
pub fn at_sizes(graph: &Graph, sizes: &Sizes) -> Result<Graph> {
    // The type of what comes from another rank is no attribute.
    specialise_with(graph, sizes, &|op| {
        if let Some(gather) = op.downcast::<AllGather>() {
            return Ok(Some(gather.at(sizes)?.into()));
        }
        op.downcast::<Message>().map(|message| Ok(message.at(sizes)?.into())).transpose()
    })
}

/// Values for some names that the graph accepts, for when no data says which are wanted.
pub fn usual_sizes(graph: &Graph, names: &[String], given: &Sizes) -> Result<Sizes> {
    let attempt = |value: usize| {
        let mut sizes: Sizes = names.iter().map(|name| (name.clone(), value)).collect();
        sizes.extend(given.clone());
        at_sizes(graph, &sizes).map(|_| sizes)
    };
    let [first, others @ ..] = USUAL_SIZES;
    attempt(first).or_else(|refusal| others.iter().find_map(|&it| attempt(it).ok()).ok_or(refusal))
}

impl Plans {
    pub fn new(graph: Graph, machine: &Arc<Machine>, store: &Arc<Store>, seed: u64) -> Self {
        let travels = |op: &AnyOp| op.is::<Message>() || is_collective(op);
        let has_messages = graph.ops().any(|op| travels(&graph[op].op));
        let job = if has_messages { machine.job.clone() } else { Job::default() };
        let resources = Resources::new(machine, store, job, seed);
        Self { graph, kept: Vec::new(), resources, recompute: false, process: std::process::id() }
    }

    /// The current plan's graph, or the one before any pass if there is no plan yet.
    pub fn graph(&self) -> &Graph {
        self.kept.last().map_or(&self.graph, |kept| &kept.plan.graph)
    }

    pub fn instance(&self) -> Option<&Instance> {
        self.kept.last()?.instance.as_ref()
    }

    pub fn instance_mut(&mut self) -> &mut Instance {
        let instance = self.kept.last_mut().and_then(|kept| kept.instance.as_mut());
        instance.expect("a plan is selected before it is run")
    }

    /// Whether the current plan serves for such a step.
    pub fn is_ready_for(&self, sizes: &Sizes, batch: usize) -> bool {
        let serves = |kept: &Kept| kept.sizes == *sizes && kept.plan.batch >= batch;
        self.kept.last().is_some_and(serves)
            && self.instance().is_some()
            && self.process == std::process::id()
    }

    /// Finds or makes a plan.
    pub fn plan_for(&self, sizes: &Sizes, batch: usize) -> Result<Arc<Plan>> {
        let target = Target { sizes_vary: !sizes.is_empty(), ..self.resources.machine.target() };
        let plan = match self.kept.iter().find(|kept| kept.sizes == *sizes) {
            Some(kept) if kept.plan.batch >= batch => return Ok(kept.plan.clone()),
            Some(kept) => Plan::new(kept.plan.graph.clone(), batch, &target)?,
            None => Plan::new(self.compiled(sizes)?, batch, &target)?,
        };
        plan.check_memory()?;
        Ok(plan.into())
    }

    /// The compiled graph for these sizes, which prepares no kernel.
    pub fn compiled(&self, sizes: &Sizes) -> Result<Graph> {
        let target = Target { recompute: self.recompute, ..self.resources.machine.target() };
        compile(&self.specialised(sizes)?, &target)
    }

    fn specialised(&self, sizes: &Sizes) -> Result<Graph> {
        if sizes.is_empty() && !super::is_named(&self.graph) {
            return Ok(self.graph.clone());
        }
        at_sizes(&self.graph, sizes)
    }

    /// Makes a plan the current one. No step may be in flight.
    pub fn switch_to(&mut self, sizes: &Sizes, plan: Arc<Plan>) -> Result<()> {
        let process = std::process::id();
        let must_grow = !self.resources.arenas.hold(&plan);
        if must_grow || self.process != process {
            self.kept.iter_mut().for_each(|kept| kept.instance = None);
            self.resources.arenas.grow_for(&plan)?;
            self.process = process;
        }
        let old = self.kept.iter().position(|kept| kept.sizes == *sizes);
        let old = old.map(|index| self.kept.remove(index));
        let mut instance = match old.filter(|old| Arc::ptr_eq(&old.plan, &plan)) {
            Some(Kept { instance: Some(instance), .. }) => instance,
            _ => Instance::new(&plan, &self.resources)?,
        };
        if let Some(last) = self.instance() {
            instance.inherit_from(last);
        }
        if self.kept.is_empty() {
            // Later plans reuse what the first has freed, and must not stop the run for this.
            crate::arena::release_free_memory();
        }
        self.kept.push(Kept { sizes: sizes.clone(), plan, instance: Some(instance) });
        self.evict();
        Ok(())
    }

    fn evict(&mut self) {
        let ops = self.kept.iter().rev().map(|kept| kept.plan.ops());
        let surplus = self.kept.len() - room_for(ops);
        if surplus > 0 {
            self.kept.drain(..surplus);
            self.resources.derived.forget_unbound();
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.kept.len()
    }
}

/// How many plans of these numbers of ops are kept, from the first on.
pub(super) fn room_for(ops: impl Iterator<Item = usize>) -> usize {
    let mut total = 0;
    let fits = |&(index, ops): &(usize, usize)| {
        total += ops;
        index < MIN_PLANS || total <= MAX_OPS
    };
    ops.take(MAX_PLANS).enumerate().take_while(fits).count()
}
