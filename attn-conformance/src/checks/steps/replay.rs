//! Steps and attention in one graph, replayed while lengths and tables change. A device without graphs runs the same
//! calls again, with the same plan and the same memory.

use anyhow::{Context, Result};
use attn_runtime::copy_tensor;
use attnsmith::DType::{Bf16, I32};
use attnsmith::cache::{Capacity, PagedCache};
use attnsmith::steps::{Append, Destination, Locate, PageTable};
use attnsmith::{Device, Inputs, Layout, Options, Tensor};
use fastrand::Rng;

use super::attend::{Attender, rows};
use super::caches::Model;
use super::runner::{Runner, all, require_equal, require_refusal};
use super::{Check, check};
use crate::host::Host;
use crate::memory::Stored;

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![
        check("cache::replay_padded_batches", |runner| padded_batches(&mut Player::new(runner)?)).quick(),
        check("steps::replay_multi_step_drafts", |runner| multi_step_drafts(&mut Player::new(runner)?)),
    ]
}

struct Player<D> {
    runner: Runner<D>,
    #[cfg(feature = "cuda")]
    graph: Option<attnsmith::cudarc::driver::CudaGraph>,
}

#[cfg(not(feature = "cuda"))]
impl<D: Device> Player<D> {
    fn new(runner: &Runner<D>) -> Result<Self> {
        Ok(Self { runner: runner.on(runner.device())? })
    }

    fn will_capture(&self) -> bool {
        false
    }

    fn play(&mut self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.runner.watch(work)
    }
}

#[cfg(feature = "cuda")]
impl<D: Device> Player<D> {
    fn gpu(device: &D) -> Option<&attnsmith::Cuda> {
        (device as &dyn std::any::Any).downcast_ref()
    }

    fn new(runner: &Runner<D>) -> Result<Self> {
        let own = Self::gpu(runner.device()).map(crate::checks::cuda::on_capturable_stream).transpose()?;
        let own = own.as_ref().and_then(|own| (own as &dyn std::any::Any).downcast_ref());
        Ok(Self { runner: runner.on(own.unwrap_or(runner.device()))?, graph: None })
    }

    fn will_capture(&self) -> bool {
        Self::gpu(self.runner.device()).is_some() && self.graph.is_none()
    }

    /// A GPU calls `work` only the first time, to capture it.
    fn play(&mut self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let Some(gpu) = Self::gpu(self.runner.device()) else { return self.runner.watch(work) };
        let graph = self.graph.take().map_or_else(|| crate::checks::cuda::capture(gpu, work), Ok)?;
        let graph = self.graph.insert(graph);
        self.runner.watch(&mut || Ok(graph.launch()?))
    }
}

/// Puts new tokens in the tensors that the graph reads.
fn refill<D: Device>(runner: &Runner<D>, stored: &mut [Stored<D>; 3], tokens: &[Host; 3]) -> Result<()> {
    for (to, host) in stored.iter_mut().zip(tokens) {
        copy_tensor(runner.device(), runner.store(host)?.view(0)?, to.view_mut()?)?;
        runner.device().synchronize()?;
    }
    Ok(())
}

/// One graph of 4 rows and 40 tokens serves prefill, decode, a rejected draft and an empty batch.
fn padded_batches<D: Device>(player: &mut Player<D>) -> Result<()> {
    let (model, rng, count, steps) = (Model::new(Bf16), &mut Rng::with_seed(18), 40, player.runner.steps.clone());
    let mut cache = PagedCache::new(&steps, model.shape(1), Capacity::new(12, 16).max_batch(4).max_tokens(count))?;
    let mut sequences = [(); 3].map(|()| (cache.create(), model.empty()));
    let mut stored = all(model.tokens(count, rng).each_ref().map(|host| player.runner.store(host)))?;
    cache.extend_padded(&[], 4)?;
    let options = Options::new().layout(Layout::Tnd).causal(true);
    let mut attender = Attender::new(&player.runner, options, &cache.inputs(0, stored[0].view(0)?)?, Bf16)?;
    // Each sequence, the keys that it loses first, and its new tokens.
    let batches: [&[(usize, usize, usize)]; 5] =
        [&[(0, 0, 30), (1, 0, 10)], &[(1, 0, 1)], &[(2, 0, 17), (0, 0, 4), (1, 0, 1)], &[], &[(0, 3, 2), (2, 0, 1)]];
    for batch in batches {
        for &(at, rejected, _) in batch {
            let (id, history) = &mut sequences[at];
            *history = history.part(0..history.len() - rejected);
            cache.truncate(*id, history.len())?;
        }
        cache.extend_padded(&batch.iter().map(|&(at, _, new)| (sequences[at].0, new)).collect::<Vec<_>>(), 4)?;
        let tokens = model.tokens(count, rng);
        refill(&player.runner, &mut stored, &tokens)?;
        let captures = player.will_capture();
        player.play(&mut || {
            if captures {
                // The rest of the check shows that nothing has changed.
                require_refusal(cache.extend(&[(sequences[0].0, 1)]), "`extend` can't be captured")?;
            }
            steps.run(Append::new(stored[1].view(0)?, stored[2].view(0)?, cache.destination(0, count)?.0))?;
            attender.run(&cache.inputs(0, stored[0].view(0)?)?)
        })?;
        let (out, mut first) = (attender.read()?, 0);
        for &(at, _, new) in batch {
            let (history, range) = (&mut sequences[at].1, first..first + new);
            history.push(&model.history(&tokens).part(range.clone()));
            history
                .judge(&rows(&tokens[0], range.clone()), &rows(&out, range).values)
                .with_context(|| format!("{batch:?}"))?;
            first += new;
        }
        let padding = rows(&out, first..count);
        require_equal("the output of padding", &padding, &vec![0.0; padding.values.len()])?;
    }
    Ok(())
}

/// An engine's own memory. Each of a graph's three steps builds the page table, finds the slots, appends and attends.
/// The host changes only the lengths and the requests.
fn multi_step_drafts<D: Device>(player: &mut Player<D>) -> Result<()> {
    const DRAFTS: usize = 3;
    let (model, rng, steps) = (Model::new(Bf16), &mut Rng::with_seed(19), player.runner.steps.clone());
    let (device, [pages, page_size, width], batch) = (steps.device(), [12, 2, 4], 2);
    let [mut k, mut v] = all([(); 2].map(|()| Ok(Tensor::zeros_of(device, Bf16, &[pages, page_size, 2, 128])?)))?;
    let slot = |at: usize| (at / page_size * 5 % pages * page_size + at % page_size) as f32;
    let token_slots = player.runner.store(&Host::from_fn(I32, &[3, width * page_size], slot))?;
    let list = |shape: &[usize]| Tensor::<D, i32>::zeros(device, shape);
    let (mut requests, mut lens, mut slots) = (list(&[batch])?, list(&[DRAFTS, batch])?, list(&[batch])?);
    let (mut table, mut histories) = (list(&[batch, width])?, [(); 3].map(|()| model.empty()));
    let mut stored = all(model.tokens(DRAFTS * batch, rng).each_ref().map(|host| player.runner.store(host)))?;
    let mut attenders: Vec<Attender<D>> = Vec::new();
    // Each row's request, and the keys of it that were accepted. None is a padded row.
    for round in [[Some((0, 0)), Some((2, 0))], [Some((2, 3)), None], [Some((0, 1)), Some((2, 5))]] {
        let len = |at: usize| round[at % batch].map_or(0, |(_, accepted)| (accepted + at / batch + 1) as i32);
        lens.copy_from_slice(&(0..DRAFTS * batch).map(len).collect::<Vec<_>>())?;
        requests.copy_from_slice(&round.map(|row| row.map_or(-1, |(request, _)| request as i32)))?;
        let tokens = model.tokens(DRAFTS * batch, rng);
        refill(&player.runner, &mut stored, &tokens)?;
        let [q, new_k, new_v] = all(stored.each_ref().map(|all| all.view(0)))?;
        let lens_of = |draft: usize| lens.view().restride(draft * batch, &[batch], &[1]);
        let q_of = |draft: usize| q.restride(draft * batch * 512, &[batch, 1, 4, 128], &[512, 512, 128, 1]);
        while attenders.len() < DRAFTS {
            let inputs = Inputs::new(q_of(0)?, k.view(), v.view()).page_table(table.view()).kv_lens(lens_of(0)?);
            attenders.push(Attender::new(
                &player.runner,
                Options::new().layout(Layout::Bsnd).causal(true),
                &inputs,
                Bf16,
            )?);
        }
        player.play(&mut || {
            for (draft, attender) in attenders.iter_mut().enumerate() {
                let [new_k, new_v] =
                    [new_k, new_v].map(|all| all.restride(draft * batch * 256, &[batch, 2, 128], all.strides()));
                let lens = lens_of(draft)?;
                steps.run(PageTable::new(token_slots.view(0)?, requests.view(), lens, page_size, table.view_mut()))?;
                steps.run(Locate::new(lens, [pages, page_size], slots.view_mut()).page_table(table.view()))?;
                steps.run(Append::new(new_k?, new_v?, Destination::new(k.view_mut(), v.view_mut(), slots.view())))?;
                attender.run(&Inputs::new(q_of(draft)?, k.view(), v.view()).page_table(table.view()).kv_lens(lens))?;
            }
            Ok(())
        })?;
        for at in 0..DRAFTS * batch {
            let (draft, row) = (at / batch, at % batch);
            let out = rows(&attenders[draft].read()?, row..row + 1);
            let Some((request, accepted)) = round[row] else {
                require_equal("the output of a padded row", &out, &[0.0; 512])?;
                continue;
            };
            histories[request] = histories[request].part(0..accepted + draft);
            histories[request].push(&model.history(&tokens).part(at..at + 1));
            histories[request]
                .judge(&rows(&tokens[0], at..at + 1), &out.values)
                .with_context(|| format!("draft {draft} of {round:?}"))?;
        }
    }
    Ok(())
}
