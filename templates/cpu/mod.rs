templates!("cpu":
    "direct_mix.rs.j2",
    "direct_scores.rs.j2",
    "family.rs.j2",
    "packed_mix.rs.j2",
    "packed_scores.rs.j2",
    "register_block.rs.j2",
);
