//! NCCL, between processes or within one. It holds its caller to the rules of NCCL's guide:
//!
//! - The ranks of a communicator agree on their number, and each has a GPU of its own.
//! - All make the same calls in the same order. Where the real one would hang or mix up data, this
//!   one reports `ncclInvalidUsage`, and hangs too.
//! - A non-blocking communicator takes no call until `ncclCommGetAsyncError` has reported that the
//!   last one has ended. Only then is that one on its stream.
//! - One thread uses a communicator at a time, and none after `ncclCommAbort`.
//! - Buffers and streams are of the communicator's GPU, and buffers overlap only to work in place.
//! - A kernel holds its stream until all ranks have come. Only `ncclCommAbort` ends it otherwise,
//!   and its results are then rubbish.
//!
//! Only non-blocking communicators, calls within groups, and sums are emulated.

mod call;
mod seat;

use std::{
    cell::RefCell,
    ffi::{CString, c_char, c_int, c_void},
    sync::{Arc, Mutex, MutexGuard},
};

use call::{Call, Pattern};
use cudarc::nccl::sys::{
    self, cudaStream_t, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t,
    ncclResult_t::*, ncclUniqueId,
};
use seat::Seat;

use crate::machine::{CURRENT, Task, Work, log, machine, setting};

type Outcome<T = ()> = Result<T, ncclResult_t>;

/// How every unique id begins. The rest is random.
const ID_PREFIX: &str = "purine-emulated-nccl-";

struct Communicator {
    seat: Arc<Seat>,
    phase: Phase,
    /// The groups that it has launched.
    turns: usize,
}

enum Phase {
    Joining,
    /// A group that reaches this stream after so many more polls.
    Launching {
        calls: Vec<Call>,
        stream: usize,
        polls: u8,
    },
    Ready,
    Aborted,
}

/// The calls since `ncclGroupStart`, with their communicator and stream.
#[derive(Default)]
struct Group {
    target: Option<(ncclComm_t, usize)>,
    calls: Vec<Call>,
}

/// A handle is an index into this list, and one.
static COMMUNICATORS: Mutex<Vec<&Mutex<Communicator>>> = Mutex::new(Vec::new());
static LAST_ERROR: Mutex<&std::ffi::CStr> = Mutex::new(c"");

thread_local! {
    static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) };
}

/// Fails with a status unless a rule holds, and keeps the rule for `ncclGetLastError`.
fn require(holds: bool, status: ncclResult_t, rule: &str) -> Outcome {
    if !holds {
        *LAST_ERROR.lock().unwrap() = Box::leak(CString::new(rule).unwrap().into_boxed_c_str());
    }
    crate::machine::require(holds, status, rule)
}

fn has_fault(name: &str) -> bool {
    setting::<String>("NCCL_FAULT").is_some_and(|fault| fault == name)
}

fn communicator(handle: ncclComm_t) -> Outcome<MutexGuard<'static, Communicator>> {
    let found = COMMUNICATORS.lock().unwrap().get((handle as usize).wrapping_sub(1)).copied();
    require(found.is_some(), ncclInvalidArgument, "the handle is no communicator's")?;
    let locked = found.unwrap().try_lock();
    require(locked.is_ok(), ncclInvalidUsage, "two threads use a communicator at once")?;
    let communicator = locked.unwrap();
    let is_alive = !matches!(communicator.phase, Phase::Aborted);
    require(is_alive, ncclInvalidArgument, "the communicator has been aborted")?;
    Ok(communicator)
}

impl Communicator {
    /// Gets on with the last call, and gives its state.
    fn progress(&mut self) -> Outcome {
        self.seat.health()?;
        match std::mem::replace(&mut self.phase, Phase::Ready) {
            Phase::Joining if has_fault("silent") || !self.seat.all_have_joined() => {
                self.phase = Phase::Joining;
            }
            Phase::Launching { calls, stream, polls: 0 } => self.launch(calls, stream),
            Phase::Launching { calls, stream, polls } => {
                self.phase = Phase::Launching { calls, stream, polls: polls - 1 };
            }
            Phase::Joining | Phase::Ready | Phase::Aborted => {}
        }
        self.seat.health()?;
        if matches!(self.phase, Phase::Ready) { Ok(()) } else { Err(ncclInProgress) }
    }

    fn launch(&mut self, mut calls: Vec<Call>, stream: usize) {
        let turn = self.turns;
        self.turns += 1;
        if has_fault("swapping") {
            calls.reverse();
        }
        if has_fault("breaking") && turn == 10 {
            return self.seat.fail(ncclSystemError, "the emulated link has broken");
        }
        let patterns: Vec<_> = calls.iter().map(Call::to_string).collect();
        let name = format!("nccl {}", patterns.join(" "));
        log(format_args!("queue {stream} {name}"));
        let exchange = Arc::new(self.seat.exchange(turn, calls));
        let [first, second, third] = [(); 3].map(|()| exchange.clone());
        let mut machine = machine();
        machine.push(stream, Task::Work(Work::new(name, move |view, _| first.send(view))));
        machine.push(stream, Task::Until(Box::new(move || second.can_end())));
        machine
            .push(stream, Task::Work(Work::new("nccl-ends", move |view, _| third.receive(view))));
    }
}

/// Adds a call to this thread's group.
fn add(call: Call, op: ncclRedOp_t, handle: ncclComm_t, stream: cudaStream_t) -> Outcome {
    let communicator = communicator(handle)?;
    let seat = &communicator.seat;
    seat.health()?;
    let is_ready = matches!(communicator.phase, Phase::Ready);
    require(is_ready, ncclInvalidArgument, "the communicator's last call has not ended")?;
    require(op == ncclRedOp_t::ncclSum, ncclInvalidUsage, "only sums are emulated")?;
    let mut machine = machine();
    let stream = machine.stream(stream, seat.device).or(Err(ncclUnhandledCudaError))?;
    machine.outside_capture(stream).or(Err(ncclInvalidUsage))?;
    call.check(seat, &machine.allocations)?;
    GROUP.with_borrow_mut(|group| {
        require(group.is_some(), ncclInvalidUsage, "only calls within a group are emulated")?;
        let group = group.as_mut().unwrap();
        let is_alike = *group.target.get_or_insert((handle, stream)) == (handle, stream);
        require(is_alike, ncclInvalidUsage, "a group has one communicator and one stream here")?;
        group.calls.push(call);
        Ok(())
    })
}

export! {
    ncclResult_t = ncclSuccess;

    fn ncclGetVersion(version: *mut c_int) {
        *version = setting("NCCL").unwrap_or(22707);
        Ok(())
    }

    fn ncclGetUniqueId(id: *mut ncclUniqueId) {
        let name = format!("{ID_PREFIX}{}-{:x}", std::process::id(), fastrand::u64(..));
        (*id).internal = [0; _];
        (*id).internal.as_mut_ptr().copy_from(name.as_ptr().cast(), name.len());
        Ok(())
    }

    fn ncclCommInitRankConfig(
        handle: *mut ncclComm_t,
        size: c_int,
        id: ncclUniqueId,
        rank: c_int,
        config: *mut ncclConfig_t
    ) {
        *handle = std::ptr::null_mut();
        let config = config.as_ref().filter(|config| config.magic == 0xcafe_beef);
        let is_whole = config.is_some_and(|config| config.size == size_of::<ncclConfig_t>());
        require(is_whole, ncclInvalidArgument, "the configuration was not initialised")?;
        // Earlier releases have no such field, so it is ignored.
        let blocks = config.is_some_and(|config| config.blocking != 0 || config.version < 21400);
        require(!blocks, ncclInvalidUsage, "only non-blocking communicators are emulated")?;
        require((0..size).contains(&rank), ncclInvalidArgument, "there is no such rank")?;
        let name: String = id.internal.iter().map(|&c| c as u8 as char).take_while(|&c| c != '\0').collect();
        require(name.starts_with(ID_PREFIX), ncclInvalidArgument, "the id is not ncclGetUniqueId's")?;
        require(CURRENT.get().is_some(), ncclUnhandledCudaError, "the thread has no context")?;
        require(!has_fault("refusing"), ncclSystemError, "the emulated network has no interface")?;
        let seat = Seat::take(&name, rank as usize, size as usize, CURRENT.get().unwrap())?;
        let communicator = Communicator { seat: Arc::new(seat), phase: Phase::Joining, turns: 0 };
        let mut all = COMMUNICATORS.lock().unwrap();
        all.push(Box::leak(Box::new(Mutex::new(communicator))));
        *handle = all.len() as _;
        log(format_args!("create communicator"));
        Err(ncclInProgress)
    }

    fn ncclCommGetAsyncError(handle: ncclComm_t, state: *mut ncclResult_t) {
        *state = communicator(handle)?.progress().err().unwrap_or(ncclSuccess);
        Ok(())
    }

    fn ncclCommAbort(handle: ncclComm_t) {
        let mut communicator = communicator(handle)?;
        communicator.phase = Phase::Aborted;
        communicator.seat.leave();
        log(format_args!("destroy communicator"));
        Ok(())
    }

    fn ncclGroupStart() {
        let outer = GROUP.replace(Some(Group::default()));
        require(outer.is_none(), ncclInvalidUsage, "groups within groups are not emulated")
    }

    fn ncclGroupEnd() {
        let group = GROUP.take();
        require(group.is_some(), ncclInvalidUsage, "no group has been started")?;
        let Some(Group { target: Some((handle, stream)), calls }) = group else { return Ok(()) };
        let polls = machine().rng.u8(..3);
        communicator(handle)?.phase = Phase::Launching { calls, stream, polls };
        Err(ncclInProgress)
    }

    fn ncclAllReduce(
        from: *const c_void,
        to: *mut c_void,
        count: usize,
        dtype: ncclDataType_t,
        op: ncclRedOp_t,
        handle: ncclComm_t,
        stream: cudaStream_t
    ) {
        add(Call::new(Pattern::AllReduce, from, to, count, dtype), op, handle, stream)
    }

    fn ncclReduceScatter(
        from: *const c_void,
        to: *mut c_void,
        count: usize,
        dtype: ncclDataType_t,
        op: ncclRedOp_t,
        handle: ncclComm_t,
        stream: cudaStream_t
    ) {
        add(Call::new(Pattern::ReduceScatter, from, to, count, dtype), op, handle, stream)
    }

    fn ncclAllGather(
        from: *const c_void,
        to: *mut c_void,
        count: usize,
        dtype: ncclDataType_t,
        handle: ncclComm_t,
        stream: cudaStream_t
    ) {
        add(Call::new(Pattern::AllGather, from, to, count, dtype), ncclRedOp_t::ncclSum, handle, stream)
    }

    fn ncclReduce(
        from: *const c_void,
        to: *mut c_void,
        count: usize,
        dtype: ncclDataType_t,
        op: ncclRedOp_t,
        root: c_int,
        handle: ncclComm_t,
        stream: cudaStream_t
    ) {
        add(Call::new(Pattern::Reduce(root as usize), from, to, count, dtype), op, handle, stream)
    }

    fn ncclBroadcast(
        from: *const c_void,
        to: *mut c_void,
        count: usize,
        dtype: ncclDataType_t,
        root: c_int,
        handle: ncclComm_t,
        stream: cudaStream_t
    ) {
        let call = Call::new(Pattern::Broadcast(root as usize), from, to, count, dtype);
        add(call, ncclRedOp_t::ncclSum, handle, stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: ncclComm_t) -> *const c_char {
    const _: unsafe fn(ncclComm_t) -> *const c_char = sys::ncclGetLastError;
    LAST_ERROR.lock().unwrap().as_ptr()
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    fn state(handle: ncclComm_t) -> ncclResult_t {
        let mut state = ncclSuccess;
        // SAFETY: the pointer is to a local.
        assert_eq!(unsafe { ncclCommGetAsyncError(handle, &mut state) }, ncclSuccess);
        state
    }

    #[test]
    fn a_communicator_takes_no_call_before_it_is_ready_or_after_it_is_aborted() {
        let stream = machine().add_stream(0) as cudaStream_t;
        CURRENT.set(Some(0));
        // SAFETY: the pointers are to locals, zeros suit the configuration, and no call has elements.
        unsafe {
            let mut id = std::mem::zeroed();
            let mut config: ncclConfig_t = std::mem::zeroed();
            let mut handle = ptr::null_mut();
            ncclGetUniqueId(&mut id);
            let status = ncclCommInitRankConfig(&mut handle, 1, id, 0, &mut config);
            assert_eq!(status, ncclInvalidArgument);
            config.size = size_of_val(&config);
            config.magic = 0xcafe_beef;
            config.version = 21800;
            assert_eq!(ncclCommInitRankConfig(&mut handle, 1, id, 0, &mut config), ncclInProgress);
            let gather = || {
                ncclGroupStart();
                let dtype = ncclDataType_t::ncclUint8;
                let added = ncclAllGather(ptr::null(), ptr::null_mut(), 0, dtype, handle, stream);
                [added, ncclGroupEnd()]
            };
            assert_eq!(gather()[0], ncclInvalidArgument);
            assert_eq!(state(handle), ncclSuccess);
            assert_eq!(gather(), [ncclSuccess, ncclInProgress]);
            assert_eq!(gather()[0], ncclInvalidArgument);
            assert_eq!(ncclGroupEnd(), ncclInvalidUsage);
            assert_eq!(ncclCommAbort(handle), ncclSuccess);
            assert_eq!(gather()[0], ncclInvalidArgument);
        }
    }
}
