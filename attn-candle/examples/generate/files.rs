//! A model's files, from a folder or from the Hugging Face Hub.

use std::path::{Path, PathBuf};

use anyhow::Result;
use etcetera::BaseStrategy;
use tempfile::NamedTempFile;

/// The path of one file. Unless `model` is a folder, it is downloaded once into the user's cache.
pub fn find(model: &str, name: &str) -> Result<PathBuf> {
    let folder = Path::new(model);
    if folder.is_dir() || folder.is_absolute() || model.starts_with('.') {
        return Ok(folder.join(name).canonicalize()?);
    }
    let folder = etcetera::choose_base_strategy()?.cache_dir().join("attn-candle").join(model.replace('/', "--"));
    let path = folder.join(name);
    if !path.exists() {
        let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
        let mut body = ureq::get(&format!("{hub}/{model}/resolve/main/{name}")).call()?.into_reader();
        eprintln!("downloading {}", path.display());
        std::fs::create_dir_all(&folder)?;
        // It gets its name only when it is whole.
        let mut file = NamedTempFile::new_in(&folder)?;
        std::io::copy(&mut body, &mut file)?;
        file.persist(&path)?;
    }
    Ok(path)
}
