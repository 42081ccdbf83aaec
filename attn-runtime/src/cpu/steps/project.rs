//! Products of a hidden state with quantised weights.

use attn_spec::steps::{INT4_ZERO, Project};
use half::f16;

use super::append::Sink;
use super::rows::{float, read, slice, slice_mut};
use super::{Team, share};
use crate::cpu::Isa;
use crate::cpu::isa::per_isa;
use crate::cpu::simd::MAX_LANES;

/// Weights that the loops take at a time.
const CHUNK: usize = 2 * MAX_LANES;
/// Rows that a thread takes at a time.
const ROWS: usize = 32;

pub unsafe fn project(step: &Project, isa: Isa, team: Team) {
    let (rows, len) = (step.rows(), step.hidden.dim as usize);
    let [q_heads, kv_heads] = [step.q_heads, step.kv_heads].map(|count| count as usize);
    let sink = Sink { q_out: &step.q_out, rope: &step.rope, cache: &step.cache, q_heads, kv_heads };
    let (mut hidden, mut products) = (vec![0.0; len], vec![0f32; rows]);
    for token in 0..step.tokens as usize {
        read(step.hidden.dtype(), step.hidden.at(0, token, 0), &mut hidden);
        if step.block != 0 {
            hidden.as_chunks_mut().0.iter_mut().for_each(evens_first);
        }
        let address = products.as_mut_ptr().expose_provenance();
        share(team, rows.div_ceil(ROWS), ROWS * len / 8, |task| {
            let first = task * ROWS;
            let products = slice_mut(address + first * size_of::<f32>(), ROWS.min(rows - first));
            for (row, product) in (first..).zip(products) {
                *product = multiply(step, isa, row, &hidden) + float(&step.bias, row, 0).unwrap_or(0.0);
            }
        });
        let mut rest = &mut products[..];
        let dims = [(q_heads, step.q_out.dim), (kv_heads, step.cache.k.dim), (kv_heads, step.cache.v.dim)];
        for (index, dim) in dims.into_iter().flat_map(|(heads, dim)| std::iter::repeat_n(dim, heads)).enumerate() {
            sink.put(
                token,
                sink.head(index),
                rest.split_off_mut(..dim as usize).expect("the heads' dims add up to the rows"),
            );
        }
    }
}

/// The order in which the two halves of sixteen bytes hold their weights.
fn evens_first(chunk: &mut [f32; CHUNK]) {
    *chunk = std::array::from_fn(|at| chunk[at % MAX_LANES * 2 + at / MAX_LANES]);
}

unsafe fn multiply(step: &Project, isa: Isa, row: usize, hidden: &[f32]) -> f32 {
    let codes = slice(step.weights.at(0, row, 0), step.weights.dim as usize);
    match step.block as usize {
        0 => dot_e5m2(isa, codes, hidden) * float(&step.scales, row, 0).unwrap_or(1.0),
        block => dot_int4(isa, codes, slice(step.scales.at(0, row, 0), step.scales.dim as usize), block, hidden),
    }
}

per_isa! {
    unsafe fn dot_int4<V>(codes: &[u8], scales: &[f16], block: usize, hidden: &[f32]) -> f32 {
        // Scales are widened a vector at a time.
        let (mut total, mut wide, group) = (V::splat(0.0), [0f32; MAX_LANES], V::LANES * block);
        for ((codes, hidden), scales) in codes.chunks(group / 2).zip(hidden.chunks(group)).zip(scales.chunks(V::LANES)) {
            V::load_first(scales.as_ptr(), scales.len()).store(wide.as_mut_ptr());
            let chunks = codes.as_chunks::<MAX_LANES>().0.iter().zip(hidden.as_chunks::<CHUNK>().0);
            for (at, (codes, hidden)) in chunks.enumerate() {
                let mut weights = [0f32; CHUNK];
                for lane in 0..MAX_LANES {
                    let (code, zero) = (i32::from(codes[lane]), i32::from(INT4_ZERO));
                    weights[lane] = ((code & 15) - zero) as f32;
                    weights[lane + MAX_LANES] = ((code >> 4) - zero) as f32;
                }
                let scale = V::splat(wide[(at * CHUNK) >> block.trailing_zeros()]);
                total = dot_chunk::<V, f32>(&weights, hidden).mul_add(scale, total);
            }
        }
        total.sum()
    }
}

per_isa! {
    unsafe fn dot_e5m2<V>(codes: &[u8], hidden: &[f32]) -> f32 {
        let mut total = V::splat(0.0);
        for (codes, hidden) in codes.as_chunks::<CHUNK>().0.iter().zip(hidden.as_chunks::<CHUNK>().0) {
            let mut weights = [f16::ZERO; CHUNK];
            for lane in 0..CHUNK {
                weights[lane] = f16::from_bits(u16::from(codes[lane]) << 8);
            }
            total = total.add(dot_chunk::<V, f16>(&weights, hidden));
        }
        total.sum()
    }
}

#[inline(always)]
unsafe fn dot_chunk<V: crate::cpu::simd::Vector, T: crate::Element>(weights: &[T; CHUNK], hidden: &[f32; CHUNK]) -> V {
    let mut sum = V::load(weights.as_ptr()).mul(V::load(hidden.as_ptr()));
    for vector in 1..CHUNK / V::LANES {
        let at = vector * V::LANES;
        sum = V::load(weights.as_ptr().add(at)).mul_add(V::load(hidden.as_ptr().add(at)), sum);
    }
    sum
}
