//! The end of an epoch: validation, the record, the best model and the rate.

use std::{collections::HashSet, mem::take};

use purine_core::Result;

use super::Trainer;
use crate::{
    metric::{Metrics, Scores},
    model::{Evaluator, Measured},
    report::Point,
    train::{Event, average, metrics, progress::Position},
};

/// What was measured of the latest weights.
#[derive(Default)]
pub struct Results {
    pub validation: Option<Metrics>,
    pub scores: Scores,
}

impl Trainer<'_, '_> {
    /// Gives every rank's model the true weights.
    pub(super) fn bring_weights_home(&mut self) -> Result<()> {
        if take(&mut self.scattered) {
            let is_weight = |name: &str| self.model.has_weight(name);
            self.step.holdings.spread(self.job, &self.model.store, is_weight)?;
        }
        Ok(())
    }

    /// Gives rank 0's progress what all ranks have counted for the metrics.
    pub(super) fn gather_tallies(&mut self) -> Result<()> {
        self.progress.tallies.merge(self.measures.scorer.gather(self.job)?);
        Ok(())
    }

    /// Does something while the model has the weights that the run would end with: their average,
    /// if one is kept.
    fn with_final_weights<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.placement.shards.is_some() {
            return self.with_final_shards(work);
        }
        let is_last = self.progress.position.step == self.progress.last_step();
        let measures_alone = self.evaluator.as_ref().is_some_and(Evaluator::is_of_a_shard);
        if self.step.is_apart() || is_last || measures_alone {
            self.bring_weights_home()?;
        }
        if self.progress.recipe.optimizer.ema.is_none() {
            return work(self);
        }
        let own = average::swap_in(self.model, &self.step.holdings)?;
        let result = work(self);
        self.model.store.set(&own)?;
        result
    }

    fn validate(&mut self) -> Result<Results> {
        let Some(evaluator) = &mut self.evaluator else { return Ok(Results::default()) };
        let Some(Measured { metrics, scores, confusion }) = evaluator.run(&self.fit.cancel)? else {
            return Ok(Results::default());
        };
        if let Some(report) = &mut self.reporter.report {
            report.validated(Point::new(self.progress.position.step, &metrics), confusion);
        }
        Ok(Results { validation: Some(metrics), scores })
    }

    /// The results of a run that has no step left to take.
    pub(super) fn measure_again(&mut self) -> Result<Results> {
        let Results { validation, scores: validated } = self.with_final_weights(Self::validate)?;
        let train = self.measures.metrics(&self.progress.totals);
        let mut scores = train.as_ref().map(Scores::of).unwrap_or_default();
        scores.add_validation(&validated);
        Ok(Results { validation, scores })
    }

    pub(super) fn end_epoch(&mut self) -> Result<Results> {
        let Position { step, epoch, sample } = self.progress.position;
        let epoch = epoch - u64::from(sample == 0);
        let seconds = self.timing.epoch_seconds;
        self.gather_tallies()?;
        let Some(train) = self.measures.metrics(&self.progress.totals) else {
            return self.measure_again();
        };
        let mut scores = self.measures.scores(self.job, &train, &self.progress.tallies)?;
        // A run that ends within an epoch may be resumed.
        if sample == 0 {
            self.progress.tallies = Default::default();
        }
        self.with_final_weights(|run| {
            let Results { validation, scores: validated } = run.validate()?;
            scores.add_validation(&validated);
            if run.progress.plateau.is_some() {
                scores.add("lr", run.progress.rate_at(step - 1));
            }
            let line = metrics::line([epoch, step], seconds, [Some(train), validation], &scores);
            run.folder.iter_mut().try_for_each(|folder| folder.record(&line))?;
            run.reporter.report.iter_mut().for_each(|report| report.scored(step, &train, &scores));
            run.keep_if_best(&scores)?;
            let model = run.model;
            run.fit.tell(Event::Epoch {
                epoch,
                seconds,
                train,
                validation,
                scores: &scores,
                model,
            });
            run.settle_rate()?;
            if sample == 0 {
                run.lower_rate_on_plateau(&scores);
            }
            Ok(Results { validation, scores })
        })
    }

    fn keep_if_best(&mut self, scores: &Scores) -> Result<()> {
        let best = self.progress.best.as_mut();
        if best.and_then(|best| best.improves(scores, 0.0)) != Some(true) {
            return Ok(());
        }
        let model = self.model_so_far();
        // The averages have been put into the model, unless they have been put into the shards.
        let ema = self.progress.recipe.optimizer.ema.filter(|_| self.placement.shards.is_none());
        let averaged = ema.map(|_| model.parameter_names());
        let averaged: HashSet<_> = averaged.into_iter().flatten().collect();
        let is_away =
            |name: &str| self.scattered && model.has_weight(name) && !averaged.contains(name);
        let held = self.step.holdings.gather(self.job, &model.store, is_away)?;
        self.job.broadcast(|| {
            let Some(folder) = &mut self.folder else { return Ok(()) };
            let mut best = model.document(|name| model.has_weight(name))?;
            best.tensors.extend(held);
            folder.save_best(best)
        })
    }

    fn lower_rate_on_plateau(&mut self, scores: &Scores) {
        let rate = self.progress.latest_rate();
        let Some(plateau) = &mut self.progress.plateau else { return };
        let Some(lowered) = plateau.lowered(scores, rate) else { return };
        let name = &plateau.monitor.name;
        let notice = format!("{name} has stopped improving, so the rate falls to {lowered:.3e}");
        self.progress.rates.set(self.progress.position.step, lowered);
        self.fit.show_rate(lowered);
        self.fit.tell(Event::Notice(&notice));
    }

    /// While no step runs: takes up a rate that has been set, and gives all ranks rank 0's.
    pub(super) fn settle_rate(&mut self) -> Result<()> {
        if !self.orders.is_steered {
            return Ok(());
        }
        let progress = &mut self.progress;
        if let Some(rate) = self.fit.new_rate() {
            progress.rates.set(progress.position.step, rate);
        }
        progress.rates.forget_before(self.rewind.step().unwrap_or(progress.position.step));
        let own = progress.latest_rate();
        progress.rates = self.job.broadcast(|| Ok(progress.rates.clone()))?;
        let rate = progress.latest_rate();
        if self.fit.has_set_rate() && own != rate {
            let warning = format!("this rank set the rate to {own}, but rank 0's counts: {rate}");
            self.fit.tell(Event::Warning(&warning));
        }
        self.fit.show_rate(rate);
        Ok(())
    }
}
