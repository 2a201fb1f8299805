//! Seeded random graphs of each family of ops, which the tests of every back end run.

use std::ops::RangeInclusive;

use purine_core::{BlobType, DType, Dim, Shape, Sizes, Tensor};

use crate::{Blob, Builder, op};

/// A small graph with seeded random shapes.
pub struct Case {
    /// The graph.
    pub g: Builder,
    /// Decides its ops and sizes.
    pub rng: fastrand::Rng,
    /// The samples to run it on.
    pub batch: usize,
    /// Cleared by cases whose ops have no gradient.
    pub differentiable: bool,
    /// The inputs whose values are not just any numbers.
    pub feeds: Vec<(&'static str, Tensor)>,
    /// If set, the sizes that [may vary](Self::varying) get names, and this holds their values.
    pub sizes: Option<Sizes>,
}

impl Case {
    /// An empty graph.
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self {
            g: Builder::default(),
            batch: rng.usize(2..=4),
            rng,
            differentiable: true,
            feeds: vec![],
            sizes: None,
        }
    }

    /// A number in a range.
    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.usize(range)
    }

    /// Two numbers in a range.
    pub fn pair(&mut self, range: RangeInclusive<usize>) -> [usize; 2] {
        [self.size(range.clone()), self.size(range)]
    }

    /// Mostly small, and sometimes several vectors or panels wide.
    pub fn width(&mut self) -> usize {
        let most = [5, 20, 80][self.size(0..=2)];
        self.size(1..=most)
    }

    /// A size that the op must take as a name too.
    pub fn varying(&mut self, size: usize) -> Dim {
        let Some(sizes) = &mut self.sizes else { return size.into() };
        let name = format!("n{}", sizes.len());
        sizes.insert(name.clone(), size);
        Dim::named(&name).unwrap()
    }

    /// The value of a dimension in this case, for one sample.
    pub fn number(&self, dim: Dim) -> usize {
        self.specialised(&[dim].into())[0].size(1)
    }

    fn specialised(&self, shape: &Shape) -> Shape {
        self.sizes.as_ref().map_or(shape.clone(), |sizes| shape.at(sizes).unwrap())
    }

    /// An input of normal values.
    pub fn input(&mut self, shape: impl Into<Shape>) -> Blob {
        self.g.input(&self.g.numbered("input"), shape)
    }

    /// An input with this shape for each sample.
    pub fn batch_of(&mut self, sample: &[usize]) -> Blob {
        self.input(Shape::batch_of(sample))
    }

    /// As [`batch_of`](Self::batch_of), where all sizes of a sample but the first may vary.
    pub fn images(&mut self, sample: &[usize]) -> Blob {
        let mut dims = Shape::batch_of(&sample[..1]).to_vec();
        dims.extend(sample[1..].iter().map(|&size| self.varying(size)));
        self.input(dims)
    }

    /// A batch of vectors or of images.
    pub fn features(&mut self) -> Blob {
        let ([height, width], channels) = (self.pair(1..=7), self.width());
        let rank = if self.rng.bool() { 1 } else { 3 };
        self.images(&[channels, height, width][..rank])
    }

    /// Another input of the same shape.
    pub fn like(&mut self, blob: &Blob) -> Blob {
        self.input(blob.ty().unwrap().shape)
    }

    /// An input whose values are `value(random number in 0..1)`.
    pub fn fed(&mut self, name: &'static str, ty: BlobType, value: impl Fn(f64) -> f64) -> Blob {
        let dims = self.specialised(&ty.shape).dims(self.batch);
        let tensor = Tensor::from_fn(ty.dtype, &dims, |_| value(self.rng.f64()));
        self.feeds.push((name, tensor.unwrap()));
        self.g.input_of(name, ty)
    }

    /// A class for each sample.
    pub fn labels(&mut self, classes: usize) -> Blob {
        self.fed("labels", BlobType::new(DType::I64, [Dim::BATCH]), |u| u * classes as f64)
    }
}

/// Wires a case, and gives its output.
pub type Wire = fn(&mut Case) -> Blob;

macro_rules! families {
    ($($family:ident),+) => { &[$((stringify!($family), op::$family::case)),+] };
}

/// Each family's name and its generator.
pub const FAMILIES: &[(&str, Wire)] = families!(
    activation,
    arithmetic,
    attention,
    batched,
    border,
    broadcast,
    collective,
    condition,
    conv,
    convert,
    criteria,
    divergence,
    einsum,
    exact,
    index,
    linear,
    logic,
    loss,
    lrn,
    math,
    norm,
    normalize,
    patches,
    permute,
    pixels,
    pool,
    random,
    rearrange,
    rectifier,
    recurrent,
    reduce,
    resample,
    resize,
    rotary,
    scaling,
    scan,
    scatter,
    select,
    shape,
    size,
    softmax,
    sort,
    standardize,
    statistics,
    structural,
    update,
    volume
);

/// The name of every built-in op.
pub fn op_names() -> Vec<&'static str> {
    op::built_in().iter().map(|entry| entry.name).collect()
}
