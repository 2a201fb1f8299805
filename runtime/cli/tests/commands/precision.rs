//! `--dtype bf16` on the CPU. Where the processor lacks the instructions, a model of them stands in.

use crate::{
    jobs::{NET, save_net},
    lab::distance,
    sandbox::{Outcome, PURINE_RUN, Running, Sandbox},
};

fn run(sandbox: &Sandbox, (name, value): (&str, &str), arguments: &str) -> Outcome {
    Running::start(sandbox.command(PURINE_RUN, arguments).env(name, value)).finish().succeeds()
}

const WITH_BF16: (&str, &str) = ("PURINE_EMULATE_BF16", "1");
const WITHOUT_BF16: (&str, &str) = ("PURINE_ISA", "portable");

#[test]
fn bf16_trains_nearly_as_f32_does_and_resumes_to_the_same_bits() {
    let sandbox = Sandbox::new();
    save_net(&sandbox);
    for network in ["lenet", NET] {
        let train = |flags: &str| {
            let outcome =
                run(&sandbox, WITH_BF16, &format!("{network} --batch-size 8 --json {flags}"));
            assert!(!outcome.log.contains("computes in f32"), "{}", outcome.log);
            outcome.summary()["loss"].as_f64().unwrap()
        };
        let exact = train("--steps 2 --overwrite --out exact");
        let rounded = train("--steps 2 --dtype bf16 --overwrite --out whole");
        assert!(exact != rounded && (rounded / exact - 1.0).abs() < 0.05, "{exact} and {rounded}");
        assert!(distance(&sandbox.weights("whole"), &sandbox.weights("exact")) < 0.05, "{network}");

        train("--steps 1 --dtype bf16 --overwrite --out broken");
        train("--steps 2 --dtype bf16 --resume --out broken");
        assert!(sandbox.weights("broken") == sandbox.weights("whole"), "{network}");
    }
}

#[test]
fn a_processor_without_bf16_says_so_and_computes_in_f32() {
    let sandbox = Sandbox::new();
    save_net(&sandbox);
    run(&sandbox, WITHOUT_BF16, &format!("{NET} --steps 2 --out exact"));
    run(&sandbox, WITHOUT_BF16, &format!("{NET} --steps 2 --dtype bf16 --out asked"))
        .logs("so the CPU computes in f32");
    assert!(sandbox.weights("asked") == sandbox.weights("exact"));
    run(&sandbox, WITHOUT_BF16, "asked --predict --data toy --dtype bf16")
        .logs("so the CPU computes in f32");
}
