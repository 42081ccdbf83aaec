//! Tokens on their way into a cache, and out of it.

use anyhow::{Context, Result};
use attn_spec::status::BAD_SLOT;
use attnsmith::DType::{Bf16, E4M3, E5M2, F16, F32, I32, I64};
use attnsmith::steps::{Append, Destination, Restore, Rotate};
use attnsmith::{DType, Device, f16};
use fastrand::Rng;

use super::runner::{Fault, HUGE, Runner, all, distinct, require_close, require_equal, wide};
use super::sink::{Bad, Recipe, Sink};
use super::{Check, check};
use crate::features::Scales;
use crate::host::Host;
use crate::memory::{Stored, Strides};

/// What f32 arithmetic may cost a value of a few units.
const SLACK: f64 = 2e-6;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![
        check("steps::append_plain", |runner| each(runner, &[plain(Bf16), plain(F16)].concat())).quick(),
        check("steps::append_bad_slots", |runner| {
            each(runner, &Recipe::new(Bf16).with_each(&Bad::slots(&Recipe::new(Bf16))))
        }),
        check("steps::append_far_pages", |runner| {
            each(runner, &[Recipe { strides: Strides::Far(0), ..Recipe::new(F16) }])
        }),
        check("steps::append_f32", |runner| each(runner, &plain(F32))),
        check("steps::append_rope", |runner| each(runner, &turned())).quick(),
        check("steps::append_rope_bad_values", |runner| {
            let base = Recipe { cached: E4M3, ..Recipe::turning(F16) };
            each(runner, &base.with_each(&[&Bad::POSITIONS[..], &Bad::slots(&base)].concat()))
        }),
        check("steps::append_fp8", |runner| each(runner, &[quantised(E4M3), quantised(E5M2)].concat())),
        check("steps::append_fp8_rounding", fp8_rounding),
        check("steps::rotate", rotate),
        check("steps::restore", restore),
    ]
}

fn plain(dtype: DType) -> Vec<Recipe> {
    let base = Recipe::new(dtype);
    vec![
        base,
        Recipe { tokens: 1, pages: 1, page_size: 1, heads: [0, 1], ..base },
        Recipe { tokens: 0, ..base },
        Recipe { tokens: 130, pages: 130, page_size: 1, integers: I64, strides: Strides::Gapped, ..base },
        Recipe { dims: [192, 128], heads: [0, 9], pages: 7, page_size: 3, strides: Strides::Exchanged(1, 2), ..base },
        Recipe { dims: [64, 512], heads: [0, 1], latent: true, ..base },
        Recipe { dims: [1024, 24], tokens: 3, pages: 1, ..base },
        Recipe { dims: [7, 33], strides: Strides::OddGaps, ..base },
        Recipe { strides: Strides::OffByOne, ..base },
    ]
}

fn turned() -> Vec<Recipe> {
    let base = Recipe::turning(Bf16);
    let recipes = [
        base,
        Recipe { dims: [128, 128], pairs: 64, heads: [32, 8], tokens: 4, pages: 1, angles: Bf16, ..base },
        Recipe { dims: [88, 72], pairs: 16, angles: F16, integers: I64, ..Recipe::turning(F16) },
        Recipe { dims: [80, 80], pairs: 10, strides: Strides::Gapped, ..Recipe::turning(F32) },
        Recipe { dims: [7, 3], pairs: 3, strides: Strides::OddGaps, ..base },
        Recipe { heads: [0, 3], strides: Strides::Exchanged(1, 2), ..base },
        Recipe { dims: [64, 512], heads: [4, 1], latent: true, ..base },
    ];
    recipes.iter().flat_map(|&recipe| [false, true].map(|interleaved| Recipe { interleaved, ..recipe })).collect()
}

fn quantised(cached: DType) -> Vec<Recipe> {
    let base = Recipe { cached, scales: Scales::PerHead, ..Recipe::turning(Bf16) };
    vec![
        base,
        Recipe { scales: Scales::One, dtype: F32, interleaved: true, ..base },
        Recipe { scales: Scales::None, dtype: F16, pairs: 0, heads: [0, 2], ..base },
        Recipe { dims: [9, 5], pairs: 2, ..base },
        Recipe { dims: [64, 512], heads: [2, 1], latent: true, ..base },
    ]
}

fn each<D: Device>(runner: &Runner<D>, recipes: &[Recipe]) -> Result<()> {
    let run =
        |(at, recipe): (usize, &Recipe)| append(runner, *recipe, at % 4 > 1).with_context(|| format!("{recipe:?}"));
    recipes.iter().enumerate().try_for_each(run)
}

fn append<D: Device>(runner: &Runner<D>, recipe: Recipe, in_place: bool) -> Result<()> {
    let (device, rng) = (runner.device(), &mut Rng::with_seed(1));
    let sink = Sink::new(runner, recipe, rng)?;
    let heads = recipe.shapes().map(|shape| Host::normal(recipe.dtype, &shape, 1.0, rng));
    let [q, k, v] = all(heads.each_ref().map(|host| Stored::new(device, host, sink.token_strides())))?;
    let unwritten = Host::filled(recipe.dtype, &heads[0].shape, f32::NAN);
    let outputs = sink.outputs(device, if in_place { &heads[0] } else { &unwritten })?;
    let got = runner.run(outputs, recipe.fault(), &|[q_out, k_cache, v_cache], launch| {
        let step = Append::new(k.view(0)?, v.view(0)?, sink.destination(k_cache, v_cache)?);
        launch.run(match sink.rope()? {
            None => step,
            Some(rope) if recipe.heads[0] == 0 => step.rope(rope),
            Some(rope) if in_place => step.rope(rope).queries_in_place(q_out),
            Some(rope) => step.rope(rope).queries(q.view(0)?, q_out),
        })
    })?;
    let slack = if recipe.pairs == 0 && recipe.scales == Scales::None { 0.0 } else { SLACK };
    got.map_or(Ok(()), |got| sink.judge(heads.each_ref().map(|host| wide(&host.values)), &got, slack))
}

/// Every f16, so every tie, subnormal and overflow. A GPU rounds aligned rows with other instructions.
fn fp8_rounding<D: Device>(runner: &Runner<D>) -> Result<()> {
    let (device, tokens) = (runner.device(), 64);
    let values = Host::from_fn(F16, &[tokens, 4, 256], |at| f16::from_bits(at as u16).to_f32());
    let slots = runner.store(&Host::from_fn(I32, &[tokens], |at| at as f32))?;
    for (cached, strides) in [E4M3, E5M2].into_iter().flat_map(|it| [(it, Strides::Compact), (it, Strides::OffByOne)]) {
        let new = Stored::new(device, &values, strides)?;
        let caches = all([(); 2].map(|()| runner.store(&Host::filled(cached, &[1, tokens, 4, 256], 1.0))))?;
        let got = runner.run(caches, None, &|[k, v], launch| {
            launch.run(Append::new(new.view(0)?, new.view(0)?, Destination::new(k, v, slots.view(0)?)))
        })?;
        got.iter().flatten().try_for_each(|got| require_equal(cached.name(), got, &values.values))?;
    }
    Ok(())
}

fn rotate<D: Device>(runner: &Runner<D>) -> Result<()> {
    let bad = Recipe::turning(Bf16).with_each(&Bad::POSITIONS);
    for (at, recipe) in turned().into_iter().chain(bad).enumerate() {
        let (rng, in_place) = (&mut Rng::with_seed(2), at % 4 > 1);
        let sink = Sink::new(runner, recipe, rng)?.without_padding(runner)?;
        let host = Host::normal(recipe.dtype, &recipe.shapes()[0], 1.0, rng);
        let (q, unwritten) = (runner.store(&host)?, Host::filled(recipe.dtype, &host.shape, f32::NAN));
        let out = Stored::new(runner.device(), if in_place { &host } else { &unwritten }, sink.token_strides())?;
        let got = runner.run([out], recipe.fault(), &|[out], launch| {
            let rope = sink.rope()?.context("the recipe has no RoPE")?;
            launch.run(if in_place { Rotate::in_place(out, rope) } else { Rotate::new(q.view(0)?, out, rope) })
        });
        let judge = |[got]: [Host; 1]| sink.judge_queries(wide(&host.values), &got, SLACK);
        got.and_then(|got| got.map_or(Ok(()), judge)).with_context(|| format!("{recipe:?}"))?;
    }
    Ok(())
}

fn restore<D: Device>(runner: &Runner<D>) -> Result<()> {
    let (device, rng, [pages, page_size, heads], tokens) = (runner.device(), &mut Rng::with_seed(3), [5, 3, 2], 11);
    // The cache's type and dim, the result's type, the number of scales, and a slot, if there is a list of them.
    let cases = [
        (E4M3, 64, Bf16, 2, Some(-1.0)),
        (E5M2, 72, F16, 1, Some(-9.0)),
        (E4M3, 13, F32, 0, None),
        (Bf16, 128, Bf16, 0, Some(14.0)),
        (F32, 64, F16, 0, None),
        (E5M2, 64, F32, 2, Some(15.0)),
        (F16, 5, F16, 0, Some(HUGE)),
    ];
    for case @ (cached, dim, dtype, scale_count, slot) in cases {
        let (host, capacity) = (Host::normal(cached, &[pages, page_size, heads, dim], 20.0, rng), pages * page_size);
        let mut slots: Vec<f32> = (0..tokens).map(|token| token as f32).collect();
        if let Some(slot) = slot {
            slots = distinct(tokens, capacity, rng);
            slots[4] = slot;
        }
        let scales = &[0.3, 1.7][..scale_count];
        let (list, scale) = (runner.list(I64, &slots)?, runner.list(F32, scales)?);
        let cache = Stored::new(device, &host, Strides::Exchanged(1, 2))?;
        let out = Stored::unwritten(device, dtype, &[tokens, heads, dim], Strides::Gapped)?;
        let fault = (slots[4] >= capacity as f32).then_some(Fault { element: "slots[4] is", bit: BAD_SLOT });
        let got = runner.run([out], fault, &|[out], launch| {
            let step = Restore::new(cache.view(0)?, out);
            let step = if slot.is_some() { step.slots(list.view(0)?) } else { step };
            launch.run(if scale_count > 0 { step.scale(scale.view(0)?.typed()?) } else { step })
        });
        let exact = |at: usize| {
            let (slot, scale) = (slots[at / dim / heads], scales.iter().cycle().nth(at / dim % heads).unwrap_or(&1.0));
            let stored = || host.values[slot as usize * heads * dim + at % (heads * dim)];
            if (0.0..capacity as f32).contains(&slot) { f64::from(stored()) * f64::from(*scale) } else { 0.0 }
        };
        let judge =
            |[got]: [Host; 1]| require_close("out", &got, &(0..got.values.len()).map(exact).collect::<Vec<_>>(), 0.0);
        got.and_then(|got| got.map_or(Ok(()), judge)).with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}
