//! Fetches memory into the cache a little at a time, so that it arrives under the arithmetic. The
//! processor's own prefetcher starts too late for the short runs that a tile reads.

use crate::simd::prefetch;

const LINE: usize = 64;
/// The most to ask for at once. More would fill the queue of misses, and stall the arithmetic.
const MAX_BURST: usize = 16 * LINE;

/// Memory that will soon be read. It is only a hint, so any addresses will do.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    start: usize,
    bytes: usize,
    /// Those bytes are in runs of this length, with a gap after each. Zero means one run.
    run: usize,
    gap: usize,
}

impl Span {
    /// `len` elements, from `offset` after `base`.
    pub fn new<T>(base: *const T, offset: usize, len: usize) -> Self {
        Self {
            start: base.wrapping_add(offset).addr(),
            bytes: len * size_of::<T>(),
            run: 0,
            gap: 0,
        }
    }

    /// The same in a slice, or nothing if that is empty.
    pub fn within<T>(slice: &[T], offset: usize, len: usize) -> Self {
        Self::new(slice.as_ptr(), offset, if slice.is_empty() { 0 } else { len })
    }

    /// `count` runs of `len` elements that are `step` apart, from `offset` after `base`.
    pub fn of_runs<T>(base: *const T, offset: usize, [count, len, step]: [usize; 3]) -> Self {
        let whole = Self::new(base, offset, count * step);
        let run = (len * size_of::<T>()).next_multiple_of(LINE);
        match (step * size_of::<T>()).checked_sub(run) {
            Some(gap) if gap >= 2 * LINE => Self { bytes: count * run, run, gap, ..whole },
            _ => whole,
        }
    }

    /// The `index`th of `parts` equal parts of one run.
    pub fn part(self, parts: usize, index: usize) -> Self {
        let bytes = self.bytes.div_ceil(parts);
        Self { start: self.start.wrapping_add(index * bytes), bytes, ..self }
    }
}

/// A span on its way into the cache.
pub(crate) struct Stream {
    next: usize,
    goal: usize,
    step: usize,
    /// Where this run ends, and the span's runs and gaps.
    end: usize,
    run: usize,
    gap: usize,
}

impl Stream {
    /// Spreads a span over this many calls of [`advance`](Self::advance).
    pub fn new(Span { start, bytes, run, gap }: Span, calls: usize) -> Self {
        let step = bytes.div_ceil(calls.max(1)).min(MAX_BURST);
        Self { next: start, goal: start, step, end: start + run, run, gap }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.goal += self.step;
        while self.next < self.goal {
            prefetch(std::ptr::without_provenance::<u8>(self.next));
            self.next += LINE;
            if self.next == self.end {
                self.next += self.gap;
                self.goal += self.gap;
                self.end = self.next + self.run;
            }
        }
    }
}
