//! `attnsmith check` and `attnsmith emit`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use attn_codegen::GeneratedFile;

use crate::catalog;

#[derive(clap::Args)]
pub struct Check {
    /// Spec files
    #[arg(required = true, value_name = "FILE")]
    specs: Vec<PathBuf>,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        let mut refused = 0;
        for path in &self.specs {
            match catalog::read(path) {
                Ok(spec) => say!("{}: `{}` is valid; keys: {}", path.display(), spec.name(), spec.keys().len()),
                Err(diagnostics) => {
                    eprintln!("{diagnostics}");
                    refused += 1;
                }
            }
        }
        ensure!(refused == 0, "{refused} of {} specs are not valid", self.specs.len());
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Emit {
    /// A spec file
    #[arg(value_name = "FILE")]
    spec: PathBuf,
    /// Writes the files into this folder [default: prints them]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Replaces files that are already there with other contents
    #[arg(long, requires = "out")]
    force: bool,
}

impl Emit {
    pub fn run(&self) -> Result<()> {
        let files = catalog::read(&self.spec)?.files().map_err(Error::msg)?;
        let Some(folder) = &self.out else {
            for GeneratedFile { name, text } in files {
                say!("// File {name}\n{text}");
            }
            return Ok(());
        };
        let files: Vec<(PathBuf, String)> = files.into_iter().map(|file| (folder.join(file.name), file.text)).collect();
        for (path, text) in &files {
            let would_lose = path.exists() && fs::read(path).ok().is_none_or(|old| old != text.as_bytes());
            ensure!(
                self.force || !would_lose,
                "{} exists with other contents; pass `--force` to replace it",
                path.display()
            );
        }
        fs::create_dir_all(folder).with_context(|| format!("can't create {}", folder.display()))?;
        for (path, text) in &files {
            fs::write(path, text).with_context(|| format!("can't write {}", path.display()))?;
        }
        say!("wrote {} files to {}", files.len(), folder.display());
        Ok(())
    }
}
