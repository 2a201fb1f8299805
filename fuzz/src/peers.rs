//! What ranks, launchers and agents tell each other: sound examples, and the calls that hear them.

use std::{fs, path::Path};

use purine::{Error, Job, Result, optim::Optimizer};
use purine_net::fuzzing::{self, Part};
use serde_json::{Value, json};

use crate::Files;

pub fn handshakes() -> Files {
    let version = fuzzing::VERSION.to_le_bytes();
    let challenge_and_proof = [9; 64];
    let greeting = [b"purine\r\n", &version[..], &fuzzing::JOB, &challenge_and_proof].concat();
    let framed = |message: &Value| {
        let json = message.to_string();
        [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat()
    };
    let mut card = [&version[..], b"node-b"].concat();
    card.resize(256, 0);
    vec![
        ("greeting", greeting),
        ("messages", conversations().iter().flat_map(|(_, all)| all).flat_map(framed).collect()),
        ("card", card),
        (
            "mxnet",
            "DMLC_ROLE=server DMLC_NUM_WORKER=3 DMLC_NUM_SERVER=2 DMLC_PS_ROOT_URI=node-a \
             DMLC_PS_ROOT_PORT=9091 DMLC_TASK_ID=1"
                .into(),
        ),
        (
            "torchrun",
            "WORLD_SIZE=4 RANK=3 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node-a \
             MASTER_PORT=29500 PURINE_SERVERS=1"
                .into(),
        ),
        (
            "slurm",
            "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 \
             SLURM_STEP_NODELIST=node[01-02,7],gpu1"
                .into(),
        ),
    ]
}

pub fn handshake(folder: &Path, name: &str) -> Result<()> {
    let bytes = fs::read(folder.join(name))?;
    let heard = match name {
        "greeting" => fuzzing::shake_hands(&bytes),
        "messages" => fuzzing::read_messages(&bytes),
        "card" => fuzzing::read_card(&bytes),
        _ => fuzzing::read_variables(&String::from_utf8_lossy(&bytes)),
    };
    heard.map_err(Error::input)
}

/// What each part hears from the others until the job begins, or fails.
fn conversations() -> [(&'static str, Vec<Value>); 6] {
    let listing = json!({"host": "node-b", "ip": "127.0.0.1", "port": 1});
    let register = json!({"Register": {"rank": 1, "size": 2, "card": listing}});
    let address = json!({"Venue": {"ip": "127.0.0.1", "port": 1}});
    let notice = json!({"Notice": "waiting for rank 2"});
    let apply = |role: &str| {
        let roles = json!({"workers": 1, "servers": 1});
        json!({"Apply": {"role": role, "cast": roles, "host": "node-b", "task": 0}})
    };
    [
        ("root", vec![register.clone(), json!({"Link": {"rank": 1}}), json!("Ready")]),
        ("root-fails", vec![register, json!({"Mendable": ["no route", "OtherNetwork"]})]),
        ("client", vec![notice.clone(), json!({"Roster": [listing, listing]}), json!("Go")]),
        ("client-fails", vec![json!({"Failed": "gave up"})]),
        ("scheduler", vec![apply("Worker"), apply("Server"), address.clone()]),
        ("applicant", vec![notice, json!({"Seat": 1}), address]),
    ]
}

fn lines(mark: &str, messages: &[Value]) -> Vec<u8> {
    messages.iter().flat_map(|message| format!("{mark}{message}\n").into_bytes()).collect()
}

pub fn meetings() -> Files {
    conversations().iter().map(|(name, messages)| (*name, lines("", messages))).collect()
}

pub fn rendezvous(folder: &Path, name: &str) -> Result<()> {
    let part = match name.trim_end_matches("-fails") {
        "root" => Part::Root,
        "client" => Part::Client,
        "scheduler" => Part::Scheduler,
        _ => Part::Applicant,
    };
    fuzzing::meet(part, &fs::read(folder.join(name))?).map_err(Error::input)
}

pub fn launches() -> Files {
    const MARK: &str = "purine-agent:";
    let modified = json!({"secs_since_epoch": 1_700_000_000, "nanos_since_epoch": 5});
    let item = |kind| json!({"path": "a/b", "size": 3, "is_program": false, "kind": kind});
    let stop = |secs: u64| json!({"Stop": {"signal": 15, "grace": {"secs": secs, "nanos": 0}}});
    let listen = json!({"password": "p", "ports": {"start": 1, "end": 2}, "loopback_only": true});
    let requests = [
        json!("Beat"),
        json!({"Enter": {"folder": "/a", "chosen": "~/b", "witness": ["c", "d"]}}),
        json!({"Offer": [item(json!({"File": {"modified": modified}})), item(json!("Folder"))]}),
        json!({"Start": [{"rank": 0, "command": ["a"], "variables": [["A", "b"]]}]}),
        json!({"Examine": {"names": ["a"], "listen": listen}}),
        stop(30),
        stop(0),
    ];
    let output =
        |rank: usize, text: &str| json!({"Output": {"rank": rank, "is_error": true, "text": text}});
    let ended = |rank: usize, ending| json!({"Ended": {"rank": rank, "ending": ending}});
    let ssh = ["127.0.0.1", "::1"];
    let reports = [
        json!({"Hello": {"version": "0.1.0", "host": "a", "program": "purine", "ssh": ssh}}),
        json!({"Wanted": [0, 1]}),
        json!({"Called": [{"Ok": 1e9}, {"Err": "refused"}]}),
        output(0, "10%\rerror: server 0 (node-b) died\n"),
        ended(0, json!({"Status": 1})),
        ended(2, json!({"Signal": 9})),
    ];
    let relayed = reports[3..].iter().map(|report| output(0, &format!("{MARK}{report}\n")));
    let through_mpirun: Vec<_> = relayed.chain([ended(0, json!({"Status": 1}))]).collect();
    vec![
        ("requests", lines(MARK, &requests)),
        ("reports", lines(MARK, &reports)),
        ("mpirun", lines(MARK, &through_mpirun)),
    ]
}

pub fn agents(folder: &Path, name: &str) -> Result<()> {
    let bytes = fs::read(folder.join(name))?;
    let logs = tempfile::tempdir()?;
    let heard = match name {
        "requests" => purine_launch::fuzzing::hear_launcher(&bytes),
        _ => purine_launch::fuzzing::hear_agent(&bytes, name == "mpirun", logs.path()),
    };
    heard.map_err(Error::input)
}

pub fn orders() -> Files {
    let conversation = |code: Value, optimizer: Option<Optimizer>| {
        let piece = |name: &str, end: usize| {
            let range = json!({"start": 1, "end": end});
            json!({"stored": format!("{name}[]"), "whole": name, "dims": [2, 3], "range": range})
        };
        let terms = json!({"synchronous": code.is_null(), "staleness": 1, "code": "f16"});
        let shards = json!([[0, [piece("a", 6), piece("b", 3)]], [1, [piece("c", 4)]]]);
        let version = env!("CARGO_PKG_VERSION");
        let add = json!({"Ask": {"Add": {"version": version, "terms": terms, "shards": shards}}});
        let rule = optimizer.map(|it| json!({"Ask": {"Rule": {"optimizer": it, "scale": 0.5}}}));
        let turn = json!({"step": 3, "rate": null, "is_empty": false, "code": code});
        let moves = json!([{"shard": 1, "push": 10, "pull": [11, 0]}, {"shard": 0, "push": 12}]);
        let rest = [
            json!({"Ask": {"Set": [[0, 5]]}}),
            json!({"Exchange": {"turn": turn, "moves": moves}}),
            json!({"Ask": "Pieces"}),
            json!({"Ask": {"Get": ["a[]"]}}),
            json!({"Stalled": {"key": "a", "pushes": {"a": 1}, "calls": 2}}),
            json!("Rest"),
            json!("Close"),
        ];
        let orders = [add].into_iter().chain(rule).chain(rest);
        let requests = orders.map(|order| json!({"Table": [7, order]}));
        lines("", &requests.chain([json!({"Leave": {"calls": 2}})]).collect::<Vec<_>>())
    };
    vec![
        ("assigning", conversation(Value::Null, None)),
        (
            "updating",
            conversation(json!({"two_bit": 0.5}), Some(Optimizer::sgd(0.1).momentum(0.9))),
        ),
    ]
}

pub fn service(folder: &Path, name: &str) -> Result<()> {
    Job::serve_requests(&fs::read(folder.join(name))?)
}
