//! Where `Append` and `ProjectAppend` put their heads, and what must then be there.

use anyhow::Result;
use attn_spec::status::{BAD_POSITION, BAD_SLOT};
use attnsmith::steps::{Destination, Rope};
use attnsmith::{DType, Device, ViewMut};
use fastrand::Rng;

use super::runner::{Fault, HUGE, Runner, all, distinct, require_close};
use crate::features::Scales;
use crate::host::Host;
use crate::memory::{Stored, Strides};

const TABLE_LEN: usize = 50;
/// The token that is padding, and the one that a fault is put in.
const PADDING: usize = 1;
const FAULTY: usize = 2;

#[derive(Clone, Copy, Debug)]
pub enum Bad {
    Slot(f32),
    Position(f32),
}

impl Bad {
    pub const POSITIONS: [Self; 3] = [Self::Position(TABLE_LEN as f32), Self::Position(-1.0), Self::Position(HUGE)];

    pub fn slots(recipe: &Recipe) -> [Self; 2] {
        [(recipe.pages * recipe.page_size) as f32, HUGE].map(Self::Slot)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub dtype: DType,
    pub cached: DType,
    pub scales: Scales,
    pub tokens: usize,
    /// Of Q, and of K and V.
    pub heads: [usize; 2],
    /// Of Q and K, and of V.
    pub dims: [usize; 2],
    pub pages: usize,
    pub page_size: usize,
    pub latent: bool,
    pub strides: Strides,
    /// 0 for no RoPE.
    pub pairs: usize,
    pub interleaved: bool,
    pub angles: DType,
    pub integers: DType,
    pub bad: Option<Bad>,
}

impl Recipe {
    pub fn new(dtype: DType) -> Self {
        Self {
            dtype,
            cached: dtype,
            scales: Scales::None,
            tokens: 21,
            heads: [0, 2],
            dims: [64, 64],
            pages: 3,
            page_size: 16,
            latent: false,
            strides: Strides::Compact,
            pairs: 0,
            interleaved: false,
            angles: DType::F32,
            integers: DType::I32,
            bad: None,
        }
    }

    /// With queries, and every channel turned.
    pub fn turning(dtype: DType) -> Self {
        Self { heads: [5, 2], pairs: 32, ..Self::new(dtype) }
    }

    /// Each fault, with each type of integers.
    pub fn with_each(self, faults: &[Bad]) -> Vec<Self> {
        let with = |&bad| [DType::I32, DType::I64].map(|integers| Self { bad: Some(bad), integers, ..self });
        faults.iter().flat_map(with).collect()
    }

    /// Of Q, K and V.
    pub fn shapes(&self) -> [[usize; 3]; 3] {
        let Self { tokens, heads: [q_heads, kv_heads], dims: [qk_dim, v_dim], .. } = *self;
        [[tokens, q_heads, qk_dim], [tokens, kv_heads, qk_dim], [tokens, kv_heads, v_dim]]
    }

    pub fn fault(&self) -> Option<Fault> {
        self.bad.map(|bad| match bad {
            Bad::Slot(_) => Fault { element: "slots[2] is", bit: BAD_SLOT },
            Bad::Position(_) => Fault { element: "positions[2] is", bit: BAD_POSITION },
        })
    }

    /// The cache's two tensors. A latent cache leaves the second unused.
    fn cache_shapes(&self) -> [[usize; 4]; 2] {
        let [k_dim, v_dim] = self.dims;
        [k_dim + usize::from(self.latent) * v_dim, v_dim].map(|dim| [self.pages, self.page_size, self.heads[1], dim])
    }
}

/// The lists and tables of a recipe.
struct Tables {
    slots: Vec<f32>,
    positions: Vec<f32>,
    /// The cosines and the sines.
    angles: [Host; 2],
    scales: [Vec<f32>; 2],
}

impl Tables {
    fn new(recipe: &Recipe, rng: &mut Rng) -> Self {
        let Recipe { tokens, pairs, .. } = *recipe;
        let mut slots = distinct(tokens, recipe.pages * recipe.page_size, rng);
        let mut positions: Vec<f32> = (0..tokens).map(|_| rng.usize(..TABLE_LEN) as f32).collect();
        if tokens > PADDING {
            (slots[PADDING], positions[PADDING]) = (-1.0, HUGE);
        }
        match recipe.bad {
            Some(Bad::Slot(slot)) => slots[FAULTY] = slot,
            Some(Bad::Position(position)) => positions[FAULTY] = position,
            None => {}
        }
        let angle = |at: usize| (at / pairs) as f32 * 0.9f32.powi((at % pairs) as i32);
        let table = |of: fn(f32) -> f32| Host::from_fn(recipe.angles, &[TABLE_LEN, pairs], |at| of(angle(at)));
        let count = if recipe.scales == Scales::PerHead { recipe.heads[1] } else { 1 };
        // The first of each is small enough that some values saturate in E4M3.
        let scale = |first: f32, head| if recipe.scales == Scales::None { 1.0 } else { first + 0.3 * head as f32 };
        let scales = [0.005, 0.003].map(|first| (0..count).map(|head| scale(first, head)).collect());
        Self { slots, positions, angles: [f32::cos, f32::sin].map(table), scales }
    }

    fn has_position(&self, token: usize) -> bool {
        (0.0..TABLE_LEN as f32).contains(&self.positions[token])
    }

    fn turn(&self, recipe: &Recipe, values: &mut [f64], [_, heads, dim]: [usize; 3]) {
        for (row, head) in values.chunks_mut(dim).enumerate().filter(|(row, _)| self.has_position(row / heads)) {
            for pair in 0..recipe.pairs {
                let at = self.positions[row / heads] as usize * recipe.pairs + pair;
                let [cos, sin] = self.angles.each_ref().map(|table| f64::from(table.values[at]));
                let (x, y) = if recipe.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + recipe.pairs) };
                (head[x], head[y]) = (head[x] * cos - head[y] * sin, head[x] * sin + head[y] * cos);
            }
        }
    }

    fn judge(&self, recipe: &Recipe, [mut q, mut k, v]: [Vec<f64>; 3], got: &[Host; 3], slack: f64) -> Result<()> {
        let (shapes, heads, capacity) = (recipe.shapes(), recipe.heads[1], recipe.pages * recipe.page_size);
        self.turn(recipe, &mut q, shapes[0]);
        self.turn(recipe, &mut k, shapes[1]);
        require_close("q_out", &got[0], &q, slack)?;
        let mut caches = [&got[1], &got[2]].map(|cache| vec![f64::NAN; cache.values.len()]);
        let places = if recipe.latent { [(0, recipe.dims[1]), (0, 0)] } else { [(0, 0), (1, 0)] };
        for (part, (new, (cache, first))) in [k, v].iter().zip(places).enumerate() {
            for (row, values) in new.chunks(recipe.dims[part]).enumerate() {
                let (token, head, scales) = (row / heads, row % heads, &self.scales[part]);
                if (0.0..capacity as f32).contains(&self.slots[token]) && self.has_position(token) {
                    let at = (self.slots[token] as usize * heads + head) * got[1 + cache].dim() + first;
                    let stored = values.iter().map(|value| value / f64::from(scales[head % scales.len()]));
                    caches[cache][at..].iter_mut().zip(stored).for_each(|(to, value)| *to = value);
                }
            }
        }
        let slack = slack / f64::from(self.scales[1][0]);
        require_close("k_cache", &got[1], &caches[0], slack)?;
        require_close("v_cache", &got[2], &caches[1], slack)
    }
}

pub struct Sink<D: Device> {
    recipe: Recipe,
    tables: Tables,
    /// The slots, the positions, and the two scales.
    lists: [Stored<D>; 4],
    angles: [Stored<D>; 2],
}

impl<D: Device> Sink<D> {
    pub fn new(runner: &Runner<D>, recipe: Recipe, rng: &mut Rng) -> Result<Self> {
        let tables = Tables::new(&recipe, rng);
        let Tables { slots, positions, scales: [k_scale, v_scale], angles } = &tables;
        let lists =
            [(recipe.integers, slots), (recipe.integers, positions), (DType::F32, k_scale), (DType::F32, v_scale)];
        let lists = all(lists.map(|(dtype, values)| runner.list(dtype, values)))?;
        Ok(Self { recipe, lists, angles: all(angles.each_ref().map(|table| runner.store(table)))?, tables })
    }

    /// `q_out`, which starts as `q`, and the cache's two tensors.
    pub fn outputs(&self, device: &D, q: &Host) -> Result<[Stored<D>; 3]> {
        let Recipe { cached, strides, .. } = self.recipe;
        let [k, v] = self.recipe.cache_shapes().map(|shape| Stored::unwritten(device, cached, &shape, strides));
        Ok([Stored::new(device, q, self.token_strides())?, k?, v?])
    }

    /// Those of the recipe, unless they are for a cache only.
    pub fn token_strides(&self) -> Strides {
        match self.recipe.strides {
            Strides::Exchanged(..) | Strides::Far(_) => Strides::Exchanged(0, 1),
            strides => strides,
        }
    }

    pub fn destination<'a>(&'a self, k: ViewMut<'a, D>, v: ViewMut<'a, D>) -> Result<Destination<'a, D>> {
        let [slots, _, k_scale, v_scale] = all(self.lists.each_ref().map(|list| list.view(0)))?;
        let to = match self.recipe.latent {
            true => Destination::latent(k, self.recipe.dims[1], slots),
            false => Destination::new(k, v, slots),
        };
        Ok(if self.recipe.scales == Scales::None { to } else { to.scales(k_scale.typed()?, v_scale.typed()?) })
    }

    pub fn rope(&self) -> Result<Option<Rope<'_, D>>> {
        let rope = Rope::new(self.angles[0].view(0)?, self.angles[1].view(0)?, self.lists[1].view(0)?);
        Ok((self.recipe.pairs > 0).then(|| rope.interleaved(self.recipe.interleaved)))
    }

    /// `heads` are Q, K and V before RoPE, and `slack` is what f32 arithmetic may have cost them.
    pub fn judge(&self, heads: [Vec<f64>; 3], got: &[Host; 3], slack: f64) -> Result<()> {
        self.tables.judge(&self.recipe, heads, got, slack)
    }

    /// As `judge`, for a step without a cache.
    pub fn judge_queries(&self, mut q: Vec<f64>, got: &Host, slack: f64) -> Result<()> {
        self.tables.turn(&self.recipe, &mut q, self.recipe.shapes()[0]);
        require_close("q_out", got, &q, slack)
    }

    /// Gives the padding a position, as a step without slots needs.
    pub fn without_padding(mut self, runner: &Runner<D>) -> Result<Self> {
        self.tables.positions[PADDING] = 0.0;
        self.lists[1] = runner.list(self.recipe.integers, &self.tables.positions)?;
        Ok(self)
    }
}
