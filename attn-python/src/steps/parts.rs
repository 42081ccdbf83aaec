//! The groups of arguments that several steps have.

use attnsmith::steps::{Destination, Rope, Weights};
use attnsmith::{DType, Device};
use pyo3::prelude::*;

use super::runner::Runner;
use crate::arguments::Arguments;
use crate::error::invalid;
use crate::tensor::{Tensor, unknown_type};

/// The tensors of a [`Rope`].
pub struct Angles<'py> {
    cos: Tensor<'py>,
    sin: Tensor<'py>,
    positions: Tensor<'py>,
    interleaved: bool,
}

impl<'py> Angles<'py> {
    pub fn read(args: &mut Arguments<'py>) -> PyResult<Option<Self>> {
        let (cos, sin) = (args.optional(|args| args.rows("cos"))?, args.optional(|args| args.rows("sin"))?);
        match (cos, sin, args.optional_integers("positions")?, args.value("interleaved")?) {
            (Some(cos), Some(sin), Some(positions), interleaved) => Ok(Some(Self { cos, sin, positions, interleaved })),
            (None, None, None, _) => Ok(None),
            _ => Err(invalid("`cos`, `sin` and `positions` go together; pass all three")),
        }
    }

    pub fn view<D: Device>(&self, on: &Runner<D>) -> PyResult<Rope<'_, D>> {
        Ok(Rope::new(on.read(&self.cos)?, on.read(&self.sin)?, on.read(&self.positions)?).interleaved(self.interleaved))
    }
}

/// The tensors of a [`Destination`].
pub struct Slots<'py> {
    k: Tensor<'py>,
    v: Option<Tensor<'py>>,
    slots: Tensor<'py>,
    scales: Option<(Tensor<'py>, Tensor<'py>)>,
}

impl<'py> Slots<'py> {
    pub fn read(args: &mut Arguments<'py>) -> PyResult<Self> {
        Ok(Self {
            k: args.tensor("k_cache")?,
            v: args.optional(|args| args.tensor("v_cache"))?,
            slots: args.integers("slots")?,
            scales: args.optional_list("k_scale", DType::F32)?.zip(args.optional_list("v_scale", DType::F32)?),
        })
    }

    /// `v_dim` is for a latent cache.
    pub fn view<D: Device>(&self, on: &Runner<D>, v_dim: usize) -> PyResult<Destination<'_, D>> {
        let (k, slots) = (on.write(&self.k)?, on.read(&self.slots)?);
        let destination = match &self.v {
            Some(v) => Destination::new(k, on.write(v)?, slots),
            None => Destination::latent(k, v_dim, slots),
        };
        Ok(match &self.scales {
            Some((k, v)) => destination.scales(on.read_as(k)?, on.read_as(v)?),
            None => destination,
        })
    }
}

/// The tensors of [`Weights`].
pub struct Matrix<'py> {
    codes: Tensor<'py>,
    scales: Option<Tensor<'py>>,
    bias: Option<Tensor<'py>>,
}

impl<'py> Matrix<'py> {
    pub fn read(args: &mut Arguments<'py>) -> PyResult<Self> {
        let codes = args.tensor("codes")?;
        let scales = match codes.dtype {
            DType::U8 => Some(args.list("scales", DType::F16)?),
            DType::E5M2 => args.optional_list("scales", DType::F32)?,
            _ => return Err(unknown_type("codes", &codes.object, "pairs of INT4 as uint8, or float8_e5m2")),
        };
        Ok(Self { codes, scales, bias: args.optional(|args| args.rows("bias"))? })
    }

    pub fn view<D: Device>(&self, on: &Runner<D>) -> PyResult<Weights<'_, D>> {
        let weights = match (self.codes.dtype, &self.scales) {
            (DType::U8, Some(scales)) => Weights::int4(on.read_as(&self.codes)?, on.read_as(scales)?),
            (_, scales) => {
                Weights::e5m2(on.read_as(&self.codes)?, scales.as_ref().map(|scales| on.read_as(scales)).transpose()?)
            }
        };
        Ok(match &self.bias {
            Some(bias) => weights.bias(on.read(bias)?),
            None => weights,
        })
    }
}
