//! Weights as safetensors, the format that PyTorch and the model hubs share.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fs::File,
    io::{BufReader, Read},
    path::Path,
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};

use super::{LARGEST_IN_MEMORY, Tensors, write_atomically};
use crate::{Context, DType, Error, Result, Tensor, bail, ensure, memory};

/// The text that a safetensors file keeps beside its tensors.
pub type Notes = HashMap<String, String>;

const DTYPES: [(DType, Dtype); 6] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
];

/// The header's length comes first, in so many bytes, and is a multiple of that.
const PREFIX: usize = size_of::<u64>();
/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;
const CUT_SHORT: &str = "the file is cut short, or its length does not match its header";

/// Reads every tensor of a file, one at a time. Booleans become `u8`, and other integers `i64`.
pub fn load(path: &Path) -> Result<(Tensors, Notes)> {
    let read = || {
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        let mut file = BufReader::new(file);
        let header = read_header(&mut file, len)?;
        let mut listed: Vec<_> = header.tensors().into_iter().collect();
        listed.sort_by_key(|(_, info)| info.data_offsets);
        let mut tensors = Tensors::new();
        for (name, info) in listed {
            let tensor = read_tensor(&mut file, info).within(format_args!("`{name}`"))?;
            let spools = len > LARGEST_IN_MEMORY;
            tensors.insert(name, if spools { tensor.spooled_if_possible() } else { tensor });
        }
        Ok::<_, Error>((tensors, header.metadata().clone().unwrap_or_default()))
    };
    read().within(path.display())
}

/// Leaves the file, of `len` bytes, at its first tensor.
fn read_header(file: &mut impl Read, len: u64) -> Result<Metadata> {
    let mut start = Vec::new();
    file.by_ref().take(PREFIX as u64).read_to_end(&mut start)?;
    let size = start[..].try_into().map_or(u64::MAX, u64::from_le_bytes);
    let fits = size <= MAX_HEADER.min(len.saturating_sub(PREFIX as u64));
    // Enough to tell what else the file is.
    file.by_ref().take(if fits { size } else { 64 }).read_to_end(&mut start)?;
    if !fits {
        bail!("{}", mistaken_for(&start).unwrap_or(CUT_SHORT));
    }
    let header: Metadata = serde_json::from_slice(&start[PREFIX..]).map_err(|error| {
        let corrupt = format!("the safetensors header is corrupt: {error}");
        Error::input(mistaken_for(&start).unwrap_or(&corrupt))
    })?;
    ensure!(header.data_len() as u64 == len - start.len() as u64, "{CUT_SHORT}");
    Ok(header)
}

/// What to say of a file that starts so, if that is no start of safetensors.
fn mistaken_for(start: &[u8]) -> Option<&'static str> {
    if start.starts_with(b"PK") || start.starts_with(b"\x80\x02") {
        Some("this looks like a PyTorch pickle. Save it with safetensors.torch.save_file")
    } else if start.starts_with(b"version https://git-lfs") {
        Some("this is a Git LFS pointer, not the weights. Run `git lfs pull`")
    } else {
        (start.get(PREFIX) != Some(&b'{')).then_some("this is not a safetensors file")
    }
}

fn read_tensor(file: &mut impl Read, info: &TensorInfo) -> Result<Tensor> {
    if let Some(&(dtype, _)) = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype) {
        let mut tensor = Tensor::zeros(dtype, &info.shape)?;
        file.read_exact(tensor.bytes_mut())?;
        return Ok(tensor);
    }
    let (start, end) = info.data_offsets;
    let mut bytes = memory::zeros::<u8>(end - start)?;
    file.read_exact(&mut bytes)?;
    let dims = &info.shape;
    match info.dtype {
        Dtype::BOOL => Tensor::new(dims, bytes.into_iter().map(|byte| byte.min(1)).collect()),
        Dtype::I8 => widened(dims, &bytes, i8::from_le_bytes),
        Dtype::I16 => widened(dims, &bytes, i16::from_le_bytes),
        Dtype::U16 => widened(dims, &bytes, u16::from_le_bytes),
        Dtype::I32 => widened(dims, &bytes, i32::from_le_bytes),
        Dtype::U32 => widened(dims, &bytes, u32::from_le_bytes),
        Dtype::U64 => widened(dims, &bytes, u64::from_le_bytes),
        other => bail!("it holds {other}, which Purine does not read"),
    }
}

fn widened<T: TryInto<i64>, const N: usize>(
    dims: &[usize],
    bytes: &[u8],
    decode: fn([u8; N]) -> T,
) -> Result<Tensor> {
    let (elements, _) = bytes.as_chunks();
    let mut values = memory::zeros::<i64>(elements.len())?;
    for (value, &bytes) in values.iter_mut().zip(elements) {
        let too_large = |_| Error::input("it holds a number too large for int64");
        *value = decode(bytes).try_into().map_err(too_large)?;
    }
    Tensor::new(dims, values)
}

/// Writes tensors to a file, one at a time and atomically.
pub fn save(path: &Path, tensors: &Tensors, notes: Notes) -> Result<()> {
    // The widest come first, so that each is aligned.
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.sort_by_key(|(_, tensor)| Reverse(their_type(tensor)));
    let header = header(&ordered, notes)?;
    write_atomically(path, |out| {
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        ordered.iter().try_for_each(|(_, tensor)| tensor.read(|bytes| out.write_all(bytes)))
    })
}

fn their_type(tensor: &Tensor) -> Dtype {
    let pair = DTYPES.iter().find(|(ours, _)| *ours == tensor.dtype());
    pair.expect("the table has every type").1
}

fn header(tensors: &[(&String, &Tensor)], notes: Notes) -> Result<Vec<u8>> {
    let mut listed = Vec::new();
    let mut end = 0;
    for &(name, tensor) in tensors {
        let start = end;
        end += tensor.bytes().len();
        let shape = tensor.dims().to_vec();
        let info = TensorInfo { dtype: their_type(tensor), shape, data_offsets: (start, end) };
        listed.push((name.clone(), info));
    }
    let notes = (!notes.is_empty()).then_some(notes);
    let header = Metadata::new(notes, listed).map_err(Error::failed)?;
    // The library lists the notes in a random order, but the same weights must give the same file.
    let mut header = serde_json::to_value(header).map_err(Error::failed)?;
    header.sort_all_objects();
    let mut bytes = header.to_string().into_bytes();
    bytes.resize(bytes.len().next_multiple_of(PREFIX), b' ');
    Ok(bytes)
}
