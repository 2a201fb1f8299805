//! A run of training, whose events go to a Python function as JSON.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use purine::{Cancel, Data, Error, Event, Fit, Recipe, Result, Scores};
use pyo3::prelude::*;
use serde::Serialize;
use serde_json::json;

use crate::{
    error::keyword,
    measure::{LearningRate, Metric, Plateau, natives},
    model::Model,
    table::Optimizer,
};

/// Taking the GIL can hold a run up, so steps are reported no oftener than a display needs.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

/// What is `None` is left to the model's recipe, or to the checkpoint of a resumed run.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    epochs: Option<u64>,
    steps: Option<u64>,
    batch_size: Option<usize>,
    optimizer: Option<Optimizer>,
    seed: Option<u64>,
    shuffle: Option<bool>,
    mirror: Option<bool>,
    crop_padding: Option<usize>,
    min_crop_area: Option<f64>,
    max_scale: Option<f64>,
    max_rotation: Option<f64>,
    mixup: Option<f64>,
    cutmix: Option<f64>,
    normalize: Option<bool>,
    top_k: Option<usize>,
    metrics: Vec<Metric>,
    keep_best: Option<String>,
    plateau: Option<Plateau>,
    rate: Option<LearningRate>,
    ema: Option<f64>,
    out: Option<PathBuf>,
    resume: bool,
    overwrite: bool,
    checkpoint_every: Option<u64>,
    norms_every: Option<u64>,
    trace: Option<PathBuf>,
    every_step: bool,
    has_callbacks: bool,
}

impl Options {
    fn change(&self, recipe: &mut Recipe) {
        self.optimizer.iter().for_each(|optimizer| recipe.optimizer = optimizer.0.clone());
        recipe.batch_size = self.batch_size.unwrap_or(recipe.batch_size);
        recipe.shuffle = self.shuffle.unwrap_or(recipe.shuffle);
        recipe.mirror = self.mirror.unwrap_or(recipe.mirror);
        recipe.crop_padding = self.crop_padding.unwrap_or(recipe.crop_padding);
        recipe.min_crop_area = self.min_crop_area.or(recipe.min_crop_area);
        recipe.max_scale = self.max_scale.or(recipe.max_scale).filter(|&scale| scale != 1.0);
        recipe.max_rotation =
            self.max_rotation.or(recipe.max_rotation).filter(|&angle| angle != 0.0);
        recipe.mixup = self.mixup.or(recipe.mixup).filter(|&alpha| alpha != 0.0);
        recipe.cutmix = self.cutmix.or(recipe.cutmix).filter(|&alpha| alpha != 0.0);
        recipe.normalize = self.normalize.unwrap_or(recipe.normalize);
    }
}

pub fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Error::failed)
}

/// `listener` takes an event's kind, its facts and, after an epoch, a model that it may use.
pub fn fit(
    model: &mut purine::Model,
    data: &Data,
    options: &Options,
    cancel: &Cancel,
    listener: &Py<PyAny>,
) -> Result<String> {
    let mut fit = Fit::new().recipe(|recipe| options.change(recipe)).cancel(cancel);
    fit = fit.spelled(keyword).resume(options.resume).overwrite(options.overwrite);
    fit = fit.listeners_ignore_model(!options.has_callbacks);
    fit = options.epochs.into_iter().fold(fit, Fit::epochs);
    fit = options.steps.into_iter().fold(fit, Fit::steps);
    fit = options.seed.into_iter().fold(fit, Fit::seed).metrics(natives(&options.metrics));
    fit = options.keep_best.as_deref().into_iter().fold(fit, Fit::keep_best);
    fit = options.plateau.iter().map(|plateau| plateau.0.clone()).fold(fit, Fit::reduce_on_plateau);
    fit = options.rate.iter().map(|rate| &rate.0).fold(fit, Fit::learning_rate);
    fit = options.ema.into_iter().fold(fit, Fit::ema);
    fit = options.top_k.into_iter().fold(fit, Fit::top_k);
    fit = options.checkpoint_every.into_iter().fold(fit, Fit::checkpoint_every);
    fit = options.norms_every.into_iter().fold(fit, Fit::norms_every);
    fit = options.out.iter().fold(fit, Fit::out);
    fit = options.trace.iter().fold(fit, Fit::trace);

    let (mut reported, mut last, mut samples) = (Instant::now(), 0, 0);
    let fit = fit.on_event(move |event| {
        let (kind, facts, model) = match *event {
            Event::Started { step, last_step, workers, earlier_epochs, .. } => {
                let batch: usize = workers.iter().map(|worker| worker.batch).sum();
                last = step;
                let facts = json!({
                    "step": step, "last_step": last_step, "batch": batch,
                    "earlier_epochs": earlier_epochs,
                });
                ("started", facts, None)
            }
            Event::Step { step, epoch, metrics, .. } => {
                (last, samples) = (step, samples + metrics.samples);
                if !options.every_step && reported.elapsed() < REPORT_INTERVAL {
                    return;
                }
                reported = Instant::now();
                let scores = Scores::of(&metrics);
                let facts =
                    json!({"step": step, "epoch": epoch, "seen": samples, "scores": scores});
                ("step", facts, None)
            }
            Event::Epoch { epoch, seconds, scores, model, .. } => {
                let facts =
                    json!({"step": last, "epoch": epoch, "seconds": seconds, "scores": scores});
                ("epoch", facts, Some(Model::from(model.share())))
            }
            Event::Checkpoint { step, path, .. } => {
                ("checkpoint", json!({"step": step, "path": path.to_string_lossy()}), None)
            }
            Event::Notice(text) => ("notice", json!({"text": text}), None),
            Event::Warning(text) => ("warning", json!({"text": text}), None),
            _ => return,
        };
        let tell = |py: Python| listener.call1(py, (kind, facts.to_string(), model)).is_ok();
        if Python::try_attach(tell) != Some(true) {
            cancel.cancel();
        }
    });
    let summary = model.fit(data, fit)?;
    to_json(&json!({
        "steps": summary.steps,
        "samples_per_second": summary.samples_per_second,
        "stopped": summary.cancelled,
    }))
}
