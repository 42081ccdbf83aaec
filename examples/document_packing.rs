//! Document packing, from a spec file. Tiles that lie between two documents are skipped.

mod common;

use attnsmith::{Cpu, Device, Result, Tensor};
use common::Qkv;

attnsmith::include_spec!("examples/document_packing.toml");

/// Attention over one sequence that holds documents of these lengths.
fn attend<D: Device>(device: &D, [q, k, v]: &Qkv<D>, lens: &[usize]) -> Result<Tensor<D, f32>> {
    let ids: Vec<i32> = (0..).zip(lens).flat_map(|(id, &len)| std::iter::repeat_n(id, len)).collect();
    let document = Tensor::from_slice(device, &ids, &[1, ids.len()])?;
    let inputs = document_packing::Inputs { q: q.view(), k: k.view(), v: v.view(), document: document.view() };
    document_packing::forward(device, &document_packing::options(), &inputs)
}

fn main() -> Result<()> {
    common::draw(&attend(&Cpu::new(), &common::probe(1, 24)?, &[7, 12, 5])?)
}

#[test]
fn matches_the_reference() {
    common::check(
        [1, 2, 300],
        |cpu, qkv| attend(cpu, qkv, &[1, 130, 0, 125, 44]),
        |at, score| {
            let start = [256, 131, 1, 0].into_iter().find(|&start| start <= at.q_pos).unwrap();
            if (start..=at.q_pos).contains(&at.kv_pos) { score } else { f64::NEG_INFINITY }
        },
    );
}
