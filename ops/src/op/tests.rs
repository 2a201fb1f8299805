//! Runs every family's generated cases through [`check`].

use std::{collections::BTreeSet, ops::RangeInclusive};

use purine_core::{BlobType, DType, Dim, Shape, Tensor, autodiff};

use super::*;
use crate::{
    Blob, Builder,
    check::{check, check_kernels},
};

/// A small graph with seeded random shapes.
pub struct Case {
    pub g: Builder,
    pub rng: fastrand::Rng,
    pub batch: usize,
    /// Cleared by cases whose ops have no gradient.
    pub differentiable: bool,
    pub feeds: Vec<(&'static str, Tensor)>,
}

impl Case {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            g: Builder::default(),
            batch: rng.usize(2..=4),
            rng,
            differentiable: true,
            feeds: vec![],
        }
    }

    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.usize(range)
    }

    pub fn pair(&mut self, range: RangeInclusive<usize>) -> [usize; 2] {
        [self.size(range.clone()), self.size(range)]
    }

    /// Mostly small, and sometimes several vectors or panels wide.
    pub fn width(&mut self) -> usize {
        let most = [5, 20, 80][self.size(0..=2)];
        self.size(1..=most)
    }

    pub fn input(&mut self, shape: impl Into<Shape>) -> Blob {
        self.g.input(&self.g.numbered("input"), shape)
    }

    pub fn batch_of(&mut self, sample: &[usize]) -> Blob {
        self.input(Shape::batch_of(sample))
    }

    /// A batch of vectors or of images.
    pub fn features(&mut self) -> Blob {
        let ([height, width], channels) = (self.pair(1..=7), self.width());
        let rank = if self.rng.bool() { 1 } else { 3 };
        self.batch_of(&[channels, height, width][..rank])
    }

    pub fn like(&mut self, blob: &Blob) -> Blob {
        self.input(blob.ty().unwrap().shape)
    }

    /// An input whose values are `value(random number in 0..1)`.
    pub fn fed(&mut self, name: &'static str, ty: BlobType, value: impl Fn(f64) -> f64) -> Blob {
        let tensor =
            Tensor::from_fn(ty.dtype, &ty.shape.dims(self.batch), |_| value(self.rng.f64()));
        self.feeds.push((name, tensor.unwrap()));
        self.g.input_of(name, ty)
    }

    pub fn labels(&mut self, classes: usize) -> Blob {
        self.fed("labels", BlobType::new(DType::I64, [Dim::BATCH]), |u| u * classes as f64)
    }
}

pub const CASES: u64 = 40;

/// An emulated processor has time for only the first few.
fn cases_to_check() -> u64 {
    std::env::var("PURINE_TEST_CASES").map_or(CASES, |count| count.parse().unwrap())
}

fn check_case(seed: u64, wire: fn(&mut Case) -> Blob) {
    let mut case = Case::new(seed);
    let output = wire(&mut case);
    let checked = match case.differentiable {
        true => check(&output, case.batch, &case.feeds),
        false => {
            output.ty().and(check_kernels(&case.g.snapshot(), case.batch, &case.feeds)).map(drop)
        }
    };
    checked.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
}

macro_rules! families {
    ($($family:ident),+) => {
        pub const FAMILIES: &[fn(&mut Case) -> Blob] = &[$($family::case),+];

        mod matches_its_reference_and_finite_differences {
            $(#[test]
            fn $family() {
                for seed in 0..super::cases_to_check() {
                    super::check_case(seed, crate::op::$family::case);
                }
            })+
        }
    };
}
families!(
    activation,
    arithmetic,
    batched,
    broadcast,
    conv,
    convert,
    criteria,
    fused,
    index,
    linear,
    loss,
    lrn,
    norm,
    permute,
    pool,
    random,
    reduce,
    resample,
    shape,
    softmax,
    standardize,
    structural,
    update
);

#[test]
fn every_op_is_in_some_case() {
    // A change of layout means nothing to a reference; the runtime's random graphs cover it.
    let mut seen = BTreeSet::from(["relayout"]);
    for (wire, seed) in FAMILIES.iter().flat_map(|wire| (0..CASES).map(move |seed| (wire, seed))) {
        let mut case = Case::new(seed);
        let output = wire(&mut case);
        let loss = arithmetic::sum(&output);
        let mut graph = case.g.snapshot();
        if case.differentiable {
            let floats = graph.inputs().map(|(_, x)| x).filter(|&x| graph[x].ty.dtype.is_float());
            let floats: Vec<_> = floats.collect();
            autodiff::gradients(&mut graph, loss.id().unwrap(), &floats).unwrap();
        }
        seen.extend(graph.ops().map(|op| graph[op].op.name()));
    }
    assert_eq!(seen, built_in().iter().map(|entry| entry.name).collect());
}

/// Generated cases are too small to be shared among threads or cut into blocks.
#[test]
fn kernels_are_right_on_blobs_that_span_many_tasks() {
    let cases: [fn(&mut Case) -> Blob; 5] = [
        |case| {
            let (x, w) = (case.batch_of(&[3, 40, 37]), case.input([17, 3, 3, 3]));
            conv::conv2d(&x, &w, None, conv::ConvOptions::new().padding(1))
        },
        |case| {
            let (x, w, b) =
                (case.batch_of(&[70, 5, 4]), case.input([210, 70, 3, 3]), case.input([210]));
            conv::conv2d(&x, &w, Some(&b), conv::ConvOptions::new().stride([1, 2]))
        },
        |case| {
            let (x, w, b) =
                (case.input([Dim::Batch(30), 601.into()]), case.input([75, 601]), case.input([75]));
            linear::linear(&x, &w, Some(&b))
        },
        |case| {
            let x = &case.batch_of(&[24, 45, 41]) >> crate::nn::BatchNorm2d::new();
            pool::max_pool2d(&activation::tanh(&x), pool::PoolOptions::new(3).stride(2))
        },
        |case| {
            let x = case.batch_of(&[130, 300]);
            shape::concat(&[&softmax::softmax(&x, 1), &random::dropout(&x, 0.3)], 1)
        },
    ];
    cases.into_iter().for_each(|wire| check_case(1, wire));
}

#[test]
fn differentiating_through_an_op_without_a_gradient_names_it() {
    let mut case = Case::new(0);
    let (logits, labels) = (case.batch_of(&[3]), case.labels(3));
    let accuracy = case.g.scope("head", || loss::accuracy(&logits, &labels, 1));
    let error = check(&accuracy, case.batch, &case.feeds).unwrap_err().to_string();
    assert!(error.starts_with("head: op `top_k` has no gradient"), "{error}");
}
