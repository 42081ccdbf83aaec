//! Which schedules are tried, and in what order.
//!
//! There are thousands, and each takes seconds to compile. So the first batch has one for each tile, and each later
//! batch has those that differ least from the fastest so far.

use anyhow::Result;
use attn_codegen::cuda::schedule::{Class, Schedule, Space};
use attn_codegen::cuda::{Pipeline, Tiling};

use super::verdict::{Gain, Timings};

const BATCH: usize = 16;
const FINALISTS: usize = 3;
/// A schedule that the first look finds this much slower than the default is not timed again.
const HOPELESS: f64 = -0.005;

/// How carefully to time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Glance,
    Final,
}

/// What builds and runs schedules.
pub trait Bench {
    /// Those that compile without spilling, end, and give the right result.
    fn vet(&mut self, schedules: &[Schedule]) -> Result<Vec<Schedule>>;

    /// Whether a vetted schedule is also sound for the other 16-bit type, which will share its entry.
    fn vet_other_type(&mut self, schedule: Schedule) -> Result<bool>;

    /// On each of the class's calls. The default comes first.
    fn time(&mut self, class: Class, schedules: &[Schedule], effort: Effort) -> Result<Vec<Timings>>;
}

pub struct Outcome {
    pub legal: usize,
    pub tried: usize,
    /// For each class, the schedule that beats the default and its speed-up, if one does.
    pub winners: Vec<(Class, Option<(Schedule, f64)>)>,
}

/// Tries at most `budget` schedules beside the default, starting with `seeds`.
pub fn search(space: &Space, seeds: &[Schedule], budget: usize, bench: &mut impl Bench) -> Result<Outcome> {
    let (mut untried, classes) = (Untried::new(space), Class::all(space.family));
    let legal = untried.schedules.len() + 1;
    // For each class, from the fastest on, with the logarithm of the speed-up.
    let mut ranks = vec![vec![(space.default, 0.0)]; classes.len()];
    let (mut tried, mut next) = (0, untried.openings(seeds, budget));
    while tried < budget && (!next.is_empty() || !untried.schedules.is_empty()) {
        let mut leaders = ranks.iter().map(|rank| rank[0].0).cycle();
        let wanted = BATCH.min(budget - tried).saturating_sub(next.len());
        next.extend((0..wanted).map_while(|_| untried.take_nearest(leaders.next()?, |_| true)));
        tried += next.len();
        let field = [vec![space.default], bench.vet(&std::mem::take(&mut next))?].concat();
        for (&class, rank) in classes.iter().zip(&mut ranks).filter(|_| field.len() > 1) {
            let timings = bench.time(class, &field, Effort::Glance)?;
            rank.extend((1..field.len()).map(|at| (field[at], Gain::of(&timings, at).typical)));
            rank.sort_by(|a, b| b.1.total_cmp(&a.1));
        }
    }
    let decide = |(&class, rank): (&Class, &Vec<_>)| Ok((class, run_final(space, class, rank, bench)?));
    Ok(Outcome { legal, tried, winners: classes.iter().zip(&ranks).map(decide).collect::<Result<_>>()? })
}

/// The first look chose the finalists, and so flatters them. Only fresh timings decide.
fn run_final(
    space: &Space,
    class: Class,
    rank: &[(Schedule, f64)],
    bench: &mut impl Bench,
) -> Result<Option<(Schedule, f64)>> {
    let hopeful = rank.iter().filter(|&&(schedule, gain)| schedule != space.default && gain > HOPELESS);
    let field: Vec<_> = [space.default].into_iter().chain(hopeful.take(FINALISTS).map(|it| it.0)).collect();
    let timings = if field.len() > 1 { bench.time(class, &field, Effort::Final)? } else { Vec::new() };
    let mut gains: Vec<_> = (1..field.len()).map(|at| (field[at], Gain::of(&timings, at))).collect();
    gains.sort_by(|a, b| b.1.typical.total_cmp(&a.1.typical));
    for (schedule, gain) in gains {
        if gain.is_clear() && bench.vet_other_type(schedule)? {
            return Ok(Some((schedule, gain.typical.exp())));
        }
    }
    Ok(None)
}

struct Untried<'a> {
    space: &'a Space,
    /// Each with its numbers.
    schedules: Vec<(Schedule, Vec<u32>)>,
}

impl<'a> Untried<'a> {
    fn new(space: &'a Space) -> Self {
        let others = space.all().into_iter().filter(|schedule| *schedule != space.default);
        Self { space, schedules: others.map(|schedule| (schedule, space.numbers(schedule))).collect() }
    }

    /// The seeds, and then for each other tile the schedule that is most like the default.
    fn openings(&mut self, seeds: &[Schedule], budget: usize) -> Vec<Schedule> {
        let default = self.space.default;
        let mut openings: Vec<_> = seeds.iter().filter_map(|seed| self.take_nearest(*seed, |it| it == seed)).collect();
        let mut tiles = vec![tile(&default)];
        while openings.len() < budget {
            let others = self.schedules.iter().map(|(schedule, _)| tile(schedule)).filter(|it| !tiles.contains(it));
            let Some(next) = others.min_by_key(|&(rows, keys)| (rows * keys).abs_diff(tiles[0].0 * tiles[0].1)) else {
                break;
            };
            tiles.push(next);
            openings.extend(self.take_nearest(with_tile(default, next), |it| tile(it) == next));
        }
        openings.truncate(budget);
        openings
    }

    fn take_nearest(&mut self, target: Schedule, admits: impl Fn(&Schedule) -> bool) -> Option<Schedule> {
        let numbers = self.space.numbers(target);
        // The openings have covered the tiles, so another tile counts as far.
        let distance = |(schedule, its): &(Schedule, Vec<u32>)| {
            let apart = |(&a, &b): (&u32, &u32)| if a == b { 0 } else { 100 + 50 * a.abs_diff(b) / a.max(b) };
            its.iter().zip(&numbers).map(apart).sum::<u32>() + if tile(schedule) == tile(&target) { 0 } else { 150 }
        };
        let admitted = self.schedules.iter().enumerate().filter(|(_, (schedule, _))| admits(schedule));
        let (at, _) = admitted.min_by_key(|(_, it)| distance(it))?;
        Some(self.schedules.remove(at).0)
    }
}

fn tile(schedule: &Schedule) -> (u32, u32) {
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

#[cfg(test)]
mod tests {
    use attn_spec::cuda::{Family, SHARED_SM90};
    use attn_spec::{DType, Key, Variant};

    use super::*;

    /// A GPU whose times are a function of the schedule.
    struct Model<F> {
        time: F,
        is_sound: fn(&Schedule) -> bool,
        is_sound_in_both_types: bool,
        vetted: Vec<Schedule>,
    }

    impl<F: Fn(Class, &Schedule) -> f64> Bench for Model<F> {
        fn vet(&mut self, schedules: &[Schedule]) -> Result<Vec<Schedule>> {
            self.vetted.extend(schedules);
            Ok(schedules.iter().copied().filter(self.is_sound).collect())
        }

        fn vet_other_type(&mut self, _: Schedule) -> Result<bool> {
            Ok(self.is_sound_in_both_types)
        }

        fn time(&mut self, class: Class, schedules: &[Schedule], _: Effort) -> Result<Vec<Timings>> {
            assert!(schedules.iter().all(self.is_sound), "an unsound schedule is never run again");
            Ok(vec![schedules.iter().map(|schedule| vec![(self.time)(class, schedule); 4]).collect(); 2])
        }
    }

    fn model<F: Fn(Class, &Schedule) -> f64>(time: F) -> Model<F> {
        Model { time, is_sound: |_| true, is_sound_in_both_types: true, vetted: Vec::new() }
    }

    fn space(family: Family) -> Space {
        Space::new(&Key::new(DType::Bf16, 128, 128, Variant::default()), family, SHARED_SM90).unwrap()
    }

    fn chosen(outcome: &Outcome) -> Vec<Option<Schedule>> {
        outcome.winners.iter().map(|(_, winner)| winner.map(|it| it.0)).collect()
    }

    #[test]
    fn each_class_gets_its_own_tile_and_then_its_other_settings() {
        let runs_freely = |it: &Schedule| matches!(it.tiling.pipeline, Pipeline::Hopper(hopper) if !hopper.take_turns);
        let mut bench = model(|class, it| match (class, tile(it)) {
            (Class::Long, (128, 160)) if runs_freely(it) => 80.0,
            (Class::Long, (128, 160)) | (Class::Short, (128, 64)) => 90.0,
            _ => 100.0,
        });
        let outcome = search(&space(Family::Hopper), &[], 80, &mut bench).unwrap();
        let [Some(short), None, Some(long)] = chosen(&outcome)[..] else { panic!("{:?}", chosen(&outcome)) };
        assert!(tile(&short) == (128, 64) && tile(&long) == (128, 160) && runs_freely(&long));
        assert!((outcome.winners[2].1.unwrap().1 - 1.25).abs() < 1e-9);
        assert!(outcome.tried == 80 && bench.vetted.len() == 80 && outcome.legal > 1000);
    }

    #[test]
    fn a_large_budget_tries_each_schedule_once_and_a_seed_comes_first() {
        let (space, mut bench) = (space(Family::Decode), model(|_, _| 1.0));
        let (all, seed) = (space.all(), *space.all().last().unwrap());
        let outcome = search(&space, &[seed, seed, space.default], 10_000, &mut bench).unwrap();
        assert_eq!((outcome.tried, bench.vetted.len(), bench.vetted[0]), (all.len() - 1, all.len() - 1, seed));
        assert!(all[1..].iter().all(|schedule| bench.vetted.contains(schedule)));
        assert_eq!(chosen(&outcome), [None; 3]);
    }

    #[test]
    fn an_unsound_schedule_is_never_chosen_however_fast() {
        let space = space(Family::Ampere);
        let time = |_, it: &Schedule| 1.0 / f64::from(it.tiling.keys);
        let mut bench = Model { is_sound: |it| it.tiling.keys <= 64, ..model(time) };
        let outcome = search(&space, &[], 100, &mut bench).unwrap();
        assert!(chosen(&outcome).iter().all(|it| it.unwrap().tiling.keys == 64));
        let mut bench = Model { is_sound_in_both_types: false, ..model(time) };
        assert_eq!(chosen(&search(&space, &[], 100, &mut bench).unwrap()), [None; 3]);
    }
}
