# The benchmarks of jobs on two hosts, and the simulation of larger ones. Arguments go to them.
apt_packages iproute2
use_mpi
if [ -z "${PROGRAMS:-}" ]; then
    build_extension release
    PROGRAMS=${CARGO_TARGET_DIR:-target}/release
fi
PROGRAMS=$PROGRAMS with_python -m pytest -q bench/test_simulation.py
python3 -u bench/distributed.py --binaries "$PROGRAMS" "$@"
