# Our declarations of cuBLASLt and NCCL agree with NVIDIA's headers, in CUDA 12 and 13. Downloads 1.5 GB.
command -v g++ >/dev/null || apt_packages g++

# against NAME PACKAGE...: checks the headers of these wheels.
against() {
    pip_environment "$@"
    local folders=("$PURINE_CACHE/$1"/lib/python*/site-packages/nvidia/*/include)
    PURINE_TEST_CUDA_HEADERS=$(IFS=:; echo "${folders[*]}") cargo test --workspace --locked --test headers
}

against headers-13 'nvidia-cublas==13.*' 'nvidia-cuda-runtime==13.*' 'nvidia-cuda-crt==13.*' 'nvidia-cuda-cccl==13.*' \
    nvidia-nccl-cu13
against headers-12 'nvidia-cublas-cu12==12.1.*' 'nvidia-cuda-runtime-cu12==12.1.*' 'nvidia-cuda-nvcc-cu12==12.1.*' 'nvidia-cuda-cccl-cu12==12.*' \
    'nvidia-nccl-cu12==2.18.*'
