# Outside the checkout, a wheel for glibc 2.17, a git URL and cargo install each train LeNet.
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target}
unset PYTHONPATH

# learned: passes on the output of a run, and fails unless its last line has an accuracy over 0.7.
learned() {
    tee /dev/stderr | tail -n 1 | grep -E "accuracy['\"]: ?0\.[7-9]" >/dev/null
}

# try_package NAME REQUIREMENT: installs the package in a new environment, and uses all its parts.
try_package() (
    cd "$scratch"
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check "$2"
    "$1/bin/python" "$checkout/python/examples/lenet.py" | learned
    "$1/bin/purine" save lenet "$1.purine"
    "$1/bin/purine-run" "$1.purine" --epochs 3 --json | learned
)

try_wheel() {
    pip_environment wheel 'maturin[zig]'
    PATH=$PURINE_CACHE/wheel/bin:$PATH maturin build --release --zig --compatibility manylinux2014 --out "$scratch"
    try_package wheel "$(echo "$scratch"/purine-*-abi3-*manylinux_2_17_*.whl)[mpi]"
    (cd "$scratch" && wheel/bin/mpiexec -n 2 wheel/bin/python "$checkout/python/examples/split_model.py" | learned)
}

try_git() {
    try_package git "git+file://$checkout"
}

try_cargo() (
    cd "$scratch"
    cargo install --locked --git "file://$checkout" --root cargo purine-cli
    cargo/bin/purine-run lenet --epochs 3 --json | learned
)

[ $# != 0 ] || set -- wheel git cargo
for way in "$@"; do
    "try_$way"
done
