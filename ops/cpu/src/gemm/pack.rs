//! Copies the factors of a product into the words that a [`Block`](super::Block) reads. Where a word is
//! a pair and the depth is odd, the last word ends in a zero.

use super::{Panels, ROWS};
use crate::{Cpu, element::Element, simd::Vector, transpose};

/// Packs a matrix whose rows, which start at `offsets`, are steps along the depth. Each row of words
/// is `pitch` after the last, and is padded with zeros to whole vectors.
#[inline(never)]
pub(crate) fn rows<S: Element, T: Element>(
    cpu: &Cpu,
    (from, offsets): (&[S], &[usize]),
    columns: usize,
    (to, pitch): (&mut [f32], usize),
) {
    vectorised!(cpu, |V| for (index, offsets) in offsets.chunks(T::PER_WORD).enumerate() {
        let first = &from[offsets[0]..][..columns];
        let second = offsets.get(1).map(|&offset| &from[offset..][..columns]);
        let to = &mut to[index * pitch..][..columns.next_multiple_of(V::LANES)];
        let whole = columns - columns % V::LANES;
        let mut at = 0;
        // SAFETY: both rows have these columns, and the words have room for whole vectors.
        unsafe {
            while at < whole {
                words::<V, S, T>(first, second, at, V::LANES).write(to.as_mut_ptr().add(at));
                at += V::LANES;
            }
            if at < columns {
                words::<V, S, T>(first, second, at, columns - at).write(to.as_mut_ptr().add(at));
            }
        }
    });
}

/// As [`rows`], but into dense [`Panels`]. It takes a few rows at a time through all the panels, so
/// that it reads each row in order.
#[inline(never)]
pub(super) fn panels<T: Element>(
    cpu: &Cpu,
    (from, offsets): (&[T], &[usize]),
    columns: usize,
    to: &mut [f32],
) {
    /// The rows of words that are taken together.
    const GROUP: usize = 4;
    let height = offsets.len().div_ceil(T::PER_WORD);
    let groups = offsets.chunks_exact(GROUP * T::PER_WORD);
    let rest = groups.remainder();
    vectorised!(cpu, |V| {
        let to = &mut to[..height * columns.next_multiple_of(V::LANES)];
        let panels = Panels::new::<V>(columns);
        for (group, offsets) in groups.enumerate() {
            let mut sources = [[from; 2]; GROUP];
            for (pair, offsets) in sources.iter_mut().zip(offsets.chunks_exact(T::PER_WORD)) {
                *pair =
                    [&from[offsets[0]..][..columns], &from[offsets[T::PER_WORD - 1]..][..columns]];
            }
            for panel in panels.clone() {
                let pitch = panel.end - panel.start;
                let mut corner =
                    to.as_mut_ptr().wrapping_add(panel.start * height + group * GROUP * pitch);
                let mut at = panel.start;
                while at < panel.end {
                    macro_rules! copy {
                        ($lanes:expr) => {
                            for (row, &[first, second]) in sources.iter().enumerate() {
                                // SAFETY: the rows have these columns, and the panel has whole vectors.
                                unsafe {
                                    words::<V, T, T>(first, Some(second), at, $lanes)
                                        .write(corner.add(row * pitch));
                                }
                            }
                        };
                    }
                    if at + V::LANES <= columns {
                        copy!(V::LANES)
                    } else {
                        copy!(columns - at)
                    }
                    corner = corner.wrapping_add(V::LANES);
                    at += V::LANES;
                }
            }
        }
    });
    let done = height - rest.len().div_ceil(T::PER_WORD);
    for panel in cpu.panels(columns).filter(|_| !rest.is_empty()) {
        let to = (&mut to[panel.start * height + done * panel.len()..], panel.len());
        rows::<T, T>(cpu, (&from[panel.start..], rest), columns.min(panel.end) - panel.start, to);
    }
}

/// As [`rows`], but each [`ROWS`] columns become a dense matrix of their own, `pitch` after the last.
/// Each needs room for a vector more, whose surplus the next row overwrites.
#[inline(never)]
pub(super) fn tiles<T: Element>(
    cpu: &Cpu,
    (from, offsets): (&[T], &[usize]),
    columns: usize,
    (to, pitch): (&mut [f32], usize),
) {
    /// The rows of words that are taken together, and fill whole cache lines.
    const GROUP: usize = 8;
    assert!(offsets.iter().all(|offset| offset + columns <= from.len()));
    vectorised!(cpu, |V| {
        assert!(V::LANES >= ROWS && offsets.len().div_ceil(T::PER_WORD) * ROWS + V::LANES <= pitch);
        let to = to[..columns.div_ceil(ROWS) * pitch].as_mut_ptr();
        for (group, offsets) in offsets.chunks(GROUP * T::PER_WORD).enumerate() {
            for tile in 0..columns.div_ceil(ROWS) {
                let at = tile * ROWS;
                let corner = to.wrapping_add(tile * pitch + group * GROUP * ROWS);
                macro_rules! copy {
                    ($offsets:expr, $lanes:expr) => {
                        for (row, pair) in $offsets.chunks(T::PER_WORD).enumerate() {
                            // SAFETY: the rows and the room were checked above.
                            unsafe {
                                let first = from.get_unchecked(pair[0]..);
                                let second =
                                    pair.get(1).map(|&offset| from.get_unchecked(offset..));
                                words::<V, T, T>(first, second, at, $lanes)
                                    .write(corner.add(row * ROWS));
                            }
                        }
                    };
                }
                match offsets.get(..GROUP * T::PER_WORD) {
                    Some(whole) if at + V::LANES <= columns => copy!(whole, V::LANES),
                    _ => copy!(offsets, V::LANES.min(columns - at)),
                }
            }
        }
    });
}

/// # Safety
/// The rows must have so many elements from `at` on.
#[inline(always)]
unsafe fn words<V: Vector, S: Element, T: Element>(
    first: &[S],
    second: Option<&[S]>,
    at: usize,
    lanes: usize,
) -> V {
    // SAFETY: the caller's promise.
    unsafe {
        let first = converted::<V, S, T>(S::read(first.as_ptr().add(at), lanes));
        match second {
            _ if !T::PAIRED => first,
            Some(row) => first.paired(converted::<V, S, T>(S::read(row.as_ptr().add(at), lanes))),
            None => first.paired(V::zero()),
        }
    }
}

/// Numbers of the type `S`, as `T` has them.
#[inline(always)]
fn converted<V: Vector, S: Element, T: Element>(values: V) -> V {
    if S::PAIRED { values } else { T::round(values) }
}

/// Packs a matrix whose columns run along the depth, and are `stride` apart, into dense rows of words.
/// Those are `pitch` long, and padded with zeros.
#[inline(never)]
pub(crate) fn columns<T: Element>(
    cpu: &Cpu,
    (from, stride): (&[T], usize),
    [depth, columns]: [usize; 2],
    (to, pitch): (&mut [f32], usize),
) {
    let height = depth.div_ceil(T::PER_WORD);
    let to = &mut to[..height * pitch];
    if columns < pitch {
        to.fill(0.0);
    }
    if depth == 0 || columns == 0 {
        return;
    }
    let from = &from[..(columns - 1) * stride + depth];
    if stride.is_multiple_of(T::PER_WORD)
        && let Ok(words) = bytemuck::try_cast_slice(from)
    {
        let words = (words, stride / T::PER_WORD);
        return vectorised!(cpu, |V| transpose::block::<V>([columns, height], words, (to, pitch)));
    }
    for column in 0..columns {
        let elements = &from[column * stride..][..depth];
        let mut whole = elements.chunks_exact(T::PER_WORD);
        for (row, word) in whole.by_ref().enumerate() {
            to[row * pitch + column] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(word));
        }
        if let &[last] = whole.remainder() {
            let word: &mut [T] =
                bytemuck::cast_slice_mut(&mut to[(height - 1) * pitch + column..][..1]);
            word.copy_from_slice(&[last, T::default()]);
        }
    }
}

/// Copies `len` elements from each of `offsets` into rows that are `pitch` apart, and pads them with
/// zeros to whole vectors.
#[inline(never)]
pub(crate) fn runs<S: Element, T: Element>(
    cpu: &Cpu,
    (from, offsets): (&[S], &[usize]),
    len: usize,
    (to, pitch): (&mut [T], usize),
) {
    vectorised!(cpu, |V| for (row, &offset) in offsets.iter().enumerate() {
        let from = &from[offset..][..len];
        let to = &mut to[row * pitch..][..len.next_multiple_of(V::LANES)];
        for (to, from) in to.chunks_exact_mut(V::LANES).zip(from.chunks(V::LANES)) {
            let values: V =
                if from.len() == V::LANES { S::load(&from[..V::LANES]) } else { S::load(from) };
            T::store_rounded(converted::<V, S, T>(values), to);
        }
    });
}
