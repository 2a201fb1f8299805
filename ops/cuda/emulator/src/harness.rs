//! Points the back end at the emulator, in this process or in a child.

use std::{
    env,
    io::Write,
    path::PathBuf,
    sync::{Once, OnceLock},
};

/// Set it, and the tests that can do so use this machine's real GPUs.
const REAL: &str = "PURINE_TEST_REAL_GPUS";

/// A folder in which the emulator goes by the names of NVIDIA's libraries.
pub struct Emulator {
    folder: PathBuf,
}

impl Emulator {
    /// The emulator that Cargo built with this test. Where it cannot run, this says that the test is
    /// skipped, and why.
    pub fn find() -> Option<&'static Self> {
        static FOUND: OnceLock<Result<Emulator, &str>> = OnceLock::new();
        let found = FOUND.get_or_init(Self::link).as_ref();
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        // Written directly, because the test harness hides what `eprintln!` prints.
        found.inspect_err(|why| _ = writeln!(std::io::stderr(), "skipped {test}: {why}")).ok()
    }

    #[cfg(not(target_os = "linux"))]
    fn link() -> Result<Self, &'static str> {
        Err("the GPU emulator runs only on Linux")
    }

    #[cfg(target_os = "linux")]
    fn link() -> Result<Self, &'static str> {
        let test = env::current_exe().expect("a test has a path");
        let library = test.with_file_name("libpurine_emulator.so");
        if !library.exists() {
            return Err("the GPU emulator is not beside this program");
        }
        std::process::Command::new("g++")
            .arg("--version")
            .output()
            .map_err(|_| "the GPU emulator needs g++")?;
        let folder = library.with_file_name("emulator");
        std::fs::create_dir_all(&folder).expect("Cargo's folder is writable");
        for name in [
            "cuda.so.1",
            "nvrtc.so.12",
            "nvrtc.so.13",
            "cublas.so.12",
            "cublas.so.13",
            "cublasLt.so.12",
            "cublasLt.so.13",
            "cudnn.so.9",
            "nccl.so.2",
        ] {
            // It fails only if the link is there already.
            let _ = std::os::unix::fs::symlink(
                "../libpurine_emulator.so",
                folder.join(format!("lib{name}")),
            );
        }
        Ok(Self { folder })
    }

    /// The variables that make a process use it.
    pub fn variables(&self) -> [(&'static str, PathBuf); 2] {
        [
            ("PURINE_CUDA_PATH", self.folder.clone()),
            ("PURINE_KERNEL_CACHE", self.folder.join("cache")),
        ]
    }

    /// Gives this process emulated GPUs, or the real ones if `PURINE_TEST_REAL_GPUS` is set. It is
    /// false if the test must be skipped.
    pub fn gpus_here() -> bool {
        static SET: Once = Once::new();
        let adopt = |emulator: &Self| {
            // SAFETY: the tests read the environment only through `std`, which locks it.
            let set = |(name, value)| unsafe { env::set_var(name, value) };
            SET.call_once(|| emulator.variables().into_iter().for_each(set));
        };
        Self::is_replaced() || Self::find().map(adopt).is_some()
    }

    /// Whether [`gpus_here`](Self::gpus_here) gives real GPUs.
    pub fn is_replaced() -> bool {
        env::var_os(REAL).is_some()
    }
}
