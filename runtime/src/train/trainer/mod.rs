//! The training loop. It keeps two steps in flight, and lets them drain only where it must see the
//! weights at rest: to validate, to save, to report and to end. All ranks run the same loop.

mod checkpoint;
mod divergence;
mod epoch;
mod series;
mod sharded;

use std::time::Instant;

use divergence::{Rewind, Symptom};
use epoch::Results;
use purine_core::{Error, ErrorKind, Result};
use purine_data::{Data, Dataset};

use super::{
    Event, Fit, Summary,
    arrivals::Arrivals,
    average, checks,
    course::Course,
    folder::Folder,
    metrics,
    norms::Norms,
    planning::{Planned, plan_training, with_remedies},
    progress::{Position, Progress},
    reporter::Reporter,
    start::{Orders, Start},
};
use crate::{
    Job, Metrics, Model, Scores,
    distribute::{Bound, Placement},
    metric::{Measures, Request},
    model::{Drawn, Evaluator},
    report::{Recorder, Report, Status, Timing, WINDOW, tensorboard::Events, trace},
};

/// The first steps fault memory in and fill the caches, so they are left out of the speed.
const WARM_UP: u64 = 3;

pub struct Trainer<'a, 'f> {
    model: &'a Model,
    job: &'a Job,
    fit: Fit<'f>,
    orders: Orders,
    folder: Option<Folder>,
    placement: Placement,
    step: Bound,
    measures: Measures,
    course: Course,
    rewind: Rewind,
    evaluator: Option<Evaluator>,
    norms: Option<Norms>,
    reporter: Reporter,
    /// The training set as it was given, and as the network takes it.
    train: &'a Dataset,
    conformed: Dataset,
    progress: Progress,
    /// The step of the newest checkpoint.
    saved: Option<u64>,
    /// Whether the weights in some rank's model may not be the true ones.
    scattered: bool,
    /// The step after which the speed is measured, and the measurement so far.
    timed_from: u64,
    timing: Timing,
    /// What all ranks return in place of the summary, once everything is saved.
    interruption: Option<Error>,
}

impl<'a, 'f> Trainer<'a, 'f> {
    /// Checks and plans everything. The folder is changed only once nothing can be wrong with the input.
    pub fn new(model: &'a mut Model, data: &'a Data, mut fit: Fit<'f>) -> Result<Self> {
        let Start { train, progress, placement, mut folder, orders, request } =
            Start::decide(model, data, &mut fit)?;
        let (model, recipe): (&Model, _) = (model, &progress.recipe);
        let (job, normalization) = (&model.machine.job, model.normalization.as_ref());
        let validation =
            data.validation.as_ref().map(|set| job.shared_if_alike(set)).transpose()?;
        let plan = || {
            let allocate = || {
                average::begin(model, recipe, placement.shards.as_deref())?;
                plan_training(model, &train, &progress, &placement, orders, &request)
            };
            let planned = model
                .store
                .tentatively(allocate)
                .map_err(|error| with_remedies(error, model, &train, &progress, &placement))?;
            model.initialise_where(recipe.seed, |name| !model.shards(name))?;
            let feeds_rate = orders.is_steered && (job.rank() == 0 || planned.step.is_apart());
            let course = Course::new(&train, &progress, feeds_rate);
            course.rate(&progress, progress.position.step)?;
            let request = Request { confusion: orders.writes, ..request.clone() };
            let evaluator =
                |set| Evaluator::new(model, set, normalization, placement.clone(), &request);
            let notice = checks::without_gradients(model, &recipe.optimizer)?;
            Ok((planned, course, validation.as_ref().map(evaluator).transpose()?, notice))
        };
        let (planned, course, evaluator, untrained) = job.agree(plan())?;
        let Planned { step: bound, measures, norms } = planned;

        let (step, last_step) = (progress.position.step, progress.last_step());
        let (saved, mut report) = (orders.resumed.then_some(step), None);
        job.broadcast(|| {
            if let Some(folder) = &mut folder {
                // The trace may be meant to lie in the folder.
                folder.create()?;
            }
            fit.trace.as_deref().map_or(Ok(()), trace::check_writable)?;
            if let Some(folder) = &mut folder {
                let earlier_epochs = folder.prepare(saved)?;
                let events = Events::new(step, last_step);
                let network = (&model.placed_graph()?, &model.classes[..]);
                let report =
                    report.insert(Report::new(&folder.name(), network, &progress.workers, events));
                earlier_epochs.iter().for_each(|line| metrics::recall(report, line));
            }
            Ok(())
        })?;
        let timed_from = step + WARM_UP.min((last_step - step).saturating_sub(1));
        let recorder = Recorder::start(job, &bound.executor, step, orders.traces)?;
        let due = orders.writes.then(|| last_step.min(timed_from + WINDOW + 1));
        let spelling = fit.spelling();
        for notice in [model.gpu_notice(), model.dtype_notice()].iter().flatten() {
            fit.tell(Event::Notice(notice));
        }
        fit.show_rate(progress.latest_rate());
        let earlier_epochs = progress.drawn.epochs;
        let workers = &progress.workers;
        fit.tell(Event::Started { recipe, workers, step, last_step, earlier_epochs });
        measures.scorer.notice.iter().for_each(|notice| fit.tell(Event::Notice(notice)));
        if placement.shards.is_some() && evaluator.as_ref().is_some_and(Evaluator::is_of_a_shard) {
            fit.tell(Event::Warning(sharded::VALIDATES_ALONE));
        }
        untrained.inspect(|warning| fit.tell(Event::Warning(warning)));
        Ok(Self {
            model,
            job,
            fit,
            orders,
            folder,
            scattered: bound.holdings.replicas_differ,
            placement,
            step: bound,
            measures,
            course,
            rewind: Rewind::default(),
            evaluator,
            norms,
            reporter: Reporter::new(recorder, report, due, spelling),
            train: &data.train,
            conformed: train,
            progress,
            saved,
            timed_from,
            timing: Timing::default(),
            interruption: None,
        })
    }

    pub fn train(&mut self) -> Result<Summary> {
        // The other ranks hear the cause alone, and add what they know themselves.
        let result = self.job.together(|| {
            // Where sizes vary, a step is planned only when its sizes come.
            self.train_to_the_end().map_err(|error| {
                with_remedies(error, self.model, &self.conformed, &self.progress, &self.placement)
            })
        });
        match &result {
            Ok(Summary { cancelled: true, .. }) => self.write_report("stopped", None),
            Ok(_) => self.write_report("finished", None),
            Err(error) => self.write_report("failed", Some(error)),
        }
        let interruption = self.interruption.take().map(|cause| self.job.agreed(cause));
        let result = result.and_then(|summary| interruption.map_or(Ok(summary), Err));
        result.map_err(|error| match (self.saved, &self.folder) {
            (Some(step), Some(folder)) if folder.has_checkpoint(step) => {
                error.hint(format!("The checkpoint of step {step} is whole"), [])
            }
            _ => error,
        })
    }

    /// What the model's runs have used up, with this one so far.
    pub fn drawn(&self) -> Drawn {
        let Position { step, epoch, sample } = self.progress.position;
        self.progress.drawn.after(epoch + u64::from(sample > 0), step)
    }

    /// A handle to the model as it is saved, from which another run would go on.
    fn model_so_far(&self) -> Model {
        let mut model = self.model.share();
        model.drawn = self.drawn();
        model
    }

    fn train_to_the_end(&mut self) -> Result<Summary> {
        let job = self.job;
        let last_step = self.progress.last_step();
        let mut results = Results::default();
        if self.progress.position.step == last_step {
            results = self.measure_again()?;
        }
        while self.progress.position.step < last_step && !job.any(self.fit.cancel.is_cancelled())? {
            let before = self.progress.position.step;
            self.settle_rate()?;
            self.snapshot_if_due()?;
            self.measure_norms()?;
            if let Some(symptom) = self.run_to_a_pause(last_step)? {
                return Err(self.explain(symptom));
            }
            let Position { step, sample, .. } = self.progress.position;
            if step == before {
                continue;
            }
            let ends_epoch = sample == 0 || step == last_step;
            results = if ends_epoch { self.end_epoch()? } else { Results::default() };
            if step == last_step {
                self.check_final_weights(results.validation)?;
            }
            if self.orders.checkpoint_every.map_or(sample == 0, |every| step % every == 0) {
                self.save_checkpoint()?;
            }
            if self.reporter.due == Some(step) && step < last_step {
                self.refresh_report()?;
            }
        }
        self.save_checkpoint()?;
        if self.placement.shards.is_some() {
            self.end_sharding()?;
        } else {
            self.bring_weights_home()?;
        }
        match job.agree(self.fit.cancel.outcome()) {
            Err(cause) if cause.kind() == ErrorKind::Interrupted => self.interruption = Some(cause),
            outcome => outcome?,
        }
        if self.progress.recipe.optimizer.ema.is_some() && self.placement.shards.is_none() {
            average::swap_in(self.model, &self.step.holdings)?;
        }
        let model = self.model_so_far();
        job.broadcast(|| self.folder.iter().try_for_each(|folder| folder.save_model(&model)))?;
        let steps = self.progress.position.step;
        let (times, verdict) =
            self.reporter.gather(job, &self.step.executor, &self.timing, steps)?;
        if self.reporter.write_trace(job, self.fit.trace.as_deref())? {
            self.fit.tell(Event::Notice("the trace is full, and holds only the first steps"));
        }
        let train = self.measures.metrics(&self.progress.totals);
        if results.scores == Scores::default() {
            results.scores = train.as_ref().map(Scores::of).unwrap_or_default();
        }
        Ok(Summary {
            steps,
            samples_per_second: self.timing.samples_per_second(),
            train,
            validation: results.validation,
            scores: results.scores,
            cancelled: steps < last_step,
            step_times: if job.size() > 1 { times } else { Vec::new() },
            verdict: verdict
                .map(|verdict| format!("{} {}", verdict.finding, verdict.advice).trim_end().into()),
        })
    }

    fn check_final_weights(&mut self, validation: Option<Metrics>) -> Result<()> {
        let Self { model, train, placement, .. } = self;
        let loss: Option<String> = match &placement.shards {
            Some(shards) => {
                checks::final_loss_of_shards(model, train, validation, placement, shards)?
                    .map(|loss| loss.to_string())
            }
            None => self.job.broadcast(|| {
                let loss = checks::final_loss_unless_finite(model, train, validation)?;
                Ok(loss.map(|loss| loss.to_string()))
            })?,
        };
        let Some(loss) = loss else { return Ok(()) };
        let step = self.progress.position.step;
        let cause = format!("the loss became {loss} after step {step}");
        Err(self.explain(Symptom::after_step(step, cause)))
    }

    fn refresh_report(&mut self) -> Result<()> {
        // Waiting for a slower rank is no cost of the report's.
        self.job.any(false)?;
        let (since, step) = (Instant::now(), self.progress.position.step);
        self.reporter.gather(self.job, &self.step.executor, &self.timing, step)?;
        self.write_report("running", None);
        self.reporter.schedule(self.job, since, self.timing.mean_step(), &self.progress)
    }

    fn write_report(&mut self, state: &str, error: Option<&Error>) {
        let status = Status {
            state,
            error: error.map(|error| error.spelled(self.fit.spelling())),
            step: self.progress.position.step,
            last_step: self.progress.last_step(),
            samples_per_second: self.timing.samples_per_second(),
            train: self.progress.curve.points(),
        };
        self.reporter.write(self.folder.as_mut(), &status, &mut self.fit);
    }

    fn measure_norms(&mut self) -> Result<()> {
        let at = self.progress.position;
        if !self.orders.norms_every.is_some_and(|every| at.step.is_multiple_of(every)) {
            return Ok(());
        }
        let mut arrivals = Arrivals::new(self.train, self.job, true);
        if !arrivals.wait_for(at.step, || self.fit.cancel.is_cancelled())? {
            return Ok(());
        }
        if self.step.is_apart() {
            self.bring_weights_home()?;
        }
        let (cue, _) = self.course.cue(&self.progress, at);
        let norms = self.norms.as_mut().map(|norms| norms.measure(cue)).transpose()?;
        if let Some((report, norms)) = self.reporter.report.as_mut().zip(norms) {
            report.events.scalars(at.step + 1, norms);
        }
        Ok(())
    }
}
