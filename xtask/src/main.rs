//! The project's checks.

mod package;

fn main() -> anyhow::Result<()> {
    package::check(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap())
}
