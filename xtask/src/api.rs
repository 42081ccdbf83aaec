//! The names that the Rust crates promise, as their rustdoc shows them, against the list in `docs/api.txt`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::lint::rustdoc;
use crate::tools::{root, target_dir};

const LIST: &str = "docs/api.txt";
/// How rustdoc's anchors of an item's members start.
const MEMBERS: [&str; 5] = ["method.", "tymethod.", "associatedconstant.", "variant.", "structfield."];
/// From the first of these on, a page has the members of other items.
const OTHERS: [&str; 6] = [
    "deref-methods",
    "trait-implementations",
    "synthetic-implementations",
    "blanket-implementations",
    "foreign-impls",
    "implementors",
];
/// Their members are those of other crates.
const BORROWED: [&str; 3] = ["f16", "bf16", "Result"];

/// Each item's path, and its members.
type Items = BTreeMap<String, BTreeSet<String>>;

/// The rustdoc must have been built.
pub fn check() -> Result<()> {
    let (listed, built) = (names(&fs::read_to_string(root().join(LIST))?), names(&listing()?));
    let [gone, new] = [listed.difference(&built), built.difference(&listed)].map(Vec::from_iter);
    ensure!(gone.is_empty(), "{LIST} promises {gone:?}, which the crates no longer document");
    ensure!(new.is_empty(), "{new:?} would be promised for good; hide them, or add them with `cargo xtask api`");
    Ok(())
}

pub fn write() -> Result<()> {
    rustdoc()?;
    Ok(fs::write(root().join(LIST), listing()?)?)
}

/// A line for each item: its path, and then its members.
fn listing() -> Result<String> {
    let mut items = Items::new();
    for name in ["attnsmith", "attn_codegen"] {
        read_module(&target_dir().join("doc").join(name), name, &mut items)?;
    }
    let line = |(path, members): (String, BTreeSet<String>)| members.iter().fold(path, |line, it| line + " " + it);
    Ok(items.into_iter().map(|item| line(item) + "\n").collect())
}

fn read_module(folder: &Path, module: &str, items: &mut Items) -> Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        match entry.file_name().to_string_lossy().split('.').collect::<Vec<_>>()[..] {
            [inner] => read_module(&entry.path(), &format!("{module}::{inner}"), items)?,
            [_kind, name, "html"] => {
                let page = fs::read_to_string(entry.path())?;
                if !page.contains("http-equiv=\"refresh\"") {
                    let members = if BORROWED.contains(&name) { BTreeSet::new() } else { members(&page) };
                    items.insert(format!("{module}::{name}"), members);
                }
            }
            ["index", "html"] => {
                let page = fs::read_to_string(entry.path())?;
                let exported = anchors(&page).filter_map(|anchor| anchor.strip_prefix("reexport."));
                items.extend(exported.map(|name| (format!("{module}::{name}"), BTreeSet::new())));
            }
            _ => {}
        }
    }
    Ok(())
}

fn anchors(page: &str) -> impl Iterator<Item = &str> {
    page.split(" id=\"").skip(1).filter_map(|rest| rest.split('"').next())
}

fn members(page: &str) -> BTreeSet<String> {
    let own = anchors(page).take_while(|anchor| !OTHERS.iter().any(|start| anchor.starts_with(start)));
    let names = own.filter_map(|anchor| MEMBERS.iter().find_map(|start| anchor.strip_prefix(start)));
    // A second member of one name has a number after a hyphen.
    names.filter(|name| !name.contains(['-', '.'])).map(str::to_owned).collect()
}

fn names(listing: &str) -> BTreeSet<String> {
    let of_line = |line: &str| {
        let (path, members) = line.split_once(' ').unwrap_or((line, ""));
        members
            .split_whitespace()
            .map(|member| format!("{path}::{member}"))
            .chain([path.to_owned()])
            .collect::<Vec<_>>()
    };
    listing.lines().flat_map(of_line).collect()
}
