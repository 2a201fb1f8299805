//! Turns a plan's GPU nodes into bursts: runs of launches on one stream, which are queued at once.
//!
//! A burst is done, to the executor, as soon as it is queued. The bursts after it are held back by
//! the stream's own order, or by its event if they are on another stream. Only a node on the host
//! needs it to have finished, and follows a node that awaits the event. So does the end of the step.

use std::collections::{BTreeSet, HashMap, HashSet};

use purine_core::{Device, OpId, Result, Share, structural::Copy};
use purine_cpu::Priority;
use purine_cuda::{self as cuda, Gpu, Math, Role};

use super::{Action, Edges, Node, Operand};
use crate::{collective::nccl::Nccl, gpu, kernel::Invocation};

/// A burst ends at an edge to or from another stream, so that the two overlap. But each burst has a
/// cost, so one with fewer launches than this goes on if it can.
const FEW: usize = 6;

/// What one op puts on a stream.
pub struct Launch {
    /// The GPU that does it.
    pub gpu: &'static Gpu,
    /// Which of its streams.
    pub role: Role,
    /// What is queued.
    pub work: Work,
}

/// The kinds of launch.
pub enum Work {
    /// A primitive.
    Kernel(cuda::Kernel),
    /// A copy from the host.
    Upload,
    /// A copy to the host.
    Download,
    /// A copy from this other GPU.
    Fetch(&'static Gpu),
    /// A collective with the GPUs of other ranks.
    Collective(Nccl),
}

/// A node's work for a GPU.
pub enum Order {
    /// Found only among the members of a burst.
    Launch(Launch),
    /// Queues some launches at once.
    Burst(Burst),
    /// Blocks until the burst that is this node has finished.
    Await(usize),
}

/// A run of launches on one stream.
pub struct Burst {
    /// Its nodes, in the order in which they are queued.
    pub members: Vec<Node>,
    /// For each member, the earlier ones that it must follow.
    pub follows: Vec<Vec<usize>>,
    /// The bursts on other streams that it waits for.
    pub waits: BTreeSet<Predecessor>,
    /// Whether anything waits for its event.
    pub signals: bool,
}

/// The start of an edge.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Predecessor {
    pub node: usize,
    pub last_step: bool,
}

/// A thread that works for the GPU of this index.
pub type GpuLane = (usize, Duty);

/// What a thread does for a GPU.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Duty {
    /// Queues its kernels and copies.
    Queue,
    /// Queues its collectives, which may have to wait until other ranks queue theirs.
    QueueCollectives,
    /// Waits for the events of one stream.
    Await(Role),
}

impl Launch {
    /// What an op launches, if a GPU has a part in it.
    pub(super) fn of(invocation: &Invocation, math: Math) -> Result<Option<Self>> {
        let graph = invocation.graph;
        let node = &graph[invocation.op];
        if let Some(launch) = node.op.downcast::<Nccl>() {
            let gpu = launch.communicator().gpu();
            let work = Work::Collective(launch.clone());
            return Ok(Some(Self { gpu, role: Role::Collective, work }));
        }
        let to = node.site.place.device;
        let from: Device =
            if node.op.is::<Copy>() { graph[node.inputs[0]].place.device } else { to };
        let (gpu, role, work) = match (gpu::of(from)?, gpu::of(to)?) {
            (None, None) => return Ok(None),
            (None, Some(gpu)) => (gpu, Role::Upload, Work::Upload),
            (Some(gpu), None) => (gpu, Role::Download, Work::Download),
            (Some(peer), Some(gpu)) if from != to => {
                gpu.connect(peer).and(peer.connect(gpu))?;
                (gpu, Role::Peer, Work::Fetch(peer))
            }
            (_, Some(gpu)) => {
                let role = if node.site.urgent { Role::Update } else { Role::Compute };
                (gpu, role, Work::Kernel(invocation.on_gpu(&cuda::Device { gpu, math })?))
            }
        };
        Ok(Some(Self { gpu, role, work }))
    }

    /// Its kernel, unless it is a copy or a collective.
    pub fn kernel(&self) -> Option<&cuda::Kernel> {
        if let Work::Kernel(kernel) = &self.work { Some(kernel) } else { None }
    }
}

impl Node {
    /// Its launch, if it is a member of a burst.
    pub fn launch(&self) -> Option<&Launch> {
        if let Action::Gpu(Order::Launch(launch)) = &self.action { Some(launch) } else { None }
    }

    /// Its burst, if it is one.
    pub fn burst(&self) -> Option<&Burst> {
        if let Action::Gpu(Order::Burst(burst)) = &self.action { Some(burst) } else { None }
    }

    fn stream(&self) -> Option<(usize, Role)> {
        self.launch().map(|launch| (launch.gpu.index(), launch.role))
    }
}

impl Burst {
    /// Each member with its launch.
    pub fn launches(&self) -> impl Iterator<Item = (&Node, &Launch)> {
        self.members.iter().filter_map(|member| Some((member, member.launch()?)))
    }

    /// Its first launch, which has the GPU and the stream of them all.
    pub fn head(&self) -> &Launch {
        self.launches().next().expect("a burst has members").1
    }
}

fn targets(node: &Node) -> impl Iterator<Item = (usize, bool)> + '_ {
    let same = node.edges.same_step.iter().map(|&to| (to as usize, false));
    same.chain(node.edges.next_step.iter().map(|&to| (to as usize, true)))
}

/// For each node, the first node of its burst. A node on the host is its own.
fn heads(nodes: &[Node]) -> Vec<usize> {
    let mut foreign = vec![Vec::new(); nodes.len()];
    for (from, node) in nodes.iter().enumerate() {
        for (to, last_step) in targets(node).filter(|&(to, _)| nodes[to].stream() != node.stream())
        {
            foreign[to].push(Predecessor { node: from, last_step });
        }
    }
    #[derive(Default)]
    struct Open {
        head: usize,
        len: usize,
        waits: HashSet<Predecessor>,
        awaited: bool,
    }
    let mut open: HashMap<_, Open> = HashMap::new();
    let head = |(position, node): (usize, &Node)| {
        let Some(stream) =
            node.stream().filter(|_| node.launch().and_then(Launch::kernel).is_some())
        else {
            return position;
        };
        let burst = open.entry(stream).or_default();
        // A burst waits only for what comes before its head, so no cycle can arise, nor across ranks.
        let too_late =
            foreign[position].iter().any(|from| !from.last_step && from.node > burst.head);
        let waits_anew = foreign[position].iter().any(|from| !burst.waits.contains(from));
        if burst.len == 0 || too_late || burst.len >= FEW && (burst.awaited || waits_anew) {
            *burst = Open { head: position, ..Open::default() };
        }
        burst.len += 1;
        burst.waits.extend(&foreign[position]);
        burst.awaited |= targets(node).any(|(to, _)| nodes[to].stream() != Some(stream));
        burst.head
    };
    nodes.iter().enumerate().map(head).collect()
}

/// The nodes with their launches in bursts, and the lanes after the first `cpus` that those need.
pub fn gather(nodes: Vec<Node>, cpus: usize) -> (Vec<Node>, Vec<GpuLane>) {
    let streams: Vec<_> = nodes.iter().map(Node::stream).collect();
    if streams.iter().all(Option::is_none) {
        return (nodes, Vec::new());
    }
    let heads = heads(&nodes);
    let old_edges =
        nodes.iter().enumerate().flat_map(|(from, node)| targets(node).map(move |to| (from, to)));
    let old_edges: Vec<_> = old_edges.collect();
    let (mut new, mut lanes): (Vec<Node>, Vec<GpuLane>) = Default::default();
    let mut order = |op: OpId, lane: GpuLane, order: Order| {
        lanes.extend((!lanes.contains(&lane)).then_some(lane));
        Node {
            op,
            action: Action::Gpu(order),
            lane: cpus + lanes.iter().take_while(|&&other| other != lane).count(),
            // With one priority, a stream's events are awaited in the order in which they come.
            priority: Priority::Normal,
            share: Share::ALL,
            overwritten_by: Vec::new(),
            inputs: Default::default(),
            outputs: Default::default(),
            scratch: Operand::default(),
            edges: Edges::default(),
        }
    };
    fn burst(node: &mut Node) -> &mut Burst {
        let Action::Gpu(Order::Burst(burst)) = &mut node.action else {
            unreachable!("it was made as one")
        };
        burst
    }

    // Each old node's new one, and its place among that one's members.
    let mut places: Vec<(usize, usize)> = Vec::new();
    for (position, mut node) in nodes.into_iter().enumerate() {
        node.edges = Edges::default();
        let index = if heads[position] == position { new.len() } else { places[heads[position]].0 };
        let Some((gpu, role)) = streams[position] else {
            places.push((index, 0));
            new.push(node);
            continue;
        };
        if index == new.len() {
            let (members, follows, waits, signals) = Default::default();
            let duty = if role == Role::Collective { Duty::QueueCollectives } else { Duty::Queue };
            new.push(order(
                node.op,
                (gpu, duty),
                Order::Burst(Burst { members, follows, waits, signals }),
            ));
        }
        let Burst { members, follows, .. } = burst(&mut new[index]);
        places.push((index, members.len()));
        members.push(node);
        follows.push(Vec::new());
    }

    let (mut edges, mut awaits) = (BTreeSet::new(), HashMap::new());
    let mut awaited = |new: &mut Vec<Node>, edges: &mut BTreeSet<_>, index: usize| {
        *awaits.entry(index).or_insert_with(|| {
            let (op, own) = (new[index].op, burst(&mut new[index]));
            own.signals = true;
            let lane = (own.head().gpu.index(), Duty::Await(own.head().role));
            edges.insert((index, false, new.len()));
            new.push(order(op, lane, Order::Await(index)));
            new.len() - 1
        })
    };
    for (from, (to, last_step)) in old_edges {
        let ((mut source, member), (target, follower)) = (places[from], places[to]);
        match (streams[from], streams[to]) {
            (Some(_), _) if source == target && !last_step => {
                burst(&mut new[target]).follows[follower].push(member);
                continue;
            }
            (Some(_), None) => source = awaited(&mut new, &mut edges, source),
            (Some(one), Some(other)) if one != other => {
                burst(&mut new[source]).signals = true;
                burst(&mut new[target]).waits.insert(Predecessor { node: source, last_step });
            }
            _ => {}
        }
        edges.insert((source, last_step, target));
    }
    for index in 0..new.len() {
        if new[index].burst().is_some()
            && edges.range((index, false, 0)..(index, true, 0)).next().is_none()
        {
            awaited(&mut new, &mut edges, index);
        }
    }
    for (from, last_step, to) in edges {
        let edges = &mut new[from].edges;
        if last_step { &mut edges.next_step } else { &mut edges.same_step }.push(to as u32);
        let edges = &mut new[to].edges;
        *if last_step { &mut edges.from_last_step } else { &mut edges.from_same_step } += 1;
    }
    (new, lanes)
}
