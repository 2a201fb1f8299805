//! Calls into NVIDIA's libraries, with cudarc's declarations of their functions.
//!
//! cudarc's own loader is passed by. It takes whichever `libcublas.so` the system has, however old,
//! over a wheel's; it panics at a missing function; and it returns status codes as enums that lack
//! those of newer libraries.

use std::{ffi::CStr, sync::OnceLock};

use crate::{Error, ErrorKind, Result};

/// One of the libraries, once [`library`](crate::library) has opened it.
pub struct Library {
    name: &'static str,
    pub open: OnceLock<libloading::Library>,
    /// What a status code other than zero means.
    explain: fn(u32) -> (ErrorKind, String),
}

impl Library {
    /// The address of a function.
    pub fn symbol(&self, function: &str) -> Result<usize> {
        // SAFETY: the symbol is only taken as an address.
        let found =
            |open: &libloading::Library| unsafe { open.get::<usize>(function).ok().map(|s| *s) };
        self.open.get().and_then(found).ok_or_else(|| {
            Error::unavailable(format_args!(
                "this {} lacks {function}: install a newer one",
                self.name
            ))
        })
    }

    pub fn check(&self, status: u32, function: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let (kind, cause) = (self.explain)(status);
        Err(Error {
            kind,
            message: format!("{function} failed: {cause} ({} error {status})", self.name),
        })
    }
}

/// The type of one of cudarc's wrappers, which gives that of the C function behind it.
pub trait Declaration: Sized {
    type Foreign: Copy;

    /// # Safety
    /// The address must be that of the function which is declared.
    unsafe fn at(self, address: usize) -> Self::Foreign {
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&address) }
    }
}

macro_rules! declarations {
    () => {
        impl<Status> Declaration for unsafe fn() -> Status {
            type Foreign = unsafe extern "C" fn() -> u32;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<Status, $first, $($rest),*> Declaration for unsafe fn($first, $($rest),*) -> Status {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> u32;
        }
        declarations!($($rest)*);
    };
}
declarations!(A B C D E F G H I J K L M N O P Q R S T U V W);

/// A function that returns a status, given a `_` for each argument. It needs `unsafe`.
macro_rules! function {
    ($library:ident::$function:ident($($parameter:ty),*)) => {{
        static ADDRESS: std::sync::OnceLock<$crate::Result<usize>> = std::sync::OnceLock::new();
        let declared: unsafe fn($($parameter),*) -> _ = cudarc::$library::sys::$function;
        let find = || $crate::foreign::$library::LIBRARY.symbol(stringify!($function));
        ADDRESS.get_or_init(find).clone().map(|at| $crate::foreign::Declaration::at(declared, at))
    }};
}

/// Calls a function and checks its status. It needs `unsafe`.
macro_rules! call {
    (@type $argument:expr) => { _ };
    ($library:ident::$function:ident($($argument:expr),* $(,)?)) => {
        match function!($library::$function($(call!(@type $argument)),*)) {
            Ok(function) => {
                $crate::foreign::$library::LIBRARY.check(function($($argument),*), stringify!($function))
            }
            Err(missing) => Err(missing),
        }
    };
}

macro_rules! libraries {
    ($($module:ident, $name:literal, $explain:expr;)+) => {
        $(pub mod $module {
            use super::*;
            pub static LIBRARY: Library = Library { name: $name, open: OnceLock::new(), explain: $explain };
        })+
    };
}

libraries! {
    driver, "CUDA", |status| {
        let kind = if status == 2 { ErrorKind::Memory } else { ErrorKind::Failed };
        (kind, drivers_words(status).unwrap_or_else(|| "unknown error".into()))
    };
    nvrtc, "NVRTC", |status| match status {
        1 => (ErrorKind::Memory, "out of memory".into()),
        6 => (ErrorKind::Failed, "the source does not compile".into()),
        7 => (ErrorKind::Failed, "libnvrtc-builtins is missing or of another version".into()),
        _ => (ErrorKind::Failed, "see nvrtcResult".into()),
    };
    cublas, "cuBLAS", cublas_status;
    cublaslt, "cuBLASLt", cublas_status;
    cudnn, "cuDNN", |status| match status {
        1002 | 1008 => (ErrorKind::Failed, "a part of cuDNN is missing or of another version".into()),
        3000..4000 => (ErrorKind::Unavailable, "not supported".into()),
        4004 => (ErrorKind::Memory, "the GPU is out of memory".into()),
        _ => (ErrorKind::Failed, "see cudnnStatus_t".into()),
    };
    nccl, "NCCL", |status| {
        let cause = match status {
            1 => "a call to CUDA failed",
            2 => "a call to the system or the network failed",
            6 => "another rank has ended, or cannot be reached",
            _ => "see ncclResult_t",
        };
        (ErrorKind::Failed, nccls_words().unwrap_or_else(|| cause.into()))
    };
}

fn cublas_status(status: u32) -> (ErrorKind, String) {
    match status {
        3 => (ErrorKind::Memory, "the GPU is out of memory".into()),
        15 => (ErrorKind::Unavailable, "not supported".into()),
        _ => (ErrorKind::Failed, "see cublasStatus_t".into()),
    }
}

fn drivers_words(status: u32) -> Option<String> {
    type Describe = unsafe extern "C" fn(u32, *mut *const std::ffi::c_char) -> u32;
    let (address, mut text) = (driver::LIBRARY.symbol("cuGetErrorString").ok()?, std::ptr::null());
    // SAFETY: that is the function's type, and it gives a static string or null.
    unsafe {
        std::mem::transmute::<usize, Describe>(address)(status, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into())
    }
}

/// What NCCL last warned of, if anything.
fn nccls_words() -> Option<String> {
    type LastError = unsafe extern "C" fn(*mut std::ffi::c_void) -> *const std::ffi::c_char;
    let address = nccl::LIBRARY.symbol("ncclGetLastError").ok()?;
    // SAFETY: that is the function's type. It needs no communicator, and gives a static string.
    let text = unsafe {
        let text = std::mem::transmute::<usize, LastError>(address)(std::ptr::null_mut());
        CStr::from_ptr(text.as_ref()?)
    };
    Some(text.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}
