//! Safetensors files. A header is checked against the file's size before any tensor is allocated.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use attnsmith::{DType, Device, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

/// The field that holds the header's size.
const PREFIX_BYTES: u64 = 8;
/// A case has a few dozen entries. The limit bounds the memory that parsing takes.
const MAX_HEADER_BYTES: u64 = 1 << 20;

const DTYPES: [(Dtype, DType); 8] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::Bf16),
    (Dtype::F8_E4M3, DType::E4M3),
    (Dtype::F8_E5M2, DType::E5M2),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::BOOL, DType::Bool),
];

/// An open file whose header agrees with its size.
pub struct TensorFile {
    file: File,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        ensure!(size >= PREFIX_BYTES, "it has {size} bytes, which is too short for a safetensors file");
        let mut prefix = [0; PREFIX_BYTES as usize];
        file.read_exact(&mut prefix)?;
        let header_bytes = u64::from_le_bytes(prefix);
        ensure!(
            header_bytes <= size - PREFIX_BYTES,
            "its header claims {header_bytes} bytes, but the file has {size}; it is truncated, or is not safetensors"
        );
        ensure!(
            header_bytes <= MAX_HEADER_BYTES,
            "its header has {header_bytes} bytes; the limit is {MAX_HEADER_BYTES}"
        );
        let mut text = vec![0; header_bytes as usize];
        file.read_exact(&mut text)?;
        let header: Metadata = serde_json::from_slice(&text).context("its header is not valid safetensors")?;
        let data_start = PREFIX_BYTES + header_bytes;
        let (claimed, present) = (header.data_len() as u64, size - data_start);
        ensure!(
            claimed == present,
            "its header lists {claimed} bytes of tensors, but the file holds {present}; it is truncated or damaged"
        );
        Ok(Self { file, header, data_start })
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn metadata(&self) -> BTreeMap<String, String> {
        self.header.metadata().clone().into_iter().flatten().collect()
    }

    pub fn load<D: Device>(&mut self, device: &D, name: &str) -> Result<Tensor<D>> {
        let info = self.header.info(name).with_context(|| format!("there is no tensor `{name}`"))?;
        let Some(&(_, dtype)) = DTYPES.iter().find(|(stored, _)| *stored == info.dtype) else {
            let known = DTYPES.map(|(stored, _)| stored.to_string());
            bail!("`{name}` is {}, but it must be one of {}", info.dtype, known.join(", "));
        };
        let (start, end) = info.data_offsets;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(end - start).with_context(|| format!("`{name}` doesn't fit in memory"))?;
        self.file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        (&self.file).take((end - start) as u64).read_to_end(&mut bytes)?;
        Tensor::from_bytes(device, dtype, &bytes, &info.shape).with_context(|| format!("tensor `{name}`"))
    }
}

/// Writes the whole file or, after any failure, leaves `path` as it was.
pub fn write<D: Device>(path: &Path, tensors: &[(&str, Tensor<D>)]) -> Result<()> {
    // The rename would replace a device or a pipe, not write to it.
    ensure!(fs::metadata(path).ok().is_none_or(|found| found.is_file()), "it exists and is not a regular file");
    let contents = tensors.iter().map(|(_, tensor)| tensor.to_bytes()).collect::<Result<Vec<_>, _>>()?;
    let mut views = Vec::new();
    for ((name, tensor), bytes) in tensors.iter().zip(&contents) {
        let (stored, _) = DTYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype()).context("unknown element type")?;
        views.push((*name, TensorView::new(*stored, tensor.shape().to_vec(), bytes)?));
    }
    let folder = path.parent().unwrap_or(Path::new("."));
    // `create_new` gives the usual permissions, where tempfile's own are private.
    let mut partial = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    partial.write_all(&safetensors::serialize(views, None)?)?;
    partial.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}
