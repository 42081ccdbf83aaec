//! The forward pass, a query at a time.

use attn_spec::ir::Value;
use attn_spec::limits::MAX_HEAD_DIM;
use attn_spec::{DType, PvAccum};

use super::quantised::Rounded;
use super::{Group, Query, add_scaled, weight};
use crate::cpu::job::{row_address, write};
use crate::cpu::loops::TILE_KEYS;

/// # Safety
/// The group's outputs must be no other thread's to write.
pub unsafe fn attend(group: &Group<'_>, scratch: &mut [Value]) {
    // SAFETY: this function's own conditions.
    unsafe {
        let mass =
            group.job.key_mass(group.batch, group.kv_head, 0..group.job.problem.shape.kv_len).unwrap_or_default();
        let mut rounded = group.job.problem.key.quant.map(|quant| Rounded::new(group, quant));
        mass.fill(0.0);
        group.queries().for_each(|query| attend_one(query, rounded.as_mut(), mass, scratch));
    }
}

unsafe fn attend_one(query: Query<'_>, mut rounded: Option<&mut Rounded<'_>>, mass: &mut [f32], scratch: &mut [Value]) {
    let (Group { job, batch, cache, sequence, .. }, head, row) = (query.group, query.head, query.row());
    let (shape, call) = (&job.problem.shape, job.call);
    rounded.iter_mut().for_each(|rounded| rounded.take_query(query));
    let rounded = rounded.as_deref();
    let mut score = |key| {
        let logit = query.logit(key, || rounded.map_or_else(|| query.dot(key), |rounded| rounded.dot(key)), scratch);
        query.score(key, logit, scratch)
    };
    let sink = job.sink(head);
    let max = query.keys().map(&mut score).fold(sink, f32::max);
    let in_tiles = job.problem.key.quant.is_some_and(|quant| quant.pv_accum == PvAccum::TwoLevel);
    let (mut sum, mut earlier, mut totals) = (weight(sink, max), [0.0; MAX_HEAD_DIM], [0.0; MAX_HEAD_DIM]);
    let totals = &mut totals[..shape.v_dim];
    for key in query.keys() {
        if in_tiles && key % TILE_KEYS == 0 {
            add_scaled(&mut earlier, 1.0, totals.iter_mut().map(std::mem::take));
        }
        let weight = weight(score(key), max);
        sum += weight;
        match rounded {
            _ if weight == 0.0 => {}
            Some(rounded) => rounded.add_value(totals, weight, key),
            None => add_scaled(totals, weight * query.kept(key) * cache.scales[1], cache.value(key)),
        }
    }
    add_scaled(totals, 1.0, earlier.into_iter());
    let normalised = |value: f32| if sum == 0.0 { 0.0 } else { value / sum };
    if job.problem.key_mass.is_some_and(|last| query.q_idx + last >= sequence.q_len) {
        query.keys().for_each(|key| mass[key] += normalised(weight(score(key), max)));
    }
    // SAFETY: these are the query's own rows of the outputs, with `v_dim` and `shape.kv_len` elements.
    unsafe {
        let out = query.address(&call.out);
        totals.iter().enumerate().for_each(|(at, &total)| write(shape.dtype, out, at, normalised(total)));
        job.write_lse(*batch, head, row, max + sum.ln());
        let Some(probs) = &call.probs else { return };
        for key in 0..shape.kv_len {
            let value = if cache.live.contains(&key) { normalised(weight(score(key), max)) } else { 0.0 };
            write(DType::F32, row_address(probs, DType::F32, *batch, head, row), key, value);
        }
    }
}
