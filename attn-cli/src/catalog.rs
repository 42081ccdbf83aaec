//! The keys of the shipped specs, whether or not this build's features include them.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use attn_codegen::Spec;
use attn_spec::{Key, did_you_mean};
use attnsmith::{DType, Kernels};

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
    ensure!(
        !is_path(name),
        "`{name}` is a path, but only a shipped spec's name will do; `attnsmith check` reads files"
    );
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

fn is_path(spec: &str) -> bool {
    spec.contains(['.', '/', '\\'])
}

/// The spec in a file.
pub fn read(path: &Path) -> Result<Spec> {
    let name = path.display().to_string();
    ensure!(!path.is_dir(), "{name} is a folder; name its files, as in `{}`", path.join("*.toml").display());
    let is_shipped = !path.exists() && of_spec(&name).is_ok();
    ensure!(!is_shipped, "`{name}` is a shipped spec, but only a file will do; it is specs/{name}.toml in the source");
    Ok(Spec::read(path)?)
}

/// Narrows the keys of the specs that a command is given.
#[derive(clap::Args)]
pub struct Filter {
    /// Only these types
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<DType>,
    /// Only these head dims
    #[arg(long, value_delimiter = ',')]
    dim: Vec<usize>,
}

impl Filter {
    /// Of shipped specs and of spec files, or without any of every shipped spec.
    pub fn keys(&self, specs: &[String]) -> Result<Vec<Key>> {
        let keys_of = |entries: Vec<Entry>| entries.into_iter().map(|entry| entry.key).collect::<Vec<_>>();
        let mut keys = if specs.is_empty() { keys_of(entries()) } else { Vec::new() };
        for spec in specs {
            let mut more = if is_path(spec) { read(Path::new(spec))?.keys() } else { keys_of(of_spec(spec)?) };
            more.retain(|key| !keys.contains(key));
            keys.extend(more);
        }
        keys.retain(|key| self.dtype.is_empty() || self.dtype.contains(&key.dtype));
        keys.retain(|key| self.dim.is_empty() || self.dim.contains(&key.qk_dim));
        ensure!(!keys.is_empty(), "no key has that type and head dim; `attnsmith list` prints the shipped ones");
        Ok(keys)
    }
}
