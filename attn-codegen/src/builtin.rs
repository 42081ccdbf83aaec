//! The build of attnsmith's own key table, in which specs share their kernels.

use attn_spec::Key;
use proc_macro2::TokenStream;
use quote::quote;

use crate::build::{Output, check_budget, read_specs};
use crate::cuda::{embed_rows, steps};
use crate::rust::{Cuda, Embedding, Entry, kernel_set};
use crate::{BuildError, Spec, cpu};

/// The most keys that all features together generate.
const BUDGET: usize = 384;

/// What attnsmith's build script asks for.
#[derive(Clone, Copy, Debug)]
pub struct Builtin<'a> {
    /// The folder of specs.
    pub specs: &'a str,
    /// The Cargo features that are on.
    pub features: &'a [&'a str],
}

impl Builtin<'_> {
    /// Writes `specs.rs`, `cuda_steps.rs` and `cpu_loops.rs` to `OUT_DIR`, or reports the mistakes to Cargo and ends the process.
    pub fn run(self) {
        self.try_run().unwrap_or_else(|error| error.exit());
    }

    fn try_run(self) -> Result<(), BuildError> {
        let specs = read_specs(&[self.specs.into()])?;
        let entries = self.entries(&specs);
        check_budget(entries.iter().filter(|entry| entry.missing_feature.is_none()).count(), BUDGET)?;
        let output = Output::new(None)?;
        let cuda = if self.features.contains(&"cuda") { Cuda::Embed(output.precompile()) } else { Cuda::Omit };
        let kernels = kernel_set(&entries, cuda, output.out_dir()).map_err(BuildError)?;
        let modules = specs.iter().map(|spec| spec.module_with(quote! { use super::kernels; }));
        // Without a head-dim feature there are no rows to use the kernels' list.
        output.write("specs.rs", quote!(#(#modules)* #[allow(dead_code)] pub(crate) #kernels))?;
        output.write("cuda_steps.rs", cuda_steps(cuda).map_err(BuildError)?)?;
        let loops = cpu::loops(&self.head_dims());
        output
            .write("cpu_loops.rs", quote!(pub static CPU_LOOPS: &::attnsmith::__private::runtime::cpu::Loops = #loops;))
    }

    fn head_dims(self) -> Vec<usize> {
        let mut dims: Vec<usize> =
            self.features.iter().filter_map(|name| name.strip_prefix("hdim")?.parse().ok()).collect();
        dims.sort_unstable();
        dims
    }

    /// Each key once, with every spec that asks for it.
    fn entries(self, specs: &[Spec]) -> Vec<Entry> {
        let mut entries: Vec<Entry> = Vec::new();
        for (spec, key) in specs.iter().flat_map(|spec| spec.keys().into_iter().map(move |key| (spec, key))) {
            match entries.iter_mut().find(|entry| entry.key == key) {
                Some(entry) => entry.specs.push(spec.name.clone()),
                None => {
                    let missing_feature = features_of(&key).find(|feature| !self.features.contains(&&**feature));
                    entries.push(Entry { key, specs: vec![spec.name.clone()], missing_feature });
                }
            }
        }
        entries
    }
}

/// The Cargo features that a built-in key needs.
pub fn features_of(key: &Key) -> impl Iterator<Item = String> + use<> {
    let dim = if key.storage.latent { "mla".to_owned() } else { format!("hdim{}", key.qk_dim) };
    let trains = key.backward || key.variant.features.dropout;
    let others = [("backward", trains), ("quant", key.quant.is_some()), ("sparse", key.storage.sparse)];
    [dim].into_iter().chain(others.into_iter().filter(|(_, needed)| *needed).map(|(name, _)| name.to_owned()))
}

/// The module of the steps around attention, or none.
fn cuda_steps(cuda: Cuda<'_>) -> Result<TokenStream, String> {
    let Embedding { items, rows } = match cuda {
        Cuda::Embed(precompile) => embed_rows(&[vec![steps::module()]], precompile)?,
        Cuda::Omit => embed_rows(&[Vec::new()], None)?,
    };
    Ok(quote!(#items pub static CUDA_STEPS: &[::attnsmith::__private::spec::cuda::Embedded] = #(#rows)*;))
}
