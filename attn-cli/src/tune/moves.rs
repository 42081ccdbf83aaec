//! Which schedule to try next.

use std::collections::{BTreeMap, HashMap};

use attn_codegen::cuda::schedule::{Schedule, Space};
use attn_codegen::cuda::{Pipeline, Tiling};

/// Tiles that differ more in area from the default's are reached by moves, if at all.
const OPENING_TILES: usize = 9;
/// The most settings that a move may change, with those that make it legal.
const REACH: u32 = 3;
/// What a move to another tile is expected to gain. The openings have been there.
const TILE_PROMISE: f64 = -0.005;

/// A setting, by its position, and a value of it.
pub type Setting = (usize, u32);

/// The schedule that is most like `base` but for one setting.
pub struct Move {
    pub base: Schedule,
    pub from: Setting,
    pub to: Setting,
    pub result: Schedule,
}

/// The legal schedules, and which of them have been tried.
pub struct Frontier<'a> {
    space: &'a Space,
    points: Vec<Point>,
}

struct Point {
    schedule: Schedule,
    numbers: Vec<u32>,
    is_tried: bool,
}

impl<'a> Frontier<'a> {
    pub fn new(space: &'a Space) -> Self {
        let point =
            |schedule| Point { schedule, numbers: space.numbers(schedule), is_tried: schedule == space.default };
        Self { space, points: space.all().into_iter().map(point).collect() }
    }

    pub fn legal(&self) -> usize {
        self.points.len()
    }

    /// Marks a schedule as tried. False if it already was.
    pub fn take(&mut self, schedule: Schedule) -> bool {
        let point = self.points.iter_mut().find(|point| point.schedule == schedule);
        point.is_some_and(|point| !std::mem::replace(&mut point.is_tried, true))
    }

    /// For each of the tiles nearest the default's, the schedule that is most like the default.
    pub fn openings(&self) -> Vec<Schedule> {
        let default = self.space.default;
        let mut tiles: Vec<_> = self.points.iter().map(|point| tile(&point.schedule)).collect();
        let area = |(rows, keys): (u32, u32)| rows * keys;
        let usual = area(tile(&default));
        tiles.sort_unstable();
        tiles.dedup();
        tiles.sort_by_key(|&it| 1000 * area(it).max(usual) / area(it).min(usual));
        let opening = |next| self.nearest(with_tile(default, next), |point| tile(&point.schedule) == next);
        tiles.into_iter().filter(|&it| it != tile(&default)).take(OPENING_TILES).filter_map(opening).collect()
    }

    /// The untried moves from `base`: first those that gained elsewhere, then new ones, and last those that lost.
    pub fn moves(&self, base: Schedule, gains: &HashMap<Setting, f64>) -> Vec<Move> {
        let (numbers, mut nearest) = (self.space.numbers(base), BTreeMap::<Setting, (u32, &Point)>::new());
        for point in &self.points {
            let far = distance(&point.numbers, &numbers);
            let changes = point.numbers.iter().copied().enumerate().filter(|&(at, value)| value != numbers[at]);
            for setting in changes.take_while(|_| far < (REACH + 1) * STEP) {
                let best = nearest.entry(setting).or_insert((far, point));
                *best = if far < best.0 { (far, point) } else { *best };
            }
        }
        let rank = |(to, (_, point)): (&Setting, &(u32, &Point))| {
            let guess = if tile(&point.schedule) == tile(&base) { 0.0 } else { TILE_PROMISE };
            // Every setting gets a turn before any gets a second.
            let off = |value: u32| (value.abs_diff(numbers[to.0]), value);
            let turn = nearest.keys().filter(|other| other.0 == to.0 && off(other.1) < off(to.1)).count();
            let step = Move { base, from: (to.0, numbers[to.0]), to: *to, result: point.schedule };
            (gains.get(to).copied().unwrap_or(guess), turn, step)
        };
        let mut moves: Vec<_> = nearest.iter().filter(|(_, (_, point))| !point.is_tried).map(rank).collect();
        moves.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        moves.into_iter().map(|(.., step)| step).collect()
    }

    /// For when no move is left.
    pub fn nearest_untried(&self, target: Schedule) -> Option<Schedule> {
        self.nearest(target, |point| !point.is_tried)
    }

    fn nearest(&self, target: Schedule, admits: impl Fn(&Point) -> bool) -> Option<Schedule> {
        let (numbers, admitted) = (self.space.numbers(target), self.points.iter().filter(|point| admits(point)));
        admitted.min_by_key(|point| distance(&point.numbers, &numbers)).map(|point| point.schedule)
    }
}

/// The distance for each setting that differs. By how much it differs only breaks ties.
const STEP: u32 = 1000;

fn distance(one: &[u32], other: &[u32]) -> u32 {
    let apart = |(&a, &b): (&u32, &u32)| if a == b { 0 } else { STEP + 50 * a.abs_diff(b) / a.max(b) };
    one.iter().zip(other).map(apart).sum()
}

pub fn tile(schedule: &Schedule) -> (u32, u32) {
    (schedule.tiling.rows, schedule.tiling.keys)
}

/// With the overlap that usually suits the tile: a third consumer has its values almost at once.
fn with_tile(schedule: Schedule, (rows, keys): (u32, u32)) -> Schedule {
    let mut tiling = Tiling { rows, keys, ..schedule.tiling };
    if let Pipeline::Hopper(hopper) = &mut tiling.pipeline {
        hopper.early_keys = if rows > 128 { 16 } else { keys / 2 };
    }
    Schedule { tiling, ..schedule }
}
