//! Writes a [`Document`].

use std::{
    io::{self, Write},
    path::Path,
};

use flatbuffers::{FlatBufferBuilder, WIPOffset};

use super::{
    Document, MAGIC, PREAMBLE, Tensors, VERSION, padding, purine_generated as schema, value,
    write_atomically,
};
use crate::{BlobId, BlobNode, BlobType, Error, Init, OpNode, Result};

impl Document {
    /// Saves the document, atomically.
    pub fn save(&self, path: &Path) -> Result<()> {
        let tensors = self.tensors_to_save();
        let header = self.header(&tensors)?;
        write_atomically(path, |out| write_file(out, &header, &tensors))
    }

    /// The bytes that [`save`](Self::save) would write.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (tensors, mut bytes) = (self.tensors_to_save(), Vec::new());
        write_file(&mut bytes, &self.header(&tensors)?, &tensors).map_err(Error::failed)?;
        Ok(bytes)
    }

    /// The current values, and the starting values of state that has no others.
    fn tensors_to_save(&self) -> Tensors {
        let mut tensors = self.tensors.clone();
        for (state, _) in self.graph.states() {
            if let Init::Values(values) = &state.init {
                tensors.entry(state.name.clone()).or_insert_with(|| values.clone());
            }
        }
        tensors
    }

    fn header(&self, tensors: &Tensors) -> Result<Vec<u8>> {
        let (graph, builder) = (&self.graph, &mut FlatBufferBuilder::new());
        let (sources, computed): (Vec<_>, Vec<_>) =
            graph.blobs().partition(|&blob| graph[blob].producer().is_none());
        let mut numbers = vec![0; graph.node_count()];
        for (number, blob) in (0..).zip(sources.iter().chain(&computed)) {
            numbers[blob.index()] = number;
        }
        let number = |blob: BlobId| numbers[blob.index()];

        let sources: Vec<_> = sources.iter().map(|&blob| source(builder, &graph[blob])).collect();
        let nodes = graph.ops().map(|op| node(builder, &graph[op], number));
        let nodes = nodes.collect::<Result<Vec<_>>>()?;
        let outputs = graph.outputs().iter().map(|(name, blob)| {
            let name = Some(builder.create_string(name));
            schema::Output::create(builder, &schema::OutputArgs { name, blob: number(*blob) })
        });
        let outputs: Vec<_> = outputs.collect();
        let updates = graph.updates().iter().map(|update| {
            let (state, next, always) =
                (number(update.state), number(update.next), update.required);
            schema::Update::create(builder, &schema::UpdateArgs { state, next, always })
        });
        let updates: Vec<_> = updates.collect();
        let tensors = tensors.iter().map(|(name, tensor)| {
            let (name, (dtype, shape)) =
                (Some(builder.create_string(name)), ty(builder, &tensor.ty()));
            let crc32 = tensor.read(crc32fast::hash);
            schema::Tensor::create(builder, &schema::TensorArgs { name, dtype, shape, crc32 })
        });
        let tensors: Vec<_> = tensors.collect();

        let header = schema::HeaderArgs {
            sources: Some(builder.create_vector(&sources)),
            nodes: Some(builder.create_vector(&nodes)),
            outputs: Some(builder.create_vector(&outputs)),
            updates: Some(builder.create_vector(&updates)),
            tensors: Some(builder.create_vector(&tensors)),
            metadata: Some(value::encode(builder, None, &self.metadata.clone().into())),
        };
        let header = schema::Header::create(builder, &header);
        builder.finish_minimal(header);
        Ok(builder.finished_data().to_vec())
    }
}

type Text<'a> = Option<WIPOffset<&'a str>>;
type Dims<'a> = Option<WIPOffset<flatbuffers::Vector<'a, i64>>>;

fn ty<'a>(builder: &mut FlatBufferBuilder<'a>, ty: &BlobType) -> (Text<'a>, Dims<'a>) {
    let dims: Vec<i64> =
        ty.shape.iter().map(|&dim| if dim.is_named() { 0 } else { dim.into() }).collect();
    (Some(builder.create_string(&ty.dtype.to_string())), Some(builder.create_vector(&dims)))
}

fn source<'a>(
    builder: &mut FlatBufferBuilder<'a>,
    blob: &BlobNode,
) -> WIPOffset<schema::Source<'a>> {
    let (dtype, shape) = ty(builder, &blob.ty);
    // `Init::Values` has no form as an attribute: its tensor stands for it.
    let init = blob.state().and_then(|state| serde_json::to_value(&state.init).ok());
    let named = blob.ty.shape.iter().filter(|dim| dim.is_named());
    let sizes: Vec<_> = named.map(|dim| builder.create_string(&dim.to_string())).collect();
    let args = schema::SourceArgs {
        sizes: (!sizes.is_empty()).then(|| builder.create_vector(&sizes)),
        name: blob.name().map(|name| builder.create_string(name)),
        dtype,
        shape,
        place: Some(builder.create_string(&blob.place.to_string())),
        state: blob.state().is_some(),
        trainable: blob.state().is_some_and(|state| state.trainable),
        init: init.map(|init| value::encode(builder, None, &init)),
    };
    schema::Source::create(builder, &args)
}

fn node<'a>(
    builder: &mut FlatBufferBuilder<'a>,
    node: &OpNode,
    number: impl Fn(BlobId) -> u32,
) -> Result<WIPOffset<schema::Node<'a>>> {
    let inputs: Vec<u32> = node.inputs.iter().map(|&blob| number(blob)).collect();
    let args = schema::NodeArgs {
        op: Some(builder.create_string(node.op.name())),
        attributes: Some(value::encode(builder, None, &node.op.attributes()?.into())),
        inputs: Some(builder.create_vector(&inputs)),
        outputs: node.outputs.len() as u32,
        path: Some(builder.create_string(&node.site.path)),
        place: Some(builder.create_string(&node.site.place.to_string())),
    };
    Ok(schema::Node::create(builder, &args))
}

pub(super) fn write_file(out: &mut dyn Write, header: &[u8], tensors: &Tensors) -> io::Result<()> {
    out.write_all(MAGIC)?;
    out.write_all(&VERSION.to_le_bytes())?;
    out.write_all(&crc32fast::hash(header).to_le_bytes())?;
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(header)?;
    let mut position = (PREAMBLE + header.len()) as u64;
    for tensor in tensors.values() {
        let padding = padding(position);
        out.write_all(padding)?;
        tensor.read(|bytes| out.write_all(bytes))?;
        position += (padding.len() + tensor.bytes().len()) as u64;
    }
    Ok(())
}
