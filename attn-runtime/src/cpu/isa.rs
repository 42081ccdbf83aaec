//! The instruction sets that the kernels are generated for.

use std::sync::LazyLock;

use super::loops::Word;

/// An instruction set. Each has everything that the ones of its architecture before it have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    /// Plain Rust, which the compiler vectorises for the target's baseline.
    Portable,
    /// Arm's 64-bit NEON.
    Neon,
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
    /// Those that this machine has, from the least to the most.
    pub fn present() -> impl Iterator<Item = Self> {
        let x86 = [Self::Avx2, Self::Avx512, Self::Avx512Bf16, Self::Amx];
        let neon = cfg!(all(target_arch = "aarch64", target_feature = "neon")).then_some(Self::Neon);
        [Self::Portable].into_iter().chain(neon).chain(x86.into_iter().take_while(|isa| isa.has_own_features()))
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
            Self::Neon => "neon",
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

    /// The best form of INT8 codes that this machine multiplies in this set's registers.
    pub(super) fn codes(self) -> Word {
        match self {
            Self::Amx => Word::Bytes,
            #[cfg(target_arch = "aarch64")]
            Self::Neon if std::arch::is_aarch64_feature_detected!("dotprod") => Word::Bytes,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 if std::arch::is_x86_feature_detected!("avxvnni") => Word::BiasedBytes,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 | Self::Avx512Bf16 if std::arch::is_x86_feature_detected!("avx512vnni") => Word::BiasedBytes,
            _ => Word::Shorts,
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn has_own_features(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable | Self::Neon => false,
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Self::Avx512 => has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
            Self::Avx512Bf16 => has!("avx512bf16"),
            Self::Amx => has!("avx512vnni") && super::simd::amx::is_usable(),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn has_own_features(self) -> bool {
        false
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
            use $crate::cpu::simd;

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
                    $crate::cpu::Isa::Avx2 => avx2::<$($type)?>($($arg),*),
                    #[cfg(target_arch = "x86_64")]
                    isa if isa >= $crate::cpu::Isa::Avx512 => avx512::<$($type)?>($($arg),*),
                    #[cfg(target_arch = "aarch64")]
                    $crate::cpu::Isa::Neon => body::<simd::Neon, $($type)?>($($arg),*),
                    _ => body::<simd::Portable, $($type)?>($($arg),*),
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
