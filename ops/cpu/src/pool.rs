//! One set of threads for two kinds of parallelism: whole tasks from priority queues, and the chunks
//! of a loop that a running task has opened to helpers.

use std::{
    any::Any,
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, PoisonError, atomic::Ordering::*},
    time::{Duration, Instant},
};

use crossbeam::utils::CachePadded;

use crate::threads::{
    self, AtomicBool, AtomicUsize, Backoff, Condvar, Mutex, MutexGuard, SPIN, SegQueue, fence,
};

/// Something with numbered tasks.
pub trait Work: Send + Sync {
    /// Runs one of them. It must not panic.
    fn run(self: Arc<Self>, task: usize);
}

/// Which tasks go first. Within one priority, the oldest does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Short work that another device waits for. It runs even between the chunks of a loop.
    Urgent,
    /// Work that leads to urgent work.
    High,
    /// The rest.
    Normal,
}

/// A fixed number of threads. Dropping the pool lets them end.
pub struct Pool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    threads: usize,
    queues: [SegQueue<(Arc<dyn Work>, usize)>; 3],
    loops: CachePadded<Mutex<Vec<OpenLoop>>>,
    /// The length of `loops`, so that idle threads need not take its lock.
    open: CachePadded<AtomicUsize>,
    sleepers: CachePadded<AtomicUsize>,
    bed: Mutex<()>,
    alarm: Condvar,
    closed: AtomicBool,
    /// If the pool only pretends to have its threads.
    overlap: Option<Mutex<Duration>>,
}

/// A parallel loop. It lives on the stack of the thread that opened it.
struct Loop<'a> {
    body: &'a (dyn Fn(usize) + Sync),
    chunks: usize,
    /// Every thread writes these two, so they share no cache line with what it only reads.
    next: CachePadded<AtomicUsize>,
    helpers: CachePadded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Valid while it is in `Shared::loops`, and after that while it counts the holder as a helper.
struct OpenLoop(*const Loop<'static>);

// SAFETY: a `Loop` is `Sync`, and this is only a reference to one.
unsafe impl Send for OpenLoop {}

threads::thread_local! {
    /// Whether this thread has left a loop to run urgent tasks, which bounds the recursion.
    static INTERRUPTED: Cell<bool> = const { Cell::new(false) };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    /// A pool of `threads` threads of its own.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        Self::spawn(threads, 0)
    }

    /// A pool in which the caller is one of the `threads`, whenever it is inside
    /// [`work_until`](Self::work_until) or [`for_each`](Self::for_each). A caller that slept instead
    /// would be one thread too many for the cores each time that it woke.
    pub fn with_caller(threads: usize) -> std::io::Result<Self> {
        Self::spawn(threads, 1)
    }

    /// A pool that divides work as for so many threads, but does it all on the caller's. It measures
    /// how much [sooner](Self::take_overlap) unlimited threads would have finished.
    pub fn pretending(threads: usize) -> Self {
        Self(Arc::new(Shared { threads, overlap: Some(Mutex::default()), ..Shared::default() }))
    }

    /// In such a pool: the time of its loops since the last call, less the longest chunk of each.
    pub fn take_overlap(&self) -> Duration {
        self.0
            .overlap
            .as_ref()
            .map(|overlap| std::mem::take(&mut *lock(overlap)))
            .unwrap_or_default()
    }

    fn spawn(threads: usize, callers: usize) -> std::io::Result<Self> {
        let pool = Self(Arc::new(Shared { threads: threads.max(1), ..Shared::default() }));
        for _ in callers..pool.threads() {
            let shared = Arc::clone(&pool.0);
            let work = move || shared.work_until(&|| shared.closed.load(Acquire));
            threads::Builder::new().name("purine-cpu".into()).spawn(work)?;
        }
        Ok(pool)
    }

    /// How many threads share the work.
    pub fn threads(&self) -> usize {
        self.0.threads
    }

    /// Queues a task.
    pub fn submit(&self, priority: Priority, work: Arc<dyn Work>, task: usize) {
        self.0.queues[priority as usize].push((work, task));
        self.0.wake();
    }

    /// Whether a task is waiting that should go before one of this priority.
    pub fn has_more_pressing(&self, priority: Priority) -> bool {
        self.0.queues[..priority as usize].iter().any(|queue| !queue.is_empty())
    }

    /// Lends this thread to the pool until `done`. Whoever makes that true must call
    /// [`wake_all`](Self::wake_all).
    pub fn work_until(&self, done: impl Fn() -> bool) {
        self.0.work_until(&done);
    }

    /// Makes every sleeping thread look at its condition again.
    pub fn wake_all(&self) {
        self.0.wake();
    }

    /// Lets urgent tasks run on this thread, from within a long chunk.
    pub(crate) fn run_urgent(&self) {
        self.0.run_urgent();
    }

    /// Calls `body` once for each of `0..chunks`, on this thread and on any that are idle.
    pub fn for_each(&self, chunks: usize, body: impl Fn(usize) + Sync) {
        match chunks {
            0 => {}
            1 => body(0),
            _ if self.0.overlap.is_some() => self.time_each(chunks, &body),
            _ => self.0.share(chunks, &body),
        }
    }

    fn time_each(&self, chunks: usize, body: &dyn Fn(usize)) {
        let before = self.take_overlap();
        let start = Instant::now();
        let span_of = |chunk: usize| {
            let start = Instant::now();
            body(chunk);
            start.elapsed().saturating_sub(self.take_overlap())
        };
        let longest = (0..chunks).map(span_of).max().unwrap_or_default();
        if let Some(overlap) = &self.0.overlap {
            *lock(overlap) = before + start.elapsed().saturating_sub(longest);
        }
    }
}

impl Drop for Pool {
    // No join: the last owner may be a task on one of these very threads.
    fn drop(&mut self) {
        self.0.closed.store(true, Release);
        self.wake_all();
    }
}

impl Shared {
    fn work_until(&self, done: &dyn Fn() -> bool) {
        while !done() {
            if !self.help() && !self.queues.iter().any(run_one) {
                self.idle(&|| done() || self.has_work());
            }
        }
    }

    fn has_work(&self) -> bool {
        self.open.load(Relaxed) > 0 || self.queues.iter().any(|queue| !queue.is_empty())
    }

    /// Returns soon after `ready` turns true, and sometimes before.
    fn idle(&self, ready: &dyn Fn() -> bool) {
        let (start, backoff) = (Instant::now(), Backoff::new());
        // A lone thread gets its work from elsewhere, and that may need this very core.
        while self.threads > 1 && start.elapsed() < SPIN {
            if ready() {
                return;
            }
            for _ in 0..8 {
                std::hint::spin_loop();
            }
            if start.elapsed() > SPIN / 10 {
                backoff.snooze();
            }
        }
        let bed = lock(&self.bed);
        self.sleepers.fetch_add(1, Relaxed);
        // Pairs with the fence in `wake`: either this sees the news, or that sees the sleeper.
        fence(SeqCst);
        if !ready() {
            drop(self.alarm.wait(bed));
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }

    fn wake(&self) {
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            drop(lock(&self.bed));
            self.alarm.notify_all();
        }
    }

    fn share(&self, chunks: usize, body: &(dyn Fn(usize) + Sync)) {
        let [next, helpers] = [0; 2].map(|zero| CachePadded::new(AtomicUsize::new(zero)));
        let shared = Loop { body, chunks, next, helpers, panic: Mutex::new(None) };
        {
            let mut loops = lock(&self.loops);
            loops.push(OpenLoop((&raw const shared).cast()));
            self.open.store(loops.len(), Relaxed);
        }
        self.wake();
        self.take_chunks(&shared);
        // The loop is closed, so no helper can join. Those that have must leave before it is freed.
        let backoff = Backoff::new();
        while shared.helpers.load(Acquire) > 0 {
            backoff.snooze();
        }
        if let Some(payload) = lock(&shared.panic).take() {
            panic::resume_unwind(payload);
        }
    }

    /// Joins the oldest open loop, if there is one.
    fn help(&self) -> bool {
        if self.open.load(Relaxed) == 0 {
            return false;
        }
        let loops = lock(&self.loops);
        let Some(&OpenLoop(pointer)) = loops.first() else { return false };
        // SAFETY: the loop is listed, so its opener has not yet begun to wait for its helpers. It
        // will see this one, counted under the lock, and keeps the loop alive until it has left.
        let shared = unsafe { &*pointer };
        shared.helpers.fetch_add(1, Relaxed);
        drop(loops);
        self.take_chunks(shared);
        shared.helpers.fetch_sub(1, Release);
        true
    }

    /// Runs chunks until none is left, and then closes the loop. It never unwinds.
    fn take_chunks(&self, shared: &Loop) {
        while let chunk = shared.next.fetch_add(1, Relaxed)
            && chunk < shared.chunks
        {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                (shared.body)(chunk);
                self.run_urgent();
            }));
            if let Err(payload) = outcome {
                lock(&shared.panic).get_or_insert(payload);
            }
        }
        let mut loops = lock(&self.loops);
        loops.retain(|open| !std::ptr::addr_eq(open.0, shared));
        self.open.store(loops.len(), Relaxed);
    }

    fn run_urgent(&self) {
        let urgent = &self.queues[Priority::Urgent as usize];
        if !urgent.is_empty() && !INTERRUPTED.with(|flag| flag.replace(true)) {
            while run_one(urgent) {}
            INTERRUPTED.with(|flag| flag.set(false));
        }
    }
}

fn run_one(queue: &SegQueue<(Arc<dyn Work>, usize)>) -> bool {
    !queue.is_empty() && queue.pop().map(|(work, task)| work.run(task)).is_some()
}
