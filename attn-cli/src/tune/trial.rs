//! Compiles a job's schedules, and has the worker run them.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use attn_codegen::cuda::schedule::{Class, Schedule, Space};
use attn_codegen::cuda::{Kernel, Tiling};
use attn_nvrtc::{Cache, Compiled, Compiler};
use attn_spec::Key;
use indicatif::ProgressBar;
use serde::de::DeserializeOwned;

use super::job::{Gpu, Job};
use super::link::Link;
use super::search::{Bench, Effort};
use super::shapes;
use super::verdict::{Gain, Timings};
use super::worker::Request;

/// What all jobs share.
pub struct Workshop<'a> {
    pub keys: &'a [Key],
    pub gpu: Gpu,
    pub compiler: &'a Compiler,
    /// The worker's.
    pub cache: Cache,
    /// One job at a time has the GPU, while the others compile.
    pub link: Mutex<Link>,
    pub patience: Duration,
    pub shrink: usize,
    pub verbose: bool,
    pub bar: ProgressBar,
}

impl Workshop<'_> {
    fn ask<T: DeserializeOwned>(&self, request: &Request, patience: Duration) -> Result<T> {
        self.link.lock().unwrap_or_else(PoisonError::into_inner).ask(request, patience)
    }

    fn compile(&self, Kernel { name, source, .. }: &Kernel) -> Result<Compiled> {
        let compiled = self.compiler.compile(name, source, &self.gpu.arch)?;
        self.cache.write([name, source, &self.gpu.arch], self.compiler.version(), &compiled.cubin)?;
        Ok(compiled)
    }

    /// To standard error, above the bar.
    pub fn remark(&self, line: &str) {
        self.bar.suspend(|| eprintln!("{line}"));
    }
}

/// How many schedules were dropped.
#[derive(Default)]
pub struct Dropped {
    pub spilling: usize,
    pub faulty: usize,
}

/// One job in both types.
pub struct Trial<'a> {
    own: Subject<'a>,
    other: Subject<'a>,
    pub dropped: Dropped,
}

/// A job in one type.
struct Subject<'a> {
    workshop: &'a Workshop<'a>,
    job: Job,
    space: Space,
    /// What each compiled kernel spills and whether its `wgmma` is serialised, or why it didn't compile.
    built: HashMap<Tiling, Result<(usize, bool), String>>,
    /// Whether each schedule that has been vetted is sound.
    verdicts: HashMap<Schedule, bool>,
}

impl<'a> Trial<'a> {
    pub fn new(workshop: &'a Workshop<'a>, job: Job) -> Result<Self> {
        let subject = |job: Job| {
            let space = job.space(workshop.keys, &workshop.gpu).map_err(Error::msg)?;
            anyhow::Ok(Subject { workshop, job, space, built: HashMap::new(), verdicts: HashMap::new() })
        };
        let (own, other) = (subject(job)?, subject(Job { other_type: true, ..job })?);
        Ok(Self { own, other, dropped: Dropped::default() })
    }
}

impl Subject<'_> {
    /// On all cores. The first call also builds the default kernel and the reference.
    fn build(&mut self, schedules: &[Schedule]) {
        let (space, workshop) = (&self.space, self.workshop);
        let reference = attn_codegen::cuda::tilings(&space.key).pop();
        let mut tilings: Vec<Tiling> = Vec::new();
        for tiling in [space.default].iter().chain(schedules).map(|it| it.tiling).chain(reference) {
            tilings.extend((!tilings.contains(&tiling) && !self.built.contains_key(&tiling)).then_some(tiling));
        }
        let build = |tiling| {
            let compiled = workshop.compile(&Kernel::new(&space.key, &tiling));
            compiled.map(|it| (it.spill_bytes, it.is_serialised())).map_err(|error| format!("{error:#}"))
        };
        // From outside the pool, tasks are served in order. So one job's batch ends, and goes to the GPU, while the
        // next job's compiles; a parallel iterator would end them all at once.
        let (sender, results) = mpsc::channel();
        rayon::in_place_scope(|scope| {
            let (sender, build) = (&sender, &build);
            tilings.into_iter().for_each(|tiling| scope.spawn(move |_| _ = sender.send((tiling, build(tiling)))));
        });
        self.built.extend(results.try_iter());
    }

    /// False if it spills more than the default, or has its `wgmma` serialised where the default hasn't.
    fn examine(&self, schedule: Schedule, larger: &[Class]) -> Result<bool> {
        let (space, workshop) = (&self.space, self.workshop);
        let built = |schedule: Schedule| self.built[&schedule.tiling].clone().map_err(Error::msg);
        let ((spilled, serialised), usual) = (built(schedule)?, built(space.default)?);
        if spilled > usual.0 || (serialised && !usual.1) {
            return Ok(false);
        }
        let sizes = shapes::checked(space, workshop.gpu.multiprocessors);
        // The largest come first, so that the worker's tensors seldom have to grow.
        let larger = larger.iter().rev().flat_map(|&class| shapes::timed(space, class, workshop.shrink)).collect();
        let request = Request::Check { job: self.job, schedule: space.settings(schedule).0, sizes, larger };
        workshop.ask(&request, workshop.patience).map(|()| true)
    }

    /// Reports a schedule that is wrong, hangs or doesn't compile.
    fn is_sound(&mut self, schedule: Schedule, larger: &[Class], dropped: &mut Dropped) -> bool {
        if let Some(&verdict) = self.verdicts.get(&schedule) {
            return verdict;
        }
        let (verdict, workshop) = (self.examine(schedule, larger), self.workshop);
        let name = format!("`{}` with {}", self.space.key, self.space.settings(schedule));
        match &verdict {
            Ok(false) if workshop.verbose => workshop.remark(&format!("{name} is short of registers")),
            Ok(_) => {}
            Err(error) => workshop.remark(&format!("warning: {name} is dropped, because {error:#}")),
        }
        dropped.spilling += usize::from(matches!(verdict, Ok(false)));
        dropped.faulty += usize::from(verdict.is_err());
        *self.verdicts.entry(schedule).or_insert(verdict.unwrap_or(false))
    }
}

impl Bench for Trial<'_> {
    fn vet(&mut self, schedules: &[Schedule]) -> Result<Vec<Schedule>> {
        let subject = &mut self.own;
        let (default, classes) = (subject.space.default, Class::all(subject.space.family));
        subject.build(schedules);
        if !subject.verdicts.contains_key(&default) {
            subject.examine(default, classes).context("the default schedule failed")?;
            subject.verdicts.insert(default, true);
        }
        let bar = &subject.workshop.bar;
        let checked = schedules.iter().copied().inspect(|_| bar.inc(1));
        Ok(checked.filter(|&schedule| subject.is_sound(schedule, classes, &mut self.dropped)).collect())
    }

    fn vet_other_type(&mut self, schedules: &[Schedule]) -> Vec<Schedule> {
        let is_legal =
            |&schedule: &Schedule| self.other.space.resolve(&self.own.space.settings(schedule)) == Ok(schedule);
        let mut sound: Vec<_> = schedules.iter().copied().filter(is_legal).collect();
        if !sound.is_empty() {
            self.other.build(&sound);
        }
        sound.retain(|&schedule| self.other.is_sound(schedule, &[], &mut self.dropped));
        sound
    }

    fn time(&mut self, class: Class, schedules: &[Schedule], effort: Effort) -> Result<Vec<Timings>> {
        let Subject { workshop, job, space, .. } = &self.own;
        // A turn of the final is long enough for a schedule's own power to show in the clock.
        let (rounds, turn_seconds) = if effort == Effort::Final { (8, 8e-3) } else { (4, 0.5e-3) };
        let time = |sizes| {
            let schedules = schedules.iter().map(|&schedule| space.settings(schedule).0).collect();
            workshop.ask(&Request::Time { job: *job, schedules, sizes, rounds, turn_seconds }, 10 * workshop.patience)
        };
        let timings: Result<Vec<Timings>> =
            shapes::timed(space, class, workshop.shrink).into_iter().map(time).collect();
        let timings = timings.with_context(|| format!("one of {} schedules failed while timed", schedules.len()))?;
        for (at, &schedule) in schedules.iter().enumerate().skip(1).filter(|_| workshop.verbose) {
            let (stage, gain) = (if effort == Effort::Final { "final" } else { "first" }, Gain::of(&timings, at));
            let (slot, settings) = (space.slot(class), space.settings(schedule));
            workshop.remark(&format!("{slot} {stage} {:.3} {settings}", gain.typical.exp()));
        }
        Ok(timings)
    }
}
