//! Runs a model's step over a data set, in the same way whether or not there are other ranks.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::channel,
    },
};

use purine_compile::collective::{codec::Code, nccl::Clique};
use purine_core::{Graph, Rank, Result, Share, Sizes, Tensor};
use purine_ops::optim::{Optimizer, RATE};

use super::{
    Holdings, Local, Placement, STOP, distribute,
    owners::routes,
    service::{Letter, Move, SERIES_END, Table, Turn},
};
use crate::{
    Cancel, Job,
    executor::{Executor, Run, is_named},
    load,
    machine::Machine,
    store::Store,
};

/// The owner of each slice, and the code of their gradients.
type Served = (Vec<Rank>, Option<Code>);

/// This rank's part of a step, planned and given its memory.
pub struct Bound {
    pub executor: Executor,
    pub holdings: Holdings,
    job: Job,
    /// The most samples of a step, on all ranks together.
    batch: usize,
    /// If sizes vary from step to step: the graph whose loads say what they are.
    varying: Option<Graph>,
    /// If shard services own the slices.
    served: Option<Served>,
    /// If the ranks do not wait for each other: this one's samples.
    apart: Option<Vec<Share>>,
    /// If NCCL carries its collectives, until the ranks have compared those.
    unchecked: Option<Clique>,
}

/// Which samples a step takes.
#[derive(Clone, Copy)]
pub struct Cue {
    /// The steps of the run before it.
    pub step: u64,
    pub epoch: u64,
    pub position: usize,
    /// On all ranks together.
    pub samples: usize,
}

/// A series of steps. All ranks must submit the same ones, until they are told to stop.
pub struct Steps<'a> {
    run: Run<'a>,
    batch: usize,
    varying: Option<&'a Graph>,
    served: Option<(&'a Table, &'a Served)>,
    cancel: &'a Cancel,
    /// The index of the input by which this rank asks the others to stop.
    flag: Option<usize>,
    /// If the steps must be fed their learning rate: that input's index, and the next one's rate.
    rate_input: Option<usize>,
    rate: Option<f64>,
    shares: Option<&'a [Share]>,
    stop: &'a AtomicBool,
}

impl Bound {
    /// Plans `graph`, which loads its own samples. With an optimiser, the weights must be in `store`.
    pub fn new(
        graph: &Graph,
        optimizer: Option<&Optimizer>,
        placement: &Placement,
        (machine, store): (&Arc<Machine>, &Arc<Store>),
        seed: u64,
    ) -> Result<Self> {
        let varying = is_named(graph).then(|| graph.clone());
        let Local { graph, mut holdings, owners } = distribute(graph, optimizer, placement)?;
        let job = placement.job.clone();
        let batch = placement.batch();
        let mut executor = Executor::of(graph, machine, store, seed)?;
        executor.set_recompute(placement.parallel.recompute);
        match &varying {
            Some(graph) => executor.rehearse(&size_names(graph))?,
            None => executor.select(&Sizes::new(), batch)?,
        }
        holdings.store = store.clone();
        let (mut served, mut apart) = (None, None);
        if let Some(owners) = owners {
            if owners.are_services {
                holdings.table = Some(owners.open_table()?);
                served = Some((owners.slices.iter().map(|slice| slice.owner).collect(), owners.up));
            }
            let shares = placement.parts(job.me()).into_iter().map(|part| part.share);
            apart = placement.is_asynchronous().then(|| shares.collect());
            holdings.deal(store)?;
            owners.round_replica(store)?;
        }
        let unchecked = placement.carrier.clique().cloned();
        Ok(Self { executor, holdings, job, batch, varying, served, apart, unchecked })
    }

    /// The most samples of a step, on all ranks together.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// Whether each step's outputs are of this rank's samples alone.
    pub fn is_apart(&self) -> bool {
        self.apart.is_some()
    }

    /// Lets `drive` run steps, and waits for those that it leaves in flight.
    pub fn run<T>(
        &mut self,
        cancel: &Cancel,
        drive: impl FnOnce(&mut Steps) -> Result<T>,
    ) -> Result<T> {
        let Self { executor, holdings, job, batch, varying, served, apart, unchecked } = self;
        job.compare_launches(unchecked.take().as_ref(), executor.graph())?;
        let [flag, rate_input] = control_inputs(executor.graph());
        let (served, shares) = (holdings.table.as_ref().zip(served.as_ref()), apart.as_deref());
        let stop = &Arc::new(AtomicBool::new(false));
        let varying = varying.as_ref();
        let series = || {
            let run = executor.start();
            drive(&mut Steps {
                run,
                batch: *batch,
                varying,
                served,
                cancel,
                flag,
                rate_input,
                rate: None,
                shares,
                stop,
            })
        };
        let Some((table, _)) = served.filter(|_| shares.is_some()) else { return series() };

        // No sum brings these ranks a request to stop. Each tells the others as it ends its series.
        job.together(|| {
            let (sender, ends) = channel();
            let peers = || job.ranks().filter(|&rank| rank != job.me());
            for peer in peers() {
                let (stop, sender) = (stop.clone(), sender.clone());
                job.expect(peer, SERIES_END, Tensor::scalar(0u8), move |end| {
                    _ = sender.send(end.map(|asks| stop.fetch_or(asks.bytes() != [0], Relaxed)));
                });
            }
            drop(sender);
            let (driven, asks) = (series()?, cancel.is_cancelled());
            if asks || stop.load(Relaxed) {
                table.rest()?;
            }
            let end = Tensor::scalar(u8::from(asks));
            peers().for_each(|peer| job.send(peer, SERIES_END, 0, Letter::of(end.clone())));
            ends.iter().try_for_each(|end| end.map(drop)).map(|()| driven)
        })
    }
}

/// The indices of the inputs for the request to stop and for the learning rate.
fn control_inputs(graph: &Graph) -> [Option<usize>; 2] {
    let index = |wanted| graph.inputs().position(|(name, _)| name == wanted);
    [STOP, RATE].map(|name| graph.find(name).and_then(|_| index(name)))
}

/// The named sizes of all blobs, since loads have taken the place of the inputs.
fn size_names(graph: &Graph) -> Vec<String> {
    let dims = graph.blobs().flat_map(|blob| graph[blob].ty.shape.iter());
    let mut names = BTreeSet::new();
    for formula in dims.filter(|dim| dim.is_named()).map(|dim| dim.formula()) {
        names.extend(formula.names().into_iter().map(String::from));
    }
    names.remove(crate::step::sizes::BATCH);
    names.into_iter().collect()
}

impl Steps<'_> {
    pub fn in_flight(&self) -> usize {
        self.run.in_flight()
    }

    /// Has the executor record its nodes from now on.
    pub fn record(&self) {
        self.run.record();
    }

    /// How many of a step's samples its outputs are about.
    pub fn measured(&self, samples: usize) -> usize {
        self.shares
            .map_or(samples, |all| all.iter().map(|share| share.samples(samples).len()).sum())
    }

    pub fn set_rate(&mut self, rate: Option<f64>) {
        self.rate = rate;
    }

    pub fn submit(&mut self, Cue { step, epoch, position, samples }: Cue) -> Result<()> {
        if let Some(graph) = self.varying {
            let sizes = load::sizes(graph, epoch, position..position + samples)?;
            self.run.select(&sizes, self.batch)?;
            [self.flag, self.rate_input] = control_inputs(self.run.graph());
        }
        if let Some((table, (owners, code))) = self.served {
            let (number, is_empty) = (self.run.next_step(), self.measured(samples) == 0);
            let moves = owners.iter().enumerate().map(|(shard, &owner)| {
                let [up, down] = routes(shard, owner);
                let pull = (down.tag(number), down.priority(number));
                (owner, Move { shard, push: Some(up.tag(number)), pull: Some(pull) })
            });
            table.exchange(
                Turn { step: Some(step), rate: self.rate, is_empty, code: *code },
                moves,
            )?;
        }
        self.run.submit(samples, |index, input| {
            if self.flag == Some(index) {
                input.copy_from_slice(&f32::from(self.cancel.is_cancelled()).to_le_bytes());
            } else if self.rate_input == Some(index) {
                input.copy_from_slice(&self.rate.unwrap_or(0.0).to_le_bytes());
            } else {
                load::write_cursor(epoch, position, input);
            }
        });
        Ok(())
    }

    /// The outputs of the oldest step in flight.
    pub fn wait(&mut self) -> Result<Vec<&[u8]>> {
        let mut outputs = self.run.wait()?;
        if let Some(asked) = outputs.pop_if(|_| self.flag.is_some()) {
            self.stop.fetch_or(asked.iter().any(|&byte| byte != 0), Relaxed);
        }
        Ok(outputs)
    }

    /// Whether to submit no more. Ranks that wait for each other all learn it after the same step.
    pub fn should_stop(&self) -> bool {
        self.stop.load(Relaxed) || self.flag.is_none() && self.cancel.is_cancelled()
    }
}
