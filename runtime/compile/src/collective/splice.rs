//! The op that cuts blobs into slices, bundles them, and puts them together again.

use std::ops::Range;

use purine_core::{
    Backward, Batching, BlobId, BlobType, Graph, Op, Result, Shape, Site, bail, ensure,
};
use purine_ops::{
    Blob, Compute, Kernel, Layouts, Signature,
    extend::extend_many,
    op::{
        permute::permute,
        shape::{concat, narrow, reshape},
    },
    reference::Array,
};
use serde::{Deserialize, Serialize};

use super::partition::sizes;

/// Some elements of a blob, counted as they lie in memory.
pub type Stretch = (BlobId, Range<usize>);

/// One stretch of each input, end to end. Images and filters are counted with their channels last.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Splice {
    ranges: Vec<Range<usize>>,
    shape: Shape,
}

/// All of a blob.
pub fn whole(graph: &Graph, blob: BlobId) -> Result<Stretch> {
    Ok((blob, 0..graph[blob].ty.shape.elements(0)?))
}

/// The stretches as a blob of this shape.
pub fn splice(graph: &mut Graph, parts: &[Stretch], shape: Shape, site: &Site) -> Result<BlobId> {
    let (inputs, ranges): (Vec<_>, _) = parts.iter().cloned().unzip();
    graph.apply(Splice { ranges, shape }, &inputs, site)
}

/// The stretches as one vector. A vector that is already there is not copied.
pub fn flatten(graph: &mut Graph, parts: &[Stretch], site: &Site) -> Result<BlobId> {
    let shape = Shape::from([parts.iter().map(|(_, range)| range.len()).sum::<usize>()]);
    match parts {
        &[(only, _)] if graph[only].ty.shape == shape => Ok(only),
        _ => splice(graph, parts, shape, site),
    }
}

impl Op for Splice {
    const NAME: &'static str = "splice";

    fn infer(&self, inputs: &[BlobType]) -> Result<Vec<BlobType>> {
        let Some(first) = inputs.first() else { bail!("it needs at least one input") };
        ensure!(inputs.len() == self.ranges.len(), "it needs one range for each input");
        let mut total = 0usize;
        for (input, range) in inputs.iter().zip(&self.ranges) {
            let inside = range.start <= range.end && range.end <= input.shape.elements(0)?;
            ensure!(inside && input.dtype == first.dtype, "{input} has no {range:?} to splice");
            total = total.saturating_add(range.len());
        }
        let fits = !self.shape.has_batch() && total == self.shape.elements(0)?;
        ensure!(fits, "{total} elements are not of shape {}", self.shape);
        Ok(vec![BlobType::new(first.dtype, self.shape.clone())])
    }

    fn gradient(&self, backward: &mut Backward) -> Result<()> {
        backward.undefined()
    }

    fn batching(&self, _: &[BlobType]) -> Batching {
        Batching::Mixes
    }
}

/// The row-major position of the element that lies at `index` in memory.
pub fn position(dims: &[usize], index: usize) -> usize {
    let &[_, channels, height, width] = dims else { return index };
    let (pixels, pixel) = (height * width, index / channels);
    (pixel / pixels * channels + index % channels) * pixels + pixel % pixels
}

impl Compute for Splice {
    fn reference(&self, inputs: &[Array], outputs: &mut [Array]) {
        let values = inputs.iter().zip(&self.ranges).flat_map(|(input, range)| {
            range.clone().map(|index| input.values[position(&input.dims, index)])
        });
        let Array { dims, values: out, .. } = &mut outputs[0];
        values.enumerate().for_each(|(index, value)| out[position(dims, index)] = value);
    }

    fn cpu(&self, signature: &Signature) -> Result<Kernel> {
        let (ranges, size) = (self.ranges.clone(), signature.outputs[0].dtype.size());
        Kernel::new(move |io| {
            let mut rest = io.output::<u8>(0);
            for (index, range) in ranges.iter().enumerate() {
                let to;
                (to, rest) = rest.split_at_mut(size * range.len());
                io.cpu.copy(to, &io.input(index)[size * range.start..size * range.end]);
            }
        })
    }

    // On a GPU it is made of views, and at most one concatenation.
    fn staged(
        &self,
        graph: &mut Graph,
        inputs: &[BlobId],
        site: &Site,
    ) -> Result<Option<Vec<BlobId>>> {
        let sizes = sizes(&graph.types(inputs))?;
        let are_images: Vec<bool> = inputs.iter().map(|&x| graph[x].ty.shape.len() == 4).collect();
        let wire = |inputs: &[Blob]| {
            let stretch = |(index, range): (usize, &Range<usize>)| {
                let input = &inputs[index];
                let stored =
                    if are_images[index] { permute(input, &[0, 2, 3, 1]) } else { input.clone() };
                narrow(&reshape(&stored, [sizes[index]]), 0, range.start, range.len())
            };
            let stretches: Vec<Blob> = self.ranges.iter().enumerate().map(stretch).collect();
            let joined = match &stretches[..] {
                [only] => only.clone(),
                several => concat(&Vec::from_iter(several), 0),
            };
            let &[count, channels, height, width] = &self.shape[..] else {
                return Ok(vec![reshape(&joined, self.shape.clone())]);
            };
            Ok(vec![permute(&reshape(&joined, [count, height, width, channels]), &[0, 3, 1, 2])])
        };
        extend_many(graph, inputs, site, wire).map(Some)
    }

    fn layouts(&self) -> Layouts {
        Layouts::ChannelsLast
    }
}
