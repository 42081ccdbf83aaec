//! The index arrays of a step, in one buffer on the device.

use crate::error::ensure;
use crate::{Device, Result, Tensor, View};

/// In the order in which they lie in the buffer.
#[derive(Clone, Copy)]
pub enum List {
    Slots,
    Positions,
    QOffsets,
    KvLens,
    PageTable,
}

/// Each list stays at one address, and one transfer brings them all up to date.
#[derive(Debug)]
pub struct Lists<D: Device> {
    host: Vec<i32>,
    device: Tensor<D, i32>,
    /// Where each list starts, and where the last ends.
    starts: [usize; 6],
}

impl<D: Device> Lists<D> {
    pub fn new(device: &D, tokens: usize, batch: usize, max_pages: usize) -> Result<Self> {
        let mut starts = [0; 6];
        for (at, len) in [tokens, tokens, batch + 1, batch, batch * max_pages].into_iter().enumerate() {
            starts[at + 1] = (starts[at] + len).next_multiple_of(4);
        }
        let device = Tensor::zeros(device, &[starts[5]])?;
        let mut lists = Self { host: vec![0; starts[5]], device, starts };
        lists.set(List::Slots, &[], -1);
        lists.send(0).map(|()| lists)
    }

    pub fn host(&mut self, list: List) -> &mut [i32] {
        &mut self.host[self.starts[list as usize]..self.starts[list as usize + 1]]
    }

    /// The rest of the list becomes `padding`.
    pub fn set(&mut self, list: List, values: &[i32], padding: i32) {
        let (given, rest) = self.host(list).split_at_mut(values.len());
        given.copy_from_slice(values);
        rest.fill(padding);
    }

    /// Enqueues the transfer, with the first `table_entries` of the page table.
    pub fn send(&mut self, table_entries: usize) -> Result<()> {
        self.device.copy_to_start(&self.host[..self.starts[List::PageTable as usize] + table_entries])
    }

    /// The start of a list, as one row or as several.
    pub fn view(&self, list: List, shape: &[usize]) -> Result<View<'_, D, i32>> {
        let strides = [shape[shape.len() - 1], 1];
        self.device.view().restride(self.starts[list as usize], shape, &strides[2 - shape.len()..])
    }

    /// The slots and the positions of `tokens` tokens, of which there may be `least` to `most`.
    pub fn tokens(&self, tokens: usize, [least, most]: [usize; 2]) -> Result<[View<'_, D, i32>; 2]> {
        ensure!(tokens >= least, "there are {tokens} tokens, but the cache was extended by {least}");
        ensure!(tokens <= most, "there are {tokens} tokens, but the cache's batch has room for {most}");
        Ok([self.view(List::Slots, &[tokens])?, self.view(List::Positions, &[tokens])?])
    }
}
