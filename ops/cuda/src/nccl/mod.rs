//! Collectives between the GPUs of several processes, by NCCL.
//!
//! NCCL's kernels wait for the other ranks for ever, and only aborting their communicator frees
//! them. That is safe only while no thread is in a call. So each communicator is non-blocking, and
//! has one thread that makes all its calls, and aborts it as soon as there is cause.

/// Calls a function that may go on after it has returned. It needs `unsafe`.
macro_rules! begin {
    ($function:ident($($argument:expr),*)) => {
        function!(nccl::$function($(call!(@type $argument)),*)).and_then(|function| {
            $crate::nccl::handle::has_ended(function($($argument),*), stringify!($function)).map(drop)
        })
    };
}

mod call;
mod handle;

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex, OnceLock,
        mpsc::{Receiver, Sender, channel},
    },
    thread,
    time::Duration,
};

pub use call::{Call, Pattern};
use handle::Handle;
pub use handle::{CONFIG, UniqueId};
use purine_core::DType;

use crate::{Error, Gpu, Memory, Result, Role, library, lock};

/// The pause between two looks at a call that is in progress.
const POLLING: Duration = Duration::from_micros(20);
/// The pause between two looks for a failure, while there are no calls.
const WATCHING: Duration = Duration::from_millis(20);
/// How long a communicator that is dropped waits for NCCL, whose abort has been known to hang.
const PARTING: Duration = Duration::from_secs(5);

/// Loads NCCL, and gives its version, such as 22707.
pub fn version() -> Result<i32> {
    library::nccl()
}

/// Who a rank is, among those that meet at an id.
#[derive(Clone, Copy)]
pub struct Membership {
    /// Where the ranks meet.
    pub id: UniqueId,
    /// This rank's GPU, which no other may have.
    pub gpu: &'static Gpu,
    /// Its number.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
}

/// One rank's end of a group of GPUs. Dropping it aborts what is still queued.
pub struct Communicator {
    membership: Membership,
    requests: Sender<Request>,
    /// Set before NCCL is aborted, and so before any kernel gives up.
    failure: Arc<OnceLock<Error>>,
    /// Closes when the thread has ended.
    ended: Mutex<Receiver<Infallible>>,
    /// The process that has the thread. A fork does not copy it.
    process: u32,
}

/// Calls to launch, and whom to tell when they are on the stream.
struct Request {
    calls: Vec<Call>,
    launched: Sender<()>,
}

/// The communicator's thread.
struct Caller<F> {
    requests: Receiver<Request>,
    failure: Arc<OnceLock<Error>>,
    cause_to_abort: F,
}

impl Communicator {
    /// Begins to join the other ranks. It is aborted as soon as `cause_to_abort` gives anything.
    pub fn new(
        membership: Membership,
        cause_to_abort: impl Fn() -> Option<String> + Send + 'static,
    ) -> Result<Self> {
        version()?;
        let (requests, incoming) = channel();
        let (running, ended) = channel();
        let failure = Arc::new(OnceLock::new());
        let caller = Caller { requests: incoming, failure: failure.clone(), cause_to_abort };
        let work = move || {
            caller.run(membership);
            drop(running);
        };
        thread::Builder::new().name("purine-nccl".into()).spawn(work).map_err(Error::failed)?;
        Ok(Self { membership, requests, failure, ended: ended.into(), process: std::process::id() })
    }

    /// Waits until all ranks have joined, or until it is aborted. NCCL makes its connections on
    /// first use, so this also takes a sum, and checks it.
    pub fn connect(&self) -> Result<()> {
        let Membership { gpu, rank, size, .. } = self.membership;
        let mut value = rank as i64 + 1;
        let memory = Memory::holding(gpu, bytemuck::bytes_of(&value))?;
        let at = memory.start();
        let sum =
            Call { pattern: Pattern::AllReduce, dtype: DType::I64, count: 1, from: at, to: at };
        self.queue(vec![sum])?;
        gpu.stream(Role::Collective).synchronize()?;
        self.check()?;
        memory.read(bytemuck::bytes_of_mut(&mut value))?;
        if value != (1..=size as i64).sum::<i64>() {
            return Err(Error::failed(format_args!(
                "NCCL gives {value} as the sum of 1 to {size}"
            )));
        }
        Ok(())
    }

    /// Its GPU.
    pub fn gpu(&self) -> &'static Gpu {
        self.membership.gpu
    }

    /// Puts some calls on the GPU's stream for collectives, as one launch. Every rank must queue
    /// the same calls in the same order.
    pub fn queue(&self, calls: Vec<Call>) -> Result<()> {
        if self.is_forked() {
            return Err(Error::failed("a forked process cannot use its parent's NCCL"));
        }
        let (launched, answer) = channel();
        _ = self.requests.send(Request { calls, launched });
        answer.recv().map_err(|_| self.failure.wait().clone())
    }

    /// Fails if it has been aborted. The results of calls that have left the stream are right only
    /// if this succeeds afterwards.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends whatever is queued or in progress, without the other ranks. All later calls fail, with
    /// the first cause.
    pub fn abort(&self, cause: &str) {
        self.failure.get_or_init(|| Error::failed(cause));
    }

    /// Aborts it, and waits until NCCL has freed its resources.
    pub fn close(&self) {
        if !self.is_forked() {
            self.abort("NCCL has been closed");
            _ = lock(&self.ended).recv_timeout(PARTING);
        }
    }

    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.close();
    }
}

impl<F: Fn() -> Option<String>> Caller<F> {
    fn run(self, membership: Membership) {
        let mut handle = None;
        let Err(cause) = Handle::new(membership).and_then(|new| self.serve(handle.insert(new)));
        self.failure.get_or_init(|| cause);
        drop(handle);
    }

    fn serve(&self, handle: &Handle) -> Result<Infallible> {
        self.wait_for_call(handle, "starting NCCL")?;
        loop {
            let request = self.requests.recv_timeout(WATCHING);
            self.wait_for_call(handle, "a collective")?;
            let Ok(Request { calls, launched }) = request else { continue };
            handle.launch(&calls)?;
            // Only then are they on the stream, ahead of the events that are recorded next.
            self.wait_for_call(handle, "a collective")?;
            _ = launched.send(());
        }
    }

    /// Fails as soon as there is cause to abort.
    fn wait_for_call(&self, handle: &Handle, what: &str) -> Result<()> {
        loop {
            let cause = (self.cause_to_abort)().map(Error::failed);
            self.failure.get().cloned().or(cause).map_or(Ok(()), Err)?;
            if handle.is_ready(what)? {
                return Ok(());
            }
            thread::sleep(POLLING);
        }
    }
}
