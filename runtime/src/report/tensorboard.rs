//! Scalars in TensorBoard's format: protocol buffers in TFRecord's frames.

use std::{path::Path, time::SystemTime};

use crc::{CRC_32_ISCSI, Crc};
use prost::Message;

use super::curve::Point;

/// What TensorBoard looks for in a file's name.
const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".purine-run";
/// About how many points a whole run's training curve has. TensorBoard shows no more.
const POINTS: u64 = 1000;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// The file of one start of a run.
pub struct Events {
    /// What has not been written yet.
    pending: Vec<u8>,
    /// The steps in a point of the training curve, and the means over those so far.
    stride: u64,
    open: Option<Point>,
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// TensorBoard reads a run's files in the order of their names.
pub fn new_file_name() -> String {
    format!("{PREFIX}{:.6}{SUFFIX}", now())
}

pub fn is_own_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(PREFIX) && name.ends_with(SUFFIX)
}

impl Events {
    pub fn new(step: u64, last_step: u64) -> Self {
        let stride = (last_step / POINTS).clamp(1, POINTS);
        let mut events = Self { pending: Vec::new(), stride, open: None };
        events.add(Event { file_version: Some("brain.Event:2".into()), ..Event::default() });
        // A start makes TensorBoard forget what a killed run wrote after its checkpoint.
        let start = Some(SessionLog { status: 1 });
        events.add(Event { step: step + 1, session_log: start, ..Event::default() });
        events
    }

    fn add(&mut self, event: Event) {
        const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
        let body = Event { wall_time: now(), ..event }.encode_to_vec();
        for part in [&(body.len() as u64).to_le_bytes()[..], &body] {
            let masked = CRC.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8);
            self.pending.extend(part.iter().chain(&masked.to_le_bytes()));
        }
    }

    pub fn scalars(&mut self, step: u64, scalars: impl IntoIterator<Item = (String, f64)>) {
        let scalar = |(tag, value): (_, f64)| Scalar { tag, simple_value: Some(value as f32) };
        let summary = Some(Summary { value: scalars.into_iter().map(scalar).collect() });
        self.add(Event { step, summary, ..Event::default() });
    }

    pub fn point(&mut self, part: &str, point: Point) {
        let named = [("loss", Some(point.2)), ("accuracy", point.3)].into_iter();
        self.scalars(point.0, named.filter_map(|(name, x)| Some((format!("{name}/{part}"), x?))));
    }

    /// Adds a step to the training curve.
    pub fn step(&mut self, point: Point) {
        self.open = Some(self.open.map_or(point, |earlier| earlier.merge(point)));
        if point.0.is_multiple_of(self.stride) {
            self.close_point();
        }
    }

    /// The bytes that have come since the last call.
    pub fn take(&mut self) -> Vec<u8> {
        self.close_point();
        std::mem::take(&mut self.pending)
    }

    fn close_point(&mut self) {
        self.open.take().into_iter().for_each(|point| self.point("train", point));
    }
}
