//! The merge of partial results, and attention that is put together from pieces.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use attnsmith::DType::{Bf16, F16, F32};
use attnsmith::steps::{Merge, Partial, causal_split};
use attnsmith::{Align, Device, Inputs, Layout, Options, Tensor};
use fastrand::Rng;

use super::attend::{Attender, History};
use super::runner::{Runner, all, require_close};
use super::{Check, check};
use crate::host::Host;
use crate::memory::{Stored, Strides};

const SLACK: f64 = 1e-5;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![
        check("steps::merge", layouts).quick(),
        check("steps::merge_in_the_right_base", right_base),
        check("steps::merge_ranks_of_a_causal_split", |runner| {
            let chunks = (0..3).map(|rank| causal_split(101, 3, rank)).collect::<attnsmith::Result<Vec<_>>>()?.concat();
            ensure!(chunks.iter().map(Range::len).sum::<usize>() == 101, "the chunks are {chunks:?}");
            in_pieces(runner, [128, 128], &chunks, &chunks)
        }),
        check("steps::merge_mla_prefix_in_chunks", |runner| {
            let chunks = [0..128, 128..256, 256..300, 300..337];
            in_pieces(runner, [192, 128], &chunks[3..], &chunks)
        }),
    ]
}

/// Each part is its output and its LSE.
fn merged<D: Device>(
    runner: &Runner<D>,
    layout: Layout,
    parts: &[[Host; 2]; 2],
    strides: Strides,
    in_place: bool,
) -> Result<[Host; 2]> {
    let stored = |part: &[Host; 2]| all(part.each_ref().map(|host| Stored::new(runner.device(), host, strides)));
    let [first, second] = all(parts.each_ref().map(stored))?;
    let unwritten = parts[0].each_ref().map(|host| Host::filled(host.dtype, &host.shape, f32::NAN));
    let got = runner.run(stored(if in_place { &parts[0] } else { &unwritten })?, None, &|[out, lse], launch| {
        let parts = [&first, &second].map(|[out, lse]| Ok(Partial::new(out.view(0)?, lse.view(0)?.typed()?)));
        launch.run(match all(parts)? {
            [_, part] if in_place => Merge::in_place(layout, part, out, lse.typed()?),
            parts => Merge::new(layout, parts, out, lse.typed()?),
        })
    })?;
    got.context("there is no result")
}

fn layouts<D: Device>(runner: &Runner<D>) -> Result<()> {
    let cases = [
        (Layout::Bnsd, [2, 3, 23, 128], [Bf16, Bf16], Strides::Compact),
        (Layout::Bsnd, [3, 2, 5, 64], [F32, F16], Strides::Gapped),
        (Layout::Tnd, [1, 4, 9, 512], [F16, F16], Strides::Exchanged(0, 1)),
        (Layout::Tnd, [1, 3, 7, 37], [Bf16, F32], Strides::OddGaps),
        (Layout::Bnsd, [1, 1, 0, 64], [F16, F16], Strides::Compact),
    ];
    for (case @ (layout, [batch, heads, len, dim], dtypes, strides), in_place) in
        cases.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        let (shape, lse_shape) = match layout {
            Layout::Bnsd => (vec![batch, heads, len, dim], vec![batch, heads, len]),
            Layout::Bsnd => (vec![batch, len, heads, dim], vec![batch, heads, len]),
            _ => (vec![len, heads, dim], vec![heads, len]),
        };
        let lse_of = |at: usize| match (layout, at / dim) {
            (Layout::Bnsd, row) => row,
            (_, row) => (row / heads / len * heads + row % heads) * len + row / heads % len,
        };
        let rng = &mut Rng::with_seed(11);
        let parts = dtypes.map(|dtype| {
            // Some are empty, and some too large or small for `exp`.
            let lse = Host::from_fn(F32, &lse_shape, |_| {
                [f32::NEG_INFINITY, 0.0, 0.0, 100.0, -200.0][rng.usize(..5)] + rng.f32()
            });
            let value = |at| if lse.values[lse_of(at)].is_finite() { crate::host::normal(rng) } else { f32::NAN };
            [Host::from_fn(dtype, &shape, value), lse]
        });
        let weight = |part: usize, row: usize| f64::from(parts[part][1].values[row]).exp();
        let lse: Vec<f64> = (0..parts[0][1].values.len()).map(|row| (weight(0, row) + weight(1, row)).ln()).collect();
        let term = |part: usize, at: usize| match weight(part, lse_of(at)) {
            0.0 => 0.0,
            weight => weight / lse[lse_of(at)].exp() * f64::from(parts[part][0].values[at]),
        };
        let out: Vec<f64> = (0..parts[0][0].values.len()).map(|at| term(0, at) + term(1, at)).collect();
        merged(runner, layout, &parts, strides, in_place)
            .and_then(|got| require_close("out", &got[0], &out, SLACK).and(require_close("lse", &got[1], &lse, SLACK)))
            .with_context(|| format!("{case:?}, in place: {in_place}"))?;
    }
    Ok(())
}

/// One key with V = 0 and three with V = 1, and in a second row two empty parts.
fn right_base<D: Device>(runner: &Runner<D>) -> Result<()> {
    let parts = [(0.0, 1f32), (1.0, 3.0)].map(|(value, keys)| {
        [Host::filled(F16, &[2, 1, 16], value), Host::from_fn(F32, &[1, 2], |row| [keys, 0.0][row].ln())]
    });
    let [out, lse] = merged(runner, Layout::Tnd, &parts, Strides::Compact, false)?;
    require_close("out", &out, &[[0.75; 16], [0.0; 16]].concat(), 0.0)?;
    require_close("lse", &lse, &[4f64.ln(), f64::NEG_INFINITY], SLACK)
}

/// Causal attention of each chunk of queries over each chunk of keys, at its offset, merged in f32.
fn in_pieces<D: Device>(
    runner: &Runner<D>,
    [qk_dim, v_dim]: [usize; 2],
    queries: &[Range<usize>],
    keys: &[Range<usize>],
) -> Result<()> {
    let (device, rng, len) = (runner.device(), &mut Rng::with_seed(12), keys.iter().map(Range::len).sum());
    let [k, v] = [qk_dim, v_dim].map(|dim| Host::normal(Bf16, &[len, 2, dim], 1.0, rng));
    let history = History { k, v };
    let batch_of_one = |host: &Host| runner.store(&Host { shape: [&[1], &host.shape[..]].concat(), ..host.clone() });
    for rows in queries {
        let host = Host::normal(Bf16, &[rows.len(), 2, qk_dim], 1.0, rng);
        let (q, mut out) = (batch_of_one(&host)?, Tensor::<D, f32>::zeros(device, &[1, rows.len(), 2, v_dim])?);
        let mut lse = Tensor::from_slice(device, &vec![f32::NEG_INFINITY; 2 * rows.len()], &[1, 2, rows.len()])?;
        for columns in keys {
            let History { k, v } = history.part(columns.clone());
            let ([k, v], first) = (all([&k, &v].map(batch_of_one))?, rows.start as i32 - columns.start as i32);
            let options = Options::new().layout(Layout::Bsnd).causal(true).align(Align::Offset(first));
            let inputs = Inputs::new(q.view(0)?, k.view(0)?, v.view(0)?);
            let mut piece = Attender::new(runner, options, &inputs, Bf16)?;
            runner.watch(&mut || {
                piece.run(&inputs)?;
                Ok(runner.steps.run(Merge::in_place(Layout::Bsnd, piece.partial()?, out.view_mut(), lse.view_mut()))?)
            })?;
        }
        history.part(0..rows.end).judge(&host, &out.to_vec()?).with_context(|| format!("the queries {rows:?}"))?;
    }
    Ok(())
}
