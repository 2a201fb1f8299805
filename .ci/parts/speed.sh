# Times the training of the zoo and of imported models beside PyTorch. Takes options of benchmark.py.
build_extension release
python3 bench/benchmark.py "$@"
