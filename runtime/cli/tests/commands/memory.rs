//! A step that does not fit in memory, and the options that its error names.

use std::process::Command;

use purine::{Model, nn};
use purine_emulator::Emulator;

#[cfg(target_os = "linux")]
use crate::launch::{finish, free_port, seat};
use crate::sandbox::{Outcome, PURINE_RUN, Running, Sandbox};

const RUN: &str = "deep.purine --benchmark --steps 1 --threads 1";

/// Has a network whose activations take far more memory than its weights, and little time.
fn sandbox(layers: usize) -> Sandbox {
    let layer = |net: nn::Sequential, _| net.then(nn::Linear::new(16)).then(nn::Tanh);
    let net = (0..layers).fold(nn::Sequential::new(), layer).then(nn::Linear::new(2));
    let sandbox = Sandbox::new();
    Model::new(&net, &[2]).unwrap().save(sandbox.path("deep.purine")).unwrap();
    sandbox
}

/// The options in each of an error's hints.
fn remedies(failure: &Outcome) -> Vec<String> {
    let hints = failure.log.split("would fit with ").skip(1);
    hints.map(|hint| hint.split(", in ").next().unwrap().replace(" and ", " ")).collect()
}

/// A batch fails, its error names each of the `expected` flags in turn, and the step runs with each.
fn check_remedies(batch: usize, expected: &[&str], command: impl Fn(&str) -> Command) {
    let run = |flags: &str| {
        let batch = if flags.contains("--batch-size") {
            String::new()
        } else {
            format!("--batch-size {batch}")
        };
        Running::start(&mut command(&format!("{RUN} {batch} {flags}"))).finish()
    };
    let failure = run("").fails(2, &["memory"]);
    let remedies = remedies(&failure);
    let flags: Vec<&str> = remedies.iter().filter_map(|flags| flags.split(' ').next()).collect();
    let mut named = flags.iter();
    assert!(expected.iter().all(|flag| named.any(|it| it == flag)), "{}", failure.log);
    for flags in &remedies {
        run(flags).succeeds();
    }
}

/// `purine-run` under a limit on its memory.
#[cfg(target_os = "linux")]
fn within(mib: usize, sandbox: &Sandbox, arguments: &str) -> Command {
    let mut command = sandbox.command("sh", "-c");
    command.args([&format!("ulimit -v {} && exec \"$@\"", mib << 10), "sh", PURINE_RUN]);
    // Each thread's own arena would take 64 MiB of the limit.
    command.args(arguments.split_whitespace()).env("MALLOC_ARENA_MAX", "1");
    command
}

#[test]
fn no_optimiser_keeps_the_gradients_until_the_end_of_a_step() {
    let sandbox = Sandbox::new();
    save_deep_network(&sandbox);
    for placement in ["", "--ranks 4 --shard"] {
        for optimizer in ["sgd", "adam", "adamw"] {
            let step = format!("--train --batch-size 1 --optimizer {optimizer} {placement}");
            let table = sandbox.tool(&format!("inspect deep.purine {step}")).succeeds().stdout;
            let planned = table.rsplit_once(": ").unwrap().1;
            let mib: f64 = planned.split_once(" MiB of blobs").unwrap().0.parse().unwrap();
            assert!(mib < 50.0, "{step}: {planned}");
        }
    }
}

/// It has 100 MiB of weights.
fn save_deep_network(sandbox: &Sandbox) {
    let layers = (0..100).fold(nn::Sequential::new(), |net, _| net.then(nn::Linear::new(512)));
    Model::new(&layers, &[512]).unwrap().save(sandbox.path("deep.purine")).unwrap();
}

#[cfg(target_os = "linux")]
#[test]
fn sharding_is_named_with_the_ranks_that_it_needs() {
    let sandbox = Sandbox::new();
    save_deep_network(&sandbox);
    let job = |ranks: usize, flags: &str| {
        let arguments = format!("{RUN} --batch-size 1 --optimizer adam {flags}");
        let port = free_port();
        let start =
            |rank| seat(&mut within(320, &sandbox, &arguments), rank, ranks, ("localhost", port));
        finish((0..ranks).map(start).collect()).remove(0)
    };
    let alone = job(1, "").fails(2, &["memory", "ranks it would fit with --shard"]);
    let ranks = alone.log.split(". On ").nth(1).unwrap().split(' ').next().unwrap();
    let ranks = ranks.parse().unwrap();
    job(ranks, "").fails(2, &["memory", "It would fit with --shard"]);
    job(ranks, "--shard").succeeds();
}

#[cfg(target_os = "linux")]
#[test]
fn each_option_that_is_named_makes_the_step_fit_on_the_host() {
    let sandbox = sandbox(60);
    check_remedies(200_000, &["--recompute", "--micro-batches", "--batch-size"], |arguments| {
        within(780, &sandbox, arguments)
    });
}

#[test]
fn each_option_that_is_named_makes_the_step_fit_on_a_gpu() {
    let Some(emulator) = Emulator::find() else { return };
    let sandbox = sandbox(16);
    let expected = ["--recompute", "--dtype", "--micro-batches", "--batch-size"];
    check_remedies(8192, &expected, |arguments| {
        let mut command = sandbox.command(PURINE_RUN, &format!("{arguments} --gpus 0"));
        command.envs(emulator.variables()).env("PURINE_EMULATOR_MEMORY", "12");
        command
    });
}

#[test]
fn recomputing_is_not_named_for_one_wide_layer() {
    let sandbox = Sandbox::new();
    let wide = nn::Sequential::new().then(nn::Linear::new(1 << 20)).then(nn::Linear::new(2));
    Model::new(&wide, &[2]).unwrap().save(sandbox.path("deep.purine")).unwrap();
    let failure = sandbox.run(&format!("{RUN} --batch-size 2000000")).fails(2, &["of memory"]);
    let remedies = remedies(&failure);
    assert!(!remedies.is_empty(), "{}", failure.log);
    assert!(!remedies.iter().any(|flags| flags.contains("--recompute")), "{remedies:?}");
}
