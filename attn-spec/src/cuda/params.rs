//! The kernels' parameters. One list of fields gives both the Rust struct and the C one.

/// A struct as C must declare it.
#[derive(Debug)]
pub struct CStruct {
    /// The same in both languages.
    pub name: &'static str,
    /// Type and name. The device code has Rust's names for numbers, and no struct has padding.
    pub fields: &'static [(&'static str, &'static str)],
    /// For the C compiler to check.
    pub bytes: usize,
}

macro_rules! shared_structs {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ident,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
            #[repr(C)]
            #[allow(missing_docs, reason = "a field without a comment is the call's value of the same name")]
            pub struct $name { $($(#[$field_doc])* pub $field: $ty,)* }
        )*

        /// Every shared struct, each after those that it holds.
        pub const STRUCTS: &[$crate::cuda::CStruct] = &[$($crate::cuda::CStruct {
            name: stringify!($name),
            fields: &[$((stringify!($ty), stringify!($field))),*],
            bytes: size_of::<$name>(),
        }),*];
    };
}
pub(crate) use shared_structs;

shared_structs! {
    /// A tensor with dense rows. Strides count elements.
    Strided {
        address: u64,
        batch: i64,
        head: i64,
        row: i64,
    }

    /// A number from 1 to 2^30 to divide by: `n / value` is the high word of `2 * n * factor`, shifted right.
    Divisor {
        value: u32,
        factor: u32,
        shift: u32,
    }

    /// One run. An address is 0 if the call has no such tensor.
    Params {
        q: Strided,
        k: Strided,
        k_tail: Strided,
        v: Strided,
        out: Strided,
        lse: Strided,
        probs: Strided,
        mass: Strided,
        page_table: Strided,
        indices: Strided,
        k_scale: Strided,
        v_scale: Strided,
        q_offsets: u64,
        kv_offsets: u64,
        kv_lens: u64,
        sinks: u64,
        rng: u64,
        status: u64,
        /// Counts the pieces of work that were taken. Without it they are dealt out in advance.
        counter: u64,
        /// For a ragged batch, `[batch + 1]` pairs: the tiles before a sequence, and its index. Longest first.
        order: u64,
        /// One byte a block of keys. Its `row` stride is that of a tile of queries.
        map: Strided,
        page_size: Divisor,
        index_block: Divisor,
        /// Of the cache.
        pages: u32,
        /// Keys that a query's indices name, with those that are padding.
        listed: i32,
        /// Beyond every position if there is no window.
        window_left: i32,
        /// How many of a sequence's last queries give mass.
        mass_queries: i32,
        /// A ragged batch's sequences with at most this many queries get no tiles: a packed kernel has them.
        packed_queries: i32,
        threshold: u32,
        boost: f32,
        /// Whether the thread blocks run in clusters of two.
        paired: u32,
        /// Query heads for each key head.
        group: i32,
        q_heads: i32,
        batch: i32,
        /// Rows of Q: of each sequence, or of a whole ragged batch.
        q_len: i32,
        kv_len: i32,
        qk_dim: i32,
        v_dim: i32,
        /// Whether the last query is at the last key. If not, the first is at `first_pos`.
        bottom_right: i32,
        first_pos: i32,
        /// Whether the output's rows start on 16-byte boundaries.
        out_aligned: i32,
        scale: f32,
        /// Tiles of queries in a sequence, or a bound on those of a whole ragged batch.
        tiles: u32,
        /// About how many of the last pieces of work are sorted by length across heads.
        tail: u32,
        /// Pieces of work, or a bound on those of a ragged batch.
        works: u32,
    }

    /// How a packed kernel deals out its work. An entry is `span` queries of a sequence, and costs its blocks of keys
    /// and an overhead. The entries lie end to end, and each team takes an equal stretch, which cuts some into pieces.
    Deal {
        /// The pieces' unnormalised results, `v_dim` to a row.
        totals: u64,
        /// For each of those rows, its largest score and the sum of its weights.
        sums: u64,
        group: Divisor,
        span: Divisor,
        /// Sequences with more queries are the tiled kernel's.
        most_queries: i32,
        /// Of an entry, for each key head.
        tiles: Divisor,
        /// Workers of a team: one for each key head, tile and slice.
        members: Divisor,
        teams: Divisor,
        /// Those that work if the tiled kernel has enough to do on the other multiprocessors.
        sharing_teams: Divisor,
        overhead: u32,
        /// Not 0 in the invariant mode, where a sequence is cut by its own length: the room for its pieces' queries.
        invariant_rows: u32,
        /// What that room would be with the most keys. It decides the cuts, so that the cache's size doesn't.
        invariant_most_rows: u32,
        /// Of the shortest piece.
        invariant_blocks: u32,
        /// What is joined: sequences in the invariant mode, or else the entries, or teams' last entries if fewer.
        owners: u32,
        /// That share the rows of one of those.
        combine_warps: Divisor,
        /// Each of the rows is cut by its channels into `1 << part_bits` parts.
        part_bits: u32,
        /// A shorter stretch isn't worth a piece.
        least_quota: u32,
        /// With fewer blocks than this in all, the keys are marked to leave L2 first.
        passing_blocks: u32,
        /// Whether a tiled kernel runs too, whose preparation clears the rows outside all sequences.
        beside_tiled: u32,
        /// The first warps of a decode kernel, which only ask for keys.
        scouts: u32,
    }
}

impl Divisor {
    /// For dividends below 2^31.
    pub fn new(value: usize) -> Self {
        let shift = value.next_power_of_two().ilog2();
        Self { value: value as u32, factor: (1u64 << (31 + shift)).div_ceil(value as u64) as u32, shift }
    }
}

#[test]
fn a_divisor_is_exact_at_every_edge() {
    for value in (1..300).chain([65_535, 65_537, (1 << 29) - 1, 1 << 29, 1 << 30]) {
        let Divisor { factor, shift, .. } = Divisor::new(value);
        let last_multiple = i32::MAX as usize / value * value;
        for n in [0, value - 1, value, last_multiple - 1, last_multiple, i32::MAX as usize] {
            assert_eq!((2 * n as u64 * u64::from(factor)) >> 32 >> shift, (n / value) as u64, "{n} / {value}");
        }
    }
}
