//! Errors as Python's usual exceptions.

use attnsmith::{Error, ErrorKind};
use pyo3::PyErr;
use pyo3::exceptions::{PyNotImplementedError, PyRuntimeError, PyValueError};

/// The exception for a failure of the library.
pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => PyValueError::new_err(message),
        ErrorKind::Unsupported | ErrorKind::NoKernel => PyNotImplementedError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// The exception for an input that breaks a rule.
pub fn invalid(message: impl ToString) -> PyErr {
    PyValueError::new_err(message.to_string())
}
