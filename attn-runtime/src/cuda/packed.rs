//! A kernel that packs a group's heads into its tiles and splits the keys, with the kernel that joins the pieces.

use std::ptr::null_mut;

use attn_spec::cuda::{COMBINE_THREADS, Deal, Divisor, Family, MOST_DECODE_THREADS, Params, SHORT_QUERIES, entry};

use super::Cuda;
use super::latent::CacheMaps;
use super::module::{Function, Module, pointer};
use super::tiled::Tiled;
use super::tuning::Split;
use crate::Result;
use crate::call::Call;
use crate::error::fail;
use crate::plan::Problem;

/// In the invariant mode, the most that a sequence's pieces times its queries come to.
const INVARIANT_ROWS: usize = 32;
/// In the invariant mode, the keys of the shortest piece. More pieces balance better, but each has a result to store.
const INVARIANT_KEYS: usize = 512;
/// What the driver adds to each thread block's shared memory.
const RESERVED_BYTES: u32 = 1024;
/// More would leave each too few registers, and memory is busy with fewer.
const MOST_WORKERS: u32 = 8;
/// That join pieces, for each multiprocessor. More would start late, and each has to work out the deal.
const COMBINE_WARPS: u32 = 16;
/// Of a row that is joined. Each then reads whole sectors.
const MOST_PARTS: usize = 16;
/// Keys that leave L2 first push nothing else out, but come 4% slower. On an H100 that pays up to this many times its size.
const PASSING_L2S: usize = 5;
/// The multiprocessors, in percent, that decode beside a tiled kernel. They nearly keep memory busy.
const SHARING_PERCENT: usize = 40;

pub struct Packed {
    pub name: String,
    main: Function,
    combine: Function,
    family: Family,
    /// Of a thread block of `main`.
    threads: u32,
    /// Whether the tiled kernel is to run at the same time.
    pub shares: bool,
    deal: Deal,
    blocks: [u32; 2],
    /// Of the pieces' results, in the workspace.
    offset: usize,
    rows: usize,
}

impl Packed {
    /// It serves the sequences with at most `most_queries`, and uses the workspace after that of `tiled`.
    pub fn new(
        cuda: &Cuda,
        module: &Module,
        problem: &Problem,
        most_queries: usize,
        tiled: Option<&Tiled>,
        split: Split,
    ) -> Result<Self> {
        let (shape, launch) = (&problem.shape, module.launch);
        let (group, rows, keys) = (shape.group(), launch.rows as usize, launch.keys as usize);
        let longest = shape.q_len.min(most_queries).max(1);
        // Tiles that read the same keys run side by side, so that all but one find them in L2.
        let usual = Some(if shape.is_ragged() { shape.q_len / shape.batch.max(1) } else { shape.q_len });
        // The span decides which blocks an entry skips, so in the invariant mode the batch must not decide it.
        let usual = usual.filter(|&queries| queries <= SHORT_QUERIES && !problem.invariant).unwrap_or(1);
        let span = if shape.top_k.is_some() { 1 } else { usual.max(rows / group).clamp(1, longest) };
        let tiles = (span * group).div_ceil(rows);
        let members = shape.kv_heads * tiles * launch.slices as usize;

        let is_decode = launch.family == Family::Decode;
        let workers_a_block = if is_decode { launch.threads / 32 } else { 1 };
        let room = (cuda.shared_bytes + RESERVED_BYTES) / (launch.shared_bytes + RESERVED_BYTES) * workers_a_block;
        let resident = room.min(split.workers.unwrap_or(MOST_WORKERS));
        let on_all = |each: u32| (each * cuda.card.multiprocessors) as usize;
        let most_keys = shape.top_k.map_or(shape.kv_len, |top_k| top_k * problem.index_block);
        let entries = most_entries(problem, longest, span);
        let (overhead, least_quota) = if is_decode { (2, 2) } else { (4, 6) };
        let least_quota = split.least_blocks.map_or(least_quota, |blocks| blocks as usize);
        let most_cost =
            most_blocks(problem, most_keys.div_ceil(keys), entries, longest.div_ceil(span)) + entries * overhead;
        let teams = (on_all(resident) / members).min(most_cost / least_quota).max(1);

        // Decoding is bound by memory and prefill by the tensor cores, so they gain from running at once. The workers
        // are then gathered on whole multiprocessors, which leaves others whole for the tiled kernel.
        let shares = tiled.is_some_and(|tiled| tiled.scratch.persistent) && cuda.card.starts_early();
        let merged = if shares { (resident.min(MOST_DECODE_THREADS / 32) / workers_a_block).max(1) } else { 1 };
        let sharing_teams = if shares { on_all(resident) * SHARING_PERCENT / 100 / members } else { teams };
        // A thread block of scouts for each multiprocessor, as far as the workers leave room.
        let has_scouts = is_decode && !shares && shape.top_k.is_none() && shape.batch > 0;
        let most_scouts = if has_scouts { on_all(workers_a_block) } else { 0 };
        let scouts = on_all(room.min(MOST_WORKERS)).saturating_sub(teams * members).min(most_scouts);

        let join = if problem.invariant {
            Join::by_length(shape.batch, most_keys, longest)
        } else {
            Join::by_team(teams, entries, span)
        };
        let (warps, part_bits) = join.warps(shape.q_heads, on_all(COMBINE_WARPS));
        let combining = if join.slots > 0 { join.owners * warps } else { 0 };
        if most_cost.max(teams * members).max(combining) > 1 << 30 {
            fail!(Unsupported, "the call has more than 2^30 blocks of {keys} keys to read; split its batch");
        }
        let blocks = [
            (scouts + teams * members).div_ceil((merged * workers_a_block) as usize),
            combining.div_ceil(COMBINE_THREADS as usize / 32),
        ];
        let channels = shape.qk_dim + if problem.key.storage.latent { 0 } else { shape.v_dim };
        let block_bytes = keys * shape.kv_heads * channels * problem.key.kv_dtype().size();
        let deal = Deal {
            group: Divisor::new(group),
            span: Divisor::new(span),
            most_queries: most_queries as i32,
            tiles: Divisor::new(tiles),
            members: Divisor::new(members),
            teams: Divisor::new(teams),
            sharing_teams: Divisor::new(sharing_teams.clamp(1, teams)),
            overhead: overhead as u32,
            invariant_rows: join.invariant_rows as u32,
            invariant_most_rows: INVARIANT_ROWS as u32,
            invariant_blocks: INVARIANT_KEYS.div_ceil(keys) as u32,
            owners: join.owners as u32,
            combine_warps: Divisor::new(warps),
            part_bits,
            least_quota: least_quota as u32,
            passing_blocks: (PASSING_L2S * cuda.card.l2_bytes as usize / block_bytes.max(1)) as u32,
            beside_tiled: tiled.is_some().into(),
            scouts: scouts as u32,
            ..Deal::default()
        };
        Ok(Self {
            name: module.name.clone(),
            main: module.function(entry::MAIN, merged * launch.shared_bytes)?,
            combine: module.function(entry::COMBINE, 0)?,
            family: launch.family,
            threads: merged * launch.threads,
            shares,
            deal,
            blocks: blocks.map(|blocks| blocks as u32),
            offset: tiled.map_or(0, |tiled| tiled.scratch.bytes).next_multiple_of(64),
            rows: join.slots * shape.q_heads,
        })
    }

    /// Where its part of the workspace ends. A row of a piece has its totals, its largest score and its sum.
    pub fn end(&self, problem: &Problem) -> usize {
        self.offset + self.rows * (problem.shape.v_dim + 2) * size_of::<f32>()
    }

    /// Enqueues the main kernel, then whatever `beside` does, then the kernel that joins the pieces.
    ///
    /// # Safety
    /// As for `Backend::launch`. The context must be current, and `params` those of the call.
    pub unsafe fn launch(
        &self,
        cuda: &Cuda,
        problem: &Problem,
        call: &Call,
        params: &Params,
        beside: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.main.require_context(&cuda.stream)?;
        let totals = if self.rows > 0 { (call.workspace + self.offset) as u64 } else { 0 };
        let sums = totals + (self.rows * params.v_dim as usize * size_of::<f32>()) as u64;
        let deal = Deal { totals, sums, ..self.deal };
        let maps = (self.family == Family::Latent).then(|| CacheMaps::new(problem, params)).transpose()?;
        let arguments =
            &mut [pointer(params), pointer(&call.args), pointer(&deal), maps.as_ref().map_or(null_mut(), pointer)];
        let [main, combine] = self.blocks;
        // SAFETY: as in `Tiled::prepare`. The second kernel awaits the one before it, which is the first or has
        // awaited that.
        unsafe {
            self.main.launch(&cuda.stream, [main, self.threads], arguments)?;
            beside()?;
            if combine > 0 { self.combine.launch_early(cuda, [combine, COMBINE_THREADS], arguments) } else { Ok(()) }
        }
    }
}

/// What the second kernel joins.
struct Join {
    owners: usize,
    /// Of one owner, at most.
    queries: usize,
    /// That an owner usually has.
    pieces: usize,
    /// Queries of all pieces together that there is room for. It is 0 if nothing is ever split.
    slots: usize,
    invariant_rows: usize,
}

impl Join {
    fn by_team(teams: usize, entries: usize, span: usize) -> Self {
        let (owners, slots) = (entries.min(teams), if teams > 1 { 2 * teams * span } else { 0 });
        Self { owners, queries: span, pieces: teams / owners.max(1), slots, invariant_rows: 0 }
    }

    /// For the invariant mode. It counts on one piece, because cutting a row into parts changes the order of its sum.
    fn by_length(batch: usize, most_keys: usize, longest: usize) -> Self {
        let invariant_rows = (most_keys.div_ceil(INVARIANT_KEYS) * longest).clamp(1, INVARIANT_ROWS);
        let slots = if most_keys > INVARIANT_KEYS { batch * invariant_rows } else { 0 };
        Self { owners: batch, queries: longest.min(INVARIANT_ROWS / 2), pieces: 1, slots, invariant_rows }
    }

    /// An owner's share of `most` warps, and the logarithm of the parts that they cut a row into.
    fn warps(&self, heads: usize, most: usize) -> (usize, u32) {
        let (most, rows) = ((most / self.owners.max(1)).max(1), (self.queries * heads).max(1));
        let part_bits = (self.pieces / 4).next_power_of_two().min(most / rows).clamp(1, MOST_PARTS).ilog2();
        ((rows << part_bits).min(most), part_bits)
    }
}

/// The most runs of `span` queries that the sequences with at most `longest` have.
fn most_entries(problem: &Problem, longest: usize, span: usize) -> usize {
    let shape = &problem.shape;
    let all_longest = shape.batch * longest.div_ceil(span);
    if shape.is_ragged() { all_longest.min(shape.q_len / span + shape.batch).min(shape.q_len) } else { all_longest }
}

/// The most blocks that all entries read together. A sequence has at most `blocks`, and at most `each` entries.
fn most_blocks(problem: &Problem, blocks: usize, entries: usize, each: usize) -> usize {
    let shape = &problem.shape;
    let shares_keys = shape.is_ragged() && shape.paging.is_none() && shape.top_k.is_none();
    if shares_keys { (blocks + shape.batch) * each } else { blocks * entries }
}
