//! The lower level of the API: a graph wired by hand, and the steps compiled from it.

use std::{
    collections::BTreeSet,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use purine_compile::collective::nccl;
use purine_core::{
    Place, Result, Sizes, State, Update, autodiff, bail,
    file::Tensors,
    passes::{prune, relocate},
};
use purine_interchange::weights::fitted;
use purine_ops::{
    Blob, Builder,
    optim::Optimizer,
    passes::{DRAWS, for_inference},
};

use crate::{
    Job, Step,
    batch_norm::{BatchNorms, without_idle_applications},
    distribute::{Carrier, Holdings, Mesh, localize, outline, register_ops, replica_of, stages_of},
    machine::Machine,
    step::{Placed, Replicated, SharedVersions},
    store::Store,
};

static STEPS_COMPILED: AtomicU64 = AtomicU64::new(0);

/// Gives the graph that a step runs, for training or for inference.
type Mode = fn(&purine_core::Graph) -> Result<purine_core::Graph>;

/// A graph under construction, with the values of its state. It derefs to its [`Builder`].
///
/// ```
/// use purine::{Dim, Graph, Init, Tensor, ops, optim::Optimizer};
///
/// let g = Graph::new();
/// let x = g.input("x", [Dim::BATCH, 2.into()]);
/// let w = g.parameter("w", &[2, 1], Init::Constant(1.0));
/// let loss = ops::sum(&ops::relu(&ops::matmul(&x, &w)));
/// let mut step = g.compile(&[("loss", &loss)], &Optimizer::sgd(0.1).minimize(&loss)?)?;
///
/// let batch = Tensor::new(&[1, 2], vec![1f32, 2.0])?;
/// assert_eq!(step.run(&[("x", &batch)])?["loss"], Tensor::scalar(3f32));
/// assert_eq!(g.state_dict()?["w"].values::<f32>()?, [0.9, 0.8]);
/// # Ok::<(), purine::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Graph {
    builder: Builder,
    pub(crate) store: Arc<Store>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) seed: u64,
    replicates: bool,
    shared_versions: SharedVersions,
}

impl Graph {
    /// An empty graph, which will run on all cores with seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the seed for starting values and for random ops.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the number of threads, which the graph's CPU devices share.
    pub fn threads(self, threads: usize) -> Result<Self> {
        Ok(Self { machine: Arc::new(self.machine.with_threads(threads)?), ..self })
    }

    /// Sets how the graph's GPUs compute.
    pub fn gpu_options(self, options: crate::GpuOptions) -> Result<Self> {
        Ok(Self { machine: Arc::new(self.machine.with_gpu_options(options)?), ..self })
    }

    /// Sets what its steps keep activations in, as [`Model::set_dtype`](crate::Model::set_dtype) does.
    pub fn dtype(self, dtype: crate::DType) -> Result<Self> {
        Ok(Self { machine: Arc::new(self.machine.with_dtype(dtype)?), ..self })
    }

    /// Why its CPUs do not compute in that type, if they do not.
    pub fn dtype_notice(&self) -> Option<String> {
        self.machine.cpu_dtype_notice()
    }

    /// Lets the graph lie across the ranks of a job. Each op runs on the one place that it was wired
    /// [`on`](Builder::on), unless steps are [replicated](Self::replicate). Every rank wires the same
    /// graph, compiles and runs the same steps, feeds its own inputs and gets its own outputs.
    pub fn job(self, job: &Job) -> Self {
        Self { machine: Arc::new(self.machine.with_job(job)), ..self }
    }

    /// Makes the steps that this handle compiles data-parallel. Each rank of the job feeds samples of
    /// its own, and a step does what one process would with those of all ranks, in their order.
    ///
    /// An output with a batch dimension has this rank's samples, and any other is that of the whole
    /// batch. State that may differ between the ranks, as at the start, becomes rank 0's.
    pub fn replicate(self, replicate: bool) -> Self {
        Self { replicates: replicate, ..self }
    }

    /// Wires the gradient of a scalar with respect to each of `targets`.
    pub fn gradients(&self, loss: &Blob, targets: &[&Blob]) -> Result<Vec<Blob>> {
        let ids = targets.iter().map(|target| self.id_of(target)).collect::<Result<Vec<_>>>()?;
        let loss = self.id_of(loss)?;
        let grads = self.edit(|graph| {
            let grads = autodiff::gradients(graph, loss, &ids)?.into_iter().zip(&ids);
            let found = |(grad, &target): (Option<_>, &purine_core::BlobId)| {
                let Some(grad) = grad else {
                    bail!("the loss does not depend on `{}`", graph.label(target))
                };
                Ok(grad)
            };
            grads.map(found).collect::<Result<Vec<_>>>()
        })?;
        Ok(grads.into_iter().map(|grad| self.blob(Ok(grad))).collect())
    }

    /// Compiles a step that computes `outputs` and then gives each state of `updates` its next
    /// value. Dropout and batch norm behave as in training. All steps of a graph share its state.
    ///
    /// A batch norm needs more than one value in each channel. The step refuses a batch that gives it
    /// only one, unless it has run a larger batch, as before the short one that ends an epoch.
    pub fn compile(&self, outputs: &[(&str, &Blob)], updates: &[(Blob, Blob)]) -> Result<Step> {
        let graph = with_roots(self, outputs, updates)?;
        let batch_norms = BatchNorms::of(&graph)?;
        if let Some(at_any_batch) = batch_norms.lone_value(2, &Sizes::new()) {
            return Err(at_any_batch);
        }
        self.step(&graph, |graph| Ok(graph.clone()), batch_norms)
    }

    /// Compiles a step that changes no state, with no dropout and with batch norm's running statistics.
    /// Random ops draw anew in each run, without changing what training will draw.
    pub fn compile_inference(&self, outputs: &[(&str, &Blob)]) -> Result<Step> {
        self.step(&with_roots(self, outputs, &[])?, for_inference, BatchNorms::default())
    }

    fn step(
        &self,
        graph: &purine_core::Graph,
        mode: Mode,
        batch_norms: BatchNorms,
    ) -> Result<Step> {
        let job = &self.machine.job;
        if job.size() == 1 {
            let step = Placed::new(graph, &mode(graph)?, &self.machine, &self.store, self.seed)?;
            return Ok(Step::placed(step.with_batch_norms(batch_norms)));
        }
        job.together(|| {
            job.compare("the step", || Some(vec![format!("replicate = {}", self.replicates)]))?;
            job.compare("the graph", || Some(self.outline(graph)))?;
            register_ops()?;
            let number = job.broadcast(|| Ok(STEPS_COMPILED.fetch_add(1, Relaxed)))?;
            Ok(if self.replicates {
                let step = job.agree(self.replica(graph, mode))?.with_batch_norms(batch_norms);
                let carrier = Carrier::for_replicas(graph, &self.machine)?;
                let step = step.with_clique(carrier.clique().cloned());
                Step::replicated(step.shared_as(number, &self.shared_versions))
            } else {
                let step = self.own_part(graph, mode)?.with_batch_norms(batch_norms);
                Step::placed(step.shared_as(number))
            })
        })
    }

    /// What the ranks must agree on. Replicas may be on different devices.
    fn outline(&self, graph: &purine_core::Graph) -> Vec<String> {
        let anywhere =
            |blob: purine_core::BlobId| Place { rank: graph[blob].place.rank, ..Place::default() };
        let moved = self.replicates.then(|| relocate(graph, anywhere)).and_then(Result::ok);
        let mut lines = outline(moved.as_ref().unwrap_or(graph));
        let updated = BTreeSet::from_iter(graph.updates().iter().map(|it| graph.label(it.state)));
        lines.extend(updated.iter().map(|name| format!("an update of `{name}`")));
        lines
    }

    /// All ranks call this together.
    fn own_part(&self, graph: &purine_core::Graph, mode: Mode) -> Result<Placed> {
        let job = &self.machine.job;
        let cut = || {
            let step = prune(&mode(graph)?)?;
            stages_of(&step, job)?;
            localize(&step, Mesh::of_stages(job))
        };
        let local = job.agree(cut())?;
        let carrier = Carrier::for_part(&local, &self.machine)?;
        let local = nccl::lower(local, carrier.clique())?;
        job.compare_launches(carrier.clique(), &local)?;
        job.agree(Placed::new(graph, &local, &self.machine, &self.store, self.seed))
    }

    fn replica(&self, graph: &purine_core::Graph, mode: Mode) -> Result<Replicated> {
        let step = prune(&mode(graph)?)?;
        Replicated::new(graph, step, replica_of, (&self.machine, &self.store), self.seed)
    }

    /// Gives another learning rate to all steps with updates of this optimiser, from their next run
    /// on. Its schedule still multiplies the rate.
    pub fn set_lr(&self, optimizer: &Optimizer, lr: f64) -> Result<()> {
        self.store.set(&optimizer.rates_in(self, lr)?)
    }

    /// The current value of every parameter and state. In a job, all ranks call this together.
    pub fn state_dict(&self) -> Result<Tensors> {
        let graph = self.snapshot();
        for (state, blob) in graph.states() {
            self.store.bind(state, &graph[blob].ty, self.seed)?;
        }
        let job = &self.machine.job;
        if job.size() > 1 {
            let mine = graph.states().filter(|&(_, blob)| graph[blob].place.rank == job.me());
            let tensors = mine.map(|(state, _)| state.name.clone()).collect();
            let holdings = Holdings { tensors, ..Holdings::default() };
            job.together(|| holdings.spread(job, &self.store, |_| true))?;
        }
        self.store.get(|name| !State::is_constant(name) && name != DRAWS)
    }

    /// Sets the values of some parameters or states.
    pub fn load_state_dict(&self, tensors: &Tensors) -> Result<()> {
        let mut tensors = tensors.clone();
        self.upgrade_state(&mut tensors);
        self.store.set(&self.edit(|graph| fitted(graph, &tensors))?)
    }
}

impl Deref for Graph {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

/// A copy of the builder's graph, with these outputs and updates.
pub fn with_roots(
    builder: &Builder,
    outputs: &[(&str, &Blob)],
    updates: &[(Blob, Blob)],
) -> Result<purine_core::Graph> {
    let mut graph = builder.snapshot();
    for (name, blob) in outputs {
        graph.add_output(name, builder.id_of(blob)?)?;
    }
    for (state, next) in updates {
        let update =
            Update { state: builder.id_of(state)?, next: builder.id_of(next)?, required: true };
        // Two lists of updates from one optimiser both count its step.
        if graph.next_of(update.state) != Some(update.next) {
            graph.add_update(update)?;
        }
    }
    without_idle_applications(&graph)
}
