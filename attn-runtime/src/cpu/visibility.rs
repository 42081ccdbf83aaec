//! Which keys some rows must visit, and whether the mask has to be evaluated there.

use std::ops::Range;
use std::sync::atomic::AtomicU8;

use attn_spec::ir::{Expr, TileRule, Var};

use super::Isa;
use super::block::{Block, partition_point};
use super::block_map::{BlockMap, Mapped, Seen};
use super::job::Job;
use super::loops::KEY_STEP;
use super::scratch::{Evaluation, Needs};
use super::stage::{ScoreRow, Site};
use crate::shape::Shape;

/// A mask's [`TileRule`], prepared for runs.
#[derive(Debug)]
pub struct Rule {
    possibly: Expr,
    always: Expr,
    by_head: bool,
    mapped: Option<Mapped>,
}

impl Rule {
    pub fn new(mask: &Expr) -> Self {
        let TileRule { possibly, always, mapped, .. } = TileRule::new(mask);
        let by_head = possibly.reads(Var::Head) || always.reads(Var::Head);
        Self { possibly, always, by_head, mapped: mapped.map(Mapped::new) }
    }

    pub fn needs(&self, shape: &Shape) -> Needs {
        Needs {
            values: self.possibly.nodes().len().max(self.always.nodes().len()),
            registers: self.mapped.as_ref().map_or(0, |mapped| mapped.evaluator.registers()),
            map_cells: self.mapped.as_ref().map_or(0, |mapped| mapped.capacity(shape)),
        }
    }
}

/// Keys to visit, and what is still to check for some rows.
#[derive(Clone, Debug)]
pub struct Span {
    pub keys: Range<usize>,
    /// Whether the part of the mask that intervals bound might hide one.
    bounded: bool,
    /// Whether the mapped part might.
    mapped: bool,
}

impl Span {
    pub fn is_masked(&self) -> bool {
        self.bounded || self.mapped
    }

    /// Some of the keys.
    pub fn part(&self, keys: Range<usize>) -> Self {
        Self { keys, ..*self }
    }
}

/// One run's view of the mask.
pub struct Visibility<'a> {
    job: &'a Job<'a>,
    rule: Option<&'a Rule>,
    map: Option<BlockMap<'a>>,
}

impl<'a> Visibility<'a> {
    /// # Safety
    /// The machine must have `isa`, and `cells` be as many as the rule [needs](Rule::needs).
    pub unsafe fn new(isa: Isa, job: &'a Job<'a>, rule: Option<&'a Rule>, cells: &'a mut [AtomicU8]) -> Self {
        let mapped = rule.and_then(|rule| rule.mapped.as_ref());
        // SAFETY: this function's own conditions.
        Self { job, rule, map: mapped.map(|mapped| unsafe { BlockMap::new(isa, job, mapped, cells) }) }
    }

    /// A block's keys, without those at the ends that intervals show to be hidden. In a sparse call, which has no
    /// rule, they are the places on its query's list.
    pub fn of_block(&self, block: &Block, scratch: &mut Evaluation<'_>) -> Span {
        let (problem, live) = (self.job.problem, block.sequence.live_keys(self.job.problem));
        let keys = match block.listed {
            _ if live.is_empty() => 0..0,
            Some(places) => 0..places,
            None => live.start - live.start % KEY_STEP..live.end,
        };
        self.bound(block, &Span { keys, bounded: problem.program.mask.is_some(), mapped: self.map.is_some() }, scratch)
    }

    /// What is left of `span` for some of its rows, unless that is nothing.
    pub fn narrow(&self, block: &Block, span: &Span, scratch: &mut Evaluation<'_>) -> Option<Span> {
        let span = Some(self.bound(block, span, scratch)).filter(|span| !span.keys.is_empty())?;
        let Some(map) = self.map.as_ref().filter(|_| span.mapped) else { return Some(span) };
        let seen = map.look(block, &span.keys, scratch.registers);
        (seen != Seen::HIDDEN).then_some(Span { mapped: seen != Seen::VISIBLE, ..span })
    }

    /// Applies the intervals. `span` starts at a multiple of [`KEY_STEP`], and so does the result.
    fn bound(&self, block: &Block, span: &Span, scratch: &mut Evaluation<'_>) -> Span {
        let Some(rule) = self.rule.filter(|_| span.bounded && !span.keys.is_empty()) else { return span.clone() };
        let (Range { start, end }, queries) = (span.keys.clone(), block.queries());
        let heads = block.heads().take(if rule.by_head { block.group } else { 1 });
        let mut any_head_gives = |answer: bool, expr: &Expr, keys: Range<usize>| {
            heads.clone().any(|head| {
                let row = ScoreRow::new(self.job, block.batch, &block.sequence, [head, queries.start, keys.start]);
                let site = Site { row, score: 0.0, queries: queries.len(), keys: keys.len() };
                expr.evaluate(&site, scratch.values).is_true() == answer
            })
        };
        if !any_head_gives(false, &rule.always, start..end) {
            return Span { bounded: false, ..span.clone() };
        }
        let mut is_hidden = |keys| !any_head_gives(true, &rule.possibly, keys);
        if is_hidden(start..end) {
            return span.part(start..start);
        }
        let steps = (end - start).div_ceil(KEY_STEP);
        let edge = |step: usize| end.min(start + step * KEY_STEP);
        let before = partition_point(1..steps, |count| is_hidden(start..edge(count))) - 1;
        let after = partition_point(1..steps - before, |count| is_hidden(edge(steps - count)..end)) - 1;
        span.part(edge(before)..edge(steps - after))
    }
}
