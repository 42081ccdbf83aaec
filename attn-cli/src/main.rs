//! The attnsmith command.
fn main() {}
