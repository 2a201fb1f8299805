# Three ranks are killed and resumed 50 times, and memory stays flat over 100,000 steps, also with --shard. Takes options of soak.py.
use_purine
python3 bench/soak.py "$PROGRAMS/purine-run" "$@"
