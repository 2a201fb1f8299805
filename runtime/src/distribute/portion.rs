//! An owner's exact copy of one slice, and the ops that update it. They are the same whether the
//! owner works within a training step or in the shard service.

use std::ops::Range;

use purine_compile::collective::{
    codec::{Code, encode},
    splice::{flatten, whole},
};
use purine_core::{BlobId, BlobType, Graph, Init, Result, Site, State, Update};
use purine_ops::optim::{Optimizer, STATE_PREFIX};
use serde::{Deserialize, Serialize};

use super::{holdings::Piece, slices::Slice};

/// The pieces of weights that make up a slice.
#[derive(Clone, Serialize, Deserialize)]
pub struct Portion(pub Vec<Piece>);

impl Piece {
    /// The owner's copy of a stretch of a weight.
    pub fn master(name: &str, dims: Vec<usize>, range: Range<usize>) -> Self {
        let stored = format!("{STATE_PREFIX}master.{name}[{range:?}]");
        Self { stored, whole: name.into(), dims, range }
    }

    fn site(&self, site: &Site) -> Site {
        Site { path: self.whole.as_str().into(), ..site.clone() }
    }
}

impl Portion {
    /// Of a slice of the parameters that have these names and types.
    pub fn of(slice: &Slice, parameters: &[(String, BlobType)]) -> Self {
        let piece = |(parameter, range): &(usize, Range<usize>)| {
            let (name, ty) = &parameters[*parameter];
            Piece::master(name, ty.shape.dims(0), range.clone())
        };
        Self(slice.pieces.iter().map(piece).collect())
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|piece| piece.range.len()).sum()
    }

    /// The state of each piece, which is added unless the graph has it.
    pub fn states(&self, graph: &mut Graph, site: &Site) -> Result<Vec<BlobId>> {
        let add = |piece: &Piece| {
            if let Some(state) = graph.find(&piece.stored) {
                return Ok(state);
            }
            let state = State { name: piece.stored.clone(), init: Init::ZEROS, trainable: false };
            graph.state(state, BlobType::f32([piece.range.len()]), site.place)
        };
        self.0.iter().map(add).collect()
    }

    /// The [`states`](Self::states), each with its part of the slice's gradient.
    pub fn pairs(
        &self,
        graph: &mut Graph,
        grad: BlobId,
        site: &Site,
    ) -> Result<Vec<(BlobId, BlobId)>> {
        let (states, site, mut end) = (self.states(graph, site)?, self.0[0].site(site), 0);
        let pair = |(state, Piece { range, .. }): (BlobId, &Piece)| {
            end += range.len();
            Ok((state, flatten(graph, &[(grad, end - range.len()..end)], &site)?))
        };
        states.into_iter().zip(&self.0).map(pair).collect()
    }

    /// Applies the optimiser to the [`pairs`](Self::pairs), and gives the pieces' next values. Notes
    /// in `held` what each state, the optimiser's too, is a piece of.
    pub fn update(
        &self,
        graph: &mut Graph,
        optimizer: &Optimizer,
        pairs: &[(BlobId, BlobId)],
        settings: [BlobId; 2],
        site: &Site,
        held: &mut Vec<Piece>,
    ) -> Result<Vec<BlobId>> {
        let mut weights = Vec::new();
        for (&pair, piece) in pairs.iter().zip(&self.0) {
            let suffix = format!("[{:?}]", piece.range);
            let label = format!("{}{suffix}", piece.whole);
            let updates =
                optimizer.wire_update(graph, &label, pair, settings, &piece.site(site))?;
            weights.push(updates[0].1);
            for (state, next) in updates {
                graph.add_update(Update { state, next, required: true })?;
                let mut piece = piece.clone();
                if state != pair.0 {
                    piece.stored = graph.label(state).into();
                    piece.whole = piece.stored[..piece.stored.len() - suffix.len()].into();
                }
                held.push(piece);
            }
        }
        Ok(weights)
    }

    /// Values of the pieces, as one vector.
    pub fn join(&self, graph: &mut Graph, values: &[BlobId], site: &Site) -> Result<BlobId> {
        let parts = values.iter().map(|&value| whole(graph, value)).collect::<Result<Vec<_>>>()?;
        flatten(graph, &parts, &self.0[0].site(site))
    }

    /// The message that takes values of the pieces back to a replica.
    pub fn pack(
        &self,
        graph: &mut Graph,
        values: &[BlobId],
        code: Option<Code>,
        site: &Site,
    ) -> Result<BlobId> {
        let values = self.join(graph, values, site)?;
        encode(graph, code, values, "", &self.0[0].site(site))
    }
}
