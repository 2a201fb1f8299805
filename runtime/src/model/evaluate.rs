//! Measures a model on a data set.

use std::ops::Range;

use purine_core::{BlobId, Error, ErrorKind, Graph, Result};
use purine_data::{Augmentation, Dataset, Normalization};
use purine_ops::{
    measure::with_ignored_labels,
    network::LOSS,
    passes::{Mode, for_inference, in_mode},
};

use super::{Model, compare_with_rank_0, ranks::share_state, share_unsharded_state};
use crate::{
    Cancel, Job, Parallel,
    distribute::{Bound, Cue, Placement, Trial, on_one_rank},
    executor::IN_FLIGHT,
    metric::{Confusion, Head, Measures, Metric, Metrics, Request, Scores, Totals},
};

/// The results on a whole data set.
#[doc(hidden)]
pub struct Measured {
    /// The loss and the accuracy.
    pub metrics: Metrics,
    /// Those and the other metrics.
    pub scores: Scores,
    /// On rank 0, if it was asked for.
    pub(crate) confusion: Confusion,
}

impl Measured {
    /// From the totals of all ranks, and each one's own tallies. They call this together.
    fn of(measures: &Measures, totals: &Totals, job: &Job) -> Result<Self> {
        let tallies = measures.scorer.gather(job)?;
        let metrics =
            measures.metrics(totals).ok_or_else(|| Error::input("there are no samples"))?;
        let scores = measures.scores(job, &metrics, &tallies)?;
        Ok(Self { metrics, scores, confusion: tallies.confusion() })
    }
}

/// A plan that goes through a data set once.
pub struct Evaluator {
    step: Bound,
    measures: Measures,
    /// The positions of each step's samples.
    batches: Vec<Range<usize>>,
    job: Job,
    /// Whether the job's other ranks measure samples of their own.
    is_of_a_shard: bool,
}

impl Evaluator {
    pub fn new(
        model: &Model,
        dataset: &Dataset,
        normalization: Option<&Normalization>,
        mut placement: Placement,
        request: &Request,
    ) -> Result<Self> {
        let job = placement.job.clone();
        if dataset.is_shard() {
            let alone = model.alone()?;
            let own = dataset.clone().with_sharding(false);
            let batch = placement.batch().div_ceil(job.size());
            let placement = Placement::of(alone.placement_request(), batch, &own)?;
            let evaluator = Self::new(&alone, &own, normalization, placement, request)?;
            return Ok(Self { job, is_of_a_shard: true, ..evaluator });
        }
        let dataset = model.conform(dataset)?;
        let graph = with_ignored_labels(&model.graph_for(&dataset, &Augmentation::default())?)?;
        let mut graph = in_mode(&graph, Mode::Inference)?;
        let measures = model.measuring(&mut graph, &dataset, request)?;
        let seed = model.recipe.seed;
        let unchanged = Augmentation { seed, ..Augmentation::default() };
        let graph = model.loading(&for_inference(&graph)?, &dataset, unchanged, normalization)?;
        placement.resize(placement.batch().min(dataset.len()));
        let resources = (&model.machine, &model.store);
        let explain = |error| {
            Trial::new(&graph, None, &placement, resources, dataset.largest_sizes()).explain(error)
        };
        let bind = || Bound::new(&graph, None, &placement, resources, seed);
        let step = model.store.tentatively(bind).map_err(explain)?;
        Ok(Self {
            batches: dataset.batches(step.batch()),
            step,
            measures,
            job,
            is_of_a_shard: false,
        })
    }

    /// Whether this rank measures by itself, and so needs all the weights.
    pub fn is_of_a_shard(&self) -> bool {
        self.is_of_a_shard
    }

    /// Lets other work have its memory until it runs again.
    pub fn release_arenas(&mut self) {
        self.step.executor.release_arenas();
    }

    /// The results on the whole set, or `None` if it was cancelled.
    pub fn run(&mut self, cancel: &Cancel) -> Result<Option<Measured>> {
        self.measures.scorer.clear();
        let mut totals = self.totals(cancel)?;
        if self.is_of_a_shard {
            totals = Totals::over_ranks(totals.as_ref(), &self.job)?;
        }
        totals.map(|totals| Measured::of(&self.measures, &totals, &self.job)).transpose()
    }

    fn totals(&mut self, cancel: &Cancel) -> Result<Option<Totals>> {
        let mut totals = Totals::default();
        let cue =
            |at: &Range<usize>| Cue { step: 0, epoch: 0, position: at.start, samples: at.len() };
        let cues = self.batches.iter().map(cue);
        self.step.run(cancel, |steps| {
            let mut ahead = cues.clone();
            for Cue { samples, .. } in cues {
                if steps.should_stop() {
                    return Ok(None);
                }
                let room = IN_FLIGHT - steps.in_flight();
                ahead.by_ref().take(room).try_for_each(|cue| steps.submit(cue))?;
                totals.add(&self.measures.of_step(samples, &steps.wait()?));
                self.measures.scorer.catch_up()?;
            }
            Ok(Some(totals))
        })
    }
}

/// A measurement of samples that come in parts, of which each rank has its own. See
/// [`Model::begin_evaluation`].
#[doc(hidden)]
pub struct Evaluation {
    alone: Model,
    job: Job,
    request: Request,
    /// Those of the latest part, with the tallies of all.
    measures: Measures,
    totals: Totals,
}

impl Evaluation {
    /// Measures more of this rank's samples. It waits for no other rank.
    pub fn add(&mut self, part: &Dataset, cancel: &Cancel) -> Result<()> {
        let model = &self.alone;
        let placement = Placement::of(model.placement_request(), model.recipe.batch_size, part)?;
        let normalization = model.normalization.as_ref();
        let mut evaluator = Evaluator::new(model, part, normalization, placement, &self.request)?;
        let cancelled = || Error::new(ErrorKind::Interrupted, "the evaluation was cancelled");
        self.totals.add(&evaluator.totals(cancel)?.ok_or_else(cancelled)?);
        evaluator.measures.scorer.absorb(&self.measures.scorer)?;
        self.measures = evaluator.measures;
        Ok(())
    }

    /// The means over the samples of all ranks, which call this together. If one gives a `failure`,
    /// all return it.
    pub fn finish(&self, failure: Option<Error>) -> Result<Metrics> {
        Ok(self.results(failure)?.metrics)
    }

    /// As [`finish`](Self::finish), with the other metrics.
    pub fn results(&self, failure: Option<Error>) -> Result<Measured> {
        self.job.agree(failure.map_or(Ok(()), Err))?;
        let totals = Totals::over_ranks(Some(&self.totals), &self.job)?;
        Measured::of(&self.measures, &totals.unwrap_or_default(), &self.job)
    }
}

impl Model {
    /// The loss and the accuracy on a data set, in batches of the recipe's size. In a
    /// [`Job`](crate::Job) all ranks call this together, and share the work on rank 0's weights.
    pub fn evaluate(&self, dataset: &Dataset) -> Result<Metrics> {
        self.evaluate_top_k(dataset, None)
    }

    /// As [`evaluate`](Self::evaluate), and also these metrics. Each is a [`Metric`] or the name of one.
    pub fn evaluate_with(
        &self,
        dataset: &Dataset,
        metrics: impl IntoIterator<Item = impl Into<Metric>>,
    ) -> Result<Scores> {
        let metrics = metrics.into_iter().map(Into::into).collect();
        let measured = self.measure(dataset, metrics, None, &Cancel::new())?;
        Ok(measured.expect("nobody can cancel").scores)
    }

    /// As [`evaluate`](Self::evaluate), and also the accuracy within the top `k`.
    pub fn evaluate_top_k(&self, dataset: &Dataset, k: Option<usize>) -> Result<Metrics> {
        Ok(self.evaluate_until(dataset, k, &Cancel::new())?.expect("nobody can cancel"))
    }

    /// As [`evaluate_top_k`](Self::evaluate_top_k), but it gives `None` if it is cancelled,
    /// or on every rank the error that it was cancelled [`because`](Cancel::because) of.
    pub fn evaluate_until(
        &self,
        dataset: &Dataset,
        k: Option<usize>,
        cancel: &Cancel,
    ) -> Result<Option<Metrics>> {
        Ok(self.measure(dataset, Vec::new(), k, cancel)?.map(|measured| measured.metrics))
    }

    /// As [`evaluate_until`](Self::evaluate_until), and also these metrics.
    #[doc(hidden)]
    pub fn measure(
        &self,
        dataset: &Dataset,
        metrics: Vec<Metric>,
        top_k: Option<usize>,
        cancel: &Cancel,
    ) -> Result<Option<Measured>> {
        let job = &self.machine.job;
        job.together(|| {
            compare_with_rank_0(self, "evaluate", &[("the data", Some(dataset))])?;
            let (mut model, request) = self.as_on_rank_0(metrics, top_k)?;
            let placement =
                Placement::of(self.placement_request(), self.recipe.batch_size, dataset)?;
            match &placement.shards {
                // A rank that measures samples of its own needs all the weights.
                Some(shards) if !job.any(dataset.is_shard())? => {
                    share_unsharded_state(self, self.recipe.seed)?;
                    model = model.with_shards(shards)?;
                }
                _ => share_state(self, self.recipe.seed)?,
            }
            let normalization = model.normalization.as_ref();
            let evaluator = Evaluator::new(&model, dataset, normalization, placement, &request);
            let measured = job.agree(evaluator)?.run(cancel)?;
            job.agree(cancel.outcome()).map(|()| measured)
        })
    }

    /// Begins to measure rank 0's weights on samples that come in parts. All ranks call this
    /// together.
    #[doc(hidden)]
    pub fn begin_evaluation(&self, k: Option<usize>) -> Result<Evaluation> {
        self.begin_measuring(Vec::new(), k)
    }

    /// As [`begin_evaluation`](Self::begin_evaluation), and also these metrics.
    #[doc(hidden)]
    pub fn begin_measuring(
        &self,
        metrics: Vec<Metric>,
        top_k: Option<usize>,
    ) -> Result<Evaluation> {
        let job = &self.machine.job;
        job.together(|| {
            compare_with_rank_0(self, "evaluate on shards", &[])?;
            let (model, request) = self.as_on_rank_0(metrics, top_k)?;
            share_state(self, self.recipe.seed)?;
            let alone = model.alone()?;
            let mut graph = with_ignored_labels(&alone.placed_graph()?)?;
            let heads = alone.heads(&graph);
            let measures = job.agree(Measures::wire(&mut graph, &heads, false, &request))?;
            Ok(Evaluation { alone, job: job.clone(), request, measures, totals: Totals::default() })
        })
    }

    /// A handle with rank 0's preprocessing, and what all ranks are to measure.
    fn as_on_rank_0(&self, metrics: Vec<Metric>, top_k: Option<usize>) -> Result<(Self, Request)> {
        let job = &self.machine.job;
        let (normalization, top_k) = job.broadcast(|| Ok((self.normalization.clone(), top_k)))?;
        let request = Request { metrics, top_k, confusion: false };
        request.compare(job)?;
        Ok((Self { normalization, ..self.preprocessed_as_on_rank_0()? }, request))
    }

    /// Makes `graph`, which was made from the model's, measure batches of a conformed data set.
    pub(super) fn measuring(
        &self,
        graph: &mut Graph,
        dataset: &Dataset,
        request: &Request,
    ) -> Result<Measures> {
        let given_soft = dataset.soft_targets(&Augmentation::default());
        let is_blended = |target: BlobId| {
            let name = graph.label(target);
            let wired = self.graph.find(name).map(|blob| self.graph[blob].ty.dtype);
            wired != Some(graph[target].ty.dtype) && !given_soft.contains(&name)
        };
        let mut heads = self.heads(graph);
        for head in &mut heads {
            head.is_blended = head.target.is_some_and(is_blended);
        }
        Measures::wire(graph, &heads, dataset.has_weights(), request)
    }

    /// Each output, the main one first. It goes with the target of its name, or else with that in
    /// its position.
    fn heads(&self, graph: &Graph) -> Vec<Head> {
        let ports = self.ports_in(graph);
        let targets = &ports.all_targets;
        let others =
            graph.outputs().iter().filter(|it| it.0 != LOSS && !ports.outputs.contains(it));
        // A target whose output has the name of an input has a longer one.
        let output_for = |target: BlobId| graph.label(target).trim_end_matches("_target");
        let head = |(position, (name, output)): (usize, &(String, BlobId))| {
            let namesake = targets.iter().find(|&&target| output_for(target) == name);
            let unclaimed = |&&target: &&BlobId| graph.output(output_for(target)).is_none();
            let only = targets.first().filter(|_| targets.len() == 1);
            let target = namesake.or(targets.get(position).or(only).filter(unclaimed)).copied();
            Head { name: name.clone(), output: *output, target, is_blended: false }
        };
        let mut heads: Vec<_> = ports.outputs.iter().chain(others).enumerate().map(head).collect();
        heads.sort_by_key(|head| Some(head.output) != ports.output);
        heads
    }

    /// A handle to the same weights that waits for no other rank, on this one's share of the cores.
    pub(crate) fn alone(&self) -> Result<Self> {
        let mut model = self.share();
        if self.machine.job.size() > 1 || self.machine.job.servers() > 0 {
            model.set_threads(self.machine.threads_each(1))?;
            model.set_job(&Job::default());
            model.parallel = Parallel::default();
            model.graph = on_one_rank(&self.graph)?;
        }
        Ok(model)
    }
}
