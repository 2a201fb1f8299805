//! The table that cuts the parameters into slices and gives each an owner. Every rank computes the
//! same one, from sizes alone.

use std::ops::Range;

use purine_compile::collective::Partition;
use purine_core::Rank;

/// Tensors with fewer elements are bundled, and larger ones are cut no finer than this. A message of
/// 16 KiB costs about as much to send as to start.
const SMALLEST: usize = 1 << 12;
/// No slice has more, so that a slice's update is short and can overlap the next one's transfer.
const LARGEST: usize = 1 << 18;

/// What travels as one message: a stretch of one large parameter, or several small ones whole.
#[derive(Clone, Debug)]
pub struct Slice {
    /// Parameters by their index, each with a range of its elements as they lie in memory.
    pub pieces: Vec<(usize, Range<usize>)>,
    pub owner: Rank,
}

impl Slice {
    pub fn len(&self) -> usize {
        self.pieces.iter().map(|(_, range)| range.len()).sum()
    }
}

/// The numbers of the slices that share their collectives: those of one large parameter, or the one
/// that bundles several small ones.
pub type Bucket = Range<usize>;

/// In the order in which the forward pass needs them.
pub fn buckets(slices: &[Slice]) -> Vec<Bucket> {
    let mut end = 0;
    let bucket = |slices: &[Slice]| {
        end += slices.len();
        end - slices.len()..end
    };
    slices.chunk_by(|a, b| a.pieces[0].0 == b.pieces[0].0).map(bucket).collect()
}

/// The slices of a bucket as the segments of a collective.
pub fn partition(slices: &[Slice]) -> Partition {
    Partition {
        owners: slices.iter().map(|slice| slice.owner).collect(),
        lens: Some(slices.iter().map(Slice::len).collect()),
        served: false,
    }
}

/// Slices for parameters of these sizes, which are in the order that the forward pass needs them. So
/// are the slices. Each large tensor is spread over the owners, since all links should be busy
/// whichever gradient has just been made, and their shares are chosen to even out the totals.
pub fn cut(sizes: &[usize], owners: &[Rank]) -> Vec<Slice> {
    let mut groups: Vec<Vec<(usize, Range<usize>)>> = Vec::new();
    let (mut bundle, mut bundled) = (Vec::new(), 0);
    for (parameter, &size) in sizes.iter().enumerate() {
        if size >= SMALLEST {
            groups.push(vec![(parameter, 0..size)]);
            continue;
        }
        bundle.push((parameter, 0..size));
        bundled += size;
        if bundled >= SMALLEST {
            groups.push(std::mem::take(&mut bundle));
            bundled = 0;
        }
    }
    groups.extend(Some(bundle).filter(|bundle| !bundle.is_empty()));
    // The largest come last, and make up for what the small ones left uneven.
    groups.sort_by_key(|pieces| if let [(_, range)] = &pieces[..] { range.len() } else { 0 });

    let mut loads: Vec<(usize, Rank)> = owners.iter().map(|&owner| (0, owner)).collect();
    let mut slices = Vec::new();
    for pieces in groups {
        loads.sort_unstable();
        let [(parameter, ref all)] = pieces[..] else {
            let slice = Slice { pieces, owner: loads[0].1 };
            loads[0].0 += slice.len();
            slices.push(slice);
            continue;
        };
        let mut count = (all.len() / SMALLEST).clamp(1, loads.len());
        let level = |count: usize, loads: &[(usize, Rank)]| {
            (all.len() + loads[..count].iter().map(|(load, _)| load).sum::<usize>()).div_ceil(count)
        };
        while level(count, &loads) < loads[count - 1].0 {
            count -= 1;
        }
        let (level, mut start) = (level(count, &loads), 0);
        for (load, owner) in &mut loads[..count] {
            let share = (level - *load).min(all.len() - start);
            let parts = share.div_ceil(LARGEST);
            slices.extend((0..parts).map(|part| {
                let range = start + share * part / parts..start + share * (part + 1) / parts;
                Slice { pieces: vec![(parameter, range)], owner: *owner }
            }));
            (*load, start) = (*load + share, start + share);
        }
    }
    slices.sort_by_key(|slice| (slice.pieces[0].0, slice.pieces[0].1.start));
    slices
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cover_each_element_once_and_load_the_owners_evenly() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let owners: Vec<_> = (0..rng.u32(1..40)).map(Rank).collect();
            let mut sizes: Vec<_> =
                (0..rng.usize(1..30)).map(|_| 2f64.powf(19.0 * rng.f64()) as usize).collect();
            sizes.push(3 << 20);
            let (mut next, mut loads) = (vec![0; sizes.len()], vec![0; owners.len()]);
            for slice in cut(&sizes, &owners) {
                assert!((1..=LARGEST).contains(&slice.len()));
                loads[slice.owner.0 as usize] += slice.len();
                for (parameter, range) in slice.pieces {
                    assert_eq!(std::mem::replace(&mut next[parameter], range.end), range.start);
                }
            }
            assert_eq!(next, sizes);
            assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= owners.len());
        }
    }
}
