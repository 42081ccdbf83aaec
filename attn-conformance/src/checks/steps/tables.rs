//! Slots, page tables and dropout's counter.

use anyhow::{Context, Result, ensure};
use attn_spec::status::{BAD_INDEX, BAD_LENGTH, BAD_OFFSET, BAD_PAGE, BAD_SLOT};
use attnsmith::DType::{I32, I64};
use attnsmith::steps::{AdvanceRng, Locate, PageTable};
use attnsmith::{DType, Device, Tensor};
use fastrand::Rng;

use super::runner::{Fault, HUGE, Runner, all, distinct, require_equal};
use super::{Check, check};
use crate::host::Host;
use crate::memory::{Stored, Strides};

pub fn checks<D: Device>() -> Vec<Check<D>> {
    vec![
        check("steps::locate", locate).quick(),
        check("steps::locate_bad_values", locate_bad_values),
        check("steps::page_table", page_table).quick(),
        check("steps::advance_rng", advance_rng),
    ]
}

/// A batch as `Locate` takes it.
#[derive(Clone, Debug)]
struct Batch {
    lens: Vec<f32>,
    offsets: Option<Vec<f32>>,
    /// With `width` entries a row.
    table: Option<Vec<f32>>,
    width: usize,
    page_size: usize,
    tokens: usize,
}

impl Batch {
    /// Each sequence's length and new tokens. Two more tokens belong to none.
    fn ragged(sequences: &[(usize, usize)], page_size: usize) -> Self {
        let width = sequences.iter().map(|(len, _)| len.div_ceil(page_size)).max().unwrap_or(1);
        let offset = |end: usize| sequences[..end].iter().map(|(_, new)| new).sum::<usize>();
        let pages = sequences.len() * width;
        Self {
            lens: sequences.iter().map(|&(len, _)| len as f32).collect(),
            offsets: Some((0..=sequences.len()).map(|end| offset(end) as f32).collect()),
            table: Some(distinct(pages, pages, &mut Rng::with_seed(9))),
            width,
            page_size,
            tokens: offset(sequences.len()) + 2,
        }
    }

    fn uniform(lens: &[usize], new: usize, page_size: usize) -> Self {
        let sequences: Vec<_> = lens.iter().map(|&len| (len, new)).collect();
        Self { offsets: None, tokens: lens.len() * new, ..Self::ragged(&sequences, page_size) }
    }

    fn pages(&self) -> usize {
        self.lens.len() * self.width
    }

    /// The slots and the positions. Tokens whose length or page is bad are padding.
    fn places(&self) -> [Vec<f32>; 2] {
        let [mut slots, mut positions] = [-1.0, 0.0].map(|padding| vec![padding; self.tokens]);
        let offset = |at: usize| {
            self.offsets.as_ref().map_or_else(|| at * self.tokens / self.lens.len(), |all| all[at] as usize)
        };
        for (sequence, &len) in self.lens.iter().enumerate() {
            let (tokens, len) = (offset(sequence)..offset(sequence + 1), len as usize);
            if !(tokens.len()..=self.width * self.page_size).contains(&len) {
                continue;
            }
            for (key, token) in (len - tokens.len()..).zip(tokens) {
                let entry = sequence * self.width + key / self.page_size;
                let page = self.table.as_ref().map_or(sequence as f32, |table| table[entry]);
                if (0.0..self.pages() as f32).contains(&page) {
                    slots[token] = page * self.page_size as f32 + (key % self.page_size) as f32;
                    positions[token] = key as f32;
                }
            }
        }
        [slots, positions]
    }

    fn run<D: Device>(&self, runner: &Runner<D>, integers: DType, fault: Option<Fault>) -> Result<Option<[Host; 2]>> {
        let lens = runner.list(integers, &self.lens)?;
        let offsets = self.offsets.as_ref().map(|offsets| runner.list(integers, offsets)).transpose()?;
        let table =
            self.table.clone().map(|values| Host { dtype: integers, shape: vec![self.lens.len(), self.width], values });
        let table = table.map(|table| Stored::new(runner.device(), &table, Strides::OddGaps)).transpose()?;
        let outputs = all([(); 2].map(|()| runner.unwritten_integers(&[self.tokens])))?;
        runner.run(outputs, fault, &|[slots, positions], launch| {
            let step = Locate::new(lens.view(0)?, [self.pages(), self.page_size], slots.typed()?);
            let step = if let Some(table) = &table { step.page_table(table.view(0)?) } else { step };
            let step = if let Some(offsets) = &offsets { step.q_offsets(offsets.view(0)?) } else { step };
            launch.run(step.positions(positions.typed()?))
        })
    }

    fn verify<D: Device>(&self, runner: &Runner<D>, fault: Option<Fault>) -> Result<()> {
        let [slots, positions] = self.places();
        let with = |integers| {
            let Some(got) = self.run(runner, integers, fault)? else { return Ok(()) };
            require_equal("slots", &got[0], &slots).and(require_equal("positions", &got[1], &positions))
        };
        [I32, I64].into_iter().try_for_each(with).with_context(|| format!("lengths {:?}, {fault:?}", self.lens))
    }
}

fn locate<D: Device>(runner: &Runner<D>) -> Result<()> {
    let crowd: Vec<_> = (0..300).map(|at| (at % 7 * 3, usize::from(at % 70 == 5))).collect();
    let batches = [
        Batch::ragged(&[(400, 300), (17, 1), (9, 0), (0, 3), (16, 16), (0, 0)], 16),
        Batch::ragged(&crowd, 1),
        Batch::ragged(&[], 4),
        Batch::uniform(&[7, 0, 3, 12], 3, 3),
        Batch { table: None, ..Batch::uniform(&[50, 2, 0], 2, 50) },
    ];
    batches.iter().try_for_each(|batch| batch.verify(runner, None))
}

fn locate_bad_values<D: Device>(runner: &Runner<D>) -> Result<()> {
    let good = Batch::ragged(&[(9, 2), (10, 5), (12, 1)], 4);
    for len in [4.0, 13.0, -1.0, HUGE] {
        let batch = Batch { lens: vec![9.0, len, 12.0], ..good.clone() };
        batch.verify(runner, Some(Fault { element: "kv_lens[1] is", bit: BAD_LENGTH }))?;
    }
    for page in [9.0, -1.0, HUGE] {
        let mut batch = good.clone();
        batch.table.iter_mut().for_each(|table| table[5] = page);
        batch.verify(runner, Some(Fault { element: "page_table[1, 2] is", bit: BAD_PAGE }))?;
    }
    for offset in [11.0, 6.0, -1.0, HUGE] {
        let batch = Batch { offsets: Some(vec![0.0, 2.0, 7.0, offset]), ..good.clone() };
        let got = batch.run(runner, I64, Some(Fault { element: "q_offsets[3] is", bit: BAD_OFFSET }))?;
        let slots = got.map_or(Vec::new(), |[slots, _]| slots.values);
        ensure!(
            slots.iter().all(|slot| (-1.0..36.0).contains(slot)),
            "an offset of {offset} gives the slots {slots:?}"
        );
    }
    Ok(())
}

fn page_table<D: Device>(runner: &Runner<D>) -> Result<()> {
    let (rows, max_len) = (5, 300);
    let fault = |element, bit| Some(Fault { element, bit });
    // The page size, and the second sequence's request, length and first slot.
    let cases = [
        (1, [0.0, 1.0, 999.0], None),
        (16, [0.0, 33.0, -1.0], None),
        (7, [HUGE, 0.0, 0.0], None),
        (16, [5.0, 20.0, 0.0], fault("requests[1] is", BAD_INDEX)),
        (16, [-1.0, 20.0, 0.0], fault("requests[1] is", BAD_INDEX)),
        (16, [0.0, 301.0, 0.0], fault("kv_lens[1] is", BAD_LENGTH)),
        (16, [0.0, -1.0, 0.0], fault("kv_lens[1] is", BAD_LENGTH)),
        (16, [0.0, 20.0, 17.0], fault("token_slots[0, 0] is", BAD_SLOT)),
        (16, [0.0, 20.0, HUGE], fault("token_slots[0, 0] is", BAD_SLOT)),
    ];
    for (at, case @ (page_size, [request, len, first], fault)) in cases.into_iter().enumerate() {
        let (width, integers) = (usize::div_ceil(max_len, page_size) + 1, [I64, I32][at % 2]);
        let pages = distinct(rows * width, rows * width, &mut Rng::with_seed(10));
        let page = |row: usize, key: usize| pages[row * width + key / page_size];
        let slot = |at: usize| page(at / max_len, at % max_len) * page_size as f32 + (at % max_len % page_size) as f32;
        let slots = Host::from_fn(integers, &[rows, max_len], |at| if at == 0 { first } else { slot(at) });
        let slots = Stored::new(runner.device(), &slots, Strides::OddGaps)?;
        let (requests, lens) = ([4.0, request, 2.0], [300.0, len, 16.0]);
        let [request_list, len_list] = all([requests, lens].map(|list| runner.list(integers, &list)))?;
        let got = runner.run([runner.unwritten_integers(&[3, width])?], fault, &|[out], launch| {
            launch.run(PageTable::new(
                slots.view(0)?,
                request_list.view(0)?,
                len_list.view(0)?,
                page_size,
                out.typed()?,
            ))
        });
        let exact = |at: usize| {
            let (row, len, key) = (requests[at / width], lens[at / width], at % width * page_size);
            match (row as usize, key) {
                _ if key as f32 >= len || len > max_len as f32 || !(0.0..rows as f32).contains(&row) => -1.0,
                (0, 0) if first < 0.0 || fault.is_some() => -1.0,
                (0, 0) => first / page_size as f32,
                (row, key) => page(row, key),
            }
        };
        let judge = |[got]: [Host; 1]| require_equal("out", &got, &(0..3 * width).map(exact).collect::<Vec<_>>());
        got.and_then(|got| got.map_or(Ok(()), judge)).with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}

fn advance_rng<D: Device>(runner: &Runner<D>) -> Result<()> {
    for (offset, by, after) in [(0, 1, 1), (u32::MAX.into(), 1 << 33, (3 << 32) - 1), (-1, 3, 2)] {
        let mut state = Tensor::from_slice(runner.device(), &[-5i64, offset], &[2])?;
        runner.watch(&mut || Ok(runner.steps.run(AdvanceRng::new(state.view_mut(), by))?))?;
        let state = state.to_vec()?;
        ensure!(state == [-5, after], "adding {by} to the offset {offset} gives the state {state:?}");
    }
    Ok(())
}
