//! The commands of `purine`.

use std::path::{Path, PathBuf};

use clap::{Args, Parser};
use purine::{Error, Model, Result, zoo};

use crate::{
    args::{Rule, switch_rule},
    data,
    gpus::Precision,
    import, launch, log, print, sizes,
    source::ModelSource,
};

/// Starts jobs, and works with graph files and data sets. To train or run a graph, see purine-run.
#[derive(Parser)]
#[command(name = "purine", version, max_term_width = 100)]
pub enum Tool {
    /// Write a network of the zoo as a graph file, with its recipe
    Save {
        /// mlp, lenet, nin, googlenet, resnet18, resnet50, vit, unet or gpt
        zoo: String,
        /// The .purine file to write
        file: PathBuf,
        #[command(flatten)]
        sizes: Sizes,
    },
    /// Write an ONNX file, a checkpoint of MXNet, or what Gluon has exported, as a graph file
    Import(import::Import),
    /// Write what a graph predicts as an ONNX file
    Export {
        /// A .purine or .onnx file, or a network of the zoo
        graph: String,
        /// The .onnx file to write
        file: PathBuf,
        #[command(flatten)]
        sizes: Sizes,
    },
    /// Show a graph's layers, shapes, parameters, FLOPs and planned memory
    Inspect {
        /// A .purine or .onnx file, or a network of the zoo
        graph: String,
        /// Print the bi-graph for Graphviz instead
        #[arg(long)]
        dot: bool,
        /// Show the training step, with gradients and optimiser
        #[arg(long)]
        train: bool,
        /// The update rule of that step [default: the recipe's]
        #[arg(long, value_name = "NAME", requires = "train", ignore_case = true)]
        optimizer: Option<Rule>,
        /// Show rank 0's part of the training step among N replicas
        #[arg(long, value_name = "N", requires = "train")]
        ranks: Option<usize>,
        /// Plan that step to compute most activations again in the backward pass
        #[arg(long, requires = "train")]
        recompute: bool,
        /// Let those ranks shard the weights, as purine-run does with this option
        #[arg(long, requires = "ranks")]
        shard: bool,
        /// Show the graph after a pass: prune, collectives, simplify, fold, stage, copies, precision, decompose,
        /// lower, parts, duplicates, pack, derive, epilogues, recompute, fuse, rematerialise, group, detach,
        /// order, commit or streams
        #[arg(long, value_name = "PASS")]
        after: Option<String>,
        /// List what a step launches on a device that need not be present: cpu, or a GPU such as sm_90
        #[arg(long, value_name = "DEVICE")]
        target: Option<String>,
        /// What the target keeps activations as
        #[arg(long, value_name = "TYPE", default_value = "f32")]
        dtype: Precision,
        /// Print a step's launches, bytes moved, FLOPs and memory as JSON instead
        #[arg(long, conflicts_with_all = ["dot", "after"])]
        json: bool,
        /// Print the plan's nodes and edges as lines of JSON instead, for bench/simulation.py
        #[arg(long, hide = true, conflicts_with_all = ["dot", "after", "json", "target"])]
        nodes: bool,
        /// The batch to plan memory for [default: the recipe's]
        #[arg(long, value_name = "N")]
        batch_size: Option<std::num::NonZeroUsize>,
        /// The value of a size that varies, such as length=128. Repeat it for each [default: one that the graph takes]
        #[arg(long, value_name = "NAME=N", value_parser = sizes::parse)]
        size: Vec<sizes::Given>,
        #[command(flatten)]
        sizes: Sizes,
    },
    /// Look at, convert or download a data set
    #[command(subcommand)]
    Data(data::Command),
    /// Run a command as every rank of a job: here, over ssh or through mpirun
    Launch(launch::Options),
    /// Show what this machine or a cluster offers, and what is wrong with it
    Doctor(launch::doctor::Options),
    #[command(hide = true)]
    Agent(launch::hosts::Agent),
}

#[derive(Args)]
pub struct Sizes {
    /// The shape of a sample [default: the one that the network was designed for]
    #[arg(long, value_name = "C,H,W", value_delimiter = ',')]
    input_shape: Option<Vec<usize>>,
    /// The number of classes [default: the one that the network was designed for]
    #[arg(long, value_name = "N")]
    classes: Option<usize>,
}

impl Sizes {
    fn open(&self, graph: &str) -> Result<Model> {
        if Model::is_onnx(graph) {
            return import::onnx(graph.as_ref(), self.input_shape.as_deref(), self.classes, None);
        }
        self.model(ModelSource::open(graph)?)
    }

    fn model(&self, source: ModelSource) -> Result<Model> {
        match source {
            ModelSource::Zoo(network) => {
                let shape = self.input_shape.as_deref().unwrap_or(&network.input_shape);
                Model::zoo(network.name, shape, self.classes.unwrap_or(network.classes))
            }
            ModelSource::File(model) if self.input_shape.is_none() && self.classes.is_none() => {
                Ok(*model)
            }
            ModelSource::File(_) => {
                Err(Error::input("a graph file has its own input shape and classes"))
            }
        }
    }
}

impl Tool {
    /// Returns the exit status. `program` is the name that this process was started under.
    pub fn run(self, program: &Path) -> Result<u8> {
        let done = match self {
            Self::Launch(options) => return options.run(program),
            Self::Doctor(options) => return options.run(program),
            Self::Agent(agent) => return agent.run(),
            Self::Data(command) => command.run(),
            Self::Save { zoo, file, sizes } => {
                sizes.model(ModelSource::Zoo(zoo::find(&zoo)?))?.save(file)
            }
            Self::Import(import) => import.run(),
            Self::Export { file, .. } if !Model::is_onnx(&file) => {
                Err(Error::input(format_args!("{}: name a .onnx file to write", file.display())))
            }
            Self::Export { graph, file, sizes } => sizes.open(&graph)?.save(file),
            Self::Inspect {
                graph,
                dot,
                train,
                optimizer,
                ranks,
                recompute,
                shard,
                after,
                target,
                dtype,
                json,
                nodes,
                batch_size,
                size,
                sizes,
            } => {
                let mut model = sizes.open(&graph)?;
                model.recipe.batch_size = batch_size.map_or(model.recipe.batch_size, usize::from);
                model.parallel.recompute = recompute;
                model.parallel.shard = shard;
                optimizer.inspect(|&rule| switch_rule(&mut model.recipe.optimizer, rule));
                let step =
                    ranks.map_or_else(|| model.inspect(train), |n| model.inspect_replica(n))?;
                let (values, note) = sizes::complete(&model, &size)?;
                note.inspect(|note| log::say(note));
                let step = step.sizes(&values)?;
                let is_moved = target.is_some() || json || dtype != Precision::F32;
                let device = target.as_deref().unwrap_or("cpu");
                let step = if is_moved { step.target(device, dtype.into())? } else { step };
                let step = after.iter().try_fold(step, |step, pass| step.after(pass))?;
                print(&match (dot, json) {
                    (true, _) => step.dot(),
                    (_, true) => step.json()?,
                    _ if nodes => step.nodes()?,
                    _ if is_moved && after.is_none() => step.launches()?,
                    _ => step.table()?,
                })
            }
        };
        done.map(|()| 0)
    }
}
