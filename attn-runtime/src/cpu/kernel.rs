//! What a plan fixes for the tiled kernel.

use super::Isa;
use super::loops::{BAND_ROWS, TILE_KEYS};
use super::modify::Modifier;
use super::product::Chosen;
use super::schedule::Schedule;
use super::scratch::{Layout, Needs};
use super::visibility::Rule;
use crate::device::Selection;
use crate::plan::Problem;
use crate::table::Table;

/// Loops, a score stage and a schedule for one problem.
#[derive(Debug)]
pub struct Kernel {
    pub(super) isa: Isa,
    pub(super) loops: Chosen,
    pub(super) score: Option<Modifier>,
    pub(super) mask: Option<Modifier>,
    pub(super) rule: Option<Rule>,
    pub(super) schedule: Schedule,
    pub(super) layout: Layout,
}

impl Kernel {
    pub(super) fn select(isa: Isa, threads: usize, table: &Table, problem: &Problem) -> Selection<Option<Self>> {
        let Problem { shape, program, key, .. } = problem;
        let loops = Chosen::new(table.cpu_loops, isa, shape);
        // Scores are `f32`s for every type and dim, so any row of the variant will do.
        let stage = table.rows().find(|(row_key, _)| row_key.variant == key.variant).map(|(_, row)| row.cpu);
        let [score, mask] = Modifier::both(program, stage);
        let rule = program.mask.as_ref().map(Rule::new);
        let registers = score.iter().chain(&mask).map(Modifier::registers).max().unwrap_or(0);
        let needs = rule.as_ref().map(|rule| rule.needs(shape)).unwrap_or_default();
        let schedule = Schedule::new(problem, threads);
        let layout = Layout::new(shape, &schedule, Needs { registers: needs.registers.max(registers), ..needs });

        let is_interpreted = registers > 0;
        let mut words = key.words();
        words.extend(loops.packed.qk_dim.is_none().then(|| "anydim".to_owned()));
        words.extend(is_interpreted.then(|| "interpreted".to_owned()));
        let reason = "no spec has this variant, so its score and mask are interpreted";
        Selection {
            name: format!("fwd_cpu_{}_{}_{BAND_ROWS}x{TILE_KEYS}", loops.packed.isa.name(), words.join("_")),
            fallback: is_interpreted.then(|| reason.to_owned()),
            workspace_bytes: layout.bytes(),
            kernels: Some(Self { isa, loops, score, mask, rule, schedule, layout }),
        }
    }
}
