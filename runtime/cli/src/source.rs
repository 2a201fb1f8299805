//! Finds the model and the data that a command names.

use std::path::{Path, PathBuf};

use purine::{
    Data, DataOptions, Dataset, Error, Job, Loss, Model, Result, TableDesign, Weights, files, zoo,
};

use crate::{args::Run, import, log};

/// What `GRAPH` stands for. A name of the zoo wins over a file; `./lenet` names the file.
pub enum ModelSource {
    Zoo(zoo::Network),
    File(Box<Model>),
}

/// What a network of the zoo takes the shape of its input from.
#[derive(Clone)]
pub enum Samples<'a> {
    Of(&'a Dataset),
    /// A shape, or else the one that the network was designed for.
    Shaped(Option<Vec<usize>>),
}

impl Samples<'_> {
    pub fn dataset(&self) -> Option<&Dataset> {
        if let Self::Of(dataset) = self { Some(dataset) } else { None }
    }

    fn shape(&self) -> Option<Vec<usize>> {
        match self {
            Self::Of(dataset) => Some(dataset.sample_shape()),
            Self::Shaped(shape) => shape.clone(),
        }
    }
}

impl ModelSource {
    /// What a run names. An ONNX file gets the run's loss.
    pub fn of(run: &Run) -> Result<Self> {
        if !Model::is_onnx(run.graph()) {
            return Self::open(run.graph());
        }
        import::onnx(run.graph().as_ref(), None, None, run.loss)
            .map(|model| Self::File(model.into()))
    }

    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        let unknown = match zoo::find(name) {
            Ok(network) => return Ok(Self::Zoo(network)),
            Err(error) => error,
        };
        match files::find(path).map_err(|error| error.within(name))? {
            None if path.extension().is_none() && !files::is_remote(path) => {
                Err(unknown.followed_by(", and no file has that name"))
            }
            Some(found) if found.is_folder => {
                Self::open(&path.join("model.purine").to_string_lossy())
            }
            _ if path.extension().is_some_and(|extension| extension == "safetensors") => {
                Err(Error::input(format_args!(
                    "{name} has only weights. Name their network first, and give it with --weights"
                )))
            }
            _ => Model::load(path).map(|model| Self::File(model.into())),
        }
    }

    /// The data that the flags name, or else the built-in sample.
    pub fn data(&self, run: &Run, job: &Job) -> Result<Data> {
        let paths: Vec<_> = run.data.iter().chain(&run.val_data).map(PathBuf::as_path).collect();
        let notice = |text: &str| log::say(&format!("note: {text}"));
        job.open_data(&paths, run.cluster.data_on.is_some(), notice, || self.open_data(run))
    }

    /// The flags' options. A trained model adds how its own table was read.
    fn options(&self, run: &Run) -> Result<DataOptions> {
        let mut options = run.reading.options();
        let is_trained_on = !run.eval && !run.predict;
        let encoding = match (self, &run.weights) {
            (_, Some(path)) if !is_trained_on => Weights::load(path)?.encoding,
            (Self::File(model), None) => model.encoding.clone(),
            _ => None,
        };
        let Some(encoding) = encoding else { return Ok(options) };
        if run.predict {
            options.label_column.get_or_insert("none".into());
        }
        Ok(options.for_encoding(&encoding))
    }

    fn open_data(&self, run: &Run) -> Result<Data> {
        let options = self.options(run)?;
        let mut data = match &run.data {
            Some(path) => Data::open_with(path, &options)?,
            None if run.val_data.is_some() && run.eval => Data::sample()?,
            None => {
                let sample = Data::sample()?;
                let elements = |shape: Vec<usize>| shape.iter().product::<usize>();
                if let Self::File(model) = self
                    && model.input_shape().ok().map(elements)
                        != Some(elements(sample.train.sample_shape()))
                {
                    return Err(Error::input(format_args!("{} needs --data", run.graph())));
                }
                log::say(
                    "No --data: using the built-in sample of Fashion-MNIST (6,000 + 1,000 images)",
                );
                sample
            }
        };
        if run.plain {
            data.train = data.train.unstandardised();
        }
        if let Some(path) = &run.val_data {
            let options = options.like(&data.train);
            let Data { train, validation, .. } = Data::open_with(path, &options)?;
            data = data.with_validation(validation.unwrap_or(train));
        }
        let shown = data.validation.as_ref().filter(|_| run.eval).unwrap_or(&data.train);
        let size = match (run.reading.image_size, self) {
            (Some(size), Self::File(model))
                if model.input_shape().is_ok_and(|shape| shape.get(1..) != Some(&size)) =>
            {
                return Err(Error::input(
                    "a graph file has its own size of input, so --image-size cannot change it",
                ));
            }
            (None, Self::Zoo(zoo::Network { input_shape: [_, size @ ..], .. }))
                if shown.are_photos() =>
            {
                Some(*size)
            }
            (size, _) => size,
        };
        if let Some([height, width]) = size {
            data = data.resized(height, width)?;
        }
        run.val_split.map_or(Ok(data.clone()), |fraction| data.split(fraction))
    }

    /// A network of the zoo gets the sizes, the loss and the recipe that a table asks for, or any
    /// other data's sizes with `--loss`. All ranks call this together.
    pub fn suited(self, run: &Run, job: &Job, data: &Data) -> Result<Self> {
        let loss = run.loss.or(run.num_classes.map(|_| Loss::CrossEntropy));
        let design = job.broadcast(|| self.design(run, data, loss))?;
        let model = match (&self, design) {
            (Self::File(_), _) if run.loss.is_some() && !Model::is_onnx(run.graph()) => {
                Err(Error::input("a graph file has its own loss, so --loss cannot change it"))
            }
            (Self::Zoo(network), Some(design)) => design.model(network, loss).map(|mut model| {
                if run.plain {
                    model.recipe = network.recipe();
                }
                Some(model)
            }),
            (Self::Zoo(network), None) if loss.is_some_and(|loss| loss != Loss::CrossEntropy) => {
                Model::zoo_for_data(network.name, data, loss).map(Some)
            }
            _ => Ok(None),
        };
        Ok(job.agree(model)?.map_or(self, |model| Self::File(model.into())))
    }

    fn design(&self, run: &Run, data: &Data, loss: Option<Loss>) -> Result<Option<TableDesign>> {
        let Self::Zoo(network) = self else { return Ok(None) };
        if !data.train.is_table() {
            return Ok(None);
        }
        let is_trained_on = !run.eval && !run.predict;
        let design = match &run.weights {
            Some(path) if !is_trained_on => TableDesign::of_weights(network, &Weights::load(path)?),
            None if run.predict && !data.train.has_targets() => None,
            _ => TableDesign::of(data, loss)?.map(|design| design.with_classes(run.num_classes)),
        };
        if let Some(design) = design.filter(|_| is_trained_on && !run.plain && !run.resume) {
            log::say(&format!("note: {}", design.describe(loss)));
        }
        Ok(design)
    }

    /// The model, with the flags' weights and hardware. A network of the zoo takes `samples` and
    /// `classes` if they are given; a file has its own. All ranks call this together.
    pub fn model(
        self,
        run: &Run,
        job: &Job,
        samples: Samples,
        classes: Option<usize>,
    ) -> Result<Model> {
        let mut model = job.build_model(samples.dataset(), |sizes| match sizes {
            None => self.local_model(run, run.weights.as_deref(), samples.clone(), classes),
            Some(sizes) => {
                let samples = Samples::Shaped(sizes.input_shape.or(samples.shape()));
                self.build(run, None, &samples, classes.or(sizes.classes))
            }
        })?;
        model.parallel = run.cluster.parallel(job)?;
        run.gpus.apply(&mut model, job, run.cluster.requires_nccl())?;
        Ok(model)
    }

    /// The model for this process alone.
    pub fn local_model(
        self,
        run: &Run,
        weights: Option<&Path>,
        samples: Samples,
        classes: Option<usize>,
    ) -> Result<Model> {
        let weights = weights.map(Weights::load).transpose()?;
        if weights.as_ref().is_some_and(Weights::is_snapshot) && !run.images.gives_a_mean() {
            log::say(
                "note: a snapshot expects the mean that it was trained with. Give it with --mean-file",
            );
        }
        let from_the_zoo = matches!(self, Self::Zoo(_));
        let mut model = self.build(run, weights.as_ref(), &samples, classes)?;
        if let Some(dataset) = samples.dataset().filter(|_| from_the_zoo && !run.plain) {
            model.suit_photos(dataset);
        }
        let train = samples.dataset().filter(|_| !run.eval && !run.predict);
        run.images.prepare(&mut model, train, &run.reading.options()).map(|()| model)
    }

    fn build(
        self,
        run: &Run,
        weights: Option<&Weights>,
        samples: &Samples,
        classes: Option<usize>,
    ) -> Result<Model> {
        let (mut model, fresh) = match (self, weights) {
            (Self::Zoo(network), weights) => {
                let shape = samples.shape().unwrap_or(network.input_shape.into());
                match weights {
                    Some(weights) => Model::pretrained_for(
                        &network,
                        &shape,
                        samples.dataset(),
                        classes,
                        weights,
                    )?,
                    None => (
                        Model::zoo(network.name, &shape, classes.unwrap_or(network.classes))?,
                        Vec::new(),
                    ),
                }
            }
            (Self::File(mut model), Some(weights)) => {
                model.load_weights(weights).map(|fresh| (*model, fresh))?
            }
            (Self::File(model), None) => (*model, Vec::new()),
        };
        if !fresh.is_empty() {
            log::say(&format!(
                "note: the weights are for another number of classes, so {} start afresh",
                fresh.join(" and ")
            ));
        }
        if run.plain {
            (model.normalization, model.recipe.normalize) = (None, false);
        }
        run.threads.map_or(Ok(()), |threads| model.set_threads(threads))?;
        if !run.devices.is_empty() {
            model.set_devices(&run.devices)?;
        }
        Ok(model)
    }
}
