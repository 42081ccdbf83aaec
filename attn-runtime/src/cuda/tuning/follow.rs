//! The kernel that the tables choose for a call.

use std::sync::Arc;

use attn_codegen::cuda::schedule::{Class, Schedule, Space};
use attn_spec::Key;
use attn_spec::cuda::Family;

use super::tables::Choice;
use super::{Split, Tuned, warn};
use crate::cuda::Cuda;
use crate::cuda::origin::Origin;
use crate::loading::OncePerKey;
use crate::plan::Problem;
use crate::{ErrorKind, Result};

/// For each key, family and amount of shared memory, the classes that don't take the default.
pub(super) type Loaded = OncePerKey<(Key, Family, u32), Arc<[(Class, Tuned)]>>;

impl Origin<'_> {
    /// As [`load`](Self::load), but a table's kernel if one has an entry for this call.
    ///
    /// The first plan for a key loads the default kernel and those of all classes. So one plan warms them all, and
    /// no later length makes a program wait for the compiler.
    pub fn tuned(&self, cuda: &Cuda, family: Family, problem: &Problem) -> Result<Tuned> {
        if let Some(schedule) = cuda.forced.filter(|schedule| schedule.tiling.launch().family == family) {
            return self.scheduled(cuda, schedule, true);
        }
        if cuda.tables.is_empty() {
            return self.load(cuda, family).map(Tuned::from);
        }
        let load = || Ok(self.load_classes(cuda, family).into());
        let by_class = cuda.tables.loaded.get_or_make((self.key().clone(), family, cuda.shared_bytes), load)?;
        let class = class(family, problem, cuda.card.multiprocessors);
        match by_class.iter().find(|(its, _)| Some(*its) == class) {
            Some((_, tuned)) => Ok(tuned.clone()),
            None => self.load(cuda, family).map(Tuned::from),
        }
    }

    /// A kernel that can't be had leaves its class to the default, so that a table makes no program fail.
    fn load_classes(&self, cuda: &Cuda, family: Family) -> Vec<(Class, Tuned)> {
        let space = cuda.tables.mention(self.key()).then(|| Space::new(self.key(), family, cuda.shared_bytes));
        let Some(Ok(space)) = space else { return Vec::new() };
        let load = |Choice { class, schedule, note }| {
            let tuned = if schedule.tiling == space.default.tiling {
                self.load(cuda, family).map(|module| Tuned { split: split(schedule), ..module.into() })
            } else {
                // A program with embedded machine code was built so as not to compile.
                self.scheduled(cuda, schedule, matches!(self, Self::Generator(_)))
            };
            match tuned {
                Ok(tuned) => return Some((class, Tuned { note: Some(note.into()), ..tuned })),
                Err(error) if error.kind() == ErrorKind::Unavailable => tracing::info!(%error, "{note}, in vain"),
                Err(error) => warn(&format!("{note}, which is skipped: {error}")),
            }
            None
        };
        std::thread::scope(|scope| {
            let spawn = |choice| std::thread::Builder::new().spawn_scoped(scope, || load(choice)).ok();
            let threads: Vec<_> = cuda.tables.choices(&space).into_iter().filter_map(spawn).collect();
            // A call that needs the default will meet the error again.
            _ = self.load(cuda, family);
            let join = |thread: std::thread::ScopedJoinHandle<'_, _>| thread.join().ok().flatten();
            threads.into_iter().filter_map(join).collect()
        })
    }

    fn scheduled(&self, cuda: &Cuda, schedule: Schedule, may_compile: bool) -> Result<Tuned> {
        Ok(Tuned { split: split(schedule), ..self.generate(cuda, schedule.tiling, may_compile)?.into() })
    }
}

fn split(Schedule { workers, least_blocks, .. }: Schedule) -> Split {
    Split { workers, least_blocks }
}

/// A class depends on the batch and a schedule decides the order of sums, so the invariant mode has none.
fn class(family: Family, problem: &Problem, multiprocessors: u32) -> Option<Class> {
    let (shape, sequences) = (&problem.shape, problem.shape.batch.max(1));
    let shares_keys = shape.is_ragged() && shape.paging.is_none();
    let keys = if shares_keys { shape.kv_len / sequences } else { shape.kv_len };
    let right = if problem.key.variant.features.causal { Some(0) } else { problem.window_right };
    let window = problem.window_left.zip(right).map(|(left, right)| left.saturating_add(right));
    let keys = keys.min(window.unwrap_or(usize::MAX));
    let product = |factors: &[usize]| factors.iter().copied().fold(1, usize::saturating_mul);
    let class = if family.is_packed() {
        let row_bytes = (shape.qk_dim + shape.v_dim) * shape.kv_dtype.size();
        Some(Class::of_decode(product(&[sequences, shape.kv_heads, keys, row_bytes])))
    } else {
        let queries = product(&[if shape.is_ragged() { 1 } else { sequences }, shape.q_heads, shape.q_len]);
        Class::of_tiled(queries, keys, multiprocessors)
    };
    class.filter(|_| !problem.invariant)
}

#[cfg(test)]
mod tests {
    use attn_spec::Layout;
    use half::bf16;

    use super::*;
    use crate::{Cpu, Inputs, Options, View};

    /// Of rows with 64 channels, which are all the same memory.
    fn rows(shape: &[usize]) -> View<'static, Cpu, bf16> {
        let strides = [&vec![0; shape.len()][..], &[1]].concat();
        View::new(&[bf16::ZERO; 64], &[64]).unwrap().restride(0, &[shape, &[64]].concat(), &strides).unwrap()
    }

    #[test]
    fn a_class_follows_the_keys_that_a_query_can_reach() {
        let class = |family, options: Options, inputs: &Inputs<'_, Cpu>| {
            super::class(family, &Problem::new(&options, inputs, false).unwrap(), 132)
        };
        let dense = Inputs::new(rows(&[1, 4, 9000]), rows(&[1, 2, 9000]), rows(&[1, 2, 9000]));
        let tiled = |options| class(Family::Hopper, options, &dense);
        let window = Options::new().window_left(2000);
        assert_eq!([tiled(Options::new()), tiled(window.clone())], [Some(Class::Long); 2]);
        assert_eq!(tiled(window.clone().causal(true)), Some(Class::Short));
        assert_eq!(tiled(window.window_right(2000)), Some(Class::Medium));
        assert_eq!(tiled(Options::new().invariant(true)), None);

        let offsets = View::new(&[0; 4], &[4]).unwrap();
        let ragged = |heads| {
            let inputs = Inputs::new(rows(&[9000, heads]), rows(&[9000, 1]), rows(&[9000, 1]));
            class(Family::Ampere, Options::new().layout(Layout::Tnd), &inputs.offsets(offsets, offsets))
        };
        assert_eq!([ragged(4), ragged(3)], [Some(Class::Medium), None]);

        // Two sequences with room for two pages each, of a far larger cache.
        let (pages, table) = (rows(&[100_000, 4096, 8]), View::new(&[0; 4], &[2, 2]).unwrap());
        let step =
            Inputs::new(rows(&[2, 8, 1]), pages, pages).page_table(table).kv_lens(View::new(&[0; 2], &[2]).unwrap());
        assert_eq!(class(Family::Decode, Options::new(), &step), Some(Class::Large));
        assert_eq!(class(Family::Decode, Options::new().invariant(true), &step), None);
    }
}
