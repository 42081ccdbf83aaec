//! The form in which each back end hands its kernels to the key table.

use std::collections::HashMap;

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};

/// Rust code that holds the kernels of some keys.
#[derive(Debug)]
pub struct Embedding {
    /// Items that must be in scope where `rows` are used.
    pub items: TokenStream,
    /// For each key, a constant slice of the back end's `Embedded` kernels.
    pub rows: Vec<TokenStream>,
}

impl Embedding {
    /// For keys without kernels.
    pub fn empty(keys: usize) -> Self {
        Self { items: quote!(), rows: vec![quote!(&[]); keys] }
    }
}

/// Sources as constants. Fragments that several kernels print alike are stored once.
#[derive(Default)]
pub struct Pieces {
    names: HashMap<String, Ident>,
    pub items: TokenStream,
}

impl Pieces {
    /// The constant that holds `text`.
    pub fn name(&mut self, text: &str) -> Ident {
        let next = self.names.len();
        let declare = || {
            let name = format_ident!("PIECE_{next}");
            self.items.extend(quote!(const #name: &str = #text;));
            name
        };
        self.names.entry(text.to_owned()).or_insert_with(declare).clone()
    }
}
