//! What the NPU can't do is refused, by name.

use anyhow::{Context, Result, ensure};
use attnsmith::cache::{CacheShape, ContiguousCache};
use attnsmith::{DType, ErrorKind, Implementation, Kernels, Npu, QkQuant};

use crate::case::{Case, Memory};
use crate::checks::{Check, f16_64};
use crate::data::Data;
use crate::features::{Backward, Latent, Scales};
use crate::masks::{Mask, Pattern};
use crate::memory::Strides;
use crate::rig::is_kind;
use crate::{Rig, Target};

pub fn checks() -> Vec<Check<Npu>> {
    vec![Check::new("npu::refused_calls", calls), Check::new("npu::refused_nz_caches", nz_caches)]
}

pub fn require_refusal<T>(result: Result<T>, kind: ErrorKind, cause: &str) -> Result<()> {
    let error = result.err().with_context(|| format!("nothing was refused for {cause}"))?;
    ensure!(
        is_kind(&error, kind) && error.root_cause().to_string().contains(cause),
        error.context(format!("for {cause}"))
    );
    Ok(())
}

fn attempt(rig: &Rig<Npu>, target: &Target<Npu>, case: &Case) -> Result<()> {
    rig.run(target, case, &Data::new(case), |_| Ok(()))
}

fn calls(rig: &Rig<Npu>) -> Result<()> {
    let (target, base) = (rig.targets[0].clone().serving(|_| true), f16_64().dense(1, 3, 20));
    let mask = Some(Mask::new(DType::F16, Pattern::Scattered, "qk"));
    let backward = Some(Backward { mask_gradient: true, ..Backward::default() });
    let refused = [
        (Case { dtype: DType::F32, ..base.clone() }, "not f32"),
        (base.paged(16).fp8(DType::E4M3, Scales::One), "no FP8, and the cache is e4m3"),
        (base.fp8(DType::E5M2, Scales::None), "no FP8, and the cache is e5m2"),
        (base.int8(QkQuant::PerBlock, DType::F16), "`qk_quant`"),
        (Case { probs: true, ..base.clone() }, "`return_probs`"),
        (Case { key_mass: Some(2), ..base.clone() }, "`key_mass`"),
        (Case { mask, backward, ..base.clone() }, "`mask_gradient`"),
        (Case { invariant: true, ..base.backward() }, "`invariant`"),
        (Case { qk_dim: 1024, v_dim: 1024, ..base.backward() }, "no tiling"),
        (base.latent(40, Latent::Apart), "`v_dim` is a multiple of 16"),
    ];
    for (case, cause) in refused {
        require_refusal(attempt(rig, &target, &case), ErrorKind::Unsupported, cause)?;
    }
    let reference = Target { implementation: Implementation::Reference, ..target };
    require_refusal(attempt(rig, &reference, &base), ErrorKind::Unsupported, "`reference`")
}

fn nz_caches(rig: &Rig<Npu>) -> Result<()> {
    let target = Target { device: rig.targets[0].device.with_nz_caches(), ..rig.targets[0].clone() };
    let base = f16_64().heads(2, 2).paged(16).dense(1, 3, 20);
    let refused = [
        (Case { v_dim: 40, ..base.clone() }, "`v` has 40 channels"),
        (base.memory(Memory { k: Strides::Exchanged(1, 2), ..Memory::default() }), "each page must be contiguous"),
    ];
    for (case, cause) in refused {
        require_refusal(attempt(rig, &target, &case), ErrorKind::Invalid, cause)?;
    }
    let steps = Kernels::builtin().steps(&target.device)?;
    let cache = ContiguousCache::new(&steps, CacheShape::new(1, 1, 64, DType::F16), 1);
    require_refusal(cache.map_err(Into::into), ErrorKind::Unsupported, "NZ")
}
