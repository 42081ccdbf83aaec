//! Memory on an NPU.

use std::ptr::{null_mut, with_exposed_provenance_mut as pointer};

use attn_npu::acl::{
    ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEMCPY_DEVICE_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_HOST_TO_DEVICE,
};

use super::{Card, Npu};
use crate::Result;
use crate::device::Uses;

/// A [`Tensor`](crate::Tensor)'s or a workspace's memory.
pub struct Storage {
    pub(super) card: &'static Card,
    pub(super) address: usize,
}

impl Storage {
    /// It holds `contents`, or else zeros.
    pub(super) fn new(card: &'static Card, bytes: usize, contents: Option<&[u8]>) -> Result<Self> {
        card.enter(Uses::default())?;
        let (acl, room, mut address) = (&card.acl, bytes.max(1), null_mut());
        // SAFETY: the call writes one address.
        let code = unsafe { (acl.aclrtMalloc)(&mut address, room, ACL_MEM_MALLOC_HUGE_FIRST) };
        card.check(code, &format!("allocating {bytes} bytes"))?;
        let storage = Self { card, address: address.expose_provenance() };
        // SAFETY: both calls stay within `room`, and have finished when they return.
        let code = unsafe {
            match contents.filter(|contents| !contents.is_empty()) {
                Some(from) => {
                    (acl.aclrtMemcpy)(address, room, from.as_ptr().cast(), from.len(), ACL_MEMCPY_HOST_TO_DEVICE)
                }
                None => (acl.aclrtMemset)(address, room, 0, room),
            }
        };
        card.check(code, "filling new memory").map(|()| storage)
    }

    fn free(&self) -> Result<()> {
        let card = self.card;
        card.enter(Uses::default())?;
        // ACL frees at once, and a borrow ends while the kernel that uses the memory is still running.
        // SAFETY: the call has no argument.
        let waited = card.check(unsafe { (card.acl.aclrtSynchronizeDevice)() }, "running");
        // SAFETY: the memory is this value's own, and no stream has work left.
        waited.and(card.check(unsafe { (card.acl.aclrtFree)(pointer(self.address)) }, "freeing memory"))
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.free().unwrap_or_else(|error| self.card.defer(error));
    }
}

/// For each of these the device must be current, and the memory allocated on it.
impl Npu {
    pub(super) unsafe fn copy_to_host(&self, from: usize, to: &mut [u8]) -> Result<()> {
        let (bytes, copy) = (to.len(), self.card.acl.aclrtMemcpy);
        // SAFETY: `to` has that many bytes, and the call has finished when it returns.
        let mut call =
            || unsafe { copy(to.as_mut_ptr().cast(), bytes, pointer(from), bytes, ACL_MEMCPY_DEVICE_TO_HOST) };
        self.card.check(if bytes == 0 { 0 } else { call() }, "copying to the host")
    }

    pub(super) unsafe fn copy_within(&self, from: usize, to: usize, bytes: usize) -> Result<()> {
        let copy = self.card.acl.aclrtMemcpyAsync;
        // SAFETY: the caller vouches for both ranges.
        let call =
            || unsafe { copy(pointer(to), bytes, pointer(from), bytes, ACL_MEMCPY_DEVICE_TO_DEVICE, self.stream()) };
        self.card.check(if bytes == 0 { 0 } else { call() }, "copying")
    }

    pub(super) unsafe fn clear(&self, address: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        let call = || unsafe { (self.card.acl.aclrtMemsetAsync)(pointer(address), bytes, 0, bytes, self.stream()) };
        self.card.check(if bytes == 0 { 0 } else { call() }, "clearing memory")
    }
}
