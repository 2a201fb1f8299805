//! The executor as its users see it: a graph, and series of steps that may each have other sizes.

use std::{collections::VecDeque, sync::Arc};

use purine_core::{Device, Graph, Result, Sizes};

use super::{
    instance::Instance,
    meter::{Span, Usage},
    plans::{Plans, usual_sizes},
};
use crate::{
    machine::Machine,
    store::{Lease, Store},
};

/// A graph with its plans, which share one arena for each device.
pub struct Executor {
    pub(super) plans: Plans,
    store: Arc<Store>,
    /// The number of steps ever submitted, to all plans together.
    submitted: usize,
    /// What stands for the plans' graphs until there is one. See [`rehearse`](Self::rehearse).
    rehearsal: Option<Graph>,
}

/// Whether any blob of a graph has a named size.
pub fn is_named(graph: &Graph) -> bool {
    graph.blobs().any(|blob| graph[blob].ty.shape.is_named())
}

impl Executor {
    /// Takes a graph that has been through no pass, and makes no plan yet. State that the store
    /// lacks will get its first value from `seed`.
    pub fn of(graph: Graph, machine: &Arc<Machine>, store: &Arc<Store>, seed: u64) -> Result<Self> {
        let plans = Plans::new(graph, machine, store, seed);
        Ok(Self { plans, store: store.clone(), submitted: 0, rehearsal: None })
    }

    /// Chooses whether later plans compute activations again, to save memory.
    pub fn set_recompute(&mut self, recompute: bool) {
        self.plans.recompute = recompute;
    }

    /// Gives the store every state that the plans will use, before any sizes are known. Passes add
    /// some, such as the scale of the loss, so the graph is compiled at usual values of these names.
    pub fn rehearse(&mut self, names: &[String]) -> Result<()> {
        // If the graph takes no usual sizes, the first step tells whether it takes any.
        if let Ok(sizes) = usual_sizes(self.plans.graph(), names, &Sizes::new()) {
            self.rehearsal = Some(self.plans.compiled(&sizes)?);
        }
        let graph = self.graph();
        let prologue = graph.prologue.as_deref();
        let is_derived = |name: &str| {
            prologue.is_some_and(|it| it.find(name).is_some_and(|blob| it.next_of(blob).is_some()))
        };
        for (state, blob) in graph.states().filter(|(state, _)| !is_derived(&state.name)) {
            self.store.bind(state, &graph[blob].ty, self.plans.resources.seed)?;
        }
        Ok(())
    }

    /// Makes current a plan for these sizes and at least so many samples.
    pub fn select(&mut self, sizes: &Sizes, batch: usize) -> Result<()> {
        self.start().select(sizes, batch)
    }

    /// The compiled graph of the current plan. The graphs of all plans have the same state.
    pub fn graph(&self) -> &Graph {
        let rehearsal = self.rehearsal.as_ref().filter(|_| self.plans.instance().is_none());
        rehearsal.unwrap_or(self.plans.graph())
    }

    /// The bytes of each device's arena.
    pub fn arenas(&self) -> impl Iterator<Item = (Device, usize)> {
        self.plans.resources.arenas.sizes()
    }

    /// Lets other work have the arenas' memory until the next step.
    pub fn release_arenas(&mut self) {
        self.plans.resources.arenas.release();
        crate::arena::release_free_memory();
    }

    pub fn usage(&self) -> Usage {
        self.plans.resources.meter.usage()
    }

    /// Starts or stops recording when each node runs.
    pub fn record(&self, on: bool) {
        self.plans.resources.meter.trace(on);
    }

    /// Takes what has been recorded.
    pub fn spans(&self) -> Vec<Span> {
        self.plans.resources.meter.take_spans()
    }

    /// Begins a series of steps, which holds the store from its first step on.
    pub fn start(&mut self) -> Run<'_> {
        Run {
            plans: &mut self.plans,
            store: &self.store,
            submitted: &mut self.submitted,
            lease: None,
            drained: VecDeque::new(),
            delivered: Vec::new(),
        }
    }
}

/// The outputs of a step, copied out of the arena.
type Outputs = Vec<Vec<u8>>;

/// A series of steps. Dropping it waits for those in flight.
pub struct Run<'a> {
    plans: &'a mut Plans,
    store: &'a Store,
    submitted: &'a mut usize,
    /// Held once the current plan has begun its steps.
    lease: Option<Lease<'a>>,
    /// Of the steps that finished to make way for another plan, and have not been waited for.
    drained: VecDeque<Outputs>,
    /// Those of them that [`wait`](Self::wait) last gave.
    delivered: Outputs,
}

impl Run<'_> {
    /// Chooses the plan of the next steps: one for these sizes and at least so many samples.
    ///
    /// Two plans cannot use the arenas at once, so a change first lets the steps in flight finish.
    /// Those need no later step of any rank, so other ranks need not know of it.
    pub fn select(&mut self, sizes: &Sizes, batch: usize) -> Result<()> {
        if self.plans.is_ready_for(sizes, batch) {
            return Ok(());
        }
        while self.running() > 0 {
            let outputs = self.plans.instance_mut().wait()?;
            self.drained.push_back(outputs.into_iter().map(<[u8]>::to_vec).collect());
        }
        self.end();
        // Only now, so that no step disturbs the timing of a GPU's trials.
        let plan = self.plans.plan_for(sizes, batch)?;
        self.plans.switch_to(sizes, plan)
    }

    /// The compiled graph of the current plan.
    pub fn graph(&self) -> &Graph {
        self.plans.graph()
    }

    fn running(&self) -> usize {
        self.plans.instance().map_or(0, Instance::in_flight)
    }

    /// The steps that have been submitted and not yet waited for.
    pub fn in_flight(&self) -> usize {
        self.drained.len() + self.running()
    }

    /// The number that the next step will have, which is in the tags of its messages.
    pub fn next_step(&self) -> usize {
        *self.submitted
    }

    /// Records when each node runs, from now on.
    pub fn record(&self) {
        self.plans.resources.meter.trace(true);
    }

    /// Starts a step of `batch` samples with the current plan. `feed` fills each input, given its
    /// index.
    pub fn submit(&mut self, batch: usize, feed: impl FnMut(usize, &mut [u8])) {
        if self.lease.is_none() {
            self.lease = Some(self.store.lease(!self.graph().updates().is_empty()));
            self.plans.instance_mut().begin(*self.submitted);
        }
        self.plans.instance_mut().submit(batch, feed);
        *self.submitted += 1;
    }

    /// Works until the oldest step has finished, and gives its outputs in the graph's order.
    pub fn wait(&mut self) -> Result<Vec<&[u8]>> {
        let Some(outputs) = self.drained.pop_front() else {
            return self.plans.instance_mut().wait();
        };
        self.delivered = outputs;
        Ok(self.delivered.iter().map(Vec::as_slice).collect())
    }

    fn end(&mut self) {
        if let Some(_lease) = self.lease.take() {
            self.plans.instance_mut().end();
        }
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
