//! Where a GPU's tuning tables are, and what they say of one kernel.

use std::io;
use std::path::PathBuf;

use attn_codegen::cuda::schedule::{self, Class, Schedule, Space, TableError, TuningTable};
use attn_spec::Key;
use etcetera::BaseStrategy;

use super::follow::Loaded;
use super::{VARIABLE, warn};

/// The tables of one GPU. Of two entries for a call, the earlier table's counts.
#[derive(Default)]
pub struct Tables {
    /// Each with how messages name it.
    tables: Vec<(String, TuningTable)>,
    pub(super) loaded: Loaded,
}

/// What a table says of one class.
pub(super) struct Choice {
    pub class: Class,
    pub schedule: Schedule,
    pub note: String,
}

impl Tables {
    /// These alone, each with how messages name it.
    pub fn new(tables: Vec<(String, TuningTable)>) -> Self {
        for (name, table) in &tables {
            for slot in table.entries.keys().filter(|slot| !slot.is_known()) {
                warn(&format!("{slot} of {name} is skipped: this version of attnsmith has no such family or class"));
            }
        }
        Self { tables, loaded: Loaded::default() }
    }

    /// The user's and the shipped one.
    pub fn of(gpu: &str) -> Self {
        if std::env::var_os(VARIABLE).is_some_and(|value| value == "off") {
            return Self::default();
        }
        let users = Self::users_path(gpu).and_then(|path| {
            let name = format!("the tuning table {}", path.display());
            match TuningTable::read(&path, gpu) {
                Ok(table) => return Some((name, table)),
                Err(TableError::Unreadable(error)) if is_absent(&error) && named_path().is_none() => {}
                Err(error) => warn(&format!("{name} is ignored, because it {error}")),
            }
            None
        });
        let shipped = schedule::shipped(gpu).map(|table| ("the shipped tuning table".to_owned(), table));
        Self::new(users.into_iter().chain(shipped).collect())
    }

    /// Where the user's table for a GPU is, or would be. `None` if the user has no home.
    pub fn users_path(gpu: &str) -> Option<PathBuf> {
        let file = gpu.to_ascii_lowercase().replace(|next: char| !next.is_ascii_alphanumeric(), "-") + ".toml";
        let usual = || Some(etcetera::choose_base_strategy().ok()?.config_dir().join("attnsmith").join("tuning"));
        named_path().or_else(|| Some(usual()?.join(file)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tables.iter().all(|(_, table)| table.entries.is_empty())
    }

    /// Whether any entry is for this key.
    pub(super) fn mention(&self, key: &Key) -> bool {
        let words = schedule::Slot::words(&attn_codegen::cuda::rounded(key));
        self.tables.iter().flat_map(|(_, table)| table.entries.keys()).any(|slot| slot.key == words)
    }

    /// For each class whose first legal entry is not the default schedule.
    pub(super) fn choices(&self, space: &Space) -> Vec<Choice> {
        let choose = |&class: &Class| {
            let slot = space.slot(class);
            let legal = self.tables.iter().find_map(|(name, table)| {
                let settings = &table.entries.get(&slot)?.settings;
                let skip = |reason: &String| warn(&format!("{slot} of {name} is skipped: {reason}"));
                let schedule = space.resolve(settings).inspect_err(skip).ok()?;
                Some(Choice { class, schedule, note: format!("{name} chose {settings} for {} calls", slot.class) })
            });
            legal.filter(|choice| choice.schedule != space.default)
        };
        Class::all(space.family).iter().filter_map(choose).collect()
    }
}

fn named_path() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).filter(|value| !value.is_empty() && value != "off").map(PathBuf::from)
}

/// A service's home is often missing, or no folder.
fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

#[test]
fn the_first_legal_entry_counts_and_an_empty_one_means_the_default() {
    use attn_spec::cuda::{Family, SHARED_SM90};
    let table = |name: &str, entries| {
        let text = format!("version = 1\ngpu = 'A'\n[decode.d64]\n{entries}");
        (name.to_owned(), TuningTable::parse(&text).unwrap())
    };
    let users = table("mine", "small = { stages = 3 }\nlarge = { stages = 99 }\nhuge = {}");
    let tables = Tables::new(vec![users, table("theirs", "small.stages = 4\nlarge.stages = 4\nhuge.stages = 4")]);
    let key = |dim| Key::new(attn_spec::DType::F16, dim, dim, Default::default());
    let choices = tables.choices(&Space::new(&key(64), Family::Decode, SHARED_SM90).unwrap());
    let notes: Vec<String> = choices.into_iter().map(|choice| choice.note).collect();
    assert_eq!(notes, ["mine chose stages=3 for small calls", "theirs chose stages=4 for large calls"]);
    assert!(tables.mention(&key(56)) && !tables.mention(&key(128)));
}
