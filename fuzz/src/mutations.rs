//! Seeded changes to a sound input, which stand in for a fuzzer in the ordinary tests.
//!
//! Most changes of a byte only spoil the JSON that peers speak. Changes of whole lines and numbers
//! keep it sound, and so reach the code behind the decoder.

use fastrand::Rng;

const NUMBERS: [&str; 8] =
    ["0", "1", "2", "3", "65535", "4294967296", "9223372036854775807", "18446744073709551615"];

/// The bytes after one to three changes.
pub fn mutated(bytes: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.usize(1..=3) {
        match rng.usize(..5) {
            0 => change_a_byte(&mut bytes, rng),
            1 | 2 => change_a_number(&mut bytes, rng),
            _ => change_a_line(&mut bytes, rng),
        }
    }
    bytes
}

fn change_a_byte(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let Some(at) = rng.choice(0..bytes.len()) else { return };
    match rng.usize(..4) {
        0 => bytes.truncate(at),
        1 => bytes[at] = rng.u8(..),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
}

fn change_a_number(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let is_digit = |at: usize| bytes[at].is_ascii_digit();
    let starts = (1..bytes.len()).filter(|&at| is_digit(at) && !is_digit(at - 1));
    let Some(start) = rng.choice(Vec::from_iter(starts)) else { return };
    let len = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    bytes.splice(start..start + len, NUMBERS[rng.usize(..NUMBERS.len())].bytes());
}

/// Drops, repeats or moves a line.
fn change_a_line(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let mut lines: Vec<&[u8]> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
    if lines.len() < 2 {
        return change_a_byte(bytes, rng);
    }
    let from = rng.usize(..lines.len());
    let to = rng.usize(..lines.len());
    match rng.usize(..3) {
        0 => _ = lines.remove(from),
        1 => lines.insert(to, lines[from]),
        _ => lines.swap(from, to),
    }
    *bytes = lines.concat();
}
