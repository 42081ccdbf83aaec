//! `attnsmith list`.

use anyhow::Result;
use attn_codegen::cuda::launches;
use attn_codegen::features_of;
use attn_spec::Key;
use attn_spec::cuda::{Family, Launch, SHARED_SM86};

use crate::catalog::{self, Entry};

#[derive(clap::Args)]
pub struct List {
    /// Prints only the keys of this shipped spec
    #[arg(value_name = "NAME")]
    spec: Option<String>,
    /// Prints a Markdown table, which is the same for every choice of Cargo features
    #[arg(long)]
    markdown: bool,
}

impl List {
    pub fn run(&self) -> Result<()> {
        let entries = self.spec.as_deref().map_or_else(|| Ok(catalog::entries()), catalog::of_spec)?;
        if self.markdown { print_markdown(&entries) } else { print_plain(&entries) }
    }
}

fn print_plain(entries: &[Entry]) -> Result<()> {
    let width = entries.iter().map(|entry| entry.key.to_string().len()).max().unwrap_or(0);
    say!("{:width$}  {:12}  specs", "key", "built");
    for Entry { key, specs, missing_feature } in entries {
        let built = missing_feature.map_or_else(|| "yes".to_owned(), |feature| format!("no: {feature}"));
        say!("{key:width$}  {built:12}  {}", specs.join(", "));
    }
    Ok(())
}

/// One line for keys that differ only in their type.
fn print_markdown(entries: &[Entry]) -> Result<()> {
    say!("| Variant | Head dim | Types | `wgmma` | `mma.sync` | Features | Specs |\n{}|", "| --- ".repeat(7));
    let without_type = |key: &Key| (key.qk_dim, key.v_dim, key.choices());
    for group in entries.chunk_by(|a, b| without_type(&a.key) == without_type(&b.key)) {
        let (qk_dim, v_dim, words) = without_type(&group[0].key);
        let variant = if words.is_empty() { "plain".to_owned() } else { words.join(", ") };
        let dims = if qk_dim == v_dim { qk_dim.to_string() } else { format!("{qk_dim}, V {v_dim}") };
        let (all, hopper) = (types(group, |_| true), types(group, |launch| launch.family.needs_wgmma()));
        let ampere = types(group, |launch| {
            matches!(launch.family, Family::Ampere | Family::Decode) && launch.shared_bytes <= SHARED_SM86
        });
        let features = features_of(&group[0].key).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
        let mut specs: Vec<&str> = group.iter().flat_map(|entry| entry.specs).copied().collect();
        specs.sort_unstable();
        specs.dedup();
        say!("| {variant} | {dims} | {all} | {hopper} | {ampere} | {features} | {} |", specs.join(", "));
    }
    Ok(())
}

/// The types of the keys that have a CUDA kernel of some kind.
fn types(group: &[Entry], is_of_kind: fn(Launch) -> bool) -> String {
    let served = group.iter().filter(|entry| launches(&entry.key).into_iter().any(is_of_kind));
    let names: Vec<&str> = served.map(|entry| entry.key.dtype.name()).collect();
    if names.is_empty() { "none".to_owned() } else { names.join(", ") }
}
