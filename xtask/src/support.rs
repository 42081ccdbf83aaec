//! The key table in the manual.

use std::fs;

use anyhow::{Context, Result};

use crate::tools::{cargo, output, root};

/// The table ends the page.
pub fn write() -> Result<()> {
    let table = output(&mut cargo("run --quiet --package attn-cli -- list --markdown"))?;
    let path = root().join("docs/support.md");
    let page = fs::read_to_string(&path)?;
    let start = page.find("| Variant |").context("docs/support.md has no key table")?;
    Ok(fs::write(&path, format!("{}{table}", &page[..start]))?)
}
