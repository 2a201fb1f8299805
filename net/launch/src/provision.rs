//! Gives each host a folder, the files that it lacks, and its ranks' commands and variables.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use purine_net::internal::{Context, Position, Secret};
use purine_net::{Error, Restarts, Result};

use crate::Launch;
use crate::cluster::Cluster;
use crate::files::{Item, Kind, Program};
use crate::hostfile::Host;
use crate::logs::Logs;
use crate::placement::Placement;
use crate::process::find;
use crate::variables;
use crate::wire::{Report, Request, Task};

pub(crate) struct Provisioner<'a> {
    launch: &'a Launch,
    folder: PathBuf,
    /// A host that finds this text in this file shares the launcher's folder.
    witness: (PathBuf, String),
    sharing: HashSet<Host>,
    secret: Secret,
}

impl<'a> Provisioner<'a> {
    pub fn new(launch: &'a Launch, logs: &Path, id: &str) -> Result<Self> {
        let witness = (logs.join("launch.id"), format!("{id}\n"));
        std::fs::write(&witness.0, &witness.1)
            .or_cannot(&format!("write in {}", logs.display()))?;
        let folder = std::env::current_dir().or_cannot("find the current folder")?;
        if folder.join(logs).to_str().is_none() {
            return Err(Error::usage("a launch needs folders whose names are UTF-8"));
        }
        Ok(Self { launch, folder, witness, sharing: HashSet::new(), secret: Secret::fresh()? })
    }

    pub fn shares_folder(&self, host: &Host) -> bool {
        self.sharing.contains(host)
    }

    /// Each host's tasks. They are good only if no host has been lost meanwhile.
    pub fn provision(
        &mut self,
        cluster: &mut Cluster,
        placement: &Placement,
        history: &Restarts,
        logs: &mut Logs,
    ) -> Result<Vec<Vec<Task>>> {
        let is_first = history.count == 0;
        self.enter(cluster, is_first.then_some(logs))?;
        // A second copy could put old files over those that the job has written since.
        if let Some(target) = self.launch.sync_to.as_ref().filter(|_| is_first) {
            let items = Item::all_here(&[&logs.folder, target])?;
            let is_apart = |&host: &usize| !self.shares_folder(&cluster.members[host].host);
            let hosts = cluster.present().into_iter().filter(is_apart);
            let offers = hosts.map(|host| (host, items.clone())).collect();
            deliver(cluster, &offers, logs)?;
        }
        let commands = self.commands(cluster, logs)?;

        let machines: Vec<_> = (0..placement.hosts.len())
            .map(|host| (!cluster.is_here(host)).then_some(host))
            .collect();
        let roots: Vec<_> =
            (0..placement.hosts.len()).map(|host| cluster.addresses(0, host)).collect();
        let (mut sizes, mut placed) = (HashMap::new(), HashMap::new());
        placement
            .rank_hosts
            .iter()
            .for_each(|&host| *sizes.entry(machines[host]).or_insert(0) += 1);
        let (mut tasks, likely_program) =
            (vec![Vec::new(); roots.len()], find(&self.launch.command[0]));
        for (rank, &host) in placement.rank_hosts.iter().enumerate() {
            let before = placed.entry(machines[host]).and_modify(|count| *count += 1).or_insert(0);
            let local = Position { rank: *before, size: sizes[&machines[host]] };
            let mut variables =
                variables::of_role(self.launch, placement, history, rank >= placement.workers);
            variables.extend(variables::of_rank(rank));
            variables.extend(variables::of_rendezvous(local, &roots[host], self.secret.text()));
            let command = commands.get(&host).unwrap_or(&self.launch.command).clone();
            let is_unchanged = command[0] == self.launch.command[0];
            let likely_program = likely_program.clone().filter(|_| is_unchanged);
            tasks[host].push(Task { rank, command, likely_program, variables });
        }
        Ok(tasks)
    }

    fn enter(&mut self, cluster: &mut Cluster, mut logs: Option<&mut Logs>) -> Result<()> {
        let request = |host| {
            let (folder, chosen, witness) =
                (self.folder.clone(), self.launch.sync_to.clone(), self.witness.clone());
            (host, Request::Enter { folder, chosen, witness }, Vec::new())
        };
        for (number, answer) in cluster.ask(cluster.present().into_iter().map(request))? {
            let host = &cluster.members[number].host;
            match (answer, &mut logs) {
                (Report::Entered { is_shared: true, .. }, _) => {
                    _ = self.sharing.insert(host.clone())
                }
                (Report::Entered { folder, .. }, Some(logs)) if number == 0 => {
                    logs.notice(&format!(
                        "rank 0 reads and writes on {host}, in {}",
                        folder.display()
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The command of each host that ssh leads to, which names that host's copies.
    fn commands(
        &self,
        cluster: &mut Cluster,
        logs: &mut Logs,
    ) -> Result<BTreeMap<usize, Vec<String>>> {
        let Launch { command, inputs, inputs_of_rank_0, .. } = self.launch;
        let hosts: Vec<_> =
            cluster.present().into_iter().filter(|&host| cluster.members[host].is_remote).collect();
        if hosts.is_empty() {
            return Ok(BTreeMap::new());
        }
        let of_rank_0 = inputs_of_rank_0.iter().filter(|_| hosts[0] == 0);
        let names: Vec<_> = inputs.iter().chain(of_rank_0).collect();
        let files =
            names.iter().map(|name| Item::input(name.as_ref())).collect::<Result<Vec<_>>>()?;
        let program = Program::of(&command[0]).filter(|program| program.travels);
        let program = program.map(|p| Ok((Item::input(&p.path)?, p.is_script))).transpose()?;
        let program_for = |cluster: &Cluster, host: usize| {
            program
                .clone()
                .filter(|(_, is_script)| *is_script || cluster.members[host].takes_programs)
        };
        let count = |host| if host == 0 { files.len() } else { inputs.len() };
        let offer = |&host: &usize| {
            let program = program_for(cluster, host).map(|(item, _)| item);
            (host, files[..count(host)].iter().cloned().chain(program).collect())
        };
        let offers = hosts.iter().map(offer).collect();
        let rewrite = |(host, mut paths): (usize, Vec<String>)| {
            let program = paths.split_off(count(host).min(paths.len())).pop();
            let arguments = command[1..].iter().map(|word| renamed(word, names.iter().zip(&paths)));
            (host, [program.unwrap_or(command[0].clone())].into_iter().chain(arguments).collect())
        };
        Ok(deliver(cluster, &offers, logs)?.into_iter().map(rewrite).collect())
    }
}

/// An argument that is one of the files, or ends in `=` and one, is made to name the host's copy.
fn renamed<'a>(
    word: &str,
    mut files: impl Iterator<Item = (&'a &'a String, &'a String)>,
) -> String {
    let renamed = files.find_map(|(name, copy)| {
        let start =
            word.strip_suffix(name.as_str()).filter(|s| s.is_empty() || s.ends_with('='))?;
        Some(format!("{start}{copy}"))
    });
    renamed.unwrap_or(word.into())
}

/// Sends each host the items that it wants of those offered, and gives where all of them are there.
fn deliver(
    cluster: &mut Cluster,
    offers: &BTreeMap<usize, Vec<Item>>,
    logs: &mut Logs,
) -> Result<BTreeMap<usize, Vec<String>>> {
    let offer =
        |(&host, items): (&usize, &Vec<Item>)| (host, Request::Offer(items.clone()), Vec::new());
    let mut deliveries = Vec::new();
    for (host, answer) in cluster.ask(offers.iter().map(offer))? {
        let Report::Wanted(wanted) = answer else { continue };
        // Each is sent once, in the order of the offer.
        let wanted = BTreeSet::from_iter(wanted);
        let items: Vec<_> =
            wanted.into_iter().filter_map(|at| offers[&host].get(at).cloned()).collect();
        let files = items.iter().filter(|item| !matches!(item.kind, Kind::Folder));
        let names: Vec<_> = files.map(|item| item.path.rsplit('/').next().unwrap_or("")).collect();
        let what =
            if names.len() > 4 { format!("{} files", names.len()) } else { names.join(", ") };
        if !names.is_empty() {
            let megabytes = items.iter().map(|item| item.size).sum::<u64>() as f64 / 1e6;
            logs.notice(&format!(
                "copying {what} ({megabytes:.1} MB) to {}",
                cluster.members[host].host
            ));
        }
        deliveries.push((host, Request::Deliver, items));
    }
    let stored = |(host, answer)| match answer {
        Report::Stored(paths) => Some((host, paths)),
        _ => None,
    };
    Ok(cluster.ask(deliveries)?.into_iter().filter_map(stored).collect())
}
