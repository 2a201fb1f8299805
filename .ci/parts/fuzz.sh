# Fuzzes each parser under a memory cap. Arguments: the seconds for each (600), and which (all).
seconds=${1:-600}
parsers=${*:2}
home=${CARGO_TARGET_DIR:-target}/fuzz
host=$(rustc --print host-tuple)

# With a target named, build scripts go without the instrumentation, which they could not link.
RUSTFLAGS="-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
-Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
-Cllvm-args=-sanitizer-coverage-trace-compares" \
    cargo build --locked --quiet -p purine-fuzz --features libfuzzer-sys --target "$host" \
    --target-dir "$home" --config profile.dev.package.purine-cpu.opt-level=0

fuzz() {
    mkdir -p "$home/$1"
    scratch=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
    TMPDIR=$scratch PURINE_FUZZ=$1 PURINE_FUZZ_SEEDS=$home/$1 "$home/$host/debug/fuzz" "$home/$1" \
        -max_total_time="$seconds" -rss_limit_mb=2048 -timeout=20 -artifact_prefix="$home/$1-" \
        >"$home/$1.log" 2>&1
    status=$?
    rm -rf "$scratch"
    echo "$1: $(grep -E -A1 -m1 'panicked|ERROR' "$home/$1.log" || tail -n 1 "$home/$1.log")"
    [ $status = 0 ] || { echo "See $home/$1.log. Keep the input in fuzz/found once it is refused"; return 1; }
}
export -f fuzz
export home host seconds
# shellcheck disable=SC2086
printf '%s\n' ${parsers:-$(sed -n 's/^ *("\([a-z]*\)", [a-z]*::.*/\1/p' fuzz/src/lib.rs)} |
    xargs -P "$(nproc)" -I {} bash -c 'fuzz {}'
