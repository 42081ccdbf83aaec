//! Fills the disk cache ahead of the checks. `icpx` takes three seconds for a file, and a tenth of that for each kernel.

use anyhow::{Context, Result};
use attn_spec::sycl::Family;
use attn_spec::{DType, Features, Key, Variant};
use attnsmith::Sycl;

/// Each key is a family and the key's words, as in `Matrix16 bf16 d64 causal`.
pub fn precompile(device: &Sycl, keys: &[&str]) -> Result<()> {
    let kernels = keys.iter().map(|key| parse(key).with_context(|| format!("can't read the key `{key}`")));
    Ok(device.precompile(&kernels.collect::<Result<Vec<_>>>()?)?)
}

fn parse(text: &str) -> Option<(Key, Family)> {
    let mut words = text.split(' ');
    let (family, dtype, dims) = (words.next()?, words.next()?.parse().ok()?, words.next()?.strip_prefix('d')?);
    let family = Family::ALL.into_iter().find(|it| format!("{it:?}") == family)?;
    let (qk_dim, v_dim) = dims.split_once('v').unwrap_or((dims, dims));
    let mut key = Key::new(dtype, qk_dim.parse().ok()?, v_dim.parse().ok()?, Variant::default());
    for word in words {
        let Features { causal, window_left, softcap, alibi, sinks, key_padding, mask, .. } = &mut key.variant.features;
        match word {
            "causal" => *causal = true,
            "window_left" => *window_left = true,
            "softcap" => *softcap = true,
            "alibi" => *alibi = true,
            "sinks" => *sinks = true,
            "key_padding" => *key_padding = true,
            "paged" => key.storage.paged = true,
            "kv_e4m3" => key.storage.fp8 = Some(DType::E4M3),
            _ => *mask = Some(word.strip_prefix("mask_")?.parse().ok()?),
        }
    }
    Some((key, family))
}
