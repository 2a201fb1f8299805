//! One slice in the shard service: whose gradients have come, and who waits for its weights.

use std::{collections::BTreeMap, sync::Arc};

use purine_core::{BlobType, DType, Error, Graph, Rank, Result, Shape, Site, Tensor, ensure};
use purine_net::Tag;
use purine_ops::optim::RATE;

use super::request::{Letter, Rule, Terms, Turn};
use crate::{
    Job, Step,
    distribute::{
        holdings::{Piece, floats},
        portion::Portion,
    },
    machine::Machine,
    store::Store,
};

const GRADIENT: &str = "gradient";
const STEP: &str = "step";
const WEIGHTS: &str = "weights";

pub struct Shard {
    pub portion: Portion,
    /// Its weights, and the optimiser's state for them.
    pub held: Vec<Piece>,
    /// How often the optimiser has been applied.
    pub updates: u64,
    terms: Terms,
    machine: Arc<Machine>,
    store: Arc<Store>,
    read: Step,
    /// With the factor on its gradient. Without it, a gradient takes the place of the weights.
    update: Option<(Step, f32)>,
    /// The message for a pull, until the weights change.
    weights: Option<Tensor>,
    workers: Vec<Pushes>,
    pulls: Vec<Pull>,
    /// Gradients that have been used, as room for the next ones.
    pub spare: Vec<Tensor>,
}

/// One worker's, counted from 0. They can overtake each other on the wire, but are applied in order.
#[derive(Clone, Default)]
struct Pushes {
    announced: u64,
    applied: u64,
    arrived: BTreeMap<u64, (Tensor, Turn)>,
}

impl Pushes {
    fn is_ready(&self) -> bool {
        self.arrived.contains_key(&self.applied)
    }

    fn take(&mut self) -> Option<(Tensor, Turn)> {
        self.arrived.remove(&self.applied).inspect(|_| self.applied += 1)
    }
}

struct Pull {
    worker: usize,
    /// How many of that worker's pushes came before it.
    after: u64,
    tag: Tag,
    priority: u64,
}

impl Shard {
    pub fn new(
        portion: Portion,
        terms: Terms,
        workers: usize,
        machine: &Arc<Machine>,
        store: &Arc<Store>,
    ) -> Result<Self> {
        ensure!(!portion.0.is_empty(), "a shard needs at least one piece");
        portion.0.iter().try_for_each(Piece::check)?;
        let (mut graph, site) = (Graph::default(), Site::default());
        let states = portion.states(&mut graph, &site)?;
        let message = portion.pack(&mut graph, &states, terms.code, &site)?;
        graph.add_output(WEIGHTS, message)?;
        Ok(Self {
            held: portion.0.clone(),
            portion,
            updates: 0,
            terms,
            machine: machine.clone(),
            store: store.clone(),
            read: Step::new(&graph, &graph, machine, store, 0)?,
            update: None,
            weights: None,
            workers: vec![Pushes::default(); workers],
            pulls: Vec::new(),
            spare: Vec::new(),
        })
    }

    /// State that an earlier rule kept under the same names goes on.
    pub fn set_rule(&mut self, Rule { optimizer, scale }: &Rule) -> Result<()> {
        let (mut graph, site, mut held) = (Graph::default(), Site::default(), Vec::new());
        let grad = graph.input(GRADIENT, BlobType::f32([self.portion.len()]), site.place)?;
        let step = graph.input(STEP, BlobType::new(DType::I64, Shape::scalar()), site.place)?;
        let pairs = self.portion.pairs(&mut graph, grad, &site)?;
        let settings = [optimizer.wire_rate(&mut graph, step, &site)?, step];
        self.portion.update(&mut graph, optimizer, &pairs, settings, &site, &mut held)?;
        let update = Step::new(&graph, &graph, &self.machine, &self.store, 0)?;
        (self.update, self.held) = (Some((update, *scale)), held);
        Ok(())
    }

    /// The weights have been set from outside.
    pub fn changed(&mut self) {
        self.weights = None;
    }

    /// The number of a push that is on its way.
    pub fn announce(&mut self, worker: usize) -> u64 {
        self.workers[worker].announced += 1;
        self.workers[worker].announced - 1
    }

    pub fn arrive(&mut self, worker: usize, number: u64, message: Tensor, turn: Turn) {
        self.workers[worker].arrived.insert(number, (message, turn));
    }

    pub fn pull(&mut self, worker: usize, (tag, priority): (u64, u64)) {
        let after = self.workers[worker].announced;
        self.pulls.push(Pull { worker, after, tag: Tag(tag), priority });
    }

    /// Makes every update that is due, and answers each pull as soon as it may be.
    pub fn advance(&mut self, job: &Job, resting: &[bool]) -> Result<()> {
        loop {
            self.answer(job, resting)?;
            let pushes: Vec<_> = if !self.terms.synchronous {
                self.workers.iter_mut().find_map(Pushes::take).into_iter().collect()
            } else if self.workers.iter().all(Pushes::is_ready) {
                self.workers.iter_mut().filter_map(Pushes::take).collect()
            } else {
                Vec::new()
            };
            if pushes.is_empty() {
                return self.check_nobody_waits_in_vain(resting);
            }
            self.apply(pushes)?;
        }
    }

    /// Sums in the order of the workers, as an owner within a step does, to the same bits.
    fn apply(&mut self, pushes: Vec<(Tensor, Turn)>) -> Result<()> {
        let (mut sum, step) = (None, pushes[0].1.step.unwrap_or(self.updates));
        let rate = pushes[0].1.rate.map(Tensor::scalar);
        for (mut term, turn) in pushes.into_iter().filter(|(_, turn)| !turn.is_empty) {
            if let Some(code) = turn.code {
                let mut values = Tensor::zeros(DType::F32, &[self.portion.len()])?;
                code.decode(term.bytes(), floats(&mut values));
                term = values;
            }
            let Some(sum) = &mut sum else {
                sum = Some(term);
                continue;
            };
            floats(sum).iter_mut().zip(term.values::<f32>()?).for_each(|(sum, term)| *sum += term);
            self.recycle(term);
        }
        let Some(mut sum) = sum else { return Ok(()) };
        self.weights = None;
        let Some((update, scale)) = &mut self.update else {
            return self.store.set(&[(self.portion.0[0].stored.clone(), sum)].into());
        };
        if *scale != 1.0 {
            floats(&mut sum).iter_mut().for_each(|value| *value *= *scale);
        }
        let step = Tensor::scalar(step as i64);
        let mut inputs = vec![(GRADIENT, &sum), (STEP, &step)];
        inputs.extend(rate.iter().map(|rate| (RATE, rate)));
        update.run(&inputs)?;
        self.updates = self.updates.saturating_add(1);
        self.recycle(sum);
        Ok(())
    }

    fn recycle(&mut self, room: Tensor) {
        if self.spare.len() < self.workers.len() {
            self.spare.push(room);
        }
    }

    fn answer(&mut self, job: &Job, resting: &[bool]) -> Result<()> {
        let working = self.workers.iter().zip(resting).filter(|(_, rests)| !**rests);
        let slowest = working.map(|(pushes, _)| pushes.applied).min().unwrap_or(u64::MAX);
        let limit = slowest.saturating_add(self.terms.staleness.unwrap_or(u64::MAX));
        let is_due = |pull: &mut Pull| pull.after <= self.workers[pull.worker].applied.min(limit);
        for Pull { worker, tag, priority, .. } in self.pulls.extract_if(.., is_due) {
            let weights = match &self.weights {
                Some(weights) => weights,
                None => self.weights.insert(self.read.run(&[])?[WEIGHTS].clone()),
            };
            job.send(Rank(worker as u32), tag, priority, Letter::of(weights.clone()));
        }
        Ok(())
    }

    fn check_nobody_waits_in_vain(&self, resting: &[bool]) -> Result<()> {
        for pull in self.pulls.iter().filter(|_| self.terms.synchronous) {
            let owes = |&rank: &usize| resting[rank] && self.workers[rank].announced < pull.after;
            if let Some(rank) = (0..resting.len()).find(owes) {
                return Err(Error::failed(format_args!(
                    "rank {} waits for `{}`, but rank {rank} has finished without pushing it",
                    pull.worker, self.portion.0[0].whole
                )));
            }
        }
        Ok(())
    }
}
