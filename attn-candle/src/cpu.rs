//! candle's CPU storage. The work runs in the caller's rayon pool.

use std::cell::Cell;

use attnsmith::{Cpu, DType, View, ViewMut, Workspace, bf16, f16};
use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Error, Result, Storage};

use crate::memory::{Memory, unsupported};

/// The most workspace that a thread keeps between calls. Touching new pages costs more than a decode step.
const MOST_KEPT: usize = 64 << 20;

thread_local! {
    static KEPT: Cell<Option<Workspace<Cpu>>> = Cell::default();
}

#[derive(Default)]
pub struct Host(Cpu);

impl Memory for Host {
    type Device = Cpu;
    type Storage = CpuStorage;
    type Guard<'a> = ();

    fn device(&self) -> &Cpu {
        &self.0
    }

    fn unwrap(storage: &Storage) -> Option<&CpuStorage> {
        if let Storage::Cpu(storage) = storage { Some(storage) } else { None }
    }

    fn wrap(storage: CpuStorage) -> Storage {
        Storage::Cpu(storage)
    }

    fn read<'a>(&'a self, name: &str, storage: &'a CpuStorage) -> Result<(View<'a, Cpu>, ())> {
        fn span<T>(data: &[T], dtype: DType) -> (usize, usize, DType) {
            (data.as_ptr().expose_provenance(), data.len(), dtype)
        }
        let (address, len, dtype) = match storage {
            CpuStorage::F32(data) => span(data, DType::F32),
            CpuStorage::F16(data) => span(data, DType::F16),
            CpuStorage::BF16(data) => span(data, DType::Bf16),
            CpuStorage::I32(data) => span(data, DType::I32),
            CpuStorage::U32(data) => span(data, DType::I32),
            CpuStorage::I64(data) => span(data, DType::I64),
            CpuStorage::U8(data) => span(data, DType::Bool),
            _ => return Err(unsupported(name, storage.dtype())),
        };
        // SAFETY: the elements are borrowed for the view's life, and have the size of `dtype`, which takes any bits.
        Ok((unsafe { View::from_raw(address, dtype, &[len], &[1]) }.map_err(Error::wrap)?, ()))
    }

    fn allocate(&self, dtype: DType, len: usize) -> Result<CpuStorage> {
        Ok(match dtype {
            DType::F16 => CpuStorage::F16(vec![f16::ZERO; len]),
            DType::Bf16 => CpuStorage::BF16(vec![bf16::ZERO; len]),
            _ => CpuStorage::F32(vec![0.0; len]),
        })
    }

    fn write<'a>(storage: &'a mut CpuStorage, shape: &[usize]) -> attnsmith::Result<ViewMut<'a, Cpu>> {
        match storage {
            CpuStorage::F16(data) => ViewMut::new(data, shape).map(ViewMut::untyped),
            CpuStorage::BF16(data) => ViewMut::new(data, shape).map(ViewMut::untyped),
            CpuStorage::F32(data) => ViewMut::new(data, shape).map(ViewMut::untyped),
            _ => unreachable!("`allocate` gives no other type"),
        }
    }

    fn with_workspace(
        &self,
        bytes: usize,
        run: impl FnOnce(&mut Workspace<Cpu>) -> attnsmith::Result<()>,
    ) -> Result<()> {
        let kept = KEPT.take().filter(|kept| kept.bytes() >= bytes);
        let mut workspace = kept.map_or_else(|| Workspace::new(&self.0, bytes), Ok).map_err(Error::wrap)?;
        let result = run(&mut workspace);
        KEPT.set(Some(workspace).filter(|workspace| workspace.bytes() <= MOST_KEPT));
        result.map_err(Error::wrap)
    }
}
