//! The choice of the keys to keep, and their move.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use attn_spec::steps::{Compact, SelectKeys};

use super::rows::{integer, page_of, set_integer, slice, slice_mut};
use super::{Team, share};

pub unsafe fn select_keys(step: &SelectKeys, team: Team) {
    let [heads, keys, keep, recent] =
        [step.heads, step.mass.dim, step.kept.dim, step.recent].map(|count| count as usize);
    share(team, step.batch as usize * heads, keys * (2 * step.reach as usize + 1), |task| {
        let (sequence, head) = (task / heads, task % heads);
        let len = integer(&step.kv_lens, sequence, 0).map_or(keys, |len| len as usize);
        let mut chosen: Vec<usize> = (0..len).collect();
        if len > keep {
            let (older, wanted) = (len - recent, keep - recent);
            let scores = pool(step, slice(step.mass.at(sequence, 0, head), older));
            chosen[..older].select_nth_unstable_by(wanted, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            chosen[..wanted].sort_unstable();
            chosen.drain(wanted..older);
        }
        for (at, key) in slice_mut(step.kept.at(sequence, 0, head), keep).iter_mut().enumerate() {
            *key = chosen.get(at).map_or(-1, |&key| key as i32);
        }
        if head == 0 {
            set_integer(&step.kept_lens, sequence, chosen.len() as i64);
        }
    });
}

fn pool(step: &SelectKeys, mass: &[f32]) -> Vec<f32> {
    let (reach, join): (_, fn(f32, f32) -> f32) =
        (step.reach as usize, if step.average != 0 { |a, b| a + b } else { f32::max });
    let near = |key: usize| &mass[key.saturating_sub(reach)..mass.len().min(key + reach + 1)];
    (0..mass.len()).map(|key| near(key).iter().copied().filter(|&mass| mass > 0.0).fold(0.0, join)).collect()
}

/// Threads take whole heads, so that sequences which share a page don't race.
pub unsafe fn compact(step: &Compact, team: Team) {
    let [batch, keep, page_size] = [step.batch, step.kept.dim, step.page_size].map(|count| count as usize);
    share(team, step.heads as usize, batch * keep * step.k.dim as usize, |head| {
        for (sequence, cache) in (0..batch).flat_map(|sequence| [(sequence, &step.k), (sequence, &step.v)]) {
            let kept = slice::<i32>(step.kept.at(sequence, 0, head), if cache.is_given() { keep } else { 0 });
            let row = |key| cache.at(page_of(&step.page_table, sequence, key, page_size), key % page_size, head);
            for (to, &from) in kept.iter().enumerate().filter(|(_, from)| **from >= 0) {
                let (from, to) =
                    (with_exposed_provenance::<u8>(row(from as usize)), with_exposed_provenance_mut(row(to)));
                std::ptr::copy(from, to, cache.dim as usize * cache.dtype().size());
            }
        }
    });
}
