//! Places buffers in the cores' own memories.

use serde::Serialize;

/// The floats that a vector instruction takes in one repeat.
pub const LANES: usize = 64;

/// One of a core's memories.
#[derive(Clone, Copy)]
pub enum Memory {
    Unified,
    L1,
    L0A,
    L0B,
    L0C,
}

impl Memory {
    /// Its name in Ascend C, the bytes that a kernel may use, and their alignment.
    fn facts(self) -> (&'static str, usize, usize) {
        match self {
            // The API keeps 8 KiB for itself.
            Self::Unified => ("VECCALC", 184 << 10, 32),
            Self::L1 => ("A1", (512 << 10) - 128, 32),
            Self::L0A => ("A2", 64 << 10, 512),
            Self::L0B => ("B2", 64 << 10, 512),
            Self::L0C => ("CO1", 128 << 10, 1024),
        }
    }
}

/// An element's name in the kernel, and its size.
pub type Element = (&'static str, usize);
pub const FLOAT: Element = ("f32", 4);
pub const NARROW: Element = ("Element", 2);
pub const BYTE: Element = ("u8", 1);

#[derive(Serialize)]
pub struct Buffer {
    name: &'static str,
    element: &'static str,
    position: &'static str,
    address: usize,
    len: usize,
    /// From one slot to the next.
    bytes: usize,
    slotted: bool,
}

/// The buffers so far.
#[derive(Default)]
pub struct Buffers {
    pub list: Vec<Buffer>,
    used: [usize; 5],
    overflows: bool,
}

impl Buffers {
    /// Adds one buffer of `len` elements, or with `slots` that many, which the kernel then numbers.
    pub fn add(
        &mut self,
        memory: Memory,
        name: &'static str,
        (element, size): Element,
        len: usize,
        slots: Option<usize>,
    ) {
        let (position, capacity, alignment) = memory.facts();
        let (used, bytes) = (&mut self.used[memory as usize], (len * size).next_multiple_of(alignment));
        self.list.push(Buffer { name, element, position, address: *used, len, bytes, slotted: slots.is_some() });
        *used += bytes * slots.unwrap_or(1);
        self.overflows |= *used > capacity;
    }

    pub fn floats(&mut self, name: &'static str, len: usize, slots: Option<usize>) {
        self.add(Memory::Unified, name, FLOAT, len, slots);
    }

    /// What every kernel's vector cores have. `values` is the number of tiles for intermediate results.
    pub fn for_vectors(tile: usize, band: usize, values: usize) -> Self {
        let mut buffers = Self::default();
        buffers.floats("inbox", tile, Some(2));
        buffers.floats("outbox", tile, Some(2));
        buffers.floats("value", tile, Some(values));
        buffers.floats("per_row", LANES, Some(4));
        buffers.floats("spread", 8 * LANES, None);
        buffers.floats("folded", band * LANES, None);
        buffers
    }

    pub fn fit(&self) -> bool {
        !self.overflows
    }
}
