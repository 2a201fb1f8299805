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

impl GpuOptions {
    pub fn native(self) -> PyResult<purine::GpuOptions> {
        let mut options = purine::GpuOptions::default();
        options.dtype = match &*self.dtype {
            "f32" | "float32" => DType::F32,
            "bf16" | "bfloat16" => DType::BF16,
            "f16" | "float16" => DType::F16,
            other => Err(PyValueError::new_err(format!("`{other}` is not f32, bf16 or f16")))?,
        };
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
