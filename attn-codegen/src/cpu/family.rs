//! The register blocks of each instruction set.

use serde::Serialize;

/// An instruction set, as far as the matrix loops care.
pub struct Target {
    /// The runtime's `Isa` of this name.
    pub isa: &'static str,
    /// The only architecture that has it.
    pub arch: Option<&'static str>,
    features: Option<&'static str>,
    vector_type: &'static str,
    lanes: usize,
    registers: usize,
    /// Whether it multiplies pairs of `bf16`s. Decoding is bound by memory, so it has no use for that.
    in_pairs: bool,
    /// The features with which it multiplies bytes, and the runtime's `Word` for the form that it wants them in.
    bytes: Option<(&'static str, &'static str)>,
    /// Whether its products are in AMX's tiles.
    in_tiles: bool,
}

const AVX512: Target = Target {
    isa: "Avx512",
    arch: Some("x86_64"),
    features: Some("avx512f,avx512bw,avx512dq,avx512vl"),
    vector_type: "Avx512",
    lanes: 16,
    registers: 32,
    in_pairs: false,
    bytes: Some(("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", "BiasedBytes")),
    in_tiles: false,
};

const AVX2: Target = Target {
    isa: "Avx2",
    features: Some("avx2,fma,f16c"),
    vector_type: "Avx2",
    lanes: 8,
    registers: 16,
    bytes: Some(("avx2,fma,f16c,avxvnni", "BiasedBytes")),
    ..AVX512
};

const AVX512_BF16: Target = Target {
    isa: "Avx512Bf16",
    features: Some("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"),
    in_pairs: true,
    bytes: None,
    ..AVX512
};

pub const TARGETS: [Target; 6] = [
    Target { isa: "Portable", arch: None, features: None, vector_type: "Portable", lanes: 4, bytes: None, ..AVX2 },
    Target {
        isa: "Neon",
        arch: Some("aarch64"),
        features: Some("neon"),
        vector_type: "Neon",
        lanes: 4,
        bytes: Some(("neon,dotprod", "Bytes")),
        ..AVX512
    },
    AVX2,
    AVX512,
    AVX512_BF16,
    Target { isa: "Amx", in_tiles: true, bytes: Some(("avx512f,avx512bw,avx512dq,avx512vl", "Bytes")), ..AVX512_BF16 },
];

/// The runtime's `PANEL_VECTORS` and `DIRECT_ROWS`. Generated code doesn't compile if they differ.
const PANEL_VECTORS: usize = 2;
const DIRECT_ROWS: usize = 4;
const CACHE_LINE_BYTES: usize = 64;

/// What `family.rs.j2` prints.
#[derive(Serialize)]
pub struct Family {
    isa: &'static str,
    vector_type: &'static str,
    target_feature: String,
    lanes: usize,
    packed: Packed,
    tiles: Option<Tiles>,
    direct: Option<Direct>,
}

#[derive(Serialize)]
struct Tiles {
    steps: Vec<TileStep>,
}

/// One product of an AMX register block: where it is in the block, and its three tiles.
#[derive(Serialize)]
struct TileStep {
    strip: usize,
    vector: usize,
    sums: usize,
    left: usize,
    right: usize,
}

impl TileStep {
    /// The runtime gives the tiles their shapes in this order.
    fn new(sums: usize) -> Self {
        let (strip, vector) = (sums / PANEL_VECTORS, sums % PANEL_VECTORS);
        Self { strip, vector, sums, left: 4 + strip, right: 6 + vector }
    }
}

/// One packed QK loop, as pieces of Rust.
#[derive(Serialize)]
struct Scores {
    name: String,
    target_feature: String,
    word: &'static str,
    served: String,
    depth: String,
    block: Block,
}

/// A register block.
#[derive(Clone, Copy, Serialize)]
struct Block {
    rows: usize,
    /// Those of each operand that `multiply` takes.
    words: usize,
    multiply: &'static str,
    /// Whether its sums are integers, of INT8 codes.
    of_codes: bool,
}

#[derive(Serialize)]
struct Packed {
    vectors: usize,
    mix: Block,
    scores: Vec<Scores>,
}

#[derive(Serialize)]
struct Direct {
    types: [&'static str; 5],
    blocks: Vec<DirectBlock>,
    line_bytes: usize,
}

#[derive(Serialize)]
struct DirectBlock {
    rows: usize,
    /// The keys that the QK loop takes at once.
    keys: usize,
    /// Its accumulators as (row, key), in the groups that are summed together.
    fours: Vec<Vec<(usize, usize)>>,
    /// The vectors of channels that the PV loop takes at once, and then for what is left.
    widths: Vec<usize>,
}

impl Target {
    pub fn family(&self, head_dims: &[usize]) -> Family {
        // The portable loops serve few machines, and tiles take their strides from registers anyway.
        let gains = self.features.is_some() && !self.in_tiles;
        let specialised = head_dims.iter().filter(|dim| gains && dim.is_multiple_of(self.lanes));
        let scores = specialised.map(|&dim| self.scores_for(dim)).chain([self.scores()]).chain(self.code_scores());
        Family {
            isa: self.isa,
            vector_type: self.vector_type,
            target_feature: self.features.map(target_feature).unwrap_or_default(),
            lanes: self.lanes,
            packed: Packed { vectors: PANEL_VECTORS, mix: self.block(), scores: scores.collect() },
            tiles: self.in_tiles.then(|| Tiles { steps: (0..4).map(TileStep::new).collect() }),
            direct: (!self.in_pairs).then(|| Direct {
                types: ["f32", "f16", "bf16", "E4M3", "E5M2"],
                blocks: (1..=DIRECT_ROWS).map(|rows| self.direct_block(rows)).collect(),
                line_bytes: CACHE_LINE_BYTES,
            }),
        }
    }

    /// The other registers hold operands.
    fn accumulators(&self) -> usize {
        self.registers * 3 / 4
    }

    fn block(&self) -> Block {
        let multiply = if self.in_pairs { "dot_pairs" } else { "mul_add" };
        Block { rows: self.accumulators() / PANEL_VECTORS, words: 1, multiply, of_codes: false }
    }

    /// The loop for any head dim.
    fn scores(&self) -> Scores {
        Scores {
            name: "any".to_owned(),
            target_feature: self.features.map(target_feature).unwrap_or_default(),
            word: if self.in_pairs { "Pair" } else { "Float" },
            served: "None".to_owned(),
            depth: "args.depth".to_owned(),
            block: self.block(),
        }
    }

    fn scores_for(&self, dim: usize) -> Scores {
        let words = if self.in_pairs { dim / 2 } else { dim };
        Scores { name: format!("d{dim}"), served: format!("Some({dim})"), depth: words.to_string(), ..self.scores() }
    }

    /// The loops for INT8 codes: as bytes, and as shorts for machines that can't multiply those.
    fn code_scores(&self) -> impl Iterator<Item = Scores> {
        let block = Block { multiply: "dot_bytes", of_codes: true, ..self.block() };
        let bytes = self.bytes.map(|(features, word)| Scores {
            name: "bytes".to_owned(),
            target_feature: target_feature(features),
            word,
            block,
            ..self.scores()
        });
        // Twice the operands, and their sums, leave half of the registers.
        let block = Block { rows: self.registers / 2 / PANEL_VECTORS, words: 2, multiply: "dot_crossed", ..block };
        let shorts = Scores { name: "shorts".to_owned(), word: "Shorts", block, ..self.scores() };
        bytes.into_iter().chain((!self.in_pairs).then_some(shorts))
    }

    fn direct_block(&self, rows: usize) -> DirectBlock {
        let across = 1 << (self.accumulators() / rows).ilog2();
        let keys = across.min(4);
        let sums: Vec<_> = (0..rows).flat_map(|row| (0..keys).map(move |key| (row, key))).collect();
        // Wider than the shortest common head dim, and only the loop for what is left would run.
        let widths = vec![across.min(64 / self.lanes), 1];
        DirectBlock { rows, keys, fours: sums.chunks(4).map(<[_]>::to_vec).collect(), widths }
    }
}

fn target_feature(list: &str) -> String {
    format!("#[target_feature(enable = {list:?})]")
}
