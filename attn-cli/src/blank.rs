//! A call of zeros that has a given key. Planning compiles and reads no tensor, so that is all it takes to build a kernel.

use attn_spec::ir::Type;
use attn_spec::{Key, ParamKind};
use attnsmith::{Argument, Device, Implementation, Inputs, Kernels, Options, Result, Tensor};

/// Plans one sequence with one head.
pub fn plan<D: Device>(
    kernels: &Kernels,
    device: &D,
    implementation: Implementation,
    key: &Key,
    (q_len, kv_len): (usize, usize),
) -> Result<()> {
    let (features, storage, custom) = (key.variant.features, key.storage, &key.variant.custom);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros_of(device, dtype, shape);
    let cached = |dim| zeros(key.kv_dtype(), &if storage.paged { [1, kv_len, 1, dim] } else { [1, 1, kv_len, dim] });
    let (q, k, v) = (zeros(key.dtype, &[1, 1, q_len, key.qk_dim])?, cached(key.qk_dim)?, cached(key.v_dim)?);
    let (per_head, padding) = (Tensor::zeros(device, &[1])?, Tensor::zeros(device, &[1, kv_len])?);
    let (table, lens) = (Tensor::zeros(device, &[1, 1])?, Tensor::zeros(device, &[1])?);
    let (indices, tree) = (Tensor::zeros(device, &[1, q_len, 1])?, Tensor::zeros(device, &[1, q_len, q_len])?);
    let rng = Tensor::zeros(device, &[2])?;
    let mask = features.mask.map(|dtype| zeros(dtype, &[q_len, kv_len])).transpose()?;
    let params = custom.as_deref().map_or(&[][..], |custom| &custom.params);
    let tensor_for = |kind| match kind {
        ParamKind::Tensor { dtype, rank } => zeros(dtype, &vec![1; rank]).map(Some),
        ParamKind::Scalar(_) => Ok(None),
    };
    let tensors = params.iter().map(|param| tensor_for(param.kind)).collect::<Result<Vec<_>>>()?;

    let mut inputs = match storage.latent {
        true => Inputs::latent(q.view(), k.view(), key.v_dim),
        false => Inputs::new(q.view(), k.view(), v.view()),
    };
    if storage.paged {
        inputs = inputs.page_table(table.view()).kv_lens(lens.view());
    }
    inputs = mask.iter().map(Tensor::view).fold(inputs, Inputs::mask);
    inputs = storage.sparse.then(|| indices.view()).into_iter().fold(inputs, Inputs::indices);
    inputs = features.key_padding.then(|| padding.view()).into_iter().fold(inputs, Inputs::key_padding);
    inputs = features.tree_mask.then(|| tree.view()).into_iter().fold(inputs, Inputs::tree_mask);
    inputs = features.alibi.then(|| per_head.view()).into_iter().fold(inputs, Inputs::alibi_slopes);
    inputs = features.sinks.then(|| per_head.view()).into_iter().fold(inputs, Inputs::sinks);
    inputs = features.dropout.then(|| rng.view()).into_iter().fold(inputs, Inputs::rng);
    for (param, tensor) in params.iter().zip(&tensors) {
        let value = match (tensor, param.kind) {
            (Some(tensor), _) => Argument::Tensor(tensor.view()),
            (_, ParamKind::Scalar(Type::Float)) => Argument::F32(1.0),
            (_, ParamKind::Scalar(Type::Bool)) => Argument::Bool(true),
            _ => Argument::I32(1),
        };
        inputs = inputs.param(&param.name, value);
    }
    let options = options(key).implementation(implementation);
    if key.backward {
        kernels.plan_backward(device, &options, &inputs)?;
    } else {
        kernels.plan(device, &options, &inputs)?;
    }
    Ok(())
}

fn options(key: &Key) -> Options {
    let features = key.variant.features;
    let options = Options::new()
        .causal(features.causal)
        .window_left(features.window_left.then_some(1))
        .window_right(features.window_right.then_some(1))
        .softcap(features.softcap.then_some(1.0))
        .true_hides(features.true_hides)
        .dropout(if features.dropout { 0.5 } else { 0.0 })
        .with_custom(key.variant.custom.clone());
    match key.quant {
        Some(quant) => options.qk_quant(quant.qk).pv_dtype(quant.pv_dtype).pv_accum(quant.pv_accum),
        None => options,
    }
}
