//! What the examples share: inputs, a picture of the result, and a check against the f64 reference.

use attnsmith::{Cpu, Result, Tensor};

pub const DIM: usize = 64;

/// Q, K and V, each `[batch, heads, len, DIM]`.
pub type Qkv<D> = [Tensor<D, f32>; 3];

/// Inputs for which the output's rows are the attention weights: Q and K are zero, and V is the identity.
pub fn probe(heads: usize, len: usize) -> Result<Qkv<Cpu>> {
    let (cpu, shape) = (Cpu::new(), [1, heads, len, DIM]);
    let identity: Vec<f32> = (0..heads * len * DIM).map(|at| f32::from(at / DIM % len == at % DIM)).collect();
    Ok([Tensor::zeros(&cpu, &shape)?, Tensor::zeros(&cpu, &shape)?, Tensor::from_slice(&cpu, &identity, &shape)?])
}

/// Prints the first head's weights from a [`probe`]: a row a query, darker for more weight, blank for a hidden key.
pub fn draw(out: &Tensor<Cpu, f32>) -> Result<()> {
    let len = out.shape()[2];
    for row in out.to_vec()?.chunks(DIM).take(len) {
        let most = row.iter().copied().fold(0.0, f32::max);
        let shade = |weight: &f32| ["  ", "░░", "▒▒", "▓▓", "██"][(4.0 * weight / most).ceil() as usize];
        println!("|{}|", row[..len].iter().map(shade).collect::<String>());
    }
    Ok(())
}

/// Runs `attend` on random inputs on every CPU path, and compares it with attention that has this score.
/// A score of `-inf` hides a key.
#[cfg(test)]
pub fn check(
    [batch, heads, len]: [usize; 3],
    attend: impl Fn(&Cpu, &Qkv<Cpu>) -> Result<Tensor<Cpu, f32>>,
    score: impl Fn(attn_reference::Site, f64) -> f64 + Sync,
) {
    use attn_reference::{Attention, Precision, Rows};
    use proptest::prelude::RngExt;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    let (mut rng, shape) = (TestRng::deterministic_rng(RngAlgorithm::ChaCha), [batch, heads, len, DIM]);
    let data: [Vec<f32>; 3] =
        [(); 3].map(|()| (0..shape.iter().product()).map(|_| rng.random_range(-2.0..2.0)).collect());
    let [q, k, v] = data.each_ref().map(|data| Rows::bnsd(data, shape));
    let reference = Attention { score: Some(&score), ..Attention::new(q, k, v) };
    let expected = reference.expect(reference.queries(), Precision::F32);
    for cpu in Cpu::paths() {
        let tensors = data.each_ref().map(|data| Tensor::from_slice(&cpu, data, &shape).unwrap());
        let out = attend(&cpu, &tensors).and_then(|out| out.to_vec()).unwrap();
        let result = expected.check_out(|query, channel| out[q.offset(query.batch, query.head, query.q_idx) + channel]);
        assert!(result.is_ok(), "{cpu:?}: {result:?}");
    }
}
