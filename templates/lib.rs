//! The kernel templates, as data. They have their own crate so that the macro, build scripts and the JIT all see them.

/// Lists a back end's templates as `(path, text)`.
macro_rules! templates {
    ($folder:literal: $($file:literal),* $(,)?) => {
        /// Each template's path and text.
        pub const TEMPLATES: &[(&str, &str)] = &[$((concat!($folder, "/", $file), include_str!($file))),*];
    };
}

mod ascendc;
mod cpu;
mod cuda;
mod sycl;

/// Every template's path and text.
pub fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
    [cpu::TEMPLATES, cuda::TEMPLATES, cuda::backward::TEMPLATES, sycl::TEMPLATES, ascendc::TEMPLATES]
        .into_iter()
        .flatten()
        .copied()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    #[test]
    fn the_list_equals_the_folders() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let (mut folders, mut found) = (vec![root.to_owned()], BTreeSet::new());
        while let Some(folder) = folders.pop() {
            for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    folders.push(path);
                } else if path.extension().is_some_and(|extension| extension == "j2") {
                    found.insert(path.strip_prefix(root).unwrap().to_str().unwrap().replace('\\', "/"));
                }
            }
        }
        assert_eq!(super::all().map(|(path, _)| path.to_owned()).collect::<BTreeSet<_>>(), found);
    }
}
