//! How long the thread that polls MPI sleeps. A long nap delays a message. A short one costs a timer
//! and two context switches, which matters only if they take a core from the kernels.

use std::time::Duration;

/// Naps grow with the time since a message last moved: the first is short, for a quick answer.
pub(super) const SHORTEST: Duration = Duration::from_micros(100);
/// Longer ones would leave a rank that waits for a message idle.
const UNDER_WAY: Duration = Duration::from_millis(1);
/// While every core has work, the shortest nap grows to this. A link's window outlasts two of them.
const SATURATED: Duration = Duration::from_millis(2);
/// It is this many times shorter than the cores have had work, which bounds what it can cost a step.
const WORK_PER_NAP: u32 = 16;
/// With nothing under way they grow on.
const LONGEST: Duration = Duration::from_millis(5);

/// What decides the next nap.
#[derive(Clone, Copy)]
pub(super) struct Situation {
    /// Since part of a message last moved.
    pub quiet: Duration,
    /// For how long every core of the process has had work.
    pub saturated: Duration,
    /// Whether a message is on its way in or out.
    pub is_under_way: bool,
}

impl Situation {
    pub fn nap(self) -> Duration {
        let longest =
            if self.is_under_way { UNDER_WAY } else { (self.quiet / 2).clamp(UNDER_WAY, LONGEST) };
        let shortest = (self.saturated / WORK_PER_NAP).clamp(SHORTEST, SATURATED);
        self.quiet.min(longest).max(shortest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wakings in the 100 ms after a message has moved, if another is under way.
    fn wakings(saturated: Duration) -> usize {
        let mut now = Situation { quiet: Duration::ZERO, saturated, is_under_way: true };
        let mut count = 0;
        while now.quiet < Duration::from_millis(100) {
            now.quiet += now.nap();
            count += 1;
        }
        count
    }

    #[test]
    fn a_rank_that_computes_is_interrupted_less_often_than_one_that_waits() {
        // 0.1, 0.1, 0.2, 0.4 and 0.8 ms, and then whole milliseconds.
        assert_eq!(wakings(Duration::ZERO), 5 + 99);
        assert_eq!(wakings(Duration::from_secs(1)), 50);
    }

    #[test]
    fn a_short_step_gets_a_quick_answer() {
        let saturated = Duration::from_millis(1);
        let after_a_send = Situation { quiet: Duration::ZERO, saturated, is_under_way: true };
        assert_eq!(after_a_send.nap(), Duration::from_micros(100));
    }
}
