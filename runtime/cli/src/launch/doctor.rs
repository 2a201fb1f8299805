//! `purine doctor`.

use std::{ops::RangeInclusive, path::Path, sync::atomic::Ordering};

use clap::Args;
use purine::{Error, Result};
use purine_launch::{Finding, Verdict, examine_cluster, examine_mpi};

use super::hosts::{Hosts, from_net};
use crate::{cluster::ports, log::printable, print};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    hosts: Hosts,
    /// The ports on which hosts call each other [default: any]
    #[arg(long, value_name = "A-B", value_parser = ports, requires = "hostfile")]
    ports: Option<RangeInclusive<u16>>,
}

/// A machine without GPUs is sound, and so is one without cuDNN. One with half of CUDA is not.
pub fn this_machine() -> Vec<Finding> {
    let judge = |(name, found): (String, Result<String>)| match found {
        Ok(text) => Finding::new(&name, Verdict::Fine, text),
        Err(why) if ["GPU", "cuDNN", "NCCL"].contains(&&*name) => {
            Finding::new(&name, Verdict::Note, why.to_string())
        }
        Err(why) => Finding::new(&name, Verdict::Fault, why.to_string()),
    };
    purine::hardware().into_iter().map(judge).chain([examine_mpi()]).collect()
}

impl Options {
    /// Returns the exit status.
    pub fn run(self, program: &Path) -> Result<u8> {
        let machines = match self.hosts.read()? {
            None => vec![(concat!("Purine ", env!("CARGO_PKG_VERSION")).into(), this_machine())],
            Some(hostfile) => {
                let access = self.hosts.access(program)?;
                match examine_cluster(&hostfile, &access, self.ports) {
                    Err(error) if error.is_cancelled() => {
                        return Ok(128 + access.signal.load(Ordering::Relaxed) as u8);
                    }
                    machines => machines.map_err(from_net)?,
                }
            }
        };
        let (mut text, mut faults) = (String::new(), 0);
        for (name, findings) in machines {
            text += &format!("{name}\n");
            for finding in findings {
                faults += usize::from(finding.verdict == Verdict::Fault);
                let verdict = match finding.verdict {
                    Verdict::Fine => "ok",
                    Verdict::Note => "note",
                    Verdict::Fault => "FAULT",
                };
                text += &printable(&format!(
                    "  {verdict:<5}  {:<9}  {}",
                    finding.subject, finding.text
                ));
                text += "\n";
            }
        }
        print(&text)?;
        match faults {
            0 => Ok(0),
            1 => Err(Error::failed("found a fault")),
            _ => Err(Error::failed(format_args!("found {faults} faults"))),
        }
    }
}
