//! The geometry that convolution and pooling share.

use std::ops::Range;

/// A window that slides along one axis of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The image's size.
    pub input: usize,
    /// The number of positions that the window takes.
    pub output: usize,
    /// The number of taps.
    pub kernel: usize,
    /// The distance between positions.
    pub stride: usize,
    /// How far before the image the first position lies.
    pub padding: usize,
    /// The distance between taps.
    pub dilation: usize,
}

impl Window {
    /// The taps that fall on the image at one position, each with its pixel.
    pub(crate) fn taps(self, position: usize) -> impl Iterator<Item = (usize, usize)> {
        let start = position * self.stride;
        let reaching = |pixel: usize| pixel.saturating_sub(start).div_ceil(self.dilation);
        (reaching(self.padding)..reaching(self.padding + self.input).min(self.kernel))
            .map(move |tap| (tap, start + tap * self.dilation - self.padding))
    }

    /// The pixels that an undilated window covers at one position.
    #[inline(always)]
    pub(crate) fn covered(&self, position: usize) -> Range<usize> {
        let start = position * self.stride;
        start.saturating_sub(self.padding)..(start + self.kernel - self.padding).min(self.input)
    }

    /// The length of an undilated window at one position, with padding but without overhang.
    #[inline(always)]
    pub(crate) fn padded_len(&self, position: usize) -> usize {
        self.kernel.min(self.input + 2 * self.padding - position * self.stride)
    }
}
