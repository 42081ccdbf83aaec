//! A case, as a call's options.

use std::sync::Arc;

use anyhow::Result;
use attn_spec::ir::Type;
use attn_spec::{Custom, Param, ParamKind};
use attnsmith::Options;

use crate::case::Case;
use crate::custom::CustomVariant;
use crate::data::Data;
use crate::features::Backward;
use crate::host::Host;

pub fn options(case: &Case, data: &Data) -> Result<Options> {
    let options = Options::new().layout(case.layout).causal(case.causal).align(case.align).scale(case.scale);
    let options = options.softcap(case.softcap).window_left(case.window_left).window_right(case.window_right);
    let options = options.true_hides(case.true_hides).return_probs(case.probs).key_mass(case.key_mass);
    let options = options.invariant(case.invariant).dropout(case.dropout.map_or(0.0, |it| it.probability));
    let options = case.sparse.iter().fold(options, |options, sparse| options.index_block(sparse.block));
    let options = case
        .int8
        .iter()
        .fold(options, |options, it| options.qk_quant(it.qk).pv_dtype(it.pv).pv_accum(it.accum).smooth_k(it.smooth_k));
    let Backward { mask_gradient, deterministic, .. } = case.backward.unwrap_or_default();
    let custom = case.custom.map(|custom| parse(custom, &data.params)).transpose()?;
    Ok(options.mask_gradient(mask_gradient).deterministic(deterministic).with_custom(custom))
}

fn parse(custom: &CustomVariant, values: &[Host]) -> Result<Arc<Custom>> {
    let kind = |value: &Host| match value.shape.len() {
        0 => ParamKind::Scalar(Type::of(value.dtype).expect("the checks give scalars that expressions read")),
        rank => ParamKind::Tensor { dtype: value.dtype, rank },
    };
    let params = custom.params.iter().zip(values);
    let params: Vec<Param> =
        params.map(|(name, value)| Param { name: (*name).to_owned(), kind: kind(value) }).collect();
    let (score, mask) = (custom.score.map(|(text, _)| text), custom.mask.map(|(text, _)| text));
    Ok(Arc::new(attn_codegen::parse_custom(&params, score, mask)?))
}
