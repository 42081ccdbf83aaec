//! A spec as it was written, and readers for its kinds of value.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use attn_spec::Setting;
use proc_macro2::TokenStream;

use crate::diagnostic::{Fault, Place};

/// A name and its value.
#[derive(Debug)]
pub struct Field {
    pub name: String,
    pub place: Place,
    pub value: Value,
}

#[derive(Debug)]
pub struct Value {
    pub data: Data,
    pub place: Place,
}

#[derive(Debug)]
pub enum Data {
    Bool(bool),
    Int(i64),
    Float(f64),
    /// With the offset of its first character, if a file holds it without escapes.
    Text(String, Option<usize>),
    /// An expression in a macro.
    Code(TokenStream),
    List(Vec<Value>),
    Table(Vec<Field>),
    /// Something that no field takes, such as a date.
    Other,
}

/// The most values in a list, which bounds the work before the kernel count is known.
const MAX_LIST_LEN: usize = 64;

impl Value {
    /// The fault for a value of the wrong kind.
    pub fn expected(&self, what: &str) -> Fault {
        let found = match &self.data {
            Data::Bool(value) => format!("`{value}`"),
            Data::Int(value) => format!("`{value}`"),
            Data::Float(value) => format!("`{value:?}`"),
            Data::Text(text, _) => format!("the text {:?}", format!("{text:.40}")),
            Data::List(_) => "a list".to_owned(),
            Data::Table(_) => "a table".to_owned(),
            Data::Code(_) | Data::Other => "something else".to_owned(),
        };
        self.place.fault(format!("expected {what}, found {found}"))
    }

    pub fn flag(&self) -> Result<bool, Fault> {
        if let Data::Bool(flag) = self.data { Ok(flag) } else { Err(self.expected("`true` or `false`")) }
    }

    pub fn text(&self) -> Result<&str, Fault> {
        if let Data::Text(text, _) = &self.data { Ok(text) } else { Err(self.expected("a name")) }
    }

    pub fn named<T: FromStr<Err: Display>>(&self) -> Result<T, Fault> {
        self.text()?.parse().map_err(|error| self.place.fault(error))
    }

    pub fn integer(&self, range: RangeInclusive<usize>) -> Result<usize, Fault> {
        let value = if let Data::Int(value) = self.data { usize::try_from(value).ok() } else { None };
        let refusal = || self.expected(&format!("an integer from {} to {}", range.start(), range.end()));
        value.filter(|value| range.contains(value)).ok_or_else(refusal)
    }

    pub fn positive(&self) -> Result<f32, Fault> {
        let value = match self.data {
            Data::Int(value) => value as f32,
            Data::Float(value) => value as f32,
            _ => f32::NAN,
        };
        if value > 0.0 && value.is_normal() { Ok(value) } else { Err(self.expected("a positive, finite number")) }
    }

    /// One value or a list of distinct ones, sorted.
    pub fn choices<T: Ord>(&self, read: impl Fn(&Self) -> Result<T, Fault>) -> Result<Vec<T>, Fault> {
        let Data::List(items) = &self.data else { return Ok(vec![read(self)?]) };
        if !(1..=MAX_LIST_LEN).contains(&items.len()) {
            return Err(self.place.fault(format!("a list has 1 to {MAX_LIST_LEN} values, not {}", items.len())));
        }
        let mut choices = Vec::new();
        for item in items {
            let choice = read(item)?;
            match choices.binary_search(&choice) {
                Ok(_) => return Err(item.place.fault("this value is already in the list; remove it")),
                Err(position) => choices.insert(position, choice),
            }
        }
        Ok(choices)
    }

    /// `false`, `true` or a list of both.
    pub fn switch<T>(&self) -> Result<Setting<T>, Fault> {
        Ok(match self.choices(Self::flag)?[..] {
            [false] => Setting::Off,
            [true] => Setting::On,
            _ => Setting::Either,
        })
    }

    /// A [`switch`](Self::switch), or the value that `fixed` reads.
    pub fn setting<T>(&self, fixed: impl Fn(&Self) -> Result<T, Fault>) -> Result<Setting<T>, Fault> {
        match self.data {
            Data::Bool(_) | Data::List(_) => self.switch(),
            _ => fixed(self).map(Setting::Fixed),
        }
    }
}
