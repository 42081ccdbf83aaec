//! From views to the arrays that a back end takes.

use attn_spec::DType;
use attn_spec::limits::{MAX_HEAD_DIM, MAX_LEN};
use attn_spec::steps::{Array, DTYPES, Work};

use crate::device::Uses;
use crate::error::{ensure, fail};
use crate::geometry::Geometry;
use crate::{Result, View, ViewMut};

/// A back end's kernels for the steps.
pub trait StepKernels<D>: Send + Sync {
    /// Whether `launch` relies on the index arrays' contents having been checked on the host.
    fn needs_host_check(&self) -> bool {
        false
    }

    /// Whether work goes into a graph instead of running.
    fn is_capturing(&self, _device: &D) -> Result<bool> {
        Ok(false)
    }

    /// Enqueues the work, without allocating on the device or waiting, or refuses it by name.
    ///
    /// # Safety
    /// The work must have been bound from views that are borrowed until this returns, and checked if that is needed.
    unsafe fn launch(&self, device: &D, work: &Work, uses: Uses<'_>) -> Result<()>;
}

/// The private half of a step.
pub trait Bind<'a, D> {
    /// Checks shapes and types. There is no work if the step is empty.
    fn bind(self, binder: &mut Binder<'a>) -> Result<Option<Work>>;
}

/// Collects the buffers that a step touches.
#[derive(Default)]
pub struct Binder<'a> {
    pub uses: Uses<'a>,
    pub status: u64,
}

impl<'a> Binder<'a> {
    pub fn reporting<D>(word: ViewMut<'a, D, i32>) -> Result<Self> {
        let mut uses = Uses::default();
        Ok(Self { status: uses.write("status", word, &[1])?.address as u64, uses })
    }

    pub fn read<D, T>(&mut self, name: &'static str, view: View<'a, D, T>) -> Named {
        self.uses.reads.push(view.owner);
        Named { name, geometry: view.geometry }
    }

    pub fn write<D, T>(&mut self, name: &'static str, view: ViewMut<'a, D, T>) -> Named {
        self.uses.writes.push(view.owner);
        Named { name, geometry: view.geometry }
    }

    /// A list of `len` integers, if there is one.
    pub fn optional_list<D>(&mut self, name: &'static str, view: Option<View<'a, D>>, len: usize) -> Result<Array> {
        view.map_or(Ok(Array::default()), |view| self.read(name, view).of(INTEGERS)?.list(len))
    }

    /// A table of integers with `batch` rows, if there is one. Without it each sequence needs a page of its own.
    pub fn page_table<D>(&mut self, view: Option<View<'a, D>>, batch: usize, pages: usize) -> Result<Array> {
        let Some(view) = view else {
            ensure!(batch <= pages, "there are {batch} sequences, but the cache has only {pages}; pass a `page_table`");
            return Ok(Array { dim: 1, ..Array::default() });
        };
        self.read("page_table", view).table(Some(batch))
    }

    /// The scales of a cache's heads, if there are any.
    pub fn scale<D>(&mut self, name: &'static str, view: Option<View<'a, D, f32>>, of: &Pages) -> Result<Array> {
        let Some(view) = view else { return Ok(Array::default()) };
        let (scale, dtype, heads) = (self.read(name, view), of.array.dtype(), of.heads);
        ensure!(dtype.is_fp8(), "`{name}` belongs to a cache in FP8, but this one is {dtype}; leave the scales out");
        let [len] = scale.shape("[1] or [kv_heads]")?;
        ensure!(
            len == 1 || len == heads,
            "`{name}` has {len} elements, but it must have 1, or one for each of {heads} heads"
        );
        Ok(scale.array([None, None, Some(0)], 1))
    }
}

pub const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::Bf16];
pub const CACHED: &[DType] = &[DType::F32, DType::F16, DType::Bf16, DType::E4M3, DType::E5M2];
pub const INTEGERS: &[DType] = &[DType::I32, DType::I64];

/// A tensor, and what messages call it.
#[derive(Clone, Copy)]
pub struct Named {
    pub name: &'static str,
    pub geometry: Geometry,
}

/// `[tokens, heads, dim]`.
#[derive(Clone, Copy, Default)]
pub struct Tokens {
    pub array: Array,
    pub tokens: usize,
    pub heads: usize,
}

/// `[pages, page_size, heads, dim]`.
#[derive(Clone, Copy)]
pub struct Pages {
    pub array: Array,
    pub pages: usize,
    pub page_size: usize,
    pub heads: usize,
}

impl Named {
    /// Refuses other element types.
    pub fn of(self, dtypes: &[DType]) -> Result<Self> {
        let (name, dtype) = (self.name, self.geometry.dtype);
        let names = || dtypes.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ");
        ensure!(dtypes.contains(&dtype), "`{name}` is {dtype}, but it must be {}", names());
        Ok(self)
    }

    /// Its lengths. `axes` names them for the message.
    pub fn shape<const N: usize>(&self, axes: &str) -> Result<[usize; N]> {
        let (name, shape) = (self.name, self.geometry.shape());
        let Ok(lens) = <[usize; N]>::try_from(shape) else {
            fail!(Invalid, "`{name}` has shape {shape:?}, but it must be {axes}");
        };
        ensure!(
            lens.iter().all(|&len| len <= MAX_LEN),
            "`{name}` has shape {shape:?}, but an axis can have at most {MAX_LEN}"
        );
        Ok(lens)
    }

    /// `axes` says which of the tensor's have the outer, the row and the head stride.
    pub fn array(&self, axes: [Option<usize>; 3], dim: usize) -> Array {
        let [outer, row, head] = axes.map(|axis| axis.map_or(0, |axis| self.geometry.step(axis) as i64));
        let code = DTYPES.iter().position(|&dtype| dtype == self.geometry.dtype).expect("the type was checked");
        Array { address: self.geometry.address as u64, outer, row, head, code: code as i32, dim: dim as i32 }
    }

    /// As [`array`](Self::array), for a tensor of this shape with dense rows.
    pub fn rows(&self, shape: &[usize], axes: [Option<usize>; 3]) -> Result<Array> {
        self.geometry.require_rows(self.name, shape)?;
        Ok(self.array(axes, shape[shape.len() - 1]))
    }

    pub fn require_shape(&self, needed: &[usize]) -> Result<()> {
        let (name, shape) = (self.name, self.geometry.shape());
        ensure!(shape == needed, "`{name}` has shape {shape:?}, but this call needs {needed:?}");
        Ok(())
    }

    pub fn list(&self, len: usize) -> Result<Array> {
        self.require_shape(&[len])?;
        Ok(self.array([None, Some(0), None], 1))
    }

    /// Rows of integers: `count` of them, if that is given.
    pub fn table(&self, count: Option<usize>) -> Result<Array> {
        let [rows, columns] = self.of(INTEGERS)?.shape("[sequences, entries]")?;
        self.rows(&[count.unwrap_or(rows), columns], [None, Some(0), None])
    }

    pub fn tokens(&self) -> Result<Tokens> {
        let shape @ [tokens, heads, dim] = self.of(FLOATS)?.shape("[tokens, heads, dim]")?;
        self.require_head_dim(dim)?;
        Ok(Tokens { array: self.rows(&shape, [None, Some(0), Some(1)])?, tokens, heads })
    }

    pub fn pages(&self) -> Result<Pages> {
        let shape @ [pages, page_size, heads, dim] = self.of(CACHED)?.shape("[pages, page_size, kv_heads, dim]")?;
        self.require_head_dim(dim)?;
        require_slots(pages, page_size)?;
        Ok(Pages { array: self.rows(&shape, [Some(0), Some(1), Some(2)])?, pages, page_size, heads })
    }

    pub fn require_head_dim(&self, dim: usize) -> Result<()> {
        ensure!(
            (1..=MAX_HEAD_DIM).contains(&dim),
            "`{}` has head dim {dim}, but it must be 1 to {MAX_HEAD_DIM}",
            self.name
        );
        Ok(())
    }
}

/// Refuses a cache whose slots an `i32` can't number.
pub fn require_slots(pages: usize, page_size: usize) -> Result<()> {
    ensure!((1..=MAX_LEN).contains(&page_size), "the page size is {page_size}, but it must be 1 to {MAX_LEN}");
    let most = i32::MAX as usize;
    ensure!(
        pages <= most / page_size,
        "the cache has {pages} pages of {page_size}, but it can have at most {most} slots"
    );
    Ok(())
}

/// A cache's two tensors, which agree in all but their dims.
pub fn cache_pair(k: &Named, v: &Named) -> Result<[Pages; 2]> {
    let (keys, values) = (k.pages()?, v.of(&[k.geometry.dtype])?.pages()?);
    v.geometry.require_rows(v.name, &[keys.pages, keys.page_size, keys.heads, values.array.dim as usize])?;
    Ok([keys, values])
}
