//! The keys of the shipped specs, whether or not this build's features include them.

use anyhow::{Result, bail};
use attn_spec::{Key, did_you_mean};
use attnsmith::Kernels;

pub struct Entry {
    pub key: Key,
    pub specs: &'static [&'static str],
    /// The Cargo feature that would put it in the table, if it isn't there.
    pub missing_feature: Option<&'static str>,
}

/// By variant, then dims, then type.
pub fn entries() -> Vec<Entry> {
    let kernels = Kernels::builtin();
    let built =
        kernels.table().rows().map(|(key, row)| Entry { key: key.clone(), specs: row.specs, missing_feature: None });
    let absent =
        kernels.table().absent().map(|(key, row)| Entry { key, specs: row.specs, missing_feature: Some(row.feature) });
    let mut entries: Vec<Entry> = built.chain(absent).collect();
    entries.sort_by_cached_key(|Entry { key, .. }| (key.choices(), key.qk_dim, key.v_dim, key.dtype));
    entries
}

/// The entries of one spec.
pub fn of_spec(name: &str) -> Result<Vec<Entry>> {
    let (found, others): (Vec<Entry>, Vec<Entry>) =
        entries().into_iter().partition(|entry| entry.specs.contains(&name));
    if found.is_empty() {
        let mut names: Vec<&str> = others.iter().flat_map(|entry| entry.specs).copied().collect();
        names.sort_unstable();
        names.dedup();
        bail!("no shipped spec is named `{name}`; {}", did_you_mean(name, &names));
    }
    Ok(found)
}
