//! The one list of passes. Each is a function of a graph and a target, and of nothing else.

mod derived;
mod duplicates;
mod epilogues;
mod fuse;
mod grouping;
mod packing;
mod parts;
mod recompute;
mod rematerialise;
mod staging;
mod streams;
mod updates;

use purine_core::{
    BlobId, Extent, Graph, OpId, Result, bail,
    passes::{insert_copies, prune},
    primitive::{Loop, Primitive},
};
use purine_ops::passes::{decompose, fold_batch_norms, lower, mix_precision, simplify};

use crate::{Target, collective};

/// One step from a graph of ops towards one that can be planned.
pub struct Pass {
    /// What `purine inspect --after` calls it.
    pub name: &'static str,
    /// Gives the next graph.
    pub run: fn(&Graph, &Target) -> Result<Graph>,
}

/// The passes in order.
pub const PASSES: [Pass; 22] = [
    Pass { name: "prune", run: |graph, _| settle(graph) },
    Pass {
        name: "collectives",
        run: |graph, _| collective::lower(&collective::spread(graph, |rank| rank)?),
    },
    Pass { name: "simplify", run: |graph, _| simplify(graph) },
    Pass { name: "fold", run: |graph, _| fold_batch_norms(graph) },
    Pass { name: "stage", run: |graph, _| staging::stage_on_host(graph) },
    Pass { name: "copies", run: |graph, _| insert_copies(graph) },
    Pass { name: "precision", run: |graph, to| mix_precision(graph, &|place| to.half_at(place)) },
    Pass { name: "decompose", run: |graph, _| prune(&decompose(graph)?) },
    Pass { name: "lower", run: |graph, to| lower(graph, &|place| to.half_at(place)) },
    Pass { name: "parts", run: |graph, _| parts::read_at_the_source(graph) },
    Pass { name: "duplicates", run: |graph, _| duplicates::merge(graph) },
    Pass { name: "pack", run: |graph, _| packing::pack_weights(graph) },
    Pass { name: "derive", run: derived::keep_between_steps },
    Pass { name: "epilogues", run: epilogues::attach },
    Pass { name: "recompute", run: |graph, _| recompute::cheap_values(graph) },
    Pass { name: "fuse", run: fuse::fuse_loops },
    Pass { name: "rematerialise", run: rematerialise::trade_time_for_memory },
    Pass { name: "group", run: grouping::group_updates },
    Pass { name: "detach", run: |graph, _| updates::detach_from_state(graph) },
    Pass { name: "order", run: |graph, _| updates::order(graph) },
    Pass { name: "commit", run: |graph, _| updates::commit(graph) },
    Pass { name: "streams", run: |graph, _| streams::assign(graph) },
];

/// Runs every pass. In the result, the op that makes a state's next value comes after all that read
/// the state, so the two can be one buffer.
pub fn compile(graph: &Graph, target: &Target) -> Result<Graph> {
    run(&PASSES, graph, target)
}

/// Runs the passes up to and with the one of this name.
pub fn compile_until(last: &str, graph: &Graph, target: &Target) -> Result<Graph> {
    // Layouts are chosen in lowering, and were a pass of their own in release 0.1.
    let last = if last == "layout" { "lower" } else { last };
    let Some(end) = PASSES.iter().position(|pass| pass.name == last) else {
        bail!("there is no pass `{last}`. They are {}", PASSES.map(|pass| pass.name).join(", "));
    };
    run(&PASSES[..=end], graph, target)
}

/// Runs some passes in turn.
pub fn run<'a>(
    passes: impl IntoIterator<Item = &'a Pass>,
    graph: &Graph,
    target: &Target,
) -> Result<Graph> {
    passes.into_iter().try_fold(graph.clone(), |graph, pass| (pass.run)(&graph, target))
}

/// Decides what the step does. An update that is left happens whatever later passes fold away.
fn settle(graph: &Graph) -> Result<Graph> {
    let mut graph = prune(graph)?;
    graph.require_updates();
    Ok(graph)
}

/// The loop that an op of a lowered graph is, if it is one.
fn loop_of(graph: &Graph, op: OpId) -> Option<&Loop> {
    graph[op].op.downcast::<Primitive>()?.as_loop()
}

fn elements(graph: &Graph, blob: BlobId) -> Extent {
    Extent::of(&graph[blob].ty.shape)
}
