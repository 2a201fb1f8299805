//! Messages from a rank to itself, as between a worker and the shards that it also serves.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Mutex, PoisonError},
};

use purine_net::{Error, Incoming, Outgoing, Tag};

#[derive(Default)]
pub struct Mailbox(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    by_tag: HashMap<Tag, Halves>,
    failure: Option<Error>,
}

/// Sends and receives that have not met yet. At least one of the two queues is empty.
#[derive(Default)]
struct Halves {
    sends: VecDeque<Box<dyn Outgoing>>,
    receives: VecDeque<Box<dyn Incoming>>,
}

impl Mailbox {
    pub fn send(&self, tag: Tag, message: Box<dyn Outgoing>) {
        self.post(tag, |halves| halves.sends.push_back(message));
    }

    pub fn receive(&self, tag: Tag, message: Box<dyn Incoming>) {
        self.post(tag, |halves| halves.receives.push_back(message));
    }

    fn post(&self, tag: Tag, add: impl FnOnce(&mut Halves)) {
        let mut waiting = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let failure = waiting.failure.clone();
        let halves = waiting.by_tag.entry(tag).or_default();
        add(halves);
        let met = !halves.sends.is_empty() && !halves.receives.is_empty();
        let pair = met.then(|| halves.sends.pop_front().zip(halves.receives.pop_front()));
        if halves.sends.is_empty() && halves.receives.is_empty() {
            waiting.by_tag.remove(&tag);
        }
        drop(waiting);
        if let Some((send, mut receive)) = pair.flatten() {
            let result = copy(send.bytes(), receive.bytes(), tag);
            send.done(result.clone());
            receive.done(result);
        }
        self.close(failure);
    }

    /// If there is a failure, completes every message with it, now and from now on.
    pub fn close(&self, failure: Option<Error>) {
        let Some(failure) = failure else { return };
        let mut waiting = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let failure = waiting.failure.get_or_insert(failure).clone();
        let abandoned = std::mem::take(&mut waiting.by_tag);
        drop(waiting);
        for Halves { sends, receives } in abandoned.into_values() {
            sends.into_iter().for_each(|send| send.done(Err(failure.clone())));
            receives.into_iter().for_each(|receive| receive.done(Err(failure.clone())));
        }
    }
}

fn copy(message: &[u8], room: &mut [u8], Tag(tag): Tag) -> Result<(), Error> {
    if message.len() != room.len() {
        return Err(Error::failed(format!(
            "a rank sent itself {} bytes with tag {tag}, where {} were expected",
            message.len(),
            room.len()
        )));
    }
    room.copy_from_slice(message);
    Ok(())
}
