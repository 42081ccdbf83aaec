//! A call's own score and mask, with the parameters that they read.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use attnsmith::__private::spec::ir::Type;
use attnsmith::__private::spec::{self, Custom, ParamKind};
use attnsmith::DType;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt};

use crate::arguments::Arguments;
use crate::error::invalid;
use crate::tensor::{Tensor, unknown_type};

/// A parameter, whose type is that of its value.
pub struct Param<'py> {
    pub name: String,
    pub value: Value<'py>,
}

pub enum Value<'py> {
    Float(f32),
    Int(i32),
    Bool(bool),
    Tensor(Tensor<'py>),
}

impl Value<'_> {
    fn scalar(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyBool>() {
            value.extract().map(Self::Bool)
        } else if value.is_instance_of::<PyInt>() {
            value.extract().map(Self::Int).map_err(|_| invalid(format!("parameter `{name}` is {value}, beyond an i32")))
        } else if value.is_instance_of::<PyFloat>() {
            value.extract().map(Self::Float)
        } else {
            let kind = value.get_type().name()?;
            Err(PyTypeError::new_err(format!("parameter `{name}` must be a bool, int, float or tensor, not {kind}")))
        }
    }

    fn kind(&self) -> ParamKind {
        match self {
            Self::Float(_) => ParamKind::Scalar(Type::Float),
            Self::Int(_) => ParamKind::Scalar(Type::Int),
            Self::Bool(_) => ParamKind::Scalar(Type::Bool),
            Self::Tensor(tensor) => ParamKind::Tensor { dtype: tensor.dtype, rank: tensor.shape.len() },
        }
    }
}

/// Reads three lists, and pairs the names with the tensors and then with the scalars.
pub fn read_params<'py>(args: &mut Arguments<'py>) -> PyResult<Vec<Param<'py>>> {
    let (tensors, names, scalars) = (args.next()?, args.next()?, args.next()?);
    if names.is_empty()? {
        return Ok(Vec::new());
    }
    let tensor_count = tensors.len()?;
    let read = |(position, name): (usize, String)| {
        let value = match position.checked_sub(tensor_count) {
            None => match args.beside_first(&name, tensors.get_item(position)?)? {
                tensor if tensor.dtype.is_float() || matches!(tensor.dtype, DType::I32 | DType::Bool) => {
                    Value::Tensor(tensor)
                }
                tensor => return Err(unknown_type(&name, &tensor.object, "float32, float16, bfloat16, int32 or bool")),
            },
            Some(position) => Value::scalar(&name, &scalars.get_item(position)?)?,
        };
        Ok(Param { name, value })
    };
    names.extract::<Vec<String>>()?.into_iter().enumerate().map(read).collect()
}

/// A score, a mask and their parameters.
type Source = (Option<String>, Option<String>, Vec<spec::Param>);

thread_local! {
    static PARSED: RefCell<HashMap<Source, Arc<Custom>>> = RefCell::default();
}

/// The checked expressions, parsed once a thread.
pub fn parse(args: &mut Arguments<'_>, params: &[Param<'_>]) -> PyResult<Option<Arc<Custom>>> {
    let (score, mask) = (text(args, "score")?, text(args, "mask")?);
    if score.is_none() && mask.is_none() && params.is_empty() {
        return Ok(None);
    }
    let declared = params.iter().map(|param| spec::Param { name: param.name.clone(), kind: param.value.kind() });
    let source: Source = (score, mask, declared.collect());
    if let Some(custom) = PARSED.with_borrow(|parsed| parsed.get(&source).cloned()) {
        return Ok(Some(custom));
    }
    let (score, mask, params) = &source;
    let names: Vec<&str> = params.iter().map(|param| &*param.name).collect();
    crate::host(args.py(), "warn_of_floor_division", ([score, mask], names))?;
    let custom = Arc::new(attn_codegen::parse_custom(params, score.as_deref(), mask.as_deref()).map_err(invalid)?);
    PARSED.with_borrow_mut(|parsed| parsed.insert(source, custom.clone()));
    Ok(Some(custom))
}

fn text(args: &mut Arguments<'_>, name: &str) -> PyResult<Option<String>> {
    let value = args.next()?;
    value.extract().map_err(|_| {
        PyTypeError::new_err(format!("`{name}` can't be {value:?}: an expression is a str in Rust's syntax"))
    })
}
