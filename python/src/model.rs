//! Models. Each call holds the model's lock, and waits for it with the GIL released.

use std::{
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use purine::{BlobType, Data, Device, Normalization, Place, Updates, Weights};
use pyo3::{prelude::*, types::PyDict};

use crate::{
    array::{Arrays, tensors, to_arrays},
    data::{Dataset, to_column},
    error::{Raise, detached},
    fit::{self, Options, to_json},
    fork::Calls,
    gpu::{GpuOptions, precision},
    graph::{Graph, Outputs, borrowed, feeds},
    job::{Cancel, Job},
    measure::{Metric, natives},
};

#[pyclass(frozen, module = "purine._purine")]
pub struct Model(Mutex<purine::Model>, Calls);

impl From<purine::Model> for Model {
    fn from(model: purine::Model) -> Self {
        Self(model.into(), Calls::default())
    }
}

impl Model {
    pub fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut purine::Model) -> purine::Result<T> + Send,
    ) -> PyResult<T> {
        self.1.detached(py, || work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

/// A name, and the dimensions of a sample.
type Port = (String, Vec<String>);

/// The fields of the package's `Parallel`.
#[derive(FromPyObject)]
struct Parallel {
    balance: bool,
    owner: Option<String>,
    asynchronous: bool,
    staleness: Option<u64>,
    places: Py<PyDict>,
    replicas: Option<usize>,
    micro_batches: usize,
    recompute: bool,
    shard: bool,
    sync_batch_norm: bool,
    wire_dtype: String,
    two_bit: Option<f32>,
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn from_graph(graph: &Graph, outputs: Outputs, targets: Option<Vec<String>>) -> PyResult<Self> {
        let mut model = purine::Model::from_graph(&graph.0, &borrowed(&outputs)).raise()?;
        if let Some(mut targets) = targets {
            // A loss need not read the target that it is given.
            let inputs = [model.inputs(), model.targets()].concat();
            let is_unread = |name: &String| {
                graph.0.edit(|wired| wired.find(name).is_some())
                    && inputs.iter().all(|(input, _)| input != name)
            };
            targets.retain(|name| !is_unread(name));
            model.set_targets(&targets).raise()?;
        }
        Ok(Self(model.into(), graph.1.clone()))
    }

    /// Also gives the names of the parameters that start afresh.
    #[staticmethod]
    fn zoo(
        py: Python,
        name: &str,
        input_shape: Option<Vec<usize>>,
        classes: Option<usize>,
        weights: Option<PathBuf>,
    ) -> PyResult<(Self, Vec<String>)> {
        let (model, fresh) = detached(py, || {
            let network = purine::zoo::find(name)?;
            let shape = input_shape.unwrap_or(network.input_shape.into());
            match weights {
                Some(path) => {
                    purine::Model::pretrained(name, &shape, classes, &Weights::load(path)?)
                }
                None => purine::Model::zoo(name, &shape, classes.unwrap_or(network.classes))
                    .map(|model| (model, Vec::new())),
            }
        })?;
        Ok((model.into(), fresh))
    }

    /// Also gives the notes on an import.
    #[staticmethod]
    fn load(
        py: Python,
        path: PathBuf,
        input_shape: Option<Vec<usize>>,
        loss: Option<&str>,
    ) -> PyResult<(Self, Vec<String>)> {
        let options = crate::onnx::options(input_shape.as_deref(), loss)?;
        let (model, notes) = detached(py, || purine::Model::load_with(path, &options))?;
        Ok((model.into(), notes))
    }

    fn replace_classifier(&self, py: Python, classes: usize) -> PyResult<Vec<String>> {
        self.with(py, |model| model.replace_classifier(classes))
    }

    #[staticmethod]
    fn from_bytes(py: Python, bytes: &[u8]) -> PyResult<Self> {
        detached(py, || purine::Model::from_bytes(bytes)).map(Self::from)
    }

    fn to_bytes(&self, py: Python) -> PyResult<Vec<u8>> {
        self.with(py, |model| model.to_bytes())
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.with(py, |model| model.save(path))
    }

    fn save_weights(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.with(py, |model| model.save_weights(path))
    }

    fn predict_masks<'py>(
        &self,
        py: Python<'py>,
        dataset: &Dataset,
        cancel: &Cancel,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let masks =
            self.with(py, |model| model.predict_masks_until(&dataset.0, &cancel.token()))?;
        masks.iter().map(|mask| crate::array::to_array(py, mask)).collect()
    }

    fn save_masks(
        &self,
        py: Python,
        dataset: &Dataset,
        folder: PathBuf,
        cancel: &Cancel,
    ) -> PyResult<()> {
        self.with(py, |model| model.save_masks_until(&dataset.0, &folder, &cancel.token()))
    }

    fn load_weights(&self, py: Python, path: PathBuf) -> PyResult<Vec<String>> {
        self.with(py, |model| model.load_weights(&Weights::load(path)?))
    }

    fn state_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_arrays(py, self.with(py, |model| model.state_dict())?)
    }

    fn load_state_dict(&self, py: Python, arrays: Arrays) -> PyResult<()> {
        let tensors = tensors(arrays)?;
        self.with(py, |model| model.load_state_dict(&tensors))
    }

    /// Gives the names that are missing, and those that are unknown.
    fn load_matching(&self, py: Python, arrays: Arrays) -> PyResult<(Vec<String>, Vec<String>)> {
        let tensors = tensors(arrays)?;
        self.with(py, |model| model.load_matching(&tensors))
    }

    fn alias(&self, py: Python, alias: &str, name: &str) -> PyResult<()> {
        self.with(py, |model| model.alias(alias, name))
    }

    /// On an error, nothing has changed.
    fn set_frozen(&self, py: Python, patterns: Vec<String>, is_frozen: bool) -> PyResult<()> {
        self.with(py, |model| {
            patterns.iter().try_for_each(|pattern| model.parameters_matching(pattern).map(drop))?;
            let change = if is_frozen { purine::Model::freeze } else { purine::Model::unfreeze };
            patterns.iter().try_for_each(|pattern| change(model, pattern))
        })
    }

    /// The inputs, the targets and the outputs.
    fn ports(&self, py: Python) -> PyResult<[Vec<Port>; 3]> {
        let describe = |(name, ty): (String, BlobType)| {
            (name, ty.shape.iter().skip(1).map(ToString::to_string).collect())
        };
        self.with(py, |model| {
            let all = [model.inputs(), model.targets(), model.outputs()];
            Ok(all.map(|ports| ports.into_iter().map(describe).collect()))
        })
    }

    fn preprocessing(&self, py: Python) -> PyResult<String> {
        self.with(py, |model| to_json(&model.preprocessing))
    }

    fn set_preprocessing(&self, py: Python, json: &str) -> PyResult<()> {
        self.with(py, |model| {
            model.set_preprocessing(serde_json::from_str(json).map_err(purine::Error::input)?)
        })
    }

    /// The recipe, the classes and the normalisation, as JSON.
    fn settings(&self, py: Python) -> PyResult<String> {
        self.with(py, |model| to_json(&(&model.recipe, &model.classes, &model.normalization)))
    }

    fn set_classes(&self, py: Python, classes: Vec<String>) -> PyResult<()> {
        self.with(py, |model| {
            model.classes = classes;
            Ok(())
        })
    }

    fn set_normalization(&self, py: Python, given: Option<(Vec<f32>, Vec<f32>)>) -> PyResult<()> {
        self.with(py, |model| {
            model.normalization = given.map(|(mean, std)| Normalization::new(&mean, &std));
            model.recipe.normalize = model.normalization.is_some();
            Ok(())
        })
    }

    fn set_job(&self, py: Python, job: Option<&Job>) -> PyResult<()> {
        self.with(py, |model| {
            model.set_job(&job.map(|job| job.0.clone()).unwrap_or_default());
            Ok(())
        })
    }

    /// Prepares a network of the zoo for photos, if these are the first. Returns whether it did.
    fn suit(&self, py: Python, dataset: &Dataset) -> PyResult<bool> {
        self.with(py, |model| {
            let unsuited = model.resize.is_none();
            if unsuited {
                model.suit_photos(&dataset.0);
            }
            Ok(unsuited && model.resize.is_some())
        })
    }

    /// The columns that a table must have and how they are encoded, if it was trained on one.
    fn table_columns(&self, py: Python) -> PyResult<Option<(Vec<String>, String)>> {
        self.with(py, |model| {
            Ok(model.encoding.as_ref().map(|encoding| {
                (encoding.columns().into_iter().map(Into::into).collect(), encoding.to_string())
            }))
        })
    }

    fn become_like(&self, py: Python, other: &Self) -> PyResult<()> {
        let other = other.with(py, |other| Ok(other.share()))?;
        self.with(py, |model| {
            model.become_like(&other);
            Ok(())
        })
    }

    /// Gives the notice, if the type does not take effect.
    fn set_dtype(&self, py: Python, name: &str) -> PyResult<Option<String>> {
        let dtype = precision(name)?;
        self.with(py, |model| model.set_dtype(dtype).map(|()| model.dtype_notice()))
    }

    fn configure(
        &self,
        py: Python,
        threads: Option<usize>,
        devices: Option<Vec<String>>,
        gpu_options: Option<GpuOptions>,
    ) -> PyResult<()> {
        let options = gpu_options.map(GpuOptions::native).transpose()?;
        self.with(py, |model| {
            options.map_or(Ok(()), |options| model.set_gpu_options(options))?;
            threads.map_or(Ok(()), |threads| model.set_threads(threads))?;
            let Some(names) = devices else { return Ok(()) };
            let devices: purine::Result<Vec<Device>> = names.iter().map(|n| n.parse()).collect();
            model.set_devices(&devices?)
        })
    }

    fn set_parallel(&self, py: Python, given: Parallel) -> PyResult<()> {
        let places: Vec<(String, String)> = given.places.bind(py).items().extract()?;
        self.with(py, |model| {
            let mut parallel = purine::Parallel::default();
            for (layer, place) in places {
                parallel.places.push((layer, place.parse()?));
            }
            if given.asynchronous {
                parallel.updates = Updates::Asynchronous { staleness: given.staleness };
            }
            parallel.owner = given.owner.map(|place| place.parse::<Place>()).transpose()?;
            (parallel.balance, parallel.micro_batches) = (given.balance, given.micro_batches);
            (parallel.wire, parallel.two_bit) = (given.wire_dtype.parse()?, given.two_bit);
            parallel.replicas = given.replicas;
            parallel.sync_batch_norm = given.sync_batch_norm;
            parallel.recompute = given.recompute;
            parallel.shard = given.shard;
            model.parallel = parallel;
            Ok(())
        })
    }

    fn summary(&self, py: Python, train: bool, dot: bool) -> PyResult<String> {
        self.with(py, |model| {
            let inspection = model.inspect(train)?;
            if dot { Ok(inspection.dot()) } else { inspection.table() }
        })
    }

    /// Gives the summary as JSON.
    fn fit(
        &self,
        py: Python,
        train: &Dataset,
        validation: Option<&Dataset>,
        options: Options,
        cancel: &Cancel,
        listener: Py<PyAny>,
    ) -> PyResult<String> {
        let mut data = Data::from(train.0.clone());
        data.validation = validation.map(|set| set.0.clone());
        self.with(py, |model| fit::fit(model, &data, &options, &cancel.token(), &listener))
    }

    /// Gives the scores as JSON, which is `null` if it was cancelled.
    fn evaluate(
        &self,
        py: Python,
        dataset: &Dataset,
        batch_size: Option<usize>,
        top_k: Option<usize>,
        metrics: Vec<Metric>,
        cancel: &Cancel,
    ) -> PyResult<String> {
        self.with(py, |model| {
            let mut model = model.share();
            model.recipe.batch_size = batch_size.unwrap_or(model.recipe.batch_size);
            let measured = model.measure(&dataset.0, natives(&metrics), top_k, &cancel.token())?;
            to_json(&measured.map(|measured| measured.scores))
        })
    }

    fn begin_evaluation(
        &self,
        py: Python,
        batch_size: Option<usize>,
        top_k: Option<usize>,
        metrics: Vec<Metric>,
    ) -> PyResult<Evaluation> {
        self.with(py, |model| {
            let mut model = model.share();
            model.recipe.batch_size = batch_size.unwrap_or(model.recipe.batch_size);
            Ok(Evaluation(model.begin_measuring(natives(&metrics), top_k)?.into(), self.1.clone()))
        })
    }

    fn predictor(
        &self,
        py: Python,
        batch_size: Option<usize>,
        layer: Option<&str>,
    ) -> PyResult<Predictor> {
        self.with(py, |model| {
            let mut model = layer.map_or_else(|| Ok(model.share()), |name| model.layer(name))?;
            model.recipe.batch_size = batch_size.unwrap_or(model.recipe.batch_size);
            Ok(Predictor(model.predictor()?, self.1.clone()))
        })
    }

    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Arrays,
        fetch: Vec<String>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (inputs, fetch) = (tensors(inputs)?, Vec::from_iter(fetch.iter().map(String::as_str)));
        to_arrays(py, self.with(py, |model| model.run(&feeds(&inputs)?, &fetch))?)
    }
}

#[pyclass(frozen, module = "purine._purine")]
pub struct Predictor(purine::Predictor, Calls);

#[pymethods]
impl Predictor {
    fn predict<'py>(
        &self,
        py: Python<'py>,
        dataset: &Dataset,
        cancel: &Cancel,
    ) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
        let outputs =
            self.1.detached(py, || self.0.predict_outputs(&dataset.0, &cancel.token()))?;
        outputs.into_iter().map(|(name, column)| Ok((name, to_column(py, &column)?))).collect()
    }
}

#[pyclass(frozen, module = "purine._purine")]
pub struct Evaluation(Mutex<purine::Evaluation>, Calls);

#[pymethods]
impl Evaluation {
    fn add(&self, py: Python, part: &Dataset, cancel: &Cancel) -> PyResult<()> {
        self.1.detached(py, || {
            self.0.lock().unwrap_or_else(PoisonError::into_inner).add(&part.0, &cancel.token())
        })
    }

    /// Gives the scores as JSON.
    fn finish(&self, py: Python, failure: Option<String>) -> PyResult<String> {
        detached(py, || {
            let evaluation = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            to_json(&evaluation.results(failure.map(purine::Error::failed))?.scores)
        })
    }
}

#[pyfunction]
pub fn read_weights(py: Python, path: PathBuf) -> PyResult<Bound<PyDict>> {
    to_arrays(py, detached(py, || Weights::load(path))?.tensors)
}
