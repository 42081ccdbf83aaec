//! Writes a build's kernels to `OUT_DIR` and, where DPC++ is configured, embeds them as shared libraries.

use std::path::Path;
use std::{fs, io};

use attn_spec::sycl::Launch;
use proc_macro2::{Literal, TokenStream};
use quote::{format_ident, quote};

use super::compiler::{Compiler, batches, list, watch_environment};
use super::{Kernel, file, kernels};
use crate::rust::{Embedding, Entry};

/// The kernels of one file.
struct Batch {
    stem: String,
    kernels: Vec<Kernel>,
}

/// The kernels of each entry, as constants. A macro has no `out_dir`, and leaves its kernels to the JIT.
pub fn embed(entries: &[&Entry], out_dir: Option<&Path>) -> Result<Embedding, String> {
    let none = Embedding::empty(entries.len());
    let Some(folder) = out_dir.map(|out_dir| out_dir.join("sycl")) else { return Ok(none) };
    watch_environment();
    let rows: Vec<Vec<Kernel>> =
        wanted(entries)?.map(|entry| entry.map_or(Vec::new(), |entry| kernels(&entry.key))).collect();
    let compiler = Compiler::for_build()?;
    let identity = compiler.as_ref().map(|it| it.version().map(|version| format!("{it:?} {version}"))).transpose()?;
    let batches = batches(compiler.as_ref(), rows.concat()).into_iter();
    let batches = batches.map(|kernels| Batch::write(kernels, identity.as_deref().unwrap_or_default(), &folder));
    let batches = batches.collect::<io::Result<Vec<Batch>>>();
    let batches = batches.map_err(|error| format!("can't write to {}: {error}", folder.display()))?;
    let Some(compiler) = compiler else { return Ok(none) };
    crate::jobs::run_all(batches.iter().collect(), |batch| batch.compile(&compiler, &folder))?;

    let library = |at: usize| format_ident!("SYCL_LIBRARY_{at}");
    let items = batches.iter().enumerate().map(|(at, batch)| {
        let (name, file) = (library(at), format!("/sycl/{}.so", batch.stem));
        quote!(static #name: &[u8] = ::core::include_bytes!(::core::concat!(::core::env!("OUT_DIR"), #file));)
    });
    let constant = |kernel: &Kernel| {
        let home = batches.iter().position(|batch| batch.kernels.iter().any(|it| it.symbol == kernel.symbol));
        embedded(kernel, &library(home.expect("every kernel is in a batch")))
    };
    let rows = rows.iter().map(|row| row.iter().map(constant).collect::<Vec<_>>());
    Ok(Embedding { items: items.collect(), rows: rows.map(|row| quote!(&[#(#row),*])).collect() })
}

/// `ATTN_SYCL_SPECS` narrows the shipped specs, and no others.
fn wanted<'a>(entries: &'a [&Entry]) -> Result<impl Iterator<Item = Option<&'a Entry>>, String> {
    let is_shipped = std::env::var("CARGO_PKG_NAME").is_ok_and(|package| package == "attnsmith");
    let names = list("ATTN_SYCL_SPECS").filter(|_| is_shipped);
    let is_known = |name: &&String| *name == "none" || entries.iter().any(|entry| entry.specs.contains(name));
    if let Some(name) = names.iter().flatten().find(|name| !is_known(name)) {
        return Err(format!("ATTN_SYCL_SPECS has `{name}`, which is not `none` or a shipped spec of these head dims"));
    }
    let is_named =
        move |entry: &&Entry| names.as_ref().is_none_or(|names| entry.specs.iter().any(|it| names.contains(it)));
    Ok(entries.iter().map(move |&entry| Some(entry).filter(&is_named)))
}

impl Batch {
    /// The file is named after its text and its compiler, so a library that is there already is the right one.
    fn write(kernels: Vec<Kernel>, compiler: &str, folder: &Path) -> io::Result<Self> {
        let text = file(&kernels);
        let hash = blake3::Hasher::new().update(compiler.as_bytes()).update(text.as_bytes()).finalize();
        let stem = format!("kernels-{}", &hash.to_hex()[..16]);
        fs::create_dir_all(folder)?;
        fs::write(folder.join(format!("{stem}.cpp")), text)?;
        Ok(Self { stem, kernels })
    }

    /// A mark that is written last tells a whole library from what a killed build leaves.
    fn compile(&self, compiler: &Compiler, folder: &Path) -> Result<(), String> {
        let [source, mark] = ["cpp", "done"].map(|extension| folder.join(&self.stem).with_extension(extension));
        if !mark.exists() {
            compiler.library(&source, Some(self.kernels[0].launch.family))?;
            fs::write(&mark, []).map_err(|error| format!("can't write {}: {error}", mark.display()))?;
        }
        Ok(())
    }
}

fn embedded(Kernel { name, symbol, launch, .. }: &Kernel, library: &proc_macro2::Ident) -> TokenStream {
    let Launch { family, rows, keys, slices, threads, local_bytes } = *launch;
    let [rows, keys, slices, threads, local_bytes] =
        [rows, keys, slices, threads, local_bytes].map(Literal::u32_unsuffixed);
    let (sycl, family) = (quote!(::attnsmith::__private::spec::sycl), format_ident!("{}", format!("{family:?}")));
    quote!(#sycl::Embedded {
        name: #name,
        symbol: #symbol,
        launch: #sycl::Launch {
            family: #sycl::Family::#family,
            rows: #rows,
            keys: #keys,
            slices: #slices,
            threads: #threads,
            local_bytes: #local_bytes,
        },
        library: #library,
    })
}
