//! Loads each of NVIDIA's libraries once, checks its version, and says what to do if it is unfit.

use std::{env, sync::OnceLock};

use cudarc::driver::sys::CUresult::CUDA_ERROR_NO_DEVICE;

use crate::{
    Error, Result,
    foreign::{self, Library},
    hardware::Hardware,
    locate::{self, PATH_VARIABLE},
    self_test,
};

/// The versions of CUDA whose libraries have the functions as they are declared.
const OLDEST_CUDA: i32 = 12;
const NEWEST_CUDA: i32 = 13;

/// The compute capability of the oldest GPUs that CUDA 13 and cuDNN 9.11 have kept.
const TURING: u32 = 75;
const FIRST_CUDNN_TO_NEED_TURING: usize = 91100;
const CUDNN_BEFORE_TURING: &str = "\"nvidia-cudnn-cu12<9.11\"";

/// NCCL 2.18, whose communicators take the configuration as it is declared.
pub const OLDEST_NCCL: i32 = 21800;

/// Starts the driver, and gives the newest CUDA that both it and Purine can use.
pub fn driver() -> Result<i32> {
    static DRIVER: OnceLock<Result<i32>> = OnceLock::new();
    // SAFETY: the pointer is to a local.
    let start = || unsafe {
        let (library, name) = (&foreign::driver::LIBRARY, file("libcuda.so.1", "nvcuda.dll"));
        if open(library, std::slice::from_ref(&name)).is_none() {
            return Err(Error::unavailable(format_args!(
                "there is no NVIDIA driver on this machine ({name} cannot be loaded). Install \
                 one, pass the GPUs into the container, or run on the CPU"
            )));
        }
        let mut version = 0;
        call!(driver::cuDriverGetVersion(&mut version))?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        if major < OLDEST_CUDA {
            return Err(Error::unavailable(format_args!(
                "the NVIDIA driver is for CUDA {major}.{minor}, and Purine needs {OLDEST_CUDA}.0: \
                 install driver 525 or newer"
            )));
        }
        let cause = match function!(driver::cuInit(_))?(0) {
            0 => return Ok(major.min(NEWEST_CUDA)),
            status if status == CUDA_ERROR_NO_DEVICE as u32 => {
                format!("the NVIDIA driver sees no GPU{}", visible_devices())
            }
            status => library.check(status, "starting the NVIDIA driver").unwrap_err().message,
        };
        Err(Error::unavailable(format_args!("{cause}. See what `nvidia-smi` says")))
    };
    DRIVER.get_or_init(start).clone()
}

/// A remark for messages about missing GPUs, if some are being hidden.
pub fn visible_devices() -> String {
    let list = env::var("CUDA_VISIBLE_DEVICES");
    list.map(|list| format!(", with CUDA_VISIBLE_DEVICES={list:?}")).unwrap_or_default()
}

/// Loads NVRTC, and gives its version. It works without a driver.
pub fn nvrtc() -> Result<[i32; 2]> {
    static NVRTC: OnceLock<Result<[i32; 2]>> = OnceLock::new();
    let load = || {
        let name =
            |major| file(&format!("libnvrtc.so.{major}"), &format!("nvrtc64_{major}0_0.dll"));
        let cuda = driver().unwrap_or(NEWEST_CUDA);
        open_for(cuda, &foreign::nvrtc::LIBRARY, ["NVRTC", "nvidia-cuda-nvrtc"], name)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(nvrtc::nvrtcVersion(&mut major, &mut minor)) }?;
        // NVRTC opens this by name. On Windows, and in the wheels of 13.0, that finds it only if it
        // is loaded already. If it is nowhere, compiling says so.
        let builtins = file(
            &format!("libnvrtc-builtins.so.{major}.{minor}"),
            &format!("nvrtc-builtins64_{major}{minor}.dll"),
        );
        std::mem::forget(locate::open(&[builtins]));
        Ok([major, minor])
    };
    NVRTC.get_or_init(load).clone()
}

/// Loads cuBLAS, and gives its major version.
fn cublas() -> Result<i32> {
    static CUBLAS: OnceLock<Result<i32>> = OnceLock::new();
    let name = |major| file(&format!("libcublas.so.{major}"), &format!("cublas64_{major}.dll"));
    let load = || open_for(driver()?, &foreign::cublas::LIBRARY, ["cuBLAS", "nvidia-cublas"], name);
    CUBLAS.get_or_init(load).clone()
}

/// Loads the cuBLASLt that comes with cuBLAS, and gives its version, such as 130002.
pub fn cublas_lt() -> Result<usize> {
    static LT: OnceLock<Result<usize>> = OnceLock::new();
    let load = || {
        let library = &foreign::cublaslt::LIBRARY;
        let major = cublas()?;
        let name = file(&format!("libcublasLt.so.{major}"), &format!("cublasLt64_{major}.dll"));
        if open(library, std::slice::from_ref(&name)).is_none() {
            return Err(Error::unavailable(format_args!("there is no {name}")));
        }
        type Version = unsafe extern "C" fn() -> usize;
        let address = library.symbol("cublasLtGetVersion")?;
        // SAFETY: that is the function's type.
        Ok(unsafe { std::mem::transmute::<usize, Version>(address)() })
    };
    LT.get_or_init(load).clone()
}

/// Loads the libraries that a GPU of this compute capability cannot do without.
pub fn load_for(capability: u32) -> Result<()> {
    let [nvrtc, _] = nvrtc()?;
    let newest = nvrtc.max(cublas()?);
    if capability < TURING && newest > OLDEST_CUDA {
        return Err(Error::unavailable(format_args!(
            "CUDA {newest} has dropped sm_{capability}, which needs CUDA {OLDEST_CUDA}'s libraries. {}",
            install("nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12")
        )));
    }
    Ok(())
}

/// Loads cuDNN, and gives its version, such as 91002. It can make plans without a driver.
pub fn cudnn() -> Result<usize> {
    static CUDNN: OnceLock<Result<usize>> = OnceLock::new();
    let load = || {
        let library = &foreign::cudnn::LIBRARY;
        let cuda = driver().unwrap_or(NEWEST_CUDA);
        let package = if has_gpu_before_turing() {
            CUDNN_BEFORE_TURING.into()
        } else {
            format!("nvidia-cudnn-cu{cuda}")
        };
        let unfit = |cause: String| Error::unavailable(format!("{cause}. {}", install(&package)));
        if open(library, &[file("libcudnn.so.9", "cudnn64_9.dll")]).is_none() {
            return Err(unfit("cuDNN 9 is not installed".into()));
        }
        type Version = unsafe extern "C" fn() -> usize;
        // SAFETY: that is the type of both functions.
        let ask =
            |name| Ok(unsafe { std::mem::transmute::<usize, Version>(library.symbol(name)?)() });
        match ask("cudnnGetCudartVersion")? / 1000 {
            built if built <= cuda as usize => ask("cudnnGetVersion"),
            built => {
                Err(unfit(format!("cuDNN is for CUDA {built}, but the driver for CUDA {cuda}")))
            }
        }
    };
    CUDNN.get_or_init(load).clone()
}

/// Loads cuDNN for a GPU of this compute capability, and gives its version. One that has dropped the
/// GPU may start all the same, and fail only as it convolves.
pub fn cudnn_for(capability: u32) -> Result<usize> {
    let version = cudnn()?;
    if capability < TURING && version >= FIRST_CUDNN_TO_NEED_TURING {
        return Err(Error::unavailable(format_args!(
            "cuDNN {} has dropped sm_{capability}. {}",
            dotted(version),
            install(CUDNN_BEFORE_TURING)
        )));
    }
    Ok(version)
}

/// Loads NCCL, and gives its version, such as 22707.
pub fn nccl() -> Result<i32> {
    static NCCL: OnceLock<Result<i32>> = OnceLock::new();
    let load = || {
        if !cfg!(target_os = "linux") {
            return Err(Error::unavailable("NCCL exists only for Linux"));
        }
        let cuda = if has_gpu_before_turing() { OLDEST_CUDA } else { driver()? };
        let advice = install(&format!("-U nvidia-nccl-cu{cuda}"));
        if open(&foreign::nccl::LIBRARY, &["libnccl.so.2".into()]).is_none() {
            return Err(Error::unavailable(format_args!("NCCL is not installed. {advice}")));
        }
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(nccl::ncclGetVersion(&mut version)) }?;
        if version < OLDEST_NCCL {
            let oldest = dotted(OLDEST_NCCL as usize);
            return Err(Error::unavailable(format_args!("NCCL is older than {oldest}. {advice}")));
        }
        Ok(version)
    };
    NCCL.get_or_init(load).clone()
}

/// Each library's name, and what was found of it or else what to do. Without a GPU, none is needed,
/// so only an NVRTC that was found is listed.
pub fn libraries() -> Vec<(&'static str, Result<String>)> {
    let capability = oldest_capability().unwrap_or(TURING);
    let compiler = nvrtc().and_then(|[major, minor]| {
        self_test::compile(capability)?;
        Ok(format!("{major}.{minor}, which compiles a kernel"))
    });
    let (Ok(cuda), Some(_)) = (driver(), oldest_capability()) else {
        return Vec::from_iter(nvrtc().is_ok().then_some(("NVRTC", compiler)));
    };
    vec![
        ("driver", Ok(format!("runs CUDA {cuda}"))),
        ("NVRTC", compiler),
        ("cuBLAS", cublas().map(|major| major.to_string())),
        ("cuDNN", cudnn_for(capability).map(dotted)),
        ("NCCL", describe_nccl()),
    ]
}

fn describe_nccl() -> Result<String> {
    let version = dotted(nccl()? as usize);
    self_test::start_nccl()?;
    Ok(format!("{version}, which starts on GPU 0"))
}

/// A version of cuDNN or NCCL, as people write it.
fn dotted(version: usize) -> String {
    format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
}

/// That of the oldest GPU which this process can see.
fn oldest_capability() -> Option<u32> {
    let count = driver().and_then(|_| Hardware::count()).ok()?;
    (0..count).flat_map(|index| Hardware::get(index)?.capability()).min()
}

fn has_gpu_before_turing() -> bool {
    oldest_capability().is_some_and(|capability| capability < TURING)
}

fn file(unix: &str, windows: &str) -> String {
    if cfg!(windows) { windows } else { unix }.into()
}

fn install(package: &str) -> String {
    format!("Run `pip install {package}`, or set {PATH_VARIABLE} to the folder that has it")
}

/// Gives the index of the name that was found.
fn open(library: &Library, names: &[String]) -> Option<usize> {
    let (index, open) = locate::open(names)?;
    library.open.set(open).ok().map(|()| index)
}

/// Opens a part of the toolkit, and gives its major version. That is the newest which the driver can
/// run, unless a GPU needs the oldest and that is installed anywhere.
fn open_for(
    cuda: i32,
    library: &Library,
    [title, package]: [&str; 2],
    name: impl Fn(i32) -> String,
) -> Result<i32> {
    let wanted = if has_gpu_before_turing() { OLDEST_CUDA } else { cuda };
    let names_from = |newest| (OLDEST_CUDA..=newest).rev().map(&name).collect::<Vec<_>>();
    // A machine's newer GPUs can do without the oldest.
    let open_from = |newest| Some(newest - open(library, &names_from(newest))? as i32);
    open_from(wanted).or_else(|| open_from(cuda)).ok_or_else(|| {
        let advice = install(&format!("{package}{}", if wanted == 12 { "-cu12" } else { "" }));
        let names = names_from(wanted).join(" or ");
        Error::unavailable(format!("{title} is missing or too old: there is no {names}. {advice}"))
    })
}
