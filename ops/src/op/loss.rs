//! Losses and accuracy. Each is a sum over the batch divided by a count.

use purine_core::{Backward, Batching, BlobType, DType, Op, Result, Shape, arity, bail, ensure};
use purine_cpu::softmax;
use serde::{Deserialize, Serialize};

use super::arithmetic::Count;
use crate::{Blob, Compute, Kernel, Signature, reference::Array};

/// The mean of `−log softmax(logits)[label]`, for logits `[n, classes]` and `i64` labels `[n]`.
#[track_caller]
pub fn cross_entropy(logits: &Blob, labels: &Blob) -> Blob {
    logits.apply(CrossEntropy::default(), &[labels]) / labels.apply(Count, &[])
}

/// The fraction of samples whose label is among their `k` largest logits.
#[track_caller]
pub fn accuracy(logits: &Blob, labels: &Blob, k: usize) -> Blob {
    logits.apply(TopK { k }, &[labels]) / labels.apply(Count, &[])
}

/// Checks logits against labels, and gives the number of classes.
fn classes(inputs: &[BlobType]) -> Result<usize> {
    let [logits, labels] = arity(inputs)?;
    logits.expect_f32("the logits")?;
    let [rows, classes] = logits.shape[..] else {
        bail!("the logits must be [batch, classes], not {}", logits.shape);
    };
    labels.expect("the labels", &BlobType::new(DType::I64, [rows]))?;
    classes.fixed()
}

fn checked(labels: &[i64], classes: usize, ignore: Option<i64>) -> Result<&[i64]> {
    let stray = |label: i64| !(0..classes as i64).contains(&label) && Some(label) != ignore;
    match labels.iter().find(|&&label| stray(label)) {
        Some(label) => bail!("label {label} is out of range: there are {classes} classes, from 0"),
        None => Ok(labels),
    }
}

/// Each row of logits with its label.
fn labelled_rows(inputs: &[Array]) -> impl Iterator<Item = (&[f64], usize)> {
    let labels = inputs[1].values.iter().map(|&label| label as usize);
    inputs[0].values.chunks(inputs[0].dims[1]).zip(labels)
}

fn normaliser(logits: &[f64]) -> f64 {
    logits.iter().map(|logit| logit.exp()).sum()
}

/// The sum over the batch.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct CrossEntropy {
    /// A label whose rows add nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignore: Option<i64>,
}

impl CrossEntropy {
    /// The number, the logits and the label of each row that counts.
    fn rows(self, inputs: &[Array]) -> impl Iterator<Item = (usize, (&[f64], usize))> {
        let counts = move |n: usize| Some(inputs[1].values[n] as i64) != self.ignore;
        labelled_rows(inputs).enumerate().filter(move |&(n, _)| counts(n))
    }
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

impl Compute for CrossEntropy {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let losses = self.rows(inputs).map(|(_, (row, label))| normaliser(row).ln() - row[label]);
        outputs[0].values[0] = losses.sum();
    }

    fn cpu(&self, signature: &Signature) -> Result<Kernel> {
        let (classes, ignore) = (classes(&signature.inputs)?, self.ignore);
        let kernel = Kernel::fallible(move |io| {
            let (copy, mut total) = (io.scratch(), 0.0);
            let rows = io.input(0).chunks(classes).zip(checked(io.input(1), classes, ignore)?);
            for (row, &label) in rows.filter(|&(_, &label)| Some(label) != ignore) {
                copy.copy_from_slice(row);
                total += f64::from(softmax::row(io.cpu, copy, 1.0) - row[label as usize]);
            }
            io.output(0)[0] = total as f32;
            Ok(())
        });
        kernel?.needing(classes)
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
        b.undefined()
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::PerSample
    }
}

impl Compute for CrossEntropyGrad {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        for (n, (row, label)) in self.0.rows(inputs) {
            for (class, logit) in row.iter().enumerate() {
                let error = logit.exp() / normaliser(row) - f64::from(class == label);
                outputs[0][[n, class]] = inputs[2].values[0] * error;
            }
        }
    }

    fn cpu(&self, signature: &Signature) -> Result<Kernel> {
        let (classes, ignore) = (classes(&signature.inputs[..2])?, self.0.ignore);
        Kernel::fallible(move |io| {
            let (cpu, labels, grad) =
                (io.cpu, checked(io.input(1), classes, ignore)?, io.input::<f32>(2)[0]);
            cpu.rows(io.output(0), classes, 4 * classes, |n, row| {
                if Some(labels[n]) == ignore {
                    return row.fill(0.0);
                }
                softmax::row(cpu, row, grad);
                row[labels[n] as usize] -= grad;
            });
            Ok(())
        })
    }

    fn in_place(&self) -> usize {
        1
    }
}

/// How many labels are among their row's `k` largest logits. Of equal ones, the first is larger.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TopK {
    pub k: usize,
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

impl Compute for TopK {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        for (row, label) in labelled_rows(inputs) {
            let mut ranking: Vec<usize> = (0..row.len()).collect();
            ranking.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
            outputs[0].values[0] += f64::from(ranking.iter().take(self.k).any(|&c| c == label));
        }
    }

    fn cpu(&self, signature: &Signature) -> Result<Kernel> {
        let (classes, k) = (classes(&signature.inputs)?, self.k);
        Kernel::fallible(move |io| {
            let rows = io.input::<f32>(0).chunks(classes).zip(checked(io.input(1), classes, None)?);
            let hits = rows.filter(|&(row, &label)| {
                let (before, rest) = row.split_at(label as usize);
                let ahead = before.iter().filter(|&&other| other >= rest[0]).count()
                    + rest.iter().filter(|&&other| other > rest[0]).count();
                ahead < k && !rest[0].is_nan()
            });
            io.output(0)[0] = hits.count() as f32;
            Ok(())
        })
    }
}

#[cfg(test)]
pub(super) fn case(case: &mut super::tests::Case) -> Blob {
    let classes = case.width();
    let labels = case.labels(classes);
    match case.size(0..=1) {
        0 => cross_entropy(&case.batch_of(&[classes]), &labels),
        _ => {
            case.differentiable = false;
            let tied =
                case.fed("tied", BlobType::f32(Shape::batch_of(&[classes])), |u| (u * 4.0).floor());
            accuracy(&tied, &labels, case.size(1..=5))
        }
    }
}
