attnsmith::attention! {
    name: misspelt,
    dtype: bf16,
    head_dim: [64, 2048],
    layout: BSHD,
    casual: true,
    qk_quant: per_blocks,
}

attnsmith::attention! {
    name: no_comma,
    dtype: bf16
    head_dim: 64,
}

attnsmith::attention! { name: no_dim, dtype: f16 }

attnsmith::include_spec!(specs / llama);

attnsmith::attention! { name: no_gradient, dtype: f16, head_dim: 64, paged: true, backward: true }

fn main() {}
