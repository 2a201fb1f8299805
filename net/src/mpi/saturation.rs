//! Tells whether the process keeps all its cores busy, from the processor time that it uses.

use std::thread;
use std::time::{Duration, Instant};

/// The part of its cores' time that counts as all. Interrupts and a hypervisor take some.
const NEARLY_ALL: f64 = 0.8;
/// A shorter interval is too noisy to judge.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(500);

pub(super) struct Saturation {
    cores: f64,
    /// The last look, and the processor time that the process had used by then.
    last: (Instant, Duration),
    lasted: Duration,
}

impl Saturation {
    pub fn new() -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from) as f64;
        Self { cores, last: (Instant::now(), processor_time()), lasted: Duration::ZERO }
    }

    /// For how long no core has been spare.
    pub fn lasted(&mut self) -> Duration {
        let now = Instant::now();
        if now - self.last.0 >= SHORTEST_INTERVAL {
            self.look(now, processor_time());
        }
        self.lasted
    }

    fn look(&mut self, now: Instant, used: Duration) {
        let (then, used_by_then) = std::mem::replace(&mut self.last, (now, used));
        let interval = now - then;
        if used.saturating_sub(used_by_then) >= interval.mul_f64(NEARLY_ALL * self.cores) {
            self.lasted += interval;
        } else {
            self.lasted = Duration::ZERO;
        }
    }
}

/// That of all threads together.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn processor_time() -> Duration {
    // SAFETY: `timespec` is plain integers, and the call writes one. If it fails, they stay zero.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Elsewhere a core always seems to be spare.
#[cfg(not(target_os = "linux"))]
fn processor_time() -> Duration {
    Duration::ZERO
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_spare_core_ends_the_saturation() {
        let (mut now, mut used) = (Instant::now(), Duration::ZERO);
        let mut saturation = Saturation { cores: 2.0, last: (now, used), lasted: Duration::ZERO };
        let after_10_ms = |busy_cores: u64| {
            now += Duration::from_millis(10);
            used += Duration::from_millis(10 * busy_cores);
            saturation.look(now, used);
            saturation.lasted.as_millis()
        };
        assert_eq!([2, 2, 1, 2, 0].map(after_10_ms), [10, 20, 0, 10, 0]);
    }
}
