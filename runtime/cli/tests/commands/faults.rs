//! Ranks that die, freeze, dawdle or disagree.

use std::{process::Command, time::Duration};

use purine::Model;

use crate::{
    launch::{finish, free_port, seat},
    sandbox::{PURINE_RUN, Running, Sandbox, idx},
};

const ENDLESS: &str = "mlp --data toy --batch-size 4 --steps 999999999 --out o --overwrite";
const STORES: [&str; 2] = ["--kv-store allreduce", "--kv-store dist_async"];

pub fn signal(rank: &Running, name: &str) {
    let kill = format!("kill -s {name} {}", rank.child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

fn under_way(sandbox: &Sandbox, options: &str) -> Vec<Running> {
    let mut ranks = sandbox.start_ranks(&[&format!("{ENDLESS} {options}"); 3]);
    ranks[0].wait_for("Saved step");
    ranks
}

#[test]
fn a_killed_rank_is_named_by_the_others_without_waiting_for_the_timeout() {
    for (victim, store) in [2, 0].into_iter().zip(STORES) {
        let sandbox = Sandbox::new();
        let mut ranks = under_way(&sandbox, &format!("{store} --timeout 100000"));
        drop(ranks.remove(victim));
        for survivor in finish(ranks) {
            survivor.fails(1, &[&format!("rank {victim}")]);
        }
        sandbox.run("mlp --data toy --out o --resume --steps 1").succeeds().logs("from step");
    }
}

#[test]
fn a_sharded_job_that_is_killed_or_cannot_write_keeps_only_whole_checkpoints() {
    let sandbox = Sandbox::new();
    let run = "mlp --data toy --batch-size 4 --optimizer adam --shard --resume --epochs 9999";
    let mut ranks = sandbox.start_ranks(&[&format!("{run} --checkpoint-every 1 --out o"); 3]);
    ranks[0].wait_for("Saved step");
    drop(ranks.remove(1));
    finish(ranks).into_iter().for_each(|survivor| _ = survivor.fails(1, &["rank 1"]));
    let whole = sandbox.list("o/checkpoints");

    // A limit on the size of files fails a write part of the way through, as a full disk does.
    let port = free_port();
    let limited = |rank| {
        let mut command = sandbox.command("sh", "-c");
        command.args([&format!("ulimit -f 100; exec \"$0\" {run} --out o"), PURINE_RUN]);
        seat(&mut command, rank, 3, ("localhost", port))
    };
    finish((0..3).map(limited).collect()).remove(0).fails(1, &["cannot write", "is whole"]);
    assert_eq!(sandbox.list("o/checkpoints"), whole);

    let newest = whole.last().unwrap().trim_matches(|c: char| !c.is_ascii_digit());
    let steps = newest.parse::<u64>().unwrap() + 2;
    sandbox.job("tcp", 3, &format!("{run} --steps {steps} --out o")).logs("from step");
    sandbox.job("tcp", 3, &format!("{run} --steps {steps} --out unbroken"));
    assert!(sandbox.weights("o") == sandbox.weights("unbroken"));
}

#[test]
fn a_frozen_rank_is_named_after_the_timeout() {
    let sandboxes = STORES.map(|store| (Sandbox::new(), format!("{store} --timeout 4")));
    let frozen = sandboxes.each_ref().map(|(sandbox, options)| {
        let mut ranks = under_way(sandbox, options);
        signal(&ranks[1], "STOP");
        (ranks.remove(1), ranks)
    });
    for (_victim, others) in frozen {
        finish(others)
            .into_iter()
            .for_each(|other| _ = other.fails(1, &["rank 1", "stopped answering"]));
    }
}

#[test]
fn a_rank_that_works_alone_for_longer_than_the_timeout_is_not_taken_for_dead() {
    let sandbox = Sandbox::new();
    assert!(sandbox.command("mkfifo", "config").status().unwrap().success());
    let ranks =
        sandbox.start_ranks(&["mlp --data toy --steps 3 --parallel-config config --timeout 3"; 2]);
    // Opening the pipe returns once rank 0 is reading it.
    let mut pipe = std::fs::File::options().write(true).open(sandbox.path("config")).unwrap();
    std::thread::sleep(Duration::from_secs(5));
    std::io::Write::write_all(&mut pipe, b"0 -1 4 1 -1 4").unwrap();
    drop(pipe);
    finish(ranks).into_iter().for_each(|rank| _ = rank.succeeds());
}

#[test]
fn a_signal_to_one_rank_stops_all_at_a_checkpoint() {
    let sandbox = Sandbox::new();
    let ranks = under_way(&sandbox, "");
    signal(&ranks[2], "TERM");
    let mut outcomes = finish(ranks);
    assert!(outcomes.iter().all(|rank| rank.status == Some(143)));
    let log = outcomes.remove(0).log;
    let step: u64 =
        log.split("saved at step ").nth(1).unwrap().split('.').next().unwrap().parse().unwrap();

    let steps =
        format!("mlp --data toy --batch-size 4 --steps {} --checkpoint-every 99999", step + 5);
    sandbox.job("tcp", 3, &format!("{steps} --out o --resume"));
    sandbox.job("tcp", 3, &format!("{steps} --out unbroken"));
    assert!(sandbox.weights("o") == sandbox.weights("unbroken"));
}

#[test]
fn a_missing_rank_is_named_and_ctrl_c_ends_the_wait() {
    let sandbox = Sandbox::new();
    let start = |timeout| {
        let mut command = sandbox.command(PURINE_RUN, &format!("mlp --timeout {timeout}"));
        seat(&mut command, 0, 2, ("localhost", free_port()))
    };
    let (impatient, mut patient) = (start(1), start(100_000));
    impatient.finish().fails(1, &["rank 1"]);
    patient.wait_for("rank 1");
    signal(&patient, "INT");
    assert_eq!(patient.finish().status, Some(130));
}

#[test]
fn two_jobs_share_a_machine_and_a_folder_of_runs() {
    let sandbox = Sandbox::new();
    let jobs = [(); 2].map(|()| sandbox.start_ranks(&["mlp --data toy --epochs 2"; 2]));
    finish(jobs.into_iter().flatten().collect()).into_iter().for_each(|rank| _ = rank.succeeds());
    assert!(sandbox.weights("runs/mlp-1") == sandbox.weights("runs/mlp-2"));
}

#[test]
fn ranks_that_disagree_name_the_difference_at_the_start() {
    let sandbox = Sandbox::new();
    for (name, classes) in [("narrow.purine", 3), ("wide.purine", 4)] {
        Model::zoo("mlp", &[1, 6, 6], classes).unwrap().save(sandbox.path(name)).unwrap();
    }
    for (name, count) in [("fewer", 99), ("other", 100)] {
        sandbox.write(&format!("{name}/train-images-idx3-ubyte"), idx(&[count, 6, 6], |i| i));
        sandbox.write(&format!("{name}/train-labels-idx1-ubyte"), idx(&[count], |i| i % 3));
    }
    for (second, causes) in [
        ("wide.purine --data toy", ["fc3.weight f32[4, 64]", "fc3.weight f32[3, 64]"]),
        ("narrow.purine --data fewer", ["99 samples", "100 samples"]),
        ("narrow.purine --data other", ["training data", "checksum"]),
        ("narrow.purine --data nowhere", ["nowhere", "--data-on 0"]),
        ("narrow.purine --data toy --seed 1", ["recipe", "seed from 0 to 1"]),
        ("narrow.purine --data toy --wire-dtype f16", ["\"f16\"", "\"f32\""]),
    ] {
        for rank in finish(sandbox.start_ranks(&["narrow.purine --data toy", second])) {
            rank.fails(2, &[&["rank 1"][..], &causes].concat());
        }
    }
    assert!(sandbox.list("runs").is_empty());
}

#[test]
fn ranks_in_different_modes_name_the_option() {
    let sandbox = Sandbox::new();
    let train = "mlp --data toy";
    for (mode, data) in [("--predict", "--data toy"), ("--eval", "--data toy"), ("--benchmark", "")]
    {
        let other = format!("mlp {mode} {data}");
        for arguments in [[train, &other], [&other, train]] {
            for rank in finish(sandbox.start_ranks(&arguments)) {
                rank.fails(2, &["rank 1", mode, "training"]);
            }
        }
    }
}

#[test]
fn a_few_changed_labels_in_streamed_data_are_refused_between_ranks_and_on_resuming() {
    let sandbox = Sandbox::new();
    for (name, changed) in [("a", 0..0), ("b", 100..103)] {
        let label = |i| (i + u32::from(changed.contains(&i))) % 3;
        sandbox.write(&format!("{name}/train-images-idx3-ubyte"), idx(&[3000, 4, 4], |i| i));
        sandbox.write(&format!("{name}/train-labels-idx1-ubyte"), idx(&[3000], label));
    }
    for format in ["-lmdb", ".rec"] {
        let [same, changed] = ["a", "b"].map(|name| {
            sandbox.tool(&format!("data convert {name} {name}{format}")).succeeds();
            format!("mlp --data {name}{format} --out run{format}")
        });
        for rank in finish(sandbox.start_ranks(&[&same, &changed])) {
            rank.fails(2, &["rank 1", "training data", "checksum"]);
        }
        sandbox.run(&format!("{same} --steps 1")).succeeds();
        sandbox.run(&format!("{changed} --steps 2 --resume")).fails(2, &["other data"]);
        sandbox.run(&format!("{same} --steps 2 --resume")).succeeds().logs("from step 1");
    }
}

/// The test plays the rank of another release, in a process of its own for the sake of the variables.
#[test]
fn a_rank_of_another_version_is_named() {
    if std::env::var_os("TEST_IS_RANK").is_some() {
        let job = purine_net::Job::join(&Default::default()).unwrap().unwrap();
        job.all_gather(br#"{"version": "0.0.7"}"#.into()).unwrap();
        return job.finish().unwrap();
    }
    let (sandbox, venue) = (Sandbox::new(), ("localhost", free_port()));
    let mut other = Command::new(std::env::current_exe().unwrap());
    other.args([std::thread::current().name().unwrap(), "--exact"]).env("TEST_IS_RANK", "1");
    let _other = seat(&mut other, 1, 2, venue);
    let first = seat(&mut sandbox.command(PURINE_RUN, "mlp"), 0, 2, venue);
    first.finish().fails(2, &["rank 1", "0.0.7", env!("CARGO_PKG_VERSION")]);
}

#[test]
fn bad_options_end_every_rank_with_status_2() {
    let sandbox = Sandbox::new();
    sandbox.write("ranks", "# rank device batch\n0 -1 8\n2 -1 8\n");
    sandbox.write("devices", "0 -1 8\n\n1 999 8\n");
    sandbox.write("taken/file", "");
    for (options, causes) in [
        ("--parallel-config ranks", &["ranks:3", "no rank 2"][..]),
        ("--parallel-config devices", &["rank 1", "devices:3", "--gpus-as-cpus"]),
        ("--parallel-config absent", &["absent", "no such file"]),
        ("--parallel-config ranks --batch-size 4", &["--batch-size"]),
        ("--kv-store local", &["one process", "dist_sync"]),
        ("--kv-store dist_snyc", &["dist_snyc"]),
        ("--staleness 2", &["dist_async"]),
        ("--kv-store dist_async --sync-bn", &["batch norm"]),
        ("--place fc9=1/cpu:0", &["fc9", "no layer"]),
        ("--place fc2=2/cpu:0", &["fc2", "no 2/cpu:0"]),
        ("--place fc2=1/cpu:0 --balance", &["no replicas"]),
        ("--gc-type 2bit --gc-threshold 0", &["positive"]),
        ("--micro-batches 0", &["micro-batches"]),
        ("--out taken", &["not empty"]),
    ] {
        for rank in finish(sandbox.start_ranks(&[&format!("mlp --data toy {options}"); 2])) {
            rank.fails(2, causes);
        }
    }
}
