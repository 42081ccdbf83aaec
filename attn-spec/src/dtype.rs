use crate::names::named;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// 32-bit signed integers.
    I32,
    /// One byte an element, true unless 0.
    Bool,
}

named!(DType, "element type", {
    F32 => "f32" | "float32" | "fp32",
    F16 => "f16" | "float16" | "fp16",
    Bf16 => "bf16" | "bfloat16",
    I32 => "i32" | "int32",
    Bool => "bool",
});

impl DType {
    /// Bytes an element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Bool => 1,
        }
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }
}
