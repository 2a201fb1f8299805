//! Weights in and out of a model, by name.

use std::{borrow::Cow, path::Path, sync::OnceLock};

use purine_core::{Context, Result, bail, file::Tensors, memory};
use purine_data::{Dataset, Normalization, table::Encoding};
use purine_interchange::weights::{self, Weights, fitted};
use purine_ops::zoo;

use super::{Model, fits};

impl Model {
    /// A network of the zoo that starts from `weights`, and has their number of classes unless
    /// another is given. For published weights, it gets their normalisation and a fine-tuning rate.
    /// Also returns what [`load_weights`](Self::load_weights) does.
    pub fn pretrained(
        name: &str,
        input_shape: &[usize],
        classes: Option<usize>,
        weights: &Weights,
    ) -> Result<(Self, Vec<String>)> {
        let network = zoo::find(name)?;
        let with = |classes| Self::zoo(name, input_shape, classes);
        let own_classes = weights::snapshot_classes(weights, |classes| Ok(with(classes)?.graph))?;
        let named = with(own_classes.unwrap_or(network.classes))?.with_own_names(weights)?;
        // A snapshot fits only the network that has its own number of classes.
        let weights = if weights.is_snapshot() { &*named } else { weights };
        let head = named.tensors.get(&format!("{}.weight", network.classifier));
        let classes = classes.or(head.and_then(|head| head.dims().first().copied()));
        let mut model = with(classes.unwrap_or(network.classes))?;
        if let Some(rate) = network.fine_tuning_rate {
            model.recipe.optimizer.lr = rate;
            model.normalization = (input_shape.first() == Some(&3)).then(Normalization::imagenet);
        }
        let fresh = model.load_weights(weights)?;
        Ok((model, fresh))
    }

    /// As [`pretrained`](Self::pretrained), but if the weights do not fit `shape`, images that can
    /// be brought to any shape take the channels, or else the whole shape, of the network's design.
    #[doc(hidden)]
    pub fn pretrained_for(
        network: &zoo::Network,
        shape: &[usize],
        dataset: Option<&Dataset>,
        classes: Option<usize>,
        weights: &Weights,
    ) -> Result<(Self, Vec<String>)> {
        let with = |shape: &[usize]| Self::pretrained(network.name, shape, classes, weights);
        let others = [
            [&network.input_shape[..1], shape.get(1..).unwrap_or_default()].concat(),
            network.input_shape.into(),
        ];
        let mut others = others.iter().filter(|other| fits(dataset, other));
        with(shape).or_else(|error| others.find_map(|other| with(other).ok()).ok_or(error))
    }

    /// Every parameter and running statistic, with PyTorch's names and layouts. One that has an
    /// [alias](Self::alias) is there under each name.
    pub fn state_dict(&self) -> Result<Tensors> {
        Ok(self.with_aliases(self.own_weights()?))
    }

    fn own_weights(&self) -> Result<Tensors> {
        self.initialise(self.recipe.seed)?;
        self.store.get(|name| self.has_weight(name))
    }

    /// Gives its starting value to each weight that has none.
    pub(crate) fn initialise(&self, seed: u64) -> Result<()> {
        self.initialise_where(seed, |_| true)
    }

    /// As [`initialise`](Self::initialise), for the weights whose names pass the test.
    pub(crate) fn initialise_where(&self, seed: u64, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let lacks = |name: &str| self.has_weight(name) && !self.store.has(name) && wanted(name);
        let weights: Vec<_> = self.graph.states().filter(|(state, _)| lacks(&state.name)).collect();
        let sizes = weights.iter().filter_map(|&(_, blob)| self.graph[blob].ty.bytes(0).ok());
        memory::check(sizes.fold(0, usize::saturating_add), "the model")?;
        let outcomes: Vec<_> = weights.iter().map(|_| OnceLock::new()).collect();
        self.machine.cpus(1)?[0].pool.for_each(weights.len(), |index| {
            let (state, blob) = weights[index];
            outcomes[index]
                .get_or_init(|| self.store.bind(state, &self.graph[blob].ty, seed).map(drop));
        });
        outcomes.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    /// Sets every parameter and running statistic. On an error, none has changed.
    pub fn load_state_dict(&mut self, tensors: &Tensors) -> Result<()> {
        self.set_all_but(&self.without_aliases(tensors.clone())?, &[])
    }

    /// Sets those of the weights that are among `tensors`. Gives the names of the weights that are
    /// not, and those of the tensors that are no weights. It is an error if no name matches.
    pub fn load_matching(&mut self, tensors: &Tensors) -> Result<(Vec<String>, Vec<String>)> {
        let given = self.without_aliases(tensors.clone())?.into_iter();
        let (known, unknown): (Tensors, Tensors) =
            given.partition(|(name, _)| self.has_weight(name));
        let names = self.graph.states().map(|(state, _)| state.name.clone());
        let mut missing: Vec<_> =
            names.filter(|name| self.has_weight(name) && !known.contains_key(name)).collect();
        missing.sort();
        if let (Some(theirs), Some(ours)) = (unknown.keys().next(), missing.first())
            && known.is_empty()
        {
            bail!(
                "no name matches. These have names such as `{theirs}`, and the network's such as `{ours}`"
            );
        }
        self.store.set(&fitted(&self.graph, &known)?)?;
        Ok((missing, unknown.into_keys().collect()))
    }

    fn set_all_but(&mut self, tensors: &Tensors, fresh: &[String]) -> Result<()> {
        let names = self.graph.states().map(|(state, _)| &state.name);
        let missing: Vec<_> = names
            .filter(|&n| self.has_weight(n) && !tensors.contains_key(n) && !fresh.contains(n))
            .collect();
        if let [first, others @ ..] = &missing[..] {
            let others = if others.is_empty() {
                String::new()
            } else {
                format!(", as are {} more", others.len())
            };
            let stray = tensors.keys().find(|name| !self.has_weight(name));
            let stray = stray.map(|name| format!(". There is a `{name}`, which the network lacks"));
            bail!("`{first}` is missing{others}{}", stray.unwrap_or_default());
        }
        self.store.set(&fitted(&self.graph, tensors)?)
    }

    /// Starts from these weights. All must be there and fit, except that a classifier with another
    /// number of classes is left as it is; the names of its parameters are then returned.
    pub fn load_weights(&mut self, weights: &Weights) -> Result<Vec<String>> {
        let weights = self.with_own_names(weights)?.into_owned();
        let path = weights::path(&weights).to_owned();
        let classifier = self.classifier();
        let mut tensors = self.without_aliases(weights.tensors).within(&path)?;
        let other_classes = |name: &String| {
            let ours = self
                .graph
                .find(name)
                .map(|blob| self.graph[blob].ty.shape.dims(0))
                .unwrap_or_default();
            tensors.get(name).is_some_and(|theirs| {
                theirs.dims() != ours && theirs.dims().get(1..) == ours.get(1..)
            })
        };
        let fresh = if classifier.iter().all(other_classes) { classifier } else { Vec::new() };
        tensors.retain(|name, _| !fresh.contains(name));
        weights.encoding.iter().try_for_each(Encoding::check).within(&path)?;
        self.set_all_but(&tensors, &fresh).within(path)?;
        if weights.normalization.is_some() && fresh.is_empty() {
            // The file is Purine's, so it says how tables were given to these weights.
            self.set_encoding(weights.encoding);
            self.is_trained = true;
        }
        // A new classifier is for other targets.
        let targets = if fresh.is_empty() { self.targets() } else { Vec::new() };
        for (port, _) in self.inputs().into_iter().chain(targets) {
            if let Some(preprocessing) = weights.preprocessing.get(&port) {
                self.preprocessing.insert(port, preprocessing.clone());
            }
        }
        if let Some(normalization) = &weights.normalization {
            (self.recipe.normalize, self.normalization) =
                (normalization.is_some(), normalization.clone());
        }
        Ok(fresh)
    }

    fn with_own_names<'a>(&self, weights: &'a Weights) -> Result<Cow<'a, Weights>> {
        let channels =
            if let Ok(&[channels, _, _]) = self.input_shape().as_deref() { channels } else { 1 };
        weights::named_for(weights, &self.graph, channels)
    }

    /// The parameters of the last layer before the output that has any.
    fn classifier(&self) -> Vec<String> {
        let mut blob = self.ports().output;
        while let Some(op) = blob.and_then(|blob| self.graph[blob].producer()) {
            let states =
                self.graph[op].inputs.iter().filter_map(|&input| self.graph[input].state());
            let names: Vec<_> =
                states.filter(|state| state.trainable).map(|state| state.name.clone()).collect();
            if !names.is_empty() {
                return names;
            }
            blob = self.graph[op].inputs.first().copied();
        }
        Vec::new()
    }

    /// Writes [`state_dict`](Self::state_dict) as safetensors, atomically. A weight with several
    /// names is written once, as PyTorch does it.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        weights::save(
            path.as_ref(),
            &self.own_weights()?,
            self.normalization.as_ref(),
            self.encoding.as_ref(),
            &self.preprocessing,
        )
    }
}
