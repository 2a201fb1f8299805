//! A plan with its memory, its threads and its count of steps.

use std::sync::{
    Arc, Mutex,
    atomic::Ordering::{Acquire, Relaxed},
};

use purine_core::{Graph, Result};

use super::{
    Counters, Gpus, IN_FLIGHT, Lane, Memory, Meter, RING, Shared, arenas::Arenas, meter::lock,
};
use crate::{Job, machine::Machine, plan::Plan, store::Store};

/// What the plans of one graph have in common.
pub struct Resources {
    pub machine: Arc<Machine>,
    pub store: Arc<Store>,
    /// The states that prologues derive from others. They are never saved.
    pub derived: Store,
    pub arenas: Arenas,
    /// The job that carries the messages, if there are any.
    pub job: Job,
    pub meter: Arc<Meter>,
    /// For the first values of state that the store lacks.
    pub seed: u64,
}

impl Resources {
    pub fn new(machine: &Arc<Machine>, store: &Arc<Store>, job: Job, seed: u64) -> Self {
        Self {
            machine: machine.clone(),
            store: store.clone(),
            derived: Store::default(),
            arenas: Arenas::default(),
            meter: Arc::new(Meter::new(&job)),
            job,
            seed,
        }
    }

    fn lanes(&self, plan: &Plan) -> Result<Vec<Arc<dyn Lane>>> {
        let for_gpus = plan.gpu_lanes.iter().map(|&lane| self.machine.gpu_lane(lane));
        let lanes = self.machine.cpus(plan.lanes)?.into_iter().map(Ok).chain(for_gpus);
        lanes.map(|lane| Ok(lane? as Arc<dyn Lane>)).collect()
    }
}

/// Steps run between [`begin`](Self::begin) and [`end`](Self::end), under the store's lease, and
/// while no other instance uses the arenas.
pub struct Instance {
    shared: Arc<Shared>,
    /// The numbers of steps ever submitted, and ever waited for.
    submitted: usize,
    finished: usize,
    /// What gives the states that are derived from others.
    prologue: Option<Box<Instance>>,
    /// The versions of the prologue's sources that the derived states follow from, unless they may
    /// follow from none.
    derived_from: Option<Vec<u64>>,
}

impl Instance {
    /// The arenas must hold the plan.
    pub fn new(plan: &Arc<Plan>, resources: &Resources) -> Result<Self> {
        let on_lanes = |plan: &Arc<Plan>, meter| {
            Self::on_lanes(plan.clone(), resources.lanes(plan)?, meter, resources)
        };
        let Some(prologue) = &plan.prologue else { return on_lanes(plan, resources.meter.clone()) };
        for update in prologue.graph.updates() {
            let blob = &prologue.graph[update.state];
            let state = blob.state().expect("only states are updated");
            resources.derived.bind(state, &blob.ty, resources.seed)?;
        }
        let step = on_lanes(plan, resources.meter.clone())?;
        let prologue = on_lanes(prologue, Arc::new(Meter::new(&Job::default())))?;
        Ok(Self { prologue: Some(prologue.into()), ..step })
    }

    pub fn on_lanes(
        plan: Arc<Plan>,
        lanes: Vec<Arc<dyn Lane>>,
        meter: Arc<Meter>,
        resources: &Resources,
    ) -> Result<Self> {
        let shared = Shared {
            memory: Memory::new(&plan, resources)?,
            gpus: Gpus::new(&plan)?,
            lanes,
            meter,
            job: resources.job.clone(),
            counters: Counters::new(plan.nodes.iter().map(|node| &node.edges)),
            steps_elsewhere: 0.into(),
            failed: false.into(),
            first_failure: Mutex::new(None),
            plan,
        };
        let shared = Arc::new(shared);
        Ok(Self { shared, submitted: 0, finished: 0, prologue: None, derived_from: None })
    }

    /// Takes over the derived states as another instance has left them, if it has the same ones.
    pub fn inherit_from(&mut self, other: &Self) {
        let Some((own, others)) = self.prologue.as_ref().zip(other.prologue.as_ref()) else {
            return;
        };
        if state_names(&own.shared.plan.graph).eq(state_names(&others.shared.plan.graph)) {
            self.derived_from.clone_from(&other.derived_from);
        }
    }

    /// Begins a series of steps, which follow so many of all plans together.
    pub fn begin(&mut self, steps: usize) {
        self.shared.steps_elsewhere.store(steps - self.submitted, Relaxed);
        self.refresh().unwrap_or_else(|error| self.shared.fail(error));
    }

    /// Brings the states to where the plan reads them. The prologue runs if its sources have changed
    /// since the step last ran, whose own updates keep the derived states right.
    fn refresh(&mut self) -> Result<()> {
        let Some(prologue) = &mut self.prologue else { return self.shared.memory.refresh() };
        if self.derived_from.take() != Some(prologue.shared.memory.versions()) {
            prologue.shared.memory.refresh()?;
            prologue.submit(0, |_, _| {});
            let derived = prologue.wait().map(drop);
            prologue.end();
            derived?;
        }
        self.shared.memory.refresh()?;
        self.derived_from = Some(prologue.shared.memory.versions());
        Ok(())
    }

    /// The steps that have been submitted and not yet waited for.
    pub fn in_flight(&self) -> usize {
        self.submitted - self.finished
    }

    /// Starts a step of `batch` samples. `feed` fills each input, given its index.
    pub fn submit(&mut self, batch: usize, mut feed: impl FnMut(usize, &mut [u8])) {
        let shared = &self.shared;
        let slot = self.submitted % RING;
        assert!(self.in_flight() < IN_FLIGHT && batch <= shared.plan.batch);
        for (index, operand) in shared.plan.feeds.iter().enumerate() {
            // SAFETY: inputs alternate, and the last step that used this one has finished.
            feed(index, unsafe { shared.write(operand, slot, batch) });
        }
        shared.counters.submit(self.submitted, batch, |root, slot| shared.enqueue(root, slot));
        self.submitted += 1;
    }

    /// Works until the oldest step has finished, and gives its outputs in the graph's order.
    pub fn wait(&mut self) -> Result<Vec<&[u8]>> {
        let slot = self.finish_oldest();
        let shared = &self.shared;
        if shared.failed.load(Acquire) {
            let cause = lock(&shared.first_failure).clone();
            return Err(cause.expect("the cause is stored before the flag"));
        }
        let batch = shared.counters.batch(slot);
        let graph = &shared.plan.graph;
        let samples =
            graph.outputs().iter().map(|&(_, blob)| graph[blob].share.samples(batch).len());
        // SAFETY: outputs alternate, and no step can be submitted while these borrow `self`.
        let read = |(operand, samples)| unsafe { shared.read(operand, slot, samples) };
        Ok(shared.plan.fetches.iter().zip(samples).map(read).collect())
    }

    fn finish_oldest(&mut self) -> usize {
        assert!(self.in_flight() > 0);
        let slot = self.finished % RING;
        self.shared.lanes[0].work_until(&|| self.shared.counters.has_finished(slot));
        self.finished += 1;
        slot
    }

    /// Waits for the steps in flight, and forgets any failure.
    pub fn end(&mut self) {
        while self.in_flight() > 0 {
            self.finish_oldest();
        }
        if self.shared.failed.swap(false, Relaxed) {
            self.shared.drain_gpus();
            self.derived_from = None;
        }
        *lock(&self.shared.first_failure) = None;
        // A GPU that cannot say when it ran has failed, and the run has reported that.
        let _ = self.shared.record_bursts();
    }
}

fn state_names(graph: &Graph) -> impl Iterator<Item = &str> {
    graph.states().map(|(state, _)| state.name.as_str())
}
