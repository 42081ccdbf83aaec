//! Forward kernels for paged, FP8, latent and sparse caches, and those that pack a group's heads.

use std::collections::HashSet;
use std::fmt::Write;

use attn_codegen::cuda::{Kernel, kernels, launches, rounded, tilings};
use attn_spec::cuda::{Family, SHARED_SM86, SHARED_SM90, fits_latent_kernel};
use attn_spec::{DType, Features, Key, Storage};

use crate::{causal, fragments, key, tiles};

const PAGED: Storage = Storage { paged: true, sparse: false, latent: false, fp8: None };
const FP8: Storage = Storage { fp8: Some(DType::E4M3), ..PAGED };
const SPARSE: Storage = Storage { sparse: true, ..PAGED };
const LATENT: Storage = Storage { latent: true, ..PAGED };
const MLA: [usize; 2] = [576, 512];

fn cached(dims: [usize; 2], storage: Storage) -> Key {
    Key { storage, ..key(DType::Bf16, dims, causal()) }
}

fn storages() -> impl Iterator<Item = Storage> {
    let switches = (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0));
    switches.flat_map(|[paged, sparse, latent]| {
        [None, Some(DType::E4M3), Some(DType::E5M2)].map(|fp8| Storage { paged, sparse, latent, fp8 })
    })
}

fn kernel(key: &Key, family: Family) -> Kernel {
    kernels(key).into_iter().find(|kernel| kernel.launch.family == family).unwrap()
}

#[test]
fn sparse_fp8_decoding() {
    let kernel = kernel(&cached([128, 128], Storage { sparse: true, ..FP8 }), Family::Decode);
    insta::assert_snapshot!(fragments(&kernel, &["config", "cache"]));
}

#[test]
fn the_products_of_a_latent_kernel() {
    let kernel = kernel(&cached(MLA, LATENT), Family::Latent);
    let products = fragments(&kernel, &["ptx/wgmma"]);
    let heads = products.lines().filter(|line| line.starts_with("FN") || line.contains("mma_async"));
    insta::assert_snapshot!(fragments(&kernel, &["config"]) + &heads.collect::<Vec<_>>().join("\n"));
}

#[test]
fn the_tilings() {
    let heads = [64, 128, 256].into_iter().flat_map(|dim| [PAGED, FP8, SPARSE].map(|storage| ([dim; 2], storage)));
    let latents = [(MLA, LATENT), (MLA, Storage { latent: true, ..FP8 }), ([320, 256], LATENT), ([224, 192], LATENT)];
    let mut table = String::new();
    for key in heads.chain(latents).map(|(dims, storage)| cached(dims, storage)) {
        writeln!(table, "{}", tiles(&key)).unwrap();
    }
    insta::assert_snapshot!(table);
}

#[test]
fn every_kind_of_cache_changes_the_code_of_every_family() {
    let all: Vec<Kernel> = storages().flat_map(|storage| kernels(&cached([192, 128], storage))).collect();
    // The first fragment has the kernel's name.
    let code = |kernel: &Kernel| -> String { kernel.fragments().skip(1).map(|(_, text)| text).collect() };
    let mut seen = HashSet::new();
    // The simple kernel reads a latent row through the strides of K and V, like any other.
    let is_shared = |kernel: &Kernel| kernel.launch.family == Family::Simple && kernel.name.contains("latent");
    for kernel in all.iter().filter(|kernel| !is_shared(kernel)) {
        assert!(seen.insert((code(kernel), kernel.launch.rows, kernel.launch.keys)), "{}", kernel.name);
    }
}

#[test]
fn dropout_has_no_packed_kernel() {
    let families = |dropout| {
        let key = key(DType::Bf16, [128, 128], Features { dropout, ..causal() });
        launches(&key).iter().map(|launch| launch.family).collect::<Vec<_>>()
    };
    assert_eq!(families(false), [Family::Hopper, Family::Ampere, Family::Decode, Family::Simple]);
    assert_eq!(families(true), [Family::Hopper, Family::Ampere, Family::Simple]);
}

#[test]
fn every_cache_fits_every_card() {
    let dims = || (16..=1024).step_by(16);
    for storage in storages().filter(|storage| storage.paged && storage.fp8 != Some(DType::E5M2)) {
        let pairs = dims().flat_map(|qk_dim| dims().map(move |v_dim| [qk_dim, v_dim]));
        for dims in pairs.filter(|[qk_dim, v_dim]| !storage.latent || v_dim <= qk_dim) {
            let key = rounded(&cached(dims, storage));
            let (all, prefills) = (tilings(&key), !storage.latent && !storage.sparse);
            for (family, limit, is_needed) in [
                (Family::Decode, SHARED_SM86, true),
                (Family::Latent, SHARED_SM90, fits_latent_kernel(&key)),
                (Family::Hopper, SHARED_SM90, prefills),
                (Family::Ampere, SHARED_SM86, prefills),
            ] {
                let fits = all.iter().find(|t| t.launch().family == family && t.launch().shared_bytes <= limit);
                let covers = fits.map(|t| t.qk_dim as usize >= dims[0] && (t.v_dim * t.slices) as usize >= dims[1]);
                assert_eq!(covers, is_needed.then_some(true), "{key}, {family:?}");
            }
        }
    }
}
