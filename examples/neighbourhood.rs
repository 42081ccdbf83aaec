//! 2-D neighbourhood attention: a pixel sees a square around it. At an edge the square moves inwards and keeps its size.

mod common;

use attnsmith::{Cpu, Device, Result, Tensor};
use common::Qkv;

attnsmith::attention! {
    name: neighbourhood,
    dtype: f32,
    head_dim: 64,
    params: { width: i32, radius: i32 },
    mask: {
        let height = kv_len / width;
        let row = (q_pos / width).clamp(radius, height - 1 - radius);
        let column = (q_pos % width).clamp(radius, width - 1 - radius);
        (kv_pos / width - row).abs() <= radius && (kv_pos % width - column).abs() <= radius
    },
}

/// The tokens are an image's pixels, row by row. Each side of it has at least `2 * radius + 1`.
fn attend<D: Device>(device: &D, [q, k, v]: &Qkv<D>, width: i32, radius: i32) -> Result<Tensor<D, f32>> {
    let inputs = neighbourhood::Inputs { q: q.view(), k: k.view(), v: v.view(), width, radius };
    neighbourhood::forward(device, &neighbourhood::options(), &inputs)
}

fn main() -> Result<()> {
    common::draw(&attend(&Cpu::new(), &common::probe(1, 36)?, 6, 1)?)
}

#[test]
fn matches_the_reference() {
    let (height, width, size) = (19, 15, 5);
    let span = |at: i32, len: i32| {
        let start = (at - size / 2).max(0).min(len - size);
        start..start + size
    };
    common::check(
        [1, 2, (height * width) as usize],
        |cpu, qkv| attend(cpu, qkv, width, size / 2),
        |at, score| {
            let (rows, columns) = (span(at.q_pos / width, height), span(at.q_pos % width, width));
            let is_near = rows.contains(&(at.kv_pos / width)) && columns.contains(&(at.kv_pos % width));
            if is_near { score } else { f64::NEG_INFINITY }
        },
    );
}
