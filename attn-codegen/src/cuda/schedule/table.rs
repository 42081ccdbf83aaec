//! A tuning table and its text, which docs/tuning.md describes. Users store it, so version 1 must always open.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::io::{self, Read};
use std::path::Path;

use attn_spec::Key;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::knobs::FAMILIES;
use super::{Class, Settings};
use crate::diagnostic::line_and_column;

const VERSION: u32 = 1;
const MAX_FILE_BYTES: usize = 4 << 20;
const SPEEDUP: &str = "speedup";

/// The schedules that were fastest on one model of GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct TuningTable {
    /// As the driver names it.
    pub gpu: String,
    /// Those that this version can't use are here too, so that rewriting the file keeps them.
    pub entries: BTreeMap<Slot, Entry>,
}

/// Which calls an entry is for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    /// Of the kernel.
    pub family: String,
    /// As [`words`](Self::words) gives it.
    pub key: String,
    /// Of the shape.
    pub class: String,
}

/// A schedule that was chosen.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Without any, it stands for the default schedule.
    pub settings: Settings,
    /// Over the default, when it was measured. It is only for people.
    pub speedup: Option<f64>,
}

/// Why a table can't be used. The message follows the file's name.
#[derive(Debug, thiserror::Error)]
pub enum TableError {
    /// The file is missing, or can't be opened.
    #[error("can't be read: {0}")]
    Unreadable(#[from] io::Error),
    /// It isn't a table.
    #[error("is damaged: {0}")]
    Damaged(String),
    /// It is a table for another GPU, or of a later version.
    #[error("is foreign: {0}")]
    Foreign(String),
}

impl Slot {
    /// A key's words, without its type.
    pub fn words(key: &Key) -> String {
        key.words()[1..].join(" ")
    }

    /// Whether this version has such a family, and the family such a class.
    pub fn is_known(&self) -> bool {
        let family = FAMILIES.iter().find(|(_, name, _)| *name == self.family);
        family.is_some_and(|(family, ..)| Class::all(*family).iter().any(|class| class.name() == self.class))
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", Name(&self.family), Name(&self.key), Name(&self.class))
    }
}

impl TuningTable {
    /// One without entries.
    pub fn new(gpu: &str) -> Self {
        Self { gpu: gpu.to_owned(), entries: BTreeMap::new() }
    }

    /// The table in a file, which must be for `gpu`.
    pub fn read(path: &Path, gpu: &str) -> Result<Self, TableError> {
        // Opening a pipe could wait for ever.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a file").into());
        }
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > MAX_FILE_BYTES {
            return Err(TableError::Damaged(format!("it is over {MAX_FILE_BYTES} bytes")));
        }
        let table = Self::parse(str::from_utf8(&bytes).map_err(|_| TableError::Damaged("it is not UTF-8".into()))?)?;
        if table.gpu != gpu {
            return Err(TableError::Foreign(format!("it is for {}, and this GPU is {gpu}", table.gpu)));
        }
        Ok(table)
    }

    /// The inverse of `to_string`.
    pub fn parse(text: &str) -> Result<Self, TableError> {
        let reader = Reader(text);
        let invalid = |error: toml::de::Error| reader.damage(error.span().map_or(0, |it| it.start), error.message());
        let top = DeTable::parse(text).map_err(invalid)?.into_inner();
        let field = |name| top.get(name).ok_or_else(|| TableError::Damaged(format!("it has no `{name}`")));
        let version = reader.number(field("version")?)?;
        if version != VERSION {
            return Err(TableError::Foreign(format!("it has version {version}, and this attnsmith reads {VERSION}")));
        }
        let gpu = field("gpu")?;
        let mut table = Self::new(gpu.get_ref().as_str().ok_or_else(|| reader.expected("a string", gpu))?);
        for (family, keys) in in_order(&top).filter(|(name, _)| !["version", "gpu"].contains(name)) {
            for (key, classes) in reader.fields(keys)? {
                for (class, entry) in reader.fields(classes)? {
                    let slot = Slot { family: family.to_owned(), key: key.to_owned(), class: class.to_owned() };
                    table.entries.insert(slot, reader.entry(entry)?);
                }
            }
        }
        Ok(table)
    }
}

impl fmt::Display for TuningTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Written by `attnsmith tune`.\nversion = {VERSION}\ngpu = {}", Quoted(&self.gpu))?;
        let mut heading = None;
        for (Slot { family, key, class }, Entry { settings, speedup }) in &self.entries {
            if heading.replace((family, key)) != Some((family, key)) {
                writeln!(f, "\n[{}.{}]", Name(family), Quoted(key))?;
            }
            let numbers = settings.0.iter().map(|(name, value)| format!(" {} = {value}", Name(name)));
            let fields: Vec<String> = numbers.chain(speedup.map(|gain| format!(" {SPEEDUP} = {gain:.3}"))).collect();
            writeln!(f, "{} = {{{} }}", Name(class), fields.join(","))?;
        }
        Ok(())
    }
}

type Value<'a> = Spanned<DeValue<'a>>;

/// The text, for the lines in messages.
struct Reader<'a>(&'a str);

impl Reader<'_> {
    fn damage(&self, offset: usize, message: &str) -> TableError {
        TableError::Damaged(format!("line {}: {message}", line_and_column(self.0, offset).0))
    }

    fn expected(&self, what: &str, value: &Value<'_>) -> TableError {
        self.damage(value.span().start, &format!("expected {what}"))
    }

    fn fields<'a>(&self, value: &'a Value<'a>) -> Result<impl Iterator<Item = (&'a str, &'a Value<'a>)>, TableError> {
        value.get_ref().as_table().map(in_order).ok_or_else(|| self.expected("a table", value))
    }

    fn number(&self, value: &Value<'_>) -> Result<u32, TableError> {
        let number = value.get_ref().as_integer().and_then(|it| u32::from_str_radix(it.as_str(), it.radix()).ok());
        number.ok_or_else(|| self.expected("a whole number", value))
    }

    fn entry(&self, value: &Value<'_>) -> Result<Entry, TableError> {
        let mut entry = Entry::default();
        for (name, value) in self.fields(value)? {
            match (name, value.get_ref().as_float().and_then(|it| it.as_str().parse::<f64>().ok())) {
                (SPEEDUP, Some(speedup)) if speedup.is_finite() => entry.speedup = Some(speedup),
                (SPEEDUP, _) => entry.speedup = Some(self.number(value)?.into()),
                _ => entry.settings.0.push((name.to_owned(), self.number(value)?)),
            }
        }
        Ok(entry)
    }
}

fn in_order<'a>(table: &'a DeTable<'a>) -> impl Iterator<Item = (&'a str, &'a Value<'a>)> {
    let mut fields: Vec<_> = table.iter().collect();
    fields.sort_by_key(|(name, _)| name.span().start);
    fields.into_iter().map(|(name, value)| (&**name.get_ref(), value))
}

/// A string of TOML.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|next| match next {
            _ if next.is_control() || "\"\\".contains(next) => write!(f, "\\u{:04X}", u32::from(next)),
            _ => f.write_char(next),
        })?;
        f.write_char('"')
    }
}

/// A key of TOML, in quotes if it needs them.
struct Name<'a>(&'a str);

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_bare = !self.0.is_empty() && self.0.chars().all(|next| next.is_ascii_alphanumeric() || next == '_');
        if is_bare { f.write_str(self.0) } else { Quoted(self.0).fmt(f) }
    }
}
