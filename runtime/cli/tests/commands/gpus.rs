//! `purine-run` on emulated GPUs, whose log shows what was asked of them.

use std::collections::BTreeSet;

use crate::{
    lab::{LENET, Lab, distance},
    launch::{finish, free_port, seat},
    sandbox::{PURINE, Running, Sandbox},
};

#[test]
fn gpus_give_the_cpus_weights_in_whatever_order_their_streams_run() {
    let Some(lab) = Lab::open() else { return };
    let expected = lab.weights("", "");
    assert_eq!(lab.calls(), [""; 0], "a run on the CPU leaves the GPUs alone");
    for (seed, gpus, copies) in
        [(0, "0", None), (1, "0,1", Some("peer")), (2, "1,2", Some("peer-through-host"))]
    {
        let found = lab.weights(&format!("SEED={seed}"), &format!("--gpus {gpus}"));
        assert!(distance(&found, &expected) < 1e-5, "--gpus {gpus}");
        assert!(copies.is_none_or(|kind| lab.count(&[kind]) > 0));
    }
}

#[test]
fn without_any_one_kind_of_event_wait_the_result_is_wrong() {
    let Some(lab) = Lab::open() else { return };
    let run = "mlp --data toy --batch-size 10 --steps 20 --gpus 0,1 --deterministic --json --overwrite --out run";
    let result = |settings: &str| {
        let outcome = lab.run(settings, run);
        (outcome.status == Some(0)).then(|| {
            // The confusion matrix is all that comes down from the second GPU.
            let page = lab.sandbox.text("run/report.html");
            let confusion =
                page.split_once("\"confusion\":").unwrap().1.split('"').next().map(str::to_owned);
            (outcome.summary()["loss"].clone(), lab.sandbox.weights("run"), confusion)
        })
    };
    let right = result("");
    let pairs: BTreeSet<_> = lab
        .calls()
        .iter()
        .filter_map(|line| Some(line.strip_prefix("wait ")?.to_owned()))
        .collect();
    assert!(right.is_some() && (1..4).all(|seed| result(&format!("SEED={seed}")) == right));
    let needed = |pair: &&String| {
        (0..4).any(|seed| result(&format!("SEED={seed} IGNORE_WAITS={pair}")) != right)
    };
    let (caught, spare): (Vec<_>, Vec<_>) = pairs.iter().partition(needed);
    // Some waits are implied by others. But each stream that waits at all must be caught without.
    let waiting = |pairs: &[&String]| {
        pairs.iter().map(|pair| pair.split(',').next().unwrap().to_owned()).collect::<BTreeSet<_>>()
    };
    assert!(
        caught.len() >= 6 && waiting(&spare).is_subset(&waiting(&caught)),
        "{caught:?} {spare:?}"
    );
}

#[test]
fn a_step_is_a_few_graphs_and_copies_and_the_host_waits_only_for_its_results() {
    let Some(lab) = Lab::open() else { return };
    let totals = |steps: usize, flags: &str| {
        lab.weights("", &format!("--gpus 0 --steps {steps} {flags}"));
        let kinds: [&[&str]; 6] = [
            &["queue", "graph"],
            &["queue", "kernel"],
            &["host-waits"],
            &["instantiate"],
            &["compile"],
            &["queue", "upload", "3136"],
        ];
        let pageable = lab.calls().iter().filter(|line| line.contains("pageable")).count();
        (kinds.map(|words| lab.count(words)), pageable)
    };
    // This fills the cache of kernels and of trials.
    totals(4, "");
    let (few, pageable) = totals(4, "");
    let (more, later) = totals(9, "");
    let [graphs, kernels, waits, captures, compilations, batches] =
        std::array::from_fn(|i| (more[i] - few[i]) / 5);
    assert!((1..=4).contains(&graphs) && kernels <= 3 && waits <= 3, "{graphs} {kernels} {waits}");
    // 4 images of 28×28 are 3136 bytes.
    assert_eq!([captures, compilations, batches, later - pageable], [0, 0, 1, 0]);

    let (plain, _) = totals(4, "--no-cuda-graphs --deterministic");
    assert_eq!(plain[0], 0);
}

#[test]
fn a_thousand_steps_hold_no_more_memory_events_or_graphs_than_a_hundred() {
    let Some(lab) = Lab::open() else { return };
    let most = |steps: usize| {
        let flags = "--batch-size 7 --gpus 0 --checkpoint-every 50 --overwrite --out run";
        lab.run("", &format!("mlp --data toy --steps {steps} {flags}")).succeeds();
        let calls = lab.calls();
        ["memory", "event", "graph"].map(|kind| {
            let held = calls.iter().scan(0, |held, line| {
                *held += match line.split_once(' ') {
                    Some(("create", what)) if what == kind => 1,
                    Some(("destroy", what)) if what == kind => -1,
                    _ => 0,
                };
                Some(*held)
            });
            held.max().filter(|&most| most > 0).expect("a run needs some")
        })
    };
    let ([memory, events, graphs], short) = (most(1000), most(100));
    // The report's timeline may also catch the end of the step before its own.
    assert!([memory, graphs] == [short[0], short[2]] && events < short[1] + 40, "{short:?}");
}

#[test]
fn batches_go_up_during_the_step_before_and_gradients_come_down_during_the_backward_pass() {
    let Some(lab) = Lab::open() else { return };
    // Whether, under some order of the streams, a line comes between two others within one step.
    let between = |[first, wanted, last]: [&str; 3]| {
        let (mut inside, mut seen) = (false, false);
        for line in lab.calls().iter().filter(|line| line.starts_with("run ")) {
            inside = line.contains(first) || inside && !line.contains(last);
            seen |= inside && line.contains(wanted);
        }
        seen
    };
    let uploads = |seed| {
        lab.weights(&format!("SEED={seed}"), "--gpus 0");
        between(["kernel unpack", "upload 3136", "convolution Filter"])
    };
    assert!((0..8).any(uploads));

    let downloads = |seed| {
        let (venue, flags) = (("localhost", free_port()), format!("{LENET} --gpus 0"));
        let mut ranks = [0, 1].map(|_| lab.command(&format!("SEED={seed}"), &flags));
        lab.sandbox.write("calls", "");
        ranks[1].env_remove("PURINE_EMULATOR_LOG");
        finish(
            (0..).zip(&mut ranks).map(|(rank, command)| seat(command, rank, 2, venue)).collect(),
        )
        .remove(0)
        .succeeds();
        // The gradient of the first linear layer's 500×800 weights.
        between(["convolution Forward", "download 1600000", "convolution Data"])
    };
    assert!((0..8).any(downloads));
}

#[test]
fn deterministic_runs_give_the_same_bits_even_across_a_resume() {
    let Some(lab) = Lab::open() else { return };
    let flags = "--gpus 0 --dtype f16 --deterministic";
    let whole = lab.weights("SEED=1", flags);
    let mut interrupted = lab.command("SEED=2", &format!("{LENET} {flags} --checkpoint-every 3"));
    Running::start(&mut interrupted).finish().succeeds();
    assert!(lab.sandbox.weights("run") == whole);
    let checkpoints = lab.sandbox.list("run/checkpoints");
    std::fs::remove_file(lab.sandbox.path("run/checkpoints").join(checkpoints.last().unwrap()))
        .unwrap();
    lab.run("SEED=3", &format!("{} {flags}", LENET.replace("--overwrite", "--resume")))
        .succeeds()
        .logs("from step 3");
    assert!(lab.sandbox.weights("run") == whole);
    assert!(
        lab.weights("SEED=1", "--gpus 0") != lab.weights("SEED=2", "--gpus 0"),
        "cuDNN has freedom"
    );
}

#[test]
fn each_precision_reaches_cudnn_and_cublas() {
    let Some(lab) = Lab::open() else { return };
    for (flags, number, tf32) in [
        ("", "F32", false),
        ("--tf32", "F32", true),
        ("--dtype bf16", "BF16", false),
        ("--dtype float16", "F16", false),
    ] {
        lab.weights("", &format!("--gpus 0 --steps 1 {flags}"));
        let products = lab.count(&["convolution"]) + lab.count(&["gemm"]);
        assert!(products > 0 && lab.count(&[number]) == products, "{flags}");
        assert_eq!(lab.count(&["TF32"]), if tf32 { products } else { 0 }, "{flags}");
    }
}

#[test]
fn without_a_usable_cudnn_it_says_so_and_trains_all_the_same() {
    let Some(lab) = Lab::open() else { return };
    let expected = lab.weights("", "");
    for (settings, cause) in [
        ("DRIVER=12020", "pip install nvidia-cudnn-cu12"),
        ("OLD_GPU=70 CUDNN=91100", "cuDNN 9.11.0 has dropped sm_70"),
        ("CUDNN_REFUSES=3", "cuDNN refuses GPU 3"),
    ] {
        let outcome = lab.run(settings, &format!("{LENET} --gpus 3")).succeeds();
        outcome.logs("slower without cuDNN").logs(cause);
        assert_eq!(lab.count(&["convolution"]), 0);
        assert!(distance(&lab.sandbox.weights("run"), &expected) < 1e-5);
    }
}

#[test]
fn the_doctor_compiles_and_runs_a_kernel_on_each_gpu() {
    let Some(lab) = Lab::open() else { return };
    let doctor =
        |settings| Running::start(&mut lab.command_of(PURINE, settings, "doctor")).finish();
    assert_eq!(doctor("GPUS=2").succeeds().stdout.matches("It ran a new kernel").count(), 2);
    // The first run has filled the cache, which that kernel passes by.
    let compiled = lab.count(&["compile"]);
    doctor("GPUS=2").succeeds();
    assert_eq!(lab.count(&["compile"]) - compiled, 3);
    assert!(doctor("GPUS=0").succeeds().stdout.contains("compiles"));
    let broken = doctor("GPUS=1 NO_BUILTINS=1");
    let line = broken.stdout.lines().find(|line| line.contains("FAULT")).unwrap();
    assert!(line.contains("NVRTC") && line.contains("libnvrtc-builtins is missing"), "{line}");
    broken.logs("found 2 faults");
}

#[test]
fn the_doctor_finds_a_gpu_whose_products_are_wrong_but_not_one_that_has_a_right_way() {
    let Some(lab) = Lab::open() else { return };
    let doctor = |settings| {
        let mut command = lab.command_of(PURINE, settings, "doctor");
        Running::start(command.env("PURINE_KERNEL_CACHE", lab.sandbox.path("cache"))).finish()
    };
    let dropping = doctor("GPUS=1 LT=wrong").succeeds();
    assert!(dropping.stdout.contains("each kind of primitive agrees with the CPU"));
    dropping.logs("cuBLASLt's algorithm 1 gives wrong values");

    let broken = doctor("GPUS=1 LT= GEMM_FACTOR=1.01");
    let line = broken.stdout.lines().find(|line| line.contains("FAULT")).unwrap();
    assert!(
        line.contains("GPU 0") && line.contains("disagree on matrix products in f32"),
        "{line}"
    );
    broken.logs("found a fault");
}

#[cfg(unix)]
#[test]
fn a_gpu_that_cuda_13_has_dropped_gets_the_libraries_of_cuda_12() {
    let Some(lab) = Lab::open() else { return };
    // What the doctor says of a part, where the emulator goes by only these names.
    let examine = |settings, names: &[&str], part: &str| {
        let folder = tempfile::tempdir().unwrap();
        for name in names.iter().chain(&["libcuda.so.1", "libnvrtc.so.12"]) {
            let emulator = lab.emulator.variables()[0].1.join(name);
            std::os::unix::fs::symlink(emulator, folder.path().join(name)).unwrap();
        }
        let mut command = lab.command_of(PURINE, settings, "doctor");
        // No environment of Python's or toolkit of this machine's must be found.
        for variable in ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH"]
        {
            command.env_remove(variable);
        }
        command.env("PURINE_CUDA_PATH", folder.path()).env("PATH", "/usr/bin:/bin");
        let report = Running::start(&mut command).finish().stdout;
        let line = report.lines().find(|line| line.contains(&format!("  {part}  "))).unwrap();
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let both = ["libcublas.so.12", "libcublas.so.13"];
    assert_eq!(examine("", &both, "cuBLAS"), "ok cuBLAS 13");
    assert_eq!(examine("OLD_GPU=70", &both, "cuBLAS"), "ok cuBLAS 12");
    assert!(examine("OLD_GPU=70", &both, "GPU 3").starts_with("ok GPU 3 emulated GPU, sm_70"));
    assert!(examine("OLD_GPU=70", &both[1..], "GPU 0").starts_with("ok"));
    let refusal = examine("OLD_GPU=70", &both[1..], "GPU 3");
    assert!(
        refusal.contains("dropped sm_70") && refusal.contains("nvidia-cublas-cu12"),
        "{refusal}"
    );
}

#[test]
fn what_a_machine_lacks_is_an_error_that_says_what_to_do() {
    let Some(lab) = Lab::open() else { return };
    lab.sandbox.write("config", "0 0 4\n0 5 4\n");
    for (settings, flags, status, causes) in [
        ("GPUS=0", "--gpus all", 2, &["sees no GPU", "nvidia-smi"][..]),
        ("GPUS=1", "--gpus 0,1", 2, &["no GPU 1", "one: GPU 0"]),
        ("", "--parallel-config config", 2, &["config:2", "no GPU 5", "--gpus-as-cpus"]),
        ("DRIVER=11080", "--gpus 0", 2, &["CUDA 11.8", "driver 525"]),
        ("", "--gpus 3 --dtype bf16", 2, &["too old for bf16", "Use f16"]),
        ("MEMORY=8", "--gpus 0 --batch-size 512", 2, &["GPU 0", "out of memory", "smaller batch"]),
        ("", "--dtype f16", 2, &["--dtype f16 is for GPUs"]),
        ("", "--gpus 0,0", 2, &["gpu:0 is listed twice"]),
    ] {
        lab.run(settings, &format!("lenet --steps 1 {flags}")).fails(status, causes);
    }
}

#[test]
fn with_no_driver_or_no_nvrtc_a_gpu_is_refused_and_never_replaced_by_the_cpu() {
    if purine::gpus().is_ok() {
        return eprintln!("skipped running without a driver: this machine has one");
    }
    Sandbox::new().run("lenet --gpus 0").fails(2, &["no NVIDIA driver"]);
    #[cfg(unix)]
    if let Some(lab) = Lab::open() {
        let driver = lab.emulator.variables()[0].1.join("libcuda.so.1");
        std::os::unix::fs::symlink(driver, lab.sandbox.path("libcuda.so.1")).unwrap();
        let mut command = lab.command("DRIVER=12020", "lenet --gpus 0");
        command
            .env_clear()
            .env("PURINE_CUDA_PATH", lab.sandbox.path(""))
            .env("PURINE_EMULATOR_DRIVER", "12020");
        Running::start(&mut command)
            .finish()
            .fails(2, &["is missing or too old", "pip install nvidia-", "-cu12"]);
    }
}

#[test]
fn kernels_are_compiled_once_and_a_damaged_cache_is_rebuilt() {
    let Some(lab) = Lab::open() else { return };
    let compilations = || {
        lab.sandbox.write("calls", "");
        let mut command = lab.command("", "mlp --data toy --steps 1 --gpus 0");
        Running::start(command.env("PURINE_KERNEL_CACHE", lab.sandbox.path("cache")))
            .finish()
            .succeeds();
        lab.count(&["compile"])
    };
    assert!(compilations() > 1 && compilations() == 0);
    let damage = |name: &String| lab.sandbox.write(name, &lab.sandbox.read(name)[..99]);
    // The outcomes of trials are shorter.
    let is_whole_kernel = |name: &String| lab.sandbox.read(name).len() > 99;
    let whole_kernels = || {
        let names = lab.sandbox.list("cache").into_iter().map(|name| format!("cache/{name}"));
        Vec::from_iter(names.filter(is_whole_kernel))
    };
    // Kernels that only the trials needed stay damaged, so those that are whole again are in use.
    whole_kernels().iter().for_each(damage);
    assert!(compilations() > 1 && compilations() == 0);
    damage(&whole_kernels()[0]);
    assert_eq!([compilations(), compilations()], [1, 0]);
}

#[test]
fn a_model_from_a_gpu_answers_alike_on_either_and_its_trace_has_a_lane_for_each_stream() {
    let Some(lab) = Lab::open() else { return };
    lab.weights("", "--gpus all --trace trace.json");
    let trace: serde_json::Value = serde_json::from_slice(&lab.sandbox.read("trace.json")).unwrap();
    let lanes: BTreeSet<_> = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|event| event["cat"].as_str())
        .collect();
    let expected =
        ["cpu:0", "gpu:0 compute", "gpu:0 update", "gpu:0 download", "gpu:3 upload", "gpu:3 peer"];
    assert!(expected.iter().all(|lane| lanes.contains(lane)), "{lanes:?}");
    for mode in ["--predict", "--eval"] {
        let answer =
            |flags| lab.run("", &format!("run --data few {mode} {flags}")).succeeds().stdout;
        // The last digits of a probability or a loss may differ.
        let heads = |text: String| {
            text.lines().map(|line| line.split('.').next().unwrap().to_owned()).collect::<Vec<_>>()
        };
        assert_eq!(heads(answer("")), heads(answer("--gpus 1")));
        assert!(lab.count(&["run", "convolution"]) > 0);
    }
}

#[test]
fn a_config_puts_replicas_on_the_gpus_and_cpus_of_two_ranks() {
    let Some(lab) = Lab::open() else { return };
    let expected = lab.weights("", "--batch-size 9");
    lab.sandbox.write("config", "0 0 3\n0 1 2\n1 2 3\n1 -1 1\n");
    let (venue, flags) =
        (("localhost", free_port()), LENET.replace("--batch-size 4", "--parallel-config config"));
    let ranks = (0..2).map(|rank| seat(&mut lab.command("", &flags), rank, 2, venue));
    finish(ranks.collect()).into_iter().for_each(|outcome| drop(outcome.succeeds()));
    assert!(distance(&lab.sandbox.weights("run"), &expected) < 1e-5);
}

#[test]
fn every_network_of_the_zoo_takes_a_step_as_on_the_cpu() {
    let Some(lab) = Lab::open() else { return };
    for network in ["nin", "googlenet", "resnet18"] {
        let loss = |flags: &str| {
            let run = format!(
                "{network} --data few --batch-size 3 --steps 1 --json --overwrite --out run {flags}"
            );
            (lab.run("", &run).summary()["loss"].as_f64().unwrap(), lab.sandbox.weights("run"))
        };
        let ((expected, on_cpu), (found, on_gpu)) = (loss(""), loss("--gpus 0"));
        assert!(
            (found / expected - 1.0).abs() < 1e-4 && distance(&on_gpu, &on_cpu) < 1e-3,
            "{network}"
        );
    }
}
