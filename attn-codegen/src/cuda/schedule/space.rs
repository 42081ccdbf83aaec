//! The legal schedules of one kernel.

use std::fmt;

use attn_spec::cuda::Family;
use attn_spec::{Key, Program};

use super::knobs::{FAMILIES, Knob};
use super::{Class, Slot};
use crate::cuda::{Kernel, Pipeline, Tiling, rounded};

/// For addresses, counters and the softmax. With fewer a kernel is sure to spill, and isn't worth compiling.
const LEAST_SPARE_REGISTERS: u32 = 24;

/// All that can be tuned about one kernel and its launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// What the kernel is generated from.
    pub tiling: Tiling,
    /// The most warps of a decode kernel on a multiprocessor, if that isn't left to the planner.
    pub workers: Option<u32>,
    /// The fewest blocks of keys that are worth a warp of their own, likewise.
    pub least_blocks: Option<u32>,
}

/// A schedule as a table has it: numbers by name. Those that it lacks are the default's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings(pub Vec<(String, u32)>);

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words: Vec<String> = self.0.iter().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&words.join(" "))
    }
}

/// The schedules of one family for one key.
pub struct Space {
    /// With its head dims rounded as its kernels' are.
    pub key: Key,
    /// Of the kernels.
    pub family: Family,
    /// The generator's own choice.
    pub default: Schedule,
    section: &'static str,
    knobs: Vec<&'static Knob>,
    program: Program,
    shared_bytes: u32,
}

impl Space {
    /// For a card that gives a thread block `shared_bytes`. The error says why there is nothing to choose from.
    pub fn new(key: &Key, family: Family, shared_bytes: u32) -> Result<Self, &'static str> {
        let fixed = [
            (key.backward, "the backward pass has one schedule"),
            (key.quant.is_some(), "8-bit attention has one schedule"),
            (key.storage.latent, "a latent cache has one schedule"),
            (key.storage.sparse, "sparse lists have one schedule"),
            (key.dtype.size() != 2, "f32 has one schedule"),
        ];
        if let Some((_, reason)) = fixed.into_iter().find(|(applies, _)| *applies) {
            return Err(reason);
        }
        let (key, program) = (rounded(key), key.variant.program());
        let fits = |tiling: &Tiling| tiling.launch().family == family && tiling.launch().shared_bytes <= shared_bytes;
        let found = Tiling::all(&key, &program).into_iter().find(fits).zip(FAMILIES.iter().find(|it| it.0 == family));
        let (tiling, &(_, section, knobs)) = found.ok_or("it has no kernel of that family")?;
        let knobs = knobs.iter().filter(|knob| !knob.needs_score || program.score.is_some()).collect();
        let default = Schedule { tiling, workers: None, least_blocks: None };
        Ok(Self { key, family, default, section, knobs, program, shared_bytes })
    }

    /// Every legal schedule, with the default first.
    pub fn all(&self) -> Vec<Schedule> {
        let vary = |schedules: Vec<Schedule>, knob: &&Knob| {
            let usual = knob.get(self.default);
            let others = knob.values.iter().filter(|&&value| value != usual);
            let varied = others.flat_map(|&value| schedules.iter().map(move |&schedule| knob.set(schedule, value)));
            schedules.iter().copied().chain(varied).collect()
        };
        self.knobs.iter().fold(vec![self.default], vary).into_iter().filter(|it| self.is_legal(it)).collect()
    }

    /// The schedule that a table means, if it is one of [`all`](Self::all).
    pub fn resolve(&self, settings: &Settings) -> Result<Schedule, String> {
        let apply = |schedule, (name, value): &(String, u32)| match self.knobs.iter().find(|knob| knob.name == name) {
            Some(knob) if knob.values.contains(value) || *value == knob.get(self.default) => {
                Ok(knob.set(schedule, *value))
            }
            Some(_) => Err(format!("`{name}` can't be {value}")),
            None => Err(format!("this version of attnsmith has no setting `{name}`")),
        };
        let schedule = settings.0.iter().try_fold(self.default, apply)?;
        let refusal = || format!("this version of attnsmith has no kernel with {settings} for this GPU");
        self.is_legal(&schedule).then_some(schedule).ok_or_else(refusal)
    }

    /// Every number of a schedule, so that it means the same when the default has changed.
    pub fn settings(&self, schedule: Schedule) -> Settings {
        Settings(self.knobs.iter().map(|knob| (knob.name.to_owned(), knob.get(schedule))).collect())
    }

    /// The numbers of [`settings`](Self::settings), without their names.
    pub fn numbers(&self, schedule: Schedule) -> Vec<u32> {
        self.knobs.iter().map(|knob| knob.get(schedule)).collect()
    }

    /// The generated code.
    pub fn kernel(&self, schedule: Schedule) -> Kernel {
        Kernel::new(&self.key, &schedule.tiling)
    }

    /// Where a table has the schedule for a class. The 16-bit types run alike, so they share it.
    pub fn slot(&self, class: Class) -> Slot {
        Slot { family: self.section.to_owned(), key: Slot::words(&self.key), class: class.name().to_owned() }
    }

    fn is_legal(&self, schedule: &Schedule) -> bool {
        let Tiling { rows, keys, v_dim, pipeline, .. } = schedule.tiling;
        // A lane's scores, weights and totals for a band of 16 rows.
        let live_registers = keys / 2 + keys / 4 + v_dim / 2;
        let suits_pipeline = || match pipeline {
            Pipeline::Hopper(hopper) => {
                let registers = if rows > 128 { 160 } else { 232 };
                live_registers + hopper.held_dim / 4 + LEAST_SPARE_REGISTERS <= registers
                    && schedule.tiling.is_legal(&self.key, &self.program)
            }
            Pipeline::Ampere { bands } => {
                // A warp gathers its part of a block four rows at a time, with a lane for each row's address.
                let warps = rows / 16 / bands;
                let gathers = keys.is_multiple_of(4 * warps) && keys <= 32 * warps;
                warps > 0
                    && (gathers || !self.key.storage.is_gathered())
                    && bands * live_registers + LEAST_SPARE_REGISTERS <= 256
            }
            _ => true,
        };
        *schedule == self.default || schedule.tiling.launch().shared_bytes <= self.shared_bytes && suits_pipeline()
    }
}
