//! The declarations through which we call cuBLASLt and NCCL are those of NVIDIA's headers. Each is
//! written out as a C++ assertion, which `g++` checks.

use std::{
    env,
    ffi::c_void,
    io::Write,
    mem::offset_of,
    process::{Command, Stdio},
};

use cudarc::{
    cublas::sys::cublasOperation_t,
    cublaslt::sys::{CUstream_st, *},
    nccl::sys::*,
};
use purine_cuda::nccl::CONFIG;

/// Lists the folders that hold `cublasLt.h`, `nccl.h` and what they include.
const HEADERS: &str = "PURINE_TEST_CUDA_HEADERS";

const NCCL_PREAMBLE: &str = "\
#include <limits.h>
#include <nccl.h>
constexpr ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
";

const SOURCES: [&str; 5] = [
    include_str!("../src/nccl/handle.rs"),
    include_str!("../src/nccl/call.rs"),
    include_str!("../src/lt/mod.rs"),
    include_str!("../src/lt/descriptors.rs"),
    include_str!("../src/lt/matmul.rs"),
];

/// A type that C++ has too.
trait Foreign {
    fn name() -> String;
}

impl<T: Foreign> Foreign for *mut T {
    fn name() -> String {
        format!("{} *", T::name())
    }
}

impl<T: Foreign> Foreign for *const T {
    fn name() -> String {
        format!("{} const *", T::name())
    }
}

macro_rules! foreign {
    (renamed: $($ours:ty = $theirs:literal),+; same: $($same:ident),+) => {
        $(impl Foreign for $ours { fn name() -> String { $theirs.into() } })+
        $(impl Foreign for $same { fn name() -> String { stringify!($same).into() } })+
    };
}

foreign! {
    renamed: c_void = "void", i32 = "int", i64 = "int64_t", u64 = "uint64_t", usize = "size_t",
        std::ffi::c_char = "char", cudarc::nccl::sys::CUstream_st = "CUstream_st";
    same: CUstream_st, cublasComputeType_t, cublasLtContext, cublasLtMatmulAlgo_t,
        cublasLtMatmulDescAttributes_t, cublasLtMatmulDescOpaque_t, cublasLtMatmulHeuristicResult_t,
        cublasLtMatmulPreferenceAttributes_t, cublasLtMatmulPreferenceOpaque_t,
        cublasLtMatrixLayoutAttribute_t, cublasLtMatrixLayoutOpaque_t, cublasStatus_t, cudaDataType_t,
        ncclComm, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId
}

macro_rules! signatures {
    (@one $($parameter:ident)*) => {
        impl<Output: Foreign, $($parameter: Foreign),*> Foreign for unsafe fn($($parameter),*) -> Output {
            fn name() -> String {
                let parameters: &[String] = &[$($parameter::name()),*];
                format!("{}({})", Output::name(), parameters.join(", "))
            }
        }
    };
    () => { signatures!(@one); };
    ($first:ident $($rest:ident)*) => {
        signatures!(@one $first $($rest)*);
        signatures!($($rest)*);
    };
}
signatures!(A B C D E F G H I J K L M N O P);

fn name_of<T: Foreign>(_: T) -> String {
    T::name()
}

/// Each function is given with a `_` for each parameter.
macro_rules! functions {
    ($($function:ident($($parameter:ty),*)),+) => {
        [$(format!(
            "std::is_same_v<decltype({}), {}>",
            stringify!($function),
            name_of($function as unsafe fn($($parameter),*) -> _)
        )),+]
    };
}

macro_rules! constants {
    ($($enum:ident: $($constant:ident)+;)+) => {
        [$(
            format!("sizeof({}) == {}", stringify!($enum), size_of::<$enum>()),
            $(format!("{} == {}", stringify!($constant), $enum::$constant as i64),)+
        )+]
    };
}

macro_rules! layouts {
    ($($struct:ident: $($field:ident)+;)+) => {
        [$(
            format!("sizeof({}) == {}", stringify!($struct), size_of::<$struct>()),
            format!("alignof({}) == {}", stringify!($struct), align_of::<$struct>()),
            $(format!(
                "offsetof({}, {}) == {}",
                stringify!($struct),
                stringify!($field),
                offset_of!($struct, $field)
            ),)+
        )+]
    };
}

fn nccl_claims() -> Vec<String> {
    let functions = functions!(
        ncclGetVersion(_),
        ncclGetLastError(_),
        ncclGetUniqueId(_),
        ncclCommInitRankConfig(_, _, _, _, _),
        ncclCommGetAsyncError(_, _),
        ncclCommAbort(_),
        ncclGroupStart(),
        ncclGroupEnd(),
        ncclAllReduce(_, _, _, _, _, _, _),
        ncclReduceScatter(_, _, _, _, _, _, _),
        ncclAllGather(_, _, _, _, _, _),
        ncclReduce(_, _, _, _, _, _, _, _),
        ncclBroadcast(_, _, _, _, _, _, _)
    );
    let constants = constants! {
        ncclResult_t: ncclSuccess ncclUnhandledCudaError ncclSystemError ncclRemoteError ncclInProgress;
        ncclDataType_t: ncclUint8 ncclInt64 ncclFloat16 ncclBfloat16 ncclFloat32 ncclFloat64;
        ncclRedOp_t: ncclSum;
    };
    let layouts = layouts! { ncclUniqueId: internal; };
    [&functions[..], &constants, &layouts, &nccl_config_claims()].concat()
}

/// Each release may add fields to the configuration, and reads only as many bytes as it is given.
fn nccl_config_claims() -> Vec<String> {
    let mut claims = vec![format!("sizeof(ncclConfig_t) >= {}", CONFIG.size)];
    macro_rules! fields {
        ($($field:ident)+) => {$(claims.push(format!(
            "offsetof(ncclConfig_t, {0}) == {1} && sizeof(initial.{0}) == {2}",
            stringify!($field),
            offset_of!(ncclConfig_t, $field),
            size_of_val(&CONFIG.$field)
        ));)+};
    }
    fields!(size magic version blocking cgaClusterSize minCTAs maxCTAs netName splitShare);
    macro_rules! left_alone {
        ($($field:ident)+) => {
            $(claims.push(format!("initial.{} == {}", stringify!($field), CONFIG.$field));)+
        };
    }
    left_alone!(magic cgaClusterSize minCTAs maxCTAs splitShare);
    claims.push(format!("NCCL_VERSION(2, 18, 0) == {}", CONFIG.version));
    claims
}

fn cublas_lt_claims() -> Vec<String> {
    let functions = functions!(
        cublasLtGetVersion(),
        cublasLtCreate(_),
        cublasLtMatmulDescCreate(_, _, _),
        cublasLtMatmulDescSetAttribute(_, _, _, _),
        cublasLtMatmulDescDestroy(_),
        cublasLtMatrixLayoutCreate(_, _, _, _, _),
        cublasLtMatrixLayoutSetAttribute(_, _, _, _),
        cublasLtMatrixLayoutDestroy(_),
        cublasLtMatmulPreferenceCreate(_),
        cublasLtMatmulPreferenceSetAttribute(_, _, _, _),
        cublasLtMatmulPreferenceDestroy(_),
        cublasLtMatmulAlgoGetHeuristic(_, _, _, _, _, _, _, _, _, _),
        cublasLtMatmul(_, _, _, _, _, _, _, _, _, _, _, _, _, _, _, _)
    );
    let constants = constants! {
        cudaDataType_t: CUDA_R_16F CUDA_R_16BF CUDA_R_32F;
        cublasOperation_t: CUBLAS_OP_N CUBLAS_OP_T;
        cublasComputeType_t: CUBLAS_COMPUTE_32F CUBLAS_COMPUTE_32F_FAST_TF32;
        cublasStatus_t: CUBLAS_STATUS_SUCCESS CUBLAS_STATUS_ALLOC_FAILED CUBLAS_STATUS_NOT_SUPPORTED;
        cublasLtEpilogue_t: CUBLASLT_EPILOGUE_DEFAULT CUBLASLT_EPILOGUE_RELU CUBLASLT_EPILOGUE_BIAS
            CUBLASLT_EPILOGUE_RELU_BIAS CUBLASLT_EPILOGUE_BGRADB;
        cublasLtReductionScheme_t: CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        cublasLtMatmulDescAttributes_t: CUBLASLT_MATMUL_DESC_TRANSA CUBLASLT_MATMUL_DESC_TRANSB
            CUBLASLT_MATMUL_DESC_EPILOGUE CUBLASLT_MATMUL_DESC_BIAS_POINTER
            CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE;
        cublasLtMatrixLayoutAttribute_t: CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT
            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
        cublasLtMatmulPreferenceAttributes_t: CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES;
    };
    let layouts = layouts! {
        cublasLtMatmulAlgo_t: data;
        cublasLtMatmulHeuristicResult_t: algo workspaceSize state wavesCount reserved;
    };
    [&functions[..], &constants, &layouts].concat()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
}

#[test]
fn every_function_and_constant_that_is_used_is_among_the_claims() {
    let claims = [cublas_lt_claims(), nccl_claims()].concat().join(" ");
    let is_foreign = |word: &&str| {
        let is_nccls = word.strip_prefix("nccl").is_some_and(|rest| !rest.is_empty());
        let is_lts = ["cublasLt", "CUBLAS", "CUDA_"].iter().any(|start| word.starts_with(start));
        (is_nccls || is_lts) && !word.ends_with("_t")
    };
    for used in SOURCES.into_iter().flat_map(words).filter(is_foreign) {
        assert!(words(&claims).any(|claimed| claimed == used), "{used} is not checked");
    }
}

#[test]
fn cublas_lts_header_agrees_with_our_declarations() {
    assert_hold_in_cpp("#include <cublasLt.h>\n", &cublas_lt_claims());
}

#[test]
fn nccls_header_agrees_with_our_declarations() {
    assert_hold_in_cpp(NCCL_PREAMBLE, &nccl_claims());
}

fn assert_hold_in_cpp(preamble: &str, claims: &[String]) {
    let Some(folders) = env::var_os(HEADERS) else {
        _ = writeln!(std::io::stderr(), "skipped checking NVIDIA's headers: {HEADERS} is not set");
        return;
    };
    let mut source = format!("#include <type_traits>\n{preamble}");
    source.extend(claims.iter().map(|claim| format!("static_assert({claim}, \"{claim}\");\n")));
    let mut compiler = Command::new("g++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-xc++", "-"]).stdin(Stdio::piped());
    for folder in env::split_paths(&folders) {
        compiler.arg("-isystem").arg(folder);
    }
    let mut compiler = compiler.spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "g++ has said above what differs");
}
