//! The sizes of a call, read from its tensors and checked against each other.

use arrayvec::ArrayVec;
use attn_spec::limits::{MAX_HEAD_DIM, MAX_LEN, MAX_RANK};
use attn_spec::{DType, Layout};

use crate::call::Operand;
use crate::error::{ensure, fail};
use crate::geometry::Geometry;
use crate::{Inputs, Result};

/// A tensor's shape.
pub type Dims = ArrayVec<usize, MAX_RANK>;

/// The sizes of a call. None is above `MAX_LEN`, and there is at least one head and one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub layout: Layout,
    pub dtype: DType,
    pub batch: usize,
    pub q_heads: usize,
    pub kv_heads: usize,
    /// Rows of Q: of each sequence, or for TND of all together.
    pub q_len: usize,
    /// Rows of K and V, likewise.
    pub kv_len: usize,
    pub qk_dim: usize,
    pub v_dim: usize,
}

impl Shape {
    pub fn of<D>(layout: Layout, inputs: &Inputs<'_, D>) -> Result<Self> {
        let (q, k, v) = (&inputs.q.geometry, &inputs.k.geometry, &inputs.v.geometry);
        let [q_batch, q_heads, q_len, qk_dim] = sizes(layout, "q", q)?;
        let [k_batch, kv_heads, kv_len, k_dim] = sizes(layout, "k", k)?;
        let [v_batch, v_heads, v_len, v_dim] = sizes(layout, "v", v)?;
        let dtype = q.dtype;
        ensure!(
            dtype.is_float() && k.dtype == dtype && v.dtype == dtype,
            "`q`, `k` and `v` are {dtype}, {} and {}, but they must all be f32, all f16 or all bf16",
            k.dtype,
            v.dtype
        );
        ensure!(q_batch == k_batch, "`q` has a batch of {q_batch} and `k` of {k_batch}, but they must be equal");
        ensure!(qk_dim == k_dim, "`q` has head dim {qk_dim} and `k` has {k_dim}, but they must be equal");
        ensure!(
            [k_batch, kv_heads, kv_len] == [v_batch, v_heads, v_len],
            "`k` has shape {:?} and `v` has {:?}, but they may differ only in the head dim",
            k.shape(),
            v.shape()
        );
        ensure!(
            q_heads > 0 && q_heads.is_multiple_of(kv_heads),
            "`q` has {q_heads} heads and `k` has {kv_heads}, but the query heads must be a positive multiple of the \
             key heads; check that the tensors' layout is {layout}"
        );
        for (name, dim) in [("q", qk_dim), ("v", v_dim)] {
            ensure!((1..=MAX_HEAD_DIM).contains(&dim), "`{name}` has head dim {dim}; it must be 1 to {MAX_HEAD_DIM}");
        }
        let batch = sequence_count(layout, q_batch, inputs)?;
        for (name, view, len) in [("kv_lens", &inputs.kv_lens, batch), ("sinks", &inputs.sinks, q_heads)] {
            view.iter().try_for_each(|view| require_list(name, &view.geometry, len))?;
        }
        Ok(Self { layout, dtype, batch, q_heads, kv_heads, q_len, kv_len, qk_dim, v_dim })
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

    /// Q, K, V or the output, with its strides in one order for every layout.
    pub fn operand(&self, tensor: &Geometry) -> Operand {
        Operand::of(tensor, axes(self.layout))
    }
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
    match (layout, &inputs.q_offsets, &inputs.kv_offsets) {
        (Layout::Tnd, Some(q), Some(kv)) => {
            let &[len @ 1..=MAX_LEN] = q.shape() else {
                fail!(Invalid, "`q_offsets` has shape {:?}, but it must be [batch + 1]", q.shape());
            };
            require_list("q_offsets", &q.geometry, len)?;
            require_list("kv_offsets", &kv.geometry, len)?;
            Ok(len - 1)
        }
        (Layout::Tnd, ..) => fail!(Invalid, "layout TND needs `q_offsets` and `kv_offsets`, each of shape [batch + 1]"),
        (_, None, None) => Ok(q_batch),
        _ => fail!(Invalid, "`q_offsets` and `kv_offsets` belong to layout TND, but the layout is {layout}"),
    }
}

fn require_list(name: &str, tensor: &Geometry, len: usize) -> Result<()> {
    ensure!(tensor.shape() == [len], "`{name}` has shape {:?}, but this call needs [{len}]", tensor.shape());
    tensor.require_dense_rows(name)
}
