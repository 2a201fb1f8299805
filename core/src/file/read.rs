//! Reads a [`Document`], trusting nothing: sizes are checked against the file's before they are
//! allocated, and the graph is wired anew through the same checks as one built by hand.

use std::{
    fs::File,
    io::{BufReader, Read},
    path::Path,
};

use flatbuffers::VerifierOptions;
use petgraph::{algo::toposort, graph::DiGraph};

use super::{
    Document, LARGEST_IN_MEMORY, MAGIC, PREAMBLE, Parser, Tensors, VERSION, padding,
    purine_generated as schema, value,
};
use crate::{
    BlobId, BlobType, Context, DType, Dim, Error, Graph, Init, Place, Result, Shape, Site, State,
    Tensor, Update, bail, ensure, memory,
};

/// Enough for several million ops.
const MAX_HEADER: u64 = 1 << 30;
const MAX_NESTING: usize = 32;
const MAX_OUTPUTS: usize = 1 << 16;

impl Document {
    /// Reads a file, making its ops with `parse`.
    pub fn load(path: &Path, parse: Parser) -> Result<Self> {
        let read = || {
            let file = File::open(path)?;
            let len = file.metadata()?.len();
            Self::read(&mut BufReader::new(file), len, len > LARGEST_IN_MEMORY, parse)
        };
        read().within(path.display())
    }

    /// Reads a file that is already in memory.
    pub fn from_bytes(mut bytes: &[u8], parse: Parser) -> Result<Self> {
        let len = bytes.len() as u64;
        Self::read(&mut bytes, len, false, parse)
    }

    fn read(file: &mut dyn Read, len: u64, spools: bool, parse: Parser) -> Result<Self> {
        let bytes = read_header(file, len)?;
        // Tables may be shared, so a small header can describe a huge one. Ours share none.
        let limits = VerifierOptions {
            max_depth: MAX_NESTING,
            max_tables: bytes.len(),
            max_apparent_size: 4 * bytes.len(),
            ..VerifierOptions::default()
        };
        let header = schema::root_as_header_with_opts(&limits, &bytes).map_err(|error| {
            let cause = error.to_string();
            Error::input(format_args!(
                "the header is malformed: {}",
                cause.lines().next().unwrap_or("")
            ))
        })?;
        let tensors = read_tensors(file, header, (PREAMBLE + bytes.len()) as u64, len, spools)?;
        let graph = wire(header, &tensors, parse)?;
        Ok(Self { graph, tensors, metadata: value::decode_map(header.metadata())? })
    }
}

fn read_header(file: &mut dyn Read, len: u64) -> Result<Vec<u8>> {
    fn field<const N: usize>(file: &mut dyn Read) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
    ensure!(len > 0, "the file is empty");
    ensure!(field(file)? == *MAGIC, "this is not a Purine graph file");
    let version = u32::from_le_bytes(field(file)?);
    ensure!(
        version <= VERSION,
        "the file has format version {version}, and this release reads up to {VERSION}. Upgrade Purine"
    );
    ensure!(version > 0, "the file is corrupt: there is no format version 0");
    let crc = u32::from_le_bytes(field(file)?);
    let size = u64::from_le_bytes(field(file)?);
    ensure!(size <= MAX_HEADER, "the header claims {size} bytes, over the limit of 1 GiB");
    ensure!(size <= len, "the file is cut short: its header alone has {size} bytes");
    let mut header = memory::zeros(size as usize)?;
    file.read_exact(&mut header)?;
    ensure!(crc32fast::hash(&header) == crc, "the file is corrupt: its header fails its checksum");
    Ok(header)
}

fn read_tensors(
    file: &mut dyn Read,
    header: schema::Header,
    start: u64,
    len: u64,
    spools: bool,
) -> Result<Tensors> {
    let (mut tensors, mut position) = (Tensors::new(), start);
    for entry in header.tensors() {
        let name = entry.name();
        let ty = blob_type(entry.dtype(), entry.shape()).within(name)?;
        let mut gap = padding(position).to_vec();
        position += (gap.len() + ty.bytes(1).within(name)?) as u64;
        ensure!(
            position <= len,
            "the file is cut short: `{name}` ends at byte {position} of {len}"
        );
        let mut tensor = Tensor::zeros(ty.dtype, &ty.shape.fixed().within(name)?)?;
        file.read_exact(&mut gap)?;
        file.read_exact(tensor.bytes_mut())?;
        let whole = crc32fast::hash(tensor.bytes()) == entry.crc32() && gap.iter().all(|&b| b == 0);
        ensure!(whole, "the file is corrupt: `{name}` fails its checksum");
        let tensor = if spools { tensor.spooled_if_possible() } else { tensor };
        ensure!(tensors.insert(name.into(), tensor).is_none(), "two tensors are named `{name}`");
    }
    ensure!(position == len, "the file is corrupt: {} bytes follow its end", len - position);
    Ok(tensors)
}

fn blob_type(dtype: &str, shape: flatbuffers::Vector<i64>) -> Result<BlobType> {
    let Some(&dtype) = DType::ALL.iter().find(|known| known.to_string() == dtype) else {
        bail!("unknown element type `{dtype}`");
    };
    Ok(BlobType::new(dtype, shape.iter().map(Dim::try_from).collect::<Result<Shape>>()?))
}

fn source_type(source: schema::Source) -> Result<BlobType> {
    let ty = blob_type(source.dtype(), source.shape())?;
    let mut formulas = source.sizes().into_iter().flatten();
    let dims = ty.shape.iter().map(|&dim| match dim {
        Dim::Fixed(0) => formulas.next().map_or(Ok(dim), str::parse),
        _ => Ok(dim),
    });
    let shape = dims.collect::<Result<Shape>>()?;
    ensure!(formulas.next().is_none(), "it has more formulas than its shape has places for");
    Ok(ty.with_shape(shape))
}

fn place(text: Option<&str>) -> Result<Place> {
    text.map_or(Ok(Place::default()), str::parse)
}

fn wire(header: schema::Header, tensors: &Tensors, parse: Parser) -> Result<Graph> {
    let mut graph = Graph::default();
    let mut blobs: Vec<BlobId> = Vec::new();
    for source in header.sources() {
        blobs.push(wire_source(&mut graph, source, tensors.get(source.name()))?);
    }
    let lookup = |blobs: &[BlobId], number: u32| {
        let missing =
            || Error::input(format_args!("the graph refers to blob {number}, which it lacks"));
        blobs.get(number as usize).copied().ok_or_else(missing)
    };
    for node in header.nodes() {
        let path = node.path().unwrap_or_default();
        let label = if path.is_empty() { node.op() } else { path };
        let op = parse(node.op(), value::decode_map(node.attributes())?).within(label)?;
        let inputs = node.inputs().iter().map(|number| lookup(&blobs, number));
        let inputs = inputs.collect::<Result<Vec<_>>>();
        let inputs =
            inputs.map_err(|error| explain_disorder(header).unwrap_or(error.within(label)))?;
        let site = Site { path: path.into(), place: place(node.place())?, ..Site::default() };
        let outputs = graph.apply_many(op, &inputs, &site)?;
        let (made, listed) = (outputs.len(), node.outputs() as usize);
        ensure!(made == listed, "{label}: the op has {made} outputs, but the file lists {listed}");
        blobs.extend(outputs);
    }
    ensure!(header.outputs().len() <= MAX_OUTPUTS, "the graph has over {MAX_OUTPUTS} outputs");
    for output in header.outputs() {
        graph.add_output(output.name(), lookup(&blobs, output.blob())?)?;
    }
    for update in header.updates() {
        let (state, next) = (lookup(&blobs, update.state())?, lookup(&blobs, update.next())?);
        graph.add_update(Update { state, next, required: update.always() })?;
    }
    Ok(graph)
}

fn wire_source(
    graph: &mut Graph,
    source: schema::Source,
    saved: Option<&Tensor>,
) -> Result<BlobId> {
    let name = source.name();
    let ty = source_type(source).within(name)?;
    let place = place(source.place()).within(name)?;
    if !source.state() {
        return graph.input(name, ty, place);
    }
    if let Some(saved) = saved {
        saved.ty().expect("the saved value", &ty).within(name)?;
    }
    let init = match (source.init(), saved) {
        (Some(init), _) => serde_json::from_value(value::decode(init)?).map_err(Error::input),
        (None, Some(saved)) => Ok(Init::Values(saved.clone())),
        (None, None) => Err(Error::input("it has no saved value and no rule to make one")),
    };
    let state =
        State { name: name.into(), init: init.within(name)?, trainable: source.trainable() };
    graph.state(state, ty, place)
}

/// An op reads a blob that no earlier op made. If that is because of a cycle, says so.
fn explain_disorder(header: schema::Header) -> Option<Error> {
    let nodes = header.nodes();
    let mut end = header.sources().len() as u64;
    let ends: Vec<u64> = nodes
        .iter()
        .map(|node| {
            end += u64::from(node.outputs());
            end
        })
        .collect();
    let mut dependencies = DiGraph::<(), ()>::new();
    let ids: Vec<_> = nodes.iter().map(|_| dependencies.add_node(())).collect();
    for (node, &reader) in nodes.iter().zip(&ids) {
        for input in node.inputs().iter().filter(|&input| input as usize >= header.sources().len())
        {
            let &producer = ids.get(ends.partition_point(|&end| end <= input.into()))?;
            dependencies.add_edge(producer, reader, ());
        }
    }
    Some(match toposort(&dependencies, None) {
        Ok(_) => Error::input("the ops are not listed in an order in which they can run"),
        Err(cycle) => {
            let node = nodes.get(cycle.node_id().index());
            let (op, path) = (node.op(), node.path().unwrap_or_default());
            Error::input(format_args!("the graph has a cycle through op `{op}` of `{path}`"))
        }
    })
}
