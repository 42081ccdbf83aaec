//! The oracle's gradients against finite differences of its forward pass, and its key mass against its weights.

use attn_reference::{Attention, Precision, Query, Rows, Site, Upstream};

const Q_SHAPE: [usize; 4] = [1, 4, 3, 2];
const KV_SHAPE: [usize; 4] = [1, 2, 5, 2];
const MASK_SHAPE: [usize; 4] = [1, 1, 3, 5];
/// With values that are multiples of 1/64, a step of this is exact in f32.
const STEP: f32 = 1.0 / 65536.0;

/// Q, K, V, the sinks and the mask.
type Tensors = [Vec<f32>; 5];

fn noise(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|at| ((at * 7919 + seed * 613).pow(2) % 193) as f32 / 64.0 - 1.5).collect()
}

fn tensors() -> Tensors {
    [noise(24, 1), noise(20, 2), noise(20, 3), noise(4, 4), noise(15, 5)]
}

fn dropout(site: Site) -> f64 {
    if (site.head + site.q_idx + site.kv_pos) % 3 == 0 { 0.0 } else { 1.5 }
}

fn grad_lse(query: Query) -> f64 {
    query.head as f64 - 0.7 * query.q_idx as f64
}

fn with_problem<T>([q, k, v, sinks, mask]: &Tensors, work: impl FnOnce(&Attention) -> T) -> T {
    work(&Attention {
        causal: true,
        softcap: Some(2.0),
        alibi_slopes: Some(&[0.5, 0.25, 0.1, 0.0]),
        score: Some(&|site, score| score * score / 4.0 + f64::from(site.kv_pos) * score),
        bias: Some(&|site| mask[(site.q_idx * 5 + site.kv_pos) as usize].into()),
        sinks: Some(sinks),
        keep_probs: true,
        ..Attention::new(Rows::bnsd(q, Q_SHAPE), Rows::bnsd(k, KV_SHAPE), Rows::bnsd(v, KV_SHAPE))
    })
}

fn loss(tensors: &Tensors, grad_out: &[f32]) -> f64 {
    with_problem(tensors, |attention| {
        let term = |(query, grad): (Query, &[f32])| {
            let row = attention.row_with_dropout(query, Precision::F64, Some(&dropout));
            row.out[0] * f64::from(grad[0]) + row.out[1] * f64::from(grad[1]) + row.lse * grad_lse(query)
        };
        attention.queries().into_iter().zip(grad_out.chunks(2)).map(term).sum()
    })
}

#[test]
fn every_gradient_is_the_slope_of_the_loss() {
    let grad_out = noise(24, 6);
    let expected = with_problem(&tensors(), |attention| {
        let mut upstream = Upstream::new(Rows::bnsd(&grad_out, Q_SHAPE));
        upstream.grad_lse = Some(&grad_lse);
        upstream.dropout = Some(&dropout);
        upstream.mask_shape = Some(MASK_SHAPE);
        attention.expect_gradients(&upstream, Precision::F32)
    });
    let gradients = [&expected.q, &expected.k, &expected.v, &expected.sinks, &expected.mask];
    let shapes = [Q_SHAPE, KV_SHAPE, KV_SHAPE, [1, 4, 1, 1], MASK_SHAPE];
    for (which, (gradient, [_, _, rows, columns])) in gradients.into_iter().zip(shapes).enumerate() {
        let slope = |row: Query, column| {
            let shifted = |shift| {
                let mut tensors = tensors();
                tensors[which][(row.head * rows + row.q_idx) * columns + column] += shift;
                loss(&tensors, &grad_out)
            };
            ((shifted(STEP) - shifted(-STEP)) / f64::from(2.0 * STEP)) as f32
        };
        gradient.check(slope).unwrap();
        gradient.check(|row, column| slope(row, column) * 1.0001).unwrap_err();
    }
}

#[test]
fn a_score_within_rounding_of_a_kink_may_take_either_slope() {
    // One query and two keys. With equal weights, the first score's gradient is 1/4.
    let accepts = |first_key: f32, slope: f32| {
        let (one, two, k) = ([1, 1, 1, 1], [1, 1, 2, 1], [first_key, 1.0]);
        let attention = Attention {
            score: Some(&|site, score| if site.kv_pos == 0 { score.abs() } else { 0.0 }),
            ..Attention::new(Rows::bnsd(&[1.0], one), Rows::bnsd(&k, two), Rows::bnsd(&[1.0, 0.0], two))
        };
        let expected = attention.expect_gradients(&Upstream::new(Rows::bnsd(&[1.0], one)), Precision::F16);
        expected.k.check(|key, _| if key.q_idx == 0 { slope / 4.0 } else { 0.0 }).is_ok()
    };
    assert!(accepts(8e-8, 1.0) && accepts(8e-8, -1.0) && !accepts(8e-8, 4.0));
    assert!(accepts(1e-4, 1.0) && !accepts(1e-4, -1.0));
}

#[test]
fn a_keys_mass_is_the_sum_of_its_last_weights() {
    with_problem(&tensors(), |attention| {
        let mass = |first: usize| {
            move |row: Query, key: usize| {
                let readers =
                    attention.queries().into_iter().filter(|query| query.head / 2 == row.head && query.q_idx >= first);
                readers.map(|query| attention.row(query, Precision::F64).probs[key]).sum::<f64>() as f32
            }
        };
        attention.expect_mass(2, Precision::F32).check(mass(1)).unwrap();
        attention.expect_mass(2, Precision::F32).check(mass(0)).unwrap_err();
        attention.expect_mass(9, Precision::F32).check(mass(0)).unwrap();
    });
}
