//! A caller's own queues.

use std::fmt::Debug;
use std::path::Path;

use anyhow::{Error, Result, bail, ensure};
use attn_codegen::sycl::Compiler;
use attnsmith::{ErrorKind, Sycl};
use libloading::Library;

use crate::variant::Problem;

pub fn check(device: &Sycl) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let source = folder.path().join("queues.cpp");
    std::fs::write(&source, include_str!("queues.cpp"))?;
    let compiled = Compiler::for_jit(Path::new("")).and_then(|compiler| compiler.library(&source, None));
    // SAFETY: the library is the file above, which has no initialisers of its own.
    let library = unsafe { Library::new(compiled.map_err(Error::msg)?)? };
    // SAFETY: the types are those of the two functions, and each queue is destroyed once, after it has been copied.
    let adopt = |in_order: bool, own_context: bool| unsafe {
        let make = library.get::<extern "C" fn(usize, bool, bool) -> usize>("make_queue")?;
        let queue = make(device.raw_queue(), in_order, own_context);
        let adopted = Sycl::from_raw_queue(queue);
        library.get::<extern "C" fn(usize)>("destroy_queue")?(queue);
        anyhow::Ok(adopted)
    };

    let problem = Problem::new(device)?;
    problem.judge(&problem.run(&adopt(true, false)??)?)?;
    refused(adopt(false, false)?, ErrorKind::Invalid, "out of order")?;
    refused(problem.run(&adopt(true, true)??), ErrorKind::Invalid, "another device or context")?;
    // SAFETY: a null address is refused before it is read.
    refused(unsafe { Sycl::from_raw_queue(0) }, ErrorKind::Invalid, "null")?;
    refused(Sycl::new(999), ErrorKind::Unavailable, "no SYCL device 999")
}

fn refused<T: Debug>(result: attnsmith::Result<T>, kind: ErrorKind, words: &str) -> Result<()> {
    let Err(error) = result else { bail!("what should fail with `{words}` was accepted") };
    ensure!(error.kind() == kind && error.to_string().contains(words), "expected `{words}`, but got {error:?}");
    Ok(())
}
