//! The cache write in both formats, the merge and dropout's counter.

use anyhow::{Result, ensure};
use attn_spec::status::BAD_SLOT;
use attnsmith::steps::{AdvanceRng, Append, Destination, Merge, Partial, Restore, Rope};
use attnsmith::{Cpu, DType, Device, ErrorKind, Kernels, Layout, Npu, Tensor};
use fastrand::Rng;

use super::refusals::require_refusal;
use crate::Rig;
use crate::checks::Check;
use crate::host::Host;
use crate::memory::{Stored, Strides};

/// With padding, and last a slot that the cache lacks.
const SLOTS: [i32; 12] = [7, 0, -1, 19, 4, 5, 13, 12, -9, 1, 18, 20];
const PAGES: [usize; 2] = [4, 5];

pub fn checks() -> Vec<Check<Npu>> {
    vec![
        Check::new("npu::cache_write_nd", |rig: &Rig<Npu>| cache_writes(&rig.targets[0].device, Strides::Gapped, 7)),
        Check::new("npu::cache_write_nz", |rig: &Rig<Npu>| {
            cache_writes(&rig.targets[0].device.with_nz_caches(), Strides::Nz, 16)
        }),
        Check::new("npu::merge", |rig: &Rig<Npu>| merges(&rig.targets[0].device)),
        Check::new("npu::advance_rng", |rig: &Rig<Npu>| advance_rng(&rig.targets[0].device)),
        Check::new("npu::refused_steps", |rig: &Rig<Npu>| refused_steps(&rig.targets[0].device)),
    ]
}

/// A token of 70 heads passes through a core in two parts.
fn cache_writes(device: &Npu, format: Strides, least_dim: usize) -> Result<()> {
    let shapes =
        [(2, [128, 64], false), (70, [128, least_dim], false), (1, [64, 512], true), (3, [least_dim, 32], true)];
    shapes.into_iter().try_for_each(|(heads, dims, is_latent)| cache_write(device, format, heads, dims, is_latent))
}

fn cache_write(device: &Npu, format: Strides, heads: usize, dims: [usize; 2], is_latent: bool) -> Result<()> {
    let mut rng = Rng::with_seed(1);
    let [k, v] = dims.map(|dim| Host::normal(DType::Bf16, &[SLOTS.len(), heads, dim], 1.0, &mut rng));
    // For each tensor of the cache, the parts of a head's row.
    let rows = if is_latent { vec![vec![&v, &k]] } else { vec![vec![&k], vec![&v]] };
    let shape = |parts: &[&Host]| [PAGES[0], PAGES[1], heads, parts.iter().map(|part| part.dim()).sum()];
    let mut expected: Vec<Host> =
        rows.iter().map(|parts| Host::normal(DType::Bf16, &shape(parts), 1.0, &mut rng)).collect();
    let mut caches = expected.iter().map(|old| Stored::new(device, old, format)).collect::<Result<Vec<_>>>()?;

    let slots = Tensor::from_slice(device, &SLOTS, &[SLOTS.len()])?;
    let to = match &mut caches[..] {
        [k, v] => Destination::new(k.view_mut()?, v.view_mut()?, slots.view()),
        latent => Destination::latent(latent[0].view_mut()?, dims[1], slots.view()),
    };
    let new = [Stored::new(device, &k, Strides::OddGaps)?, Stored::new(device, &v, Strides::Exchanged(0, 1))?];
    let mut status = Tensor::zeros(device, &[1])?;
    let step = Append::new(new[0].view(0)?, new[1].view(0)?, to);
    Kernels::builtin().steps(device)?.run_reporting(step, status.view_mut())?;
    ensure!(status.to_vec()? == [BAD_SLOT], "the status word is {:?}", status.to_vec()?);

    for ((parts, expected), cache) in rows.iter().zip(&mut expected).zip(&caches) {
        let dim = expected.dim();
        for (at, row) in expected.values.chunks_mut(dim).enumerate() {
            let Some(token) = SLOTS.iter().position(|&slot| slot == (at / heads) as i32) else { continue };
            let source = token * heads + at % heads;
            let parts: Vec<&[f32]> =
                parts.iter().map(|part| &part.values[source * part.dim()..][..part.dim()]).collect();
            row.copy_from_slice(&parts.concat());
        }
        ensure!(cache.read(device, "cache")?.values == expected.values, "a cache of {:?} is wrong", expected.shape);
    }
    Ok(())
}

/// Against the CPU's, with rows that are empty in either part or in both, and that then hold NaN.
fn merges(device: &Npu) -> Result<()> {
    let subjects = [
        ([DType::Bf16; 2], [2, 3, 70, 128]),
        ([DType::F32, DType::F16], [1, 2, 9, 1000]),
        ([DType::F16; 2], [1, 1, 130, 7]),
    ];
    for (dtypes, shape) in subjects {
        let (mut rng, dim) = (Rng::with_seed(2), shape[3]);
        let parts = [(dtypes[0], 3), (dtypes[1], 4)].map(|(dtype, every)| {
            let (mut out, mut lse) =
                (Host::normal(dtype, &shape, 1.0, &mut rng), Host::normal(DType::F32, &shape[..3], 4.0, &mut rng));
            for (row, lse) in out.values.chunks_mut(dim).zip(&mut lse.values).step_by(every) {
                row.fill(f32::NAN);
                *lse = f32::NEG_INFINITY;
            }
            [out, lse]
        });
        for (got, want) in merged(device, &parts)?.iter().zip(merged(&Cpu::new(), &parts)?) {
            let step = if got.dtype == DType::F32 { 1e-5 } else { 1.0 / 128.0 };
            let is_close = |(got, want): &(&f32, &f32)| got == want || (*got - *want).abs() <= step * want.abs() + 1e-5;
            let wrong = got.values.iter().zip(&want.values).find(|pair| !is_close(pair));
            ensure!(wrong.is_none(), "merging {dtypes:?} of {shape:?} differs from the CPU: {wrong:?}");
        }
    }
    Ok(())
}

fn merged<D: Device>(device: &D, [first, second]: &[[Host; 2]; 2]) -> Result<[Host; 2]> {
    let (mut out, mut lse) =
        (Stored::new(device, &first[0], Strides::Gapped)?, Stored::new(device, &first[1], Strides::OddGaps)?);
    let other = [
        Stored::new(device, &second[0], Strides::Exchanged(1, 2))?,
        Stored::new(device, &second[1], Strides::Compact)?,
    ];
    let part = Partial::new(other[0].view(0)?, other[1].view(0)?.typed()?);
    let step = Merge::in_place(Layout::Bnsd, part, out.view_mut()?, lse.view_mut()?.typed()?);
    Kernels::builtin().steps(device)?.run(step)?;
    Ok([out.read(device, "out")?, lse.read(device, "lse")?])
}

fn advance_rng(device: &Npu) -> Result<()> {
    let mut state = Tensor::from_slice(device, &[7, i64::from(u32::MAX)], &[2])?;
    Kernels::builtin().steps(device)?.run(AdvanceRng::new(state.view_mut(), 3))?;
    ensure!(state.to_vec()? == [7, (1 << 32) + 2], "the state is {:?}", state.to_vec()?);
    Ok(())
}

fn refused_steps(device: &Npu) -> Result<()> {
    let (steps, zeros) =
        (Kernels::builtin().steps(device)?, |dtype, shape: &[usize]| Tensor::zeros_of(device, dtype, shape));
    let (mut new, list, angles) =
        (zeros(DType::F16, &[1, 1, 16])?, zeros(DType::I32, &[1])?, zeros(DType::F32, &[1, 8])?);
    let cache = |dtype| zeros(dtype, &[1, 1, 1, 16]);
    for (dtype, cause) in [(DType::E4M3, "not e4m3"), (DType::F16, "`rope`")] {
        let (mut k, mut v) = (cache(dtype)?, cache(dtype)?);
        let step = Append::new(new.view(), new.view(), Destination::new(k.view_mut(), v.view_mut(), list.view()));
        let step = if dtype.is_fp8() { step } else { step.rope(Rope::new(angles.view(), angles.view(), list.view())) };
        require_refusal(steps.run(step).map_err(Into::into), ErrorKind::Unsupported, cause)?;
    }
    let restored = steps.run(Restore::new(cache(DType::F16)?.view(), new.view_mut()).slots(list.view()));
    require_refusal(restored.map_err(Into::into), ErrorKind::Unsupported, "`restore`")
}
