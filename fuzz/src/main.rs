//! Runs libFuzzer on the parser that `PURINE_FUZZ` names. `.ci/extended fuzz` builds and drives it.

#![no_main]

use std::{env, fs, path::Path, sync::OnceLock};

use purine_fuzz::Bench;

static BENCH: OnceLock<Bench> = OnceLock::new();

fn set_up() -> Bench {
    let bench = Bench::new(&env::var("PURINE_FUZZ").expect("PURINE_FUZZ must name a parser"));
    if let Some(corpus) = env::var_os("PURINE_FUZZ_SEEDS") {
        for (index, seed) in bench.seeds().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).expect("a folder");
        }
    }
    bench
}

libfuzzer_sys::fuzz_target!(init: BENCH.get_or_init(set_up), |input: &[u8]| {
    // Any error is a right answer. A panic, a hang or a flood of memory is not.
    _ = BENCH.get_or_init(set_up).read(input);
});
