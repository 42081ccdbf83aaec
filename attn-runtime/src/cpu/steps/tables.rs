//! Slots and page tables.

use attn_spec::steps::{Locate, PageTable};

use super::rows::{integer, page_of, set_integer, slice_mut};

pub unsafe fn locate(step: &Locate) {
    let [tokens, batch, page_size] = [step.tokens, step.batch, step.page_size].map(|count| count as usize);
    for token in 0..tokens {
        set_integer(&step.slots, token, -1);
        set_integer(&step.positions, token, 0);
    }
    let offset = |at| integer(&step.q_offsets, at, 0).map_or_else(|| at * (tokens / batch), |offset| offset as usize);
    for sequence in 0..batch {
        let Some(len @ 1..) = integer(&step.kv_lens, sequence, 0) else { continue };
        for (token, key) in (offset(sequence)..offset(sequence + 1)).rev().zip((0..len as usize).rev()) {
            let slot = page_of(&step.page_table, sequence, key, page_size) * page_size + key % page_size;
            set_integer(&step.slots, token, slot as i64);
            set_integer(&step.positions, token, key as i64);
        }
    }
}

pub unsafe fn page_table(step: &PageTable) {
    for sequence in 0..step.batch as usize {
        let [request, len] =
            [&step.requests, &step.kv_lens].map(|list| integer(list, sequence, 0).unwrap_or(0) as usize);
        let pages = slice_mut::<i32>(step.out.at(0, sequence, 0), step.out.dim as usize);
        for (page, key) in pages.iter_mut().zip((0..).step_by(step.page_size as usize)) {
            let slot = if key < len { integer(&step.token_slots, request, key) } else { None };
            *page = slot.filter(|&slot| slot >= 0).map_or(-1, |slot| (slot / step.page_size) as i32);
        }
    }
}
