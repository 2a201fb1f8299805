//! Lets a fuzzer be the one worker of a shard service.

use std::sync::mpsc::channel;

use purine_compile::collective::codec::message_type;
use purine_core::{Error, Result, file::Tensors};
use purine_net::Tag;

use super::{
    Letter, Service,
    request::{Order, Question, REQUEST, Request, room},
};
use crate::Job;

/// A worker may rightly ask for shards that are far beyond a fuzzer's cap on memory.
const MAX_PIECE: usize = 1 << 12;

impl Job {
    /// Has a service in this process take requests, given as JSON, and zeros for each push that they
    /// announce. An error is a right answer, and a panic is not.
    #[doc(hidden)]
    pub fn serve_requests(json: &[u8]) -> Result<()> {
        let job = &Self::default().with_mailbox();
        let (inbox, arrivals) = channel();
        let mut service = Service::open(job, inbox)?;
        for request in serde_json::Deserializer::from_slice(json).into_iter() {
            let request: Request = request.map_err(Error::input)?;
            if is_too_large(&request) {
                return Ok(());
            }
            job.send_note(job.me(), REQUEST, &request, Tensors::new())?;
            send_pushes(&service, &request)?;
            for arrival in arrivals.try_iter() {
                let (worker, kind, message) = arrival?;
                service.take(worker, kind, message)?;
            }
        }
        Ok(())
    }
}

fn is_too_large(request: &Request) -> bool {
    let Request::Table(_, Order::Ask(Question::Add { shards, .. })) = request else { return false };
    let mut pieces = shards.iter().flat_map(|(_, portion)| &portion.0);
    pieces.any(|piece| piece.check().is_ok() && piece.range.len() > MAX_PIECE)
}

fn send_pushes(service: &Service, request: &Request) -> Result<()> {
    let Request::Table(table, Order::Exchange(exchange)) = request else { return Ok(()) };
    for announced in &exchange.moves {
        let shard = service.tables.get(table).and_then(|table| table.shards.get(&announced.shard));
        if let Some((shard, tag)) = shard.zip(announced.push) {
            let zeros = room(&message_type(exchange.turn.code, shard.portion.len()))?;
            service.job.send(service.job.me(), Tag(tag), 0, Letter::of(zeros));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::job::VERSION;

    /// Adds a shard of these pieces, and pulls it with this tag.
    fn add_and_pull(pieces: Value, tag: u64) -> Result<()> {
        let terms = json!({"synchronous": false});
        let add = json!({"version": VERSION, "terms": terms, "shards": [[0, pieces]]});
        let moves = json!([{"shard": 0, "pull": [tag, 0]}]);
        let pull = json!({"turn": {"is_empty": false}, "moves": moves});
        let requests = [json!({"Ask": {"Add": add}}), json!({"Exchange": pull})];
        let requests = requests.map(|order| json!({"Table": [0, order]}).to_string());
        Job::serve_requests(requests.concat().as_bytes())
    }

    fn piece(start: usize, end: usize) -> Value {
        json!([{"stored": "w[]", "whole": "w", "dims": [2, 3], "range": {"start": start, "end": end}}])
    }

    #[test]
    fn a_shard_that_is_empty_or_outside_its_tensor_is_not_added() {
        assert_eq!(add_and_pull(piece(1, 6), 1), Ok(()));
        for pieces in [json!([]), piece(1, 7), piece(5, 2)] {
            let error = add_and_pull(pieces, 1).unwrap_err();
            assert_eq!(error.cause(), "the workers disagree about the shards");
        }
    }

    #[test]
    fn a_message_to_the_rank_itself_must_have_the_expected_length() {
        let error = add_and_pull(piece(1, 6), REQUEST.0).unwrap_err();
        assert!(error.cause().contains("20 bytes") && error.cause().contains("16"), "{error}");
    }
}
