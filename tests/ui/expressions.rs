attnsmith::attention! {
    name: mistyped,
    dtype: bf16,
    head_dim: 64,
    params: { width: i32, bias: [[f32]] },
    score: score + bias[head],
    mask: q_pos - kv_pos < widht,
}

attnsmith::attention! {
    name: mixed,
    dtype: bf16,
    head_dim: 64,
    score: score - (q_pos - kv_pos),
    mask: q_pos - kv_pos,
}

attnsmith::attention! {
    name: unused,
    dtype: bf16,
    head_dim: 64,
    params: { width: i32 },
    mask: kv_pos <= q_pos,
}

fn main() {}
