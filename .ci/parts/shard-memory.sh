# 384 MiB of weights train with Adam on four ranks in 640 MiB each, and resume on others. Takes options of shard_memory.py.
build_extension dev
with_python bench/shard_memory.py --programs "${CARGO_TARGET_DIR:-target}/debug" "$@"
