//! How the operands of a collective are cut into segments, and who owns each.

use std::ops::Range;

use purine_core::{BlobType, Rank, Result, bail, ensure};

use super::Group;

/// The segments of a collective's operands. They need not be even, and a rank may own any number.
#[derive(Clone, Debug, Default)]
pub struct Partition {
    /// The owner of each segment.
    pub owners: Vec<Rank>,
    /// If given, the segments are vectors of these lengths, cut from the operands' elements as they
    /// lie in memory, end to end. Otherwise each operand is a segment, of any shape.
    pub lens: Option<Vec<usize>>,
    /// Whether the owners are services outside the step, which then owns no segment itself.
    pub served: bool,
}

/// Where a stretch of a segment lies.
pub struct Overlap {
    pub segment: usize,
    pub in_segment: Range<usize>,
    pub operand: usize,
    pub in_operand: Range<usize>,
}

impl Partition {
    /// One segment for each member, from so many elements in all.
    pub fn even(group: &Group, elements: usize) -> Self {
        let count = group.ranks.len();
        let len = |index: usize| elements * (index + 1) / count - elements * index / count;
        Self {
            owners: group.ranks.clone(),
            lens: Some((0..count).map(len).collect()),
            served: false,
        }
    }

    /// One operand for each of these owners.
    pub fn by_operand(owners: Vec<Rank>) -> Self {
        Self { owners, lens: None, served: false }
    }

    /// Whether a segment is this member's.
    pub fn is_own(&self, segment: usize, group: &Group) -> bool {
        !self.served && self.owners[segment] == group.me
    }

    /// The type of each segment of these operands.
    pub(super) fn types(&self, operands: &[BlobType]) -> Result<Vec<BlobType>> {
        let Some(first) = operands.first() else { bail!("it needs at least one operand") };
        let types = match &self.lens {
            None => operands.to_vec(),
            Some(lens) => {
                let elements: usize = sizes(operands)?.iter().sum();
                let covered: usize = lens.iter().sum();
                ensure!(covered == elements, "its segments have {covered} of {elements} elements");
                lens.iter().map(|&len| first.with_shape([len])).collect()
            }
        };
        ensure!(types.len() == self.owners.len(), "it needs one owner for each segment");
        Ok(types)
    }

    /// The types of this member's segments.
    pub(super) fn own_types(&self, operands: &[BlobType], group: &Group) -> Result<Vec<BlobType>> {
        let types = self.types(operands)?.into_iter().enumerate();
        Ok(types.filter(|(segment, _)| self.is_own(*segment, group)).map(|(_, ty)| ty).collect())
    }
}

/// The number of elements of each operand.
pub fn sizes(operands: &[BlobType]) -> Result<Vec<usize>> {
    operands.iter().map(|ty| ty.shape.elements(0)).collect()
}

/// The stretches that segments of these lengths have in common with operands of these sizes, in order.
pub fn overlaps(lens: &[usize], sizes: &[usize]) -> Vec<Overlap> {
    let mut overlaps = Vec::new();
    let mut operand = 0;
    let mut taken = 0;
    for (segment, &len) in lens.iter().enumerate() {
        let mut filled = 0;
        while filled < len {
            let count = (len - filled).min(sizes[operand] - taken);
            let in_segment = filled..filled + count;
            overlaps.push(Overlap {
                segment,
                in_segment,
                operand,
                in_operand: taken..taken + count,
            });
            filled += count;
            taken += count;
            if taken == sizes[operand] {
                operand += 1;
                taken = 0;
            }
        }
    }
    overlaps
}
