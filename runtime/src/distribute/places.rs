//! Model parallelism: putting layers on places, and cutting one rank's part out of the whole graph.

use std::collections::HashMap;

use purine_compile::{
    collective::spread,
    message::{Channel, receive, send},
};
use purine_core::{
    BlobId, Context, Graph, Origin, Place, Rank, Result, Rewriter, Update, bail, ensure,
    passes::relocate,
};
use purine_ops::pattern::covers;

use super::mesh::Mesh;
use crate::Job;

pub fn check_rank(place: Place, job: &Job) -> Result<()> {
    match job.size() {
        size if (place.rank.0 as usize) < size => Ok(()),
        1 => bail!("there is no {place}: this is one process. Start several, as with mpirun -n"),
        size => bail!("there is no {place}: the job has ranks 0 to {}", size - 1),
    }
}

/// The number of ranks up to the last that has a layer of the graph. The job must have them all.
pub fn stages_of(graph: &Graph, job: &Job) -> Result<usize> {
    let mut last = Rank(0);
    for blob in graph.blobs() {
        check_rank(graph[blob].place, job).within(graph.label(blob))?;
        last = last.max(graph[blob].place.rank);
    }
    Ok(last.0 as usize + 1)
}

/// Moves each layer that a pattern matches; the last match counts. Any other op follows its first
/// input if that has moved, and a parameter follows its first reader.
pub fn move_layers(graph: &Graph, places: &[(String, Place)]) -> Result<Graph> {
    let mut moved: HashMap<BlobId, Place> = HashMap::new();
    let mut used = vec![false; places.len()];
    for node in graph.ops().map(|op| &graph[op]) {
        let mut place = node.inputs.first().and_then(|input| moved.get(input)).copied();
        for (index, (pattern, _)) in places.iter().enumerate() {
            if covers(pattern, &node.site.path) {
                (place, used[index]) = (Some(places[index].1), true);
            }
        }
        let Some(place) = place else { continue };
        moved.extend(node.outputs.iter().map(|&output| (output, place)));
        for &state in node.inputs.iter().filter(|&&input| graph[input].state().is_some()) {
            if graph.consumers(state).min().is_some_and(|first| std::ptr::eq(&graph[first], node)) {
                moved.insert(state, place);
            }
        }
    }
    if let Some(idle) = used.iter().position(|used| !used) {
        bail!("`{}` matches no layer. `purine inspect` lists them", places[idle].0);
    }
    relocate(graph, |blob| moved.get(&blob).copied().unwrap_or(graph[blob].place))
}

/// The whole graph in this one process, whichever ranks it names.
pub fn on_one_rank(graph: &Graph) -> Result<Graph> {
    relocate(graph, |blob| graph[blob].place.device.into())
}

/// The ops, inputs, state and outputs of this rank's stage, as a graph of one process. Each edge to or
/// from another stage becomes a message, and a blob travels to each stage once.
pub fn localize(graph: &Graph, mesh: Mesh) -> Result<Graph> {
    let me = mesh.stage();
    let graph = &spread(graph, |stage| mesh.rank(mesh.replica(), stage))?;
    let mut cut = Cut { graph, mesh, me, rewriter: Rewriter::empty(graph), sent: HashMap::new() };
    for blob in graph.blobs() {
        let node = &graph[blob];
        let (new, ty, place) = (&mut cut.rewriter.new, node.ty.clone(), node.place.device.into());
        let source = match &node.origin {
            Origin::Input(name) if node.place.rank == cut.me => new.input(name, ty, place)?,
            Origin::State(state) if node.place.rank == cut.me => {
                new.state((**state).clone(), ty, place)?
            }
            _ => continue,
        };
        cut.rewriter.map(blob, source);
    }
    for op in graph.ops() {
        let site = &graph[op].site;
        graph[op].inputs.iter().try_for_each(|&input| cut.bring(input, site.place))?;
        if site.place.rank == cut.me {
            cut.rewriter.keep_at(
                op,
                &cut.rewriter.inputs(op),
                &site.on(site.place.device.into()),
            )?;
        }
    }
    for update in graph.updates() {
        cut.bring(update.next, graph[update.state].place)?;
    }

    let (mut rewriter, here) = (cut.rewriter, |blob: BlobId| graph[blob].place.rank == me);
    for (name, blob) in graph.outputs().iter().filter(|(_, blob)| here(*blob)) {
        rewriter.new.add_output(name, rewriter.get(*blob))?;
    }
    for update in graph.updates().iter().filter(|update| here(update.state)) {
        let (state, next) = (rewriter.get(update.state), rewriter.get(update.next));
        rewriter.new.add_update(Update { state, next, ..*update })?;
    }
    Ok(rewriter.new)
}

struct Cut<'a> {
    graph: &'a Graph,
    mesh: Mesh,
    /// This rank's stage.
    me: Rank,
    rewriter: Rewriter<'a>,
    /// The number of each message of the whole job, which every rank counts alike.
    sent: HashMap<(BlobId, Rank), usize>,
}

impl Cut<'_> {
    fn bring(&mut self, blob: BlobId, to: Place) -> Result<()> {
        let (from, number) = (self.graph[blob].place.rank, self.sent.len());
        if from == to.rank || self.sent.contains_key(&(blob, to.rank)) {
            return Ok(());
        }
        ensure!(number < Channel::CAPACITY, "too many edges cross ranks");
        self.sent.insert((blob, to.rank), number);
        let mesh = self.mesh;
        let route = |stage| Channel::Edge.route(mesh.rank(mesh.replica(), stage), number, number);
        if from == self.me {
            let local = self.rewriter.get(blob);
            send(&mut self.rewriter.new, local, None, route(to.rank))?;
        } else if to.rank == self.me {
            let (ty, site) = (self.graph[blob].ty.clone(), self.graph.site_of(blob));
            let site = site.on(to.device.into());
            let arrived = receive(&mut self.rewriter.new, ty, route(from), &site)?;
            self.rewriter.map(blob, arrived);
        }
        Ok(())
    }
}
