//! GPUs and their options.

use purine::DType;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::error::detached;

/// The fields of the package's `GpuOptions`.
#[derive(FromPyObject)]
pub struct GpuOptions {
    dtype: String,
    tf32: bool,
    deterministic: bool,
    cudnn: bool,
    graphs: bool,
    nccl: Option<bool>,
}

/// The type for activations that has this name.
pub fn precision(name: &str) -> PyResult<DType> {
    match name {
        "f32" | "float32" => Ok(DType::F32),
        "bf16" | "bfloat16" => Ok(DType::BF16),
        "f16" | "float16" => Ok(DType::F16),
        other => Err(PyValueError::new_err(format!("`{other}` is not f32, bf16 or f16"))),
    }
}

impl GpuOptions {
    pub fn native(self) -> PyResult<purine::GpuOptions> {
        let mut options = purine::GpuOptions::default();
        options.dtype = precision(&self.dtype)?;
        (options.tf32, options.deterministic) = (self.tf32, self.deterministic);
        (options.cudnn, options.graphs) = (self.cudnn, self.graphs);
        options.nccl = self.nccl;
        Ok(options)
    }
}

#[pyfunction]
pub fn gpus(py: Python) -> PyResult<Vec<String>> {
    Ok(detached(py, purine::gpus)?.iter().map(ToString::to_string).collect())
}
