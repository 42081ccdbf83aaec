//! Lengths, layouts, head counts and magnitudes, for plain and causal attention.

use attnsmith::{Align, DType, Device, Layout};

use super::{Check, bf16_128, f16_64};
use crate::case::{Case, Values};

type Cases = fn(&Case) -> Vec<Case>;

const GROUPS: [(&str, Cases); 9] = [
    ("lengths", lengths),
    ("alignment", alignment),
    ("ragged", ragged),
    ("kv_lens", kv_lens),
    ("gqa", gqa),
    ("decode", decode),
    ("many_tiles", many_tiles),
    ("magnitudes", magnitudes),
    ("empty", empty),
];

pub fn checks<D: Device>() -> Vec<Check<D>> {
    let bases =
        [("bf16_causal", bf16_128().causal()), ("f16", f16_64()), ("f32_causal", Case::new(DType::F32, 64).causal())];
    let mut checks = Vec::new();
    for (position, (key, base)) in bases.into_iter().enumerate() {
        for (name, cases) in GROUPS {
            let base = base.clone();
            let quick = position == 0 || (position == 1 && name == "lengths");
            checks.push(Check::cases(format!("shape::{name}_{key}"), move || cases(&base)).quick_if(quick));
        }
    }
    checks
}

fn lengths(base: &Case) -> Vec<Case> {
    let lens = [(64, 64), (128, 128), (1, 1), (2, 17), (129, 257), (300, 100), (17, 1025), (513, 513)];
    let mut cases: Vec<Case> = lens.map(|(q_len, kv_len)| base.heads(1, 1).dense(1, q_len, kv_len)).into();
    cases.push(Case { layout: Layout::Bsnd, ..base.heads(3, 3) });
    cases.push(Case { lse: false, ..base.clone() });
    cases.push(base.dense(1, 300, 1100).values(Values::Counting));
    cases
}

fn alignment(base: &Case) -> Vec<Case> {
    let aligns = [Align::BottomRight, Align::TopLeft, Align::Offset(127), Align::Offset(-130), Align::Offset(1 << 29)];
    let cases = |align| {
        let base = Case { align, ..base.causal().heads(1, 1) };
        [base.dense(1, 140, 400).values(Values::Counting), base.dense(1, 300, 90), base.ragged(&[(5, 200), (140, 30)])]
    };
    aligns.into_iter().flat_map(cases).collect()
}

fn ragged(base: &Case) -> Vec<Case> {
    let many: Vec<_> = (0..300).map(|at| (at * 7 % 11, at * 5 % 23)).collect();
    vec![
        base.ragged(&[(130, 130)]),
        base.heads(4, 2).ragged(&[(1, 1), (127, 127), (0, 9), (129, 129), (7, 0), (260, 400), (0, 0)]),
        base.ragged(&[(0, 3), (3, 300), (0, 200), (200, 3), (0, 1)]).values(Values::Counting),
        Case { spare_tokens: 131, ..base.ragged(&[(70, 70), (5, 190)]) },
        base.ragged(&many),
    ]
}

fn kv_lens(base: &Case) -> Vec<Case> {
    vec![
        base.dense(5, 70, 300).kv_lens(&[300, 0, 1, 128, 257]),
        Case { layout: Layout::Bsnd, ..base.heads(4, 2).dense(3, 130, 200).kv_lens(&[129, 63, 199]) },
        base.dense(4, 1, 1000).kv_lens(&[999, 0, 17, 512]).values(Values::Counting),
        base.ragged(&[(40, 200), (140, 300), (3, 50)]).kv_lens(&[131, 300, 0]),
    ]
}

fn gqa(base: &Case) -> Vec<Case> {
    let heads = [(3, 3), (6, 2), (7, 1), (16, 2), (71, 1), (260, 2)];
    let cases = |(q_heads, kv_heads)| {
        [1, 5, 67].map(|q_len| base.heads(q_heads, kv_heads).dense(1 + q_len % 5 % 2, q_len, 150))
    };
    heads.into_iter().flat_map(cases).collect()
}

fn decode(base: &Case) -> Vec<Case> {
    let base = base.heads(8, 2);
    vec![
        base.dense(1, 1, 5000),
        base.dense(1, 1, 4097).values(Values::Counting),
        base.dense(2, 4, 2049),
        base.dense(40, 1, 130),
        Case { layout: Layout::Bsnd, ..base.dense(3, 1, 2100).kv_lens(&[2100, 3, 1025]) },
        base.ragged(&[(1, 2000), (1, 1), (1, 0), (1, 513)]),
    ]
}

/// More tiles than a GPU has multiprocessors, so that each block takes several.
fn many_tiles(base: &Case) -> Vec<Case> {
    let lens: Vec<_> = (0..12).map(|at| (at * 67 % 290, at * 101 % 330)).collect();
    vec![base.heads(24, 8).dense(5, 260, 270), base.heads(16, 4).ragged(&lens), base.dense(1, 2100, 2100)]
}

fn magnitudes(base: &Case) -> Vec<Case> {
    let base = base.heads(1, 1).dense(1, 70, 700);
    let scales = [0.0, -0.2, 1e-6, 3.0, -40.0].map(|scale| Case { scale: Some(scale), ..base.clone() });
    let ramps = [8.0, 60.0, -60.0, 600.0].map(|rise| base.values(Values::Rising(rise)));
    // A GPU visits the keys from the last, so falling scores are what overflows its weights.
    let falls = [-200.0, -600.0, -20_000.0].map(|rise| base.values(Values::Rising(rise)));
    let long = [base.heads(40, 8).dense(1, 520, 520), base.dense(1, 5, 40_000)];
    let long = long.into_iter().flat_map(|case| [-12.0, -500.0].map(|rise| case.values(Values::Rising(rise))));
    scales.into_iter().chain(ramps).chain(falls).chain(long).collect()
}

fn empty(base: &Case) -> Vec<Case> {
    let no_sequences = Case { spare_tokens: 3, ..base.ragged(&[]) };
    vec![base.dense(2, 3, 0), base.dense(2, 0, 3), base.dense(0, 0, 0), base.ragged(&[(4, 0), (130, 0)]), no_sequences]
}
