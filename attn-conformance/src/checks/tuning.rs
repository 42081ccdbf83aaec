//! Schedules other than the default, and plans that follow a tuning table.

use anyhow::{Context, Error, Result, bail, ensure};
use attn_codegen::cuda::schedule::{Schedule, Space, TuningTable, shipped_schedules};
use attn_runtime::Tables;
use attn_spec::cuda::{Family, SHARED_SM90};
use attn_spec::{Features, Key, Storage, Variant};
use attnsmith::{Cuda, DType, Implementation};

use super::{Check, bf16_128};
use crate::case::{Case, Values};
use crate::data::Data;
use crate::destination::Planned;
use crate::staged::Staged;
use crate::{LeftOut, Rig, Target};

/// Of each key's legal schedules. Each is a kernel to compile.
const SAMPLE: usize = 2;

pub fn checks() -> Vec<Check<Cuda>> {
    let causal = Features { causal: true, ..Features::default() };
    let key = |dtype, [qk_dim, v_dim]: [usize; 2], features| {
        Key::new(dtype, qk_dim, v_dim, Variant { features, custom: None })
    };
    let paged =
        |fp8| Key { storage: Storage { paged: true, fp8, ..Storage::default() }, ..key(DType::Bf16, [128; 2], causal) };
    let keys = [
        key(DType::Bf16, [128; 2], causal),
        key(DType::F16, [64; 2], Features::default()),
        key(DType::F16, [192, 128], Features { key_padding: true, ..causal }),
        key(DType::Bf16, [96; 2], Features { mask: Some(DType::Bf16), ..Features::default() }),
        key(DType::Bf16, [256; 2], causal),
        paged(None),
        paged(Some(DType::E4M3)),
    ];
    let mut checks = vec![Check::new("tuning::a_plan_follows_a_table", follows_a_table).quick()];
    for (seed, key) in (0..).zip(keys) {
        let name = format!("tuning::sample_{}", key.words().join("_"));
        checks.push(Check::new(name, move |rig| each_target(rig, |target| sample(rig, target, &key, seed))));
    }
    for (at, (space, schedule)) in shipped_schedules().expect("a test reads them").into_iter().enumerate() {
        let name = format!("tuning::shipped_{at}_{}", space.key.words().join("_"));
        let check = move |rig: &Rig<Cuda>| {
            let serves = |target: &&Target<Cuda>| tiled_family(target) == Some(Family::Hopper);
            verify(rig, rig.targets.iter().find(serves).context(LeftOut)?, &space, schedule)
        };
        checks.push(Check::new(name, check));
    }
    checks
}

fn tiled_family(target: &Target<Cuda>) -> Option<Family> {
    let traits = target.device.traits();
    match target.implementation {
        Implementation::Reference => None,
        Implementation::Tuned if traits.arch == "90a" && traits.shared_bytes >= SHARED_SM90 => Some(Family::Hopper),
        _ => Some(Family::Ampere),
    }
}

/// The reference implementation has no schedules.
fn each_target(rig: &Rig<Cuda>, check: impl Fn(&Target<Cuda>) -> Result<()>) -> Result<()> {
    let targets: Vec<_> = rig.targets.iter().filter(|target| tiled_family(target).is_some()).collect();
    ensure!(!targets.is_empty(), LeftOut);
    targets.into_iter().try_for_each(check)
}

fn on_device(rig: &Rig<Cuda>, target: &Target<Cuda>, device: Cuda) -> Rig<Cuda> {
    rig.with_targets([Target { device, ..target.clone() }])
}

fn sample(rig: &Rig<Cuda>, target: &Target<Cuda>, key: &Key, seed: u64) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed);
    for family in tiled_family(target).into_iter().chain(key.storage.paged.then_some(Family::Decode)) {
        let space = Space::new(key, family, target.device.traits().shared_bytes).map_err(Error::msg)?;
        for schedule in rng.choose_multiple(space.all().into_iter().skip(1), SAMPLE) {
            verify(rig, target, &space, schedule)?;
        }
    }
    Ok(())
}

/// At the ends of its tiles, with several pieces of work for a thread block, and with weights that overflow.
fn verify(rig: &Rig<Cuda>, target: &Target<Cuda>, space: &Space, schedule: Schedule) -> Result<()> {
    let (base, [rows, keys]) =
        (Case::of_key(&space.key)?, [schedule.tiling.rows, schedule.tiling.keys].map(|it| it as usize));
    let (one, many) = (base.heads(1, 1), target.device.traits().multiprocessors as usize + 3);
    let cases = if space.family.is_packed() {
        vec![
            base.heads(8, 2).dense(3, 2, 1500).kv_lens(&[1500, 0, 3 * keys + 1]),
            base.heads(4, 1).dense(1, 1, 9000).values(Values::Counting),
            base.heads(4, 1).dense(1, 1, 3000).values(Values::Rising(-60.0)),
        ]
    } else {
        vec![
            one.dense(1, rows + 1, 5 * keys + 1).values(Values::Counting),
            one.dense(2, 2 * rows - 1, 2 * keys - 1).kv_lens(&[2 * keys - 1, 0]),
            base.heads(many, 1).dense(1, rows + 9, keys + 9),
            one.dense(1, 70, 700).values(Values::Rising(-60.0)),
            one.dense(1, 70, 700).values(Values::Rising(-600.0)),
            one.dense(1, 17, 17_000).values(Values::Rising(-12.0)),
        ]
    };
    // SAFETY: the schedule is legal for the space's key, which every case has.
    let rig = on_device(rig, target, unsafe { target.device.with_schedule(schedule) });
    rig.verify(cases).with_context(|| space.settings(schedule).to_string())
}

const TABLE: &str = r#"
    version = 1
    gpu = "any"
    hopper."d128 causal" = { short = { rows = 128, keys = 64, early_keys = 32 }, medium = { keys = 4096 } }
    ampere."d128 causal" = { short = { rows = 128, keys = 64, bands = 1 }, medium = { no_such_setting = 1 } }
    decode."d128 causal".small = { warps = 1, stages = 3, least_blocks = 8 }
"#;

fn follows_a_table(rig: &Rig<Cuda>) -> Result<()> {
    each_target(rig, |target| {
        let tables = Tables::new(vec![("this table".to_owned(), TuningTable::parse(TABLE)?)]);
        let [tuned, plain] =
            [tables, Tables::default()].map(|it| on_device(rig, target, target.device.with_tables(it)));
        let plan = |rig: &Rig<Cuda>, case: &Case| {
            let (target, data) = (&rig.targets[0], Data::inputs(case));
            match rig.plan(target, case, &data, &Staged::new(&target.device, case, &data)?)? {
                Planned::Forward(plan) => Ok((plan.explain(), plan.workspace_bytes())),
                Planned::Backward(_) => bail!("the case is not for gradients"),
            }
        };
        let base = bf16_128().causal();
        let many = base.heads(2 * target.device.traits().multiprocessors as usize, 1);
        let (prompt, step) = (many.dense(1, 130, 200), base.heads(4, 1).dense(1, 1, 900));
        let ((tiled, _), (decode, bytes)) = (plan(&tuned, &prompt)?, plan(&tuned, &step)?);
        ensure!(tiled.contains("_128x64") && tiled.contains("this table chose rows=128 keys=64"), tiled);
        ensure!(decode.contains("this table chose warps=1") && bytes < plan(&plain, &step)?.1, decode);
        // Too few tiles for a class, an entry that isn't legal, and the invariant mode.
        let invariant = [&prompt, &step].map(|case| Case { invariant: true, ..case.clone() });
        for case in [base.heads(1, 1).dense(1, 130, 200), many.dense(1, 130, 2100)].iter().chain(&invariant) {
            ensure!(plan(&tuned, case)? == plan(&plain, case)?, "the table changed the plan of {case}");
        }
        tuned.verify([prompt, step])
    })
}
