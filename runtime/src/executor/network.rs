//! The network's lane: a message lends the node's own memory to the transport until it is done.

use std::ops::Range;

use purine_compile::message::{Direction, Message, Route};
use purine_net::{Incoming, Outgoing, Tag};

use super::Ticket;
use crate::{Job, job::from_net};

pub fn post(job: &Job, message: &Message, ticket: Ticket) {
    let route = message.route;
    let step = ticket.step();
    let ready = route.channel.is_paced().then(|| Tag(route.ready_tag(step)));
    match &message.direction {
        Direction::Send { bytes } => {
            let bytes = bytes.clone().unwrap_or(0..ticket.input(0).len());
            let parcel = Parcel { ticket, bytes };
            match ready {
                Some(ready) => {
                    let waiting = Waiting { job: job.clone(), route, parcel, signal: [0] };
                    job.receive(route.peer, ready, Box::new(waiting));
                }
                None => parcel.send(job, route),
            }
        }
        Direction::Receive { .. } => {
            job.receive(route.peer, Tag(route.tag(step)), Box::new(ticket));
            if let Some(ready) = ready {
                job.send(route.peer, ready, 0, Box::new(Ready));
            }
        }
    }
}

/// A receiver's signal that it has room for a paced message.
struct Ready;

impl Outgoing for Ready {
    fn bytes(&self) -> &[u8] {
        &[1]
    }

    // If it fails, so does the receive that it stands for.
    fn done(self: Box<Self>, _: purine_net::Result<()>) {}
}

/// A paced message, until that signal comes.
struct Waiting {
    job: Job,
    route: Route,
    parcel: Parcel,
    signal: [u8; 1],
}

impl Incoming for Waiting {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.signal
    }

    fn done(self: Box<Self>, result: purine_net::Result<()>) {
        match result {
            Ok(()) => self.parcel.send(&self.job, self.route),
            Err(error) => self.parcel.ticket.complete(Err(from_net(error))),
        }
    }
}

struct Parcel {
    ticket: Ticket,
    bytes: Range<usize>,
}

impl Parcel {
    fn send(self, job: &Job, route: Route) {
        let step = self.ticket.step();
        job.send(route.peer, Tag(route.tag(step)), route.priority(step), Box::new(self));
    }
}

impl Outgoing for Parcel {
    fn bytes(&self) -> &[u8] {
        &self.ticket.input(0)[self.bytes.clone()]
    }

    fn done(self: Box<Self>, result: purine_net::Result<()>) {
        self.ticket.complete(result.map_err(from_net));
    }
}

impl Incoming for Ticket {
    fn bytes(&mut self) -> &mut [u8] {
        self.output(0)
    }

    fn done(self: Box<Self>, result: purine_net::Result<()>) {
        self.complete(result.map_err(from_net));
    }
}
