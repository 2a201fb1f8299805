//! How many bytes may be committed to a link: enough to keep it full while the network thread
//! waits for a core, and so few that an urgent message is not stuck behind them.

use std::time::{Duration, Instant};

use super::frame::MAX_FRAME;

/// The window is half of what the link moved in this time. Half, because a burst that only fills
/// the window must not widen it.
const PERIOD: Duration = Duration::from_millis(16);
const NARROWEST: usize = 128 << 10;
pub(crate) const WIDEST: usize = 8 << 20;
/// With its header, this is two of TCP's bursts.
pub(crate) const SMALLEST_FRAME: usize = 56 << 10;

pub(crate) struct Pace {
    window: usize,
    moved: usize,
    since: Instant,
}

impl Default for Pace {
    fn default() -> Self {
        Self { window: NARROWEST, moved: 0, since: Instant::now() }
    }
}

impl Pace {
    pub fn record(&mut self, bytes: usize, now: Instant) {
        if now - self.since >= PERIOD {
            // It narrows slowly, so that a fast link is still wide after a pause between steps.
            self.window = (self.moved / 2).max(self.window / 8 * 7).clamp(NARROWEST, WIDEST);
            (self.moved, self.since) = (0, now);
        }
        self.moved += bytes;
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// The size of a frame: small on slow links, and larger where calls would cost more than delay.
    pub fn frame(&self) -> usize {
        (self.window / 4).clamp(SMALLEST_FRAME, MAX_FRAME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_follows_the_rate_up_and_down() {
        let mut pace = Pace::default();
        let mut now = pace.since;
        let mut run = |bytes_per_millisecond| {
            for _ in 0..1000 {
                pace.record(bytes_per_millisecond, now);
                now += Duration::from_millis(1);
            }
            pace.window()
        };
        assert_eq!(run(125_000), 8 * 125_000);
        assert_eq!(run(12_500_000), WIDEST);
        assert_eq!(run(2_500), NARROWEST);
    }
}
