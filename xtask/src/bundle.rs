//! What a machine with a GPU and no Rust needs to run the GPU checks.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::cases;
use crate::tools::{cargo, root, run, target_dir};

const PROGRAMS: [&str; 2] = ["attnsmith", "conformance"];

pub fn write() -> Result<()> {
    // The release profile strips.
    run(&mut cargo("build --release --package attn-cli --package attn-conformance"))?;
    let bundle = root().join(".carry");
    for program in PROGRAMS {
        copy(&target_dir().join("release").join(program), &bundle.join(program))?;
    }
    copy(&root().join("xtask/gpu-checks"), &bundle.join("gpu-checks"))?;
    let cases = cases::folder()?;
    copy(&cases.join("check.py"), &bundle.join("cases/check.py"))?;
    for group in cases::GROUPS {
        for file in cases.join(group).read_dir()? {
            let file = file?;
            copy(&file.path(), &bundle.join("cases").join(group).join(file.file_name()))?;
        }
    }
    println!("copy .carry/ to the GPU machine, and run .carry/gpu-checks there");
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let attempt = || {
        to.parent().map(fs::create_dir_all).transpose()?;
        // An earlier copy may be read-only, as its source is.
        to.exists().then(|| fs::remove_file(to)).transpose()?;
        fs::copy(from, to)
    };
    attempt().map(drop).with_context(|| format!("can't copy {} to {}", from.display(), to.display()))
}
