# The Rust tests for Windows, built with MinGW and run under Wine. Arguments go to `cargo test`.
apt_packages gcc-mingw-w64-x86-64 wine wine64
export WINEPREFIX=$PURINE_CACHE/wine WINEDEBUG=-all PURINE_TEST_CASES=4

# Rust's standard library draws random bytes from a library that Wine 8 lacks.
if [ ! -f "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" ]; then
    wineboot --init
    x86_64-w64-mingw32-gcc -shared -x c - -ladvapi32 \
        -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" <<'C'
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(void *bytes, ULONG count);
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) {
    return SystemFunction036(bytes, (ULONG)count);
}
C
fi

export CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
# Under Wine, LMDB's own library is denied access to the file that it writes.
writes_lmdb=(streamed_photos_resume a_run_on_a_failing_s3 caffes_blue_green_red a_damaged_lmdb
    every_format_gives_back each_seed_is_sound)
# loom runs its threads on stacks of its own, which a panic cannot unwind there.
loom=(each_node_runs_once_in_each_step a_loop_runs_each_chunk_once neither_a_task_nor_its_end)
if [ $# = 0 ]; then
    echo "Skipped, since Wine cannot write an LMDB: ${writes_lmdb[*]}" >&2
    echo "Skipped, since loom aborts under Wine: ${loom[*]}" >&2
    set -- --tests -- "${writes_lmdb[@]/#/--skip=}" "${loom[@]/#/--skip=}"
fi
cross_test x86_64-pc-windows-gnu "$@"
