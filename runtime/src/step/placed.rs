//! A step whose ops each run once, on the place that they were wired on.

use std::sync::Arc;

use purine_core::{Error, Graph, Result, Sizes, Tensor, ensure, file::Tensors};

use super::{
    inputs::{Feeds, Inputs, batch_size, fed_to},
    outputs_of, sizes,
};
use crate::{Job, batch_norm::BatchNorms, executor::Executor, machine::Machine, store::Store};

pub struct Placed {
    executor: Executor,
    inputs: Inputs,
    /// If other ranks have parts of it: the number by which they all know it.
    shared: Option<u64>,
    /// Those that it trains, until a batch has given them enough values.
    unfed_batch_norms: BatchNorms,
    job: Job,
}

impl Placed {
    pub fn new(
        whole: &Graph,
        graph: &Graph,
        machine: &Arc<Machine>,
        store: &Arc<Store>,
        seed: u64,
    ) -> Result<Self> {
        let mut executor = Executor::of(graph.clone(), machine, store, seed)?;
        let names = Vec::from_iter(whole.size_names());
        if names.is_empty() {
            executor.select(&Sizes::new(), 1)?;
        } else {
            executor.rehearse(&names)?;
        }
        Ok(Self {
            executor,
            inputs: Inputs::new(whole, graph)?,
            shared: None,
            unfed_batch_norms: BatchNorms::default(),
            job: machine.job.clone(),
        })
    }

    /// Makes it this rank's part of the step that all ranks know by `number`.
    pub fn shared_as(self, number: u64) -> Self {
        Self { shared: Some(number), ..self }
    }

    /// Makes it refuse a first batch that gives one of these a single value in each channel.
    pub fn with_batch_norms(self, unfed_batch_norms: BatchNorms) -> Self {
        Self { unfed_batch_norms, ..self }
    }

    pub fn run(&mut self, feeds: Feeds) -> Result<Tensors> {
        let (Some(number), job) = (self.shared, self.job.clone()) else {
            let sizes = self.select(self.inputs.read_sizes(feeds)?)?;
            let (feeds, batch) = self.conform(feeds)?;
            return self.run_on(&feeds, &sizes, batch);
        };
        job.together(|| {
            let mut sizes = Sizes::new();
            if self.inputs.have_named_sizes() {
                let all = job.all_gather(&job.agree(self.inputs.read_sizes(feeds))?)?;
                sizes = job.agree(sizes::merge(all).and_then(|sizes| self.select(sizes)))?;
            }
            let (feeds, batch) = job.agree(self.conform(feeds))?;
            let all = job.all_gather(&(number, batch))?;
            let mut batches = all.iter().filter_map(|&(_, batch)| batch);
            let batch = batches.next();
            let fault = match batches.find(|&other| Some(other) != batch) {
                _ if all.iter().any(|call| call.0 != number) => {
                    "the ranks are running different steps".into()
                }
                Some(other) => {
                    format!("the ranks feed batches of {} and of {other}", batch.unwrap_or(0))
                }
                None => return self.run_on(&feeds, &sizes, batch),
            };
            Err(job.agreed(Error::input(fault)))
        })
    }

    /// Chooses the plan for what has been read, and gives the named sizes.
    fn select(&mut self, mut sizes: Sizes) -> Result<Sizes> {
        if self.inputs.have_named_sizes() {
            let batch = sizes.remove(sizes::BATCH).unwrap_or(1);
            self.executor.select(&sizes, batch)?;
        }
        Ok(sizes)
    }

    /// The inputs in the graph's order and types, and the batch size if one of them gives it.
    fn conform(&self, feeds: Feeds) -> Result<(Vec<Tensor>, Option<usize>)> {
        self.inputs.check_names(feeds)?;
        let graph = self.executor.graph();
        let mut batch = None;
        let mut tensors = Vec::new();
        for (name, blob) in graph.inputs() {
            let tensor = fed_to(name, &graph[blob].ty, feeds, &mut batch)?;
            ensure!(!tensor.is_empty(), "input `{name}`: it is empty");
            tensors.push(tensor);
        }
        Ok((tensors, batch))
    }

    fn run_on(&mut self, feeds: &[Tensor], sizes: &Sizes, batch: Option<usize>) -> Result<Tensors> {
        let batch = batch_size(self.executor.graph(), batch)?;
        self.unfed_batch_norms.check(batch, sizes).map_err(|error| self.job.agreed(error))?;
        let mut run = self.executor.start();
        run.select(sizes, batch)?;
        self.unfed_batch_norms = BatchNorms::default();
        run.submit(batch, |index, input| input.copy_from_slice(feeds[index].bytes()));
        outputs_of(&mut run, batch)
    }
}
