//! Stands in for the CUDA driver, NVRTC, cuBLAS, cuBLASLt, cuDNN and NCCL, underneath the unchanged back end.
//! It is for tests alone, and shows whether calls and kernels are right, never how fast they are.
//!
//! - Kernels are the real sources, compiled by `g++` with a check on every load and store.
//! - Nothing runs until the host waits. Streams then take turns in a seeded random order, as do the
//!   branches of a graph, the blocks of a grid and the threads of a block. New memory holds NaNs, and
//!   so does each block's shared memory. So a missing event, barrier or write gives a wrong result.
//! - A module is compiled once, and kept beside the emulator under a hash of its text.
//! - `intrinsics.h` has what kernels may use: shuffles, votes, vectors and mathematical functions.
//!   The only atomic is `atomicInc`, and there is no dynamic shared memory.
//! - Each function has cudarc's signature, which comes from NVIDIA's headers, and refuses what
//!   NVIDIA's documentation says that it refuses.
//!
//! Tests link this crate for [`Emulator`], and the back end loads it as a shared library. These
//! variables set it up:
//!
//! | `PURINE_EMULATOR_…` | Default | Meaning |
//! |---|---|---|
//! | `SEED` | 0 | Decides every order |
//! | `GPUS` | 4 | Only GPUs 0 and 1 can reach each other directly |
//! | `HOST` | 0 | Processes with the same number, up to 255, share their GPUs |
//! | `MEMORY` | 4096 | MiB on each GPU |
//! | `DRIVER`, `CUDNN_CUDA` | 13000 | The CUDA that the driver runs, and that cuDNN is built for |
//! | `OLD_GPU` | 75 | The compute capability of GPU 3 |
//! | `CUDNN` | 91900 | Its version |
//! | `CUDNN_REFUSES` | | A GPU for which cuDNN makes no handle |
//! | `ENGINES` | `right` | cuDNN's engines, between commas: `right`, `wrong`, `failing`, `refusing`, `greedy` for workspace, or `even`, which takes no odd batch |
//! | `NO_FUSION` | | With 1, cuDNN has no engine for a convolution with an epilogue |
//! | `NO_RESTORING` | | With 1, cuDNN cannot restore a plan from its text |
//! | `LT` | `right` | cuBLASLt's algorithms, between commas: `right`, `slow`, `wrong`, `unbiased`, `nan`, `zero`, `idle` or `failing` |
//! | `LT_VERSION` | 130000 | Its version |
//! | `GEMM_DELAY` | 0 | The milliseconds that each product of plain cuBLAS waits |
//! | `GEMM_FACTOR` | 1 | What each such product is wrongly multiplied by |
//! | `NCCL` | 22707 | Its version |
//! | `NCCL_FAULT` | | `refusing` to start, `silent` as it starts, `wrong` in its sums, `breaking` after ten groups, or `swapping` the calls of each group |
//! | `NO_BUILTINS` | | With 1, NVRTC fails as it does without `libnvrtc-builtins` |
//! | `IGNORE_WAITS` | | `A,B`: stream A no longer waits for the events of stream B |
//! | `LOG` | | A file that gets a line for each call and task of interest |

#![allow(unsafe_code)]

mod harness;

pub use harness::Emulator;

/// Defines functions under NVIDIA's names, and checks each against cudarc's declaration. A body
/// gives `Ok(())` or the status to return.
#[cfg(target_os = "linux")]
macro_rules! export {
    ($status:ty = $success:expr; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)+) => {
        $(#[unsafe(no_mangle)]
        #[allow(non_snake_case, unused_unsafe, clippy::redundant_closure_call)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $status {
            const _: unsafe fn($($type),*) -> $status = sys::$name;
            // SAFETY: the caller keeps the contract of NVIDIA's function.
            let outcome: Result<(), $status> = (|| unsafe { $body })();
            outcome.err().unwrap_or($success)
        })+
    };
}

#[cfg(target_os = "linux")]
#[path = "."]
mod emulated {
    pub mod blas;
    pub mod block;
    pub mod dnn;
    pub mod driver;
    pub mod kernel;
    pub mod lt;
    pub mod machine;
    pub mod memory;
    pub mod module;
    pub mod nccl;
    pub mod numbers;
    pub mod nvrtc;
    #[cfg(test)]
    mod tests;
}
#[cfg(target_os = "linux")]
use emulated::*;
