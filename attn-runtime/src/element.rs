use attn_spec::DType;

/// A Rust type that tensors can hold: there is one for each [`DType`].
pub trait Element: bytemuck::NoUninit + bytemuck::CheckedBitPattern + Send + Sync + Sealed {
    /// Its name at run time.
    const DTYPE: DType;
}

/// In place of an [`Element`], for a tensor whose type is known only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Untyped {}

pub trait Sealed {}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f32 => F32, half::f16 => F16, half::bf16 => Bf16, i32 => I32, bool => Bool);
elements!(crate::E4M3 => E4M3, crate::E5M2 => E5M2, u8 => U8, i64 => I64);
