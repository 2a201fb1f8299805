//! The driver: devices, contexts, modules and launches.

mod copies;
mod graphs;
mod streams;

use std::{
    cell::RefCell,
    env,
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem::ManuallyDrop,
    path::PathBuf,
};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdevice_attribute::*, CUfunction, CUmodule,
    CUresult, CUresult::*, CUstream, CUuuid,
};

use crate::{
    kernel::Kernel,
    machine::{CURRENT, Outcome, Work, context, log, machine, require, setting},
    module::Module,
};

thread_local! {
    /// The contexts on the thread's stack below the current one. It has no destructor, since those of
    /// other thread-local values may call the driver.
    static COVERED: RefCell<ManuallyDrop<Vec<usize>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

fn gpus() -> usize {
    setting("GPUS").unwrap_or(4)
}

fn device(number: c_int) -> Outcome<usize> {
    require(machine().started, CUDA_ERROR_NOT_INITIALIZED, "cuInit must come first")?;
    require((number as usize) < gpus(), CUDA_ERROR_INVALID_DEVICE, "there is no such device")?;
    Ok(number as usize)
}

/// A context's handle is its GPU's index and one.
fn owner(context: CUcontext) -> Outcome<usize> {
    require(
        (1..=gpus()).contains(&(context as usize)),
        CUDA_ERROR_INVALID_CONTEXT,
        "no such context",
    )?;
    Ok(context as usize - 1)
}

/// GPU 2 is newer than any that NVRTC knows, and GPU 3 is too old for bf16.
fn capability(device: usize) -> c_int {
    [80, 80, 100, setting("OLD_GPU").unwrap_or(75)][device % 4]
}

pub fn uuid_of(device: usize) -> [c_char; 16] {
    let mut uuid = [device as c_char; 16];
    uuid[0] = setting::<u8>("HOST").unwrap_or(0) as c_char;
    uuid
}

/// Where the emulator goes by the names of NVIDIA's libraries.
fn own_folder() -> Result<PathBuf, String> {
    let path = env::var_os("PURINE_CUDA_PATH").ok_or("PURINE_CUDA_PATH must name the emulator")?;
    Ok(env::split_paths(&path).next().unwrap_or_default())
}

fn can_reach(device: usize, peer: usize) -> bool {
    device + peer == 1
}

export! {
    CUresult = CUDA_SUCCESS;

    fn cuDriverGetVersion(version: *mut c_int) {
        *version = setting("DRIVER").unwrap_or(13000);
        Ok(())
    }

    fn cuInit(flags: c_uint) {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "cuInit takes no flags")?;
        machine().started = gpus() > 0;
        if gpus() > 0 { Ok(()) } else { Err(CUDA_ERROR_NO_DEVICE) }
    }

    fn cuGetErrorString(status: CUresult, text: *mut *const c_char) {
        *text = format!("{status:?}\0").leak().as_ptr().cast();
        Ok(())
    }

    fn cuDeviceGetCount(count: *mut c_int) {
        device(0).map(|_| *count = gpus() as c_int)
    }

    fn cuDeviceGet(handle: *mut CUdevice, ordinal: c_int) {
        device(ordinal).map(|_| *handle = ordinal)
    }

    fn cuDeviceGetName(to: *mut c_char, len: c_int, handle: CUdevice) {
        let name = c"emulated GPU".to_bytes_with_nul();
        device(handle).map(|_| to.copy_from(name.as_ptr().cast(), name.len().min(len as usize)))
    }

    fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, handle: CUdevice) {
        device(handle).map(|device| (*uuid).bytes = uuid_of(device))
    }

    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, handle: CUdevice) {
        let capability = capability(device(handle)?);
        *value = match attribute {
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => capability / 10,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => capability % 10,
            // So few that even small blobs make threads go round their loops.
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 1,
            _ => return require(false, CUDA_ERROR_NOT_SUPPORTED, "the attribute is not emulated"),
        };
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, handle: CUdevice) {
        device(handle).map(|device| *context = (device + 1) as _)
    }

    fn cuCtxGetCurrent(context: *mut CUcontext) {
        *context = CURRENT.get().map_or(0, |device| device + 1) as _;
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: CUcontext) {
        let covered = CURRENT.replace(Some(owner(context)?));
        COVERED.with_borrow_mut(|stack| stack.extend(covered));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: *mut CUcontext) {
        require(CURRENT.get().is_some(), CUDA_ERROR_INVALID_CONTEXT, "the thread has no context")?;
        let popped = CURRENT.replace(COVERED.with_borrow_mut(|stack| stack.pop()));
        *context = popped.map_or(0, |device| device + 1) as _;
        Ok(())
    }

    fn cuCtxSetCurrent(context: CUcontext) {
        CURRENT.set((!context.is_null()).then(|| owner(context)).transpose()?);
        Ok(())
    }

    fn cuDeviceCanAccessPeer(possible: *mut c_int, own: CUdevice, peer: CUdevice) {
        *possible = can_reach(device(own)?, device(peer)?).into();
        Ok(())
    }

    fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) {
        let (peer, (mut machine, device)) = (owner(peer)?, context()?);
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags are reserved")?;
        require(peer != device, CUDA_ERROR_INVALID_CONTEXT, "a context is not its own peer")?;
        require(can_reach(device, peer), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "they are not peers")?;
        if machine.peers.contains(&[device, peer]) {
            return Err(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
        }
        machine.peers.push([device, peer]);
        Ok(())
    }

    fn cuModuleLoadData(handle: *mut CUmodule, image: *const c_void) {
        let (device, text) = (context()?.1, CStr::from_ptr(image.cast()).to_string_lossy());
        let target = text.lines().next().and_then(|line| line.strip_prefix("// ")?.split_once('_'));
        let (kind, built) = target.ok_or(CUDA_ERROR_INVALID_IMAGE)?;
        let (built, own): (c_int, _) = (built.parse().or(Err(CUDA_ERROR_INVALID_IMAGE))?, capability(device));
        // PTX runs on every later GPU, and a cubin only within its major version.
        let runs = built <= own && (kind == "compute" || built / 10 == own / 10);
        require(runs, CUDA_ERROR_NO_BINARY_FOR_GPU, "the image is for another GPU")?;
        // Without the line that names the target, every GPU's module is one file in the cache.
        let source = text.split_once('\n').unwrap_or_default().1;
        match own_folder().and_then(|cache| Module::load(source, device, &cache)) {
            Ok(module) => *handle = Box::into_raw(Box::new(module)).cast(),
            Err(cause) => require(false, CUDA_ERROR_INVALID_PTX, &cause)?,
        }
        Ok(())
    }

    fn cuModuleGetFunction(handle: *mut CUfunction, module: CUmodule, name: *const c_char) {
        let (module, name) = (&*module.cast::<Module>(), CStr::from_ptr(name).to_string_lossy());
        require(module.device == context()?.1, CUDA_ERROR_INVALID_HANDLE, "another context's module")?;
        let kernel = module.kernel(&name).ok_or(CUDA_ERROR_NOT_FOUND)?;
        log(format_args!("function {name}"));
        *handle = Box::into_raw(Box::new(kernel)).cast();
        Ok(())
    }

    fn cuLaunchKernel(
        function: CUfunction,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        across: c_uint,
        down: c_uint,
        deep: c_uint,
        shared: c_uint,
        stream: CUstream,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void
    ) {
        let (kernel, (mut machine, device)) = (&*function.cast::<Kernel>(), context()?);
        require(kernel.device == device, CUDA_ERROR_INVALID_HANDLE, "another context's kernel")?;
        let shape = [[x, y, z], [across, down, deep]];
        let limits = [i32::MAX as u32, 65535, 65535, 1024, 1024, 64];
        let fits = shape.as_flattened().iter().zip(limits).all(|(side, most)| (1..=most).contains(side));
        require(fits && across * down * deep <= 1024, CUDA_ERROR_INVALID_VALUE, "the grid is out of range")?;
        let plain = shared == 0 && extra.is_null();
        require(plain, CUDA_ERROR_NOT_SUPPORTED, "dynamic shared memory and `extra` are not emulated")?;
        let (stream, arguments) = (machine.stream(stream, device)?, kernel.copy_arguments(arguments));
        let run = move |view: &_, rng: &mut _| kernel.run(shape, &arguments, view, rng);
        machine.submit(stream, Work::new(format!("kernel {}", kernel.name), run))
    }
}
