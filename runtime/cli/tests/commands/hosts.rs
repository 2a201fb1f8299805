//! Jobs on two hosts, which are network namespaces that the test makes and removes.

use std::{os::unix::fs::PermissionsExt, process::Command, thread, time::Duration};

use crate::{
    launch::{TOKEN, finish, mpiexec, seat},
    sandbox::{PURINE_RUN, Running, Sandbox},
};

/// Host `n` is at 10.3.0.`n` on the interface `wire`.
struct Hosts(String);

fn ip(arguments: &str) -> bool {
    Command::new("ip").args(arguments.split(' ')).output().is_ok_and(|ran| ran.status.success())
}

impl Hosts {
    fn new(test: &str) -> Option<Self> {
        let hosts = Self(format!("purine-{test}-{}-10.3.0", std::process::id()));
        let name = &hosts.0;
        if ![1, 2].iter().all(|n| ip(&format!("netns add {name}.{n}"))) {
            eprintln!("skipped: making network namespaces needs root and iproute2");
            return None;
        }
        assert!(ip(&format!("-n {name}.1 link add wire type veth peer name wire netns {name}.2")));
        for n in [1, 2] {
            for change in
                [&format!("addr add 10.3.0.{n}/24 dev wire"), "link set wire up", "link set lo up"]
            {
                assert!(ip(&format!("-n {name}.{n} {change}")));
            }
        }
        let is_up = |n| {
            let state = format!("netns exec {name}.{n} grep -q up /sys/class/net/wire/operstate");
            (0..500).inspect(|_| thread::sleep(Duration::from_millis(10))).any(|_| ip(&state))
        };
        assert!(is_up(1) && is_up(2));
        Some(hosts)
    }

    fn enter(&self, sandbox: &Sandbox, host: usize, program: &str, arguments: &str) -> Command {
        let mut command = sandbox.command("ip", &format!("netns exec {}.{host}", self.0));
        command.arg(program).args(arguments.split_whitespace());
        command
    }

    fn start(&self, sandbox: &Sandbox, arguments: &str) -> Vec<Running> {
        let start = |rank| {
            seat(
                &mut self.enter(sandbox, rank + 1, PURINE_RUN, arguments),
                rank,
                2,
                ("10.3.0.1", 29500),
            )
        };
        vec![start(0), start(1)]
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        [1, 2].iter().for_each(|n| _ = ip(&format!("netns del {}.{n}", self.0)));
    }
}

#[test]
fn on_a_slow_link_the_log_says_where_the_time_goes_and_what_would_help() {
    let (sandbox, Some(hosts)) = (Sandbox::new(), Hosts::new("slow")) else { return };
    let limit = "tc qdisc add dev wire root tbf rate 4mbit burst 32kb latency 200ms";
    assert!([1, 2].iter().all(|n| ip(&format!("netns exec {}.{n} {limit}", hosts.0))));
    let ranks = hosts
        .start(&sandbox, "mlp --benchmark --steps 5 --batch-size 2 --balance --wire-dtype f16");
    let first = finish(ranks).remove(0).succeeds();
    first.logs("alone would be faster: ").logs("The link limits this run").logs("+ transfer ");
}

#[test]
fn a_rank_that_is_cut_off_is_named_on_both_sides() {
    let (sandbox, Some(hosts)) = (Sandbox::new(), Hosts::new("cut")) else { return };
    let mut ranks = hosts.start(&sandbox, "mlp --data toy --steps 999999999 --timeout 4");
    ranks[0].wait_for("Saved step");
    assert!(ip(&format!("-n {}.2 link set wire down", hosts.0)));
    for (outcome, other) in finish(ranks).into_iter().zip(["rank 1", "rank 0"]) {
        outcome.fails(1, &[other]);
    }
}

#[test]
fn a_scheduler_joins_workers_and_servers_on_two_hosts() {
    let (sandbox, Some(hosts)) = (Sandbox::new(), Hosts::new("dmlc")) else { return };
    let run = "mlp --data toy --steps 3 --kv-store dist_sync --overwrite --out";
    sandbox.job("tcp", 2, &format!("{run} loopback"));
    // Rank 0 is first on the scheduler's host, and then on the other.
    for first in [1, 2] {
        let processes = [
            (1, "scheduler"),
            (first, "worker DMLC_TASK_ID=0"),
            (3 - first, "worker DMLC_TASK_ID=1 DMLC_INTERFACE=wire"),
            (2, "server DMLC_NODE_HOST=10.3.0.2"),
        ];
        let start = |(host, role)| {
            let variables = format!(
                "DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=1 DMLC_PS_ROOT_URI=10.3.0.1 \
                 DMLC_PS_ROOT_PORT=9091 DMLC_ROLE={role}"
            );
            let mut command = hosts.enter(&sandbox, host, PURINE_RUN, &format!("{run} hosts"));
            command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
            Running::start(command.env("PURINE_TOKEN", TOKEN))
        };
        finish(processes.map(start).into()).into_iter().for_each(|outcome| _ = outcome.succeeds());
        assert!(sandbox.weights("hosts") == sandbox.weights("loopback"));
    }
}

#[test]
fn mpirun_with_a_hostfile_and_a_parallel_config_trains_across_hosts() {
    let (sandbox, Some(hosts), Some(launcher)) = (Sandbox::new(), Hosts::new("mpi"), mpiexec())
    else {
        return;
    };
    let version = Command::new(&launcher).arg("--version").output().unwrap().stdout;
    if !version.starts_with(b"HYDRA") {
        return eprintln!("skipped: only MPICH's launcher is taught to enter a namespace");
    }
    let rsh = format!(
        "#!/bin/sh\nhost=${{1##*.}}; shift\nexec ip netns exec {}.$host sh -c \"$*\"\n",
        hosts.0
    );
    sandbox.write("rsh", rsh);
    std::fs::set_permissions(sandbox.path("rsh"), PermissionsExt::from_mode(0o755)).unwrap();
    sandbox.write("hostfile", "10.3.0.1\n10.3.0.2\n");
    sandbox.write("config", "0 -1 12 1 -1 5");

    let run = "mlp --data toy --parallel-config config --epochs 2 --overwrite";
    sandbox.job("tcp", 2, &format!("{run} --out loopback"));
    for transport in ["mpi", "tcp"] {
        let options = "-launcher rsh -launcher-exec ./rsh -iface wire -n 2 -hostfile hostfile";
        let mut command = hosts.enter(&sandbox, 1, &launcher, options);
        command.arg(PURINE_RUN).args(run.split(' ')).args([
            "--out",
            "hosts",
            "--transport",
            transport,
        ]);
        command.env("UCX_TLS", "tcp,self").env("UCX_NET_DEVICES", "wire");
        Running::start(&mut command).finish().succeeds().logs(&format!("2 ranks over {transport}"));
        assert!(sandbox.weights("hosts") == sandbox.weights("loopback"));
    }
}
