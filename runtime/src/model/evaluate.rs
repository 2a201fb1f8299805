//! Measures loss and accuracy.

use purine_core::{Graph, Result, Shape, ensure};
use purine_data::{Augmentation, Dataset, Normalization};
use purine_ops::{
    network::LOSS,
    passes::{for_inference, with_accuracy},
};
use serde::{Deserialize, Serialize};

use super::{Model, Ports, Tally};
use crate::{
    Cancel,
    distribute::{Bound, Cue, Placement},
    executor::IN_FLIGHT,
};

/// Means over some samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// How many.
    pub samples: u64,
    /// The loss.
    pub loss: f64,
    /// The fraction that a classifier got right.
    pub accuracy: Option<f64>,
    /// The fraction whose label was among its top k, if a k was asked for.
    pub top_k_accuracy: Option<f64>,
}

/// Sums over some steps, from which [`Metrics`] follow.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    samples: u64,
    loss: f64,
    hits: [Option<f64>; 2],
}

impl Totals {
    /// Gives a graph the outputs that [`of_step`](Self::of_step) reads, and no others.
    pub fn measure(graph: &mut Graph, top_k: Option<usize>) -> Result<()> {
        let ports = Ports::of(graph);
        let loss = &graph[ports.loss()?].ty;
        ensure!(
            *loss == purine_core::BlobType::f32(Shape::scalar()),
            "the loss must be one f32, not {loss}"
        );
        graph.retain_outputs(|name| name == LOSS);
        let Some(classifier) = ports.classifier(graph) else { return Ok(()) };
        let mut wanted = [("accuracy", Some(1)), ("top_k", top_k)]
            .into_iter()
            .filter_map(|(name, k)| Some((name, k?)));
        wanted.try_for_each(|(name, k)| with_accuracy(graph, name, classifier, k))
    }

    pub fn of_step(batch: usize, outputs: &[&[u8]]) -> Self {
        let value = |index: usize| {
            outputs.get(index).map(|bytes| f64::from(bytemuck::pod_read_unaligned::<f32>(bytes)))
        };
        Self {
            samples: batch as u64,
            loss: value(0).unwrap_or(f64::NAN) * batch as f64,
            hits: [value(1), value(2)],
        }
    }

    pub fn add(&mut self, other: &Self) {
        // A measure that was not taken all along, as after a resume with a new k, has no mean.
        let both = |i: usize| {
            if self.samples == 0 { other.hits[i] } else { Some(self.hits[i]? + other.hits[i]?) }
        };
        *self = Self {
            samples: self.samples + other.samples,
            loss: self.loss + other.loss,
            hits: [both(0), both(1)],
        };
    }

    pub fn metrics(&self) -> Option<Metrics> {
        let (samples, mean) = (self.samples, |sum: f64| sum / self.samples as f64);
        let [accuracy, top_k_accuracy] = self.hits.map(|hits| hits.map(mean));
        (samples > 0).then(|| Metrics { samples, loss: mean(self.loss), accuracy, top_k_accuracy })
    }
}

/// A plan that goes through a data set once.
pub struct Evaluator {
    step: Bound,
    len: usize,
}

impl Evaluator {
    pub fn new(
        model: &Model,
        dataset: &Dataset,
        normalization: Option<&Normalization>,
        mut placement: Placement,
        top_k: Option<usize>,
        tally: Option<&Tally>,
    ) -> Result<Self> {
        let (mut graph, dataset) = (model.placed_graph()?, model.conform(dataset)?);
        if let Some((tally, classifier)) = tally.zip(Ports::of(&graph).classifier(&graph)) {
            tally.wire(&mut graph, classifier)?;
        }
        Totals::measure(&mut graph, top_k)?;
        let seed = model.recipe.seed;
        let unchanged = Augmentation { seed, ..Augmentation::default() };
        let graph = model.loading(&for_inference(&graph)?, &dataset, unchanged, normalization)?;
        placement.resize(placement.batch().min(dataset.len()));
        let step = Bound::new(&graph, None, &placement, (&model.machine, &model.store), seed)?;
        Ok(Self { step, len: dataset.len() })
    }

    /// The metrics of the whole set, or `None` if it was cancelled.
    pub fn run(&mut self, cancel: &Cancel) -> Result<Option<Metrics>> {
        let (batch, len, mut totals) =
            (self.step.executor.plan().batch, self.len, Totals::default());
        let cue =
            |position| Cue { step: 0, epoch: 0, position, samples: batch.min(len - position) };
        let cues = (0..len).step_by(batch).map(cue);
        self.step.run(cancel, |steps| {
            let mut ahead = cues.clone();
            for Cue { samples, .. } in cues {
                if steps.should_stop() {
                    return Ok(None);
                }
                let room = IN_FLIGHT - steps.in_flight();
                ahead.by_ref().take(room).try_for_each(|cue| steps.submit(cue))?;
                totals.add(&Totals::of_step(samples, &steps.wait()?));
            }
            Ok(totals.metrics())
        })
    }
}

impl Model {
    /// The loss and the accuracy on a data set, in batches of the recipe's size. In a
    /// [`Job`](crate::Job) all ranks call this together, and share the work on rank 0's weights.
    pub fn evaluate(&self, dataset: &Dataset) -> Result<Metrics> {
        self.evaluate_top_k(dataset, None)
    }

    /// As [`evaluate`](Self::evaluate), and also the accuracy within the top `k`.
    pub fn evaluate_top_k(&self, dataset: &Dataset, k: Option<usize>) -> Result<Metrics> {
        let metrics = self.evaluate_until(dataset, k, &Cancel::new())?;
        Ok(metrics.expect("a data set has samples, and nobody can cancel"))
    }

    /// As [`evaluate_top_k`](Self::evaluate_top_k), but it gives `None` if it is cancelled.
    pub fn evaluate_until(
        &self,
        dataset: &Dataset,
        k: Option<usize>,
        cancel: &Cancel,
    ) -> Result<Option<Metrics>> {
        let job = &self.machine.job;
        job.together(|| {
            self.compare_with_rank_0(&[("the data", Some(dataset))])?;
            let (normalization, k) = job.broadcast(|| Ok((self.normalization.clone(), k)))?;
            self.share_state(self.recipe.seed)?;
            let placement = Placement::of(self, self.recipe.batch_size, dataset)?;
            let evaluator =
                Evaluator::new(self, dataset, normalization.as_ref(), placement, k, None);
            job.agree(evaluator)?.run(cancel)
        })
    }
}
