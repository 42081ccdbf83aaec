//! `accuracy`.

use std::process::Output;

use crate::run::{Files, encode, floats};
use crate::{assert_refused, attnsmith, printed};

const SHAPE: [usize; 4] = [1, 1, 96, 32];

/// `spread` gives the size of an element of Q, K and V by its row and its channel.
fn accuracy(spread: [fn(usize, usize) -> f32; 3], options: &[(&str, &str)]) -> Output {
    let mut rng = fastrand::Rng::with_seed(1);
    let tensors = ["q", "k", "v"].into_iter().zip(spread).map(|(name, spread)| {
        let values: Vec<f32> = (0..96 * 32).map(|i| (2.0 * rng.f32() - 1.0) * spread(i / 32, i % 32)).collect();
        floats(name, &SHAPE, &values)
    });
    let files = Files::new(&encode(&tensors.collect::<Vec<_>>(), options));
    attnsmith(&["accuracy", files.case.to_str().unwrap(), "--device", "cpu"])
}

#[test]
fn a_finer_granularity_shows_a_smaller_error_beside_an_outlier() {
    let outlier = |row, _| if row == 40 { 60.0 } else { 2.0 };
    let options = [("causal", "true"), ("qk_quant", "per_block"), ("smooth_k", "false")];
    let text = printed(accuracy([outlier, |_, _| 2.0, |_, _| 1.0], &options));
    let figures = |start: &[&str]| -> [f64; 2] {
        let mut rows = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let row = rows.find(|row| row.starts_with(start)).unwrap_or_else(|| panic!("no {start:?} in {text}"));
        [0, 1].map(|column| row[start.len() + column].parse().unwrap())
    };
    assert_eq!(figures(&["none"]), [1.0, 0.0]);
    let [block, warp, thread] = ["per_block", "per_warp", "per_thread"].map(|name| figures(&[name, "f16"]));
    assert!(block[1] > warp[1] && warp[1] > thread[1] && thread[1] > 0.0 && thread[0] > 0.999, "{text}");
    assert!(figures(&["per_thread", "e4m3"])[1] > thread[1], "{text}");
}

#[test]
fn a_case_without_a_measurable_error_is_refused() {
    assert_refused(&accuracy([|_, _| 1.0, |_, _| 1.0, |_, _| 0.0], &[]), &["all zeros"]);
    assert_refused(&accuracy([|_, _| 1.0, |_, _| 1.0, |_, _| f32::NAN], &[]), &["not finite"]);
    assert_refused(&accuracy([|_, _| 1.0; 3], &[("smooth", "true")]), &["did you mean `smooth_k`"]);
}
