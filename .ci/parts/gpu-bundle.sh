# The GPU bundle packs, and runs to its end on the emulator. Takes options of gpu_check.py.
build_extension dev
PYTHONPATH=$PWD/python with_torch bench/gpu_twins.py
with_python bench/gpu_bundle.py --profile dev
# This leaves the emulator under the names of NVIDIA's libraries.
cargo test --workspace --locked --test emulator
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
python3 -m tarfile -e target/gpu-bundle.tar.xz "$folder"
export PURINE_CUDA_PATH=$PWD/target/debug/deps/emulator
with_torch "$folder/gpu-bundle/gpu_check.py" --rehearse --batch 4 --seconds 3600 \
    --out target/gpu-rehearsal "$@"
