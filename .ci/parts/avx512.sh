# Tests the kernels for AVX-512 and its bf16 against a model of those instructions, on any processor with AVX2.
cargo test --locked -p purine-cpu --features avx512-model --lib --test primitives \
    --config profile.dev.package.purine-cpu.opt-level=1 -- "$@"
