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
        pub const STRUCTS: &[CStruct] = &[$(CStruct {
            name: stringify!($name),
            fields: &[$((stringify!($ty), stringify!($field))),*],
            bytes: size_of::<$name>(),
        }),*];
    };
}

shared_structs! {
    /// A tensor with dense rows. Strides count elements.
    Strided {
        address: u64,
        batch: i64,
        head: i64,
        row: i64,
    }

    /// One run. An address is 0 if the call has no such tensor.
    Params {
        q: Strided,
        k: Strided,
        v: Strided,
        out: Strided,
        lse: Strided,
        probs: Strided,
        q_offsets: u64,
        kv_offsets: u64,
        kv_lens: u64,
        sinks: u64,
        /// Counts the pieces of work that were taken. Without it they are dealt out in advance.
        counter: u64,
        /// For a ragged batch, `[batch + 1]` pairs: the tiles before a sequence, and its index. Longest first.
        order: u64,
        /// One byte a block of keys. Its `row` stride is that of a tile of queries.
        map: Strided,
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
}
