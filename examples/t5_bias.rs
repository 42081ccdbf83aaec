//! T5's relative position bias, without a query-by-key tensor: a learned value for each head and bucket of distances.

mod common;

use attnsmith::{Cpu, Device, Result, Tensor};
use common::Qkv;

const BUCKETS: usize = 32;
/// All distances beyond this one share its bucket.
const REACH: i32 = 128;

attnsmith::attention! {
    name: t5_bias,
    dtype: f32,
    head_dim: 64,
    params: { bias: [[f32]], bucket: [i32], reach: i32 },
    score: {
        let distance = (kv_pos - q_pos).clamp(-reach, reach);
        score + bias[head][bucket[distance + reach]]
    },
}

/// The encoder's buckets: half for each direction, and of those half for exact distances and half on a log scale.
fn bucket_of(distance: i32) -> i32 {
    let (side, length) = (BUCKETS as i32 / 2, distance.abs());
    let exact = side / 2;
    let scaled = (f64::from(length) / f64::from(exact)).log2() / f64::from(REACH / exact).log2();
    let own = if length < exact { length } else { (exact + (scaled * f64::from(exact)) as i32).min(side - 1) };
    if distance > 0 { side + own } else { own }
}

/// `weights` is `[heads, BUCKETS]`.
fn attend<D: Device>(device: &D, [q, k, v]: &Qkv<D>, weights: &[f32]) -> Result<Tensor<D, f32>> {
    let buckets: Vec<i32> = (-REACH..=REACH).map(bucket_of).collect();
    let bucket = Tensor::from_slice(device, &buckets, &[buckets.len()])?;
    let bias = Tensor::from_slice(device, weights, &[weights.len() / BUCKETS, BUCKETS])?;
    let (q, k, v) = (q.view(), k.view(), v.view());
    let inputs = t5_bias::Inputs { q, k, v, bias: bias.view(), bucket: bucket.view(), reach: REACH };
    // T5 doesn't scale its scores.
    t5_bias::forward(device, &t5_bias::options().scale(1.0), &inputs)
}

fn main() -> Result<()> {
    let prefers_near_keys: Vec<f32> = (0..BUCKETS).map(|bucket| -0.2 * (bucket % (BUCKETS / 2)) as f32).collect();
    common::draw(&attend(&Cpu::new(), &common::probe(1, 24)?, &prefers_near_keys)?)
}

#[test]
fn matches_the_reference() {
    let weights: Vec<f32> = (0..3 * BUCKETS).map(|at| 3.0 * (at as f32).sin()).collect();
    common::check(
        [1, 3, 200],
        |cpu, qkv| attend(cpu, qkv, &weights),
        |at, score| {
            let unscaled = score * (common::DIM as f64).sqrt();
            unscaled + f64::from(weights[at.head as usize * BUCKETS + bucket_of(at.kv_pos - at.q_pos) as usize])
        },
    );
}

#[test]
fn buckets_are_exact_nearby_and_logarithmic_further_out() {
    assert_eq!(
        [0, -7, -8, -11, -12, -16, -90, -91, -5000, 1, 128].map(bucket_of),
        [0, 7, 8, 8, 9, 10, 14, 15, 15, 17, 31]
    );
}
