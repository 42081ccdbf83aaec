//! Chunked local attention, as in Llama 4: causal within fixed chunks. It also shows a plan that is kept and reused.

mod common;

use attnsmith::{Cpu, Device, Outputs, Result, Tensor, Workspace};
use common::Qkv;

attnsmith::attention! {
    name: chunked_local,
    dtype: f32,
    head_dim: 64,
    causal: true,
    params: { chunk: i32 },
    mask: q_pos / chunk == kv_pos / chunk,
}

fn attend<D: Device>(device: &D, [q, k, v]: &Qkv<D>, chunk: i32) -> Result<Tensor<D, f32>> {
    let inputs = chunked_local::Inputs { q: q.view(), k: k.view(), v: v.view(), chunk };
    // Once for each set of shapes.
    let plan = chunked_local::Plan::new(device, &chunked_local::options(), &inputs)?;
    let mut workspace = Workspace::new(device, plan.workspace_bytes())?;
    let mut out = Tensor::zeros(device, plan.out_shape())?;
    // Once for each layer, with any tensors of those shapes and any `chunk`.
    plan.run(device, &inputs, Outputs::new(out.view_mut()), &mut workspace)?;
    Ok(out)
}

fn main() -> Result<()> {
    common::draw(&attend(&Cpu::new(), &common::probe(1, 24)?, 8)?)
}

#[test]
fn matches_the_reference() {
    for chunk in [1, 50, 128] {
        common::check(
            [1, 2, 270],
            |cpu, qkv| attend(cpu, qkv, chunk),
            |at, score| {
                if (at.q_pos - at.q_pos % chunk..=at.q_pos).contains(&at.kv_pos) { score } else { f64::NEG_INFINITY }
            },
        );
    }
}
