//! Kernels as Rust constants, with their machine code if architectures are named.

use std::path::Path;

use attn_nvrtc::Compiler;
use attn_spec::Key;
use attn_spec::cuda::{Family, Launch, shared_bytes_of};
use proc_macro2::{Literal, TokenStream};
use quote::{format_ident, quote};

use super::{Kernel, kernels};
use crate::rust::{Embedding, Pieces};

/// Compiling at build time.
#[derive(Clone, Copy, Debug)]
pub struct Precompile<'a> {
    /// As in `ATTN_CUDA_ARCHS`: `80,90a`.
    pub archs: &'a str,
    /// Where the cubins go. It must be the crate's `OUT_DIR`.
    pub out_dir: &'a Path,
}

/// Generates, and with `precompile` also compiles, the kernels of `keys`.
pub fn embed(keys: &[Key], precompile: Option<Precompile<'_>>) -> Result<Embedding, String> {
    embed_rows(&keys.iter().map(kernels).collect::<Vec<_>>(), precompile)
}

/// As [`embed`], for kernels that have been generated.
pub fn embed_rows(rows: &[Vec<Kernel>], precompile: Option<Precompile<'_>>) -> Result<Embedding, String> {
    let archs = precompile.map_or(Ok(Vec::new()), |precompile| parse_archs(precompile.archs))?;
    let wanted = |row: &[Kernel]| archs.iter().flat_map(|arch| used_on(row, arch).map(move |at| (at, arch))).collect();
    let wanted: Vec<Vec<(usize, &String)>> = rows.iter().map(|row| wanted(row)).collect();
    if let Some(precompile) = precompile {
        let jobs = rows.iter().zip(&wanted).flat_map(|(row, jobs)| jobs.iter().map(|&(at, arch)| (&row[at], &**arch)));
        compile_all(jobs.collect(), precompile.out_dir)
            .map_err(|error| format!("ATTN_CUDA_ARCHS is set, but {error}"))?;
    }
    let mut pieces = Pieces::default();
    let mut embed_row = |(row, wanted): (&Vec<Kernel>, &Vec<(usize, &String)>)| {
        let kernels = row.iter().enumerate().map(|(at, kernel)| {
            embedded(kernel, wanted.iter().filter(|job| job.0 == at).map(|job| &**job.1), &mut pieces)
        });
        quote!(&[#(#kernels),*])
    };
    let rows = rows.iter().zip(&wanted).map(&mut embed_row).collect();
    Ok(Embedding { items: pieces.items, rows })
}

fn embedded<'a>(kernel: &Kernel, archs: impl Iterator<Item = &'a str>, pieces: &mut Pieces) -> TokenStream {
    let (name, source) = (&kernel.name, kernel.fragments().map(|(_, text)| pieces.name(text)));
    let cubins = archs.map(|arch| {
        let file = format!("/{}", cubin_file(kernel, arch));
        quote!((#arch, ::core::include_bytes!(::core::concat!(::core::env!("OUT_DIR"), #file))))
    });
    let Launch { family, rows, keys, slices, threads, shared_bytes, cluster } = kernel.launch;
    let [rows, keys, slices, threads, shared_bytes, cluster] =
        [rows, keys, slices, threads, shared_bytes, cluster].map(Literal::u32_unsuffixed);
    let (cuda, family) = (quote!(::attnsmith::__private::spec::cuda), format_ident!("{}", format!("{family:?}")));
    quote!(#cuda::Embedded {
        name: #name,
        launch: #cuda::Launch {
            family: #cuda::Family::#family,
            rows: #rows,
            keys: #keys,
            slices: #slices,
            threads: #threads,
            shared_bytes: #shared_bytes,
            cluster: #cluster,
        },
        source: &[#(#source),*],
        cubins: &[#(#cubins),*],
    })
}

/// `90` means `90a`, since that runs on the same cards and the fast kernels need it.
fn parse_archs(list: &str) -> Result<Vec<String>, String> {
    let parse = |word: &str| match word.trim_start_matches("sm_").trim_end_matches('a').replace('.', "").parse() {
        Ok(90) => Ok("90a".to_owned()),
        Ok(number @ 80u32..1000) => Ok(number.to_string()),
        _ => Err(format!("ATTN_CUDA_ARCHS has `{word}`, but it must list architectures from 80 on, as in `80,90a`")),
    };
    let mut archs: Vec<String> =
        list.split([',', ';', ' ']).filter(|w| !w.is_empty()).map(parse).collect::<Result<_, _>>()?;
    archs.sort();
    archs.dedup();
    Ok(archs)
}

/// The first kernel of each family that fits a card of this architecture.
fn used_on<'a>(row: &'a [Kernel], arch: &'a str) -> impl Iterator<Item = usize> + 'a {
    Family::ALL.into_iter().filter(move |family| !family.needs_wgmma() || arch == "90a").filter_map(move |family| {
        row.iter()
            .position(|kernel| kernel.launch.family == family && kernel.launch.shared_bytes <= shared_bytes_of(arch))
    })
}

fn cubin_file(kernel: &Kernel, arch: &str) -> String {
    format!("{}.sm_{arch}.cubin", kernel.name)
}

fn compile_all(mut jobs: Vec<(&Kernel, &str)>, out_dir: &Path) -> Result<(), String> {
    // Keys whose head dims round alike have the same kernels.
    jobs.sort_by_key(|&(kernel, arch)| (&kernel.name, arch));
    jobs.dedup_by_key(|&mut (kernel, arch)| (&kernel.name, arch));
    if jobs.is_empty() {
        return Ok(());
    }
    let compiler = Compiler::load().map_err(|error| error.to_string())?;
    crate::jobs::run_all(jobs, |(kernel, arch)| {
        let compiled = compiler.compile(&kernel.name, &kernel.source, arch).map_err(|error| error.to_string())?;
        let path = out_dir.join(cubin_file(kernel, arch));
        std::fs::write(&path, compiled.cubin).map_err(|error| format!("{} can't be written: {error}", path.display()))
    })
}

#[cfg(test)]
mod tests {
    use super::parse_archs;

    #[test]
    fn architectures_are_read_as_people_write_them() {
        assert_eq!(parse_archs("90a, sm_80;8.6 90").unwrap(), ["80", "86", "90a"]);
        assert!(parse_archs("75").unwrap_err().contains("`75`"));
        assert!(parse_archs("hopper").unwrap_err().contains("`80,90a`"));
    }
}
