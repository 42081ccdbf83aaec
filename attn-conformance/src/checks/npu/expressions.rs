//! The operations for which the vector unit has no instruction, at their edges. The other checks have the rest.

use attnsmith::{DType, Npu};

use crate::case::Case;
use crate::checks::{Check, f16_64};
use crate::custom::CustomVariant;
use crate::host::Host;

pub fn checks() -> Vec<Check<Npu>> {
    let check = |custom: &'static CustomVariant| {
        let base = Case { custom: Some(custom), ..f16_64().heads(3, 1) };
        Check::of(format!("npu::expression_{}", custom.name), base, |base| vec![base.dense(2, 37, 300)])
    };
    VARIANTS.iter().map(check).collect()
}

fn quotient(a: i32, b: i32) -> i32 {
    if b == 0 { 0 } else { a.wrapping_div(b) }
}

static VARIANTS: [CustomVariant; 4] = [
    // The dividends cover all of `i32`. The divisors have both signs and every size, and include 0 and -1.
    CustomVariant {
        name: "division",
        params: &[],
        values: |_, _| Vec::new(),
        score: Some((
            "let a = (kv_pos + 300 * q_idx) * 1640531527;
             let b = (kv_pos % 7 - 3) * (if q_idx < 4 { 1 } else { q_idx * q_idx * q_idx * 14009 });
             score + ((a / b) % 5) as f32 + ((a % b) % 3) as f32 + (a < b) as f32",
            |_, at, score| {
                let a = (at.kv_pos + 300 * at.q_idx).wrapping_mul(1640531527);
                let b = (at.kv_pos % 7 - 3) * if at.q_idx < 4 { 1 } else { at.q_idx.pow(3) * 14009 };
                let rest = a.wrapping_sub(quotient(a, b).wrapping_mul(b));
                score + f64::from(quotient(a, b) % 5 + rest % 3 + i32::from(a < b))
            },
        )),
        mask: None,
    },
    CustomVariant {
        name: "conversions_and_choices",
        params: &[],
        values: |_, _| Vec::new(),
        score: Some((
            "let x = (kv_pos - 150) as f32 / 64.0;
             let undefined = 0.0 / ((kv_pos % 2) as f32);
             score + x.floor() - ((x as i32) as f32) + undefined.max(x).min(undefined + 1.0)",
            |_, at, score| {
                let (x, undefined) = (f64::from(at.kv_pos - 150) / 64.0, 0.0 / f64::from(at.kv_pos % 2));
                score + x.floor() - x.trunc() + undefined.max(x).min(undefined + 1.0)
            },
        )),
        mask: Some(("if kv_pos % 2 == 0 { -kv_pos < -q_idx || head == 1 } else { !(kv_pos > 200) }", |_, at| {
            if at.kv_pos % 2 == 0 { at.kv_pos > at.q_idx || at.head == 1 } else { at.kv_pos <= 200 }
        })),
    },
    CustomVariant {
        name: "score_as_an_index",
        params: &["by_sign"],
        values: |_, _| vec![Host::from_fn(DType::F32, &[2], |at| 3.0 * at as f32)],
        score: Some(("score + by_sign[(score < 0.0) as i32]", |_, _, score| score + 3.0 * f64::from(score < 0.0))),
        mask: None,
    },
    // Tables that are larger than a core's buffer, read in no order and past both ends.
    CustomVariant {
        name: "gathers",
        params: &["table", "places", "open"],
        values: |[_, heads, _, kv_len], rng| {
            vec![
                Host::normal(DType::F16, &[heads, 9, 2000], 1.0, rng),
                Host::from_fn(DType::I32, &[kv_len], |_| rng.i32(-50..2050) as f32),
                Host::from_fn(DType::Bool, &[5000], |_| f32::from(rng.u8(..4) > 0)),
            ]
        },
        score: Some(("score + table[head][(kv_pos + q_idx) % 11][places[kv_pos]]", |params, at, score| {
            score + params[0].at(&[at.head, (at.kv_pos + at.q_idx) % 11, params[1].at(&[at.kv_pos]) as i32])
        })),
        mask: Some(("open[kv_pos * 17 - q_idx]", |params, at| params[2].at(&[at.kv_pos * 17 - at.q_idx]) != 0.0)),
    },
];
