//! The calls of NCCL that make up one end of a collective. They work on the operands where those
//! lie, so nothing is cut out or joined.

use purine_core::{BlobType, DType, Result};
use purine_cuda::nccl::Pattern;

use super::Kind;
use crate::collective::{
    Group, Partition,
    partition::{Overlap, overlaps, sizes},
};

/// A byte of one of an op's inputs, or of one of its outputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub operand: usize,
    pub byte: usize,
}

/// A call whose operands have no addresses yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transfer {
    pub pattern: Pattern,
    pub dtype: DType,
    pub count: usize,
    pub from: Option<Position>,
    pub to: Option<Position>,
}

impl Transfer {
    /// The same transfer in an op that has so many inputs and outputs before those of its end.
    pub fn after(self, inputs: usize, outputs: usize) -> Self {
        Self {
            from: self.from.map(|it| Position { operand: inputs + it.operand, ..it }),
            to: self.to.map(|it| Position { operand: outputs + it.operand, ..it }),
            ..self
        }
    }
}

/// One all-reduce for each operand.
pub fn of_all_reduce(operands: &[BlobType]) -> Result<Vec<Transfer>> {
    let transfer = |(operand, count): (usize, usize)| {
        let start = Some(Position { operand, byte: 0 });
        let dtype = operands[operand].dtype;
        Transfer { pattern: Pattern::AllReduce, dtype, count, from: start, to: start }
    };
    Ok(sizes(operands)?.into_iter().enumerate().map(transfer).collect())
}

/// Those of a reduce-scatter from these whole operands, or of an all-gather into them. NCCL's own
/// need even parts, so any other stretch is a reduction to its owner, or a broadcast from it.
pub fn of_segments(
    kind: Kind,
    partition: &Partition,
    group: &Group,
    wholes: &[BlobType],
) -> Result<Vec<Transfer>> {
    let sizes = sizes(wholes)?;
    let overlaps = overlaps(partition.lens.as_ref().unwrap_or(&sizes), &sizes);
    let own: Vec<usize> =
        (0..partition.owners.len()).filter(|&segment| partition.is_own(segment, group)).collect();
    let mut transfers = Vec::new();
    let mut rest = &overlaps[..];
    while let Some(first) = rest.first() {
        let is_even = begins_with_even_parts(rest, partition, group);
        let parts;
        (parts, rest) = rest.split_at(if is_even { group.ranks.len() } else { 1 });

        let dtype = wholes[first.operand].dtype;
        let whole =
            Position { operand: first.operand, byte: dtype.size() * first.in_operand.start };
        let segment = parts.iter().find_map(|part| {
            let operand = own.binary_search(&part.segment).ok()?;
            Some(Position { operand, byte: dtype.size() * part.in_segment.start })
        });
        let owner = partition.owners[first.segment];
        let root = group.ranks.iter().take_while(|&&rank| rank != owner).count();
        let (pattern, from, to) = match kind {
            Kind::AllGather if is_even => (Pattern::AllGather, segment, Some(whole)),
            Kind::AllGather => (Pattern::Broadcast(root), segment, Some(whole)),
            _ if is_even => (Pattern::ReduceScatter, Some(whole), segment),
            _ => (Pattern::Reduce(root), Some(whole), segment),
        };
        transfers.push(Transfer { pattern, dtype, count: first.in_operand.len(), from, to });
    }
    Ok(transfers)
}

/// Whether the first stretches are equal parts of one operand, one for each member in turn.
fn begins_with_even_parts(overlaps: &[Overlap], partition: &Partition, group: &Group) -> bool {
    let Some(parts) = overlaps.get(..group.ranks.len()) else { return false };
    parts.iter().zip(&group.ranks).all(|(part, &rank)| {
        partition.owners[part.segment] == rank
            && part.operand == parts[0].operand
            && part.in_operand.len() == parts[0].in_operand.len()
    })
}

#[cfg(test)]
mod tests {
    use purine_core::Rank;

    use super::*;

    #[test]
    fn even_parts_take_one_call_and_any_other_stretch_a_call_of_its_own() {
        let [first, second] = [Rank(1), Rank(3)];
        let group = Group { ranks: vec![first, second], me: second };
        let owners = vec![first, second, second, first];
        let partition = Partition { owners, lens: Some(vec![3, 4, 2, 2]), served: false };
        let wholes = [BlobType::f32([2, 3]), BlobType::f32([5])];
        let calls = |kind| {
            let place = |position: Option<Position>| position.map(|it| (it.operand, it.byte));
            let transfers = of_segments(kind, &partition, &group, &wholes).unwrap().into_iter();
            Vec::from_iter(transfers.map(|it| (it.pattern, it.count, place(it.from), place(it.to))))
        };
        assert_eq!(
            calls(Kind::ReduceScatter),
            [
                (Pattern::ReduceScatter, 3, Some((0, 0)), Some((0, 0))),
                (Pattern::Reduce(1), 1, Some((1, 0)), Some((0, 12))),
                (Pattern::Reduce(1), 2, Some((1, 4)), Some((1, 0))),
                (Pattern::Reduce(0), 2, Some((1, 12)), None),
            ]
        );
        assert_eq!(
            calls(Kind::AllGather),
            [
                (Pattern::AllGather, 3, Some((0, 0)), Some((0, 0))),
                (Pattern::Broadcast(1), 1, Some((0, 12)), Some((1, 0))),
                (Pattern::Broadcast(1), 2, Some((1, 0)), Some((1, 4))),
                (Pattern::Broadcast(0), 2, None, Some((1, 12))),
            ]
        );
    }
}
