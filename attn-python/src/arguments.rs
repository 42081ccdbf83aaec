//! Reading an op's arguments in order, with errors that name them.

use std::str::FromStr;

use attnsmith::{DType, UnknownName};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::error::invalid;
use crate::tensor::{Place, Tensor, unknown_type};

/// The arguments that have not been read yet.
pub struct Arguments<'py> {
    all: Bound<'py, PyTuple>,
    position: usize,
    /// The first tensor's name and device, which the others must share.
    first: Option<(&'static str, Place)>,
}

impl<'py> Arguments<'py> {
    pub fn new(args: &Bound<'py, PyTuple>) -> Self {
        Self { all: args.clone(), position: 0, first: None }
    }

    pub fn py(&self) -> Python<'py> {
        self.all.py()
    }

    pub fn next(&mut self) -> PyResult<Bound<'py, PyAny>> {
        self.position += 1;
        self.all.get_item(self.position - 1)
    }

    /// Reads the next argument with `read`, unless it is `None`.
    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> PyResult<T>) -> PyResult<Option<T>> {
        if self.all.get_borrowed_item(self.position)?.is_none() {
            self.position += 1;
            return Ok(None);
        }
        read(self).map(Some)
    }

    pub fn value<T: FromPyObjectOwned<'py>>(&mut self, name: &str) -> PyResult<T> {
        let value = self.next()?;
        value.extract::<T>().map_err(|error| {
            let cause: PyErr = error.into();
            PyTypeError::new_err(format!("`{name}` can't be {value:?}: {}", cause.value(value.py())))
        })
    }

    /// An integer that can't be negative.
    pub fn count(&mut self, name: &str) -> PyResult<usize> {
        let count: i64 = self.value(name)?;
        usize::try_from(count).map_err(|_| invalid(format!("`{name}` is {count}, but it can't be negative")))
    }

    pub fn parsed<T: FromStr<Err = UnknownName>>(&mut self, name: &str) -> PyResult<T> {
        self.value::<Bound<'py, PyString>>(name)?.to_str()?.parse().map_err(invalid)
    }

    /// `usual` spells the default, which is then not parsed.
    pub fn named<T: FromStr<Err = UnknownName> + Default>(&mut self, name: &str, usual: &str) -> PyResult<T> {
        match self.value::<Bound<'py, PyString>>(name)?.to_str()? {
            text if text == usual => Ok(T::default()),
            text => text.parse().map_err(invalid),
        }
    }

    pub fn tensor(&mut self, name: &'static str) -> PyResult<Tensor<'py>> {
        let object = self.next()?;
        let tensor = self.beside_first(name, object)?;
        self.first.get_or_insert((name, tensor.place));
        Ok(tensor)
    }

    /// Reads a tensor that must be where the first one is.
    pub fn beside_first(&self, name: &str, object: Bound<'py, PyAny>) -> PyResult<Tensor<'py>> {
        let tensor = Tensor::read(name, object)?;
        match self.first {
            Some((first, place)) if place != tensor.place => Err(invalid(format!(
                "`{name}` is on {} and `{first}` is on {place}; move them to one device",
                tensor.place
            ))),
            _ => Ok(tensor),
        }
    }

    pub fn typed(&mut self, name: &'static str, dtype: DType) -> PyResult<Tensor<'py>> {
        match self.tensor(name)? {
            tensor if tensor.dtype == dtype => Ok(tensor),
            tensor => Err(PyTypeError::new_err(format!("`{name}` is {}, but it must be {dtype}", tensor.dtype))),
        }
    }

    /// A tensor that is only read, with no gaps along its last axis.
    pub fn list(&mut self, name: &'static str, dtype: DType) -> PyResult<Tensor<'py>> {
        self.typed(name, dtype).and_then(for_reading)
    }

    /// As [`list`](Self::list), in any type.
    pub fn rows(&mut self, name: &'static str) -> PyResult<Tensor<'py>> {
        self.tensor(name).and_then(for_reading)
    }

    /// As [`list`](Self::list), in either type of integer.
    pub fn integers(&mut self, name: &'static str) -> PyResult<Tensor<'py>> {
        match self.rows(name)? {
            list if matches!(list.dtype, DType::I32 | DType::I64) => Ok(list),
            list => Err(unknown_type(name, &list.object, "int32 or int64")),
        }
    }

    pub fn optional_integers(&mut self, name: &'static str) -> PyResult<Option<Tensor<'py>>> {
        self.optional(|args| args.integers(name))
    }

    pub fn optional_list(&mut self, name: &'static str, dtype: DType) -> PyResult<Option<Tensor<'py>>> {
        self.optional(|args| args.list(name, dtype))
    }

    /// The status word, if there is one.
    pub fn status(&mut self) -> PyResult<Option<Tensor<'py>>> {
        self.optional(|args| args.typed("status", DType::I32))
    }
}

fn for_reading(mut tensor: Tensor<'_>) -> PyResult<Tensor<'_>> {
    // The CPU checks indices and then trusts them, while other Python threads run and could change the caller's.
    if (tensor.place == Place::Cpu && matches!(tensor.dtype, DType::I32 | DType::I64)) || !tensor.has_dense_rows() {
        tensor.copy()?;
    }
    Ok(tensor)
}
