//! Runs a [`Loop`] with no compiler at hand, by interpreting it at two scales.
//!
//! The loop's [`space`] is cut into *tiles* that fit the first-level cache. Its [`dataflow`] says how
//! often each value changes, and the [`schedule`] makes a list of steps of it, each of which goes
//! through a whole tile. Most of the work is in one kind of step: a stretch of `f32` arithmetic, which
//! is interpreted a [`strip`] of eight vectors at a time, with its running value in registers. So it
//! streams through memory as a hand-fused kernel does. The other steps [`transfer`] elements that are
//! not dense, do [`typed`] arithmetic on other numbers, and [`fold`] rows and [`totals`]. A few [`known`]
//! stretches are compiled.

mod dataflow;
mod fold;
mod known;
mod run;
mod schedule;
mod space;
mod strip;
mod totals;
pub(crate) mod transfer;
pub(crate) mod typed;
mod uniform;
mod worker;

use purine_core::{
    BlobType, DType, Extent, Result, View, ensure,
    expr::{Node, NodeId, Number},
    primitive::{Call, Level, Loop},
};

use self::{dataflow::Dataflow, schedule::Schedule, space::Space, uniform::Uniforms};
use crate::Kernel;

/// Whether a loop runs in one pass, and stores each result just where it is known.
pub(crate) fn supports(body: &Loop) -> bool {
    if body.axes.is_empty() {
        return false;
    }
    let levels = body.levels();
    let last = body.axes.len() - 1;
    let suits = |&(id, ref view): &(NodeId, View)| {
        let repeats = |axis: usize| view.strides[axis] == Extent::ZERO;
        match body.program.nodes()[id] {
            Node::Reduce(_, bits, term) if body.is_total(id) => {
                let is_reduced = |axis: usize| bits >> axis & 1 == 1;
                let of_rows = levels[term] < Level::Element && space::has_short_rows(body);
                (0..last).all(|axis| is_reduced(axis) == repeats(axis))
                    && (is_reduced(last) == repeats(last) || repeats(last) && of_rows)
            }
            _ => !repeats(last) || levels[id] < Level::Element,
        }
    };
    body.is_one_pass() && body.stores.iter().all(suits)
}

/// How a loop reads or writes one blob.
struct Access {
    view: View,
    dtype: DType,
    /// For an input, the access of the output that holds its values.
    overwritten_by: Option<usize>,
}

/// All that is decided about a loop before it runs.
struct Plan {
    body: Loop,
    /// The inputs, then the outputs, and then the positions, which have no memory.
    accesses: Vec<Access>,
    space: Space,
    uniforms: Uniforms,
    flow: Dataflow,
    schedule: Schedule,
}

pub(crate) fn prepare(
    body: &Loop,
    outputs: &[BlobType],
    call: &Call,
    threads: usize,
) -> Result<Kernel> {
    let accesses = accesses(body, outputs, call)?;
    let space = Space::new(body, call.batch, threads);
    let flow = Dataflow::new(body, &accesses, &space);
    let schedule = Schedule::new(&flow, &accesses, &space, call.batch);
    let scratch = schedule.scratch_bytes().div_ceil(size_of::<f32>());
    let uniforms = Uniforms::new(body);
    let plan = Plan { body: body.clone(), accesses, space, uniforms, flow, schedule };
    Kernel::fallible(move |io| run::run(&plan, io))?.needing(scratch)
}

/// Also checks the types and the overwriting, on which the steps rely to stay within their memory.
fn accesses(body: &Loop, outputs: &[BlobType], call: &Call) -> Result<Vec<Access>> {
    let counts_agree = body.loads.len() == call.inputs.len()
        && body.loads.len() == call.overwritten_by.len()
        && body.stores.len() == outputs.len();
    ensure!(counts_agree, "a loop needs one view for each of its blobs");
    for (input, number) in body.program.operands() {
        let dtype = call.inputs[input].dtype;
        ensure!(number == Number::of(dtype), "a loop cannot read {dtype} as {number:?}");
    }
    let mut accesses = Vec::new();
    for (input, view) in body.loads.iter().enumerate() {
        let dtype = call.inputs[input].dtype;
        let overwritten_by = call.overwritten_by[input];
        let in_step = |output: usize| {
            body.can_overwrite(input, output) && outputs[output].dtype.size() == dtype.size()
        };
        ensure!(overwritten_by.is_none_or(in_step), "a loop cannot overwrite its input {input}");
        let overwritten_by = overwritten_by.map(|output| body.loads.len() + output);
        accesses.push(Access { view: view.clone(), dtype, overwritten_by });
    }
    for ((id, view), &BlobType { dtype, .. }) in body.stores.iter().zip(outputs) {
        let number = body.program.number(*id);
        ensure!(number == Number::of(dtype), "a loop cannot store {number:?} as {dtype}");
        accesses.push(Access { view: view.clone(), dtype, overwritten_by: None });
    }
    for view in &body.positions {
        accesses.push(Access { view: view.clone(), dtype: DType::I64, overwritten_by: None });
    }
    let ranks_agree = accesses.iter().all(|access| access.view.strides.len() == body.axes.len());
    ensure!(ranks_agree, "a loop's views need one stride for each of its axes");
    Ok(accesses)
}

/// The bytes of a number in a buffer.
fn size_of_number(number: Number) -> usize {
    if number == Number::F32 { size_of::<f32>() } else { size_of::<f64>() }
}
