//! Graphs, their blobs and their compiled steps.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use purine::{BlobType, Error, Init, Shape, Size, Tensor, ops};
use pyo3::{
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{
    array::{Array, Arrays, dtype_named, name_of, tensors, to_arrays},
    error::Raise,
    fork::Calls,
    gpu::{GpuOptions, precision},
    job::Job,
    table::Argument,
};

#[pyclass(frozen, from_py_object, module = "purine._purine")]
#[derive(Clone)]
pub struct Blob(pub purine::Blob);

impl Blob {
    /// In Python a mistake is raised by the line that makes it.
    pub fn checked(blob: purine::Blob) -> PyResult<Self> {
        blob.ty().raise().map(|_| Self(blob))
    }
}

#[pymethods]
impl Blob {
    #[getter]
    fn dims(&self) -> PyResult<Vec<SizeText>> {
        Ok(self.0.ty().raise()?.shape.iter().map(|dim| dim.formula().into()).collect())
    }

    fn has_batch(&self, axis: isize) -> PyResult<bool> {
        Ok(self.0.dim(axis).raise()?.has_batch())
    }

    #[getter]
    fn dtype(&self) -> PyResult<&'static str> {
        Ok(name_of(self.0.ty().raise()?.dtype))
    }
}

/// A size as Python has it.
#[derive(IntoPyObject)]
pub enum SizeText {
    Number(i64),
    Formula(String),
}

impl From<Size> for SizeText {
    fn from(size: Size) -> Self {
        size.constant().map_or_else(|| Self::Formula(size.to_string()), Self::Number)
    }
}

#[pyfunction]
pub fn simplify_size(formula: &str) -> PyResult<SizeText> {
    formula.parse::<Size>().map(SizeText::from).raise()
}

pub type Outputs = Vec<(String, Blob)>;

pub fn borrowed(outputs: &Outputs) -> Vec<(&str, &purine::Blob)> {
    outputs.iter().map(|(name, blob)| (name.as_str(), &blob.0)).collect()
}

/// An array, or a rule as graph files spell it.
#[derive(FromPyObject)]
enum Start<'py> {
    Rule(String),
    Values(Array<'py>),
}

impl Start<'_> {
    fn init(&self) -> PyResult<Init> {
        match self {
            Self::Rule(json) => serde_json::from_str(json).map_err(Error::input).raise(),
            Self::Values(array) => array.tensor().map(Init::Values),
        }
    }
}

fn blob_type(shape: &Bound<PyAny>, dtype: &str) -> PyResult<BlobType> {
    Ok(BlobType::new(dtype_named(dtype)?, Shape::take(shape)?))
}

#[pyclass(frozen, module = "purine._purine")]
pub struct Graph(pub purine::Graph, pub Calls);

#[pymethods]
impl Graph {
    #[new]
    fn new(
        seed: u64,
        threads: Option<usize>,
        job: Option<&Job>,
        gpu_options: Option<GpuOptions>,
        dtype: Option<&str>,
    ) -> PyResult<Self> {
        let (graph, options) =
            (purine::Graph::new().seed(seed), gpu_options.map(GpuOptions::native));
        let graph =
            options.transpose()?.into_iter().try_fold(graph, purine::Graph::gpu_options).raise()?;
        let dtype = dtype.map(precision).transpose()?;
        let graph = dtype.into_iter().try_fold(graph, purine::Graph::dtype).raise()?;
        graph.forget_lines();
        let graph = job.into_iter().fold(graph, |graph, job| graph.job(&job.0));
        let graph = threads.into_iter().try_fold(graph, purine::Graph::threads).raise()?;
        Ok(Self(graph, Calls::default()))
    }

    fn dtype_notice(&self) -> Option<String> {
        self.0.dtype_notice()
    }

    /// Calls `wire` with new nodes going under a path and on a place. If `shared` is set, a
    /// parameter that exists already is used again.
    #[pyo3(signature = (path, place, shared, wire, *arguments))]
    fn at<'py>(
        &self,
        path: &str,
        place: &str,
        shared: bool,
        wire: &Bound<'py, PyAny>,
        arguments: Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.1.check(wire.py())?;
        let call = || self.0.sharing(shared, || wire.call1(arguments));
        self.0.on(place, || self.0.scope(path, call)).raise()?
    }

    fn input(&self, name: &str, shape: &Bound<PyAny>, dtype: &str) -> PyResult<Blob> {
        Blob::checked(self.0.input_of(name, blob_type(shape, dtype)?))
    }

    fn parameter(&self, name: &str, shape: &Bound<PyAny>, start: Start) -> PyResult<Blob> {
        let dims = Shape::take(shape)?.fixed().raise()?;
        Blob::checked(self.0.parameter(name, &dims, start.init()?))
    }

    fn state(&self, name: &str, shape: &Bound<PyAny>, dtype: &str, start: Start) -> PyResult<Blob> {
        Blob::checked(self.0.state(name, blob_type(shape, dtype)?, start.init()?))
    }

    fn full(&self, shape: &Bound<PyAny>, value: f64) -> PyResult<Blob> {
        let shape = Shape::take(shape)?;
        // Files hold only finite numbers.
        Blob::checked(match value.is_infinite() {
            true => ops::full(&self.0, shape, value.signum()) / 0.0,
            false => ops::full(&self.0, shape, value),
        })
    }

    fn constant(&self, values: Array) -> PyResult<Blob> {
        Blob::checked(self.0.constant(values.tensor()?))
    }

    fn arange(&self, end: &Bound<PyAny>) -> PyResult<Blob> {
        Blob::checked(ops::arange_sized(&self.0, Size::take(end)?))
    }

    fn size_value(&self, size: &Bound<PyAny>, dtype: &str) -> PyResult<Blob> {
        Blob::checked(ops::size_value(&self.0, Size::take(size)?, dtype_named(dtype)?))
    }

    fn apply(&self, name: &str, inputs: Vec<Blob>, attributes: &str) -> PyResult<Vec<Blob>> {
        let attributes = serde_json::from_str(attributes).map_err(Error::input).raise()?;
        let inputs: Vec<_> = inputs.iter().map(|input| &input.0).collect();
        Ok(self.0.apply_named(name, attributes, &inputs).raise()?.into_iter().map(Blob).collect())
    }

    fn random(&self, shape: &Bound<PyAny>, distribution: Start) -> PyResult<Blob> {
        Blob::checked(ops::random(&self.0, Shape::take(shape)?, distribution.init()?))
    }

    fn parameters(&self) -> Outputs {
        self.0.edit(|graph| {
            let trainable = graph.states().filter(|(state, _)| state.trainable);
            trainable.map(|(state, id)| (state.name.clone(), Blob(self.0.blob(Ok(id))))).collect()
        })
    }

    fn gradients(&self, loss: &Blob, targets: Vec<Blob>) -> PyResult<Vec<Blob>> {
        let targets: Vec<_> = targets.iter().map(|target| &target.0).collect();
        Ok(self.0.gradients(&loss.0, &targets).raise()?.into_iter().map(Blob).collect())
    }

    fn compile(
        &self,
        py: Python,
        outputs: Outputs,
        updates: Vec<(Blob, Blob)>,
        training: bool,
        replicate: bool,
    ) -> PyResult<Step> {
        let updates: Vec<_> = updates.into_iter().map(|(state, next)| (state.0, next.0)).collect();
        let graph = self.0.clone().replicate(replicate);
        let step = self.1.detached(py, || {
            if training {
                graph.compile(&borrowed(&outputs), &updates)
            } else {
                graph.compile_inference(&borrowed(&outputs))
            }
        });
        Ok(Step(step?.into(), self.1.clone()))
    }

    fn state_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_arrays(py, self.1.detached(py, || self.0.state_dict())?)
    }

    fn load_state_dict(&self, py: Python, arrays: Arrays) -> PyResult<()> {
        let tensors = tensors(arrays)?;
        self.1.detached(py, || self.0.load_state_dict(&tensors))
    }

    fn save(&self, py: Python, path: PathBuf, outputs: Outputs) -> PyResult<()> {
        self.1.detached(py, || self.0.save(path, &borrowed(&outputs)))
    }
}

/// Inputs as a step takes them. Infinities pass, since masks are made of them.
pub fn feeds(inputs: &BTreeMap<String, Tensor>) -> purine::Result<Vec<(&str, &Tensor)>> {
    for (name, tensor) in inputs {
        let values = tensor.values::<f32>().unwrap_or_default();
        if values.iter().fold(false, |any, value| any | value.is_nan()) {
            let at = values.iter().take_while(|value| !value.is_nan()).count();
            let row = at / (values.len() / tensor.dims().first().unwrap_or(&1));
            return Err(Error::input(format_args!("input `{name}`: row {row} holds NaN")));
        }
    }
    Ok(inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect())
}

#[pyclass(frozen, module = "purine._purine")]
pub struct Step(Mutex<purine::Step>, Calls);

#[pymethods]
impl Step {
    fn run<'py>(&self, py: Python<'py>, inputs: Arrays) -> PyResult<Bound<'py, PyDict>> {
        let inputs = tensors(inputs)?;
        let run = || self.0.lock().unwrap_or_else(PoisonError::into_inner).run(&feeds(&inputs)?);
        to_arrays(py, self.1.detached(py, run)?)
    }
}
