//! The arithmetic of 8-bit attention, with every code kept as an `f32`.

use std::cell::Cell;

use attn_spec::Quant;
use attn_spec::limits::MAX_HEAD_DIM;

use super::{Group, Query, add_scaled, dot};
use crate::cpu::quant::groups::{Groups, MOST_GROUPS};
use crate::cpu::quant::rounding::{Precision, int8_scale, magnitude, value_scale, weight_boost};

/// A group's keys and values and one of its queries, rounded as they are read.
pub struct Rounded<'a> {
    group: &'a Group<'a>,
    quant: Quant,
    mean: [f32; MAX_HEAD_DIM],
    value_scales: [f32; MAX_HEAD_DIM],
    codes: [f32; MAX_HEAD_DIM],
    query_scale: f32,
    /// The query times the mean, which every product lacks.
    offset: f32,
    /// The span of keys that was last asked for, and its scales.
    key_scales: Cell<Option<(usize, [f32; MOST_GROUPS])>>,
}

impl<'a> Rounded<'a> {
    pub fn new(group: &'a Group<'a>, quant: Quant) -> Self {
        let (mut mean, mut largest) = ([0.0; MAX_HEAD_DIM], [0f32; MAX_HEAD_DIM]);
        let own = || group.cache.live.clone().filter(|&key| !group.job.is_padding(group.batch, key));
        let share = (own().count() as f32).recip();
        for key in own() {
            if group.job.problem.smooth_k {
                add_scaled(&mut mean, share, group.cache.key(key).map(|value| magnitude(value).copysign(value)));
            }
            largest.iter_mut().zip(group.cache.value(key)).for_each(|(most, value)| *most = most.max(magnitude(value)));
        }
        let value_scales = largest.map(|largest| value_scale(quant.pv_dtype, largest));
        Self { group, quant, mean, value_scales, codes: mean, query_scale: 0.0, offset: 0.0, key_scales: None.into() }
    }

    pub fn take_query(&mut self, query: Query<'_>) {
        let groups = Groups::of_queries(self.quant.qk);
        let span = groups.span_of(query.q_idx, &(0..self.group.sequence.q_len));
        let fellows = span.filter(|&q_idx| groups.group(q_idx) == groups.group(query.q_idx));
        let scale = scale_of(fellows.flat_map(|q_idx| Query { q_idx, ..query }.channels()));
        self.codes.iter_mut().zip(query.channels()).for_each(|(to, value)| *to = code(value, scale));
        (self.query_scale, self.offset) = (scale, dot(query.channels(), self.mean.iter().copied()));
    }

    /// The query's product with a key, before the scale.
    pub fn dot(&self, key: usize) -> f32 {
        let scale = self.key_scale(key);
        let product = dot(self.codes.iter().copied(), self.smoothed(key).map(|value| code(value, scale)));
        product * self.query_scale * scale + self.offset
    }

    pub fn add_value(&self, totals: &mut [f32], weight: f32, key: usize) {
        let (precision, boost) = (Precision::of(self.quant.pv_dtype), weight_boost(self.quant.pv_dtype));
        let values = self.group.cache.value(key).zip(&self.value_scales);
        let values = values.map(|(value, scale)| precision.round(value * scale.recip()) * scale);
        add_scaled(totals, precision.round(weight * boost) / boost, values);
    }

    fn smoothed(&self, key: usize) -> impl Iterator<Item = f32> {
        self.group.cache.key(key).zip(&self.mean).map(|(value, mean)| value - mean)
    }

    fn key_scale(&self, key: usize) -> f32 {
        let (groups, Group { job, batch, cache, .. }) = (Groups::of_keys(self.quant.qk), self.group);
        let span = groups.span_of(key, &cache.live);
        let known = self.key_scales.get().filter(|&(start, _)| start == span.start).unwrap_or_else(|| {
            let members = |group| span.clone().filter(move |&key| groups.group(key) == group);
            let own = |group| members(group).filter(|&key| !job.is_padding(*batch, key));
            (span.start, std::array::from_fn(|group| scale_of(own(group).flat_map(|key| self.smoothed(key)))))
        });
        self.key_scales.set(Some(known));
        known.1[groups.group(key)]
    }
}

fn scale_of(values: impl Iterator<Item = f32>) -> f32 {
    int8_scale(values.map(magnitude).fold(0.0, f32::max))
}

fn code(value: f32, scale: f32) -> f32 {
    (value * scale.recip()).round_ties_even()
}
