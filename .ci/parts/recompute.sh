# --recompute keeps a third of a 12-layer transformer's activations, for at most 35% more time. Takes options of recompute.py.
build_extension release
with_python bench/recompute.py --programs "${CARGO_TARGET_DIR:-target}/release" "$@"
