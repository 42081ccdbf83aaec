//! Prefix-LM: every token sees the whole prompt, and the rest is causal. Each sequence has its own prompt length.

mod common;

use attnsmith::{Cpu, Device, Result, Tensor};
use common::Qkv;

attnsmith::attention! {
    name: prefix_lm,
    dtype: f32,
    head_dim: 64,
    params: { prefix_len: [i32] },
    mask: kv_pos <= q_pos || kv_pos < prefix_len[batch],
}

fn attend<D: Device>(device: &D, [q, k, v]: &Qkv<D>, prefix_lens: &[i32]) -> Result<Tensor<D, f32>> {
    let prefix_len = Tensor::from_slice(device, prefix_lens, &[prefix_lens.len()])?;
    let inputs = prefix_lm::Inputs { q: q.view(), k: k.view(), v: v.view(), prefix_len: prefix_len.view() };
    prefix_lm::forward(device, &prefix_lm::options(), &inputs)
}

fn main() -> Result<()> {
    common::draw(&attend(&Cpu::new(), &common::probe(1, 24)?, &[8])?)
}

#[test]
fn matches_the_reference() {
    let prompts = [0, 70, 200];
    common::check(
        [3, 2, 200],
        |cpu, qkv| attend(cpu, qkv, &prompts),
        |at, score| {
            if at.kv_pos < prompts[at.batch as usize].max(at.q_pos + 1) { score } else { f64::NEG_INFINITY }
        },
    );
}
