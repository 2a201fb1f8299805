//! Training and `--benchmark`.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use purine::{Data, Error, Event, Fit, Job, Model, Result, Summary, optim::Schedule};
use purine_net::Restarts;
use serde_json::json;

use crate::{
    args::Run,
    import,
    log::{self, Log},
    print,
    signals::Signals,
    source::{ModelSource, Samples},
    spelling,
};

const BENCHMARK_TIME: Duration = Duration::from_secs(5);
/// The three steps of warm-up, and as many to measure.
const BENCHMARK_STEPS: u64 = 6;

/// Returns the exit status, which is that of a signal if any rank got one.
pub fn train(run: &Run, job: &Job, signals: &Signals) -> Result<u8> {
    let source = job.agree(trainable(run))?;
    let (mut model, data) =
        if run.benchmark { synthetic(run, job, source)? } else { real(run, job, source)? };
    let fresh_folder = run.out.is_none() && !run.benchmark;
    let out = job.agree(match job.rank() {
        0 if fresh_folder => default_folder(run).map(Some),
        0 => Ok(run.out.clone()),
        _ => Ok(None),
    })?;
    if fresh_folder && run.resume && Path::new(run.graph()).join("checkpoints").is_dir() {
        let folder = run.graph();
        log::say(&format!("note: to continue the run in {folder} itself, add --out {folder}"));
    }

    let (cancel, start, mut log) =
        (signals.cancel(), Instant::now(), Log::new(run, job, &data, out.as_deref()));
    let mut fit =
        Fit::new().recipe(|recipe| run.change(recipe)).resume(run.resume).overwrite(run.overwrite);
    fit = run.steering.applied_to(fit).metrics(run.steering.metrics(&model));
    fit = run.seed.into_iter().fold(fit, Fit::seed);
    fit = run.epochs.into_iter().fold(fit, Fit::epochs);
    fit = run.steps.into_iter().fold(fit, Fit::steps);
    fit = run.top_k().into_iter().fold(fit, Fit::top_k);
    fit = run.checkpoint_every.into_iter().fold(fit, Fit::checkpoint_every);
    fit = run.norms_every.into_iter().fold(fit, Fit::norms_every);
    fit = out.iter().fold(fit, Fit::out);
    fit = run.trace.iter().fold(fit, Fit::trace);
    let fit = fit.discard_model().spelled(spelling::flag).cancel(&cancel).on_event(|event| {
        match *event {
            Event::Started { .. } => signals.defer(),
            Event::Step { step, .. } if run.benchmark && run.steps.is_none() => {
                (step >= BENCHMARK_STEPS && start.elapsed() > BENCHMARK_TIME)
                    .then(|| cancel.cancel());
            }
            _ => {}
        }
        log.event(event);
    });
    let result = model.fit(&data, fit);
    let statuses = result.iter().flat_map(|_| job.all_gather(&signals.exit_status()));
    let status = statuses.flatten().max().unwrap_or(0);
    log.finish(&result, status != 0);
    if let Some(out) =
        out.as_ref().filter(|_| fresh_folder && result.is_err() && !log.has_started())
    {
        let _ = fs::remove_file(out.join(".lock"));
        let _ = fs::remove_dir(out);
    }

    let summary = result?;
    match (summary.validation.or(summary.train), summary.samples_per_second) {
        _ if job.rank() > 0 => Ok(()),
        _ if run.json => print_json(&summary, job),
        (_, Some(speed)) if run.benchmark => print(&format!("{speed:.1} samples/s\n")),
        (Some(_), _) => {
            let is_validated = summary.validation.is_some();
            let part = if is_validated { "validation" } else { "training" };
            let result = log::describe(log::part(&summary.scores, is_validated), run.top_k());
            let steps = summary.steps;
            let unit = if steps == 1 { "step" } else { "steps" };
            print(&format!("{part} {result} after {steps} {unit}\n"))
        }
        _ => Ok(()),
    }?;
    Ok(status)
}

fn trainable(run: &Run) -> Result<ModelSource> {
    match ModelSource::of(run)? {
        ModelSource::File(model) if !model.has_loss() && Model::is_onnx(run.graph()) => {
            Err(Error::input(format_args!(
                "{} gives no score for each class. Name its loss, as in --loss mse, or run it with --predict or --feed",
                run.graph()
            )))
        }
        ModelSource::File(model) if !model.has_loss() => Err(Error::input(format_args!(
            "{} has no loss to train. Run it with --predict or --feed",
            run.graph()
        ))),
        source => Ok(source),
    }
}

fn real(run: &Run, job: &Job, source: ModelSource) -> Result<(Model, Data)> {
    let data = source.data(run, job)?;
    let mut source = source.suited(run, job, &data)?;
    let count = || run.num_classes.map_or_else(|| data.class_count(), Ok);
    if let ModelSource::File(model) = &mut source
        && Model::is_onnx(run.graph())
        && model.is_classifier()
    {
        // Data with only some of the model's classes needs no other classifier.
        let names = data.train.classes();
        let is_known = !names.is_empty() && names.iter().all(|name| model.classes.contains(name));
        let classes =
            job.broadcast(|| (!is_known || run.num_classes.is_some()).then(count).transpose())?;
        job.agree(classes.map_or(Ok(()), |classes| import::give_classes(model, classes)))?;
    }
    // Counting may read every record's label, which one rank can do for all.
    let classes = job.broadcast(|| match &source {
        ModelSource::Zoo(network) => {
            run.num_classes.map_or_else(|| Model::zoo_classes(network, &data), Ok).map(Some)
        }
        ModelSource::File(_) => Ok(None),
    })?;
    Ok((source.model(run, job, Samples::Of(&data.train), classes)?, data))
}

/// The step that other frameworks are timed on: one fixed batch, and a rate that cannot diverge.
fn synthetic(run: &Run, job: &Job, source: ModelSource) -> Result<(Model, Data)> {
    let batch =
        if let ModelSource::Zoo(network) = &source { Some(network.benchmark_batch) } else { None };
    let mut model = source.model(run, job, Samples::Shaped(None), run.num_classes)?;
    let recipe = &mut model.recipe;
    recipe.shuffle = false;
    recipe.stop_augmenting();
    (recipe.optimizer.lr, recipe.optimizer.schedule) = (0.001, Schedule::constant());
    recipe.batch_size = run.batch_size.or(batch).unwrap_or(recipe.batch_size);
    let (batch, sizes) = job.broadcast(|| {
        let (sizes, note) = crate::sizes::complete(&model, &run.size)?;
        note.inspect(|note| log::say(note));
        Ok((model.recipe.batch_size, sizes))
    })?;
    let data = job.agree(model.synthetic_data_at(batch, &sizes))?;
    Ok((model, data.into()))
}

/// A new `runs/NAME-N`, or with `--resume` the newest one, or after a restart the one from before.
fn default_folder(run: &Run) -> Result<PathBuf> {
    let (runs, name) = (
        Path::new("runs"),
        Path::new(run.graph()).file_stem().unwrap_or_default().to_string_lossy(),
    );
    let number = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix(&format!("{name}-"))?.parse::<u32>().ok()
    };
    let numbers = || fs::read_dir(runs).into_iter().flatten().flatten().filter_map(number);
    if let Some(launch) = Restarts::of_process().filter(|launch| launch.count > 0) {
        let mut folders = numbers().map(|number| runs.join(format!("{name}-{number}")));
        if let Some(folder) = folders.find(|folder| folder.join(launch.mark()).exists()) {
            return Ok(folder);
        }
    }
    let newest = numbers().max();
    let mut number = newest.map_or(1, |newest| u64::from(newest) + u64::from(!run.resume));
    loop {
        // Making the folder claims its number, against another run that starts at the same moment.
        let folder = runs.join(format!("{name}-{number}"));
        match fs::create_dir_all(runs).and_then(|()| fs::create_dir(&folder)) {
            Ok(()) => return Ok(folder),
            Err(_) if folder.exists() && run.resume => return Ok(folder),
            Err(_) if folder.exists() => number += 1,
            Err(error) => {
                return Err(Error::failed(format_args!(
                    "cannot make {}: {error}. Name a folder with --out",
                    folder.display()
                )));
            }
        }
    }
}

pub fn print_json(summary: &Summary, job: &Job) -> Result<()> {
    let mut line = json!({
        "steps": summary.steps,
        "samples_per_second": summary.samples_per_second,
        "loss": summary.train.map(|metrics| metrics.loss),
        "accuracy": summary.train.and_then(|metrics| metrics.accuracy),
        "val_accuracy": summary.validation.and_then(|metrics| metrics.accuracy),
        "val_samples": summary.validation.map(|metrics| metrics.samples),
        "ranks": job.size(),
        "transport": job.transport(),
    });
    let is_listed = |name: &str| {
        let name = name.strip_prefix("val_").unwrap_or(name);
        !["loss", "top_k_accuracy"].contains(&name)
    };
    for (name, value) in summary.scores.iter().filter(|(name, _)| is_listed(name)) {
        line[name] = json!(value);
    }
    if job.size() > 1 {
        line["step_times"] = json!(summary.step_times);
    }
    print(&format!("{line}\n"))
}
