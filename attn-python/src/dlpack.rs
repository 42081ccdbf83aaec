//! DLPack's C exchange interface, which describes a tensor in one call and builds no Python object.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use attnsmith::__private::spec::limits::MAX_RANK;
use attnsmith::DType;
use pyo3::exceptions::PyImportError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::tensor::{Dims, Place};

/// The start of `DLPackExchangeAPI`, which is fixed within a major version.
#[repr(C)]
struct Api {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

/// `dltensor_from_py_object_no_sync`. It returns 0, or sets a Python exception.
type Describe = unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int;

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A tensor's description. A part that attnsmith can't take is `None`.
pub struct Described {
    pub place: Option<Place>,
    pub dtype: Option<DType>,
    /// The shape and the strides.
    pub axes: Option<(Dims, Dims)>,
    pub address: usize,
}

/// The interface of one class of tensors.
pub struct Exchange(Describe);

impl Exchange {
    pub fn of(class: &Bound<'_, PyAny>) -> PyResult<Self> {
        let unusable = || PyImportError::new_err("this torch lacks DLPack 1's C exchange interface; use 2.11 or later");
        let capsule = class.getattr("__dlpack_c_exchange_api__").map_err(|_| unusable())?;
        let api = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Api>().as_ptr();
        // SAFETY: a capsule of this name holds the table, which starts with its version and lives with the process.
        let describe = unsafe { if (*api).version[0] == 1 { (*api).describe } else { None } };
        describe.map(Self).ok_or_else(unusable)
    }

    /// # Safety
    /// `tensor` must be an instance of the class.
    pub unsafe fn describe(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Described> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the caller vouches for the class, the interpreter is held, and success fills in the description.
        let raw = unsafe {
            if (self.0)(tensor.as_ptr(), raw.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            raw.assume_init()
        };
        // SAFETY: both arrays have `rank` entries, and stay valid until Python runs again. Neither is negative in torch.
        let read =
            |values: *const i64| (0..raw.rank as usize).map(|axis| unsafe { *values.add(axis) } as usize).collect();
        Ok(Described {
            place: match raw.device_type {
                // Pinned memory has a type of its own.
                1 | 3 => Some(Place::Cpu),
                2 => Some(Place::Cuda(raw.device_id as usize)),
                14 => Some(Place::Xpu(raw.device_id as usize)),
                _ => None,
            },
            dtype: match (raw.type_code, raw.bits, raw.lanes) {
                (0, 32, 1) => Some(DType::I32),
                (0, 64, 1) => Some(DType::I64),
                (1, 8, 1) => Some(DType::U8),
                (2, 16, 1) => Some(DType::F16),
                (2, 32, 1) => Some(DType::F32),
                (4, 16, 1) => Some(DType::Bf16),
                (6, 8, 1) => Some(DType::Bool),
                (10, 8, 1) => Some(DType::E4M3),
                (12, 8, 1) => Some(DType::E5M2),
                _ => None,
            },
            axes: (raw.rank as usize <= MAX_RANK).then(|| (read(raw.shape), read(raw.strides))),
            address: raw.data.expose_provenance() + raw.byte_offset as usize,
        })
    }
}
