//! The GPUs' lanes: one thread queues each GPU's bursts, and others await them.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use purine_compile::collective::nccl::Nccl;
use purine_core::{Error, Result, Setting};
use purine_cuda::{self as cuda, Address, Event, Gpu, Replay, Role, Stream, nccl::Communicator};
use smallvec::SmallVec;

use super::{RING, Shared, meter::lock};
use crate::plan::{Burst, Launch, Node, Operand, Order, Plan, Work};

/// Fewer launches than this are no slower one by one than as a graph.
const WORTH_A_GRAPH: usize = 3;
/// The most batch sizes that a burst keeps graphs for. Others are launched one by one.
const REPLAYED_BATCHES: usize = 4;

/// What an executor keeps on its GPUs.
pub struct Gpus {
    /// By the burst's node.
    bursts: HashMap<usize, Queued>,
    /// The bursts with kernels that may refuse a value.
    checked: Vec<usize>,
    /// What carries the plan's collectives, if NCCL does.
    communicator: Option<Arc<Communicator>>,
    timings: Mutex<Vec<Timing>>,
}

/// What is kept for one burst.
struct Queued {
    /// For each slot, if anything waits for it.
    events: Vec<Event>,
    /// By the batch size, for even and odd steps. The first time, a burst is launched plainly, so
    /// that whatever the libraries load or allocate on first use is not captured.
    replays: Mutex<HashMap<usize, [Option<Replay>; 2]>>,
}

/// One traced run of a burst.
struct Timing {
    node: usize,
    step: usize,
    events: [Event; 2],
}

impl Gpus {
    pub fn new(plan: &Plan) -> Result<Self> {
        let (mut bursts, mut checked) = (HashMap::new(), Vec::new());
        for (index, burst) in
            plan.nodes.iter().enumerate().filter_map(|(i, node)| Some((i, node.burst()?)))
        {
            let events =
                (0..if burst.signals { RING } else { 0 }).map(|_| Event::new(burst.head().gpu));
            let events = events.collect::<Result<_, _>>()?;
            bursts.insert(index, Queued { events, replays: Mutex::default() });
            let refuses =
                burst.launches().any(|(_, launch)| launch.kernel().is_some_and(|k| k.may_refuse()));
            checked.extend(refuses.then_some(index));
        }
        let collective = plan.graph.ops().find_map(|op| plan.graph[op].op.downcast::<Nccl>());
        let communicator = collective.map(|launch| launch.communicator().clone());
        Ok(Self { bursts, checked, communicator, timings: Mutex::default() })
    }
}

impl Shared {
    fn burst(&self, index: usize) -> &Burst {
        self.plan.nodes[index].burst().expect("the planner made it a burst")
    }

    /// Does a node's work, on one of its GPU's lanes.
    pub(super) fn run_on_gpu(&self, order: &Order, index: usize, slot: usize) -> Result<()> {
        let done = match *order {
            Order::Await(burst) => self.await_burst(burst, slot),
            _ => self.queue(index, slot),
        };
        // The streams go on after NCCL has been aborted, with rubbish that must not leave them.
        let carried = self.gpus.communicator.as_ref().map_or(Ok(()), |it| it.check());
        carried.map_err(|error| self.job.explain_nccl(error.into())).and(done)
    }

    fn await_burst(&self, index: usize, slot: usize) -> Result<()> {
        let finished = self.gpus.bursts[&index].events[slot].synchronize();
        finished.map_err(|error| Error::from(error).within(self.burst(index).head().gpu))?;
        self.refusals()
    }

    fn refusals(&self) -> Result<()> {
        let launches = self.gpus.checked.iter().flat_map(|&index| self.burst(index).launches());
        let checks =
            launches.filter_map(|(member, launch)| Some((member, launch.kernel()?.check().err()?)));
        // All are taken, so that none is left for the next run.
        checks
            .collect::<Vec<_>>()
            .into_iter()
            .next()
            .map_or(Ok(()), |(member, error)| Err(self.blame(member, error)))
    }

    /// Waits for whatever a failed run left on the streams, since its nodes no longer did.
    pub(super) fn drain_gpus(&self) {
        let gpus = self.plan.gpu_lanes.iter().filter_map(|&(index, _)| Gpu::get(index).ok());
        gpus.for_each(|gpu| _ = gpu.synchronize());
        let _ = self.refusals();
    }

    fn queue(&self, index: usize, slot: usize) -> Result<()> {
        let (burst, queued) = (self.burst(index), &self.gpus.bursts[&index]);
        let (gpu, stream) = (burst.head().gpu, burst.head().gpu.stream(burst.head().role));
        let failed = |error| Error::from(error).within(gpu);
        for source in &burst.waits {
            let slot = (slot + RING - usize::from(source.last_step)) % RING;
            stream.wait(&self.gpus.bursts[&source.node].events[slot]).map_err(failed)?;
        }
        let now = || Event::timed(gpu).and_then(|event| stream.record(&event).map(|()| event));
        let start = self.meter.begin().map(|_| now()).transpose().map_err(failed)?;

        let (batch, mut replays) = (self.counters.batch(slot), lock(&queued.replays));
        match replays.get_mut(&batch).map(|both| &mut both[slot % 2]) {
            Some(Some(replay)) => replay.launch(stream).map_err(failed)?,
            Some(missing) => {
                let replay = self
                    .capture(burst, slot)
                    .and_then(|replay| missing.insert(replay).launch(stream));
                replay.map_err(|error| failed(error).hint("Try {}", [Setting::off("graphs")]))?;
            }
            None => {
                for (member, launch) in burst.launches() {
                    self.launch(member, launch, stream, slot)
                        .map_err(|e| self.blame(member, failed(e)))?;
                }
                if self.plan.replays
                    && burst.members.len() >= WORTH_A_GRAPH
                    && replays.len() < REPLAYED_BATCHES
                {
                    replays.insert(batch, [None, None]);
                }
            }
        }

        if let Some(start) = start {
            let (step, events) = (self.step(slot), [start, now().map_err(failed)?]);
            let mut timings = lock(&self.gpus.timings);
            timings.push(Timing { node: index, step, events });
            self.meter.stop_at_limit(timings.len());
        }
        queued.events.get(slot).map_or(Ok(()), |event| stream.record(event)).map_err(failed)
    }

    /// The graph keeps only the plan's edges, so that independent launches run side by side.
    fn capture(&self, burst: &Burst, slot: usize) -> cuda::Result<Replay> {
        Replay::capture(burst.head().gpu, |capture| {
            burst.launches().zip(&burst.follows).try_for_each(|((member, launch), after)| {
                capture.task(after, |stream| self.launch(member, launch, stream, slot))
            })
        })
    }

    fn launch(
        &self,
        member: &Node,
        launch: &Launch,
        stream: Stream,
        slot: usize,
    ) -> cuda::Result<()> {
        let samples = member.share.samples(self.counters.batch(slot));
        let (batch, range) =
            (samples.len(), |operand: &Operand| operand.range(slot % 2, samples.len()));
        let address = |operand: &Operand| match &self.memory.gpu[operand.region] {
            Some(memory) => memory.start() + range(operand).start,
            None => Address::NULL,
        };
        let [inputs, outputs] = [&member.inputs[..], &member.outputs]
            .map(|operands| operands.iter().map(address).collect::<SmallVec<[_; 8]>>());
        match &launch.work {
            Work::Kernel(kernel) => {
                kernel.queue(stream, samples.clone(), [&inputs, &outputs], address(&member.scratch))
            }
            Work::Collective(collective) => collective.queue(&inputs, &outputs),
            Work::Fetch(peer) => {
                stream.copy_from(outputs[0], peer, inputs[0], range(&member.inputs[0]).len())
            }
            // SAFETY: whatever next uses these bytes on the host awaits the copy first, and so does
            // the end of the step, which the executor's memory outlives.
            Work::Upload => unsafe {
                let bytes = self.read(&member.inputs[0], slot, batch);
                stream.upload(outputs[0], bytes.as_ptr(), bytes.len())
            },
            // SAFETY: as above.
            Work::Download => unsafe {
                let bytes = self.write(&member.outputs[0], slot, batch);
                stream.download(bytes.as_mut_ptr(), inputs[0], bytes.len())
            },
        }
    }

    /// Gives the meter the bursts that have been traced, by the GPUs' own clocks. No step is in flight.
    pub(super) fn record_bursts(&self) -> cuda::Result<()> {
        let timings = std::mem::take(&mut *lock(&self.gpus.timings));
        let mut origins = HashMap::new();
        let shifted = |at: Instant, seconds: f64| match Duration::from_secs_f64(seconds.abs()) {
            back if seconds < 0.0 => at - back,
            ahead => at + ahead,
        };
        for Timing { node, step, events: [start, end] } in &timings {
            // The driver's times are `f32`, and precise only between near events. So each GPU's
            // first burst is set against the host's clock, and the others against that burst.
            let gpu = self.burst(*node).head().gpu;
            if let Entry::Vacant(entry) = origins.entry(gpu.index()) {
                let now = Event::timed(gpu)?;
                gpu.stream(Role::Chores).record(&now).and_then(|()| now.synchronize())?;
                entry.insert((start, shifted(Instant::now(), -now.since(start)?)));
            }
            let (first, origin) = origins[&gpu.index()];
            let begun = shifted(origin, start.since(first)?);
            self.add_span(*node as u32, *step, [begun, shifted(begun, end.since(start)?)]);
        }
        Ok(())
    }
}
