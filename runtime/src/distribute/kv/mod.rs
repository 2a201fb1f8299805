//! MXNet's key-value store, as a table in the shard services. Each key is cut into slices as a
//! parameter is, and a push or a pull is the same exchange that a training step makes.

mod saving;

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    sync::mpsc::{Receiver, RecvTimeoutError, channel},
    time::Duration,
};

use purine_compile::collective::codec::Code;
use purine_core::{Context, DType, Error, Rank, Result, Tensor, bail, ensure};
use purine_net::Tag;
use purine_ops::optim::Optimizer;

use super::{
    holdings::{Piece, floats},
    portion::Portion,
    service::{self, Letter, Move, Rule, Stall, Table, Terms, Turn, payload_tag},
    slices,
};
use crate::Job;

const ALONE: [&str; 3] = ["local", "device", "nccl"];
const SYNCHRONOUS: [&str; 4] = ["dist", "dist_sync", "dist_device_sync", "dist_sync_device"];
const ASYNCHRONOUS: [&str; 2] = ["dist_async", "dist_async_device"];
/// How long a pull waits before it asks whether it waits in vain.
const PATIENCE: Duration = Duration::from_secs(1);

/// Values that the workers of a job share, with the calls of MXNet's `KVStore`.
///
/// They are `f32`, and are kept by the job's servers, or by its workers if it has none. Every worker
/// must make the calls that are said to be *collective*, in the same order.
///
/// ```
/// use purine::{Job, KvStore, Tensor, optim::Optimizer};
///
/// let mut kv = KvStore::new("dist_sync", &Job::default())?;
/// kv.init(&[("w", &Tensor::scalar(1f32))])?;
/// kv.set_optimizer(&Optimizer::sgd(0.25), 1.0)?;
/// assert_eq!(kv.pushpull(&[("w", &Tensor::scalar(2f32))], 0)?, [Tensor::scalar(0.5f32)]);
/// # Ok::<(), purine::Error>(())
/// ```
pub struct KvStore {
    table: Table,
    kind: String,
    keys: BTreeMap<String, Key>,
    /// The keys that this worker has given to `init`. Until all have, they may not be rank 0's.
    named: HashSet<String>,
    shards: usize,
    payloads: u64,
    has_optimizer: bool,
    code: Option<Code>,
}

struct Key {
    dims: Vec<usize>,
    parts: Vec<Part>,
    pushes: u64,
    /// What two-bit coding still owes.
    residual: Vec<f32>,
}

#[derive(Clone)]
struct Part {
    owner: Rank,
    shard: usize,
    piece: Piece,
}

/// A pull that is under way: each part's values, with the index of its first.
type Pending = Receiver<Result<(usize, Tensor)>>;

impl KvStore {
    /// A store of one of MXNet's kinds. Collective.
    ///
    /// With `dist_sync`, an update waits for a push from every worker and takes their sum. With
    /// `dist_async`, each push is an update. `local`, `device` and `nccl` are for a job of one worker.
    pub fn new(kind: &str, job: &Job) -> Result<Self> {
        let (kind, job) = (kind.to_ascii_lowercase(), job.with_mailbox());
        let [alone, synchronous, asynchronous] =
            [&ALONE[..], &SYNCHRONOUS, &ASYNCHRONOUS].map(|names| names.contains(&&*kind));
        let check = || {
            ensure!(
                alone || synchronous || asynchronous,
                "there is no store `{kind}`. Use local, dist_sync or dist_async"
            );
            ensure!(
                !alone || job.size() == 1,
                "the store `{kind}` is for one worker, but the job has {}. Use dist_sync",
                job.size()
            );
            Ok(())
        };
        job.agree(check())?;
        let name = if asynchronous { ASYNCHRONOUS[0] } else { SYNCHRONOUS[1] };
        job.compare("the store", || Some(vec![name.into()]))?;
        let mut owners = job.server_ranks();
        if owners.is_empty() {
            job.together(|| service::start(&job))?;
            owners = job.ranks().collect();
        }
        let terms = Terms { synchronous: !asynchronous, ..Terms::default() };
        let (table, (keys, named)) = (Table::open(&job, owners, terms), Default::default());
        let (shards, payloads) = (0, 0);
        Ok(Self { table, kind, keys, named, shards, payloads, has_optimizer: false, code: None })
    }

    /// The name that it was made with, which MXNet calls its type.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// This worker's number, from 0.
    pub fn rank(&self) -> usize {
        self.table.job.rank()
    }

    /// The number of workers.
    pub fn num_workers(&self) -> usize {
        self.table.job.size()
    }

    /// Makes keys, once each, with rank 0's values. Collective, but keys are matched by name, so the
    /// workers may give them in any order.
    pub fn init(&mut self, entries: &[(&str, &Tensor)]) -> Result<()> {
        let job = self.table.job.clone();
        self.report_barrier()?;
        let values = job.agree(self.check_new(entries))?;
        let shapes: Vec<_> =
            entries.iter().map(|&(key, v)| (key.into(), v.dims().into())).collect();
        let all: Vec<Vec<(String, Vec<usize>)>> = job.all_gather(&shapes)?;
        let fresh: BTreeMap<_, _> = all[0].iter().cloned().collect();
        for (rank, (key, dims)) in (0..).zip(&all).flat_map(|(r, l)| l.iter().map(move |e| (r, e)))
        {
            let first = fresh.get(key).or(self.keys.get(key).map(|key| &key.dims));
            if let Some(first) = first.filter(|&first| first != dims) {
                let fault = format!("`{key}` is {dims:?} on rank {rank}, but {first:?} on rank 0");
                return Err(job.agreed(Error::input(fault)));
            }
        }
        self.named.extend(shapes.into_iter().map(|(key, _)| key));
        let parts: Vec<_> = all[0].iter().map(|(key, dims)| self.define(key, dims)).collect();
        job.together(|| job.broadcast(|| self.create(&parts, &values)))
    }

    fn check_new(&self, entries: &[(&str, &Tensor)]) -> Result<Vec<Tensor>> {
        let mut seen = HashSet::new();
        let check = |&(key, value): &(&str, &Tensor)| {
            let is_new = !self.named.contains(key) && seen.insert(key.to_owned());
            ensure!(is_new, "`{key}` has been initialised already");
            ensure!(!value.is_empty(), "`{key}` has no values");
            as_floats(value).within(format_args!("`{key}`"))
        };
        entries.iter().map(check).collect()
    }

    /// Cuts a key into parts, as every worker does alike.
    fn define(&mut self, key: &str, dims: &[usize]) -> Vec<Part> {
        let owners = &self.table.owners;
        let seats: Vec<_> = (0..owners.len() as u32).map(Rank).collect();
        // Each key begins with the next owner, or the first would get all the small ones.
        let part = |(slice, shard): (slices::Slice, usize)| Part {
            owner: owners[(slice.owner.0 as usize + self.keys.len()) % owners.len()],
            shard,
            piece: Piece::master(key, dims.into(), slice.pieces[0].1.clone()),
        };
        let slices = slices::cut(&[dims.iter().product()], &seats);
        let parts: Vec<_> = slices.into_iter().zip(self.shards..).map(part).collect();
        self.shards += parts.len();
        let entry =
            Key { dims: dims.into(), parts: parts.clone(), pushes: 0, residual: Vec::new() };
        self.keys.insert(key.into(), entry);
        parts
    }

    fn create(&self, parts: &[Vec<Part>], values: &[Tensor]) -> Result<()> {
        let shard = |part: &Part| (part.owner, (part.shard, Portion(vec![part.piece.clone()])));
        self.table.add(parts.iter().flatten().map(shard))?;
        parts.iter().zip(values).try_for_each(|(parts, value)| {
            let cut = parts.iter().map(|part| Ok((part.owner, part.piece.cut_from(value)?)));
            self.table.set(cut.collect::<Result<Vec<_>>>()?, &[])
        })
    }

    /// Sends values to their keys, without waiting. Those for one key are summed first. A higher
    /// priority goes first.
    ///
    /// With an optimiser they are gradients. Without one, the sum over the workers takes the place of
    /// the key's value.
    pub fn push(&mut self, entries: &[(&str, &Tensor)], priority: i32) -> Result<()> {
        ensure!(
            self.has_optimizer || self.table.terms.synchronous,
            "a push to a {} store needs an optimiser: call set_optimizer first",
            self.kind
        );
        self.table.job.failure().map_or(Ok(()), Err)?;
        let mut sums = BTreeMap::<&str, Tensor>::new();
        for &(key, value) in entries {
            let dims = &self.key(key)?.dims;
            ensure!(dims == value.dims(), "`{key}` is {dims:?}, not {:?}", value.dims());
            let value = as_floats(value).within(format_args!("`{key}`"))?;
            match sums.get_mut(key) {
                Some(sum) => floats(sum).iter_mut().zip(value.values()?).for_each(add),
                None => _ = sums.insert(key, value),
            }
        }
        let (mut moves, mut letters) = (Vec::new(), Vec::new());
        for (key, sum) in sums {
            let Some(Key { parts, pushes, residual, .. }) = self.keys.get_mut(key) else {
                continue;
            };
            *pushes += 1;
            for Part { owner, shard, piece: Piece { range, .. } } in parts.iter() {
                let letter = match self.code {
                    None => Box::new(Letter(sum.clone(), 4 * range.start..4 * range.end)),
                    Some(code) => {
                        let mut message = Tensor::zeros(DType::U8, &[code.bytes(range.len())])?;
                        residual.resize(sum.len(), 0.0);
                        let values = &sum.values()?[range.clone()];
                        code.encode(values, &mut residual[range.clone()], message.bytes_mut());
                        Letter::of(message)
                    }
                };
                self.payloads += 1;
                let tag = payload_tag(self.table.number, self.payloads, true);
                moves.push((*owner, Move { shard: *shard, push: Some(tag), pull: None }));
                letters.push((*owner, Tag(tag), letter));
            }
        }
        self.table.exchange(Turn { code: self.code, ..Turn::default() }, moves)?;
        for (owner, tag, letter) in letters {
            self.table.job.send(owner, tag, on_the_wire(priority), letter);
        }
        Ok(())
    }

    /// The values of keys, once all of this worker's pushes to them have counted.
    pub fn pull(&mut self, keys: &[&str], priority: i32) -> Result<Vec<Tensor>> {
        let parts = keys.iter().map(|key| Ok(self.key(key)?.parts.clone()));
        let (mut moves, mut pending) = (Vec::new(), Vec::new());
        for parts in parts.collect::<Result<Vec<_>>>()? {
            let (sender, arrivals) = channel();
            for Part { owner, shard, piece: Piece { range, .. } } in parts {
                self.payloads += 1;
                let (tag, sender) =
                    (payload_tag(self.table.number, self.payloads, false), sender.clone());
                let room = self.table.job.together(|| Tensor::zeros(DType::F32, &[range.len()]))?;
                self.table.job.expect(owner, Tag(tag), room, move |values| {
                    _ = sender.send(values.map(|values| (range.start, values)));
                });
                let pull = Some((tag, on_the_wire(priority)));
                moves.push((owner, Move { shard, push: None, pull }));
            }
            pending.push(arrivals);
        }
        self.table.exchange(Turn::default(), moves)?;
        keys.iter().zip(pending).map(|(key, pending)| self.collect(key, &pending)).collect()
    }

    fn collect(&self, key: &str, pending: &Pending) -> Result<Tensor> {
        let Key { dims, parts, .. } = self.key(key)?;
        let next = || match pending.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) => {
                if self.table.terms.synchronous {
                    self.report(Some(key), 0)?;
                }
                pending.recv().map_err(Error::failed)?
            }
            arrival => arrival.map_err(Error::failed)?,
        };
        if parts.len() == 1 {
            return next()?.1.reshape(dims);
        }
        let mut whole = Tensor::zeros(DType::F32, dims)?;
        for _ in parts {
            let (start, values) = next()?;
            floats(&mut whole)[start..][..values.len()].copy_from_slice(values.values()?);
        }
        Ok(whole)
    }

    /// A [`push`](Self::push), and a [`pull`](Self::pull) with one result for each entry.
    pub fn pushpull(&mut self, entries: &[(&str, &Tensor)], priority: i32) -> Result<Vec<Tensor>> {
        self.push(entries, priority)?;
        self.pull(&entries.iter().map(|&(key, _)| key).collect::<Vec<_>>(), priority)
    }

    /// An [`init`](Self::init), and a [`pull`](Self::pull) that gives rank 0's values. Collective.
    pub fn broadcast(&mut self, entries: &[(&str, &Tensor)], priority: i32) -> Result<Vec<Tensor>> {
        self.init(entries)?;
        let pulled = self.pull(&entries.iter().map(|&(key, _)| key).collect::<Vec<_>>(), priority);
        // Or a fast worker's push could change what a slow one gets.
        self.table.job.agree(pulled)
    }

    /// From here on, pushes are gradients for rank 0's optimiser, which first multiplies them by
    /// `rescale_grad`. Its multipliers match keys, and its schedule counts each key's updates.
    /// Collective. Called again, as for a new rate, it keeps the optimiser's state.
    pub fn set_optimizer(&mut self, optimizer: &Optimizer, rescale_grad: f32) -> Result<()> {
        self.barrier()?;
        self.table.job.broadcast(|| {
            optimizer.check()?;
            ensure!(
                !optimizer.schedule.is_fed(),
                "a store takes no function as its schedule. Give it an optimiser for each new rate"
            );
            ensure!(rescale_grad.is_finite(), "rescale_grad must be finite, not {rescale_grad}");
            ensure!(
                optimizer.clip_norm.is_none() && optimizer.frozen.is_empty(),
                "a store updates each key that is pushed, by itself, so it can neither clip the \
                 norm of all gradients nor freeze any. Do that before pushing"
            );
            self.table.set_rule(&Rule { optimizer: optimizer.clone(), scale: rescale_grad })
        })?;
        self.has_optimizer = true;
        Ok(())
    }

    /// Sends each value of this worker's later pushes in two bits, as `threshold`, its negative or
    /// zero, and keeps the rest for the next push. `None` sends them whole.
    pub fn set_gradient_compression(&mut self, threshold: Option<f32>) -> Result<()> {
        let is_sound = threshold.is_none_or(|threshold| threshold > 0.0 && threshold.is_finite());
        ensure!(is_sound, "the threshold of 2-bit gradients must be positive");
        self.code = threshold.map(Code::TwoBit);
        Ok(())
    }

    /// Returns once every worker has called it, and all their pushes have arrived. Collective.
    pub fn barrier(&mut self) -> Result<()> {
        self.table.flush()?;
        self.report_barrier()?;
        self.table.job.agree(Ok(()))
    }

    fn report_barrier(&self) -> Result<()> {
        if self.table.terms.synchronous { self.report(None, 1) } else { Ok(()) }
    }

    /// Says that this worker is about to wait, in a pull or in `calls` more collective calls.
    fn report(&self, key: Option<&str>, calls: u64) -> Result<()> {
        let pushed = self.keys.iter().filter(|(_, key)| key.pushes > 0);
        let pushes = pushed.map(|(name, key)| (name.clone(), key.pushes)).collect();
        let calls = self.table.job.calls() + calls;
        self.table.report(Stall { key: key.map(String::from), pushes, calls })
    }

    fn key(&self, key: &str) -> Result<&Key> {
        match self.keys.get(key) {
            Some(found) => Ok(found),
            None if self.named.contains(key) => bail!("rank 0 has not initialised `{key}`"),
            None => bail!("the store has no key `{key}`: call init first"),
        }
    }
}

impl fmt::Debug for KvStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a {} store of {} keys, on {:?}", self.kind, self.keys.len(), self.table.job)
    }
}

fn add((sum, term): (&mut f32, &f32)) {
    *sum += term;
}

fn as_floats(value: &Tensor) -> Result<Tensor> {
    let floats = value.cast(DType::F32)?;
    let is_exact = value.dtype().is_float() || floats.iter().eq(value.iter());
    ensure!(is_exact, "the store holds f32, which would round these integers");
    Ok(floats)
}

/// On the wire the smallest priority goes first, and the lowest ones are for what is not bulk.
fn on_the_wire(priority: i32) -> u64 {
    (1u64 << 32).saturating_add_signed(-i64::from(priority))
}
