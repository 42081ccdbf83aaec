//! The choice of the keys to keep, and their move.

use anyhow::{Context, Result};
use attn_spec::status::{BAD_INDEX, BAD_LENGTH, BAD_PAGE};
use attnsmith::DType::{Bf16, E4M3, F16, F32, I32, I64};
use attnsmith::Device;
use attnsmith::steps::{Compact, Compression, SelectKeys};
use fastrand::Rng;

use super::runner::{Fault, HUGE, Runner, all, distinct, require_equal};
use super::{Check, check};
use crate::host::Host;
use crate::memory::{Stored, Strides};

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![check("steps::select_keys", select_keys).quick(), check("steps::compact", compact).quick()]
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub keep: usize,
    pub recent: usize,
    pub pool: usize,
    pub average: bool,
}

impl Rule {
    pub fn compression(self) -> Compression {
        Compression::new(self.keep, self.recent).pool(self.pool).average(self.average)
    }

    /// The keys that one head keeps, in rising order.
    pub fn choose(self, mass: &[f32]) -> Vec<usize> {
        let older = mass.len().saturating_sub(self.recent);
        let pooled = |key: usize| {
            let near =
                (0..older).skip(key.saturating_sub(self.pool / 2)).take_while(|near| *near <= key + self.pool / 2);
            near.map(|near| mass[near].max(0.0))
                .fold(0.0, |all, one| if self.average { all + one } else { one.max(all) })
        };
        let mut ranked: Vec<(f32, usize)> = (0..older).map(|key| (-pooled(key), key)).collect();
        ranked.sort_by(|a, b| a.partial_cmp(b).expect("no pooled mass is NaN"));
        let best = ranked.into_iter().take(self.keep - self.recent).map(|(_, key)| key);
        let mut kept: Vec<usize> = best.chain(older..mass.len()).collect();
        kept.sort_unstable();
        kept
    }
}

fn select_keys<D: Device>(runner: &Runner<D>) -> Result<()> {
    let (heads, rng) = (2, &mut Rng::with_seed(13));
    let rule = |keep, recent, pool, average| Rule { keep, recent, pool, average };
    // With the keys of `mass`, and the second sequence's length.
    let cases = [
        (rule(600, 32, 7, false), 1300, Some(601.0)),
        (rule(64, 8, 5, true), 700, Some(64.0)),
        (rule(20, 0, 1, false), 90, Some(0.0)),
        (rule(9, 9, 3, true), 40, Some(5.0)),
        (rule(1, 0, 1023, false), 30, None),
        (rule(50, 4, 3, false), 20, None),
        (rule(8, 2, 3, false), 30, Some(31.0)),
        (rule(8, 2, 3, false), 30, Some(-1.0)),
        (rule(8, 2, 3, false), 30, Some(HUGE)),
    ];
    for case @ (rule, keys, second) in cases {
        // The second head's masses have many ties, and some that count as 0.
        let mass = Host::from_fn(F32, &[2, heads, keys], |at| match at / keys % heads {
            0 => rng.f32().powi(8),
            _ => [0.0, 0.25, 0.5, 1e-30, -1.0, f32::NAN][rng.usize(..6)],
        });
        let lens = [keys as f32, second.unwrap_or(keys as f32)];
        let fault =
            (!(0.0..=keys as f32).contains(&lens[1])).then_some(Fault { element: "kv_lens[1] is", bit: BAD_LENGTH });
        let (stored, list) = (Stored::new(runner.device(), &mass, Strides::OddGaps)?, runner.list(I64, &lens)?);
        let outputs = [runner.unwritten_integers(&[2, heads, rule.keep])?, runner.unwritten_integers(&[2])?];
        let got = runner.run(outputs, fault, &|[kept, kept_lens], launch| {
            let step = SelectKeys::new(rule.compression(), stored.view(0)?.typed()?, kept.typed()?);
            launch.run(if second.is_some() { step.kv_lens(list.view(0)?) } else { step }.kept_lens(kept_lens.typed()?))
        });
        let lens = [keys, if fault.is_some() { 0 } else { lens[1] as usize }];
        let list = |(row, mass): (usize, &[f32])| {
            let kept = rule.choose(&mass[..lens[row / heads]]).into_iter().map(|key| key as f32);
            kept.chain(std::iter::repeat(-1.0)).take(rule.keep)
        };
        let judge = |[kept, kept_lens]: [Host; 2]| {
            require_equal("kept", &kept, &mass.values.chunks(keys).enumerate().flat_map(list).collect::<Vec<_>>())?;
            require_equal("kept_lens", &kept_lens, &lens.map(|len| len.min(rule.keep) as f32))
        };
        got.and_then(|got| got.map_or(Ok(()), judge)).with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Bad {
    Key(f32),
    Page(f32),
}

fn compact<D: Device>(runner: &Runner<D>) -> Result<()> {
    let (batch, heads, keep, room, rng) = (2, 2, 70, 96, &mut Rng::with_seed(14));
    // Pages of `room` keys need no table, and values of dim 0 make a latent cache.
    let cases = [
        (Bf16, [128, 64], 16, None),
        (E4M3, [144, 0], 1, None),
        (F32, [7, 3], room, None),
        (F16, [8, 8], 3, Some(Bad::Key(4.0))),
        (F16, [8, 8], 3, Some(Bad::Key(room as f32))),
        (F16, [8, 8], 3, Some(Bad::Key(-2.0))),
        (F16, [8, 8], 48, Some(Bad::Page(4.0))),
        (F16, [8, 8], 48, Some(Bad::Page(-1.0))),
        (F16, [8, 8], 48, Some(Bad::Page(HUGE))),
    ];
    for case @ (dtype, dims, page_size, bad) in cases {
        let (width, pages) = (room / page_size, batch * room / page_size);
        let mut table = if width > 1 { distinct(pages, pages, rng) } else { vec![0.0, 1.0] };
        let lists = (0..batch * heads).flat_map(|row| {
            let mut list = distinct(keep - 9 * row, room, rng);
            list.sort_by(f32::total_cmp);
            list.into_iter().chain(std::iter::repeat(-1.0)).take(keep)
        });
        let mut kept = Host { dtype: I32, shape: vec![batch, heads, keep], values: lists.collect() };
        let fault = bad.map(|bad| match bad {
            Bad::Key(key) => {
                kept.values[keep + 5] = key;
                Fault { element: "kept[0, 1, 5] is", bit: BAD_INDEX }
            }
            Bad::Page(page) => {
                table[3] = page;
                Fault { element: "page_table[1, 1] is", bit: BAD_PAGE }
            }
        });
        let caches = dims.map(|dim| Host::normal(dtype, &[pages, page_size, heads, dim], 1.0, rng));
        let (lists, entries) =
            (runner.store(&kept)?, runner.store(&Host::from_fn(I64, &[batch, width], |at| table[at]))?);
        let outputs = all(caches.each_ref().map(|cache| Stored::new(runner.device(), cache, Strides::Gapped)))?;
        let got = runner.run(outputs, fault, &|[k, v], launch| {
            let kept = lists.view(0)?.typed()?;
            let step = if dims[1] == 0 { Compact::latent(k, kept) } else { Compact::new(k, v, kept) };
            launch.run(if width > 1 { step.page_table(entries.view(0)?) } else { step })
        });
        let row_of = |list: usize, key: usize| {
            let page = table[list / heads * width + key / page_size];
            (0.0..pages as f32)
                .contains(&page)
                .then(|| (page as usize * page_size + key % page_size) * heads + list % heads)
        };
        let judge = |(got, before): (Host, &Host)| {
            let (mut after, dim) = (before.values.clone(), before.dim());
            for (at, &from) in
                kept.values.iter().enumerate().filter(|(at, from)| ((at % keep) as f32..room as f32).contains(from))
            {
                if let Some((from, to)) = row_of(at / keep, from as usize).zip(row_of(at / keep, at % keep)) {
                    after[to * dim..][..dim].copy_from_slice(&before.values[from * dim..][..dim]);
                }
            }
            require_equal("the cache", &got, &after)
        };
        got.and_then(|got| got.into_iter().flatten().zip(&caches).try_for_each(judge))
            .with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}
