//! Jobs whose ranks each have an emulated GPU, with and without the stand-in for NCCL.

use std::collections::BTreeSet;

use crate::{
    faults::signal,
    jobs::{NET, assert_same_change, save_net},
    lab::Lab,
    launch::{finish, free_port, seat},
    sandbox::{Outcome, Running},
};

const USES_NCCL: &str = "NCCL takes the gradients";
const ENDLESS: &str = "--batch-size 4 --steps 999999999 --checkpoint-every 2 --out o --overwrite";

fn lab() -> Option<Lab> {
    Lab::open().inspect(|lab| save_net(&lab.sandbox))
}

/// Starts a rank for each of the emulator's settings, on the GPU of its number unless the flags name
/// devices. Only rank 0 logs its calls.
fn start(lab: &Lab, settings: &[&str], flags: &str) -> Vec<Running> {
    let venue = ("localhost", free_port());
    lab.sandbox.write("calls", "");
    let start_rank = |(rank, own): (usize, &&str)| {
        let names_devices = flags.contains("--gpus") || flags.contains("--parallel-config");
        let gpu = if names_devices { String::new() } else { format!("--gpus {rank}") };
        let arguments = format!("{NET} --threads 1 {gpu} {flags}");
        let mut command = lab.command(&format!("SEED={rank} {own}"), &arguments);
        if rank > 0 {
            command.env_remove("PURINE_EMULATOR_LOG");
        }
        seat(command.env("TMPDIR", lab.sandbox.path("")), rank, settings.len(), venue)
    };
    settings.iter().enumerate().map(start_rank).collect()
}

/// Rank 0's outcome, once all ranks have succeeded.
fn job(lab: &Lab, settings: &[&str], flags: &str) -> Outcome {
    let outcomes = finish(start(lab, settings, flags)).into_iter().map(Outcome::succeeds);
    Vec::from_iter(outcomes).remove(0)
}

fn train_alone(lab: &Lab, flags: &str) {
    lab.sandbox.run(&format!("{NET} --batch-size 12 --overwrite --out alone {flags}")).succeeds();
}

/// The bytes of the largest copy from rank 0's GPU before its last launch of kernels.
fn largest_download_in_training(lab: &Lab) -> usize {
    let calls = lab.calls();
    let last_gradient = calls.iter().rposition(|line| line.contains("convolution Filter")).unwrap();
    let bytes = |line: &String| line.split_once(" download ")?.1.split(' ').next()?.parse().ok();
    calls[..last_gradient].iter().filter_map(bytes).max().unwrap_or(0)
}

#[test]
fn every_mode_gives_one_processs_weights_with_and_without_nccl() {
    let Some(lab) = lab() else { return };
    lab.sandbox.write("config", "0 0 7  1 1 1  2 2 4");
    lab.sandbox.write("pairs", "0 0 5  0 1 2  1 2 5");
    for (ranks, recipe, mode) in [
        (3, "", "--parallel-config config"),
        (2, "--clip-norm 0.1", "--parallel-config pairs --micro-batches 2"),
        (3, "--clip-norm 0.1", "--parallel-config config --shard"),
        (2, "", "--batch-size 6 --shard --recompute --micro-batches 2"),
    ] {
        let recipe = format!("--steps 4 {recipe}");
        train_alone(&lab, &recipe);
        for carrier in ["", "--no-nccl"] {
            let flags = format!("{recipe} {mode} {carrier} --overwrite --out job");
            let outcome = job(&lab, &vec![""; ranks], &flags);
            assert_eq!(outcome.log.contains(USES_NCCL), carrier.is_empty(), "{}", outcome.log);
            assert_eq!(lab.count(&["queue", "nccl"]) > 0, carrier.is_empty(), "{flags}");
            assert_same_change(&lab.sandbox, "job", "alone");
        }
    }
}

#[test]
fn replicas_of_a_pipeline_sum_each_stage_over_nccl() {
    let Some(lab) = lab() else { return };
    let recipe = "--steps 3 --clip-norm 0.1";
    train_alone(&lab, recipe);
    let pipeline = "--gpus 0 --place 5=1/gpu:0 --replicas 2 --micro-batches 2 --batch-size 6";
    let hosts = ["HOST=1", "HOST=2", "HOST=3", "HOST=4"];
    job(&lab, &hosts, &format!("{recipe} {pipeline} --out job")).logs(USES_NCCL);
    assert_same_change(&lab.sandbox, "job", "alone");
}

#[test]
fn with_nccl_no_gradient_leaves_its_gpu_and_the_first_travel_during_the_backward_pass() {
    let Some(lab) = lab() else { return };
    let flags = "--batch-size 6 --steps 3 --no-cuda-graphs --overwrite --out job";
    // The first linear layer has 96 KiB of weights.
    job(&lab, &["", ""], &format!("{flags} --no-nccl"));
    assert!(largest_download_in_training(&lab) > 16 << 10);
    let overlaps = |seed: usize| {
        job(&lab, &[&format!("SEED={seed}"), ""], flags);
        assert!(largest_download_in_training(&lab) < 4 << 10);
        let calls = lab.calls();
        let runs: Vec<_> = calls.iter().filter(|line| line.starts_with("run ")).collect();
        let last = |text: &str| runs.iter().rposition(|line| line.contains(text)).unwrap();
        last("AllReduce 24576") < last("convolution Filter")
    };
    assert!((0..8).any(overlaps));
}

#[test]
fn without_nccl_the_optimiser_still_runs_on_the_gpu() {
    let Some(lab) = lab() else { return };
    job(&lab, &["", ""], "--batch-size 6 --steps 3 --no-nccl --trace trace.json");
    let trace: serde_json::Value = serde_json::from_slice(&lab.sandbox.read("trace.json")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    // The lanes on which loops work for the first linear layer's weights.
    let updates = events.filter(|event| event.to_string().contains("loop 5.weight"));
    let lanes = BTreeSet::from_iter(updates.filter_map(|event| event["cat"].as_str()));
    assert!(lanes.contains("gpu:0 update") && !lanes.contains("cpu:0"), "{lanes:?}");
}

#[test]
fn a_run_moves_between_nccl_shards_and_cpus() {
    let Some(lab) = lab() else { return };
    train_alone(&lab, "--steps 8");
    let resumed = |steps: usize, flags: &str| format!("--steps {steps} --resume --out job {flags}");
    job(&lab, &["", ""], &resumed(2, "--batch-size 6"));
    job(&lab, &["", "", ""], &resumed(4, "--shard")).logs("from step 2");
    lab.sandbox.run(&format!("{NET} {}", resumed(6, ""))).succeeds();
    job(&lab, &["", ""], &resumed(8, "")).logs("from step 6");
    assert_same_change(&lab.sandbox, "job", "alone");
}

#[test]
fn where_nccl_cannot_serve_the_job_says_why_and_goes_on_unless_it_was_required() {
    let Some(lab) = lab() else { return };
    train_alone(&lab, "--steps 2");
    for (settings, flags, cause) in [
        ("", "--gpus 0", "share a GPU"),
        ("", "--owner 0/cpu:0", "one place owns"),
        ("NCCL=22606", "", "another NCCL"),
        ("NCCL_FAULT=refusing", "", "no interface"),
        ("NCCL_FAULT=silent", "--timeout 4", "did not connect"),
        ("NCCL_FAULT=wrong", "", "as the sum of 1 to 2"),
    ] {
        let flags = format!("--batch-size 6 --steps 2 --overwrite --out job {flags}");
        job(&lab, &["", settings], &flags).logs("not through NCCL").logs(cause);
        assert_same_change(&lab.sandbox, "job", "alone");
        for rank in finish(start(&lab, &["", settings], &format!("{flags} --kv-store nccl"))) {
            rank.fails(2, &["NCCL cannot be used", cause]);
        }
    }
}

#[test]
fn a_rank_that_dies_or_freezes_within_nccl_is_named() {
    let Some(lab) = lab() else { return };
    for (name, timeout) in [("KILL", 100_000), ("STOP", 4)] {
        let mut ranks = start(&lab, &[""; 3], &format!("{ENDLESS} --timeout {timeout}"));
        ranks[0].wait_for("Saved step");
        let victim = ranks.remove(2);
        signal(&victim, name);
        for survivor in finish(ranks) {
            survivor.fails(1, &["rank 2"]);
        }
    }
}

#[test]
fn a_broken_link_or_calls_in_the_wrong_order_end_every_rank() {
    let Some(lab) = lab() else { return };
    for (fault, cause) in [("breaking", "link has broken"), ("swapping", "not in one order")] {
        for rank in finish(start(&lab, &["", &format!("NCCL_FAULT={fault}")], ENDLESS)) {
            rank.fails(1, &[cause]);
        }
    }
}
