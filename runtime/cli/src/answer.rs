//! The modes that change no weights: `--eval`, `--predict`, and `--feed` with `--fetch`.

use std::{path::Path, time::Instant};

use purine::{
    Cancel, Dataset, Error, ErrorKind, Job, Measured, Model, Result, Summary, Tensor, files, npy,
};

use crate::{
    args::Run,
    log, print,
    source::{ModelSource, Samples},
    train::print_json,
};

/// A network of the zoo takes its classes from its weights, or without any from the labels. Without
/// a job, the model is not spread in any way.
fn model(run: &Run, job: Option<&Job>, source: ModelSource, samples: Samples) -> Result<Model> {
    let untrained = matches!(source, ModelSource::Zoo(_)) && run.weights.is_none();
    if untrained {
        log::say("note: without --weights, the network is untrained");
    }
    if run.out.is_some() {
        log::say("note: only training writes to --out");
    }
    let labelled = samples.dataset().filter(|set| untrained && set.has_targets());
    let classes = run.num_classes.map(Ok).or_else(|| labelled.map(Dataset::class_count));
    let mut model = match job {
        Some(job) => source.model(run, job, samples, job.agree(classes.transpose())?)?,
        None => source.local_model(run, run.weights.as_deref(), samples, classes.transpose()?)?,
    };
    if job.is_none() {
        run.gpus.apply(&mut model, &Job::default(), run.cluster.requires_nccl())?;
    }
    for notice in [model.gpu_notice(), model.dtype_notice()].iter().flatten() {
        log::say(&format!("note: {notice}"));
    }
    run.change(&mut model.recipe);
    Ok(model)
}

pub fn evaluate(run: &Run, job: &Job) -> Result<()> {
    let source = job.agree(ModelSource::of(run))?;
    let data = source.data(run, job)?;
    let source = source.suited(run, job, &data)?;
    let dataset = data.validation.as_ref().unwrap_or(&data.train);
    let model = model(run, Some(job), source, Samples::Of(dataset))?;
    model.unused_columns(dataset).inspect(|notice| log::say(&format!("note: {notice}")));
    let start = Instant::now();
    let measured =
        model.measure(dataset, run.steering.metrics(&model), run.top_k(), &Cancel::new())?;
    let Some(Measured { metrics, scores, .. }) = measured else { return Ok(()) };
    if metrics.loss.is_nan() {
        let cause = format!("the loss of {} on {} is NaN", run.graph(), dataset.name());
        return job.agree(Err(Error::new(ErrorKind::Diverged, cause)));
    }
    if job.rank() > 0 {
        return Ok(());
    }
    if !run.json {
        return print(&format!(
            "{} on {} samples\n",
            log::describe(scores.iter(), run.top_k()),
            metrics.samples
        ));
    }
    let mut summary = Summary::default();
    summary.samples_per_second = Some(metrics.samples as f64 / start.elapsed().as_secs_f64());
    (summary.train, summary.validation) = (Some(metrics), Some(metrics));
    summary.scores = scores.clone();
    summary.scores.add_validation(&scores);
    print_json(&summary, job)
}

pub fn predict(run: &Run) -> Result<()> {
    let extension = |path: &Path| path.extension().unwrap_or_default().to_ascii_lowercase();
    let misnamed = |path: &Path| {
        let cause =
            "--output must end in .csv, .npy or .npz, or be a folder for a model that gives masks";
        Error::input(cause).within(path.display())
    };
    let is_known =
        |path: &Path| ["", "csv", "npy", "npz"].iter().any(|known| extension(path) == *known);
    if let Some(path) = run.output.as_deref().filter(|path| !is_known(path)) {
        return Err(misnamed(path));
    }
    if run.layer.is_some() && run.output.as_deref().is_none_or(|path| extension(path) != "npy") {
        return Err(Error::input("--layer needs an --output that ends in .npy"));
    }
    let source = ModelSource::of(run)?;
    let data = source.data(run, &Job::default())?;
    let source = source.suited(run, &Job::default(), &data)?;
    let dataset = data.train;
    let mut model = model(run, None, source, Samples::Of(&dataset))?;
    if let Some(layer) = &run.layer {
        model = model.layer(layer)?;
    }
    let folder = run.output.as_deref().filter(|path| extension(path).is_empty());
    let wants_rows = run.output.as_deref().is_none_or(|path| extension(path) == "csv");
    match (model.output_channels(), folder) {
        (Some(_), Some(folder)) => return save_masks(run, &model, &dataset, folder),
        (None, Some(folder)) => return Err(misnamed(folder)),
        (Some(_), None) if wants_rows => {
            let remedy =
                "Save masks with --output FOLDER, or the output itself with --output FILE.npy";
            return Err(
                Error::input("the graph is not a classifier, and gives images").hint(remedy, [])
            );
        }
        _ => {}
    }
    let start = Instant::now();
    let outputs = model.predict_outputs(&dataset)?;
    let archive = run.output.as_ref().filter(|path| extension(path) == "npz");
    let (name, first) = &outputs[0];
    if outputs.len() > 1 && archive.is_none() {
        return Err(Error::input("the model has several outputs, so --output must end in .npz"));
    }
    let uneven = || Error::input(format_args!("`{name}` differs in size between the samples"));
    let logits = first.dense().ok_or_else(uneven)?.clone();
    // An infinite logit makes its probability NaN.
    let is_classifier = model.is_classifier();
    let is_nan = |value: f64| value.is_nan() || is_classifier && value == f64::INFINITY;
    if let Some(at) = logits.iter().position(is_nan) {
        let sample = dataset.sample_name(at * dataset.len() / logits.len());
        let cause = format!("{} gives NaN for {sample}", run.graph());
        return Err(Error::new(ErrorKind::Diverged, cause));
    }
    let mut summary = Summary::default();
    summary.samples_per_second = Some(dataset.len() as f64 / start.elapsed().as_secs_f64());
    match &run.output {
        Some(path) if archive.is_some() => {
            files::replace(path, &Dataset::from_columns(outputs)?.to_npz()?)?
        }
        Some(path) if extension(path) == "npy" => npy::save(path, &logits)?,
        Some(path) => files::replace(path, rows(&model, &dataset, &logits)?.as_bytes())?,
        None => print(&rows(&model, &dataset, &logits)?)?,
    }
    if run.json { print_json(&summary, &Job::default()) } else { Ok(()) }
}

fn save_masks(run: &Run, model: &Model, dataset: &Dataset, folder: &Path) -> Result<()> {
    let start = Instant::now();
    model.save_masks(dataset, folder)?;
    log::say(&format!("Wrote {}", folder.display()));
    let mut summary = Summary::default();
    summary.samples_per_second = Some(dataset.len() as f64 / start.elapsed().as_secs_f64());
    if run.json { print_json(&summary, &Job::default()) } else { Ok(()) }
}

/// The likeliest class of each sample, as CSV. A sample of an array is `FILE#INDEX`.
fn rows(model: &Model, dataset: &Dataset, logits: &Tensor) -> Result<String> {
    if model.is_regression() && logits.dims().len() <= 2 {
        return amounts(model, dataset, logits);
    }
    let Some(classes) = model.class_count().filter(|_| model.is_classifier()) else {
        return Err(Error::input(
            "the graph is not a classifier. Save its output with --output FILE.npy",
        ));
    };
    let names =
        [&model.classes[..], dataset.classes()].into_iter().find(|names| names.len() == classes);
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(["path", "class", "probability"]).map_err(Error::failed)?;
    let are_probabilities = model.gives_probabilities();
    for (index, row) in logits.values::<f32>()?.chunks(classes).enumerate() {
        let best =
            (1..classes).fold(0, |best, class| if row[class] > row[best] { class } else { best });
        let odds = || row.iter().map(|logit| f64::from(logit - row[best]).exp()).sum::<f64>();
        let probability = if are_probabilities { row[best].into() } else { 1.0 / odds() };
        let class = names.map_or(best.to_string(), |names| inert(&names[best]));
        let record = [inert(&dataset.sample_name(index)), class, format!("{probability:.6}")];
        table.write_record(record).map_err(Error::failed)?;
    }
    Ok(String::from_utf8_lossy(&table.into_inner().map_err(Error::failed)?).into())
}

/// A regression's answer for each sample, as CSV. Several values have the names of their columns.
fn amounts(model: &Model, dataset: &Dataset, answers: &Tensor) -> Result<String> {
    let width = answers.len() / dataset.len();
    let names =
        model.encoding.as_ref().map(|encoding| encoding.label_columns()).unwrap_or_default();
    let heading = |at: usize| match names.get(at) {
        _ if width == 1 => "prediction".into(),
        Some(name) if !name.is_empty() => inert(name),
        _ => format!("prediction{}", at + 1),
    };
    let mut table = csv::Writer::from_writer(Vec::new());
    let headings = ["path".into()].into_iter().chain((0..width).map(heading));
    table.write_record(headings).map_err(Error::failed)?;
    for (index, row) in answers.values::<f32>()?.chunks(width).enumerate() {
        let record =
            [inert(&dataset.sample_name(index))].into_iter().chain(row.iter().map(f32::to_string));
        table.write_record(record).map_err(Error::failed)?;
    }
    Ok(String::from_utf8_lossy(&table.into_inner().map_err(Error::failed)?).into())
}

/// Keeps a spreadsheet from taking a name for a formula, and a terminal from executing it.
fn inert(text: &str) -> String {
    let formula =
        text.trim_start().starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err();
    log::printable(&if formula { format!("'{text}") } else { text.into() })
}

pub fn feed(run: &Run) -> Result<()> {
    let source = ModelSource::of(run)?;
    let tensors = run.feed.iter().map(|(_, path)| npy::load(path)).collect::<Result<Vec<_>>>()?;
    let inputs: Vec<_> = run.feed.iter().map(|(name, _)| name.as_str()).zip(&tensors).collect();
    let samples = inputs.iter().find(|(name, _)| *name == "x");
    let model = model(
        run,
        None,
        source,
        Samples::Shaped(samples.and_then(|(_, x)| Some(x.dims().get(1..)?.to_vec()))),
    )?;
    let names: Vec<_> = run.fetch.iter().map(|(name, _)| name.as_str()).collect();
    let outputs = model.run(&inputs, &names)?;
    run.fetch.iter().try_for_each(|(name, path)| npy::save(path, &outputs[name]))?;
    if run.fetch.is_empty() {
        outputs.iter().try_for_each(|(name, value)| {
            print(&format!("{}: {value:?}\n", log::printable(name)))
        })?;
    }
    if run.json { print_json(&Summary::default(), &Job::default()) } else { Ok(()) }
}
