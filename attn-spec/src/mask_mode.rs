//! Which mask tensors a call has.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Features, parse_name};

/// Key padding, a query-by-key mask, both or neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MaskMode {
    /// The query-by-key mask.
    pub full: Option<FullMask>,
    /// Whether there is key padding.
    pub key_padding: bool,
}

/// The elements of a query-by-key mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FullMask {
    /// They hide or show a key.
    Boolean,
    /// They are added, and have the type of Q.
    Additive,
    /// They are added, and have this type.
    AdditiveOf(DType),
}

impl MaskMode {
    /// The mode of a kernel with these features.
    pub fn of(features: Features) -> Self {
        let full = |dtype: DType| if dtype.is_float() { FullMask::AdditiveOf(dtype) } else { FullMask::Boolean };
        Self { full: features.mask.map(full), key_padding: features.key_padding }
    }

    /// Whether `true_hides` has something to apply to.
    pub fn has_booleans(self) -> bool {
        self.key_padding || self.full == Some(FullMask::Boolean)
    }

    /// The features of a kernel for `dtype` that has these masks and nothing else.
    pub fn features(self, dtype: DType, true_hides: bool) -> Features {
        let mask = self.full.map(|full| match full {
            FullMask::Boolean => DType::Bool,
            FullMask::Additive => dtype,
            FullMask::AdditiveOf(own) => own,
        });
        let true_hides = true_hides && self.has_booleans();
        Features { key_padding: self.key_padding, mask, true_hides, ..Features::default() }
    }
}

impl fmt::Display for MaskMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let full = self.full.map(|full| match full {
            FullMask::Boolean => "boolean".to_owned(),
            FullMask::Additive => "additive".to_owned(),
            FullMask::AdditiveOf(dtype) => format!("additive_{dtype}"),
        });
        let parts: Vec<String> = self.key_padding.then(|| "key_padding".to_owned()).into_iter().chain(full).collect();
        f.pad(&if parts.is_empty() { "none".to_owned() } else { parts.join("+") })
    }
}

impl FromStr for MaskMode {
    type Err = String;

    /// One name, or `key_padding` and a full mask joined by `+`.
    fn from_str(text: &str) -> Result<Self, String> {
        let padding = Self { key_padding: true, full: None };
        let full = |full| Self { key_padding: false, full: Some(full) };
        let names = [
            ("none", Self::default()),
            ("key_padding", padding),
            ("boolean", full(FullMask::Boolean)),
            ("additive", full(FullMask::Additive)),
            ("additive_f32", full(FullMask::AdditiveOf(DType::F32))),
            ("additive_f16", full(FullMask::AdditiveOf(DType::F16))),
            ("additive_bf16", full(FullMask::AdditiveOf(DType::Bf16))),
        ];
        let parts = text.split('+').map(|part| parse_name("mask mode", part, &names).map_err(|e| e.to_string()));
        match parts.collect::<Result<Vec<Self>, String>>()?[..] {
            [only] => Ok(only),
            [a, b] if [a, b].contains(&padding) && a.full != b.full => Ok(Self { full: a.full.or(b.full), ..padding }),
            _ => Err("`+` joins `key_padding` to one full mask; list other modes as `[a, b]`".to_owned()),
        }
    }
}
