//! The score stage: a variant's score and mask, applied to one row of a tile at a time.

use std::marker::PhantomData;
use std::ptr::with_exposed_provenance;

use attn_spec::ir::{Environment, Type, Value, Var};
use attn_spec::limits::MAX_RANK;
use attn_spec::{Arg, DType, ParamKind};
use half::{bf16, f16};

use super::isa::{per_isa, with_float};
use super::job::Job;
use super::loops::TILE_KEYS;
use super::{Isa, math};
use crate::Element;
use crate::indices::Sequence;

/// A generated score or mask.
pub trait RowFn {
    /// Rewrites the scores of at most [`TILE_KEYS`] keys, from `row.kv_pos` on. A mask writes `-inf`.
    fn apply(row: &ScoreRow<'_>, scores: &mut [f32]);
}

per_isa! {
    unsafe fn apply<V, F: RowFn>(row: &ScoreRow<'_>, scores: &mut [f32]) {
        F::apply(row, scores);
    }
}

/// A [`RowFn`], compiled for each instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Compiled(pub(super) unsafe fn(Isa, &ScoreRow<'_>, &mut [f32]));

impl Compiled {
    /// Instantiates `F`.
    pub const fn of<F: RowFn>() -> Self {
        Self(apply::<F>)
    }
}

/// A variant's score, its derivative and its mask, where it has them.
#[derive(Debug)]
pub struct ScoreStage {
    /// Gives the final scores.
    pub score: Option<Compiled>,
    /// Gives how fast each grows with its scaled dot product.
    pub derivative: Option<Compiled>,
    /// Hides keys.
    pub mask: Option<Compiled>,
}

/// What an expression can read in one row of the score matrix.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each is the variable of the same name")]
pub struct ScoreRow<'a> {
    job: &'a Job<'a>,
    /// The keys' positions, if they are not those from `kv_pos` on. Only the evaluator reads them.
    pub(super) listed: &'a [i32],
    pub batch: i32,
    pub head: i32,
    pub q_idx: i32,
    pub q_pos: i32,
    /// Of the first key.
    pub kv_pos: i32,
    pub q_len: i32,
    pub kv_len: i32,
}

impl<'a> ScoreRow<'a> {
    /// The sequence must have this query and this key.
    pub(super) fn new(job: &'a Job<'a>, batch: usize, sequence: &Sequence, [head, q_idx, key]: [usize; 3]) -> Self {
        let [batch, head, q_idx, kv_pos, q_len, kv_len] =
            [batch as i32, head as i32, q_idx as i32, key as i32, sequence.q_len as i32, sequence.kv_len as i32];
        let q_pos = job.problem.align.first(q_len, kv_len) + q_idx;
        Self { job, listed: &[], batch, head, q_idx, q_pos, kv_pos, q_len, kv_len }
    }

    /// The bits of a scalar parameter.
    #[inline(always)]
    pub fn scalar(&self, slot: usize) -> u32 {
        self.job.call.args[slot].bits as u32
    }

    /// A tensor parameter.
    ///
    /// # Panics
    /// If the slot is not a tensor of `T`.
    #[inline(always)]
    pub fn tensor<T: Stored>(&self, slot: usize) -> Param<'a, T> {
        let kind = self.job.problem.program.slots[slot].param.kind;
        assert!(matches!(kind, ParamKind::Tensor { dtype, .. } if dtype == T::DTYPE));
        Param { arg: self.job.call.args[slot], marker: PhantomData }
    }

    /// A coordinate, at the first key.
    pub(super) fn coordinate(&self, var: Var) -> i32 {
        match var {
            Var::Batch => self.batch,
            Var::Head => self.head,
            Var::QIdx | Var::LastQIdx => self.q_idx,
            Var::QPos | Var::LastQPos => self.q_pos,
            Var::KvPos | Var::LastKvPos => self.kv_pos,
            Var::QLen => self.q_len,
            Var::KvLen => self.kv_len,
            Var::Score => unreachable!("the score is no coordinate"),
        }
    }
}

/// An element type of tensor parameters.
pub trait Stored: Element {
    /// What expressions see.
    type Value: Copy + Default;
    /// The same size, with every bit pattern valid.
    type Raw: Copy;

    /// The value with these bits.
    fn value(bits: Self::Raw) -> Self::Value;
}

macro_rules! stored {
    ($($type:ty: $bits:ty => $value:ty = $convert:expr),+ $(,)?) => {$(
        impl Stored for $type {
            type Value = $value;
            type Raw = $bits;

            #[inline(always)]
            fn value(bits: $bits) -> $value {
                $convert(bits)
            }
        }
    )+};
}

stored!(
    f32: u32 => f32 = f32::from_bits,
    f16: u16 => f32 = math::widen_f16,
    bf16: u16 => f32 = math::widen_bf16,
    i32: u32 => i32 = u32::cast_signed,
    bool: u8 => bool = |byte| byte != 0,
);

/// A bound tensor of `T`. It isn't empty, since there is a score, and indices are clamped to it.
pub struct Param<'a, T> {
    arg: Arg,
    marker: PhantomData<&'a [T]>,
}

impl<T: Stored> Param<'_, T> {
    /// One element. Axes past the tensor's rank take 0.
    #[inline(always)]
    pub fn at(&self, index: [i32; MAX_RANK]) -> T::Value {
        // SAFETY: the offset of a clamped index is an element's.
        T::value(unsafe { self.start().add(self.arg.offset(&index)).read() })
    }

    /// `count` neighbours on one axis, from `index` on.
    #[inline(always)]
    pub fn along(&self, index: [i32; MAX_RANK], axis: usize, count: usize) -> [T::Value; TILE_KEYS] {
        let mut values = [T::Value::default(); TILE_KEYS];
        let (first, last) = (index[axis], self.arg.last[axis]);
        if self.arg.strides[axis] == 1 && (0..=last).contains(&first) && count <= (last - first) as usize + 1 {
            // SAFETY: the elements are next to each other, and all on the axis.
            let run = unsafe { std::slice::from_raw_parts(self.start().add(self.arg.offset(&index)), count) };
            for (value, &bits) in values[..count].iter_mut().zip(run) {
                *value = T::value(bits);
            }
        } else {
            self.gather(index, axis, &mut values[..count]);
        }
        values
    }

    #[inline(never)]
    fn gather(&self, index: [i32; MAX_RANK], axis: usize, values: &mut [T::Value]) {
        let line = self.line(index, axis);
        for (step, value) in values.iter_mut().enumerate() {
            *value = line.at([index[axis].wrapping_add(step as i32), 0, 0, 0]);
        }
    }

    /// The list that runs through `index` along one axis.
    #[inline(always)]
    pub(super) fn line(&self, mut index: [i32; MAX_RANK], axis: usize) -> Self {
        index[axis] = 0;
        let bits = self.arg.bits + (self.arg.offset(&index) * size_of::<T>()) as u64;
        let arg = Arg { bits, strides: [self.arg.strides[axis], 0, 0, 0], last: [self.arg.last[axis], 0, 0, 0] };
        Self { arg, marker: PhantomData }
    }

    #[inline(always)]
    fn start(&self) -> *const T::Raw {
        with_exposed_provenance(self.arg.bits as usize)
    }
}

/// One score or, for a [`TileRule`](attn_spec::ir::TileRule), the rectangle that it is the first corner of.
pub(super) struct Site<'a> {
    pub row: ScoreRow<'a>,
    pub score: f32,
    pub queries: usize,
    pub keys: usize,
}

impl Environment for Site<'_> {
    fn var(&self, var: Var) -> Value {
        let extent = match var {
            Var::Score => return Value::Float(self.score),
            Var::LastQIdx | Var::LastQPos => self.queries,
            Var::LastKvPos => self.keys,
            _ => 1,
        };
        Value::Int(self.row.coordinate(var) + extent as i32 - 1)
    }

    fn scalar(&self, slot: usize, ty: Type) -> Value {
        let bits = self.row.scalar(slot);
        match ty {
            Type::Bool => Value::Bool(bits != 0),
            Type::Float => Value::Float(f32::from_bits(bits)),
            Type::Int | Type::Wide => Value::Int(bits.cast_signed()),
        }
    }

    fn load(&self, slot: usize, dtype: DType, index: [i32; MAX_RANK]) -> Value {
        match dtype {
            DType::Bool => Value::Bool(self.row.tensor::<bool>(slot).at(index)),
            DType::I32 => Value::Int(self.row.tensor::<i32>(slot).at(index)),
            _ => Value::Float(with_float!(dtype, T => self.row.tensor::<T>(slot).at(index))),
        }
    }
}
