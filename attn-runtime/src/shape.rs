//! The sizes of a call, read from its tensors and checked against each other.

use arrayvec::ArrayVec;
use attn_spec::limits::{MAX_HEAD_DIM, MAX_LEN, MAX_RANK};
use attn_spec::{DType, Layout};

use crate::call::Operand;
use crate::error::{ensure, fail};
use crate::geometry::Geometry;
use crate::inputs::Latent;
use crate::{Inputs, Result};

/// A tensor's shape.
pub type Dims = ArrayVec<usize, MAX_RANK>;

/// The sizes of a call. None is above `MAX_LEN`, and there is at least one head and one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub layout: Layout,
    pub dtype: DType,
    pub kv_dtype: DType,
    pub batch: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    /// Rows of Q: of each sequence, or for TND of all together.
    pub q_len: usize,
    /// Rows of K and V, likewise. With pages, the most that one sequence can have.
    pub kv_len: usize,
    pub qk_dim: usize,
    pub v_dim: usize,
    pub paging: Option<Paging>,
    /// Entries of each query's list, in a sparse call.
    pub top_k: Option<usize>,
}

/// A cache of `pages` pages, in which a sequence has at most `kv_len / size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paging {
    pub pages: usize,
    pub size: usize,
}

impl Shape {
    pub fn of<D>(layout: Layout, inputs: &Inputs<'_, D>) -> Result<Self> {
        let (dtype, kv_dtype) = types(inputs)?;
        let [q_batch, q_heads, q_len, qk_dim] = sizes(layout, "q", &inputs.q.geometry)?;
        let ([k_batch, kv_heads, rows, k_dim], v_dim) = kv_sizes(layout, inputs)?;
        let paging = inputs.page_table.as_ref().map(|_| Paging { pages: k_batch, size: rows });
        ensure!(
            paging.is_some() || q_batch == k_batch,
            "`q` has a batch of {q_batch} and `k` of {k_batch}, but they must be equal"
        );
        ensure!(qk_dim == k_dim, "`q` has head dim {qk_dim} and `k` has {k_dim}, but they must be equal");
        ensure!(
            q_heads > 0 && q_heads.is_multiple_of(kv_heads),
            "`q` has {q_heads} heads and `k` has {kv_heads}, but the query heads must be a positive multiple of the \
             key heads; check that the tensors' layout is {layout}{}",
            if paging.is_some() { ", and that of the cache [pages, page_size, kv_heads, dim]" } else { "" }
        );
        for (name, dim) in [("q", qk_dim), ("v", v_dim)] {
            ensure!((1..=MAX_HEAD_DIM).contains(&dim), "`{name}` has head dim {dim}; it must be 1 to {MAX_HEAD_DIM}");
        }
        let batch = sequence_count(layout, q_batch, inputs)?;
        let lists = [("kv_lens", &inputs.kv_lens, batch), ("sinks", &inputs.sinks, q_heads), ("rng", &inputs.rng, 2)];
        for (name, view, len) in lists {
            view.iter().try_for_each(|view| view.geometry.require_rows(name, &[len]))?;
        }
        for (name, scale) in ["k_scale", "v_scale"].into_iter().zip(inputs.kv_scales.iter().flatten()) {
            ensure!(kv_dtype.is_fp8(), "`{name}` is for a cache in FP8, but `k` is {kv_dtype}; leave it out");
            let shape = scale.shape();
            ensure!(
                shape == [1] || shape == [kv_heads],
                "`{name}` has shape {shape:?}; it must be [1] or [{kv_heads}]"
            );
        }
        let kv_len = paging.map_or(Ok(rows), |paging| room(paging, batch, inputs))?;
        let mut shape = Self {
            layout,
            dtype,
            kv_dtype,
            batch,
            q_heads,
            kv_heads,
            q_len,
            kv_len,
            qk_dim,
            v_dim,
            paging,
            top_k: None,
        };
        shape.top_k = inputs.indices.as_ref().map(|indices| shape.list_len(&indices.geometry)).transpose()?;
        Ok(shape)
    }

    fn list_len(&self, indices: &Geometry) -> Result<usize> {
        let queries = &[self.batch, self.q_len][self.is_ragged().into()..];
        let top_k = match indices.shape().strip_prefix(queries) {
            Some(&[top_k]) => Some(top_k),
            Some(&[heads, top_k]) if heads == 1 || heads == self.kv_heads => Some(top_k),
            _ => None,
        };
        let Some(top_k) = top_k.filter(|&top_k| top_k <= MAX_LEN) else {
            let (shape, heads) = (indices.shape(), self.kv_heads);
            fail!(
                Invalid,
                "`indices` has shape {shape:?}, but it must be {queries:?} and then [top_k] or [{heads}, top_k]"
            );
        };
        indices.require_dense_rows("indices").map(|()| top_k)
    }

    /// Query heads for each key head.
    pub fn group(&self) -> usize {
        self.q_heads / self.kv_heads
    }

    /// Whether the sizes don't say how many keys the longest sequence has.
    pub fn hides_kv_len(&self) -> bool {
        self.is_ragged() || self.paging.is_some()
    }

    /// Whether offsets divide the rows into sequences.
    pub fn is_ragged(&self) -> bool {
        self.layout == Layout::Tnd
    }

    /// Whether there is nothing to write.
    pub fn is_empty(&self) -> bool {
        self.q_len == 0 || (self.batch == 0 && !self.is_ragged())
    }

    pub fn out_dims(&self) -> Dims {
        let (axes, rank) = (axes(self.layout), rank(self.layout));
        let mut dims: Dims = std::iter::repeat_n(self.v_dim, rank).collect();
        for (axis, len) in axes.into_iter().zip([self.batch, self.q_heads, self.q_len]) {
            axis.into_iter().for_each(|axis| dims[axis] = len);
        }
        dims
    }

    pub fn lse_dims(&self) -> Dims {
        [self.batch, self.q_heads, self.q_len].into_iter().skip(self.is_ragged().into()).collect()
    }

    pub fn probs_dims(&self) -> Dims {
        [self.batch, self.q_heads, self.q_len, self.kv_len].into()
    }

    pub fn mass_dims(&self) -> Dims {
        [self.batch, self.kv_heads, self.kv_len].into_iter().collect()
    }

    /// Q, the output or the like, with its strides in one order for every layout.
    pub fn operand(&self, tensor: &Geometry) -> Operand {
        Operand::of(tensor, axes(self.layout))
    }

    /// As `operand`, for K or V. With pages, `batch` steps from page to page and `row` within one.
    pub fn kv_operand(&self, tensor: &Geometry) -> Operand {
        Operand::of(tensor, axes(kv_layout(self.layout, self.paging.is_some())))
    }

    /// As `operand`, for the LSE or its gradient.
    pub fn lse_operand(&self, tensor: &Geometry) -> Operand {
        Operand::of(tensor, if self.is_ragged() { [None, Some(0), Some(1)] } else { axes(Layout::Bnsd) })
    }

    /// As `operand`, for the indices. `head` steps from one key head to the next.
    pub fn indices_operand(&self, tensor: &Geometry) -> Operand {
        let row = usize::from(!self.is_ragged());
        Operand::of(tensor, [row.checked_sub(1), (tensor.shape().len() > row + 2).then_some(row + 1), Some(row)])
    }
}

/// A paged cache has the axes of BSND, with pages for sequences.
fn kv_layout(layout: Layout, paged: bool) -> Layout {
    if paged { Layout::Bsnd } else { layout }
}

/// Of Q, and of K and V.
fn types<D>(inputs: &Inputs<'_, D>) -> Result<(DType, DType)> {
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|view| view.dtype());
    ensure!(
        q.is_float() && k == v && (k == q || k.is_fp8()),
        "`q`, `k` and `v` are {q}, {k} and {v}, but they must all be f32, all f16 or all bf16, unless `k` and `v` are \
         both e4m3 or both e5m2"
    );
    Ok((q, k))
}

/// The [`sizes`] of the keys, and the values' channels.
fn kv_sizes<D>(layout: Layout, inputs: &Inputs<'_, D>) -> Result<([usize; 4], usize)> {
    let (k, paged) = (&inputs.k.geometry, inputs.page_table.is_some());
    ensure!(
        !paged || k.shape().len() == 4,
        "`k` has shape {:?}, but with a `page_table` it must be [pages, page_size, kv_heads, dim]",
        k.shape()
    );
    let layout = kv_layout(layout, paged);
    let [batch, heads, rows, k_dim] = sizes(layout, "k", k)?;
    let channels_beside = |name: &str, other: &Geometry| {
        let [its_batch, its_heads, its_rows, dim] = sizes(layout, name, other)?;
        ensure!(
            [batch, heads, rows] == [its_batch, its_heads, its_rows],
            "`k` has shape {:?} and `{name}` has {:?}, but they may differ only in the head dim",
            k.shape(),
            other.shape()
        );
        ensure!(other.dtype == k.dtype, "`k` is {} and `{name}` is {}, but they must be alike", k.dtype, other.dtype);
        Ok(dim)
    };
    let (k_dim, v_dim) = match &inputs.latent {
        None => (k_dim, channels_beside("v", &inputs.v.geometry)?),
        Some(Latent::Apart(rotary)) => (k_dim + channels_beside("rotary", &rotary.geometry)?, k_dim),
        Some(Latent::Joined(v_dim)) => {
            ensure!(*v_dim <= k_dim, "`v_dim` is {v_dim}, but the values are channels of `k`, which has only {k_dim}");
            (k_dim, *v_dim)
        }
    };
    Ok(([batch, heads, rows, k_dim], v_dim))
}

/// The most keys that the page table lets a sequence have.
fn room<D>(paging: Paging, batch: usize, inputs: &Inputs<'_, D>) -> Result<usize> {
    let table = &inputs.page_table.as_ref().expect("the call is paged").geometry;
    ensure!(paging.size > 0, "`k` has shape {:?}, but a page must hold at least one key", inputs.k.shape());
    ensure!(inputs.kv_lens.is_some(), "a `page_table` needs `kv_lens`, the keys in use in each sequence");
    let Some(&[max_pages]) = table.shape().strip_prefix(&[batch]) else {
        fail!(Invalid, "`page_table` has shape {:?}, but it must be [{batch}, max_pages]", table.shape());
    };
    table.require_dense_rows("page_table")?;
    let room = max_pages.saturating_mul(paging.size);
    ensure!(room <= MAX_LEN, "`page_table` has room for {room} keys in a sequence, but the most is {MAX_LEN}");
    Ok(room)
}

/// Which axes are the batch, the heads and the rows.
fn axes(layout: Layout) -> [Option<usize>; 3] {
    match layout {
        Layout::Tnd => [None, Some(1), Some(0)],
        Layout::Bsnd => [Some(0), Some(2), Some(1)],
        _ => [Some(0), Some(1), Some(2)],
    }
}

fn rank(layout: Layout) -> usize {
    axes(layout).iter().flatten().count() + 1
}

/// Batch (1 for TND), heads, rows and channels.
fn sizes(layout: Layout, name: &str, tensor: &Geometry) -> Result<[usize; 4]> {
    let (shape, rank) = (tensor.shape(), rank(layout));
    ensure!(shape.len() == rank, "`{name}` has shape {shape:?}, but layout {layout} needs {rank} axes");
    ensure!(shape.iter().all(|&len| len <= MAX_LEN), "`{name}` has shape {shape:?}; no axis may be over {MAX_LEN}");
    tensor.require_dense_rows(name)?;
    let [batch, heads, rows] = axes(layout).map(|axis| axis.map_or(1, |axis| shape[axis]));
    Ok([batch, heads, rows, shape[rank - 1]])
}

fn sequence_count<D>(layout: Layout, q_batch: usize, inputs: &Inputs<'_, D>) -> Result<usize> {
    let paged = inputs.page_table.is_some();
    match (layout, &inputs.q_offsets, &inputs.kv_offsets) {
        (_, _, Some(_)) if paged => fail!(Invalid, "a `page_table` takes the place of `kv_offsets`; leave those out"),
        (Layout::Tnd, Some(q), kv) if paged || kv.is_some() => {
            let &[len @ 1..=MAX_LEN] = q.shape() else {
                fail!(Invalid, "`q_offsets` has shape {:?}, but it must be [batch + 1]", q.shape());
            };
            q.geometry.require_rows("q_offsets", &[len])?;
            kv.iter().try_for_each(|kv| kv.geometry.require_rows("kv_offsets", &[len]))?;
            Ok(len - 1)
        }
        (Layout::Tnd, ..) if paged => fail!(Invalid, "layout TND needs `q_offsets`, of shape [batch + 1]"),
        (Layout::Tnd, ..) => fail!(Invalid, "layout TND needs `q_offsets` and `kv_offsets`, each of shape [batch + 1]"),
        (_, None, None) => Ok(q_batch),
        _ => fail!(Invalid, "`q_offsets` and `kv_offsets` belong to layout TND, but the layout is {layout}"),
    }
}
