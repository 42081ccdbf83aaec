//! The contents of a step's lists and tables, checked on the host.

use attn_spec::DType;
use attn_spec::steps::{Array, Compact, Destination, Locate, PageTable, Rotation, SelectKeys, Work};

use crate::device::{Owner, Uses};
use crate::error::{ensure, fail};
use crate::fp8::check_scales;
use crate::{Device, Result};

/// Names the first bad element, if there is one.
///
/// # Safety
/// The work must have been bound from views that are still borrowed, and `uses` must list their buffers.
pub unsafe fn contents<D: Device>(device: &D, work: &Work, uses: &Uses<'_>) -> Result<()> {
    // SAFETY: nothing is copied. It only makes the stream wait for those that write the lists.
    unsafe { device.copy(&[], Uses { reads: uses.reads.clone(), ..Uses::default() })? };
    let host = Host(device);
    match work {
        Work::Append(step) => host.tokens(step.tokens, step.kv_heads, &step.rope, &step.cache),
        Work::Project(step) => host.tokens(step.tokens, step.kv_heads, &step.rope, &step.cache),
        Work::Restore(step) => {
            host.scales("scale", &step.scale, step.heads)?;
            host.slots(&step.slots, step.tokens, step.pages * step.page_size).map(drop)
        }
        Work::Locate(step) => host.locate(step),
        Work::PageTable(step) => host.page_table(step),
        Work::SelectKeys(step) => host.select_keys(step),
        Work::Compact(step) => host.compact(step),
        Work::Merge(_) | Work::AdvanceRng(_) => Ok(()),
    }
}

/// Reads the arrays of a step that is bound.
struct Host<'a, D>(&'a D);

impl<D: Device> Host<'_, D> {
    /// `count` integers that are `stride` apart.
    fn fetch(&self, dtype: DType, address: usize, count: usize, stride: usize) -> Result<Vec<i64>> {
        let size = dtype.size();
        let mut bytes = vec![0; count.checked_sub(1).map_or(0, |last| (last * stride + 1) * size)];
        if count > 0 {
            // SAFETY: every caller names elements of one of the step's arrays, whose whole span is allocated.
            unsafe { self.0.download(address, Owner::UNTRACKED, &mut bytes)? };
        }
        let value = |bytes: &[u8]| match dtype {
            DType::I32 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
            _ => bytemuck::pod_read_unaligned::<i64>(bytes),
        };
        Ok((0..count).map(|at| value(&bytes[at * stride * size..][..size])).collect())
    }

    /// Empty if it is left out.
    fn list(&self, list: &Array, len: i32) -> Result<Vec<i64>> {
        self.fetch(
            list.dtype(),
            list.address as usize,
            if list.is_given() { len as usize } else { 0 },
            list.row as usize,
        )
    }

    fn pages_of(&self, table: &Array, sequence: usize) -> Result<Vec<i64>> {
        if table.dim > 0 && !table.is_given() {
            return Ok(vec![sequence as i64]);
        }
        self.fetch(table.dtype(), table.at(0, sequence, 0), table.dim as usize, 1)
    }

    fn scales(&self, name: &str, scales: &Array, heads: i32) -> Result<Vec<f32>> {
        let count = if scales.is_given() { heads as usize } else { 0 };
        let bits = self.fetch(DType::I32, scales.address as usize, count, scales.head as usize)?;
        let scales: Vec<_> = bits.into_iter().map(|bits| f32::from_bits(bits as u32)).collect();
        check_scales(name, scales.iter().copied()).map(|()| scales)
    }

    fn slots(&self, slots: &Array, tokens: i32, capacity: i32) -> Result<Vec<i64>> {
        let slots = self.list(slots, tokens)?;
        for (at, &slot) in slots.iter().enumerate() {
            ensure!(
                slot < capacity.into(),
                "slots[{at}] is {slot}, but the cache has {capacity} slots, numbered from 0; use -1 for padding"
            );
        }
        Ok(slots)
    }

    fn tokens(&self, tokens: i32, kv_heads: i32, rope: &Rotation, cache: &Destination) -> Result<()> {
        for (name, scales) in [("k_scale", &cache.k_scale), ("v_scale", &cache.v_scale)] {
            if let Some(at) = self.scales(name, scales, kv_heads)?.iter().position(|&scale| scale == 0.0) {
                fail!(Invalid, "{name}[{at}] is 0, but new values are divided by it");
            }
        }
        let (slots, len) = (self.slots(&cache.slots, tokens, cache.pages * cache.page_size)?, rope.table_len);
        for (at, position) in self.list(&rope.positions, tokens)?.into_iter().enumerate() {
            ensure!(
                (0..len.into()).contains(&position) || slots.get(at).is_some_and(|&slot| slot < 0),
                "positions[{at}] is {position}, but the rotary tables have {len} positions, numbered from 0"
            );
        }
        Ok(())
    }

    fn locate(&self, step: &Locate) -> Result<()> {
        let (tokens, page_size) = (i64::from(step.tokens), i64::from(step.page_size));
        let offsets = self.list(&step.q_offsets, step.batch + 1)?;
        for (at, &offset) in offsets.iter().enumerate() {
            let (least, most) = if at == 0 { (0, 0) } else { (offsets[at - 1], tokens) };
            ensure!((least..=most).contains(&offset), "q_offsets[{at}] is {offset}, but it must be {least} to {most}");
        }
        let room = i64::from(step.page_table.dim) * page_size;
        for (at, len) in self.list(&step.kv_lens, step.batch)?.into_iter().enumerate() {
            let new = if offsets.is_empty() { tokens / i64::from(step.batch) } else { offsets[at + 1] - offsets[at] };
            if len == 0 || new == 0 {
                continue;
            }
            ensure!(len >= new, "kv_lens[{at}] is {len}, but it must count the sequence's {new} new tokens");
            ensure!(
                len <= room.min(i32::MAX.into()),
                "kv_lens[{at}] is {len}, but the sequence has room for only {room} keys"
            );
            let pages = self.pages_of(&step.page_table, at)?;
            ((len - new) / page_size..=(len - 1) / page_size)
                .try_for_each(|entry| require_page(&pages, at, entry, step.pages))?;
        }
        Ok(())
    }

    fn page_table(&self, step: &PageTable) -> Result<()> {
        let (table, page_size, count) = (&step.token_slots, step.page_size, step.request_count);
        let room = i64::from(table.dim).min(i64::from(step.out.dim) * page_size);
        let sequences = self.list(&step.requests, step.batch)?.into_iter().zip(self.list(&step.kv_lens, step.batch)?);
        for (at, (request, len)) in sequences.enumerate().filter(|(_, (_, len))| *len != 0) {
            ensure!(
                (0..=room).contains(&len),
                "kv_lens[{at}] is {len}, but it must be 0 to {room}, which both tables have room for"
            );
            ensure!(
                (0..count.into()).contains(&request),
                "requests[{at}] is {request}, but `token_slots` has {count} rows, numbered from 0"
            );
            let (row, size) = (table.at(0, request as usize, 0), page_size as usize);
            for (page, slot) in
                self.fetch(table.dtype(), row, (len as usize).div_ceil(size), size)?.into_iter().enumerate()
            {
                ensure!(
                    slot < 0 || (slot % page_size == 0 && slot <= i32::MAX.into()),
                    "token_slots[{request}, {}] is {slot}, but it must be the first slot of a page of {page_size}",
                    page * size
                );
            }
        }
        Ok(())
    }

    fn select_keys(&self, step: &SelectKeys) -> Result<()> {
        let keys = step.mass.dim;
        for (at, len) in self.list(&step.kv_lens, step.batch)?.into_iter().enumerate() {
            ensure!(
                (0..=keys.into()).contains(&len),
                "kv_lens[{at}] is {len}, but it must be 0 to {keys}, the keys of `mass`"
            );
        }
        Ok(())
    }

    fn compact(&self, step: &Compact) -> Result<()> {
        let page_size = i64::from(step.page_size);
        let room = i64::from(step.page_table.dim) * page_size;
        for sequence in 0..step.batch as usize {
            let pages = self.pages_of(&step.page_table, sequence)?;
            for head in 0..step.heads as usize {
                let kept = self.fetch(DType::I32, step.kept.at(sequence, 0, head), step.kept.dim as usize, 1)?;
                for (to, from) in (0..).zip(kept).filter(|&(_, from)| from != -1) {
                    ensure!(
                        (to..room).contains(&from),
                        "kept[{sequence}, {head}, {to}] is {from}, but keys move only towards the start, and the sequence \
                         has room for {room}; list them in rising order, and then -1"
                    );
                    [from, to]
                        .into_iter()
                        .try_for_each(|key| require_page(&pages, sequence, key / page_size, step.pages))?;
                }
            }
        }
        Ok(())
    }
}

fn require_page(pages: &[i64], sequence: usize, entry: i64, count: i32) -> Result<()> {
    let page = pages[entry as usize];
    ensure!(
        (0..count.into()).contains(&page),
        "page_table[{sequence}, {entry}] is {page}, but the cache has {count} pages, numbered from 0"
    );
    Ok(())
}
