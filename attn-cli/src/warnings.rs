//! Shows the library's warnings.

use std::sync::atomic::{AtomicBool, Ordering};

use tracing_subscriber::filter::LevelFilter;

static ANY: AtomicBool = AtomicBool::new(false);

/// From now on they go to standard error.
pub fn show() {
    let writer = || {
        ANY.store(true, Ordering::Relaxed);
        std::io::stderr()
    };
    tracing_subscriber::fmt()
        .with_max_level(LevelFilter::WARN)
        .without_time()
        .with_target(false)
        .with_writer(writer)
        .init();
}

/// Whether there has been one.
pub fn any() -> bool {
    ANY.load(Ordering::Relaxed)
}
