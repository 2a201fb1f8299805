//! Decides how a run starts: its recipe, its position, and who works on which samples. Rank 0 alone
//! looks at the folder, and tells the others.

use std::collections::HashSet;

use purine_core::{Context, Error, Result, Setting, State, Tensor, ensure};
use purine_data::{Data, Dataset, Normalization};
use purine_net::Restarts;
use purine_ops::{Recipe, optim::STATE_PREFIX};
use serde::{Deserialize, Serialize};

use super::{
    Event, Fit,
    balance::balance,
    folder::Folder,
    monitor::Monitor,
    planning::{check_batch_norms, with_remedies},
    progress::{Progress, differences},
};
use crate::{
    Model,
    distribute::{Carrier, Placement, Shards, Worker, stages_of},
    metric::Request,
    model::{Drawn, augmentation_of, compare_with_rank_0, share_unsharded_state},
};

pub struct Start {
    /// The training set, as the network takes it.
    pub train: Dataset,
    pub progress: Progress,
    pub placement: Placement,
    /// On rank 0.
    pub folder: Option<Folder>,
    pub orders: Orders,
    /// What the training steps measure.
    pub request: Request,
}

/// The options that only rank 0 needs to be given.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Orders {
    pub resumed: bool,
    pub writes: bool,
    pub checkpoint_every: Option<u64>,
    pub norms_every: Option<u64>,
    pub top_k: Option<usize>,
    pub traces: bool,
    /// Whether the steps are fed their rate.
    pub is_steered: bool,
}

/// What rank 0 tells the others.
#[derive(Serialize, Deserialize)]
struct Briefing {
    progress: Progress,
    recipe: Recipe,
    normalization: Option<Normalization>,
    resize: Option<usize>,
    orders: Orders,
}

impl Start {
    /// Leaves the starting weights, and a resumed run's other state, in the model on every rank.
    pub fn decide(model: &mut Model, data: &Data, fit: &mut Fit) -> Result<Self> {
        let (job, validation) = (model.machine.job.clone(), data.validation.as_ref());
        compare_with_rank_0(
            model,
            "fit",
            &[("the training data", Some(&data.train)), ("the validation data", validation)],
        )?;
        if model.classes.is_empty() && model.class_count() == Some(data.train.classes().len()) {
            model.classes = data.train.classes().into();
        }
        let mut train = model.meet(&data.train)?;
        if model.features.is_empty() {
            model.features = train.features().into();
        }
        model.store.forget(|name| name.starts_with(STATE_PREFIX) || name == State::CLOCK);

        let (mut folder, own_batch) = (None, fit.applied_to(&model.recipe).batch_size);
        let Briefing { mut progress, mut recipe, normalization, resize, mut orders } =
            job.broadcast(|| brief(model, &data.train, &train, fit, &mut folder))?;
        if orders.resumed {
            // The checkpoint's preprocessing holds.
            train = model.meet(&data.train)?;
        }
        model.resize = resize;
        // Weights trained on unnormalised images must go on getting those.
        (model.recipe.normalize, model.normalization) = (normalization.is_some(), normalization);
        model.publish_preprocessing();
        let mut asked = recipe_for(model, fit, &recipe);
        asked.batch_size = recipe.batch_size;
        job.agree(match &differences(&recipe, &asked)[..] {
            [] => Ok(()),
            changes => Err(Error::input(format_args!(
                "its options would change rank 0's recipe: {}",
                changes.join("; ")
            ))),
        })?;
        // No message carries a function.
        let own_schedule = fit.applied_to(&model.recipe).optimizer.schedule;
        if recipe.optimizer.schedule.is_fed() && own_schedule.is_fed() {
            recipe.optimizer.schedule = own_schedule;
        }
        orders.is_steered |= job.any(fit.rate.is_some())?;
        let request = job.agree(request(fit, &mut progress, orders, validation.is_some()))?;
        request.compare(&job)?;
        if job.rank() > 0 {
            progress.tallies = Default::default();
        }
        if let Some(notice) = train.movement_notice(&augmentation_of(&recipe)) {
            fit.tell(Event::Notice(&notice));
        }

        let batch = if orders.resumed { fit.applied_to(&recipe).batch_size } else { own_batch };
        let mut placement = Placement::of(model.placement_request(), batch, &train)?;
        let continues = orders.resumed && recipe.batch_size == progress.recipe.batch_size;
        if !continues {
            stand_in_for_lost_workers(&mut placement, job.size(), fit);
        }
        let kept = continues && carry_over(&progress, &mut placement, fit);
        if placement.parallel.balance && !kept {
            balance(model, &train, &recipe, &mut placement, fit)?;
        }
        job.agree(check_batch_norms(model, &train, &placement, fit))?;
        placement.carrier = Carrier::for_training(&placement, &model.machine)?;
        placement.carrier.notice().inspect(|notice| fit.tell(Event::Notice(notice)));
        if let Some(warning) = idle_setting(model, &placement)? {
            fit.tell(Event::Notice(&warning.spelled(fit.spelling())));
        }
        progress.balanced = placement.parallel.balance || kept && progress.balanced;
        progress.workers = placement.workers.clone();
        settle(&mut progress, recipe, orders.resumed, fit);
        for notice in model.intake()?.notices(&data.train, &train) {
            fit.tell(Event::Notice(&notice));
        }
        train.padding_warning().inspect(|warning| fit.tell(Event::Warning(warning)));
        let train = train.in_batches_of(placement.batch());
        let hand_out = || hand_out_state(model, &progress, &placement, orders);
        model
            .store
            .tentatively(hand_out)
            .map_err(|error| with_remedies(error, model, &train, &progress, &placement))?;
        Ok(Self { train, progress, placement, folder, orders, request })
    }
}

/// Says so if the job's size leaves sharding without effect, or some ranks without work.
fn idle_setting(model: &Model, placement: &Placement) -> Result<Option<Error>> {
    let Placement { job, parallel, mesh, .. } = placement;
    if parallel.shard && job.size() == 1 {
        return Ok(Some(Error::input("there is only one rank, so its shard is the whole model")));
    }
    if mesh.stages == 1 {
        return Ok(None);
    }
    let stages = stages_of(&model.placed_graph()?, job)?;
    if stages == mesh.stages {
        return Ok(None);
    }
    let ranks = job.size();
    let idle = Error::input(format_args!("the layers lie on only {stages} of the {ranks} ranks"));
    if !ranks.is_multiple_of(stages) {
        return Ok(Some(idle));
    }
    let replicas = Setting::to("replicas", &(ranks / stages).to_string());
    Ok(Some(idle.hint("{} would use them all", [replicas])))
}

/// Gives every rank what it starts with.
fn hand_out_state(
    model: &Model,
    progress: &Progress,
    placement: &Placement,
    orders: Orders,
) -> Result<()> {
    let seed = progress.recipe.seed;
    share_unsharded_state(model, seed)?;
    if !orders.resumed && !progress.drawn.is_nothing() && model.graph.find(State::CLOCK).is_some() {
        let clock = Tensor::new(&[2], vec![seed as i64, progress.drawn.steps as i64])?;
        model.store.set(&[(State::CLOCK.into(), clock)].into())?;
    }
    placement.shards.as_ref().map_or(Ok(()), |shards| deal_shards(model, shards, seed))
}

/// Gives each rank its shards, and takes any whole weights out of its memory.
fn deal_shards(model: &Model, shards: &Shards, seed: u64) -> Result<()> {
    let Model { graph, store, machine, .. } = model;
    machine.job.agree(store.spool(|name| model.shards(name)))?;
    shards.deal_weights(&machine.job, graph, [store, store], seed)?;
    shards.deal_optimizer_state(&machine.job, store)
}

fn brief(
    model: &mut Model,
    given: &Dataset,
    train: &Dataset,
    fit: &mut Fit,
    folder: &mut Option<Folder>,
) -> Result<Briefing> {
    ensure!(!(fit.resume && fit.overwrite), "a run cannot be both resumed and overwritten");
    ensure!(!fit.resume || fit.out.is_some(), "resuming needs the folder of the run");
    ensure!(fit.checkpoint_every != Some(0), "checkpoints must be at least one step apart");
    ensure!(fit.norms_every != Some(0), "norms must be at least one step apart");
    ensure!(fit.norms_every.is_none() || fit.out.is_some(), "norms need the folder of the run");
    if fit.keep_best.is_some() && fit.out.is_none() {
        let error = Error::input("keeping the best model needs the folder of the run");
        return Err(error.hint("Name one with {}", [Setting::named("out")]));
    }
    ensure!(!train.is_stand_in(), "rank 0 must have the data");
    if fit.out.as_deref().map_or(Ok(false), Folder::was_cut_short)? {
        (fit.resume, fit.overwrite) = (true, false);
    }
    let open = |path| Folder::open(path, fit.resume || fit.overwrite);
    *folder = fit.out.as_deref().map(open).transpose()?;
    let resumed = match folder {
        Some(folder) if fit.resume => resume(model, folder, given, train, fit)?,
        _ => None,
    };
    let is_resumed = resumed.is_some();
    let mut progress = resumed.map_or_else(|| Progress::start(model.recipe.clone(), train), Ok)?;
    let recipe = recipe_for(model, fit, &progress.recipe);
    check_multipliers(model, &recipe, &progress.recipe, fit)?;
    if !is_resumed {
        progress.drawn = drawn_before(model, &recipe, fit);
    }
    steer(&mut progress, &recipe, fit)?;
    let orders = Orders {
        resumed: is_resumed,
        writes: folder.is_some(),
        checkpoint_every: fit.checkpoint_every,
        norms_every: fit.norms_every,
        top_k: fit.top_k,
        traces: fit.trace.is_some(),
        is_steered: recipe.optimizer.schedule.is_fed()
            || progress.plateau.is_some()
            || !progress.rates.is_empty(),
    };
    let mut optimizer = recipe.optimizer.clone();
    optimizer.schedule = optimizer.schedule.in_run(1, 1);
    optimizer.check()?;
    ensure!(
        recipe.epochs.or(recipe.steps).is_some(),
        "the run needs a number of epochs or of steps"
    );
    let normalization = match model.normalization.clone() {
        None if recipe.normalize => Normalization::measure(train)?,
        given => given,
    };
    Ok(Briefing { progress, recipe, normalization, resize: model.resize, orders })
}

/// A recipe as the options change it, with the model's frozen parameters.
fn recipe_for(model: &Model, fit: &Fit, recipe: &Recipe) -> Recipe {
    let mut recipe = fit.applied_to(recipe);
    let frozen = &mut recipe.optimizer.frozen;
    let listed: HashSet<_> = frozen.iter().cloned().collect();
    frozen.extend(model.frozen.iter().filter(|name| !listed.contains(*name)).cloned());
    recipe
}

/// A multiplier that matches nothing is refused, unless it is in the `saved` recipe, which has run before.
fn check_multipliers(model: &Model, recipe: &Recipe, saved: &Recipe, fit: &mut Fit) -> Result<()> {
    for (pattern, error) in recipe.optimizer.idle_multipliers(&model.graph) {
        if !saved.optimizer.multipliers.iter().any(|rule| rule.pattern == pattern) {
            return Err(error);
        }
        fit.tell(Event::Warning(&error.to_string()));
    }
    Ok(())
}

/// Where a new run's draws begin: after those of the model's last, unless it has a seed of its own.
fn drawn_before(model: &Model, recipe: &Recipe, fit: &Fit) -> Drawn {
    let seed = model.recipe.seed;
    let goes_on = !fit.is_seeded && recipe.seed == seed && model.drawn.seed == seed;
    if goes_on { model.drawn.after(0, 0) } else { Drawn { seed, ..Drawn::default() } }
}

/// Gives the run what it is asked to watch. A resumed run otherwise keeps what it had.
fn steer(progress: &mut Progress, recipe: &Recipe, fit: &Fit) -> Result<()> {
    if recipe.optimizer.lr != progress.recipe.optimizer.lr {
        progress.rates = Default::default();
    }
    if let Some(plateau) = fit.plateau.clone() {
        progress.plateau = Some(plateau.continuing(progress.plateau.as_ref()));
    }
    if let Some(name) = &fit.keep_best {
        progress.best = Some(Monitor::new(name).continuing(progress.best.as_ref()));
    }
    progress.plateau.iter().try_for_each(|plateau| plateau.check())
}

/// The metrics that were asked for, and those that the run watches.
fn request(
    fit: &Fit,
    progress: &mut Progress,
    orders: Orders,
    has_validation: bool,
) -> Result<Request> {
    let mut request =
        Request { metrics: fit.metrics.clone(), top_k: orders.top_k, confusion: false };
    let plateau = progress.plateau.as_mut().map(|plateau| &mut plateau.monitor);
    for monitor in progress.best.iter_mut().chain(plateau) {
        monitor.prepare(&mut request, has_validation)?;
    }
    Ok(request)
}

/// Puts the folder's newest checkpoint into the model, and gives its progress.
fn resume(
    model: &mut Model,
    folder: &Folder,
    given: &Dataset,
    train: &Dataset,
    fit: &mut Fit,
) -> Result<Option<Progress>> {
    let newest =
        folder.newest_checkpoint(|error| fit.tell(Event::Notice(&format!("skipping {error}"))))?;
    let Some((path, checkpoint)) = newest else {
        fit.tell(Event::Notice("there is no checkpoint to resume, so the run starts afresh"));
        return Ok(None);
    };
    // A run from before tables were encoded goes on with their numbers as they are.
    let was_raw = model.encoding.is_some() && !checkpoint.metadata.contains_key("encoding");
    let raw = was_raw.then(|| model.conform_without_encoding(given)).and_then(Result::ok);
    let train = raw.as_ref().unwrap_or(train);
    let progress = Progress::resume(&checkpoint, &model.graph, train).within(path.display())?;
    model.restore(&checkpoint).within(path.display())?;
    Ok(Some(progress))
}

/// Keeps a resumed run's global batch. Returns whether its division could be kept too.
fn carry_over(progress: &Progress, placement: &mut Placement, fit: &mut Fit) -> bool {
    let places = |workers: &[Worker]| workers.iter().map(|worker| worker.place).collect::<Vec<_>>();
    let (batch, asked) = (progress.batch(), placement.batch());
    let wanted = if placement.parallel.balance { progress.balanced } else { !placement.listed };
    if wanted && places(&progress.workers) == places(&placement.workers) {
        placement.workers = progress.workers.clone();
        return true;
    }
    if batch != asked {
        let notice = format!("the run keeps its global batch of {batch}, in place of {asked}");
        fit.tell(Event::Notice(&notice));
        placement.resize(batch);
    }
    false
}

/// A launch that has lost hosts before its first checkpoint still trains at the batch it would have had.
fn stand_in_for_lost_workers(placement: &mut Placement, workers: usize, fit: &mut Fit) {
    let launch = Restarts::of_process().filter(|launch| launch.workers == workers);
    if let Some(Restarts { planned_workers, .. }) = launch.filter(|l| l.planned_workers > workers) {
        let batch = (placement.batch() / workers).saturating_mul(planned_workers);
        fit.tell(Event::Notice(&format!("the run keeps its global batch of {batch}")));
        placement.resize(batch);
    }
}

/// Gives the run its recipe, and fixes the schedule's length.
fn settle(progress: &mut Progress, recipe: Recipe, resumed: bool, fit: &mut Fit) {
    let mut changes = differences(&progress.recipe, &recipe);
    progress.recipe = recipe;
    // A resumed schedule keeps its length, unless the run would outlast it.
    if !resumed || progress.last_step() > progress.schedule_length {
        let (old, new) = (progress.schedule_length, progress.planned_length());
        let matters = progress.recipe.optimizer.schedule.follows_length();
        changes.extend(matters.then(|| format!("the schedule's length from {old} to {new} steps")));
        progress.schedule_length = new;
    }
    if resumed && !changes.is_empty() {
        fit.tell(Event::Notice(&format!("changing the resumed run: {}", changes.join("; "))));
    }
}
