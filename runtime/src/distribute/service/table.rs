//! A worker's handle on a set of shards that are spread over the job's services.

use std::collections::BTreeMap;

use purine_core::{BlobType, Context, Error, Rank, Result, Tensor, file::Tensors};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    Stall,
    request::{Exchange, Move, Order, Question, REPLY, REQUEST, Request, Rule, Terms, Turn},
};
use crate::{
    Job,
    distribute::{holdings::Piece, portion::Portion},
    job::VERSION,
};

/// A table lasts until every worker has dropped its handle.
pub struct Table {
    pub job: Job,
    pub number: u64,
    pub owners: Vec<Rank>,
    pub terms: Terms,
}

/// Tells a service that this worker has made its last request.
pub fn leave(job: &Job, service: Rank) -> Result<()> {
    job.send_note(service, REQUEST, &Request::Leave { calls: job.calls() }, Tensors::new())
}

impl Table {
    /// All workers must open it between the same two collective calls, whose count names it.
    pub fn open(job: &Job, owners: Vec<Rank>, terms: Terms) -> Self {
        Self { job: job.clone(), number: job.calls(), owners, terms }
    }

    fn order(&self, owner: Rank, order: Order, tensors: Tensors) -> Result<()> {
        self.job.send_note(owner, REQUEST, &Request::Table(self.number, order), tensors)
    }

    /// Each owner's reply. They all work on their questions at once.
    fn ask<T: DeserializeOwned>(
        &self,
        questions: impl IntoIterator<Item = (Rank, Question, Tensors)>,
    ) -> Result<Vec<(T, Tensors)>> {
        let _turn = self.job.turn_to_ask();
        let send = |(owner, question, tensors)| {
            self.order(owner, Order::Ask(question), tensors).map(|()| owner)
        };
        let hear = |owner| Ok((owner, self.job.await_note::<Result<Value>>(owner, REPLY)?));
        // A reply that was left unread would be taken for the next one.
        let replies = self.job.together(|| {
            let asked = questions.into_iter().map(send).collect::<Result<Vec<_>>>()?;
            asked.into_iter().map(hear).collect::<Result<Vec<_>>>()
        })?;
        let read = |(owner, (reply, tensors)): (Rank, (Result<Value>, Tensors))| {
            let reply = reply.within(self.job.name(owner.0 as usize))?;
            Ok((serde_json::from_value(reply).map_err(Error::failed)?, tensors))
        };
        replies.into_iter().map(read).collect()
    }

    fn ask_all<T: DeserializeOwned>(&self, question: impl Fn() -> Question) -> Result<Vec<T>> {
        let replies =
            self.ask(self.owners.iter().map(|&owner| (owner, question(), Tensors::new())));
        Ok(replies?.into_iter().map(|(reply, _)| reply).collect())
    }

    /// Adds shards, each with its owner and number. One worker does this for all.
    pub fn add(&self, shards: impl IntoIterator<Item = (Rank, (usize, Portion))>) -> Result<()> {
        let question = |(owner, shards)| {
            let (version, terms) = (VERSION.into(), self.terms);
            (owner, Question::Add { version, terms, shards }, Tensors::new())
        };
        self.ask::<()>(by_owner(shards).into_iter().map(question)).map(drop)
    }

    pub fn set_rule(&self, rule: &Rule) -> Result<()> {
        self.ask_all::<()>(|| Question::Rule(rule.clone())).map(drop)
    }

    /// Returns once all of this worker's pushes have arrived.
    pub fn flush(&self) -> Result<()> {
        self.ask_all::<()>(|| Question::Flush).map(drop)
    }

    /// Every piece of state, with its owner.
    pub fn pieces(&self) -> Result<Vec<(Rank, Piece)>> {
        let lists = self.owners.iter().zip(self.ask_all::<Vec<Piece>>(|| Question::Pieces)?);
        let pieces = lists.flat_map(|(&owner, list)| list.into_iter().map(move |p| (owner, p)));
        pieces.map(|(owner, piece)| piece.check().map(|()| (owner, piece))).collect()
    }

    /// Sets pieces by their stored names, and the counts of some shards' updates.
    pub fn set(
        &self,
        values: impl IntoIterator<Item = (Rank, (String, Tensor))>,
        counts: &[(usize, u64)],
    ) -> Result<()> {
        let mut values = by_owner(values);
        if !counts.is_empty() {
            self.owners.iter().for_each(|&owner| _ = values.entry(owner).or_default());
        }
        let question = |(owner, values): (Rank, Vec<_>)| {
            (owner, Question::Set(counts.into()), values.into_iter().collect())
        };
        self.ask::<()>(values.into_iter().map(question)).map(drop)
    }

    /// The pieces of the tensors whose names pass the test, and each shard's count of updates.
    pub fn get(&self, wanted: impl Fn(&str) -> bool) -> Result<Contents> {
        let mut pieces = self.pieces()?;
        pieces.retain(|(_, piece)| wanted(&piece.whole));
        let question = |&owner: &Rank| {
            let own = pieces.iter().filter(|(rank, _)| *rank == owner);
            let names = own.map(|(_, piece)| piece.stored.clone()).collect();
            (owner, Question::Get(names), Tensors::new())
        };
        let (mut values, mut updates) = (Tensors::new(), BTreeMap::new());
        for (counts, tensors) in self.ask::<Vec<(usize, u64)>>(self.owners.iter().map(question))? {
            values.extend(tensors);
            updates.extend(counts);
        }
        let paired = |(_, piece): (Rank, Piece)| values.remove(&piece.stored).map(|v| (piece, v));
        let pieces: Vec<_> = pieces.into_iter().filter_map(paired).collect();
        for (piece, value) in &pieces {
            value
                .ty()
                .expect("a piece", &BlobType::f32([piece.range.len()]))
                .within(&piece.whole)?;
        }
        Ok(Contents { pieces, updates })
    }

    /// Announces payloads to their owners. The caller sends and receives them.
    pub fn exchange(
        &self,
        turn: Turn,
        moves: impl IntoIterator<Item = (Rank, Move)>,
    ) -> Result<()> {
        by_owner(moves).into_iter().try_for_each(|(owner, moves)| {
            self.order(owner, Order::Exchange(Exchange { turn, moves }), Tensors::new())
        })
    }

    /// Says that this worker will push no more.
    pub fn rest(&self) -> Result<()> {
        self.owners.iter().try_for_each(|&owner| self.order(owner, Order::Rest, Tensors::new()))
    }

    /// Says what this worker waits for. The job fails if that can never come.
    pub fn report(&self, stall: Stall) -> Result<()> {
        self.order(self.owners[0], Order::Stalled(stall), Tensors::new())
    }
}

pub struct Contents {
    pub pieces: Vec<(Piece, Tensor)>,
    /// By the shard's number.
    pub updates: BTreeMap<usize, u64>,
}

impl Drop for Table {
    fn drop(&mut self) {
        self.owners.iter().for_each(|&owner| _ = self.order(owner, Order::Close, Tensors::new()));
    }
}

fn by_owner<T>(items: impl IntoIterator<Item = (Rank, T)>) -> BTreeMap<Rank, Vec<T>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    items.into_iter().for_each(|(owner, item)| groups.entry(owner).or_default().push(item));
    groups
}
