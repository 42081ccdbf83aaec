//! The instruction sets that the kernels are generated for.

use std::sync::LazyLock;

/// An instruction set. Each has everything that the ones before it have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    /// Plain Rust, which the compiler vectorises for the target's baseline.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with BF16 dot products.
    Avx512Bf16,
    /// AMX's tiles, for `bf16`s and bytes.
    Amx,
}

impl Isa {
    /// From the least to the most.
    pub const ALL: [Self; 5] = [Self::Portable, Self::Avx2, Self::Avx512, Self::Avx512Bf16, Self::Amx];

    /// Those that this machine has.
    pub fn present() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().take_while(|isa| isa.has_own_features())
    }

    /// The fastest that this machine has.
    pub fn best() -> Self {
        // CPUID takes microseconds in a virtual machine.
        static BEST: LazyLock<Isa> = LazyLock::new(|| match Isa::present().last() {
            // On a Xeon with AMX, the dot-product loops ran at 0.6 of the speed of the `f32` ones.
            #[cfg(target_arch = "x86_64")]
            Some(Isa::Avx512Bf16) if super::simd::amx::is_built_in() => Isa::Avx512,
            last => last.unwrap_or(Isa::Portable),
        });
        *BEST
    }

    /// As in kernel names.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512bf16",
            Self::Amx => "amx",
        }
    }

    /// Readies this thread for the set's matrix loops, until the result is dropped.
    ///
    /// # Safety
    /// The machine must have it.
    pub(super) unsafe fn enter(self) -> Option<impl Sized> {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: this function's own conditions, and a worker calls no other library.
        return (self == Self::Amx).then(|| unsafe { super::simd::amx::Session::begin() });
        #[cfg(not(target_arch = "x86_64"))]
        None::<()>
    }

    /// The `f32`s in one of its vectors.
    pub(super) const fn lanes(self) -> usize {
        match self {
            Self::Portable => 4,
            Self::Avx2 => 8,
            Self::Avx512 | Self::Avx512Bf16 | Self::Amx => 16,
        }
    }

    /// Whether this machine multiplies bytes in this set's registers.
    pub(super) fn has_vnni(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => std::arch::is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 | Self::Avx512Bf16 | Self::Amx => std::arch::is_x86_feature_detected!("avx512vnni"),
            _ => false,
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn has_own_features(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable => true,
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Self::Avx512 => has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
            Self::Avx512Bf16 => has!("avx512bf16"),
            Self::Amx => has!("avx512vnni") && super::simd::amx::is_usable(),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn has_own_features(self) -> bool {
        self == Self::Portable
    }
}

/// Compiles a function once for each vector type, which its body knows as `V`. The result takes the [`Isa`] to run
/// as a first argument, and the machine must have that.
macro_rules! per_isa {
    (
        $(#[$attribute:meta])*
        $vis:vis unsafe fn $name:ident<V $(, $type:ident: $bound:path)?>($($arg:ident: $of:ty),* $(,)?) $(-> $result:ty)?
        $body:block
    ) => {
        $(#[$attribute])*
        $vis unsafe fn $name<$($type: $bound)?>(isa: $crate::cpu::Isa, $($arg: $of),*) $(-> $result)? {
            use $crate::cpu::{Isa, simd};

            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters, reason = "some bodies leave vectors to the compiler")]
            unsafe fn body<V: simd::Vector, $($type: $bound)?>($($arg: $of),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            unsafe fn avx2<$($type: $bound)?>($($arg: $of),*) $(-> $result)? {
                // SAFETY: the conditions are those of the outer function.
                unsafe { body::<simd::Avx2, $($type)?>($($arg),*) }
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
            unsafe fn avx512<$($type: $bound)?>($($arg: $of),*) $(-> $result)? {
                // SAFETY: the conditions are those of the outer function.
                unsafe { body::<simd::Avx512, $($type)?>($($arg),*) }
            }

            // SAFETY: the machine has `isa`, and the other conditions are this function's own.
            unsafe {
                match isa {
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 => avx2::<$($type)?>($($arg),*),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 | Isa::Avx512Bf16 | Isa::Amx => avx512::<$($type)?>($($arg),*),
                    #[cfg(not(target_arch = "x86_64"))]
                    Isa::Avx2 | Isa::Avx512 | Isa::Avx512Bf16 | Isa::Amx => unreachable!("only x86-64 has {isa:?}"),
                    Isa::Portable => body::<simd::Portable, $($type)?>($($arg),*),
                }
            }
        }
    };
}

/// Evaluates an expression in which `$T` is the Rust type of a float [`DType`](attn_spec::DType).
macro_rules! with_float {
    ($dtype:expr, $T:ident => $value:expr) => {
        match $dtype {
            attn_spec::DType::F16 => {
                type $T = half::f16;
                $value
            }
            attn_spec::DType::Bf16 => {
                type $T = half::bf16;
                $value
            }
            _ => {
                type $T = f32;
                $value
            }
        }
    };
}

/// As [`with_float`], for a type that K and V can have.
macro_rules! with_stored {
    ($dtype:expr, $T:ident => $value:expr) => {
        match $dtype {
            attn_spec::DType::E4M3 => {
                type $T = $crate::E4M3;
                $value
            }
            attn_spec::DType::E5M2 => {
                type $T = $crate::E5M2;
                $value
            }
            dtype => $crate::cpu::isa::with_float!(dtype, $T => $value),
        }
    };
}

pub(super) use {per_isa, with_float, with_stored};
