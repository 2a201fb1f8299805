//! Gives each rank the first values of its slices, one tensor at a time.

use purine_compile::collective::splice::position;
use purine_core::{Graph, Init, Rank, Result, State, Tensor, ensure, file::Tensors, random::Key};
use purine_ops::optim::STATE_PREFIX;

use super::Shards;
use crate::{
    Job,
    distribute::holdings::{Piece, as_stored},
    store::Store,
};

impl Shards {
    /// Puts this rank's pieces of a model's weights into a store. They are those of the weights that
    /// rank 0 has in `from`, and any others are drawn from the seed. All ranks call this together.
    pub fn deal_weights(
        &self,
        job: &Job,
        graph: &Graph,
        [from, to]: [&Store; 2],
        seed: u64,
    ) -> Result<()> {
        let state = |name: &str| {
            let state = graph.find(name).and_then(|blob| graph[blob].state());
            state.expect("the shards are this model's")
        };
        let is_given = |name: &str| from.has(name) || matches!(state(name).init, Init::Values(_));
        let names = || self.weights.iter().map(|(name, _)| name);
        let given: Vec<bool> = job.broadcast(|| Ok(names().map(|it| is_given(it)).collect()))?;
        for (weight, (name, ty)) in self.weights.iter().enumerate().filter(|&(it, _)| given[it]) {
            let value = || from.value(name)?.map_or_else(|| state(name).first_value(ty, seed), Ok);
            to.set(&scatter(job, &self.pieces_of(weight), value)?)?;
        }
        for piece in self.own_pieces() {
            if self.find(&piece.whole).is_some_and(|weight| !given[weight]) {
                let values = draw(&piece, state(&piece.whole), seed)?;
                to.set(&[(piece.stored, values)].into())?;
            }
        }
        Ok(())
    }

    /// Replaces what rank 0's store has of the optimiser's state, as from a checkpoint, by each rank's
    /// pieces of it. All ranks call this together.
    pub fn deal_optimizer_state(&self, job: &Job, store: &Store) -> Result<()> {
        let weight_of = |name: &str| self.find(name.strip_prefix(STATE_PREFIX)?.split_once('.')?.1);
        for name in job.broadcast(|| Ok(store.names(|name| weight_of(name).is_some())))? {
            let of_weight = weight_of(&name).into_iter().flat_map(|weight| self.pieces_of(weight));
            let pieces: Vec<_> = of_weight.map(|(rank, piece)| (rank, piece.of(&name))).collect();
            let value = || Ok(store.value(&name)?.expect("rank 0 has listed it"));
            store.set(&scatter(job, &pieces, value)?)?;
            store.forget(|other| other == name);
        }
        Ok(())
    }
}

/// This rank's pieces of the tensor that `value` gives on rank 0.
fn scatter(
    job: &Job,
    pieces: &[(Rank, Piece)],
    value: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensors> {
    let checked = || {
        let tensor = value()?;
        let Piece { whole, dims, .. } = &pieces[0].1;
        ensure!(tensor.dims() == dims, "`{whole}` is {}, not {dims:?}", tensor.ty());
        tensor.values::<f32>()?;
        tensor.read(|_| as_stored(&tensor))
    };
    // Rank 0 also waits here until the others have put the tensor before this one away.
    let tensor = job.agree((job.rank() == 0).then(checked).transpose())?;
    job.scatter_tensors(|rank| {
        let tensor = tensor.as_ref().expect("only rank 0 is asked for the parts");
        let its = pieces.iter().filter(|(owner, _)| *owner == rank);
        tensor.read(|_| its.map(|(_, piece)| piece.cut_from(tensor)).collect())
    })
}

/// The elements that one process would draw for this stretch of the weight.
fn draw(piece: &Piece, state: &State, seed: u64) -> Result<Tensor> {
    let key = Key::new(seed).named(&state.name);
    let element = |index| state.init.draw(key, position(&piece.dims, index)) as f32;
    Tensor::new(&[piece.range.len()], piece.range.clone().map(element).collect())
}
