//! The oracle against values worked out by hand, and the tolerance rule against planted faults.

use attn_reference::{Attention, First, Precision, Query, Row, Rows, Sequence};

const ZEROS: [f32; 4] = [0.0; 4];
const VALUES: [f32; 4] = [1.0, 2.0, 4.0, 8.0];

/// Two queries and four keys, all with score 0, so that an output is the mean of the visible values.
fn level() -> Attention<'static> {
    let rows = |data, len| Rows::bnsd(data, [1, 1, len, 1]);
    Attention { keep_probs: true, ..Attention::new(rows(&ZEROS[..2], 2), rows(&ZEROS, 4), rows(&VALUES, 4)) }
}

fn rows(attention: &Attention) -> Vec<Row> {
    attention.queries().into_iter().map(|query| attention.row(query, Precision::F64)).collect()
}

#[track_caller]
fn assert_out(attention: Attention, expected: &[f64]) {
    let out: Vec<f64> = rows(&attention).into_iter().flat_map(|row| row.out).collect();
    assert!(out.len() == expected.len() && out.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-12), "{out:?}");
}

#[test]
fn positions_decide_what_is_visible() {
    assert_out(level(), &[3.75, 3.75]);
    assert_out(Attention { causal: true, ..level() }, &[7.0 / 3.0, 3.75]);
    assert_out(Attention { causal: true, first: First::At(0), ..level() }, &[1.0, 1.5]);
    assert_out(Attention { window_left: Some(1), window_right: Some(0), ..level() }, &[3.0, 6.0]);
    assert_out(Attention { window_right: Some(1), first: First::At(0), ..level() }, &[1.5, 7.0 / 3.0]);
    assert_out(Attention { visible: Some(&|site| site.kv_pos == site.q_idx), ..level() }, &[1.0, 2.0]);
    assert_out(Attention { sequences: vec![Sequence { queries: 1..2, keys: 1..3 }], ..level() }, &[3.0]);
}

#[test]
fn a_row_with_nothing_visible_is_zero_unless_the_mask_is_finite() {
    let row = &rows(&Attention { bias: Some(&|_| f64::NEG_INFINITY), ..level() })[0];
    assert_eq!((&row.out[..], row.lse, &row.probs[..]), (&[0.0][..], f64::NEG_INFINITY, &[0.0; 4][..]));
    assert_out(Attention { bias: Some(&|_| f32::MIN.into()), ..level() }, &[3.75, 3.75]);
}

#[test]
fn a_sink_joins_only_the_denominator() {
    let row = &rows(&Attention { sinks: Some(&[0.0]), ..level() })[0];
    assert_eq!((row.out[0], row.lse, row.probs[0]), (3.0, 5f64.ln(), 0.2));
}

#[test]
fn scores_are_changed_in_order() {
    let one = |data| Rows::bnsd(data, [1, 1, 1, 2]);
    let attention = Attention {
        first: First::At(3),
        scale: 0.5,
        softcap: Some(2.0),
        alibi_slopes: Some(&[0.25]),
        score: Some(&|_, score| score * 10.0),
        bias: Some(&|_| 7.0),
        ..Attention::new(one(&[1.0, 2.0]), one(&[3.0, 4.0]), one(&[0.0, 0.0]))
    };
    assert_eq!(rows(&attention)[0].lse, (2.0 * 2.75f64.tanh() - 0.75) * 10.0 + 7.0);
}

#[test]
fn neighbouring_query_heads_share_a_key_head_in_every_layout() {
    let (q, kv) =
        (Rows::bnsd(&ZEROS, [1, 4, 1, 1]), |rows: fn(&'static [f32]) -> Rows<'static>| (rows(&ZEROS), rows(&VALUES)));
    let (k, v) = kv(|data| Rows::bnsd(data, [1, 2, 2, 1]));
    assert_out(Attention::new(q, k, v), &[1.5, 1.5, 6.0, 6.0]);
    for (k, v) in [kv(|data| Rows::bsnd(data, [1, 2, 2, 1])), kv(|data| Rows::tnd(data, [2, 2, 1]))] {
        assert_out(Attention::new(q, k, v), &[2.5, 2.5, 5.0, 5.0]);
    }
}

#[test]
fn the_rule_accepts_rounding_and_refuses_small_faults() {
    const SHAPE: [usize; 4] = [1, 1, 200, 64];
    for precision in [Precision::F32, Precision::F16, Precision::Bf16] {
        let noise = |seed: f64| -> Vec<f32> {
            let value = |at| ((f64::from(at) * seed).sin() * 43758.5453).fract() * 1.7;
            (0..200 * 64).map(|at| precision.round(value(at)) as f32).collect()
        };
        let [q, k, v] = [12.9898, 78.233, 37.719].map(noise);
        let problem = || Attention::new(Rows::bnsd(&q, SHAPE), Rows::bnsd(&k, SHAPE), Rows::bnsd(&v, SHAPE));
        let expected = problem().expect(problem().queries(), precision);
        let verdicts = |attention: Attention| {
            let rows = rows(&attention);
            let out = expected.check_out(|query, channel| precision.round(rows[query.q_idx].out[channel]) as f32);
            [out.is_ok(), expected.check_lse(|query: Query| rows[query.q_idx].lse as f32).is_ok()]
        };
        assert_eq!(verdicts(problem()), [true; 2]);
        assert_eq!(verdicts(Attention { visible: Some(&|site| site.kv_pos != 128), ..problem() }), [false; 2]);
        assert_eq!(verdicts(Attention { scale: 0.128, ..problem() }), [false; 2]);
        assert!(expected.check_out(|_, _| f32::NAN).unwrap_err().contains("is NaN"));
    }
}
