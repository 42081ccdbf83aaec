//! `attnsmith tune`.

mod job;
mod link;
mod moves;
mod pool;
mod search;
mod shapes;
mod store;
mod trial;
mod verdict;
mod worker;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use attn_codegen::cuda::schedule::{self, Class, Entry, Space};
use attn_nvrtc::{Cache, Compiler};
use attn_spec::cuda::{Family, SHARED_SM90};
use attn_spec::ir::Type;
use attn_spec::{DType, Key, ParamKind};
use attnsmith::__private::runtime::Tables;
use attnsmith::Implementation;
use indicatif::{ProgressBar, ProgressStyle};

use self::job::{Gpu, Job, Kind};
use self::link::Link;
use self::store::Store;
use self::trial::{Trial, Workshop};
use self::worker::Request;
use crate::catalog::Filter;
use crate::device::Target;
use crate::mock::params;

/// Enough that some compile while one has the GPU.
const JOBS_AT_ONCE: usize = 4;
/// Set for the worker, which has the same command line as its parent.
const WORKER: &str = "ATTN_TUNE_WORKER";

#[derive(clap::Args)]
pub struct Tune {
    /// Names of shipped specs, or spec files
    #[arg(required = true, value_name = "SPEC")]
    specs: Vec<String>,
    #[command(flatten)]
    filter: Filter,
    /// Only this kernel of each key
    #[arg(long)]
    kernel: Option<Kind>,
    /// The most schedules to try for a kernel
    #[arg(long, default_value = "48", value_name = "COUNT")]
    candidates: NonZeroUsize,
    /// A usual value of a custom scalar parameter. Each i32 parameter needs one
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_param)]
    param: Vec<(String, f64)>,
    /// The table to add to [default: the one that the planner reads]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Prints every schedule's speed-up
    #[arg(long)]
    verbose: bool,
    /// Seconds after which a kernel counts as hung
    #[arg(long, hide = true, default_value = "30")]
    hang_after: u32,
    /// Divides the sizes of the timed calls, to try the command itself
    #[arg(long, hide = true, default_value = "1", requires = "out")]
    shrink: NonZeroUsize,
}

fn parse_param(text: &str) -> Result<(String, f64)> {
    let (name, value) = text.split_once('=').context("it has no `=`")?;
    let number = value.parse::<bool>().map(f64::from).or_else(|_| value.parse::<f64>()).ok();
    Ok((name.to_owned(), number.filter(|it| it.is_finite()).context("the value must be a number, true or false")?))
}

impl Tune {
    pub fn run(&self, target: &Target) -> Result<()> {
        let (open, implementation, start) = (target.cuda()?, target.implementation.unwrap_or_default(), Instant::now());
        ensure!(implementation != Implementation::Reference, "the reference implementation has nothing to tune");
        let (keys, left_out) = self.keys()?;
        if std::env::var_os(WORKER).is_some() {
            return worker::serve(open(), &keys, &self.param, self.shrink.get());
        }
        left_out.iter().for_each(|note| eprintln!("note: {note}"));

        // Most of the kernels are of no further use, so they stay out of the user's cache.
        let cache = tempfile::tempdir().context("can't make a temporary folder")?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).env(WORKER, "1").env("ATTN_CACHE_DIR", cache.path());
        command.env("ATTN_NO_COMPILE", "1").env("ATTN_TUNING", "off");
        let (mut link, patience) = (Link::new(command), Duration::from_secs(self.hang_after.into()));
        let gpu: Gpu = link.ask(&Request::Describe, 10 * patience)?;
        let path = self.out.clone().or_else(|| Tables::users_path(&gpu.name));
        let store = Store::open(&path.context("there is no home folder; name a table with `--out`")?, &gpu.name)?;
        let jobs = self.jobs(&keys, &gpu, implementation == Implementation::Portable);
        ensure!(!jobs.is_empty(), "no key has such a kernel on {}", gpu.name);

        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} schedules, {eta} left  {wide_msg}")?;
        let workshop = Workshop {
            keys: &keys,
            compiler: Compiler::load_for_driver(gpu.driver)?,
            gpu,
            cache: Cache::at(cache.path()),
            link: Mutex::new(link),
            patience,
            shrink: self.shrink.get(),
            verbose: self.verbose,
            bar: ProgressBar::new(jobs.len().saturating_mul(self.candidates.get()) as u64).with_style(style),
        };
        let failed = self.tune_all(&workshop, &store, &jobs);
        workshop.bar.finish_and_clear();
        let (failed, count, table) = (failed?, jobs.len(), store.path.display());
        ensure!(failed == 0, "{failed} of {count} kernels could not be tuned, and keep what they had in {table}");
        say!("tuned {count} kernels for {} in {:.0?}, into {table}", workshop.gpu.name, start.elapsed());
        Ok(())
    }

    /// The keys that have schedules, with one type of each, and notes about the others.
    fn keys(&self) -> Result<(Vec<Key>, Vec<String>)> {
        let (mut keys, mut reasons) = (Vec::<Key>::new(), Vec::new());
        for key in self.filter.keys(&self.specs)? {
            match Space::new(&key, Family::Ampere, SHARED_SM90).map(|space| space.key) {
                Ok(key) => match keys.iter_mut().find(|known| Key { dtype: key.dtype, ..(*known).clone() } == key) {
                    Some(known) if key.dtype == DType::Bf16 => *known = key,
                    Some(_) => {}
                    None => keys.push(key),
                },
                Err(reason) => reasons.push(reason),
            }
        }
        reasons.sort_unstable();
        let note = |same: &[&str]| format!("left out {} keys, because {}", same.len(), same[0]);
        let notes: Vec<String> = reasons.chunk_by(|a, b| a == b).map(note).collect();
        ensure!(!keys.is_empty(), "there is nothing to tune: {}", notes.join("; "));
        self.check_params(&keys)?;
        Ok((keys, notes))
    }

    /// An integer usually says how much a mask hides, and no schedule suits all its values.
    fn check_params(&self, keys: &[Key]) -> Result<()> {
        let scalars = || keys.iter().flat_map(params).filter(|param| matches!(param.kind, ParamKind::Scalar(_)));
        for (name, _) in &self.param {
            ensure!(scalars().any(|param| param.name == *name), "no spec has a scalar parameter `{name}`");
        }
        for name in scalars().filter(|param| param.kind == ParamKind::Scalar(Type::Int)).map(|param| &param.name) {
            match self.param.iter().rfind(|(given, _)| given == name) {
                Some(&(_, value)) => ensure!(f64::from(value as i32) == value, "`{name}` is an i32, and not {value}"),
                None => bail!("timings depend on the parameter `{name}`; give a usual value with `--param {name}=N`"),
            }
        }
        Ok(())
    }

    fn jobs(&self, keys: &[Key], gpu: &Gpu, portable: bool) -> Vec<Job> {
        let kinds = [Kind::Tiled, Kind::Decode].into_iter().filter(|&kind| self.kernel.is_none_or(|it| it == kind));
        let of_key = |key| kinds.clone().map(move |kind| Job { key, kind, portable, other_type: false });
        (0..keys.len()).flat_map(of_key).filter(|job| job.space(keys, gpu).is_ok()).collect()
    }

    /// Gives the number of jobs that failed, each of which it has reported.
    fn tune_all(&self, workshop: &Workshop<'_>, store: &Store, jobs: &[Job]) -> Result<usize> {
        let waiting = Mutex::new(jobs.iter());
        let work = || {
            let mut failed = 0;
            for &job in std::iter::from_fn(|| waiting.lock().ok()?.next()) {
                match self.tune(workshop, store, job) {
                    Ok(report) => workshop.bar.suspend(|| writeln!(std::io::stdout(), "{report}"))?,
                    Err(error) => {
                        workshop.remark(&format!("error: `{}`: {error:#}", workshop.keys[job.key]));
                        failed += 1;
                    }
                }
            }
            Ok(failed)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..JOBS_AT_ONCE).map(|_| scope.spawn(work)).collect();
            threads.into_iter().map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).sum()
        })
    }

    /// Searches one kernel's schedules, writes the result, and gives a report of it.
    fn tune(&self, workshop: &Workshop<'_>, store: &Store, job: Job) -> Result<String> {
        let space = job.space(workshop.keys, &workshop.gpu).map_err(Error::msg)?;
        workshop.bar.set_message(space.key.to_string());
        let (users, shipped) = (store.read()?, schedule::shipped(&workshop.gpu.name));
        let slots = || Class::all(space.family).iter().map(|&class| space.slot(class));
        let earlier = [&users].into_iter().chain(&shipped).flat_map(|it| slots().filter_map(|at| it.entries.get(&at)));
        let seeds: Vec<_> = earlier.filter_map(|entry| space.resolve(&entry.settings).ok()).collect();

        let mut trial = Trial::new(workshop, job)?;
        let outcome = search::search(&space, &seeds, self.candidates.get(), &mut trial)?;
        workshop.bar.dec_length((self.candidates.get() - outcome.tried) as u64);
        let mut report = format!(
            "{}, {}: tried {} of {} legal schedules; {} were short of registers, and {} failed",
            space.key,
            space.slot(outcome.winners[0].0).family,
            outcome.tried + 1,
            outcome.legal,
            trial.dropped.spilling,
            trial.dropped.faulty
        );
        let mut changes = Vec::new();
        for (class, winner) in outcome.winners {
            let slot = space.slot(class);
            let said = winner
                .map(|(schedule, speedup)| format!("{speedup:.3} times as fast with {}", space.settings(schedule)));
            report += &format!("\n  {:7} {}", slot.class, said.as_deref().unwrap_or("nothing beats the default"));
            let entry = winner.map(|(it, speedup)| Entry { settings: space.settings(it), speedup: Some(speedup) });
            // Without an entry of the user's, the shipped one would count.
            let overrules = shipped.as_ref().is_some_and(|table| table.entries.contains_key(&slot));
            changes.push((slot, entry.or(overrules.then(Entry::default))));
        }
        store.merge(changes)?;
        Ok(report)
    }
}
