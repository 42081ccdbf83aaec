//! Writes entries into a table's file.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use attn_codegen::cuda::schedule::{Entry, Slot, TableError, TuningTable};
use tempfile::NamedTempFile;

pub struct Store {
    pub path: PathBuf,
    gpu: String,
}

impl Store {
    /// Fails now if a merge would, so that no tuning is lost.
    pub fn open(path: &Path, gpu: &str) -> Result<Self> {
        // A link stays a link.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let store = Self { path, gpu: gpu.to_owned() };
        store.read()?;
        fs::create_dir_all(store.folder()).and_then(|()| store.draft()).with_context(|| store.refusal())?;
        Ok(store)
    }

    /// A file that isn't there is an empty table.
    pub fn read(&self) -> Result<TuningTable> {
        match TuningTable::read(&self.path, &self.gpu) {
            Ok(table) => Ok(table),
            Err(TableError::Unreadable(error)) if error.kind() == ErrorKind::NotFound => {
                Ok(TuningTable::new(&self.gpu))
            }
            Err(error) => {
                bail!(
                    "{} {error}. It is left as it is; move it away, or name another with `--out`",
                    self.path.display()
                )
            }
        }
    }

    /// Sets or removes these entries, and keeps all others. The file changes by a rename, or not at all.
    pub fn merge(&self, changes: Vec<(Slot, Option<Entry>)>) -> Result<()> {
        // Commands on several GPUs may share the file. Where a folder can't be locked, the last to write wins.
        let _lock = File::open(self.folder()).and_then(|folder| folder.lock().map(|()| folder));
        let mut table = self.read()?;
        for (slot, entry) in changes {
            match entry {
                Some(entry) => table.entries.insert(slot, entry),
                None => table.entries.remove(&slot),
            };
        }
        let write = || {
            let mut draft = self.draft()?;
            draft.write_all(table.to_string().as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(&self.path).map(drop).map_err(|error| error.error)
        };
        write().with_context(|| self.refusal())
    }

    /// With the file's permissions, or those of any new file.
    fn draft(&self) -> std::io::Result<NamedTempFile> {
        let draft = tempfile::Builder::new().make_in(self.folder(), |path| File::create_new(path))?;
        if let Ok(old) = self.path.metadata() {
            draft.as_file().set_permissions(old.permissions())?;
        }
        Ok(draft)
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn refusal(&self) -> String {
        format!("can't write {}", self.path.display())
    }
}

#[cfg(test)]
mod tests {
    use attn_codegen::cuda::schedule::Settings;

    use super::*;

    fn slot(class: &str) -> Slot {
        Slot { family: "hopper".into(), key: "d64".into(), class: class.into() }
    }

    fn keys(count: u32) -> Option<Entry> {
        Some(Entry { settings: Settings(vec![("keys".into(), count)]), speedup: Some(1.5) })
    }

    #[test]
    fn a_merge_keeps_what_others_wrote_and_what_it_does_not_know() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("new/table.toml"), "A").unwrap();
        let others = "version = 1\ngpu = 'A'\n[hopper.d64]\nshort = { keys = 1 }\n[later.'a b']\nc = { d = 4 }";
        fs::write(&store.path, others).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| store.merge(vec![(slot("short"), None), (slot("medium"), keys(96))]).unwrap());
            store.merge(vec![(slot("long"), keys(128))]).unwrap();
        });
        let expected = "[hopper.\"d64\"]\nlong = { keys = 128, speedup = 1.500 }\n\
                        medium = { keys = 96, speedup = 1.500 }\n\n[later.\"a b\"]\nc = { d = 4 }\n";
        assert!(fs::read_to_string(&store.path).unwrap().ends_with(expected));
        assert_eq!(store.folder().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_file_that_is_no_table_of_this_gpu_is_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("table.toml");
        let store = Store::open(&path, "A").unwrap();
        for (text, word) in [("notes", "damaged"), ("version = 1\ngpu = 'B'", "for B"), ("version = 2", "version 2")] {
            fs::write(&path, text).unwrap();
            for error in [Store::open(&path, "A").err(), store.merge(vec![(slot("long"), keys(64))]).err()] {
                assert!(error.unwrap().to_string().contains(word));
            }
            assert_eq!(fs::read_to_string(&path).unwrap(), text);
        }
        assert!(Store::open(folder.path(), "A").is_err() && Store::open(&path.join("inside"), "A").is_err());
    }
}
