//! Times CUDA tilings against each other: `tune SUITE SWEEP`.
//!
//! Each line of the sweep file has cases of the suite, a `|`, and candidates. Every candidate's output is compared
//! with the first one's.

mod candidate;
mod case;

use std::collections::HashMap;
use std::error::Error;

use attnsmith::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use attnsmith::{Cuda, Inputs, Kernels, Outputs, Plan, Tensor, Workspace, bf16};
use rayon::prelude::*;

use self::case::{Case, Pool};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Candidates take many short turns, because the clock falls as the chip warms.
const ROUNDS: usize = 16;
const TURN_MICROSECONDS: f32 = 4000.0;
/// Written before each run, to empty L2.
const FLUSH_BYTES: usize = 256 << 20;

fn main() -> Result<()> {
    let [_, suite, sweep] = &std::env::args().collect::<Vec<_>>()[..] else { Err("usage: tune SUITE SWEEP")? };
    let groups: HashMap<String, HashMap<String, Case>> = toml::from_str(&std::fs::read_to_string(suite)?)?;
    let cases: HashMap<String, Case> = groups.into_values().flatten().collect();
    let (sweep, mut jobs) = (std::fs::read_to_string(sweep)?, Vec::new());
    for (names, words) in sweep.lines().filter_map(|line| line.split_once('|')) {
        for name in names.split_whitespace() {
            let case = cases.get(name).ok_or_else(|| format!("the suite has no case `{name}`"))?;
            jobs.push((name, case, words.split_whitespace().collect::<Vec<_>>()));
        }
    }
    let cuda = Cuda::new(0)?;
    let (pool, kernels) = (Pool::new(&cuda)?, Kernels::builtin());
    let extras: Vec<_> = jobs.iter().map(|job| job.1.extras(&cuda)).collect::<attnsmith::Result<_>>()?;
    let plan = |case: &Case, extras, word: &str| -> Result<Plan<Cuda>> {
        let (implementation, tiling) = candidate::parse(word, case.dims()).ok_or("not a tiling")?;
        // SAFETY: the tiling has this case's dims, and only this case is planned with it.
        let cuda = tiling.map_or(cuda.clone(), |tiling| unsafe { cuda.with_tiling(tiling) });
        Ok(kernels.plan(&cuda, &case.options().implementation(implementation), &case.inputs(&pool, extras)?)?)
    };
    let plans = jobs.par_iter().zip(&extras).map(|((_, case, words), extras)| {
        words.par_iter().with_max_len(1).map(|word| plan(case, extras, word)).collect()
    });
    let plans: Vec<Vec<_>> = plans.with_max_len(1).collect();
    for (((name, case, words), extras), plans) in jobs.iter().zip(&extras).zip(plans) {
        let mut ready = Vec::new();
        for (word, plan) in words.iter().zip(plans) {
            match plan {
                Ok(plan) => ready.push((*word, plan)),
                Err(error) => println!("{name} {word}: {error:.200}"),
            }
        }
        println!("{name}: {}", compare(&cuda, case, &case.inputs(&pool, extras)?, &ready)?.join("  "));
    }
    Ok(())
}

/// Each candidate's TFLOP/s, with its largest difference from the first if that is more than rounding.
fn compare(cuda: &Cuda, case: &Case, inputs: &Inputs<'_, Cuda>, plans: &[(&str, Plan<Cuda>)]) -> Result<Vec<String>> {
    let (stream, mut times) = (cuda.stream(), vec![Vec::new(); plans.len()]);
    let Some((_, any)) = plans.first() else { return Ok(Vec::new()) };
    let (mut flush, mut out) =
        (stream.alloc_zeros::<u8>(FLUSH_BYTES)?, Tensor::<_, bf16>::zeros(cuda, any.out_shape())?);
    let mut workspace = Workspace::new(cuda, plans.iter().map(|(_, plan)| plan.workspace_bytes()).max().unwrap_or(0))?;
    let (mut first, mut differences) = (None, Vec::new());
    for (_, plan) in plans {
        let mut out = Tensor::<_, bf16>::zeros(cuda, plan.out_shape())?;
        plan.run(cuda, inputs, Outputs::new(out.view_mut()), &mut workspace)?;
        let values = out.to_bytes()?;
        differences.push(difference(first.get_or_insert_with(|| values.clone()), &values));
    }
    let mut run = |plan: &Plan<Cuda>, count| -> Result<Vec<f32>> {
        let mut events = Vec::new();
        for _ in 0..count {
            stream.memset_zeros(&mut flush)?;
            let start = stream.record_event(Some(CU_EVENT_DEFAULT))?;
            plan.run(cuda, inputs, Outputs::new(out.view_mut()), &mut workspace)?;
            events.push((start, stream.record_event(Some(CU_EVENT_DEFAULT))?));
        }
        events.iter().map(|(start, end)| Ok(1e3 * start.elapsed_ms(end)?)).collect()
    };
    let count = (TURN_MICROSECONDS / (run(any, 2)?[1] + 100.0)).ceil() as usize;
    for _ in 0..ROUNDS {
        for ((_, plan), times) in plans.iter().zip(&mut times) {
            times.extend(run(plan, count)?);
        }
    }
    let report = |(((word, _), mut times), difference): ((&(&str, _), Vec<f32>), f32)| {
        times.sort_by(f32::total_cmp);
        let wrong = if difference < 0.04 { String::new() } else { format!(" DIFFERS BY {difference}") };
        format!("{word}={:.0}{wrong}", case.flops() / f64::from(times[times.len() / 2]) / 1e6)
    };
    Ok(plans.iter().zip(times).zip(differences).map(report).collect())
}

/// NaN if either has one.
fn difference(a: &[u8], b: &[u8]) -> f32 {
    let value = |bytes: &[u8]| bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
    a.par_chunks(2).zip(b.par_chunks(2)).map(|(a, b)| (value(a) - value(b)).abs()).max_by(f32::total_cmp).unwrap_or(0.0)
}
