//! The settings that make up a schedule. Stored tables name them, so a name keeps its meaning for good.

use attn_spec::cuda::Family;

use super::Schedule;
use crate::cuda::{Decode, Hopper, Pipeline};

/// One number of a schedule.
pub struct Knob {
    pub name: &'static str,
    /// What it may be, beside what the default schedule has.
    pub values: &'static [u32],
    /// Whether only a variant with a score expression has it.
    pub needs_score: bool,
    field: fn(&mut Schedule) -> &mut dyn Number,
}

impl Knob {
    const fn new(name: &'static str, values: &'static [u32], field: fn(&mut Schedule) -> &mut dyn Number) -> Self {
        Self { name, values, needs_score: false, field }
    }

    pub fn get(&self, mut schedule: Schedule) -> u32 {
        (self.field)(&mut schedule).get()
    }

    pub fn set(&self, mut schedule: Schedule, value: u32) -> Schedule {
        (self.field)(&mut schedule).set(value);
        schedule
    }
}

/// The families that have schedules, each with its name in a table and its knobs.
pub const FAMILIES: [(Family, &str, &[Knob]); 3] =
    [(Family::Hopper, "hopper", HOPPER), (Family::Ampere, "ampere", AMPERE), (Family::Decode, "decode", DECODE)];

/// A search changes them in this order, so those that matter most come first.
const HOPPER: &[Knob] = &[
    Knob::new("rows", &[128, 192], |it| &mut it.tiling.rows),
    Knob::new("keys", &[64, 80, 96, 112, 128, 144, 160, 176, 192], |it| &mut it.tiling.keys),
    Knob::new("cluster", &[1, 2], |it| &mut hopper(it).cluster),
    Knob::new("stages_out", &[0, 1], |it| &mut hopper(it).stages_out),
    Knob::new("optimistic", &[0, 1], |it| &mut hopper(it).optimistic),
    Knob::new("held_dim", &[0, 64, 128], |it| &mut hopper(it).held_dim),
    Knob::new("early_keys", &[16, 32, 64, 96], |it| &mut hopper(it).early_keys),
    Knob::new("take_turns", &[0, 1], |it| &mut hopper(it).take_turns),
    Knob::new("q_stages", &[1, 2], |it| &mut hopper(it).stages[0]),
    Knob::new("k_stages", &[2, 3, 4], |it| &mut hopper(it).stages[1]),
    Knob::new("v_stages", &[2, 3, 4], |it| &mut hopper(it).stages[2]),
    Knob { needs_score: true, ..Knob::new("bias_stages", &[0, 1, 2], |it| &mut hopper(it).bias_stages) },
];

const AMPERE: &[Knob] = &[
    Knob::new("rows", &[64, 128], |it| &mut it.tiling.rows),
    Knob::new("keys", &[32, 48, 64, 96, 128], |it| &mut it.tiling.keys),
    Knob::new("bands", &[1, 2], |it| match &mut it.tiling.pipeline {
        Pipeline::Ampere { bands } => bands,
        _ => unreachable!("{OWN_FAMILY}"),
    }),
];

const DECODE: &[Knob] = &[
    Knob::new("warps", &[1, 2, 4], |it| &mut decode(it).warps),
    Knob::new("stages", &[2, 3, 4], |it| &mut decode(it).stages),
    Knob::new("workers", &[4, 6, 12], |it| &mut it.workers),
    Knob::new("least_blocks", &[1, 4, 8], |it| &mut it.least_blocks),
];

const OWN_FAMILY: &str = "a knob is used on its own family's schedules";

fn hopper(schedule: &mut Schedule) -> &mut Hopper {
    let Pipeline::Hopper(hopper) = &mut schedule.tiling.pipeline else { unreachable!("{OWN_FAMILY}") };
    hopper
}

fn decode(schedule: &mut Schedule) -> &mut Decode {
    let Pipeline::Decode(decode) = &mut schedule.tiling.pipeline else { unreachable!("{OWN_FAMILY}") };
    decode
}

/// A field that a table holds as a whole number.
trait Number {
    fn get(&self) -> u32;
    fn set(&mut self, value: u32);
}

impl Number for u32 {
    fn get(&self) -> u32 {
        *self
    }

    fn set(&mut self, value: u32) {
        *self = value;
    }
}

impl Number for bool {
    fn get(&self) -> u32 {
        (*self).into()
    }

    fn set(&mut self, value: u32) {
        *self = value != 0;
    }
}

/// 0 leaves the choice to the planner.
impl Number for Option<u32> {
    fn get(&self) -> u32 {
        self.unwrap_or(0)
    }

    fn set(&mut self, value: u32) {
        *self = (value != 0).then_some(value);
    }
}
