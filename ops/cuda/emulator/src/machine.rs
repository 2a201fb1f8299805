//! The emulated GPUs: their streams, and the scheduler that runs them as late as it may.

use std::{
    cell::Cell,
    collections::VecDeque,
    env, fmt,
    fs::File,
    io::Write,
    str::FromStr,
    sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock},
    time::{Duration, Instant},
};

use cudarc::driver::sys::CUresult::{self, *};
use fastrand::Rng;

use crate::memory::{Allocations, View};

pub type Outcome<T = ()> = Result<T, CUresult>;

/// A kernel, a copy or a library's routine.
#[derive(Clone)]
pub struct Work {
    pub name: Arc<str>,
    pub run: Arc<Run>,
}

type Run = dyn Fn(&View, &mut Rng) -> Result<(), Fault> + Send + Sync;

impl Work {
    pub fn new(
        name: impl Into<Arc<str>>,
        run: impl Fn(&View, &mut Rng) -> Result<(), Fault> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), run: Arc::new(run) }
    }
}

/// What ends a context, and why.
pub struct Fault(pub CUresult, pub String);

/// A stream, and how many of its tasks must be done.
pub type Point = (usize, u64);

pub enum Task {
    Work(Work),
    Wait(Point),
    /// Holds its stream until something outside this process has happened.
    Until(Box<dyn Fn() -> bool + Send>),
    Stamp(Arc<OnceLock<Instant>>),
}

/// Work with, for each piece, the earlier pieces that it waits for.
#[derive(Clone, Default)]
pub struct Graph {
    pub device: usize,
    pub nodes: Vec<(Work, Vec<usize>)>,
}

#[derive(Default)]
pub struct Capture {
    pub graph: Graph,
    /// What the next node waits for, as handles: a node's index and one.
    pub frontier: Vec<usize>,
    pub invalid: bool,
}

#[derive(Default)]
pub struct Stream {
    pub device: usize,
    pub capture: Option<Capture>,
    tasks: VecDeque<Task>,
    queued: u64,
    done: u64,
    /// The stream that can run and has the highest goes next, so some starve for long stretches.
    luck: u32,
}

pub struct Event {
    pub device: usize,
    pub timed: bool,
    pub recorded: Option<(Point, Arc<OnceLock<Instant>>)>,
}

/// Handles are an index into one of these lists, and one.
#[derive(Default)]
pub struct Machine {
    pub started: bool,
    pub allocations: Arc<Allocations>,
    pub streams: Vec<Stream>,
    pub events: Vec<Option<Event>>,
    pub graphs: Vec<Option<Graph>>,
    pub executables: Vec<Option<Graph>>,
    pub peers: Vec<[usize; 2]>,
    /// As on a real GPU, a fault is the answer to every later call in its context.
    faults: Vec<(usize, CUresult)>,
    pub rng: Rng,
}

thread_local! {
    /// The GPU whose context is current.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

pub fn setting<T: FromStr>(name: &str) -> Option<T> {
    let text = env::var(format!("PURINE_EMULATOR_{name}")).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("PURINE_EMULATOR_{name} cannot be {text:?}")))
}

pub fn log(line: fmt::Arguments) {
    static FILE: LazyLock<Option<File>> = LazyLock::new(|| {
        Some(File::options().create(true).append(true).open(setting::<String>("LOG")?).unwrap())
    });
    if let Some(mut file) = FILE.as_ref() {
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

/// Fails with a status unless a rule holds, and says which rule.
pub fn require<S>(holds: bool, status: S, rule: &str) -> Result<(), S> {
    if holds {
        return Ok(());
    }
    eprintln!("emulator: {rule}");
    Err(status)
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
        Mutex::new(Machine {
            rng: Rng::with_seed(setting("SEED").unwrap_or(0)),
            ..Machine::default()
        })
    });
    MACHINE.lock().unwrap()
}

/// The machine and the current GPU, for a call that needs a working context.
pub fn context() -> Outcome<(MutexGuard<'static, Machine>, usize)> {
    let machine = machine();
    require(machine.started, CUDA_ERROR_NOT_INITIALIZED, "cuInit must come first")?;
    require(CURRENT.get().is_some(), CUDA_ERROR_INVALID_CONTEXT, "the thread has no context")?;
    let device = CURRENT.get().unwrap();
    machine.health(device).map(|()| (machine, device))
}

/// What a handle names in a list.
pub fn find<H, T>(list: &mut [Option<T>], handle: *mut H) -> Outcome<&mut T> {
    let found = list.get_mut((handle as usize).wrapping_sub(1)).and_then(Option::as_mut);
    require(found.is_some(), CUDA_ERROR_INVALID_HANDLE, "the handle is not a live one")?;
    Ok(found.unwrap())
}

impl Machine {
    fn health(&self, device: usize) -> Outcome {
        self.faults.iter().find(|fault| fault.0 == device).map_or(Ok(()), |fault| Err(fault.1))
    }

    pub fn add_stream(&mut self, device: usize) -> usize {
        self.streams.push(Stream { device, luck: self.rng.u32(..), ..Stream::default() });
        self.streams.len()
    }

    /// The index of a stream, which must be of this GPU.
    pub fn stream<H>(&self, handle: *mut H, device: usize) -> Outcome<usize> {
        require(!handle.is_null(), CUDA_ERROR_NOT_SUPPORTED, "the default stream is not emulated")?;
        let own =
            self.streams.get(handle as usize - 1).is_some_and(|stream| stream.device == device);
        require(own, CUDA_ERROR_INVALID_HANDLE, "the stream is not of the current context")?;
        Ok(handle as usize - 1)
    }

    /// Fails, and spoils the capture, if the stream is capturing.
    pub fn outside_capture(&mut self, stream: usize) -> Outcome {
        let capture = self.streams[stream].capture.as_mut().map(|capture| capture.invalid = true);
        require(
            capture.is_none(),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the call cannot be captured",
        )
    }

    /// The point that stands for all that a stream has been given.
    pub fn end_of(&self, stream: usize) -> Point {
        (stream, self.streams[stream].queued)
    }

    pub fn push(&mut self, stream: usize, task: Task) {
        self.streams[stream].tasks.push_back(task);
        self.streams[stream].queued += 1;
    }

    /// Queues work, or adds it to the stream's capture.
    pub fn submit(&mut self, stream: usize, work: Work) -> Outcome {
        let Some(capture) = &mut self.streams[stream].capture else {
            log(format_args!("queue {stream} {}", work.name));
            self.push(stream, Task::Work(work));
            return Ok(());
        };
        require(!capture.invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture is spoilt")?;
        capture.graph.nodes.push((work, capture.frontier.iter().map(|node| node - 1).collect()));
        capture.frontier = vec![capture.graph.nodes.len()];
        Ok(())
    }

    pub fn reached(&self, (stream, count): Point) -> bool {
        self.streams[stream].done >= count
    }

    /// Takes the next task, unless all wait for another process.
    fn next(&mut self) -> Option<(usize, Task)> {
        if self.rng.u8(..32) == 0 {
            self.streams.iter_mut().for_each(|stream| stream.luck = self.rng.u32(..));
        }
        let can_run = |&stream: &usize| match self.streams[stream].tasks.front() {
            Some(Task::Wait(point)) => self.reached(*point),
            Some(Task::Until(has_happened)) => has_happened(),
            task => task.is_some(),
        };
        let stream =
            (0..self.streams.len()).filter(can_run).max_by_key(|&s| self.streams[s].luck)?;
        Some((stream, self.streams[stream].tasks.pop_front().unwrap()))
    }
}

/// Runs tasks until a point is reached, and no further. Other threads can queue more meanwhile.
pub fn run_until(point: Point) -> Outcome {
    static RUNNING: Mutex<()> = Mutex::new(());
    if !machine().reached(point) {
        // Lets the host get further ahead, which leaves more orders to choose from.
        std::thread::sleep(Duration::from_micros(300));
    }
    loop {
        let alone = RUNNING.lock().unwrap();
        let mut locked = machine();
        if locked.reached(point) {
            return locked.health(locked.streams[point.0].device);
        }
        let Some((stream, task)) = locked.next() else {
            drop((locked, alone));
            std::thread::sleep(Duration::from_millis(1));
            continue;
        };
        let (device, mut rng) = (locked.streams[stream].device, locked.rng.fork());
        let (view, healthy) = (View::new(&locked, device), locked.health(device).is_ok());
        drop(locked);
        match task {
            Task::Work(work) if healthy => {
                log(format_args!("run {stream} {}", work.name));
                if let Err(Fault(status, cause)) = (work.run)(&view, &mut rng) {
                    eprintln!("emulator: {} on GPU {device}: {cause}", work.name);
                    machine().faults.push((device, status));
                }
            }
            Task::Stamp(time) => _ = time.set(Instant::now()),
            Task::Work(_) | Task::Wait(_) | Task::Until(_) => {}
        }
        machine().streams[stream].done += 1;
    }
}
