//! Shows that a GPU can be used, by taking a small kernel all the way from its text to its result.

use std::{
    ptr,
    time::{Duration, Instant},
};

use crate::{
    Error, Gpu, Memory, Result, Role,
    compile::compile_text,
    nccl::{Communicator, Membership, UniqueId},
};

/// How long NCCL may take to start for one rank.
const NCCL_PATIENCE: Duration = Duration::from_secs(30);

const KERNEL: &str =
    "extern \"C\" __global__ void roots(float *x) { x[threadIdx.x] = sqrtf(x[threadIdx.x]); }";

/// Compiles a small kernel, whatever the cache holds.
pub(crate) fn compile(capability: u32) -> Result<Vec<u8>> {
    compile_text("self_test.cu", KERNEL, capability)
}

/// Connects a communicator of one rank, on the first GPU.
pub(crate) fn start_nccl() -> Result<()> {
    let membership = Membership { id: UniqueId::new()?, gpu: Gpu::get(0)?, rank: 0, size: 1 };
    let start = Instant::now();
    let cause_to_abort = move || {
        let is_late = start.elapsed() > NCCL_PATIENCE;
        is_late.then(|| format!("NCCL did not start within {NCCL_PATIENCE:?}"))
    };
    Communicator::new(membership, cause_to_abort)?.connect()
}

impl Gpu {
    /// Compiles a kernel, whatever the cache holds, runs it, and checks its result.
    pub fn try_kernel(&'static self) -> Result<()> {
        let image = compile(self.capability())?;
        let mut values = [4f32, 9.0];
        let memory = Memory::holding(self, bytemuck::bytes_of(&values))?;
        let stream = self.stream(Role::Chores);
        let mut start = memory.start();
        let mut arguments = [(&raw mut start).cast()];
        let mut module = ptr::null_mut();
        let mut kernel = ptr::null_mut();
        let _current = self.make_current()?;
        // SAFETY: the image is NVRTC's, the pointers are to locals, and each thread has its value.
        unsafe {
            call!(driver::cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            call!(driver::cuModuleGetFunction(&mut kernel, module, c"roots".as_ptr()))?;
            let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
            call!(driver::cuLaunchKernel(
                kernel, 1, 1, 1, 2, 1, 1, 0, stream.raw, arguments, extra
            ))?;
        }
        memory.read(bytemuck::bytes_of_mut(&mut values))?;
        if values != [2.0, 3.0] {
            let message = format!("{self} gives {values:?} as the square roots of 4 and 9");
            return Err(Error::failed(message));
        }
        Ok(())
    }
}
