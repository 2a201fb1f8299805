//! Each parser, behind the calls by which users reach it.
//!
//! A parser has a folder of sound files. An input's first byte picks one, and the rest takes its place.

#[cfg(test)]
mod mutations;
mod peers;
mod readers;
mod seeds;

use std::{fs, path::Path};

use purine::Result;
use tempfile::TempDir;

/// Files by their paths within a folder.
type Files = Vec<(&'static str, Vec<u8>)>;

/// A name, the sound files, and what reads one of them in their folder.
type Parser = (&'static str, fn() -> Files, fn(&Path, &str) -> Result<()>);

const PARSERS: [Parser; 18] = [
    ("graph", seeds::graphs, readers::graph),
    ("checkpoint", seeds::checkpoints, readers::checkpoint),
    ("weights", seeds::weights, readers::weights),
    ("symbol", seeds::symbols, readers::symbol),
    ("onnx", seeds::onnx, readers::onnx),
    ("arrays", seeds::arrays, readers::data),
    ("records", seeds::records, readers::data),
    ("text", seeds::texts, readers::data),
    ("tables", seeds::tables, readers::table),
    ("parquet", seeds::parquet, readers::table),
    ("images", seeds::images, readers::data),
    ("masks", seeds::masks, readers::data),
    ("configs", seeds::configs, readers::config),
    ("frames", seeds::frames, readers::frames),
    ("handshake", peers::handshakes, peers::handshake),
    ("rendezvous", peers::meetings, peers::rendezvous),
    ("agents", peers::launches, peers::agents),
    ("service", peers::orders, peers::service),
];

/// One parser, ready for inputs.
pub struct Bench {
    folder: TempDir,
    files: Files,
    read: fn(&Path, &str) -> Result<()>,
}

impl Bench {
    /// Panics unless a parser has this name.
    pub fn new(name: &str) -> Self {
        let &(_, files, read) = PARSERS.iter().find(|parser| parser.0 == name).expect("a parser");
        let bench = Self { folder: tempfile::tempdir().expect("a folder"), files: files(), read };
        bench.files.iter().for_each(|(name, bytes)| write(bench.folder.path(), name, bytes));
        bench
    }

    /// An input for each of the sound files.
    pub fn seeds(&self) -> impl Iterator<Item = Vec<u8>> {
        (0..).zip(&self.files).map(|(index, (_, bytes))| [&[index], &bytes[..]].concat())
    }

    /// Has the parser read an input.
    pub fn read(&self, input: &[u8]) -> Result<()> {
        let (&choice, bytes) = input.split_first().unwrap_or((&0, &[]));
        let (name, sound) = &self.files[usize::from(choice) % self.files.len()];
        write(self.folder.path(), name, &with_checksum(bytes));
        let result = (self.read)(self.folder.path(), name);
        write(self.folder.path(), name, sound);
        result
    }
}

fn write(folder: &Path, name: &str, bytes: &[u8]) {
    let path = folder.join(name);
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, bytes)).expect("the folder is ours");
}

/// Gives a graph file's header the right checksum, or hardly any change would get past that.
fn with_checksum(bytes: &[u8]) -> Vec<u8> {
    let header = || {
        let (length, rest) = bytes.strip_prefix(b"\x89PURINE\n")?.get(8..)?.split_first_chunk()?;
        rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)
    };
    let mut mended = bytes.to_vec();
    if let Some(header) = header() {
        mended[12..16].copy_from_slice(&crc32fast::hash(header).to_le_bytes());
    }
    mended
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    #[test]
    fn each_seed_is_sound_and_half_of_one_is_not() {
        for (name, ..) in PARSERS {
            let bench = Bench::new(name);
            for seed in bench.seeds() {
                assert_eq!(bench.read(&seed), Ok(()), "{name}, seed {}", seed[0]);
            }
            let refused = |seed: Vec<u8>| bench.read(&seed[..seed.len() / 2]).is_err();
            assert!(bench.seeds().any(refused), "{name}");
        }
    }

    /// Any error is a right answer. Both answers must occur, or the inputs have reached nothing.
    /// `PURINE_FUZZ_ROUNDS` multiplies their number.
    fn survives_mutations(name: &str, inputs: u64) {
        let rounds = std::env::var("PURINE_FUZZ_ROUNDS").map_or(1, |text| text.parse().unwrap());
        let bench = Bench::new(name);
        let seeds: Vec<_> = bench.seeds().collect();
        let mut refused = 0;
        for (number, seed) in (0..rounds * inputs).zip(seeds.iter().cycle()) {
            let mut rng = fastrand::Rng::with_seed(number);
            let input = [&seed[..1], &mutations::mutated(&seed[1..], &mut rng)].concat();
            let Ok(outcome) = catch_unwind(AssertUnwindSafe(|| bench.read(&input))) else {
                panic!("{name} panicked on input {number}: {}", input.escape_ascii());
            };
            refused += u64::from(outcome.is_err());
        }
        assert!(0 < refused && refused < rounds * inputs, "{name} refused {refused} inputs");
    }

    #[test]
    fn the_handshake_survives_mutations() {
        survives_mutations("handshake", 1200);
    }

    #[test]
    fn the_rendezvous_survives_mutations() {
        survives_mutations("rendezvous", 60);
    }

    #[test]
    fn the_launcher_and_its_agents_survive_mutations() {
        survives_mutations("agents", 600);
    }

    #[test]
    fn the_shard_service_survives_mutations() {
        survives_mutations("service", 200);
    }

    /// Each file is named after its parser, and then after the fault that it once caused.
    #[test]
    fn inputs_that_once_did_harm_are_refused() {
        let found = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("found")).unwrap();
        for path in found.map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            let Some((parser, _)) = name.split_once('-') else { continue };
            assert!(Bench::new(parser).read(&fs::read(&path).unwrap()).is_err(), "{name}");
        }
    }
}
