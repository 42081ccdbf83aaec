//! The ready-made caches, against lists of keys on the host.

use anyhow::{Context, Result, ensure};
use attn_runtime::copy_tensor;
use attnsmith::DType::{Bf16, E4M3, F32};
use attnsmith::cache::{CacheShape, Capacity, ContiguousCache, PagedCache, SequenceId};
use attnsmith::steps::{Append, Destination};
use attnsmith::{DType, Device, Inputs, Layout, Options, Tensor, View};
use fastrand::Rng;

use super::attend::{Attender, History, rows};
use super::compress::Rule;
use super::runner::{Runner, all, require_equal, require_refusal};
use super::{Check, check};
use crate::host::Host;

const LAYERS: usize = 2;
const Q_HEADS: usize = 4;
/// A power of two, so that the values which the cache stands for are exact.
const FP8_SCALE: f32 = 1.0 / 64.0;
const RULE: Rule = Rule { keep: 12, recent: 4, pool: 3, average: false };

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![
        check("cache::paged", |runner| Paged::new(runner, Model::new(Bf16), 4)?.serve()).quick(),
        check("cache::paged_by_token", |runner| Paged::new(runner, Model::new(Bf16), 1)?.serve()),
        check("cache::paged_fp8", |runner| Paged::new(runner, Model::new(E4M3), 16)?.serve()),
        check("cache::paged_latent", |runner| Paged::new(runner, Model::LATENT, 16)?.serve()),
        check("cache::paged_full", full),
        check("cache::paged_compressed", paged_compressed),
        check("cache::contiguous", |runner| contiguous(runner, Model::new(Bf16)).map(drop)).quick(),
        check("cache::contiguous_fp8_compressed", contiguous_compressed),
    ]
}

#[derive(Clone, Copy)]
pub struct Model {
    cached: DType,
    kv_heads: usize,
    /// Of an append's K and V. For a latent cache they are the rotary and the latent channels.
    dims: [usize; 2],
    latent: bool,
}

impl Model {
    const LATENT: Self = Self { cached: Bf16, kv_heads: 1, dims: [64, 512], latent: true };

    pub fn new(cached: DType) -> Self {
        Self { cached, kv_heads: 2, dims: [128, 128], latent: false }
    }

    pub fn shape(self, layers: usize) -> CacheShape {
        match self.latent {
            true => CacheShape::latent(layers, self.dims[1], self.dims[0], self.cached),
            false => CacheShape::new(layers, self.kv_heads, self.dims[0], self.cached),
        }
    }

    /// Q, K and V of new tokens. The cache holds K and V without rounding.
    pub fn tokens(self, count: usize, rng: &mut Rng) -> [Host; 3] {
        let scale = if self.cached.is_fp8() { FP8_SCALE } else { 1.0 };
        let [k, v] = self.dims.map(|dim| {
            let stored = Host::normal(self.cached, &[count, self.kv_heads, dim], scale.recip(), rng);
            Host::from_fn(Bf16, &stored.shape, |at| stored.values[at] * scale)
        });
        let q_dim = self.dims[0] + usize::from(self.latent) * self.dims[1];
        [Host::normal(Bf16, &[count, Q_HEADS, q_dim], 1.0, rng), k, v]
    }

    /// As attention sees them.
    pub fn history(self, [_, k, v]: &[Host; 3]) -> History {
        let joined = || Host {
            dtype: Bf16,
            shape: vec![k.shape[0], 1, k.dim() + v.dim()],
            values: v.values.chunks(v.dim()).zip(k.values.chunks(k.dim())).flat_map(|(v, k)| [v, k].concat()).collect(),
        };
        History { k: if self.latent { joined() } else { k.clone() }, v: v.clone() }
    }

    pub fn empty(self) -> History {
        self.history(&self.tokens(0, &mut Rng::with_seed(0)))
    }
}

/// What a cache should hold for a sequence.
#[derive(Clone)]
struct Sequence {
    layers: [History; LAYERS],
    /// Of the next token.
    position: usize,
}

impl Sequence {
    fn new(model: Model) -> Self {
        Self { layers: [(); LAYERS].map(|()| model.empty()), position: 0 }
    }

    fn truncated(&self, len: usize) -> Self {
        let position = if len == 0 { 0 } else { self.position - (self.layers[0].len() - len) };
        Self { layers: self.layers.each_ref().map(|layer| layer.part(0..len)), position }
    }

    /// `mass` has each layer's `[kv_heads, keys]`.
    fn compress(&mut self, mass: &[Host; LAYERS]) {
        for (History { k, v }, mass) in self.layers.iter_mut().zip(mass) {
            let kept: Vec<_> = mass.values.chunks(mass.dim()).map(|mass| RULE.choose(&mass[..k.shape[0]])).collect();
            for host in [k, v] {
                let (heads, dim) = (host.shape[1], host.dim());
                let from = |row: usize| kept[row % heads][row / heads] * heads + row % heads;
                *host = Host::from_fn(Bf16, &[kept[0].len(), heads, dim], |at| {
                    host.values[from(at / dim) * dim + at % dim]
                });
            }
        }
    }

    fn require_restored<D: Device>(&self, restore: impl Fn(usize) -> attnsmith::Result<[Tensor<D>; 2]>) -> Result<()> {
        for (layer, History { k, v }) in self.layers.iter().enumerate() {
            for (got, exact) in restore(layer)?.into_iter().zip([k, v]) {
                let got = Host { dtype: F32, shape: got.shape().to_vec(), values: got.typed::<f32>()?.to_vec()? };
                require_equal("the restored cache", &got, &exact.values)?;
            }
        }
        Ok(())
    }

    /// Takes the tokens `range` of a layer's step, and checks their positions and their output.
    fn take(&mut self, layer: usize, step: &LayerStep, range: std::ops::Range<usize>) -> Result<()> {
        let (positions, first) = (&step.positions[range.clone()], self.position as i32);
        ensure!(
            positions.iter().copied().eq(first..first + range.len() as i32),
            "from {first}, the positions are {positions:?}"
        );
        self.position += if layer == LAYERS - 1 { range.len() } else { 0 };
        self.layers[layer].push(&step.new.part(range.clone()));
        self.layers[layer].judge(&rows(&step.q, range.clone()), &rows(&step.out, range).values)
    }
}

/// One layer's tokens, and what the device made of them.
struct LayerStep {
    q: Host,
    new: History,
    positions: Vec<i32>,
    out: Host,
}

/// Gives the positions.
fn append<D: Device>(
    runner: &Runner<D>,
    [_, k, v]: &[Host; 3],
    (to, positions): (Destination<'_, D>, View<'_, D, i32>),
) -> Result<Vec<i32>> {
    let ([k, v], mut copy) =
        (all([k, v].map(|host| runner.store(host)))?, Tensor::zeros(runner.device(), positions.shape())?);
    runner.steps.run_checked(Append::new(k.view(0)?, v.view(0)?, to))?;
    copy_tensor(runner.device(), positions, copy.view_mut())?;
    Ok(copy.to_vec()?)
}

/// The output, as `[tokens, q_heads, dim]`.
fn attend<D: Device>(runner: &Runner<D>, layout: Layout, inputs: &Inputs<'_, D>) -> Result<Host> {
    let mut attender = Attender::new(runner, Options::new().layout(layout).causal(true), inputs, Bf16)?;
    runner.watch(&mut || attender.run(inputs))?;
    let out = attender.read()?;
    Ok(Host { shape: vec![out.values.len() / Q_HEADS / out.dim(), Q_HEADS, out.dim()], ..out })
}

fn random_mass(batch: usize, keys: usize) -> [Host; LAYERS] {
    let rng = &mut Rng::with_seed(15);
    [(); LAYERS].map(|()| Host::from_fn(F32, &[batch, 2, keys], |_| rng.f32()))
}

fn upload<D: Device>(device: &D, mass: &[Host; LAYERS]) -> Result<[Tensor<D, f32>; LAYERS]> {
    all(mass.each_ref().map(|mass| Ok(Tensor::from_slice(device, &mass.values, &mass.shape)?)))
}

/// A paged cache, and its model. Sequences go by their place in `sequences`.
struct Paged<'r, D: Device> {
    runner: &'r Runner<D>,
    model: Model,
    cache: PagedCache<D>,
    pages: usize,
    sequences: Vec<(SequenceId, Sequence)>,
    rng: Rng,
}

impl<'r, D: Device> Paged<'r, D> {
    fn new(runner: &'r Runner<D>, model: Model, page_size: usize) -> Result<Self> {
        let pages = 160 / page_size;
        let capacity = Capacity::new(pages, page_size).max_len(100).max_batch(4).max_tokens(100);
        let mut cache = PagedCache::new(&runner.steps, model.shape(LAYERS), capacity)?;
        for layer in (0..LAYERS).filter(|_| model.cached.is_fp8()) {
            cache.set_scales(layer, &[FP8_SCALE], &[FP8_SCALE; 2])?;
        }
        let sequences = (0..2).map(|_| (cache.create(), Sequence::new(model))).collect();
        Ok(Self { runner, model, cache, pages, sequences, rng: Rng::with_seed(16) })
    }

    fn id(&self, at: usize) -> SequenceId {
        self.sequences[at].0
    }

    fn fork(&mut self, parent: usize, len: usize) -> Result<()> {
        self.sequences.push((self.cache.fork(self.id(parent), len)?, self.sequences[parent].1.truncated(len)));
        Ok(())
    }

    fn truncate(&mut self, at: usize, len: usize) -> Result<()> {
        self.sequences[at].1 = self.sequences[at].1.truncated(len);
        Ok(self.cache.truncate(self.id(at), len)?)
    }

    /// Runs every layer on some sequences' new tokens, and one token of padding.
    fn step(&mut self, batch: &[(usize, usize)]) -> Result<()> {
        let named: Vec<_> = batch.iter().map(|&(at, new)| (self.id(at), new)).collect();
        let (free, needed) = (self.cache.allocator().free_pages(), self.cache.allocator().pages_needed(&named)?);
        self.cache.extend(&named)?;
        ensure!(
            self.cache.allocator().free_pages() == free - needed,
            "{batch:?} didn't take the {needed} pages foretold"
        );
        let count = batch.iter().map(|(_, new)| new).sum::<usize>() + 1;
        for layer in 0..LAYERS {
            let tokens = self.model.tokens(count, &mut self.rng);
            let positions = append(self.runner, &tokens, self.cache.destination(layer, count)?)?;
            let out =
                attend(self.runner, Layout::Tnd, &self.cache.inputs(layer, self.runner.store(&tokens[0])?.view(0)?)?)?;
            let (step, mut first) =
                (LayerStep { new: self.model.history(&tokens), q: tokens[0].clone(), positions, out }, 0);
            for &(at, new) in batch.iter().filter(|(_, new)| *new > 0) {
                self.sequences[at]
                    .1
                    .take(layer, &step, first..first + new)
                    .with_context(|| format!("sequence {at} of {batch:?}"))?;
                first += new;
            }
        }
        Ok(())
    }

    /// Prefixes are shared within a page and at its end, drafts are rejected, and freed pages are used again.
    fn serve(&mut self) -> Result<()> {
        self.step(&[(0, 21), (1, 3)])?;
        self.fork(0, 21)?;
        self.fork(0, 16)?;
        self.step(&[(2, 1), (1, 0), (0, 4), (3, 2)])?;
        self.truncate(0, 10)?;
        self.truncate(1, 0)?;
        self.step(&[(0, 1), (1, 18), (3, 1)])?;
        self.cache.free(self.id(0))?;
        self.sequences[0] = (self.cache.create(), Sequence::new(self.model));
        self.step(&[(0, 9), (3, 1), (2, 1), (1, 1)])?;
        self.sequences.iter().try_for_each(|(id, _)| self.cache.free(*id))?;
        let free = self.cache.allocator().free_pages();
        ensure!(free == self.pages, "only {free} of {} pages are free at the end", self.pages);
        Ok(())
    }
}

fn full<D: Device>(runner: &Runner<D>) -> Result<()> {
    let mut paged = Paged::new(runner, Model::new(Bf16), 16)?;
    paged.step(&[(0, 94)])?;
    paged.step(&[(1, 63)])?;
    paged.fork(1, 63)?;
    let ([first, second, fork], before) = ([0, 1, 2].map(|at| paged.id(at)), paged.cache.allocator().clone());
    let refused = [
        (vec![(first, 1), (second, 2)], "the cache is full"),
        (vec![(first, 2), (fork, 1)], "the cache is full"),
        (vec![(first, 7)], "the cache is full"),
        (vec![(first, 1), (first, 1)], "batch[1] names"),
        (vec![(first, usize::MAX), (second, 1)], "the batch has"),
    ];
    for (batch, message) in refused {
        require_refusal(paged.cache.extend(&batch), message)?;
        ensure!(*paged.cache.allocator() == before, "the refused {batch:?} changed the lengths or the pages");
    }
    require_refusal(paged.cache.truncate(first, 95), "`len` is 95")?;
    paged.cache.free(fork)?;
    require_refusal(paged.cache.extend(&[(fork, 1)]), "SequenceId")?;
    paged.step(&[(0, 2), (1, 1)])
}

/// A sequence that shares its pages is compressed twice. It decodes on at its own positions, and the other is intact.
fn paged_compressed<D: Device>(runner: &Runner<D>) -> Result<()> {
    let mut paged = Paged::new(runner, Model::new(Bf16), 4)?;
    paged.step(&[(0, 41), (1, 5)])?;
    paged.fork(0, 41)?;
    for at in [2, 1, 2] {
        let (id, mass) = (paged.id(at), random_mass(1, 50));
        paged.cache.compress(id, RULE.compression(), &upload(runner.device(), &mass)?.each_ref().map(Tensor::view))?;
        paged.sequences[at].1.compress(&mass);
        paged.step(&[(0, 1), (1, 1), (2, 3)])?;
    }
    require_refusal(paged.cache.truncate(paged.id(2), 7), "`len` is 7")?;
    paged.truncate(2, 13)?;
    paged.step(&[(2, 1)])?;
    let pages = paged.cache.allocator().pages(paged.id(2))?.len();
    ensure!(pages == 4, "14 keys have {pages} pages of 4");
    paged
        .sequences
        .iter()
        .try_for_each(|(id, sequence)| sequence.require_restored(|layer| paged.cache.restore(layer, *id, F32)))
}

struct Contiguous<D: Device> {
    model: Model,
    cache: ContiguousCache<D>,
    sequences: [Sequence; 2],
    rng: Rng,
}

impl<D: Device> Contiguous<D> {
    fn step(&mut self, runner: &Runner<D>, new: [usize; 2], capacity: usize) -> Result<()> {
        self.cache.extend(&new)?;
        ensure!(self.cache.capacity() == capacity, "after {new:?} there is room for {} keys", self.cache.capacity());
        let q_len = new[0].max(new[1]);
        for layer in 0..LAYERS {
            let tokens = self.model.tokens(2 * q_len, &mut self.rng);
            let positions = append(runner, &tokens, self.cache.destination(layer)?)?;
            let q = runner.store(&Host { shape: vec![2, q_len, Q_HEADS, tokens[0].dim()], ..tokens[0].clone() })?;
            let out = attend(runner, Layout::Bsnd, &self.cache.inputs(layer, q.view(0)?)?)?;
            let step = LayerStep { new: self.model.history(&tokens), q: tokens[0].clone(), positions, out };
            for (at, sequence) in self.sequences.iter_mut().enumerate().filter(|(at, _)| new[*at] > 0) {
                let end = (at + 1) * q_len;
                sequence.take(layer, &step, end - new[at]..end).with_context(|| format!("sequence {at} of {new:?}"))?;
            }
        }
        Ok(())
    }
}

/// It grows only when a block of 16 is outgrown.
fn contiguous<D: Device>(runner: &Runner<D>, model: Model) -> Result<Contiguous<D>> {
    let mut cache = ContiguousCache::with_block(&runner.steps, model.shape(LAYERS), 2, 16)?;
    for layer in (0..LAYERS).filter(|_| model.cached.is_fp8()) {
        cache.set_scales(layer, &[FP8_SCALE; 2], &[FP8_SCALE])?;
    }
    let mut both =
        Contiguous { model, cache, sequences: [(); 2].map(|()| Sequence::new(model)), rng: Rng::with_seed(17) };
    both.step(runner, [15, 4], 16)?;
    both.step(runner, [1, 1], 16)?;
    both.step(runner, [1, 0], 32)?;
    both.cache.truncate(0, 12)?;
    both.sequences[0] = both.sequences[0].truncated(12);
    require_refusal(both.cache.extend(&[1]), "`tokens` has 1")?;
    require_refusal(both.cache.extend(&[1, usize::MAX]), "a sequence can have")?;
    both.step(runner, [25, 2], 48)?;
    Ok(both)
}

fn contiguous_compressed<D: Device>(runner: &Runner<D>) -> Result<()> {
    let (mut both, mass) = (contiguous(runner, Model::new(E4M3))?, random_mass(2, 48));
    both.cache.compress(RULE.compression(), &upload(runner.device(), &mass)?.each_ref().map(Tensor::view))?;
    for (at, sequence) in both.sequences.iter_mut().enumerate() {
        sequence.compress(&mass.each_ref().map(|mass| rows(mass, at..at + 1)));
    }
    both.step(runner, [2, 1], 16)?;
    (0..2).try_for_each(|at| both.sequences[at].require_restored(|layer| both.cache.restore(layer, at, F32)))
}
