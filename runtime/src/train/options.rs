//! What a caller can say to a run, and hear from it.

use std::path::{Path, PathBuf};

use purine_core::{Hint, Spelling};
use purine_ops::{Recipe, optim::Optimizer};

use super::{LearningRate, Plateau};
use crate::{Cancel, Metric, Metrics, Model, Scores, StepTime, Worker};

type Change<'a> = Box<dyn Fn(&mut Recipe) + 'a>;
type Listener<'a> = Box<dyn FnMut(&Event) + 'a>;

/// The options of [`Model::fit`](crate::Model::fit). What is not set comes from the model's recipe,
/// or from the checkpoint of a run that is resumed.
#[derive(Default)]
pub struct Fit<'a> {
    changes: Vec<Change<'a>>,
    pub(super) epochs: Option<u64>,
    pub(super) steps: Option<u64>,
    pub(super) top_k: Option<usize>,
    pub(super) metrics: Vec<Metric>,
    pub(super) keep_best: Option<String>,
    pub(super) plateau: Option<Plateau>,
    pub(super) rate: Option<LearningRate>,
    /// Whether the rate has been set since [`has_set_rate`](Self::has_set_rate) was last asked.
    is_rate_set: bool,
    pub(super) is_seeded: bool,
    ema: Option<f64>,
    pub(super) out: Option<PathBuf>,
    pub(super) resume: bool,
    pub(super) overwrite: bool,
    pub(super) checkpoint_every: Option<u64>,
    pub(super) norms_every: Option<u64>,
    pub(super) trace: Option<PathBuf>,
    pub(super) cancel: Cancel,
    listeners: Vec<Listener<'a>>,
    listeners_ignore_model: bool,
    pub(super) discards_model: bool,
    spelling: Option<Spelling>,
}

impl<'a> Fit<'a> {
    /// The recipe as it is, with nothing written to disk.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends the run after this many epochs from its start.
    pub fn epochs(self, epochs: u64) -> Self {
        Self { epochs: Some(epochs), ..self }
    }

    /// Ends the run after this many steps from its start. Either limit replaces both of the
    /// recipe's; with both, the first that is reached counts.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Sets the samples in a step. In a job, these are this rank's, and the others add theirs.
    pub fn batch_size(self, batch_size: usize) -> Self {
        self.recipe(move |recipe| recipe.batch_size = batch_size)
    }

    /// Sets the optimiser, with its schedule.
    pub fn optimizer(self, optimizer: Optimizer) -> Self {
        self.recipe(move |recipe| recipe.optimizer = optimizer.clone())
    }

    /// Sets the seed. Without one, the shuffles and the dropout go on from where the model's last run
    /// left them.
    pub fn seed(self, seed: u64) -> Self {
        Self { is_seeded: true, ..self }.recipe(move |recipe| recipe.seed = seed)
    }

    /// Changes anything in this run's recipe.
    pub fn recipe(mut self, change: impl Fn(&mut Recipe) + 'a) -> Self {
        self.changes.push(Box::new(change));
        self
    }

    /// Also measures how often the label is among the `k` largest logits.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Some(k), ..self }
    }

    /// Also measures these after each epoch, on its steps and on the validation set. Each is a
    /// [`Metric`] or the name of one. In a job, all ranks ask for the same.
    pub fn metrics(mut self, metrics: impl IntoIterator<Item = impl Into<Metric>>) -> Self {
        self.metrics.extend(metrics.into_iter().map(Into::into));
        self
    }

    /// Keeps as `best.purine`, in the run's folder, the model of the epoch in which this was best:
    /// the loss or a metric, such as `val_auc`.
    pub fn keep_best(self, monitor: &str) -> Self {
        Self { keep_best: Some(monitor.into()), ..self }
    }

    /// Lowers the learning rate whenever a value has stopped improving. The scores then include `lr`.
    pub fn reduce_on_plateau(self, plateau: Plateau) -> Self {
        Self { plateau: Some(plateau), ..self }
    }

    /// Lets a listener, or another thread, read and set the learning rate.
    pub fn learning_rate(self, rate: &LearningRate) -> Self {
        Self { rate: Some(rate.clone()), ..self }
    }

    /// Has the optimiser keep a [moving average](Optimizer::ema) of the weights, which is what is
    /// validated and what the model ends with.
    pub fn ema(self, decay: f64) -> Self {
        Self { ema: Some(decay), ..self }
    }

    /// Writes checkpoints, metrics, `report.html`, TensorBoard's events and the trained model to a
    /// folder.
    pub fn out(self, folder: impl Into<PathBuf>) -> Self {
        Self { out: Some(folder.into()), ..self }
    }

    /// Continues from the folder's newest whole checkpoint, or starts afresh if it has none.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Replaces the run that the folder holds, once the new one has a checkpoint.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// Saves a checkpoint at this interval, in place of after each epoch.
    pub fn checkpoint_every(self, steps: u64) -> Self {
        Self { checkpoint_every: Some(steps), ..self }
    }

    /// Adds the norm of each parameter and of its gradient to TensorBoard's events, at this
    /// interval. Each time costs one more step, which has memory of its own.
    pub fn norms_every(self, steps: u64) -> Self {
        Self { norms_every: Some(steps), ..self }
    }

    /// Writes a timeline of the training steps of all ranks, for Perfetto or `chrome://tracing`.
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        Self { trace: Some(file.into()), ..self }
    }

    /// Lets another thread, or a listener, end the run. Any one rank can end it for all.
    pub fn cancel(self, cancel: &Cancel) -> Self {
        Self { cancel: cancel.clone(), ..self }
    }

    /// Adds a listener. It is called on the thread that trains, and must not use the model,
    /// except as [`Event::Epoch`] lends it.
    pub fn on_event(mut self, listener: impl FnMut(&Event) + 'a) -> Self {
        self.listeners.push(Box::new(listener));
        self
    }

    /// Says whether the listeners leave the model that [`Event::Epoch`] lends them alone. Sharded
    /// weights then need not be gathered for them.
    #[doc(hidden)]
    pub fn listeners_ignore_model(self, ignore: bool) -> Self {
        Self { listeners_ignore_model: ignore, ..self }
    }

    /// Says that neither the listeners nor the caller will use the model again. Sharded weights are
    /// then gathered only to be saved.
    #[doc(hidden)]
    pub fn discard_model(self) -> Self {
        Self { listeners_ignore_model: true, discards_model: true, ..self }
    }

    pub(super) fn lends_model(&self) -> bool {
        !self.listeners.is_empty() && !self.listeners_ignore_model
    }

    /// Has notices and the report write settings as a front end does.
    #[doc(hidden)]
    pub fn spelled(self, spelling: Spelling) -> Self {
        Self { spelling: Some(spelling), ..self }
    }

    pub(super) fn spelling(&self) -> Spelling {
        self.spelling.unwrap_or(Hint::RUST)
    }

    pub(super) fn applied_to(&self, recipe: &Recipe) -> Recipe {
        let mut recipe = recipe.clone();
        self.changes.iter().for_each(|change| change(&mut recipe));
        recipe.optimizer.ema = self.ema.or(recipe.optimizer.ema);
        if self.epochs.or(self.steps).is_some() {
            (recipe.epochs, recipe.steps) = (self.epochs, self.steps);
        }
        recipe
    }

    /// The learning rate, if it has been set since the last call.
    pub(super) fn new_rate(&mut self) -> Option<f64> {
        self.rate.as_ref()?.take_new().inspect(|_| self.is_rate_set = true)
    }

    pub(super) fn has_set_rate(&mut self) -> bool {
        std::mem::take(&mut self.is_rate_set)
    }

    pub(super) fn show_rate(&self, rate: f64) {
        self.rate.iter().for_each(|handle| handle.show(rate));
    }

    pub(super) fn tell(&mut self, event: Event) {
        self.listeners.iter_mut().for_each(|listener| listener(&event));
    }
}

/// Something that happened in a run. Epochs count from 0, and steps are the number finished.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Everything is checked and planned, and the folder is ready.
    #[non_exhaustive]
    Started {
        /// The recipe of this run.
        recipe: &'a Recipe,
        /// The devices of all ranks, whose batches add up to that of a step.
        workers: &'a [Worker],
        /// The steps that a checkpoint already had.
        step: u64,
        /// The step at which the run will end.
        last_step: u64,
        /// The epochs of the model's earlier runs, whose shuffles this one goes on from.
        earlier_epochs: u64,
    },
    /// A step has finished.
    #[non_exhaustive]
    Step {
        /// Its number in the run.
        step: u64,
        /// Its epoch.
        epoch: u64,
        /// Its number in that epoch, from 1.
        batch: u64,
        /// What it measured on its own samples. With asynchronous updates, the means are this rank's.
        metrics: Metrics,
    },
    /// An epoch has finished, or the run has ended within one.
    #[non_exhaustive]
    Epoch {
        /// Which.
        epoch: u64,
        /// How long its steps took, since the start or the resume.
        seconds: f64,
        /// The means over its steps.
        train: Metrics,
        /// The result on the validation set.
        validation: Option<Metrics>,
        /// All of that and every other metric, by name.
        scores: &'a Scores,
        /// The model, whose weights are at rest. They are their moving average, if one is kept.
        model: &'a Model,
    },
    /// A checkpoint is safely on disk.
    #[non_exhaustive]
    Checkpoint {
        /// The steps that it holds.
        step: u64,
        /// Where it is.
        path: &'a Path,
    },
    /// Something that the user should know, though the run goes on.
    Notice(&'a str),
    /// The run goes on, but probably not as it was meant to. Even a quiet front end shows this.
    Warning(&'a str),
}

/// How a run ended. What was not measured is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The steps since the start of the run, with those before a resume.
    pub steps: u64,
    /// The speed in wall time, after at most three steps of warm-up.
    pub samples_per_second: Option<f64>,
    /// The means over the last epoch.
    pub train: Option<Metrics>,
    /// The result of the final weights on the validation set.
    pub validation: Option<Metrics>,
    /// All of that and every other metric, by name.
    pub scores: Scores,
    /// Whether it was cancelled before its end.
    pub cancelled: bool,
    /// In a job of several ranks, where each one's time went.
    pub step_times: Vec<StepTime>,
    /// What limited the run's speed and what would help, in plain words that may change.
    pub verdict: Option<String>,
}
