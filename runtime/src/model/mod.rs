//! The upper level of the API: a network with its weights, recipe, classes and preprocessing.

mod drawn;
mod evaluate;
mod export;
mod forward;
mod gpus;
mod import;
mod inspect;
mod intake;
mod layers;
mod masks;
mod nodes;
mod ports;
mod predictor;
mod ranks;
mod synthetic;
mod tables;
mod tokens;
mod weights;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{Arc, Mutex},
};

pub(crate) use drawn::Drawn;
pub(crate) use evaluate::Evaluator;
pub use evaluate::{Evaluation, Measured};
pub(crate) use forward::{augmentation_of, training_graph};
pub use import::OnnxSession;
pub use inspect::Inspection;
pub(crate) use intake::fits;
pub use predictor::Predictor;
use purine_core::{
    Context, Device, Error, Graph, Result, Tensor, bail, ensure,
    file::{Document, Tensors},
    passes::prune,
};
use purine_data::{Dataset, Normalization, Preprocessing, store, table::Encoding};
use purine_interchange::{mxnet, onnx::OnnxOptions, weights::is_weight};
use purine_ops::{
    Blob, Recipe,
    network::{self, Loss},
    nn::Layer,
    passes::for_inference,
    registry, zoo,
};
pub(crate) use ranks::{compare_with_rank_0, share_unsharded_state};
use serde::{Deserialize, Serialize};
pub use tables::TableDesign;

use crate::{
    Job, Parallel, Step, distribute::on_one_rank, graph::with_roots, machine::Machine, store::Store,
};

/// A network that can be trained, measured, asked and saved.
///
/// Its parameters get their starting values when they are first needed, so a model that goes
/// straight to [`fit`](Self::fit) takes them from that run's seed.
#[non_exhaustive]
pub struct Model {
    /// How [`fit`](Self::fit) trains it, unless told otherwise.
    pub recipe: Recipe,
    /// The names of its classes, if it has any. Training fills them in from the data.
    pub classes: Vec<String>,
    /// The names of its inputs, if it was trained on a table. Other tables are put in this order.
    pub features: Vec<String>,
    /// What turns a table's rows into its inputs. Its first training decides it, if that is on a table.
    pub encoding: Option<Encoding>,
    /// What is done to the values of each input and target, by its name. The first training on
    /// integers decides it for those that have none.
    pub preprocessing: BTreeMap<String, Preprocessing>,
    /// What is done to byte images. Training measures it, if the recipe asks for one.
    pub normalization: Option<Normalization>,
    /// The shorter side that images of another size than the input's are given, before they are
    /// cropped to it. By default they are made just large enough to cover it.
    pub resize: Option<usize>,
    /// How training and evaluation are spread over devices and ranks.
    pub parallel: Parallel,
    pub(crate) graph: Graph,
    /// The inputs that are targets, unless the rule of [`from_graph`](Self::from_graph) finds them.
    targets: Option<Vec<String>>,
    /// The parameters that no run changes.
    pub(crate) frozen: BTreeSet<String>,
    /// Other names of weights, each with the weight's own.
    aliases: BTreeMap<String, String>,
    pub(crate) drawn: Drawn,
    /// Whether its weights have been trained, so that it is too late to decide on an encoding.
    is_trained: bool,
    /// Whether some rank may meet a label that the loss ignores, in the latest training data.
    meets_ignored_labels: bool,
    pub(crate) store: Arc<Store>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) devices: Vec<Device>,
    /// The preprocessing, as predictors see it.
    published: Arc<Mutex<intake::Published>>,
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("recipe", &self.recipe).finish_non_exhaustive()
    }
}

/// What a file keeps beside the graph and the weights.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Metadata {
    recipe: Recipe,
    classes: Vec<String>,
    features: Vec<String>,
    normalization: Option<Normalization>,
    resize: Option<usize>,
    /// The first release saved none.
    preprocessing: Option<BTreeMap<String, Preprocessing>>,
    targets: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding: Option<Encoding>,
    is_trained: Option<bool>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    frozen: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    aliases: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Drawn::is_nothing")]
    drawn: Drawn,
}

impl Model {
    /// A classifier, trained by cross entropy, for samples of this shape.
    pub fn new(net: &dyn Layer, input_shape: &[usize]) -> Result<Self> {
        Self::with_loss(net, input_shape, Loss::CrossEntropy)
    }

    /// A model with another loss.
    pub fn with_loss(net: &dyn Layer, input_shape: &[usize], loss: Loss) -> Result<Self> {
        network::wire(net, input_shape, loss).map(Self::around)
    }

    /// A network of the [`zoo`] with its recipe.
    pub fn zoo(name: &str, input_shape: &[usize], classes: usize) -> Result<Self> {
        let network = zoo::find(name)?;
        if let Some(graph) = network.on_tokens(input_shape, classes) {
            return Ok(Self { recipe: network.recipe(), ..Self::around(graph?) });
        }
        Ok(Self { recipe: network.recipe(), ..Self::new(&network.layers(classes), input_shape)? })
    }

    /// If a data set's images are larger than the input, treats them as is usual for photos: the
    /// middle 7/8 is what is measured, and a recipe that crops takes random-resized crops.
    pub fn suit_photos(&mut self, dataset: &Dataset) {
        if let (true, Ok(&[_, height, width])) =
            (dataset.leaves_room_to_crop(), self.input_shape().as_deref())
        {
            self.resize = Some(height.min(width) * 8 / 7);
            self.recipe.min_crop_area = (self.recipe.crop_padding > 0).then_some(0.25);
        }
    }

    /// The part of a hand-wired graph that `outputs` need. The two share their parameters.
    ///
    /// The output named `loss` is what training minimises, and `output`, or else the first other
    /// one, is what is predicted. The inputs `x` and `y`, or else the first two, take a data set's
    /// samples and targets. With more inputs, those that only the loss reads are the targets, unless
    /// [`set_targets`](Self::set_targets) says otherwise.
    pub fn from_graph(graph: &crate::Graph, outputs: &[(&str, &Blob)]) -> Result<Self> {
        let mut model = Self::around(prune(&with_roots(graph, outputs, &[])?)?);
        model.recipe.seed = graph.seed;
        Ok(Self { store: graph.store.clone(), machine: graph.machine.clone(), ..model })
    }

    fn around(graph: Graph) -> Self {
        let Metadata { recipe, classes, features, normalization, resize, .. } = Metadata::default();
        let (store, machine) = Default::default();
        Self {
            recipe,
            classes,
            features,
            normalization,
            resize,
            preprocessing: BTreeMap::new(),
            targets: None,
            encoding: None,
            is_trained: false,
            meets_ignored_labels: false,
            frozen: BTreeSet::new(),
            aliases: BTreeMap::new(),
            drawn: Drawn::default(),
            parallel: Parallel::default(),
            graph,
            store,
            machine,
            devices: vec![Device::default()],
            published: Arc::default(),
        }
    }

    /// Another handle to the same weights, with a copy of the settings.
    #[doc(hidden)]
    pub fn share(&self) -> Self {
        Self {
            recipe: self.recipe.clone(),
            classes: self.classes.clone(),
            features: self.features.clone(),
            normalization: self.normalization.clone(),
            preprocessing: self.preprocessing.clone(),
            targets: self.targets.clone(),
            encoding: self.encoding.clone(),
            frozen: self.frozen.clone(),
            aliases: self.aliases.clone(),
            parallel: self.parallel.clone(),
            graph: self.graph.clone(),
            store: self.store.clone(),
            machine: self.machine.clone(),
            devices: self.devices.clone(),
            published: self.published.clone(),
            ..*self
        }
    }

    /// Reads a graph file, the model in a checkpoint, or an ONNX file whose name ends in `.onnx`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, &OnnxOptions::new()).map(|(model, _)| model)
    }

    /// Reads a graph file that is already in memory.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::from_document(Document::from_bytes(bytes, registry::parse)?)
    }

    /// Reads a checkpoint of MXNet, or what Gluon has exported, for samples of this shape.
    ///
    /// A final softmax becomes the loss, so the model predicts logits as every classifier here does.
    /// An operator that Purine lacks is an error that names it.
    pub fn from_mxnet(
        symbol: impl AsRef<Path>,
        params: impl AsRef<Path>,
        input_shape: &[usize],
    ) -> Result<Self> {
        Self::from_document(mxnet::import(symbol.as_ref(), params.as_ref(), input_shape)?)
    }

    fn from_document(mut document: Document) -> Result<Self> {
        let mut model = Self::around(std::mem::take(&mut document.graph));
        document.tensors.retain(|name, _| model.has_weight(name));
        model.restore(&document).map(|()| model)
    }

    /// Takes the metadata and the tensors of a document with this model's graph.
    pub(crate) fn restore(&mut self, document: &Document) -> Result<()> {
        let metadata = Metadata::deserialize(&document.metadata).map_err(Error::input);
        let metadata = metadata.within("its settings cannot be read")?;
        if let Some(targets) = &metadata.targets {
            self.set_targets(targets)?;
        }
        let was_trained = document.metadata.contains_key("recipe") && !document.tensors.is_empty();
        self.preprocessing = match metadata.preprocessing {
            None if was_trained => self.unscaled_targets(),
            saved => saved.unwrap_or_default(),
        };
        metadata.encoding.iter().try_for_each(Encoding::check)?;
        self.encoding = metadata.encoding;
        self.is_trained = metadata.is_trained.unwrap_or(was_trained);
        self.recipe = metadata.recipe;
        self.classes = metadata.classes;
        self.features = metadata.features;
        self.normalization = metadata.normalization;
        self.resize = metadata.resize;
        self.frozen.extend(metadata.frozen);
        self.aliases.extend(metadata.aliases);
        self.drawn = metadata.drawn;
        self.store.set(&document.tensors)
    }

    /// Writes a graph file, atomically. Parameters that have no values yet are saved as the rules
    /// that will make them.
    ///
    /// A path that ends in `.onnx` gets an ONNX file of what the model predicts, with the same
    /// settings in its metadata.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        if Self::is_onnx(&path) {
            return self.export(path.as_ref());
        }
        let document = self.document(|name| self.has_weight(name))?;
        store::with_local_draft(path.as_ref(), |path| document.save(path))
    }

    /// The bytes that [`save`](Self::save) would write.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.document(|name| self.has_weight(name))?.to_bytes()
    }

    /// The model with the stored values whose names pass the test.
    pub(crate) fn document(&self, wanted: impl Fn(&str) -> bool) -> Result<Document> {
        let metadata = serde_json::to_value(Metadata {
            recipe: self.recipe.clone(),
            classes: self.classes.clone(),
            features: self.features.clone(),
            normalization: self.normalization.clone(),
            resize: self.resize,
            is_trained: Some(self.is_trained),
            preprocessing: Some(self.preprocessing.clone()),
            targets: self.targets.clone(),
            encoding: self.encoding.clone(),
            frozen: self.frozen.clone(),
            aliases: self.aliases.clone(),
            drawn: self.drawn,
        });
        let metadata = metadata.and_then(serde_json::from_value).map_err(Error::input)?;
        Ok(Document { graph: self.graph.clone(), tensors: self.store.get(wanted)?, metadata })
    }

    /// Whether a name is that of a parameter or a running statistic.
    pub(crate) fn has_weight(&self, name: &str) -> bool {
        is_weight(&self.graph, name)
    }

    /// Sets the number of threads. By default there is one for each core, and the ranks of a job
    /// that run on the same cores divide them.
    pub fn set_threads(&mut self, threads: usize) -> Result<()> {
        self.machine = Arc::new(self.machine.with_threads(threads)?);
        Ok(())
    }

    /// Makes [`fit`](Self::fit) and [`evaluate`](Self::evaluate) work together with the other ranks
    /// of a job. All else, such as predicting and saving, stays this process's own.
    pub fn set_job(&mut self, job: &Job) {
        self.machine = Arc::new(self.machine.with_job(job));
    }

    /// Divides each batch of training and evaluation among these devices, of which the CPUs
    /// share the threads. If the first is a GPU, predictions run on it too.
    pub fn set_devices(&mut self, devices: &[Device]) -> Result<()> {
        ensure!(!devices.is_empty(), "at least one device is needed");
        for (index, device) in devices.iter().enumerate() {
            crate::machine::check_device(*device)?;
            ensure!(!devices[..index].contains(device), "{device} is listed twice");
        }
        self.devices = devices.into();
        Ok(())
    }

    /// Runs any graph once, in inference mode, on inputs as they are. Gives the outputs in `fetch`,
    /// or all of them if it is empty, except for a loss whose targets are not fed.
    pub fn run(&self, inputs: &[(&str, &Tensor)], fetch: &[&str]) -> Result<Tensors> {
        if let Some(unknown) = fetch.iter().find(|name| self.graph.output(name).is_none()) {
            let known: Vec<_> = self.graph.outputs().iter().map(|(name, _)| name).collect();
            bail!("the graph has no output `{unknown}`. It has {known:?}");
        }
        let all_fed =
            self.graph.inputs().all(|(name, _)| inputs.iter().any(|(fed, _)| *fed == name));
        let by_default =
            |name: &str| all_fed || name != network::LOSS || self.graph.outputs().len() == 1;
        let mut graph = self.at_home(on_one_rank(&self.graph)?)?;
        graph.retain_outputs(|name| {
            if fetch.is_empty() { by_default(name) } else { fetch.contains(&name) }
        });
        Step::new(&graph, &for_inference(&graph)?, &self.machine, &self.store, self.recipe.seed)?
            .run(inputs)
    }
}

impl crate::Graph {
    /// Saves what `outputs` need, with the current values. See [`Model::from_graph`]. In a job, all
    /// ranks call this together, and rank 0 writes the file.
    pub fn save(&self, path: impl AsRef<Path>, outputs: &[(&str, &Blob)]) -> Result<()> {
        let job = &self.machine.job;
        if job.size() > 1 {
            self.state_dict()?;
        }
        job.broadcast(|| Model::from_graph(self, outputs)?.save(path))
    }
}
