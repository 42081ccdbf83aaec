//! The model is strict: each of these edits of a generated kernel must be caught, and for the right reason.

use anyhow::{Context, Result, ensure};
use attnsmith::{DType, ErrorKind, Npu};

use crate::case::{Case, Memory};
use crate::checks::Check;
use crate::memory::Strides;
use crate::rig::is_kind;
use crate::{Rig, Target};

/// A name, a text of the source, what replaces it, and words of the model's report.
type Bug = (&'static str, &'static str, &'static str, &'static str);

const SIGNAL: &str = "signal<PIPE_MTE3>(WEIGHTS_READY);";
const STAGE: &str = "i64(2 * block + step.slot)";
const EXP: &str = "Exp(scores(), scores(), band.count)";
const PART: &str = "const Floats part = grid.values[at];";

#[rustfmt::skip]
const FORWARD: [Bug; 30] = [
    ("slot_never_released", "in.release(in.slot);", "", "missing flag: V_MTE2"),
    ("flag_left_set", "in.close();", "", "unmatched flag: V_MTE2 0 is never waited for"),
    ("flag_set_twice", "SetFlag<EVENT>(id);", "SetFlag<EVENT>(id), SetFlag<EVENT>(id);", "is set twice"),
    ("cross_core_flag_left_set", "values.close();", "values.close(), signal<PIPE_FIX>(5);", "cross-core flag 5 is never"),
    ("reserved_event_id", "hand_over(i32 id = 0)", "hand_over(i32 id = 6)", "out of range: eventID is 6"),

    ("signal_lost", SIGNAL, "", "deadlock"),
    ("idle_core_keeps_quiet", SIGNAL, "if (steps.step.work.half_of(side).count) signal<PIPE_MTE3>(WEIGHTS_READY);", "deadlock"),

    ("read_before_the_copy_ends", "in.filled();", "", "which MTE2 may still be writing"),
    ("no_vector_barrier", "__VA_ARGS__; PipeBarrier<PIPE_V>();", "__VA_ARGS__;", "which V may still be"),
    ("product_before_its_factors", "factors.filled();", "", "hazard: M reads L0A"),
    ("small_products_unordered", "(n / SIDE) < 10", "(n / SIDE) < 0", "hazard: M reads L0C"),
    ("signal_from_the_wrong_pipe", "signal<PIPE_FIX>(SCORES_READY)", "signal<PIPE_M>(SCORES_READY)", "global memory that FIX of another core"),
    ("workspace_single_buffered", STAGE, "i64(2 * block)", "nothing orders the two"),
    ("blocks_share_a_workspace", STAGE, "i64(step.slot)", "of another block"),
    ("no_last_barrier", "PipeBarrier<PIPE_ALL>();", "", "missing barrier"),

    ("l0c_overfull", "CO1, 0 + slot * 65536", "CO1, 0 + slot * 98304", "over capacity"),
    ("copy_past_a_buffer", "mail.receive<f32>(address, length)", "mail.receive<f32>(address, TILE + 8)", "past a tensor in UB"),
    ("read_past_an_array", "fetch<i32>(p.kv_lens, batch)", "fetch<i32>(p.kv_lens, batch + 4096)", "outside every allocation"),
    ("operand_off_a_block", PART, "const Floats part = grid.values[at + 1];", "misaligned: UB"),
    ("part_of_a_fractal_written", "shape.nSize = rounded_up(n, SIDE);", "shape.nSize = n;", "misaligned: nSize"),
    ("operands_overlap_in_part", EXP, "Exp(scores(), scores()[8], 64)", "overlap in part"),
    ("pitch_of_zero", "run.pitch >= 1 &&", "", "out of range: srcDValue is 0"),

    ("exp_of_bf16", EXP, "Exp(scores().ReinterpretCast<bf16>(), scores().ReinterpretCast<bf16>(), 64)", "illegal type: bfloat16_t"),
    ("bf16_without_rounding", "Cast(to, from, RoundMode::CAST_RINT", "Cast(to, from, RoundMode::CAST_NONE", "no such conversion"),
    ("vector_work_on_the_cube", "multiplier.open();", "multiplier.open(), start_counting();", "wrong core"),

    ("totals_not_cleared", "VEC(Duplicate(totals(), 0.f, count));", "{}", "uninitialised: nothing has written UB"),
    ("values_not_transposed", "0, 0, sums_rows, 0}", "0, 0, false, 0}", "uninitialised: an element of the right matrix"),
    ("store_left_in_the_cache", "DataCacheCleanAndInvalid<i32, CacheLine::SINGLE_CACHE_LINE>(word);", "", "data cache"),
    ("state_not_initialised", "InitSocState();", "", "InitSocState has not been called"),
    ("infinities_saturated", "FLOAT>(false)", "FLOAT>(true)", "saturation is on"),
];

const BACKWARD: [Bug; 2] = [
    ("atomics_left_on", "DisableDmaAtomic();", "", "leaked state: atomic addition"),
    ("sums_without_atomics", "SetAtomicAdd<f32>();", "", "hazard: FIX writes global memory"),
];

pub fn checks() -> Vec<Check<Npu>> {
    let check =
        |backward: bool, bug: Bug| Check::new(format!("planted::{}", bug.0), move |rig| catch(rig, backward, bug));
    let harmless = Check::new("planted::nothing", |rig| run_edited(rig, false, SIGNAL, SIGNAL));
    let bugs = FORWARD.map(|bug| check(false, bug)).into_iter().chain(BACKWARD.map(|bug| check(true, bug)));
    bugs.chain([harmless, Check::new("planted::launch_without_blocks", failed_launch)]).collect()
}

/// Several blocks of several steps, a single row, and rows that share their memory.
fn run_edited(rig: &Rig<Npu>, backward: bool, from: &str, to: &str) -> Result<()> {
    let base = Case::new(DType::Bf16, 64).causal().dense(1, 70, 300).kv_lens(&[300]);
    let shared = Memory { v: Strides::Shared(2), ..Memory::default() };
    let cases = if backward {
        vec![base.backward()]
    } else {
        vec![base.heads(1, 1).dense(1, 1, 300), base.memory(shared), base]
    };
    let device = Npu::through(&attn_npu_model::install_with_edit(from, to)?, 0)?;
    let rig = rig.with_targets([Target { device, ..rig.targets[0].clone() }]);
    cases.into_iter().try_for_each(|case| rig.verify([case]))
}

fn catch(rig: &Rig<Npu>, backward: bool, (_, from, to, words): Bug) -> Result<()> {
    require_report(run_edited(rig, backward, from, to), "while running", words)
}

/// A launch returns nothing, so this is lost unless the runtime asks.
fn failed_launch(rig: &Rig<Npu>) -> Result<()> {
    require_report(run_edited(rig, false, "attend<<<blocks", "attend<<<0"), "while launching", "no blocks")
}

fn require_report(outcome: Result<()>, when: &str, words: &str) -> Result<()> {
    let error = outcome.err().context("the model found nothing")?;
    let report = error.root_cause().to_string();
    ensure!(
        is_kind(&error, ErrorKind::Device) && report.contains(when) && report.contains(words),
        "expected `{words}`: {report}"
    );
    Ok(())
}
