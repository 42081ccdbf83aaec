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
    /// FP8 with 4 exponent bits, no infinity, and 448 as its largest value. For cached keys and values.
    E4M3,
    /// FP8 with 5 exponent bits and 57344 as its largest finite value. For cached keys and values, and for weights.
    E5M2,
    /// Bytes, as of packed weights.
    U8,
    /// 64-bit signed integers, as of the state of dropout.
    I64,
}

named!(DType, "element type", {
    F32 => "f32" | "float32" | "fp32",
    F16 => "f16" | "float16" | "fp16",
    Bf16 => "bf16" | "bfloat16",
    I32 => "i32" | "int32",
    Bool => "bool",
    E4M3 => "e4m3" | "float8_e4m3fn" | "fp8_e4m3",
    E5M2 => "e5m2" | "float8_e5m2" | "fp8_e5m2",
    U8 => "u8" | "uint8",
    I64 => "i64" | "int64",
});

impl DType {
    /// Bytes an element.
    pub const fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Bool | Self::E4M3 | Self::E5M2 | Self::U8 => 1,
        }
    }

    /// Whether it is a floating-point type that queries can have: f32, f16 or bf16.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Whether it is E4M3 or E5M2.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::E4M3 | Self::E5M2)
    }
}
