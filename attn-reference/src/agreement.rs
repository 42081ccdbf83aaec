//! Compares two kernels' results, where they are too large to compute here.

use half::{bf16, f16};
use rayon::prelude::*;

use crate::Precision;

/// In steps of the type. Rounding the weights and both results leaves two right kernels about a third of one apart.
const MOST_STEPS: f64 = 2.0;

/// Checks rows of `dim` 16-bit values. A row's error is measured against its own length, so that one wrong row shows.
pub fn check_agreement(precision: Precision, dim: usize, got: &[u8], trusted: &[u8]) -> Result<(), String> {
    assert_eq!(got.len(), trusted.len(), "the results have one shape");
    let value = |&bytes: &[u8; 2]| match precision {
        Precision::F16 => f16::from_ne_bytes(bytes).to_f64(),
        _ => bf16::from_ne_bytes(bytes).to_f64(),
    };
    let fault = |(row, (got, trusted)): (usize, (&[u8], &[u8]))| {
        let pairs = got.as_chunks().0.iter().map(value).zip(trusted.as_chunks().0.iter().map(value));
        let squares = pairs.fold([0.0; 2], |[off, whole], (a, b)| [off + (a - b) * (a - b), whole + b * b]);
        let [error, length] = squares.map(f64::sqrt);
        let agrees = error <= MOST_STEPS * precision.step(length);
        (!agrees).then(|| format!("row {row} of its output has length {length:.2e}, and is off by {error:.2e}"))
    };
    got.par_chunks(2 * dim).zip(trusted.par_chunks(2 * dim)).enumerate().find_map_first(fault).map_or(Ok(()), Err)
}

#[test]
fn rounding_agrees_and_one_wrong_row_or_nan_does_not() {
    let bytes = |values: [f32; 4]| values.map(|value| bf16::from_f32(value).to_ne_bytes()).concat();
    let check = |got| check_agreement(Precision::Bf16, 2, &bytes(got), &bytes([100.0, 0.0, 0.03, 0.04]));
    assert_eq!(check([100.5, 0.1, 0.0302, 0.04]), Ok(()));
    assert!(check([100.0, 0.0, 0.032, 0.04]).unwrap_err().starts_with("row 1 "));
    assert!(check([100.0, f32::NAN, 0.03, 0.04]).unwrap_err().starts_with("row 0 "));
}
