//! The op's arguments that are not tensors.

use attnsmith::{Align, Implementation, Layout, Options};
use pyo3::prelude::*;

use crate::arguments::Arguments;
use crate::error::invalid;
use crate::expressions::{self, Param};

/// The library's options, and the choices that this module acts on itself.
pub struct Choices {
    pub options: Options,
    pub scale: Option<f32>,
    pub implementation: Implementation,
    /// The channels of `k` that are the values, in a latent call.
    pub v_dim: Option<usize>,
    pub return_lse: bool,
    pub check_indices: bool,
}

impl Choices {
    pub fn read(args: &mut Arguments<'_>, params: &[Param<'_>]) -> PyResult<Self> {
        let scale = args.value("scale")?;
        let implementation = args.named("implementation", "auto")?;
        let mut options = Options::new()
            .scale(scale)
            .implementation(implementation)
            .layout(args.named::<Layout>("layout", "BNSD")?)
            .causal(args.value("causal")?)
            .align(align(args)?)
            .softcap(args.value::<Option<f32>>("softcap")?)
            .window_left(window(args, "window_left")?)
            .window_right(window(args, "window_right")?)
            .true_hides(args.value("true_hides")?)
            .with_custom(expressions::parse(args, params)?)
            .dropout(args.value("dropout")?)
            .deterministic(args.value("deterministic")?)
            .invariant(args.value("invariant")?)
            .return_probs(args.value("return_probs")?)
            .key_mass(args.optional(|args| args.count("key_mass"))?)
            .qk_quant(args.optional(|args| args.parsed("qk_quant"))?);
        if let Some(dtype) = args.optional(|args| args.parsed("pv_dtype"))? {
            options = options.pv_dtype(dtype);
        }
        if let Some(accumulation) = args.optional(|args| args.parsed("pv_accum"))? {
            options = options.pv_accum(accumulation);
        }
        if let Some(smooth) = args.value("smooth_k")? {
            options = options.smooth_k(smooth);
        }
        if let Some(keys) = args.optional(|args| args.count("index_block"))? {
            options = options.index_block(keys);
        }
        Ok(Self {
            options,
            scale,
            implementation,
            v_dim: args.optional(|args| args.count("v_dim"))?,
            return_lse: args.value("return_lse")?,
            check_indices: args.value("check_indices")?,
        })
    }
}

/// A name, and then an offset that takes its place if there is one.
fn align(args: &mut Arguments<'_>) -> PyResult<Align> {
    let (named, offset) = (args.named("align", "bottom_right")?, args.value::<Option<i32>>("align")?);
    Ok(offset.map_or(named, Align::Offset))
}

fn window(args: &mut Arguments<'_>, name: &str) -> PyResult<Option<usize>> {
    let negative = |keys| invalid(format!("`{name}` is {keys}, but it can't be negative; use None for no limit"));
    args.value::<Option<i64>>(name)?.map(|keys| usize::try_from(keys).map_err(|_| negative(keys))).transpose()
}
