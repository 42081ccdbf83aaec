//! Device memory.

use std::sync::Arc;

use super::card::Card;
use super::{During, Sycl};
use crate::device::{Owner, OwnerMut, Uses};
use crate::error::ensure;
use crate::{Result, View, ViewMut};

/// A [`Tensor`](crate::Tensor)'s or a workspace's memory.
pub struct Storage {
    home: Arc<Card>,
    pub(super) address: usize,
}

impl Storage {
    /// It holds `contents`, or else zeros.
    pub(super) fn new(home: &Arc<Card>, bytes: usize, contents: Option<&[u8]>) -> Result<Self> {
        let (queue, what) = (&home.queue, &format!("allocating {bytes} bytes"));
        let storage = Self { address: queue.allocate(bytes.max(1)).during(what)?, home: home.clone() };
        match contents {
            _ if bytes == 0 => {}
            // SAFETY: the memory has this size, and dropping it waits for the queue.
            None => unsafe { queue.clear(storage.address, bytes) }.during(what)?,
            Some(contents) => {
                // SAFETY: as above, and the source is borrowed until the wait has ended.
                let copied = unsafe { queue.copy(storage.address, contents.as_ptr().expose_provenance(), bytes) };
                copied.and_then(|()| queue.wait()).during("copying to the device")?;
            }
        }
        Ok(storage)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the memory any more, and `free` waits for the work that does use it.
        if let Err(error) = unsafe { self.home.queue.free(self.address) } {
            tracing::warn!(error, "SYCL memory was not freed");
        }
    }
}

impl<T> View<'_, Sycl, T> {
    /// Where its first element is in unified shared memory, for the program's own kernels.
    pub fn usm_address(&self) -> usize {
        self.geometry.address
    }
}

impl<T> ViewMut<'_, Sycl, T> {
    /// Where its first element is in unified shared memory, for the program's own kernels.
    pub fn usm_address(&self) -> usize {
        self.geometry.address
    }
}

impl Card {
    /// Refuses the memory of another device.
    pub fn require_own(&self, uses: &Uses<'_>) -> Result<()> {
        let reads =
            uses.reads.iter().filter_map(|it| if let Owner::Sycl(storage) = it { Some(*storage) } else { None });
        let writes =
            uses.writes.iter().filter_map(|it| if let OwnerMut::Sycl(storage) = it { Some(*storage) } else { None });
        for home in reads.chain(writes).map(|storage| &*storage.home) {
            ensure!(
                self.shares_memory_with(home)?,
                "a tensor is on {}, but the call is for {}, which is another device or context",
                home.name,
                self.name
            );
        }
        Ok(())
    }

    pub fn shares_memory_with(&self, other: &Self) -> Result<bool> {
        Ok(std::ptr::eq(self, other) || self.queue.shares_memory_with(&*other.queue).during("comparing devices")?)
    }
}
