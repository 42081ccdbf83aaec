//! Custom variants, each written twice: as expressions for the generator, and as Rust for the reference.

use attn_reference::Site;
use attn_spec::DType;
use fastrand::Rng;

use crate::host::Host;

type ScoreFn = fn(&[Host], Site, f64) -> f64;
type MaskFn = fn(&[Host], Site) -> bool;

#[derive(Debug)]
pub struct CustomVariant {
    pub name: &'static str,
    pub params: &'static [&'static str],
    /// The parameters' values, for a batch, head count and lengths.
    pub values: fn([usize; 4], &mut Rng) -> Vec<Host>,
    /// The expression, and the same as a function of the parameters.
    pub score: Option<(&'static str, ScoreFn)>,
    pub mask: Option<(&'static str, MaskFn)>,
}

/// For a case's `custom`.
pub fn named(name: &str) -> Option<&'static CustomVariant> {
    Some(VARIANTS.iter().find(|custom| custom.name == name).expect("the checks name only the variants below"))
}

const NONE: CustomVariant = CustomVariant { name: "", params: &[], values: |_, _| Vec::new(), score: None, mask: None };

pub static VARIANTS: [CustomVariant; 10] = [
    CustomVariant { name: "causal", mask: Some(("kv_pos <= q_pos", |_, at| at.kv_pos <= at.q_pos)), ..NONE },
    CustomVariant {
        name: "documents",
        params: &["document"],
        values: |[batch, _, q_len, kv_len], _| {
            let len = q_len.max(kv_len);
            let document = |at: usize| [3, 70, 330, 600].partition_point(|&end| end + 31 * (at / len) <= at % len);
            vec![Host::from_fn(DType::I32, &[batch, len], |at| document(at) as f32)]
        },
        mask: Some(("document[batch][q_idx] == document[batch][kv_pos]", |params, at| {
            params[0].at(&[at.batch, at.q_idx]) == params[0].at(&[at.batch, at.kv_pos])
        })),
        ..NONE
    },
    CustomVariant {
        name: "prefix_lm",
        params: &["prefix"],
        values: |[batch, ..], _| vec![Host::from_fn(DType::I32, &[batch], |batch| (batch * 257 % 400) as f32)],
        mask: Some(("kv_pos <= q_pos || kv_pos < prefix[batch]", |params, at| {
            at.kv_pos <= at.q_pos || f64::from(at.kv_pos) < params[0].at(&[at.batch])
        })),
        ..NONE
    },
    CustomVariant {
        name: "relative_bias",
        params: &["bias"],
        values: |[_, heads, ..], rng| vec![Host::normal(DType::Bf16, &[heads, 65], 1.0, rng)],
        score: Some(("score + bias[head][(kv_pos - q_pos).clamp(-32, 32) + 32]", |params, at, score| {
            score + params[0].at(&[at.head, (at.kv_pos - at.q_pos).clamp(-32, 32) + 32])
        })),
        ..NONE
    },
    CustomVariant {
        name: "chunked",
        params: &["chunk"],
        values: |_, _| vec![Host::scalar(DType::I32, 200.0)],
        mask: Some(("q_pos / chunk == kv_pos / chunk", |_, at| at.q_pos / 200 == at.kv_pos / 200)),
        ..NONE
    },
    CustomVariant {
        name: "neighbourhood",
        mask: Some(("(q_idx / 24 - kv_pos / 24).abs() <= 2 && (q_idx % 24 - kv_pos % 24).abs() <= 3", |_, at| {
            (at.q_idx / 24 - at.kv_pos / 24).abs() <= 2 && (at.q_idx % 24 - at.kv_pos % 24).abs() <= 3
        })),
        ..NONE
    },
    CustomVariant {
        name: "gap_in_the_middle",
        mask: Some(("kv_pos < 4 + head || kv_pos >= kv_len - 50 - q_len % 7", |_, at| {
            at.kv_pos < 4 + at.head || at.kv_pos >= at.kv_len - 50 - at.q_len % 7
        })),
        ..NONE
    },
    CustomVariant {
        name: "functions",
        params: &["gain", "flip"],
        values: |_, _| vec![Host::scalar(DType::F32, 1.25), Host::scalar(DType::Bool, 1.0)],
        score: Some((
            "let far = ((q_pos - kv_pos).abs() + 1) as f32;
             let bent = gain * score.tanh() + (-score.abs()).exp() - far.ln() / far.sqrt();
             if flip && head % 2 == 1 { -bent } else { bent.max(score) }",
            |_, at, score| {
                let far = f64::from((at.q_pos - at.kv_pos).abs() + 1);
                let bent = 1.25 * score.tanh() + (-score.abs()).exp() - far.ln() / far.sqrt();
                if at.head % 2 == 1 { -bent } else { bent.max(score) }
            },
        )),
        ..NONE
    },
    CustomVariant {
        name: "hidden_by_score",
        score: Some(("if kv_pos % 3 == 0 || q_idx % 5 == 0 { f32::NEG_INFINITY } else { score }", |_, at, score| {
            if at.kv_pos % 3 == 0 || at.q_idx % 5 == 0 { f64::NEG_INFINITY } else { score }
        })),
        ..NONE
    },
    // The score is NaN or infinite exactly where the mask hides the key.
    CustomVariant {
        name: "undefined_where_hidden",
        score: Some(("score - ((q_pos - kv_pos) as f32).ln()", |_, at, score| {
            score - f64::from(at.q_pos - at.kv_pos).ln()
        })),
        mask: Some(("kv_pos < q_pos", |_, at| at.kv_pos < at.q_pos)),
        ..NONE
    },
];
