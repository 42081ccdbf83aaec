//! The cache write in the NZ format, and the steps that are refused.

use anyhow::{Result, ensure};
use attn_spec::status::BAD_SLOT;
use attnsmith::steps::{Append, Destination, Restore, Rope};
use attnsmith::{DType, ErrorKind, Kernels, Npu, Tensor};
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
        Check::new("npu::nz_cache_write", |rig: &Rig<Npu>| cache_writes(&rig.targets[0].device.with_nz_caches())),
        Check::new("npu::refused_steps", |rig: &Rig<Npu>| refused_steps(&rig.targets[0].device)),
    ]
}

/// A token of 70 heads passes through a core in two parts.
fn cache_writes(device: &Npu) -> Result<()> {
    let shapes = [(2, [128, 64], false), (70, [128, 16], false), (1, [64, 512], true), (3, [16, 32], true)];
    shapes.into_iter().try_for_each(|(heads, dims, is_latent)| cache_write(device, heads, dims, is_latent))
}

fn cache_write(device: &Npu, heads: usize, dims: [usize; 2], is_latent: bool) -> Result<()> {
    let mut rng = Rng::with_seed(1);
    let [k, v] = dims.map(|dim| Host::normal(DType::Bf16, &[SLOTS.len(), heads, dim], 1.0, &mut rng));
    // For each tensor of the cache, the parts of a head's row.
    let rows = if is_latent { vec![vec![&v, &k]] } else { vec![vec![&k], vec![&v]] };
    let shape = |parts: &[&Host]| [PAGES[0], PAGES[1], heads, parts.iter().map(|part| part.dim()).sum()];
    let mut expected: Vec<Host> =
        rows.iter().map(|parts| Host::normal(DType::Bf16, &shape(parts), 1.0, &mut rng)).collect();
    let mut caches = expected.iter().map(|old| Stored::new(device, old, Strides::Nz)).collect::<Result<Vec<_>>>()?;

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
