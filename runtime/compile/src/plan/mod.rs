//! Turns a compiled graph into what the executor runs: kernels, addresses, edges and priorities.
//!
//! Every edge is a hazard on memory. `buffers` decides which blobs are one buffer, `packing`
//! packs the buffers into arenas, and `hazards` orders every two uses of the same bytes, within a
//! step and from one step to the next. So any order that respects the edges gives the same result.

mod buffers;
mod bursts;
mod chain;
mod hazards;
mod packing;
mod prepare;
mod sharded;
mod urgency;

use std::{ops::Range, sync::Arc};

use buffers::{Buffers, Life};
pub use bursts::{Burst, GpuLane, Launch, Order, Work};
use purine_core::{BlobId, Device, Dim, Graph, OpId, Place, Rank, Result, Share, bail, memory};
use purine_cpu::{Kernel, Priority};
use smallvec::SmallVec;

use crate::{Target, gpu, message::Message};

/// Every buffer starts on a cache line, which is also the widest vector.
pub const ALIGNMENT: usize = 64;

/// One step, ready to be given memory and run.
pub struct Plan {
    /// The compiled graph.
    pub graph: Graph,
    /// The largest batch.
    pub batch: usize,
    /// In an order in which they can run.
    pub nodes: Vec<Node>,
    /// The memory that operands refer to: first an arena for each device, then the states.
    pub regions: Vec<Region>,
    /// The CPU devices, whose lanes come first.
    pub lanes: usize,
    /// The threads that work for GPUs, whose lanes follow.
    pub gpu_lanes: Vec<GpuLane>,
    /// Whether bursts are replayed as CUDA graphs.
    pub replays: bool,
    /// The graph's inputs, in its order.
    pub feeds: Vec<Operand>,
    /// The graph's outputs, in its order.
    pub fetches: Vec<Operand>,
    /// The plan of the graph's prologue.
    pub prologue: Option<Arc<Plan>>,
}

/// A piece of memory.
pub enum Region {
    /// The blobs of one device.
    Arena {
        /// Its size.
        bytes: usize,
        /// The device that holds it.
        device: Device,
    },
    /// A state's memory in the store.
    State(BlobId),
}

/// An op with its addresses and its edges.
pub struct Node {
    /// Its op in the plan's graph.
    pub op: OpId,
    /// What it does.
    pub action: Action,
    /// The threads that run it.
    pub lane: usize,
    /// How soon it runs once it is ready.
    pub priority: Priority,
    /// Its samples.
    pub share: Share,
    /// For each input, the output that starts as it, if one does.
    pub overwritten_by: Vec<Option<usize>>,
    /// Where its inputs are.
    pub inputs: SmallVec<[Operand; 2]>,
    /// Where its outputs are.
    pub outputs: SmallVec<[Operand; 1]>,
    /// Where its kernel's scratch space is.
    pub scratch: Operand,
    /// Its order among the other nodes.
    pub edges: Edges,
}

/// What a node does once it is ready.
pub enum Action {
    /// Runs on a thread of its lane.
    Kernel(Kernel),
    /// Goes to the network's thread. Its lane only holds its memory.
    Message(Message),
    /// Runs on one of the threads that work for a GPU.
    Gpu(Order),
}

impl Action {
    fn scratch_bytes(&self) -> usize {
        match self {
            Self::Kernel(kernel) => kernel.scratch_bytes(),
            Self::Gpu(Order::Launch(launch)) => launch.kernel().map_or(0, |k| k.scratch_bytes()),
            Self::Message(_) | Self::Gpu(_) => 0,
        }
    }
}

/// The nodes that wait for a node, and how many it waits for.
#[derive(Clone, Default)]
pub struct Edges {
    /// Those that wait in its own step.
    pub same_step: SmallVec<[u32; 4]>,
    /// Those that wait in the next step.
    pub next_step: SmallVec<[u32; 4]>,
    /// How many it waits for in its own step.
    pub from_same_step: u32,
    /// How many it waits for in the step before.
    pub from_last_step: u32,
}

/// Where a blob is.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Operand {
    /// An index into the plan's regions.
    pub region: usize,
    /// In even and in odd steps.
    offsets: [usize; 2],
    /// The size for one sample, and the number of dimensions that grow with the batch.
    unit: usize,
    batch_dims: u32,
}

impl Operand {
    /// The bytes in a step with this many samples. A short batch uses the start of the buffer.
    pub fn range(&self, parity: usize, samples: usize) -> Range<usize> {
        self.offsets[parity]..self.offsets[parity] + self.unit * samples.pow(self.batch_dims)
    }

    /// Whether both start at the same byte in every step.
    pub fn same_buffer(&self, other: &Self) -> bool {
        (self.region, self.offsets) == (other.region, other.offsets)
    }
}

impl Plan {
    /// Plans a graph that has been through [`compile`](crate::compile), for up to `batch` samples.
    pub fn new(graph: Graph, batch: usize, target: &Target) -> Result<Self> {
        let devices = devices(&graph)?;
        let cpus = devices.partition_point(|&device| !gpu::is_gpu(device));
        let lane = |place: Place| devices.partition_point(|&device| device < place.device);
        let mut buffers = Buffers::of_blobs(&graph, batch, lane)?;
        let ops: Vec<OpId> = graph.ops().collect();
        let threads = target.threads_each(cpus);
        let prepare = |op| prepare::action(&graph, op, &buffers, batch, threads, target);
        let actions = prepare::all(&ops, gpu::uses_gpus(&graph), prepare)?;
        for (position, (&op, (action, _))) in ops.iter().zip(&actions).enumerate() {
            let site = &graph[op].site;
            let life = if site.urgent { Life::Private } else { Life::Shared };
            buffers.add_scratch(position, action.scratch_bytes(), lane(site.place), life)?;
        }

        let (offsets, arenas) = packing::pack(&buffers, devices.len());
        let mut regions: Vec<_> = arenas
            .into_iter()
            .zip(&devices)
            .map(|(bytes, &device)| Region::Arena { bytes, device })
            .collect();
        let mut addresses = Vec::new();
        for (buffer, &offset) in buffers.all.iter().zip(&offsets) {
            let (region, odd) = match buffer.life {
                Life::State(blob) => {
                    regions.push(Region::State(blob));
                    (regions.len() - 1, 0)
                }
                Life::Alternating => (buffer.lane, offset + buffer.bytes),
                Life::Shared | Life::Private => (buffer.lane, offset),
            };
            addresses.push(Operand { region, offsets: [offset, odd], unit: 0, batch_dims: 0 });
        }
        let operand = |blob: BlobId| {
            let ty = &graph[blob].ty;
            let batch_dims =
                ty.shape.iter().filter(|dim| matches!(dim, Dim::Batch(_))).count() as u32;
            Ok(Operand { unit: ty.bytes(1)?, batch_dims, ..addresses[buffers.of(blob)] })
        };

        let edges = hazards::edges(&graph, &buffers, &offsets);
        let priorities = urgency::priorities(&graph);
        let nodes = graph.ops().zip(actions).zip(edges).enumerate().map(
            |(position, ((op, (action, overwritten_by)), edges))| {
                let (node, scratch) =
                    (&graph[op], buffers.scratch[position].map(|buffer| addresses[buffer]));
                Ok(Node {
                    op,
                    lane: lane(node.site.place),
                    priority: priorities[op.index()],
                    share: node.site.share,
                    overwritten_by,
                    inputs: node.inputs.iter().copied().map(operand).collect::<Result<_>>()?,
                    outputs: node.outputs.iter().copied().map(operand).collect::<Result<_>>()?,
                    scratch: Operand {
                        unit: action.scratch_bytes(),
                        ..scratch.unwrap_or_default()
                    },
                    action,
                    edges,
                })
            },
        );
        let mut nodes = nodes.collect::<Result<Vec<_>>>()?;
        urgency::keep_sums_in_order(&graph, &mut nodes);
        chain::chain_collectives(&graph, &mut nodes)?;
        let (nodes, gpu_lanes) = bursts::gather(nodes, cpus);
        let feeds = graph.inputs().map(|(_, blob)| operand(blob)).collect::<Result<_>>()?;
        let fetches =
            graph.outputs().iter().map(|&(_, blob)| operand(blob)).collect::<Result<_>>()?;
        let plan_of = |graph: &Graph| Self::new(graph.clone(), 0, target).map(Arc::new);
        let prologue = graph.prologue.as_deref().map(plan_of).transpose()?;
        let replays = target.gpu.graphs;
        Ok(Self {
            graph,
            batch,
            nodes,
            regions,
            lanes: cpus,
            gpu_lanes,
            replays,
            feeds,
            fetches,
            prologue,
        })
    }

    /// The number of ops, of which a burst has many.
    pub fn ops(&self) -> usize {
        self.nodes.iter().map(|node| node.burst().map_or(1, |burst| burst.members.len())).sum()
    }

    /// The device that holds a region.
    pub fn device_of(&self, region: &Region) -> Device {
        match *region {
            Region::Arena { device, .. } => device,
            Region::State(blob) => self.graph[blob].place.device,
        }
    }

    /// The bytes of the arenas, and of the state.
    pub fn memory(&self) -> [usize; 2] {
        self.regions.iter().fold([0; 2], |[arenas, state], region| match *region {
            Region::Arena { bytes, .. } => [arenas.saturating_add(bytes), state],
            Region::State(blob) => {
                [arenas, state.saturating_add(self.graph[blob].ty.bytes(0).unwrap_or(0))]
            }
        })
    }

    /// Fails if the plan cannot fit in the host's memory, which also has a copy of the GPUs' state.
    pub fn check_memory(&self) -> Result<()> {
        let on_gpus = self.regions.iter().map(|region| match *region {
            Region::Arena { bytes, device: Device::Gpu(_) } => bytes,
            _ => 0,
        });
        let [arenas, state] = self.memory();
        let arenas = on_gpus.fold(arenas, usize::saturating_sub);
        memory::check(
            arenas.saturating_add(state),
            format_args!("a step with a batch of {}", self.batch),
        )
    }
}

/// The bytes that a device would need for the blobs and the state of a compiled graph.
pub(crate) fn blob_memory(graph: &Graph, batch: usize, device: Device) -> Result<usize> {
    let buffers = Buffers::of_blobs(graph, batch, |place| usize::from(place.device == device))?;
    let (_, arenas) = packing::pack(&buffers, 2);
    let states = buffers
        .all
        .iter()
        .filter(|buffer| buffer.lane == 1 && matches!(buffer.life, Life::State(_)));
    let mut bytes = states.map(|state| state.bytes).fold(arenas[1], usize::saturating_add);
    if let Some(prologue) = &graph.prologue {
        for (state, blob) in prologue.states() {
            if prologue[blob].place.device == device && graph.find(&state.name).is_none() {
                bytes = bytes.saturating_add(prologue[blob].ty.bytes(0)?);
            }
        }
    }
    Ok(bytes)
}

/// The devices that the graph uses, in order. The first is a CPU.
fn devices(graph: &Graph) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for blob in graph.blobs() {
        match graph[blob].place {
            Place { rank: Rank(0), device } => devices.push(device),
            place => bail!("{}: there is no {place} in this process", graph.label(blob)),
        }
    }
    devices.extend(devices.iter().all(|&device| gpu::is_gpu(device)).then(Device::default));
    devices.sort();
    devices.dedup();
    Ok(devices)
}
