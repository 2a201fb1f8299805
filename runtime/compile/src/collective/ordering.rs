//! Draws a lowered collective out, so that its transfer overlaps with the ops that follow it.

use std::ops::Range;

use purine_core::{Graph, OpId, Result, Rewriter};

use crate::message::{Direction, Message};

/// Of the nodes in each of these ranges of indices, only the messages stay in their place, with the
/// sends first. What adds or joins the arrivals is put off until its result is read.
pub fn put_off_endings(graph: &Graph, collectives: &[Range<usize>]) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    let mut ops = graph.ops().peekable();
    for collective in collectives {
        while let Some(op) = ops.next_if(|op| op.index() < collective.start) {
            keep_after_inputs(graph, &mut rewriter, op)?;
        }
        let mut receives = Vec::new();
        while let Some(op) = ops.next_if(|op| op.index() < collective.end) {
            match graph[op].op.downcast::<Message>().map(|message| &message.direction) {
                Some(Direction::Send { .. }) => keep_after_inputs(graph, &mut rewriter, op)?,
                Some(Direction::Receive { .. }) => receives.push(op),
                None => {}
            }
        }
        receives.into_iter().try_for_each(|op| rewriter.keep(op))?;
    }
    ops.try_for_each(|op| keep_after_inputs(graph, &mut rewriter, op))?;
    rewriter.finish()
}

/// Carries an op over, after the producers of any inputs that have not been carried over yet.
pub fn keep_after_inputs(graph: &Graph, rewriter: &mut Rewriter, op: OpId) -> Result<()> {
    for &input in &graph[op].inputs {
        if let Some(producer) = graph[input].producer().filter(|_| rewriter.find(input).is_none()) {
            keep_after_inputs(graph, rewriter, producer)?;
        }
    }
    rewriter.keep(op)
}
