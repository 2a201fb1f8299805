//! Random data in the shapes that a model takes, for timing.

use purine_core::{DType, ErrorKind, Result, Setting, Sizes};
use purine_data::Dataset;
use purine_ops::network::{SAMPLES, TARGETS};

use super::{Model, tables::embedding_rows};

impl Model {
    /// One batch of random samples and targets that repeats without end, for timing. For GPUs and
    /// jobs the samples are bytes, as images are, since moving them is a part of each step.
    pub fn synthetic_data(&self, batch_size: usize) -> Result<Dataset> {
        let ports = self.ports();
        let samples = ports.samples()?;
        let sizes = self.usual_sizes(&Sizes::new())?;
        let intake = self.intake()?;
        let output = ports.output.map(|output| &self.graph[output].ty.shape);
        // Class scores come last for tokens, and second for pixels.
        let widths = output.into_iter().flat_map(|shape| [shape.get(1), shape.last()]);
        let classes = widths.filter_map(|dim| dim?.fixed().ok()).min().unwrap_or(1);

        let mut columns = Vec::new();
        for &blob in ports.inputs.iter().chain(&ports.all_targets) {
            let mut name = self.graph.label(blob);
            if intake.makes(name) {
                continue;
            }
            let ty = self.batched(blob)?;
            let mut ty = ty.with_shape(ty.shape.at(&sizes)?);
            let mut bound = embedding_rows(&self.graph, blob).unwrap_or(1);
            if ports.all_targets.contains(&blob) {
                bound = classes;
            }
            // The ranks of a job must all have the same data, whatever their devices.
            let is_moved = self.uses_gpus() || self.machine.job.size() > 1;
            if blob == samples && ty.dtype.is_float() && is_moved {
                ty.dtype = DType::U8;
                bound = 256;
            }
            if ports.inputs.len() == 1 && ports.all_targets.len() <= 1 {
                name = if blob == samples { SAMPLES } else { TARGETS };
            }
            columns.push((name, ty, bound));
        }
        Dataset::synthetic(&columns, batch_size).map_err(|error| match error.kind() {
            ErrorKind::Memory => {
                error.hint("The samples alone need a smaller {}", [Setting::named("batch_size")])
            }
            _ => error,
        })
    }
}
