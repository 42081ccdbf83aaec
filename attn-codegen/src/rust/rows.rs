//! Rows for the key table, with the kernels that they point to.

use std::path::Path;

use attn_spec::{Key, Variant};
use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};

use super::Embedding;
use super::literal::ToRust;
use crate::cuda::Precompile;
use crate::{cpu, cuda};

/// Gives a back end's kernels for these entries. Without its feature, it has none.
type Embed = fn(&[&Entry], Option<&Path>) -> Result<Embedding, String>;

const SYCL: Embed = cfg_select! {
    feature = "sycl" => crate::sycl::embed,
    _ => |entries, _| Ok(Embedding::empty(entries.len())),
};
const NPU: Embed = cfg_select! {
    feature = "npu" => crate::npu::embed,
    _ => |entries, _| Ok(Embedding::empty(entries.len())),
};

/// A key that some specs ask for.
#[derive(Debug)]
pub struct Entry {
    pub key: Key,
    pub specs: Vec<String>,
    /// The Cargo feature that it needs, if that is off.
    pub missing_feature: Option<String>,
}

/// Whether to generate CUDA kernels.
#[derive(Clone, Copy, Debug)]
pub enum Cuda<'a> {
    /// attnsmith is known to be built without them.
    Omit,
    /// They are written out, and a macro of attnsmith's drops them unless it has the `cuda` feature.
    Embed(Option<Precompile<'a>>),
}

/// A module `kernels` that holds the `SET` of these entries, its `TABLE`, and a function for each custom part.
///
/// A build script has an `out_dir`, for the back ends whose compilers it runs.
pub fn kernel_set(entries: &[Entry], cuda: Cuda<'_>, out_dir: Option<&Path>) -> Result<TokenStream, String> {
    let (present, absent): (Vec<&Entry>, Vec<&Entry>) = entries.iter().partition(|e| e.missing_feature.is_none());
    let customs = entries.iter().filter_map(|entry| Some((&entry.specs, entry.key.variant.custom.as_deref()?)));
    let customs = distinct(customs.flat_map(|(specs, custom)| specs.iter().map(move |spec| (spec, custom))));
    // A score stage serves every type and dim.
    let variants = distinct(present.iter().map(|entry| &entry.key.variant));
    let cuda = cuda_module(&present, cuda)?;
    let Embedding { items: sycl_items, rows: sycl_rows } = SYCL(&present, out_dir)?;
    let Embedding { items: npu_items, rows: npu_rows } = NPU(&present, out_dir)?;
    let rows = present.iter().enumerate().map(|(row, Entry { key, specs, .. })| {
        let (sycl, npu) = (&sycl_rows[row], &npu_rows[row]);
        let (stage, key, row) = (stage_name(&key.variant), key_function(key, &specs[0]), row.to_rust());
        quote!(runtime::table::Row {
            specs: &[#(#specs),*],
            key: #key,
            cpu: cpu::#stage,
            cuda: cuda::ROWS[#row],
            sycl: #sycl,
            npu: #npu,
        })
    });
    let absent = absent.iter().map(|Entry { key, specs, missing_feature }| {
        let key = key_function(key, &specs[0]);
        quote!(runtime::table::Absent { specs: &[#(#specs),*], key: #key, feature: #missing_feature })
    });
    let stages = variants.iter().map(|variant| {
        let (name, stage) = (stage_name(variant), cpu::score_stage(&variant.program()));
        quote!(pub static #name: &::attnsmith::__private::runtime::cpu::ScoreStage = #stage;)
    });
    let custom_functions = customs.iter().map(|(spec, custom)| {
        let (name, custom) = (custom_name(spec), custom.to_rust());
        quote!(pub fn #name() -> ::std::sync::Arc<spec::Custom> { ::std::sync::Arc::new(#custom) })
    });
    Ok(quote! {
        mod kernels {
            use ::attnsmith::__private::{runtime, spec};

            pub static SET: ::attnsmith::KernelSet =
                ::attnsmith::KernelSet { rows: &[#(#rows),*], absent: &[#(#absent),*] };

            pub static TABLE: ::std::sync::LazyLock<runtime::table::Table> =
                ::std::sync::LazyLock::new(|| runtime::table::Table::new(::attnsmith::__private::CPU_LOOPS).with(SET));

            #(#custom_functions)*

            mod cpu {
                #(#stages)*
            }

            #cuda
            #sycl_items
            #npu_items
        }
    })
}

/// The function in `kernels` that builds a spec's custom part.
pub fn custom_name(spec: &str) -> Ident {
    format_ident!("custom_{spec}")
}

fn stage_name(variant: &Variant) -> Ident {
    let words: Vec<String> = ["stage".to_owned()].into_iter().chain(variant.words()).collect();
    format_ident!("{}", words.join("_").to_uppercase())
}

fn key_function(key: &Key, spec: &str) -> TokenStream {
    let (dtype, qk_dim, v_dim) = (key.dtype.to_rust(), key.qk_dim.to_rust(), key.v_dim.to_rust());
    let features = key.variant.features.to_rust();
    let custom = key.variant.custom.as_ref().map(|_| custom_name(spec));
    let custom = custom.map_or_else(|| quote!(None), |name| quote!(Some(#name())));
    let variant = quote!(spec::Variant { features: #features, custom: #custom });
    let plain = quote!(spec::Key::new(#dtype, #qk_dim, #v_dim, #variant));
    if *key == Key::new(key.dtype, key.qk_dim, key.v_dim, key.variant.clone()) {
        return quote!(|| #plain);
    }
    let (storage, quant, backward) = (key.storage.to_rust(), key.quant.to_rust(), key.backward);
    quote!(|| spec::Key { storage: #storage, quant: #quant, backward: #backward, ..#plain })
}

/// A module `cuda` with the kernels of each entry in `ROWS`.
fn cuda_module(entries: &[&Entry], cuda: Cuda<'_>) -> Result<TokenStream, String> {
    let count = entries.len().to_rust();
    let module = |items: TokenStream, rows: TokenStream| {
        quote! {
            mod cuda {
                #items
                pub static ROWS: [&[::attnsmith::__private::spec::cuda::Embedded]; #count] = #rows;
            }
        }
    };
    let without = module(quote!(), quote!([&[]; #count]));
    let Cuda::Embed(precompile) = cuda else { return Ok(without) };
    let keys: Vec<Key> = entries.iter().map(|entry| entry.key.clone()).collect();
    let Embedding { items, rows } = cuda::embed(&keys, precompile)?;
    let with = module(items, quote!([#(#rows),*]));
    Ok(quote!(::attnsmith::__private::if_cuda! { { #with } else { #without } }))
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut kept, item| {
        if !kept.contains(&item) {
            kept.push(item);
        }
        kept
    })
}
