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
mod lab;
mod launch;
mod launcher;
#[cfg(unix)]
mod memory;
mod mishaps;
#[cfg(unix)]
mod nccl;
mod onnx;
mod precision;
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
