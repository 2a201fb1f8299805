//! The shard service: an owner that is no part of any step. It runs one small graph whenever a slice
//! is due for an update, in an order that no graph could fix beforehand.
//!
//! It is all that a server does. In a job without servers, each worker runs one on a thread, for
//! `dist_async` and the key-value store. It knows no model: workers keep [`Table`]s of shards in it,
//! and announce each payload, so no receive is left unmatched however many steps each takes.

mod fuzzing;
mod request;
mod shard;
mod stalls;
mod table;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc,
        mpsc::{Sender, channel},
    },
};

use purine_compile::collective::codec::message_type;
use purine_core::{Error, Rank, Result, Tensor, ensure, file::Tensors};
use purine_net::Tag;
use request::{Exchange, Lengths, Order, Question, REPLY, REQUEST, Request, room};
pub use request::{Letter, Move, Rule, SERIES_END, Terms, Turn, payload_tag};
use serde_json::{Value, json};
use shard::Shard;
pub use stalls::Stall;
use stalls::Stalls;
pub use table::Table;

use crate::{Job, job::VERSION, machine::Machine, store::Store};

impl Job {
    /// Does all that a process has to do that is no worker, and finishes the job.
    pub fn serve(&self) -> Result<()> {
        ensure!(!self.is_worker(), "a worker cannot serve the job");
        self.run_service(serve);
        self.finish()
    }

    /// Waits until every rank has called this, or until all know why the job has failed.
    pub fn finish(&self) -> Result<()> {
        self.leave_services(table::leave)?;
        self.disconnect()
    }
}

/// Makes this worker a service too, until the job ends. All workers call this together.
pub fn start(job: &Job) -> Result<()> {
    job.start_service(serve)
}

/// Serves until every worker has left.
fn serve(job: &Job) -> Result<()> {
    let (inbox, arrivals) = channel();
    let mut service = Service::open(job, inbox)?;
    while !service.lines.iter().all(|line| line.has_left) {
        let (worker, kind, message) = arrivals.recv().map_err(Error::failed)??;
        service.take(worker, kind, message)?;
    }
    Ok(())
}

struct Service<'a> {
    job: &'a Job,
    machine: Arc<Machine>,
    inbox: Sender<Result<(usize, Kind, Tensor)>>,
    lines: Vec<Line>,
    tables: HashMap<u64, Shards>,
}

/// What a message is.
enum Kind {
    Lengths,
    Request(Lengths),
    Push { table: u64, shard: usize, number: u64, turn: Turn },
}

/// Where things stand with one worker.
#[derive(Default)]
struct Line {
    /// Payloads that are on their way, and the request that waits for them.
    due: usize,
    deferred: Option<(Request, Tensors)>,
    has_left: bool,
}

/// This service's part of a table.
struct Shards {
    shards: BTreeMap<usize, Shard>,
    store: Arc<Store>,
    rule: Option<Rule>,
    /// By worker.
    resting: Vec<bool>,
    closed: usize,
    stalls: Stalls,
}

impl<'a> Service<'a> {
    /// Begins to listen to every worker. What they send goes to `inbox`.
    fn open(job: &'a Job, inbox: Sender<Result<(usize, Kind, Tensor)>>) -> Result<Self> {
        super::register_ops()?;
        let lines = job.ranks().map(|_| Line::default()).collect();
        let machine = Arc::new(Machine::new(1)?);
        let service = Self { job, machine, inbox, lines, tables: HashMap::new() };
        (0..job.size()).try_for_each(|worker| service.listen(worker))?;
        Ok(service)
    }

    fn expect(&self, worker: usize, tag: Tag, room: Tensor, kind: Kind) {
        let inbox = self.inbox.clone();
        self.job.expect(Rank(worker as u32), tag, room, move |message| {
            _ = inbox.send(message.map(|message| (worker, kind, message)));
        });
    }

    fn listen(&self, worker: usize) -> Result<()> {
        self.expect(worker, REQUEST, room(&Lengths::ty())?, Kind::Lengths);
        Ok(())
    }

    fn take(&mut self, worker: usize, kind: Kind, message: Tensor) -> Result<()> {
        match kind {
            Kind::Lengths => {
                let lengths = Lengths::read(&message)?;
                self.expect(worker, REQUEST, room(&lengths.body())?, Kind::Request(lengths));
            }
            Kind::Request(lengths) => match lengths.open(&message)? {
                (Request::Table(table, Order::Exchange(exchange)), _) => {
                    self.exchange(worker, table, exchange)?;
                    self.listen(worker)?;
                }
                other => self.lines[worker].deferred = Some(other),
            },
            Kind::Push { table, shard, number, turn } => {
                let job = self.job;
                let (shard, resting) = self.table(table).shard(shard)?;
                shard.arrive(worker, number, message, turn);
                shard.advance(job, resting)?;
                self.lines[worker].due -= 1;
            }
        }
        let Line { due, deferred, .. } = &mut self.lines[worker];
        match deferred.take_if(|_| *due == 0) {
            Some((Request::Table(table, order), tensors)) => {
                self.handle_order(worker, table, order, tensors)?;
                self.listen(worker)
            }
            Some((Request::Leave { calls }, _)) => {
                self.lines[worker].has_left = true;
                self.job.note_departure(worker, calls);
                self.tables.values_mut().try_for_each(|table| table.rest(worker, self.job))
            }
            None => Ok(()),
        }
    }

    /// A table is made by whichever worker mentions it first.
    fn table(&mut self, number: u64) -> &mut Shards {
        self.tables.entry(number).or_insert_with(|| Shards {
            shards: BTreeMap::new(),
            store: Arc::default(),
            rule: None,
            resting: self.lines.iter().map(|line| line.has_left).collect(),
            closed: 0,
            stalls: Stalls::default(),
        })
    }

    fn exchange(&mut self, worker: usize, table: u64, exchange: Exchange) -> Result<()> {
        let (job, Exchange { turn, moves }) = (self.job, exchange);
        for Move { shard: index, push, pull } in moves {
            let (shard, resting) = self.table(table).shard(index)?;
            let push = push.map(|tag| {
                let spare = shard.spare.pop_if(|_| turn.code.is_none());
                let ty = message_type(turn.code, shard.portion.len());
                (Tag(tag), shard.announce(worker), spare.map_or_else(|| room(&ty), Ok))
            });
            if let Some(pull) = pull {
                shard.pull(worker, pull);
                shard.advance(job, resting)?;
            }
            if let Some((tag, number, room)) = push {
                self.lines[worker].due += 1;
                self.expect(worker, tag, room?, Kind::Push { table, shard: index, number, turn });
            }
        }
        Ok(())
    }

    fn handle_order(
        &mut self,
        worker: usize,
        number: u64,
        order: Order,
        tensors: Tensors,
    ) -> Result<()> {
        let (job, machine) = (self.job, self.machine.clone());
        let table = self.table(number);
        match order {
            Order::Exchange(exchange) => self.exchange(worker, number, exchange),
            Order::Rest => table.rest(worker, job),
            Order::Close => {
                table.rest(worker, job)?;
                table.closed += 1;
                self.tables.retain(|_, table| table.closed < job.size());
                Ok(())
            }
            Order::Stalled(stall) => table.stalls.note(worker, stall),
            Order::Ask(question) => {
                let (reply, tensors) = match table.answer(question, tensors, &machine) {
                    Ok((reply, tensors)) => (Ok(reply), tensors),
                    Err(error) => (Err(error), Tensors::new()),
                };
                job.send_note(Rank(worker as u32), REPLY, &reply, tensors)
            }
        }
    }
}

impl Shards {
    fn shard(&mut self, number: usize) -> Result<(&mut Shard, &[bool])> {
        let unknown = || Error::failed("the workers disagree about the shards");
        Ok((self.shards.get_mut(&number).ok_or_else(unknown)?, &self.resting))
    }

    fn rest(&mut self, worker: usize, job: &Job) -> Result<()> {
        self.resting[worker] = true;
        self.shards.values_mut().try_for_each(|shard| shard.advance(job, &self.resting))
    }

    fn answer(
        &mut self,
        question: Question,
        tensors: Tensors,
        machine: &Arc<Machine>,
    ) -> Result<(Value, Tensors)> {
        match question {
            Question::Add { version, terms, shards } => {
                ensure!(
                    version == VERSION,
                    "it runs Purine {VERSION}, but rank 0 runs {version}. Give all the same version"
                );
                for (number, portion) in shards {
                    let workers = self.resting.len();
                    let mut shard = Shard::new(portion, terms, workers, machine, &self.store)?;
                    self.rule.iter().try_for_each(|rule| shard.set_rule(rule))?;
                    self.shards.insert(number, shard);
                }
            }
            Question::Rule(rule) => {
                self.shards.values_mut().try_for_each(|shard| shard.set_rule(&rule))?;
                self.rule = Some(rule);
            }
            Question::Pieces => {
                let pieces: Vec<_> = self.shards.values().flat_map(|shard| &shard.held).collect();
                return Ok((json!(pieces), Tensors::new()));
            }
            Question::Get(names) => {
                let names: HashSet<_> = names.into_iter().collect();
                let counts = self.shards.iter().map(|(number, shard)| (number, shard.updates));
                let tensors = self.store.get(|name| names.contains(name))?;
                return Ok((json!(counts.collect::<Vec<_>>()), tensors));
            }
            Question::Set(counts) => {
                self.store.set(&tensors)?;
                self.shards.values_mut().for_each(Shard::changed);
                for (number, updates) in counts {
                    self.shards.entry(number).and_modify(|shard| shard.updates = updates);
                }
            }
            Question::Flush => {}
        }
        Ok((Value::Null, Tensors::new()))
    }
}
