//! Modules as Rust constants. A build script also writes them to `OUT_DIR`, and compiles them where CANN is configured.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use attn_npu::{Cann, HOME, INSTALL, OPTIONS};
use attn_spec::npu::Launch;
use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote};

use super::Kernel;
use crate::rust::{Embedding, Entry, Pieces};

/// Narrows what is compiled at build time to the modules whose names contain one of its words.
const FILTER: &str = "ATTN_NPU_KERNELS";

/// A row has its own module and then that of the steps, or nothing if the NPU can't serve its key.
pub fn embed(entries: &[&Entry], out_dir: Option<&Path>) -> Result<Embedding, String> {
    let rows: Vec<Option<Kernel>> = entries.iter().map(|entry| Kernel::new(&entry.key).ok()).collect();
    let steps = rows.iter().any(Option::is_some).then(Kernel::steps);
    // Keys whose head dims round alike have the same module.
    let modules: BTreeMap<&str, &Kernel> = rows.iter().chain([&steps]).flatten().map(|it| (&*it.name, it)).collect();
    let modules: Vec<&Kernel> = modules.into_values().collect();
    let compiled = out_dir.map_or(Ok(Vec::new()), |out_dir| build(&modules, &out_dir.join("npu")))?;

    let (mut items, mut pieces) = (TokenStream::new(), Pieces::default());
    for module in modules {
        let (constant, name, npu) = (constant(module), &module.name, quote!(::attnsmith::__private::spec::npu));
        let (source, file) = (module.fragments.iter().map(|(_, text)| pieces.name(text)), format!("/npu/{name}.so"));
        let library = match compiled.contains(&&**name) {
            true => quote!(Some(::core::include_bytes!(::core::concat!(::core::env!("OUT_DIR"), #file)))),
            false => quote!(None),
        };
        let Launch { rows, keys, stage_bytes, partial_bytes } = module.launch;
        items.extend(quote!(pub static #constant: #npu::Embedded = #npu::Embedded {
            name: #name,
            launch: #npu::Launch { rows: #rows, keys: #keys, stage_bytes: #stage_bytes, partial_bytes: #partial_bytes },
            source: &[#(#source),*],
            library: #library,
        };));
    }
    let row = |own: &Option<Kernel>| {
        let constants = own.iter().flat_map(|own| [own].into_iter().chain(&steps)).map(constant);
        quote!(&[#(&npu::#constants),*])
    };
    let pieces = pieces.items;
    Ok(Embedding { items: quote!(mod npu { #pieces #items }), rows: rows.iter().map(row).collect() })
}

fn constant(module: &Kernel) -> Ident {
    format_ident!("{}", module.name.to_uppercase())
}

/// Writes each module's source, and gives the names of those that it has compiled too.
fn build<'a>(modules: &[&'a Kernel], folder: &Path) -> Result<Vec<&'a str>, String> {
    [HOME, FILTER].iter().for_each(|name| println!("cargo::rerun-if-env-changed={name}"));
    let file = |module: &Kernel, extension: &str| folder.join(format!("{}.{extension}", module.name));
    let unwritten = |error| format!("can't write to {}: {error}", folder.display());
    fs::create_dir_all(folder).map_err(unwritten)?;
    modules.iter().try_for_each(|module| fs::write(file(module, "asc"), module.source())).map_err(unwritten)?;
    let Some(cann) = Cann::configured().filter(|_| env::var_os("DOCS_RS").is_none()) else {
        println!("cargo::warning=the Ascend C kernels are in {}, uncompiled; to run them, {INSTALL}", folder.display());
        return Ok(Vec::new());
    };
    let mut build = cc::Build::new();
    build.cpp(true).compiler(cann.bisheng()?).no_default_flags(true).inherit_rustflags(false).flags(OPTIONS);
    let bisheng = build.try_get_compiler().map_err(|error| error.to_string())?;
    let filter = env::var(FILTER).unwrap_or_default();
    let is_wanted = |module: &&Kernel| filter.split(',').any(|word| module.name.contains(word.trim()));
    let wanted: Vec<&Kernel> = modules.iter().copied().filter(is_wanted).collect();
    crate::jobs::run_all(wanted.clone(), |module| {
        fs::write(file(module, "so"), Cann::compile(bisheng.to_command(), &file(module, "asc"))?).map_err(unwritten)
    })?;
    Ok(wanted.into_iter().map(|module| &*module.name).collect())
}
