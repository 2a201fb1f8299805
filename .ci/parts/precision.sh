# In bf16, LeNet and a language model end within the spread of f32's seeds. Takes options of precision.py.
apt_packages dataset-fashion-mnist
build_extension dev
PURINE_EMULATE_BF16=1 with_python bench/precision.py --programs "${CARGO_TARGET_DIR:-target}/debug" "$@"
