//! Shapes, types and sizes that no device takes.

use anyhow::Result;
use attnsmith::DType::{Bf16, E4M3, F16, F32, I32, U8};
use attnsmith::cache::{CacheShape, Capacity, PagedCache};
use attnsmith::steps::{
    Append, Compression, Destination, Locate, Merge, PackedWeights, Partial, Project, Restore, Rope, SelectKeys,
    WeightFormat, Weights, causal_split,
};
use attnsmith::{DType, Device, Layout, Tensor};

use super::runner::{Runner, require_refusal};
use super::{Check, check};

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![check("steps::refusals", steps), check("cache::refusals", caches)]
}

fn steps<D: Device>(runner: &Runner<D>) -> Result<()> {
    let (steps, device) = (&runner.steps, runner.device());
    let zeros = |dtype: DType, shape: &[usize]| Tensor::zeros_of(device, dtype, shape);
    let floats = |shape: &[usize]| Tensor::<D, f32>::zeros(device, shape);
    let (new, slots, scale) = (zeros(F16, &[3, 2, 16])?, zeros(I32, &[3])?, floats(&[1])?);
    // The cache's type and heads, the tokens with slots, the rotary pairs, whether there are scales, and the message.
    let appends = [
        (Bf16, 2, 3, 8, false, "the cache is bf16"),
        (F16, 1, 3, 8, false, "`k` has shape [3, 2, 16]"),
        (F16, 2, 2, 8, false, "`slots` has shape [2]"),
        (F16, 2, 3, 9, false, "`cos` has 9 columns"),
        (F16, 2, 3, 8, true, "`k_scale` belongs to a cache in FP8"),
    ];
    for (cached, heads, tokens, pairs, scaled, message) in appends {
        let (mut k, mut v) = (zeros(cached, &[1, 4, heads, 16])?, zeros(cached, &[1, 4, heads, 16])?);
        let (list, angles) = (zeros(I32, &[tokens])?, floats(&[4, pairs])?);
        let to = Destination::new(k.view_mut(), v.view_mut(), list.view());
        let step = Append::new(new.view(), new.view(), if scaled { to.scales(scale.view(), scale.view()) } else { to });
        require_refusal(steps.run(step.rope(Rope::new(angles.view(), angles.view(), slots.view()))), message)?;
    }
    let (mut out, mut cache) = (zeros(F16, &[3, 2, 16])?, zeros(E4M3, &[1, 2, 2, 16])?);
    let whole = Destination::latent(cache.view_mut(), 16, slots.view());
    require_refusal(steps.run(Append::new(new.view(), new.view(), whole)), "`v_dim` is 16")?;
    require_refusal(steps.run(Restore::new(cache.view(), out.view_mut())), "`out` has 3 tokens")?;

    let (lse, mut merged_lse) = (floats(&[3, 2])?, floats(&[2, 3])?);
    let merge =
        Merge::in_place(Layout::Tnd, Partial::new(new.view(), lse.view()), out.view_mut(), merged_lse.view_mut());
    require_refusal(steps.run(merge), "`part.lse` has shape [3, 2]")?;
    require_refusal(causal_split(10, 2, 2), "`rank` is 2")?;

    let mut kept = Tensor::zeros(device, &[1, 1, 4])?;
    let compressions = [(Compression::new(4, 5), "`recent` is 5"), (Compression::new(4, 2).pool(2), "`pool` is 2")];
    for (compression, message) in compressions {
        require_refusal(steps.run(SelectKeys::new(compression, floats(&[1, 1, 9])?.view(), kept.view_mut())), message)?;
    }
    let uneven = steps.run(Locate::new(slots.view(), [3, 8], Tensor::zeros(device, &[4])?.view_mut()));
    require_refusal(uneven, "`slots` has 4 tokens")?;

    let (hidden, codes, mut row) = (zeros(F16, &[1, 128])?, zeros(U8, &[2, 64])?, zeros(F16, &[1, 2])?);
    let blocks = Tensor::zeros(device, &[2, 1])?;
    let weights = Weights::int4(codes.view().typed()?, blocks.view());
    require_refusal(steps.run(Project::new(hidden.view(), weights, row.view_mut())), "`scales` has 1 blocks")?;
    let pack = |weight, block| PackedWeights::new(device, &[weight; 64], [1, 64], WeightFormat::Int4(block));
    require_refusal(pack(f32::NAN, 32), "weights[0, 0] is NaN")?;
    require_refusal(pack(1.0, 16), "the block is 16")
}

fn caches<D: Device>(runner: &Runner<D>) -> Result<()> {
    let paged = |dtype, capacity| PagedCache::new(&runner.steps, CacheShape::new(1, 2, 16, dtype), capacity);
    require_refusal(paged(I32, Capacity::new(4, 4)), "a cache can't hold i32")?;
    require_refusal(paged(F16, Capacity::new(4, 0)), "the page size is 0")?;
    require_refusal(paged(F16, Capacity::new(1 << 20, 1 << 20)), "the cache has 1048576 pages")?;
    require_refusal(paged(F32, Capacity::new(4, 4))?.set_scales(0, &[1.0], &[1.0]), "scales belong to a cache in FP8")?;

    let mut cache = paged(E4M3, Capacity::new(4, 4).max_batch(1))?;
    require_refusal(cache.set_scales(0, &[1.0], &[1.0, 0.0]), "v[1] is 0")?;
    require_refusal(cache.destination(0, 1), "the cache has no batch")?;
    let id = cache.create();
    require_refusal(cache.extend_padded(&[(id, 2)], 2), "the batch has 2 sequences")?;
    cache.extend(&[(id, 2)])?;
    require_refusal(cache.set_scales(0, &[1.0], &[1.0]), "new scales would change")?;
    require_refusal(cache.destination(1, 2), "`layer` is 1")?;
    require_refusal(cache.destination(0, 1), "there are 1 tokens")?;
    cache.truncate(id, 1)?;
    require_refusal(cache.destination(0, 2), "the cache has no batch")
}
