//! The bits of the status word, by which a device reports index arrays that it had to clamp or skip.

/// An offset is negative, falls, or lies past the tensor's end.
pub const BAD_OFFSET: i32 = 1;
/// A length is negative, or more than its sequence has room for.
pub const BAD_LENGTH: i32 = 2;
/// A page in use is not one of the cache's.
pub const BAD_PAGE: i32 = 4;
/// A sparse index is below -1, or past its sequence's keys.
pub const BAD_INDEX: i32 = 8;
/// A slot is not one of the cache's.
pub const BAD_SLOT: i32 = 16;
/// A position lies outside the rotary tables.
pub const BAD_POSITION: i32 = 32;

/// Each bit, with its name in generated code and what it tells the user.
pub const ALL: [(i32, &str, &str); 6] = [
    (BAD_OFFSET, "BAD_OFFSET", "an offset is negative, falls, or lies past the end of its tensor"),
    (BAD_LENGTH, "BAD_LENGTH", "a length is negative, or more than its sequence has room for"),
    (BAD_PAGE, "BAD_PAGE", "a page in use is not one of the cache's"),
    (BAD_INDEX, "BAD_INDEX", "an index is below -1, or past the end of what it indexes"),
    (BAD_SLOT, "BAD_SLOT", "a slot is not one of the cache's"),
    (BAD_POSITION, "BAD_POSITION", "a position lies outside the rotary tables"),
];
