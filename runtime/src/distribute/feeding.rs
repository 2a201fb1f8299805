//! Lets rank 0 load the samples of ranks that have no data, and send them through the graph.

use purine_compile::message::{Channel, receive, send};
use purine_core::{Graph, Place, Rank, Result, Rewriter, Site};
use purine_data::{Data, Outline};

use super::Placement;
use crate::{Job, load::Load};

impl Job {
    /// Opens the data on rank 0 alone. The other ranks get a stand-in with its sizes and classes, and
    /// a model that trains or is measured on that gets its samples from rank 0, step by step.
    pub fn data_on_rank_0(&self, open: impl FnOnce() -> Result<Data>) -> Result<Data> {
        let mut opened = None;
        let (train, validation): (Outline, Option<Outline>) = self.broadcast(|| {
            let data = opened.insert(open()?);
            Ok((
                data.train.outline()?,
                data.validation.as_ref().map(|set| set.outline()).transpose()?,
            ))
        })?;
        let Some(data) = opened else {
            let data = Data::from(train.stand_in()?);
            return validation
                .into_iter()
                .try_fold(data, |data, set| Ok(data.with_validation(set.stand_in()?)));
        };
        Ok(data)
    }
}

/// For this rank's part, `local`, of the step `unsplit`: receives in place of each load if this
/// rank has no data, and on rank 0 the loads and sends that match them.
pub fn feed_replicas(unsplit: &Graph, local: Graph, placement: &Placement) -> Result<Graph> {
    let me = placement.job.me();
    let route = |peer, part: usize, load: &Load| {
        load.number(part).map(|number| Channel::Samples.route(peer, number, number))
    };
    if placement.fed.contains(&me) {
        let (parts, mut rewriter) = (placement.parts(me), Rewriter::new(&local)?);
        for op in local.ops() {
            let node = &local[op];
            let Some(load) = node.op.downcast::<Load>() else {
                rewriter.keep(op)?;
                continue;
            };
            let part = parts.iter().take_while(|part| part.share != node.site.share).count();
            let ty = local[node.outputs[0]].ty.clone();
            let arrived = receive(&mut rewriter.new, ty, route(Rank(0), part, load)?, &node.site)?;
            rewriter.map(node.outputs[0], arrived);
        }
        return rewriter.finish();
    }
    let mut local = local;
    let host = Place::from(placement.home_of(me)).host();
    for &rank in placement.fed.iter().filter(|_| me == Rank(0)) {
        let stage = placement.mesh.stage_of(rank);
        for (index, part) in placement.parts(rank).iter().enumerate() {
            let nodes = unsplit.ops().map(|op| &unsplit[op]);
            for node in nodes.filter(|node| node.site.place.rank == stage) {
                let Some(load) = node.op.downcast::<Load>() else { continue };
                let cursor =
                    local.find(unsplit.label(node.inputs[0])).expect("rank 0 has the cursor");
                let site = Site { share: part.share, ..node.site.on(host) };
                let loaded = load.wire(&mut local, cursor, &site)?;
                send(&mut local, loaded, None, route(rank, index, load)?)?;
            }
        }
    }
    Ok(local)
}
