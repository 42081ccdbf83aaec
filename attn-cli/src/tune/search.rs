//! The search for a kernel's fastest schedules.
//!
//! There are thousands, and each takes seconds to compile. So the first batch has one for each likely tile, and
//! each later batch has those that differ in one setting from the fastest so far.

use std::collections::HashMap;

use anyhow::Result;
use attn_codegen::cuda::schedule::{Class, Schedule, Space};

use super::moves::{Frontier, Move, Setting};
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

    /// Those that are also sound in the other 16-bit type, which will share their entries.
    fn vet_other_type(&mut self, schedules: &[Schedule]) -> Vec<Schedule>;

    /// On each of the class's calls. The default comes first.
    fn time(&mut self, class: Class, schedules: &[Schedule], effort: Effort) -> Result<Vec<Timings>>;
}

pub struct Outcome {
    pub legal: usize,
    pub tried: usize,
    /// For each class, the schedule that beats the default and its speed-up, if one does.
    pub winners: Vec<(Class, Option<(Schedule, f64)>)>,
}

/// What the first timings have shown for one class. Gains are logarithms of speed-ups.
struct Standing {
    class: Class,
    /// From the fastest on, with the default among them.
    rank: Vec<(Schedule, f64)>,
    /// What the latest move to each setting gained.
    gains: HashMap<Setting, f64>,
}

impl Standing {
    fn record(&mut self, field: &[Schedule], timings: &[Timings], moves: &[Move]) {
        self.rank.extend((1..field.len()).map(|at| (field[at], Gain::of(timings, at).typical)));
        self.rank.sort_by(|a, b| b.1.total_cmp(&a.1));
        let gain = |schedule| self.rank.iter().find(|it| it.0 == schedule).map(|it| it.1);
        for step in moves {
            match gain(step.base).zip(gain(step.result)) {
                Some((before, after)) => {
                    self.gains.insert(step.to, after - before);
                    self.gains.entry(step.from).or_insert(before - after);
                }
                // It was dropped, and the setting may well be why.
                None => _ = self.gains.entry(step.to).or_insert(HOPELESS),
            }
        }
    }
}

/// Tries at most `budget` schedules beside the default, starting with `seeds`.
pub fn search(space: &Space, seeds: &[Schedule], budget: usize, bench: &mut impl Bench) -> Result<Outcome> {
    let standing = |&class| Standing { class, rank: vec![(space.default, 0.0)], gains: HashMap::new() };
    let mut standings: Vec<_> = Class::all(space.family).iter().map(standing).collect();
    let (mut frontier, mut tried) = (Frontier::new(space), 0);
    let budget = budget.min(frontier.legal() - 1);
    let openings = seeds.iter().copied().chain(frontier.openings());
    let mut batch: Vec<_> = openings.filter(|&schedule| frontier.take(schedule)).take(budget).collect();
    while tried < budget {
        let moves = fill(&mut batch, BATCH.min(budget - tried), &standings, &mut frontier);
        tried += batch.len();
        let field = [vec![space.default], bench.vet(&std::mem::take(&mut batch))?].concat();
        for standing in &mut standings {
            standing.record(&field, &bench.time(standing.class, &field, Effort::Glance)?, &moves);
        }
    }
    let mut podiums = standings.iter().map(|it| run_final(space, it, bench)).collect::<Result<Vec<_>>>()?;
    loop {
        let firsts: Vec<_> = podiums.iter().filter_map(|podium| Some(podium.first()?.0)).collect();
        let sound = bench.vet_other_type(&firsts);
        if sound == firsts {
            break;
        }
        podiums.iter_mut().for_each(|podium| podium.retain(|(it, _)| sound.contains(it) || !firsts.contains(it)));
    }
    let winners = standings.iter().zip(podiums).map(|(it, podium)| (it.class, podium.first().copied())).collect();
    Ok(Outcome { legal: frontier.legal(), tried, winners })
}

/// The classes take turns to add a move from their fastest schedule. There must be enough untried ones.
fn fill(batch: &mut Vec<Schedule>, size: usize, standings: &[Standing], frontier: &mut Frontier<'_>) -> Vec<Move> {
    let mut queues: Vec<_> = standings.iter().map(|it| frontier.moves(it.rank[0].0, &it.gains).into_iter()).collect();
    let mut made = Vec::new();
    for class in (0..standings.len()).cycle().take(size.saturating_sub(batch.len())) {
        let step = queues[class].find(|step| frontier.take(step.result));
        let nearest = || frontier.nearest_untried(standings[class].rank[0].0).filter(|&it| frontier.take(it));
        batch.extend(step.as_ref().map(|step| step.result).or_else(nearest));
        made.extend(step);
    }
    made
}

/// The schedules that clearly beat the default, from the fastest on, with their speed-ups.
///
/// The first look chose the finalists, and so flatters them. Only fresh timings decide.
fn run_final(space: &Space, standing: &Standing, bench: &mut impl Bench) -> Result<Vec<(Schedule, f64)>> {
    let hopeful = standing.rank.iter().filter(|&&(schedule, gain)| schedule != space.default && gain > HOPELESS);
    let field: Vec<_> = [space.default].into_iter().chain(hopeful.take(FINALISTS).map(|it| it.0)).collect();
    let timings = if field.len() > 1 { bench.time(standing.class, &field, Effort::Final)? } else { Vec::new() };
    let gains = (1..field.len()).map(|at| (field[at], Gain::of(&timings, at)));
    let mut clear: Vec<_> =
        gains.filter(|it| it.1.is_clear(space.family.is_packed())).map(|(it, gain)| (it, gain.typical.exp())).collect();
    clear.sort_by(|a, b| b.1.total_cmp(&a.1));
    Ok(clear)
}

#[cfg(test)]
mod tests {
    use attn_codegen::cuda::Pipeline;
    use attn_spec::cuda::{Family, SHARED_SM90};
    use attn_spec::{DType, Key, Variant};

    use super::super::moves::tile;
    use super::*;

    /// A GPU whose times are a function of the schedule.
    struct Model<F> {
        time: F,
        is_sound: fn(&Schedule) -> bool,
        is_sound_in_both_types: fn(&Schedule) -> bool,
        vetted: Vec<Schedule>,
    }

    impl<F: Fn(Class, &Schedule) -> f64> Bench for Model<F> {
        fn vet(&mut self, schedules: &[Schedule]) -> Result<Vec<Schedule>> {
            self.vetted.extend(schedules);
            Ok(schedules.iter().copied().filter(self.is_sound).collect())
        }

        fn vet_other_type(&mut self, schedules: &[Schedule]) -> Vec<Schedule> {
            schedules.iter().copied().filter(self.is_sound_in_both_types).collect()
        }

        fn time(&mut self, class: Class, schedules: &[Schedule], _: Effort) -> Result<Vec<Timings>> {
            assert!(schedules.iter().all(self.is_sound), "an unsound schedule is never run again");
            Ok(vec![schedules.iter().map(|schedule| vec![(self.time)(class, schedule); 4]).collect(); 2])
        }
    }

    fn model<F: Fn(Class, &Schedule) -> f64>(time: F) -> Model<F> {
        Model { time, is_sound: |_| true, is_sound_in_both_types: |_| true, vetted: Vec::new() }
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
        let outcome = search(&space(Family::Hopper), &[], 48, &mut bench).unwrap();
        let [Some(short), None, Some(long)] = chosen(&outcome)[..] else { panic!("{:?}", chosen(&outcome)) };
        assert!(tile(&short) == (128, 64) && tile(&long) == (128, 160) && runs_freely(&long));
        assert!((outcome.winners[2].1.unwrap().1 - 1.25).abs() < 1e-9);
        assert!(outcome.tried == 48 && bench.vetted.len() == 48 && outcome.legal > 1000);
    }

    #[test]
    fn moves_that_gain_apart_are_tried_together() {
        let factor = |is_good: bool| if is_good { 0.9 } else { 1.0 };
        let mut bench = model(|_, it| factor(it.workers == Some(12)) * factor(it.least_blocks == Some(8)));
        let outcome = search(&space(Family::Decode), &[], BATCH + 1, &mut bench).unwrap();
        assert!(
            chosen(&outcome).iter().all(|it| (it.unwrap().workers, it.unwrap().least_blocks) == (Some(12), Some(8)))
        );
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
        let mut bench = Model { is_sound_in_both_types: |it| it.tiling.keys < 128, ..model(time) };
        let outcome = search(&space, &[], 100, &mut bench).unwrap();
        assert!(chosen(&outcome).iter().all(|it| it.unwrap().tiling.keys == 96));
        let mut bench = Model { is_sound_in_both_types: |_| false, ..model(time) };
        assert_eq!(chosen(&search(&space, &[], 100, &mut bench).unwrap()), [None; 3]);
    }
}
