//! What a generated SYCL kernel and its launcher agree on.

mod params;

pub use params::{Params, STRUCTS};

use crate::{DType, Key};

/// Work-items of a sub-group in the kernels that every GPU runs. All Intel GPUs have this size.
pub const LANES: u32 = 16;
/// Sub-groups of a work-group, in the kernels whose sub-groups work alone.
pub const BANDS: u32 = 4;
/// Sub-groups of a work-group of a step.
pub const STEP_BANDS: u32 = 16;

/// The kernels that a key has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// `joint_matrix` with sub-groups of 16.
    Matrix16,
    /// `joint_matrix` with sub-groups of 8.
    Matrix8,
    /// A sub-group of 16 for a few queries, in f32. It serves any type, and decoding.
    SubGroup16,
    /// The same for GPUs whose registers hold 8 values, where a sub-group of 16 would spill.
    SubGroup8,
    /// Writes the weights or the keys' mass, after one of the others.
    Weights,
}

impl Family {
    /// Every family.
    pub const ALL: [Self; 5] = [Self::Matrix16, Self::Matrix8, Self::SubGroup16, Self::SubGroup8, Self::Weights];

    /// Whether it uses XMX.
    pub fn is_matrix(self) -> bool {
        matches!(self, Self::Matrix16 | Self::Matrix8)
    }

    /// Work-items of a sub-group.
    pub fn lanes(self) -> u32 {
        if matches!(self, Self::Matrix8 | Self::SubGroup8) { 8 } else { LANES }
    }

    /// Whether `key` has a kernel of this family. XMX would round f32 to 10 bits.
    pub fn serves(self, key: &Key) -> bool {
        key.choices().iter().all(|word| is_served(word)) && !(self.is_matrix() && key.dtype == DType::F32)
    }

    /// The GPUs that run it.
    pub fn gpus(self) -> impl Iterator<Item = &'static Gpu> {
        GPUS.iter().filter(move |gpu| gpu.limits.runs(self))
    }
}

/// Whether there are kernels for a word of a key.
pub fn is_served(word: &str) -> bool {
    !["sparse", "latent", "int8", "backward", "dropout"].iter().any(|start| word.starts_with(start))
}

/// What the host must know to launch a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// How it is written.
    pub family: Family,
    /// Rows of a tile. A row is a query of one of the heads that share a key head.
    pub rows: u32,
    /// Keys of a block.
    pub keys: u32,
    /// Into how many parts V's channels are cut. Each is a piece of work of its own.
    pub slices: u32,
    /// Of a work-group.
    pub threads: u32,
    /// Local memory of a work-group.
    pub local_bytes: u32,
}

/// What a device allows one work-group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The family for its XMX units, if it has any.
    pub matrix: Option<Family>,
    /// The family that needs none.
    pub plain: Family,
    /// Local memory.
    pub local_bytes: u32,
    /// Work-items.
    pub threads: u32,
}

impl Limits {
    /// Whether the device takes kernels of this family.
    pub fn runs(self, family: Family) -> bool {
        [self.matrix, Some(self.plain), Some(Family::Weights)].contains(&Some(family))
    }

    /// Whether the device can run it. The XMX kernels take twice the registers, which halves a work-group.
    pub fn allow(self, launch: Launch) -> bool {
        let threads = self.threads >> u32::from(launch.family.is_matrix());
        self.runs(launch.family) && launch.local_bytes <= self.local_bytes && launch.threads <= threads
    }
}

/// A family of Intel GPUs.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    /// As `ocloc` knows it.
    pub name: &'static str,
    /// The least that its members allow.
    pub limits: Limits,
}

/// Data Center Max, Arc B, Arc A with Data Center Flex, and Iris Xe, which stands for every GPU without XMX.
pub const GPUS: [Gpu; 4] = {
    use Family::{Matrix8, Matrix16, SubGroup8, SubGroup16};
    let wide = Limits { matrix: Some(Matrix16), plain: SubGroup16, local_bytes: 128 << 10, threads: 1024 };
    let narrow = Limits { matrix: Some(Matrix8), plain: SubGroup8, local_bytes: 64 << 10, threads: 1024 };
    [
        Gpu { name: "pvc", limits: wide },
        Gpu { name: "bmg", limits: wide },
        Gpu { name: "dg2", limits: narrow },
        Gpu { name: "tgllp", limits: Limits { matrix: None, threads: 512, ..narrow } },
    ]
};

impl Gpu {
    /// The family of this name.
    pub fn named(name: &str) -> Result<Self, crate::UnknownName> {
        crate::parse_name("GPU family", name, &GPUS.map(|gpu| (gpu.name, gpu)))
    }
}

/// A kernel that was compiled at build time.
#[derive(Debug)]
pub struct Embedded {
    /// For people.
    pub name: &'static str,
    /// The C function that enqueues it.
    pub symbol: &'static str,
    /// How to launch it.
    pub launch: Launch,
    /// A shared library that has the symbol.
    pub library: &'static [u8],
}

/// The host library's kernel that joins the parts of a split row.
pub fn combine_symbol(dtype: DType) -> String {
    format!("combine_{dtype}")
}

/// The host library's kernel for the step of this [name](crate::steps::Work::name).
pub fn step_symbol(name: &str) -> String {
    format!("step_{name}")
}

/// Each step's name, and that of its struct.
pub const STEPS: [(&str, &str); 9] = [
    ("append", "Append"),
    ("project", "Project"),
    ("restore", "Restore"),
    ("locate", "Locate"),
    ("page_table", "PageTable"),
    ("merge", "Merge"),
    ("select_keys", "SelectKeys"),
    ("compact", "Compact"),
    ("advance_rng", "AdvanceRng"),
];
