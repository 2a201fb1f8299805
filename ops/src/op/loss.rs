//! Losses and accuracy. Each is a sum over the batch divided by a count.

use purine_core::{
    Backward, Batching, BlobType, DType, Dim, Op, Result, Shape, Size, arity, bail, ensure,
};
use serde::{Deserialize, Serialize};

use super::{
    arithmetic::{Count, sum},
    batched::matmul,
    convert::{arange_sized, cast},
    permute::transpose,
    pointwise::map,
    reduce::{argmax, sum_over},
    shape::{squeeze, unsqueeze},
    size::size_value,
    softmax::{log_softmax, shifted_powers},
    through,
};
use crate::{Blob, cases::Case, definition::Composite};

/// The mean of `−log softmax(logits)[label]`, for logits `[n, classes]` and `i64` labels `[n]`.
#[track_caller]
pub fn cross_entropy(logits: &Blob, labels: &Blob) -> Blob {
    logits.apply(CrossEntropy::default(), &[labels]) / labels.apply(Count, &[])
}

/// The fraction of samples whose label is among their `k` largest logits. Of class probabilities
/// `[n, classes]`, the likeliest class is the label.
#[track_caller]
pub fn accuracy(logits: &Blob, labels: &Blob, k: usize) -> Blob {
    let labels = &hard_labels(labels);
    logits.apply(TopK { k, ignore: None }, &[labels]) / labels.apply(Count, &[])
}

/// Class numbers as they are, or the likeliest class of each row of probabilities.
#[track_caller]
pub(crate) fn hard_labels(target: &Blob) -> Blob {
    let is_soft = target.ty().is_ok_and(|ty| ty.dtype.is_float() && ty.shape.len() == 2);
    if is_soft { argmax(target, 1, false) } else { target.clone() }
}

/// 1 for each label that is not the ignored one, and otherwise 0.
pub(crate) fn counted(labels: &Blob, ignore: Option<i64>) -> Blob {
    map([labels], |[label]| match ignore {
        Some(ignore) => label.differs_from(label.scope().integer(ignore)),
        None => label.cast(DType::F32).constant(1.0),
    })
}

/// Checks logits against labels, and gives the number of classes.
fn classes(inputs: &[BlobType]) -> Result<Dim> {
    let [logits, labels] = arity(inputs)?;
    logits.expect_f32("the logits")?;
    let [rows, classes] = logits.shape[..] else {
        bail!("the logits must be [batch, classes], not {}", logits.shape);
    };
    labels.expect("the labels", &BlobType::new(DType::I64, [rows]))?;
    Ok(classes)
}

/// Labels beside the logits `[n, classes]`.
struct Labels {
    /// `[n, 1]`, and `[classes]` of the same type.
    own: Blob,
    classes: Blob,
    /// `[n, 1]`: whether a row's label is not the ignored one.
    counted: Blob,
}

impl Labels {
    /// A label that is no class, and is not `ignore`, ends the run.
    fn new(logits: &Blob, labels: &Blob, ignore: Option<i64>) -> Result<Self> {
        let count = logits.dim(1)?;
        let refusal = if count.has_batch() {
            "label {} is out of range: the classes are the samples of the batch, from 0".into()
        } else {
            format!("label {{}} is out of range: there are {count} classes, from 0")
        };
        let labels = unsqueeze(labels, 1);
        let counted = counted(&labels, ignore);
        let end = size_value(logits.builder(), count, DType::I64);
        let checked = map([&labels, &counted, &end], |[label, counted, end]| {
            let known = label.above(-1.0) * label.below(end);
            label.require(counted.select(known, 1.0), &refusal)
        });
        // Floats are compared a vector at a time, and are exact up to here.
        let is_small = count.size(0) <= 1 << f32::MANTISSA_DIGITS;
        let dtype = if is_small { DType::F32 } else { DType::I64 };
        let classes = cast(&arange_sized(logits.builder(), count), dtype);
        Ok(Self { own: cast(&checked, dtype), classes, counted })
    }

    /// The element of each row at its label, as `[n, 1]`.
    fn pick(&self, x: &Blob) -> Blob {
        let only = map([x, &self.classes, &self.own], |[x, class, label]| {
            class.equals(label).select(x, 0.0)
        });
        sum_over(&only, &[1], true)
    }
}

/// The sum over the batch.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct CrossEntropy {
    /// A label whose rows add nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignore: Option<i64>,
}

impl Op for CrossEntropy {
    const NAME: &'static str = "cross_entropy";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        classes(inputs).map(|_| vec![BlobType::f32(Shape::scalar())])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        b.give_op(0, CrossEntropyGrad(*self), &[b.input(0), b.input(1), b.grad()])
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Sums
    }
}

impl CrossEntropy {
    /// The loss of each row, as `[n, 1]`.
    pub fn of_rows(&self, logits: &Blob, labels: &Blob) -> Result<Blob> {
        let labels = Labels::new(logits, labels, self.ignore)?;
        let [shifted, _, total] = shifted_powers(logits, 1);
        Ok(map([&total, &labels.pick(&shifted), &labels.counted], |[total, own, counted]| {
            counted.select(total.log() - own, 0.0)
        }))
    }
}

impl Composite for CrossEntropy {
    fn compose(&self, inputs: &[Blob]) -> Result<Vec<Blob>> {
        Ok(vec![sum(&self.of_rows(&inputs[0], &inputs[1])?)])
    }
}

/// How many labels are not the ignored one.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CountLabels {
    pub ignore: i64,
}

impl Op for CountLabels {
    const NAME: &'static str = "purine.count_labels";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let [labels] = arity(inputs)?;
        ensure!(labels.dtype == DType::I64, "the labels must be i64, not {labels}");
        Ok(vec![BlobType::f32(Shape::scalar())])
    }

    fn gradient(&self, _: &mut Backward) -> Result<()> {
        Ok(())
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Sums
    }
}

impl Composite for CountLabels {
    fn compose(&self, inputs: &[Blob]) -> Result<Vec<Blob>> {
        Ok(vec![sum(&counted(&inputs[0], Some(self.ignore)))])
    }
}

/// Cross entropy with all its options. Inputs: the logits; labels `[n]` or class probabilities
/// `[n, classes]`; and perhaps a weight for each class. Outputs: the loss of each row, and what the
/// row counts for in a mean.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CrossEntropyRows {
    pub ignore: Option<i64>,
    pub smoothing: f64,
}

impl Op for CrossEntropyRows {
    const NAME: &'static str = "purine.cross_entropy_rows";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let ([logits, target] | [logits, target, _]) = inputs else {
            bail!("it takes 2 or 3 inputs, not {}", inputs.len());
        };
        let smoothing = self.smoothing;
        ensure!(
            (0.0..=1.0).contains(&smoothing),
            "label smoothing must be from 0 to 1, not {smoothing}"
        );
        let rows = Shape::from_iter(logits.shape.first().copied());
        let mut labels = target.clone();
        if target.dtype.is_float() {
            target.expect("the probabilities", logits)?;
            labels = BlobType::new(DType::I64, rows.clone());
        }
        let classes = classes(&[logits.clone(), labels])?;
        let fits = inputs.get(2).is_none_or(|weight| *weight == BlobType::f32([classes]));
        ensure!(fits, "there must be {classes} class weights");
        Ok(vec![BlobType::f32(rows); 2])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        through(b, self, |_| true)
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::PerSample
    }
}

impl CrossEntropyRows {
    /// The factor on each class's log-probability.
    fn shares(&self, probabilities: &Blob, weight: Option<&Blob>) -> Result<Blob> {
        let classes = size_value(probabilities.builder(), probabilities.dim(1)?, DType::F32);
        let smoothed = map([probabilities, &classes], |[p, classes]| {
            p * (1.0 - self.smoothing) + self.smoothing / classes
        });
        Ok(weight.into_iter().fold(smoothed, |shares, weight| shares * weight))
    }
}

impl Composite for CrossEntropyRows {
    fn compose(&self, inputs: &[Blob]) -> Result<Vec<Blob>> {
        let (logits, target, weight) = (&inputs[0], &inputs[1], inputs.get(2));
        let scores = log_softmax(logits, 1);
        if target.ty()?.dtype.is_float() {
            let losses = -sum_over(&(self.shares(target, weight)? * scores), &[1], false);
            let ones = map([&losses], |[loss]| loss.constant(1.0));
            return Ok(vec![losses, ones]);
        }

        let labels = Labels::new(logits, target, self.ignore)?;
        let one_hot = map([&labels.classes, &labels.own], |[class, label]| class.equals(label));
        // A class that is ruled out by a logit of −∞ costs nothing, unless it has a share.
        let terms = map([&self.shares(&one_hot, weight)?, &scores], |[share, score]| {
            share.select(-(share * score), 0.0)
        });
        let unless_ignored = |column: &Blob| {
            squeeze(&map([column, &labels.counted], |[x, counted]| counted.select(x, 0.0)), 1)
        };
        let counts = weight.map_or(labels.counted.clone(), |weight| labels.pick(weight));
        Ok(vec![unless_ignored(&sum_over(&terms, &[1], true)), unless_ignored(&counts)])
    }
}

/// Inputs: the logits, the labels and the loss's gradient.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct CrossEntropyGrad(pub CrossEntropy);

impl Op for CrossEntropyGrad {
    const NAME: &'static str = "cross_entropy_grad";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let [logits, _, grad] = arity(inputs)?;
        grad.expect("the gradient", &self.0.infer(&inputs[..2])?[0])?;
        Ok(vec![logits.clone()])
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        through(b, self, |_| true)
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::PerSample
    }
}

impl Composite for CrossEntropyGrad {
    fn compose(&self, inputs: &[Blob]) -> Result<Vec<Blob>> {
        let [logits, labels, grad] = [&inputs[0], &inputs[1], &inputs[2]];
        let Labels { own, classes, counted } = Labels::new(logits, labels, self.0.ignore)?;
        let [_, powers, total] = shifted_powers(logits, 1);
        let operands = [&powers, &(grad / total), &classes, &own, grad, &counted];
        Ok(vec![map(operands, |[power, factor, class, label, grad, counted]| {
            counted.select(power * factor - class.equals(label).select(grad, 0.0), 0.0)
        })])
    }
}

/// How many labels are among their row's `k` largest logits. Of equal ones, the first is larger.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TopK {
    pub k: usize,
    /// A label whose rows are no hits. Only steps use it, so no file has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ignore: Option<i64>,
}

impl Op for TopK {
    const NAME: &'static str = "top_k";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        ensure!(self.k > 0, "k must be at least 1");
        CrossEntropy::default().infer(inputs)
    }

    fn gradient(&self, b: &mut Backward) -> Result<()> {
        b.undefined()
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Sums
    }
}

impl TopK {
    /// Whether each row is a hit, as `[n, 1]`.
    pub fn of_rows(&self, logits: &Blob, labels: &Blob) -> Result<Blob> {
        let labels = Labels::new(logits, labels, self.ignore)?;
        let own = labels.pick(logits);
        let ahead =
            map([logits, &own, &labels.classes, &labels.own], |[other, own, class, label]| {
                class.below(label).select(own.not_above(other), own.below(other))
            });
        let ahead = sum_over(&ahead, &[1], true);
        Ok(map([&ahead, &own, &labels.counted], |[ahead, own, counted]| {
            ahead.below(self.k as f64) * own.equals(own) * counted
        }))
    }
}

impl Composite for TopK {
    fn compose(&self, inputs: &[Blob]) -> Result<Vec<Blob>> {
        Ok(vec![sum(&self.of_rows(&inputs[0], &inputs[1])?)])
    }
}

pub(crate) fn case(case: &mut Case) -> Blob {
    let classes = case.width();
    match case.size(0..=2) {
        2 => {
            let [queries, keys] = [(); 2].map(|()| case.batch_of(&[classes]));
            let matches = arange_sized(&case.g, Size::batch());
            cross_entropy(&(matmul(&queries, &transpose(&keys, 0, 1)) / classes as f64), &matches)
        }
        0 => {
            let labels = case.labels(classes);
            let shape = [Dim::BATCH, case.varying(classes)];
            cross_entropy(&case.input(shape), &labels)
        }
        _ => {
            case.differentiable = false;
            let labels = case.labels(classes);
            let tied =
                case.fed("tied", BlobType::f32(Shape::batch_of(&[classes])), |u| (u * 4.0).floor());
            accuracy(&tied, &labels, case.size(1..=5))
        }
    }
}
