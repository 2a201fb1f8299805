use flatbuffers::FlatBufferBuilder;
use serde_json::json;

use super::{purine_generated as schema, *};
use crate::{BlobType, Dim, Error, Init, Place, Shape, Site, State, Update, structural::Add};

fn parse(name: &str, attributes: Attributes) -> Result<AnyOp> {
    match name {
        "add" => AnyOp::parse::<Add>(attributes),
        _ => Err(Error::input(format_args!("unknown op `{name}`"))),
    }
}

fn samples() -> Shape {
    ["batch", "length", "3"].map(|dim| dim.parse::<Dim>().unwrap()).into()
}

fn document() -> Document {
    let (mut graph, home) = (Graph::default(), Place::default());
    graph.input("x", BlobType::f32(samples()), home).unwrap();
    let init = Tensor::new(&[3], vec![1f32, 2.0, 3.0]).unwrap().into();
    let state = State { name: "w".into(), init, trainable: true };
    let w = graph.state(state, BlobType::f32([3]), home).unwrap();
    let site = Site { path: "twice".into(), place: "1/cpu:2".parse().unwrap(), ..Site::default() };
    let next = graph.apply(Add, &[w, w], &site).unwrap();
    let state = State { name: "v".into(), init: Init::Bernoulli(0.25), trainable: false };
    graph.state(state, BlobType::f32([2]), home).unwrap();
    graph.add_output("y", next).unwrap();
    graph.add_update(Update { state: w, next, required: true }).unwrap();
    let metadata = json!({"a": [1, -2, 0.1, u64::MAX, "é", null, true], "b": {"c": {}}});
    Document { graph, tensors: Tensors::new(), metadata: metadata.as_object().unwrap().clone() }
}

fn refusal(bytes: &[u8]) -> String {
    Document::from_bytes(bytes, parse).expect_err("the file was accepted").to_string()
}

/// A file with a valid checksum around adds that read these blobs. Blob 0 is an input.
fn crafted(shape: &[i64], ops: &[(&str, &[u32])]) -> Vec<u8> {
    let b = &mut FlatBufferBuilder::new();
    let source = schema::SourceArgs {
        name: Some(b.create_string("x")),
        dtype: Some(b.create_string("f32")),
        shape: Some(b.create_vector(shape)),
        ..Default::default()
    };
    let source = schema::Source::create(b, &source);
    let nodes = ops.iter().map(|(op, inputs)| {
        let node = schema::NodeArgs {
            op: Some(b.create_string(op)),
            attributes: Some(value::encode(b, None, &json!({}))),
            inputs: Some(b.create_vector(inputs)),
            outputs: 1,
            ..Default::default()
        };
        schema::Node::create(b, &node)
    });
    let nodes: Vec<_> = nodes.collect();
    let header = schema::HeaderArgs {
        sources: Some(b.create_vector(&[source])),
        nodes: Some(b.create_vector(&nodes)),
        outputs: Some(b.create_vector::<flatbuffers::WIPOffset<schema::Output>>(&[])),
        updates: Some(b.create_vector::<flatbuffers::WIPOffset<schema::Update>>(&[])),
        tensors: Some(b.create_vector::<flatbuffers::WIPOffset<schema::Tensor>>(&[])),
        metadata: Some(value::encode(b, None, &json!({}))),
    };
    let header = schema::Header::create(b, &header);
    b.finish_minimal(header);
    let mut bytes = Vec::new();
    write::write_file(&mut bytes, b.finished_data(), &Tensors::new()).unwrap();
    bytes
}

#[test]
fn a_document_reads_back_whole() {
    let (written, bytes) = (document(), document().to_bytes().unwrap());
    let read = Document::from_bytes(&bytes, parse).unwrap();
    assert_eq!(read.metadata, written.metadata);
    assert_eq!(read.graph[read.graph.find("x").unwrap()].ty.shape, samples());
    let states = |graph: &Graph| graph.states().map(|(state, _)| state.clone()).collect::<Vec<_>>();
    assert_eq!(states(&read.graph), states(&written.graph));
    let op = &read.graph[read.graph.ops().next().unwrap()];
    assert_eq!((&*op.site.path, op.site.place.to_string().as_str()), ("twice", "1/cpu:2"));
    assert_eq!(read.to_bytes().unwrap(), bytes);
}

#[test]
fn every_cut_and_every_flipped_byte_is_refused() {
    let bytes = document().to_bytes().unwrap();
    for at in 1..bytes.len() {
        assert!(refusal(&bytes[..at]).contains("cut short"), "cut at {at}");
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x10;
        assert!(!refusal(&flipped).is_empty());
    }
}

#[test]
fn a_damaged_header_with_a_good_checksum_never_panics() {
    let bytes = document().to_bytes().unwrap();
    let len = u64::from_le_bytes(bytes[16..24].try_into().unwrap()) as usize;
    let mut refused = 0;
    for (at, mask) in (0..len).flat_map(|at| [1, 4, 0x80, 0xff].map(|mask| (PREAMBLE + at, mask))) {
        let mut damaged = bytes.clone();
        damaged[at] ^= mask;
        let crc = crc32fast::hash(&damaged[PREAMBLE..PREAMBLE + len]);
        damaged[12..16].copy_from_slice(&crc.to_le_bytes());
        refused += usize::from(Document::from_bytes(&damaged, parse).is_err());
    }
    assert!(refused > len, "only {refused} were refused");
}

#[test]
fn each_bad_graph_is_refused_by_its_cause() {
    assert!(Document::from_bytes(&crafted(&[2], &[("add", &[0])]), parse).is_ok());
    let mut newer = document().to_bytes().unwrap();
    newer[8] = 3;
    for (bytes, cause) in [
        (newer, "format version 3"),
        (crafted(&[2], &[("add", &[0, 2]), ("add", &[1])]), "has a cycle"),
        (crafted(&[2], &[("add", &[2]), ("add", &[0])]), "not listed in an order"),
        (crafted(&[2], &[("add", &[9])]), "blob 9"),
        (crafted(&[2], &[("frobnicate", &[0])]), "unknown op `frobnicate`"),
        (crafted(&[1 << 40, 1 << 40], &[]), "too large"),
        (b"GIF89a and so on".to_vec(), "not a Purine graph file"),
    ] {
        assert!(refusal(&bytes).contains(cause), "{}", refusal(&bytes));
    }
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    write_atomically(&path, |out| out.write_all(b"old")).unwrap();
    let full = write_atomically(&path, |out| {
        out.write_all(b"half of the new")?;
        Err(std::io::ErrorKind::StorageFull.into())
    });
    assert!(full.unwrap_err().to_string().starts_with("cannot write"));
    assert_eq!(std::fs::read(&path).unwrap(), b"old");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn safetensors_read_back_and_a_cut_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.safetensors");
    let tensors = Tensors::from([("w".into(), Tensor::new(&[2, 1], vec![1f32, -2.0]).unwrap())]);
    safetensors::save(&path, &tensors, Default::default()).unwrap();
    assert_eq!(safetensors::load(&path).unwrap().0, tensors);
    let bytes = std::fs::read(&path).unwrap();
    std::fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    assert!(safetensors::load(&path).unwrap_err().to_string().contains("cut short"));
}

#[test]
fn the_library_reads_our_safetensors() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.safetensors");
    let tensors = Tensors::from([
        ("bytes".into(), Tensor::new(&[3], vec![1u8, 2, 3]).unwrap()),
        ("count".into(), Tensor::scalar(7i64)),
        ("weight".into(), Tensor::new(&[2, 1], vec![1f32, -2.0]).unwrap()),
    ]);
    safetensors::save(&path, &tensors, [("note".into(), "text".into())].into()).unwrap();
    let bytes = std::fs::read(&path).unwrap();
    let theirs = ::safetensors::SafeTensors::deserialize(&bytes).unwrap();
    for (name, tensor) in &tensors {
        let view = theirs.tensor(name).unwrap();
        assert_eq!((view.shape(), view.data()), (tensor.dims(), tensor.bytes()));
    }
}

#[test]
fn the_tensors_of_a_large_file_are_spooled_and_outlast_changes_to_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("large");
    let mut large = Tensor::zeros(crate::DType::F32, &[LARGEST_IN_MEMORY as usize / 4]).unwrap();
    large.bytes_mut()[4..8].copy_from_slice(&1.5f32.to_le_bytes());
    let tensors = Tensors::from([("w".into(), large)]);
    Document { tensors: tensors.clone(), ..Document::default() }.save(&path).unwrap();
    let from_document = Document::load(&path, parse).unwrap().tensors;
    safetensors::save(&path, &from_document, Default::default()).unwrap();
    let (from_safetensors, _) = safetensors::load(&path).unwrap();
    std::fs::write(&path, "something else").unwrap();

    for mut loaded in [from_document, from_safetensors] {
        assert_eq!(loaded, tensors);
        let tensor = loaded.get_mut("w").unwrap();
        assert!(tensor.is_spooled());
        let before = tensor.clone();
        tensor.bytes_mut()[..4].copy_from_slice(&2f32.to_le_bytes());
        assert_eq!(tensor.iter().take(2).collect::<Vec<_>>(), [2.0, 1.5]);
        assert_eq!(before.iter().take(2).collect::<Vec<_>>(), [0.0, 1.5]);
    }
}
