//! Describes a model for people: its layers and costs, or its graph at any stage of compilation.

use purine_compile::{Target, compile, cost::StepCost, passes::compile_until};
use purine_core::{
    DType, Device, Graph, Result, Sizes, Update, bail, dot, ensure, memory::describe,
    passes::relocate,
};
use purine_data::Dataset;
use purine_ops::{op::flops, passes::for_inference};

use super::{Model, training_graph};
use crate::{
    GpuOptions,
    distribute::{Placement, distribute, on_one_rank},
    executor::{at_sizes, usual_sizes},
    plan::Plan,
};

const MAX_RANKS: usize = 1 << 12;

/// A model's step, for looking at.
pub struct Inspection<'a> {
    model: &'a Model,
    graph: Graph,
    /// The graph before any pass, and the samples of a step on all ranks together.
    step: (Graph, usize),
    train: bool,
    target: Target,
    /// The device that the whole step has been moved to, if any.
    device: Option<Device>,
    /// The values that have been chosen for named sizes.
    sizes: Sizes,
}

impl Model {
    /// A value for each named size that the graph accepts, where no data gives one: that in `given`,
    /// or else a usual one.
    #[doc(hidden)]
    pub fn usual_sizes(&self, given: &Sizes) -> Result<Sizes> {
        let names = Vec::from_iter(self.graph.size_names());
        match given.keys().find(|name| !names.contains(name)) {
            Some(name) if names.is_empty() => {
                bail!("the graph has no size `{name}`. All its sizes but the batch are fixed")
            }
            Some(name) => bail!("the graph has no size `{name}`. It has {}", names.join(", ")),
            None if names.is_empty() => Ok(Sizes::new()),
            None => usual_sizes(&self.graph, &names, given),
        }
    }

    /// As [`synthetic_data`](Self::synthetic_data), with these values for some named sizes.
    pub fn synthetic_data_at(&self, batch_size: usize, sizes: &Sizes) -> Result<Dataset> {
        let mut fixed = self.share();
        fixed.graph = at_sizes(&self.graph, &self.usual_sizes(sizes)?)?;
        fixed.synthetic_data(batch_size)
    }

    /// The step of training if `train` is set, and otherwise that of inference.
    pub fn inspect(&self, train: bool) -> Result<Inspection<'_>> {
        let (mut graph, ports) = (self.graph.clone(), self.ports());
        if train {
            let mut optimizer = self.recipe.optimizer.clone();
            // No run is in view, and its length changes nothing but the rates.
            optimizer.schedule = optimizer.schedule.in_run(1, 1);
            for (state, next) in optimizer.wire_minimize(&mut graph, ports.loss()?)? {
                graph.add_update(Update { state, next, required: true })?;
            }
            graph.retain_outputs(|name| name != purine_ops::network::OUTPUT);
            graph = purine_core::passes::prune(&graph)?;
        } else {
            graph
                .retain_outputs(|name| name != purine_ops::network::LOSS || ports.output.is_none());
            graph = for_inference(&graph)?;
        }
        Ok(Inspection::new(self, graph, self.recipe.batch_size, train))
    }

    /// Rank 0's part of a training step among this many replicas, with its messages.
    pub fn inspect_replica(&self, ranks: usize) -> Result<Inspection<'_>> {
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            "there can be 1 to {MAX_RANKS} ranks, not {ranks}"
        );
        let mut optimizer = self.recipe.optimizer.clone();
        optimizer.schedule = optimizer.schedule.in_run(1, 1);
        let data = self.conform(&self.synthetic_data_at(1, &Sizes::new())?)?;
        let placement =
            Placement::imagined(self.placement_request(), self.recipe.batch_size, ranks)?;
        let (graph, _) = training_graph(self, &data, &self.recipe, &Default::default())?;
        let graph = distribute(&graph, Some(&optimizer), &placement)?.graph;
        Ok(Inspection::new(self, graph, placement.batch(), true))
    }
}

impl<'a> Inspection<'a> {
    fn new(model: &'a Model, graph: Graph, batch: usize, train: bool) -> Self {
        let step = (graph.clone(), batch);
        let target = Target { recompute: model.parallel.recompute, ..model.machine.target() };
        Self { model, graph, step, train, target, device: None, sizes: Sizes::new() }
    }

    /// Chooses the values of named sizes at which the step is compiled and counted. Any other gets a
    /// usual value, which the tables state.
    pub fn sizes(self, sizes: &Sizes) -> Result<Self> {
        Ok(Self { sizes: self.model.usual_sizes(sizes)?, ..self })
    }

    /// One of the step's graphs, with numbers for its named sizes.
    fn specialised(&self, graph: &Graph) -> Result<Graph> {
        let sizes = self.model.usual_sizes(&self.sizes)?;
        if sizes.is_empty() { Ok(graph.clone()) } else { at_sizes(graph, &sizes) }
    }

    /// `a batch of 32 and length = 128`.
    fn occasion(&self, batch: usize) -> Result<String> {
        let sizes = self.model.usual_sizes(&self.sizes)?;
        let values = sizes.iter().map(|(name, value)| format!(" and {name} = {value}"));
        Ok(format!("a batch of {batch}{}", values.collect::<String>()))
    }

    /// Moves the step to one device, which need not be present: `cpu`, or a GPU by its architecture,
    /// such as `sm_90`. Its activations are kept as `dtype`.
    pub fn target(mut self, name: &str, dtype: DType) -> Result<Self> {
        let device = match name.strip_prefix("sm_").map(str::parse::<u16>) {
            Some(Ok(..80)) if dtype == DType::BF16 => bail!("{name} is too old for bf16. Use f16"),
            Some(Ok(_)) => Device::Gpu(0),
            None if name == "cpu" => Device::default(),
            _ => bail!(
                "the target must be `cpu`, or a GPU's architecture such as `sm_90`, not `{name}`"
            ),
        };
        let suits_cpus = matches!(dtype, DType::F32 | DType::BF16);
        ensure!(name != "cpu" || suits_cpus, "CPUs compute in f32 or bf16, not in {dtype}");
        self.target.cpu_bf16 = dtype == DType::BF16;
        let mut options = GpuOptions::default();
        options.dtype = dtype;
        self.target.gpu = options.check()?;
        self.graph = relocate(&self.step.0, |_| device.into())?;
        self.step.0 = self.graph.clone();
        self.device = Some(device);
        Ok(self)
    }

    /// Moves on to the graph as it is after a pass, such as `lower` or `fuse`. The error for an
    /// unknown name lists them all.
    pub fn after(mut self, pass: &str) -> Result<Self> {
        self.graph = compile_until(pass, &self.specialised(&self.step.0)?, &self.target)?;
        Ok(self)
    }

    fn plan(&self, step: &Graph) -> Result<Plan> {
        Plan::new(compile(step, &self.target)?, self.step.1, &self.target)
    }

    fn cost(&self) -> Result<(Graph, StepCost)> {
        let (graph, batch) = &self.step;
        let compiled = compile(&on_one_rank(&self.specialised(graph)?)?, &self.target)?;
        let cost = StepCost::of(&compiled, *batch, self.device.unwrap_or_default())?;
        Ok((compiled, cost))
    }

    /// What one step asks of the device, as a JSON object: its `launches`, the `bytes_moved` by them,
    /// its `flops`, and the `memory` of its blobs and its state.
    pub fn json(&self) -> Result<String> {
        let (_, cost) = self.cost()?;
        let totals = serde_json::json!({
            "launches": cost.launches(),
            "bytes_moved": cost.bytes_moved(),
            "flops": cost.flops(),
            "memory": cost.memory,
        });
        Ok(format!("{totals}\n"))
    }

    /// A table of what one step launches on the device.
    pub fn launches(&self) -> Result<String> {
        let (graph, cost) = self.cost()?;
        let mut rows =
            vec![["layer", "primitive", "launches", "bytes moved", "FLOPs"].map(String::from)];
        for op in &cost.ops {
            let node = &graph[op.op];
            let steps = node.op.attributes()?.into_iter().map(|(step, _)| format!("+{step}"));
            let primitive = node.op.name().to_owned() + &steps.collect::<String>();
            let layer = node.site.path.escape_debug().to_string();
            rows.push([
                layer,
                primitive,
                grouped(op.launches),
                grouped(op.bytes_moved),
                scaled(op.flops),
            ]);
        }
        let [launches, bytes] = [cost.launches(), cost.bytes_moved()].map(grouped);
        rows.push(["total".into(), String::new(), launches, bytes, scaled(cost.flops())]);
        let memory = describe(cost.memory);
        Ok(format!(
            "{}\nBlobs and state with {}: {memory}\n",
            aligned(&rows, 2),
            self.occasion(self.step.1)?
        ))
    }

    /// The step's plan, for the project's own benchmarks.
    #[doc(hidden)]
    pub fn planned(&self) -> Result<Plan> {
        self.plan(&on_one_rank(&self.specialised(&self.step.0)?)?)
    }

    /// The nodes and edges of that plan, for the project's own simulation. The format may change.
    #[doc(hidden)]
    pub fn nodes(&self) -> Result<String> {
        super::nodes::json_lines(&self.planned()?)
    }

    /// The bi-graph, for Graphviz.
    pub fn dot(&self) -> String {
        dot::render(&self.graph)
    }

    /// A table of the ops with their shapes, parameters and arithmetic, and the memory that a step
    /// needs at the recipe's batch size.
    pub fn table(&self) -> Result<String> {
        let (graph, batch) = (&self.graph, self.model.recipe.batch_size);
        let mut rows =
            vec![["layer", "op", "output", "parameters", "FLOPs/sample"].map(String::from)];
        for (name, blob) in graph.inputs() {
            rows.push([
                name.into(),
                "input".into(),
                graph[blob].ty.to_string(),
                String::new(),
                String::new(),
            ]);
        }
        let mut counted = vec![false; graph.node_count()];
        let (mut all_parameters, mut all_flops) = (0, 0.0);
        let concrete = self.specialised(graph)?;
        for (op, concrete_op) in graph.ops().zip(concrete.ops()) {
            let node = &graph[op];
            let trainable = node
                .inputs
                .iter()
                .filter(|&&blob| graph[blob].state().is_some_and(|state| state.trainable));
            let new = trainable.filter(|blob| !std::mem::replace(&mut counted[blob.index()], true));
            let parameters =
                new.map(|&blob| graph[blob].ty.shape.elements(0)).sum::<Result<usize>>()?;
            let flops = flops(&concrete, concrete_op);
            (all_parameters, all_flops) = (all_parameters + parameters, all_flops + flops);
            let output =
                node.outputs.first().map(|&blob| graph[blob].ty.to_string()).unwrap_or_default();
            let layer = node.site.path.escape_debug().to_string();
            rows.push([layer, node.op.name().into(), output, grouped(parameters), scaled(flops)]);
        }
        rows.push([
            "total".into(),
            String::new(),
            String::new(),
            grouped(all_parameters),
            scaled(all_flops),
        ]);

        let text = aligned(&rows, 3);
        let step = on_one_rank(&self.specialised(&self.step.0)?)?;
        let [arenas, state] = match self.device {
            Some(Device::Gpu(_)) => return Ok(text),
            _ => self.plan(&step)?.memory().map(describe),
        };
        let occasion = self.occasion(batch)?;
        let purpose = if self.train { "training" } else { "inference" };
        Ok(text
            + &format!(
                "\nPlanned memory for {purpose} with {occasion}: {arenas} of blobs, {state} of state\n"
            ))
    }
}

/// Rows in columns, of which so many are aligned to the left and the others to the right.
fn aligned(rows: &[[String; 5]], left: usize) -> String {
    let width = |column: usize| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80)
    };
    let widths = [0, 1, 2, 3, 4].map(width);
    let cell = |(column, text): (usize, &String)| {
        let width = widths[column];
        if column < left { format!("{text:width$}") } else { format!("{text:>width$}") }
    };
    let line = |row: &[String; 5]| row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

/// `1,234,567`, and nothing for zero.
fn grouped(count: usize) -> String {
    match count {
        0 => String::new(),
        1..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

/// `1.2 M`, and nothing for zero.
fn scaled(count: f64) -> String {
    let unit = [(1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, " ")]
        .into_iter()
        .find(|&(size, _)| count >= size);
    unit.map(|(size, name)| format!("{:.1} {name}", count / size)).unwrap_or_default()
}
