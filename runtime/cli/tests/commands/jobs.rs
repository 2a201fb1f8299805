//! Jobs of several processes give the results of one.

use purine::{Model, Tensors, nn, optim::Optimizer};
use serde_json::Value;

use crate::{
    launch::{finish, transports},
    sandbox::{Sandbox, idx},
};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    save_net(&sandbox);
    sandbox
}

/// Writes `net.purine`, which has dropout, augmentation and batch norm, and tensors large and small.
pub fn save_net(sandbox: &Sandbox) {
    let net = nn::Sequential::new()
        .then(nn::Conv2d::new(24, 3).bias(false))
        .then(nn::BatchNorm2d::new())
        .then(nn::Tanh)
        .then(nn::Dropout::new(0.3))
        .then(nn::Flatten)
        .then(nn::Linear::new(64))
        .then(nn::Tanh)
        .then(nn::Linear::new(3));
    let mut model = Model::new(&net, &[1, 6, 6]).unwrap();
    (model.recipe.crop_padding, model.recipe.mirror, model.recipe.normalize) = (1, true, true);
    model.recipe.optimizer = Optimizer::sgd(0.02).momentum(0.9).weight_decay(0.01);
    model.save(sandbox.path("net.purine")).unwrap();
}

pub const NET: &str = "net.purine --data toy --sync-bn";

/// Each tensor in the run `found` has changed as it has in `expected`, within 1e-3 of that change.
#[track_caller]
pub fn assert_same_change(sandbox: &Sandbox, found: &str, expected: &str) {
    let start = Model::load(sandbox.path("net.purine")).unwrap().state_dict().unwrap();
    let (weights, expected) = (sandbox.weights(found), sandbox.weights(expected));
    for (name, tensor) in &expected {
        let squares = |from: &Tensors| -> f64 {
            from[name].iter().zip(tensor.iter()).map(|(a, b)| (a - b) * (a - b)).sum()
        };
        let error = (squares(&weights) / squares(&start)).sqrt();
        assert!(error < 1e-3, "{found}: {name} is off by {error}");
    }
}

#[test]
fn unequal_ranks_change_the_weights_as_one_process_does_on_every_transport_and_store() {
    let sandbox = sandbox();
    for ranks in [2, 3, 5] {
        let batches = &[9, 2, 6, 1, 4][..ranks];
        let lines = batches.iter().enumerate().map(|(rank, batch)| format!("{rank} -1 {batch}\n"));
        sandbox.write("config", lines.collect::<String>());
        let (run, total) = (format!("{NET} --steps 3 --overwrite"), batches.iter().sum::<usize>());
        sandbox.run(&format!("{run} --batch-size {total} --out alone")).succeeds();

        let mut first = None;
        for transport in transports() {
            for store in ["--kv-store allreduce", "--kv-store dist_sync", "--owner 1/cpu:0"] {
                let arguments = format!("{run} --parallel-config config {store} --out job --json");
                let summary = sandbox.job(transport, ranks, &arguments).summary();
                assert_eq!(
                    (&summary["ranks"], &summary["transport"]),
                    (&ranks.into(), &transport.into())
                );
                assert_same_change(&sandbox, "job", "alone");
                // Sums are in the order of the ranks, whoever makes them and however they travel.
                assert!(
                    *first.get_or_insert_with(|| sandbox.weights("job")) == sandbox.weights("job")
                );
            }
        }
    }
}

#[test]
fn shards_recomputation_and_replicas_of_a_pipeline_change_the_weights_as_one_process_does() {
    let sandbox = sandbox();
    let run = format!("{NET} --steps 3 --overwrite");
    sandbox.run(&format!("{run} --batch-size 12 --out alone")).succeeds();
    // Rank 1 keeps its shards, and takes no samples.
    sandbox.write("config", "0 -1 7  2 -1 1  3 -1 4");
    for transport in transports() {
        for options in [
            "--shard --parallel-config config",
            "--shard --recompute --micro-batches 2 --batch-size 3",
            "--place 5=1/cpu:0 --replicas 2 --micro-batches 2 --batch-size 6",
        ] {
            sandbox.job(transport, 4, &format!("{run} {options} --out job")).logs("steps of 12");
            assert_same_change(&sandbox, "job", "alone");
        }
    }
}

#[test]
fn a_job_says_when_its_size_does_not_suit_its_options() {
    let sandbox = sandbox();
    let run = format!("{NET} --steps 1");
    sandbox.run(&format!("{run} --shard")).succeeds().logs("only one rank");
    let pipeline = format!("{run} --place 5=1/cpu:0");
    sandbox.job("tcp", 4, &pipeline).logs("only 2 of the 4 ranks. --replicas 2 would use them");
    for rank in finish(sandbox.start_ranks(&[format!("{pipeline} --replicas 2").as_str(); 2])) {
        rank.fails(2, &["must have 4 ranks", "set --replicas to 1"]);
    }
}

#[test]
fn thirty_two_ranks_finish_with_the_weights_of_one() {
    let sandbox = sandbox();
    sandbox.run(&format!("{NET} --epochs 2 --batch-size 64 --out alone")).succeeds();
    let summary = sandbox
        .job("tcp", 32, &format!("{NET} --epochs 2 --batch-size 2 --out job --json"))
        .summary();
    assert_eq!((&summary["steps"], &summary["val_samples"]), (&4.into(), &21.into()));
    assert_same_change(&sandbox, "job", "alone");
}

#[test]
fn the_busiest_of_five_ranks_sends_within_two_percent_of_the_least_possible() {
    for transport in transports() {
        let summary =
            Sandbox::new().job(transport, 5, "mlp --benchmark --steps 13 --json").summary();
        let sent = summary["step_times"].as_array().unwrap().iter().map(|rank| &rank["bytes_sent"]);
        let busiest = sent.filter_map(Value::as_f64).fold(0.0, f64::max);
        let ratio = busiest / (2.0 * 4.0 / 5.0 * 4.0 * 109_386.0);
        assert!((0.99..1.02).contains(&ratio), "{transport}: {ratio}");
    }
}

#[test]
fn validation_counts_each_sample_once_on_any_number_of_ranks() {
    let sandbox = sandbox();
    sandbox.write("odd/train-images-idx3-ubyte", idx(&[101, 6, 6], |i| i * i % 251));
    sandbox.write("odd/train-labels-idx1-ubyte", idx(&[101], |i| i % 3));
    sandbox.run("mlp --data toy --epochs 1 --out trained").succeeds();
    let eval = "mlp --eval --data odd --batch-size 8 --json";
    let weights = format!("{eval} --weights trained/weights.safetensors");
    let alone = sandbox.run(&weights).summary();
    for (ranks, flag) in [(2, ""), (3, "--shard"), (7, "")] {
        // Only rank 0 is given the weights.
        let arguments = (0..ranks).map(|rank| if rank == 0 { &weights } else { eval });
        let arguments: Vec<_> = arguments.map(|others| format!("{others} {flag}")).collect();
        let summary = finish(sandbox.start_ranks(&arguments)).remove(0).summary();
        assert_eq!(
            (&summary["val_samples"], &summary["val_accuracy"]),
            (&101.into(), &alone["val_accuracy"])
        );
        assert!((summary["loss"].as_f64().unwrap() - alone["loss"].as_f64().unwrap()).abs() < 1e-5);
    }
}

#[test]
fn a_job_resumes_to_the_same_bits_and_under_any_other_placement() {
    let sandbox = sandbox();
    let run = |ranks, options: &str| {
        sandbox.job("tcp", ranks, &format!("{NET} --batch-size 4 --resume {options}"))
    };
    run(3, "--out whole --steps 20");
    for folder in ["same", "moved"] {
        run(3, &format!("--out {folder} --steps 10"));
    }
    run(3, "--out same --steps 20").logs("from step 10");
    assert!(sandbox.weights("same") == sandbox.weights("whole"));

    run(2, "--out moved --steps 12 --owner cpu:1").logs("keeps its global batch of 12");
    run(1, "--out moved --steps 14 --devices cpu:0,cpu:1");
    run(4, "--out moved --steps 15 --shard");
    run(2, "--out moved --steps 17 --place 5=1/cpu:0 --micro-batches 3");
    run(5, "--out moved --steps 20").logs("steps of 12");
    assert_same_change(&sandbox, "moved", "whole");
}

#[test]
fn only_rank_0_needs_the_data_the_config_and_the_folder() {
    let sandbox = sandbox();
    sandbox.write("config", "rank, device, batch\r\n0, 1, 3\r\n1, 0, 5\r\n1, 1, 4\r\n");
    let run = "net.purine --sync-bn --epochs 1 --json";
    let alone = sandbox.run(&format!("{run} --data toy --batch-size 12 --out alone")).summary();
    let first =
        format!("{run} --data toy --data-on 0 --parallel-config config --gpus-as-cpus --out job");
    let other =
        format!("{run} --data nowhere --data-on 0 --parallel-config nothing --out /dev/null/x");
    // Rank 2 has no samples, and only serves as an owner.
    let summary = finish(sandbox.start_ranks(&[&first, &other, &other])).remove(0).summary();
    assert_eq!(
        (&summary["val_samples"], &summary["val_accuracy"]),
        (&21.into(), &alone["val_accuracy"])
    );
    assert_same_change(&sandbox, "job", "alone");
}

#[test]
fn asynchronous_and_compressed_jobs_learn() {
    let sandbox = Sandbox::new();
    for transport in transports() {
        for options in [
            "--kv-store dist_async --staleness 2 --wire-dtype f16",
            "--gc-type 2bit --gc-threshold 0.2",
        ] {
            let arguments =
                format!("mlp --data toy --batch-size 5 --lr 0.01 --epochs 8 --json {options}");
            let summary = sandbox.job(transport, 3, &arguments).summary();
            assert!(summary["val_accuracy"].as_f64().unwrap() > 0.9, "{options}: {summary}");
        }
    }
}

#[test]
fn balancing_keeps_the_global_batch_and_its_division_survives_a_resume() {
    let sandbox = sandbox();
    let run = |steps| {
        let outcome = sandbox.job(
            "tcp",
            2,
            &format!("{NET} --batch-size 20 --balance --out job --resume --steps {steps}"),
        );
        let division =
            outcome.log.lines().find(|line| line.contains("Batches:")).unwrap().to_owned();
        (outcome.log.contains("samples/s)"), division)
    };
    let (measured, division) = run(2);
    assert_eq!((measured, run(4)), (true, (false, division)));
    sandbox.run(&format!("{NET} --batch-size 40 --steps 4 --out alone")).succeeds();
    assert_same_change(&sandbox, "job", "alone");
}

#[test]
fn a_trace_has_every_rank_on_one_clock_and_the_log_ends_with_the_step_time() {
    let sandbox = sandbox();
    sandbox.job(
        "tcp",
        3,
        &format!("{NET} --steps 5 --batch-size 4 --out job --trace job/trace.json"),
    );
    let log = sandbox.text("job/train.log");
    assert!(log.lines().last().unwrap().starts_with("Step time: "), "{log}");

    let trace: Value = serde_json::from_slice(&sandbox.read("job/trace.json")).unwrap();
    let times = |rank: usize, lane: &str, step: usize| {
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let found =
            events.filter(|e| e["pid"] == rank && e["cat"] == lane && e["args"]["step"] == step);
        let times: Vec<_> = found.map(|event| event["ts"].as_f64().unwrap()).collect();
        assert!(!times.is_empty(), "rank {rank} has no {lane} in step {step}");
        times
    };
    for (rank, step) in (0..3).flat_map(|rank| (1..=5).map(move |step| (rank, step))) {
        times(rank, "cpu:0", step);
        // No rank can have all of a step's messages before another has sent its first.
        let last_arrival = times(rank, "receive", step).into_iter().fold(0.0, f64::max);
        assert!(times((rank + 1) % 3, "send", step).iter().any(|&sent| sent < last_arrival));
    }
}
