//! The MPI transport. One thread makes every MPI call. Any of them can block for ever, so whoever
//! waits for that thread does so from outside, with a timeout.

mod greeting;
mod library;
mod link;
mod locate;
mod naps;
mod pump;
mod saturation;

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use crate::deadline::Deadline;
use crate::endpoint::Endpoint;
use crate::environment::{Family, Position};
use crate::error::Context;
use crate::protocol::{GRACE, Protocol};
use crate::scheduling::spawn_network_thread;
use crate::{Error, Options, Result};
pub(crate) use greeting::read_card;
use library::Mpi;
pub use library::describe_library;

/// MPI's tags.
const GREETING: c_int = 0;
const ENVELOPE: c_int = 1;
const PAYLOAD: c_int = 2;

const GLANCE: Duration = Duration::from_millis(50);

/// What the MPI thread shares with its watchdog.
struct Shared {
    endpoint: Arc<Endpoint>,
    /// Never locked during an MPI call, so the watchdog can always empty it.
    protocol: Mutex<Protocol>,
    /// Set by the MPI thread whenever MPI has let it go on.
    pulse: AtomicBool,
}

/// Starts MPI, and serves the returned endpoint until the job ends.
pub(crate) fn start(
    family: Family,
    position: Position,
    options: &Options,
) -> Result<Arc<Endpoint>> {
    let (report, started) = mpsc::channel();
    let timeout = options.timeout;
    spawn_network_thread(move || {
        let greeted = Mpi::start(family, position)
            .and_then(|mpi| Ok((greeting::greet(&mpi, position)?, mpi)));
        let (hosts, mpi) = match greeted {
            Ok(greeted) => greeted,
            Err(error) => return drop(report.send(Err(error))),
        };
        let endpoint = Arc::new(Endpoint::new(position.rank, hosts));
        let protocol = Mutex::new(Protocol::new(endpoint.clone(), timeout));
        let shared = Arc::new(Shared { endpoint, protocol, pulse: AtomicBool::new(true) });
        if report.send(Ok(shared.clone())).is_ok()
            && let Err(error) = pump::serve(mpi, &shared)
        {
            shared.endpoint.fail(error);
        }
        // `report` is dropped here, which tells the watchdog that this thread is through.
    })?;

    let mut deadline = Deadline::new(options);
    let shared = loop {
        match started.recv_timeout(GLANCE) {
            Ok(outcome) => break outcome?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::failed("MPI's thread panicked"));
            }
            Err(RecvTimeoutError::Timeout) => {
                deadline.wait_for(|| format!("all {} ranks to reach MPI_Init", position.size))?;
            }
        }
    };
    let (endpoint, options) = (shared.endpoint.clone(), options.clone());
    let watchdog = move || {
        watch(&shared, &options, || {
            started.recv_timeout(5 * GLANCE).err() == Some(RecvTimeoutError::Timeout)
        });
    };
    let spawned = thread::Builder::new().name("purine-watchdog".into()).spawn(watchdog);
    spawned.or_cannot("start MPI's watchdog").map_err(|error| endpoint.fail(error))?;
    Ok(endpoint)
}

/// Ends the job when the MPI thread is through or stuck. `is_running` waits a moment for it.
fn watch(shared: &Shared, options: &Options, is_running: impl Fn() -> bool) {
    let endpoint = &shared.endpoint;
    let parting = Options { timeout: 2 * GRACE, ..Options::default() };
    let (mut deadline, mut farewell) = (Deadline::new(options), None);
    while is_running() {
        if shared.pulse.swap(false, Ordering::Relaxed) {
            deadline = Deadline::new(options);
        } else if deadline.is_spent() {
            let what = format!(" was stuck in an MPI call for {:?}", options.timeout);
            endpoint.fail(endpoint.blame(endpoint.rank, &what));
            break;
        }
        if endpoint.failure().is_some()
            && farewell.get_or_insert(Deadline::new(&parting)).is_spent()
        {
            break;
        }
    }
    // If the stuck call ever returns, it must be the last: the buffers are going back.
    library::halt();
    let left = {
        let mut protocol = shared.protocol.lock();
        if !protocol.is_over() {
            endpoint.fail(endpoint.blame(endpoint.rank, " lost its network thread"));
        }
        protocol.abandon()
    };
    endpoint.end_with(left);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::endpoint::{Receiver, Request};

    #[test]
    fn the_watchdog_fails_a_job_whose_mpi_call_never_returns() {
        let options = Options { timeout: Duration::from_millis(50), ..Options::default() };
        let endpoint = Arc::new(Endpoint::new(0, vec!["a".into(), "b".into()]));
        let protocol = Mutex::new(Protocol::new(endpoint.clone(), options.timeout));
        let (channel, message) = mpsc::channel();
        let receiver = Receiver::Whole(channel);
        endpoint.submit(Request::Receive { from: 1, tag: crate::Tag(0), receiver });
        watch(
            &Shared { endpoint: endpoint.clone(), protocol, pulse: true.into() },
            &options,
            || true,
        );
        assert!(message.recv().is_err());
        assert_eq!(
            endpoint.why_closed().to_string(),
            "rank 0 (a) was stuck in an MPI call for 50ms"
        );
    }
}
