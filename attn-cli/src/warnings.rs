//! Shows the library's warnings.

use std::sync::atomic::{AtomicBool, Ordering};

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::writer::MakeWriterExt;

static ANY: AtomicBool = AtomicBool::new(false);

/// From now on they go to standard error.
pub fn show() {
    let writer = std::io::stderr.with_filter(|event| {
        ANY.fetch_or(!event.target().contains("tuning"), Ordering::Relaxed);
        true
    });
    tracing_subscriber::fmt()
        .with_max_level(LevelFilter::WARN)
        .without_time()
        .with_target(false)
        .with_writer(writer)
        .init();
}

/// Whether there has been one, other than of a tuning table that is ignored.
pub fn any_about_kernels() -> bool {
    ANY.load(Ordering::Relaxed)
}
