//! The slopes of score expressions.

use attn_codegen::parse_custom;
use attn_spec::ir::{Expr, Value};

use crate::expressions::Site;

fn derivative(text: &str) -> Option<Expr> {
    parse_custom(&[], Some(text), None).unwrap_or_else(|error| panic!("{text}: {error}")).score.unwrap().derivative()
}

fn site(score: f32) -> Site {
    Site { score, q_pos: 7, kv_pos: 3 }
}

fn slope(text: &str, score: f32) -> f32 {
    derivative(text).map_or(1.0, |it| it.evaluate(&site(score), &mut vec![Value::Int(0); it.nodes().len()]).float())
}

#[test]
fn every_operation_has_the_slope_of_a_finite_difference_alone_and_inside_any_other() {
    const STEP: f32 = 1.0 / 512.0;
    let functions = [
        "-x",
        "3 - x",
        "x * x + x",
        "x / (2 + x * x)",
        "2 / (x + 9)",
        "x.abs()",
        "x.exp()",
        "x.exp2()",
        "(x + 9).ln()",
        "(x + 9).log2()",
        "(x + 9).sqrt()",
        "x.tanh()",
        "x.powi(3)",
        "x.min(0.7 - x)",
        "x.max(x * x)",
        "x.clamp(-0.45, 0.55)",
        "x * (x + 0.37).floor()",
        "x + ((x + 0.37) as i32) as f32",
        "x * (q_pos - kv_pos) as f32 / 5",
        "if x > 0.1 { x * x } else { -x }",
        "if q_pos < kv_pos { x } else { 2 * x }",
    ];
    for (inner, outer) in functions.iter().flat_map(|inner| functions.iter().chain(&["x"]).map(move |it| (inner, it))) {
        let text = format!("let x = score; let x = {inner}; {outer}");
        let mut compared = 0;
        for score in [-0.83, -0.21, 0.29, 0.91] {
            let [low, middle, high] = [-STEP, 0.0, STEP].map(|shift| site(score + shift).score_by(&[], &text));
            let (got, expected) = (slope(&text, score), (high - low) / (2.0 * STEP));
            let tolerance = 2e-3 * (1.0 + expected.abs());
            // Across a corner or a jump, a difference is no slope.
            if (high - 2.0 * middle + low).abs() < 20.0 * STEP * tolerance {
                assert!((got - expected).abs() < tolerance, "`{text}` at {score}: {got}, not {expected}");
                compared += 1;
            }
        }
        assert!(compared >= 3, "{text}");
    }
}

#[test]
fn a_bias_needs_no_derivative() {
    for text in ["score + (q_pos as f32).sqrt()", "if q_pos > 3 { score } else { score - 1 }"] {
        assert_eq!(derivative(text), None, "{text}");
    }
}

#[test]
fn corners_have_the_documented_slope() {
    assert_eq!(slope("score.abs()", 0.0), 0.0);
    assert_eq!(slope("(2 * score).max(3 * score)", 0.0), 2.0);
    assert_eq!(slope("(2 * score).min(3 * score)", 0.0), 2.0);
}

#[test]
fn what_doesnt_depend_on_the_score_cant_make_the_slope_nan() {
    assert_eq!(slope("2 * score + ((kv_pos - 3) as f32).sqrt()", 1.0), 2.0);
    assert_eq!(slope("if score > 0 { score.sqrt() } else { 3 * score }", -1.0), 3.0);
    assert_eq!(slope("if kv_pos == 3 { f32::NEG_INFINITY } else { score }", 1.0), 0.0);
}
