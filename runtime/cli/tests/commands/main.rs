//! The commands, run as users run them.

mod answers;
mod bad_input;
#[cfg(feature = "s3")]
mod bucket;
mod data;
#[cfg(unix)]
mod faults;
mod gpus;
#[cfg(target_os = "linux")]
mod hosts;
mod import;
mod jobs;
mod launch;
mod launcher;
#[cfg(unix)]
mod memory;
mod mishaps;
mod onnx;
mod roles;
mod sandbox;
mod segmentation;
#[cfg(feature = "s3")]
mod services;
#[cfg(target_os = "linux")]
mod surroundings;
mod tables;
mod tool;
mod training;
mod tutorial;
