//! A sandbox whose commands see emulated GPUs.

use std::process::Command;

use purine::Tensors;
use purine_emulator::Emulator;

use crate::sandbox::{Outcome, PURINE_RUN, Running, Sandbox, idx};

/// Six steps of a small network with convolutions, on the built-in sample.
pub const LENET: &str =
    "lenet --batch-size 4 --steps 6 --val-data few --threads 1 --overwrite --out run";

pub struct Lab {
    pub sandbox: Sandbox,
    pub emulator: &'static Emulator,
}

impl Lab {
    pub fn open() -> Option<Self> {
        let (emulator, sandbox) = (Emulator::find()?, Sandbox::new());
        sandbox.write("few/t10k-images-idx3-ubyte", idx(&[3, 28, 28], |i| i * i));
        sandbox.write("few/t10k-labels-idx1-ubyte", idx(&[3], |i| i));
        Some(Self { sandbox, emulator })
    }

    /// `settings` are the emulator's, as in `SEED=1 GPUS=2`.
    pub fn command(&self, settings: &str, arguments: &str) -> Command {
        self.command_of(PURINE_RUN, settings, arguments)
    }

    pub fn command_of(&self, program: &str, settings: &str, arguments: &str) -> Command {
        let mut command = self.sandbox.command(program, arguments);
        command
            .envs(self.emulator.variables())
            .env("PURINE_EMULATOR_LOG", self.sandbox.path("calls"));
        for (name, value) in
            settings.split_whitespace().filter_map(|setting| setting.split_once('='))
        {
            command.env(format!("PURINE_EMULATOR_{name}"), value);
        }
        command
    }

    pub fn run(&self, settings: &str, arguments: &str) -> Outcome {
        self.sandbox.write("calls", "");
        Running::start(&mut self.command(settings, arguments)).finish()
    }

    pub fn weights(&self, settings: &str, flags: &str) -> Tensors {
        self.run(settings, &format!("{LENET} {flags}")).succeeds();
        self.sandbox.weights("run")
    }

    /// The lines of the last run's log.
    pub fn calls(&self) -> Vec<String> {
        self.sandbox.text("calls").lines().map(str::to_owned).collect()
    }

    pub fn count(&self, words: &[&str]) -> usize {
        self.calls()
            .iter()
            .filter(|line| words.iter().all(|word| line.split(' ').any(|own| own == *word)))
            .count()
    }
}

pub fn distance(a: &Tensors, b: &Tensors) -> f64 {
    let differences = a.iter().flat_map(|(name, tensor)| tensor.iter().zip(b[name].iter()));
    differences.map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}
