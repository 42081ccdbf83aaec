//! Cubins on disk.
//!
//! An entry is `<kernel>-sm_<arch>-<hash of source and options>/<NVRTC version>`, and holds a checksum and then the
//! cubin. It appears by a rename, so there is no lock to go stale and no half-written entry. A damaged entry is a miss.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;

use crate::compiler::OPTIONS;

/// A folder of compiled kernels.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// `ATTN_CACHE_DIR`, or `attnsmith` in the user's cache folder. `None` if the user has no home.
    pub fn of_user() -> Option<Self> {
        let named = std::env::var_os("ATTN_CACHE_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
        let usual = || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("attnsmith"));
        named.or_else(usual).map(|root| Self { root })
    }

    /// The one in this folder.
    pub fn at(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    /// Where it is.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The cubin that this version of NVRTC made. Without a version, any that a driver of `driver_major` can load.
    pub fn read(&self, [name, source, arch]: [&str; 3], version: Option<&str>, driver_major: u32) -> Option<Vec<u8>> {
        let folder = self.folder(name, source, arch);
        if let Some(version) = version {
            return read_checked(&folder.join(version));
        }
        let loadable = |file: &std::fs::DirEntry| {
            let major = file.file_name().to_str().and_then(|name| name.split('.').next()?.parse::<u32>().ok());
            major.is_some_and(|major| major <= driver_major)
        };
        folder.read_dir().ok()?.flatten().filter(loadable).find_map(|file| read_checked(&file.path()))
    }

    /// Stores a cubin, in folders that only this user can open.
    pub fn write(&self, [name, source, arch]: [&str; 3], version: &str, cubin: &[u8]) -> io::Result<()> {
        let (folder, mut builder) = (self.folder(name, source, arch), DirBuilder::new());
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(blake3::hash(cubin).as_bytes())?;
        file.write_all(cubin)?;
        file.persist(folder.join(version))?;
        Ok(())
    }

    fn folder(&self, name: &str, source: &str, arch: &str) -> PathBuf {
        let hash = blake3::Hasher::new().update(OPTIONS.join(" ").as_bytes()).update(source.as_bytes()).finalize();
        self.root.join(format!("{name}-sm_{arch}-{}", &hash.to_hex()[..32]))
    }
}

fn read_checked(path: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (checksum, cubin) = bytes.split_first_chunk::<{ blake3::OUT_LEN }>()?;
    (blake3::hash(cubin) == *checksum).then(|| cubin.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: [&str; 3] = ["fwd", "source", "90a"];

    fn filled() -> (tempfile::TempDir, Cache) {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { root: folder.path().join("new/cache") };
        cache.write(KERNEL, "13.0", b"cubin").unwrap();
        (folder, cache)
    }

    #[test]
    fn source_architecture_and_compiler_are_all_in_the_key() {
        let (_folder, cache) = filled();
        assert_eq!(cache.read(KERNEL, Some("13.0"), 13).unwrap(), b"cubin");
        assert_eq!(cache.read(["fwd", "other", "90a"], Some("13.0"), 13), None);
        assert_eq!(cache.read(["fwd", "source", "80"], Some("13.0"), 13), None);
        assert_eq!(cache.read(KERNEL, Some("13.1"), 13), None);
    }

    #[test]
    fn without_a_compiler_any_version_that_the_driver_loads_will_do() {
        let (_folder, cache) = filled();
        assert_eq!(cache.read(KERNEL, None, 13).unwrap(), b"cubin");
        assert_eq!(cache.read(KERNEL, None, 12), None);
    }

    #[test]
    fn what_a_killed_process_leaves_is_a_miss_and_is_replaced() {
        let (_folder, cache) = filled();
        let folder = cache.folder("fwd", "source", "90a");
        let whole = std::fs::read(folder.join("13.0")).unwrap();
        std::fs::write(folder.join(".tmpAbC123"), &whole[..10]).unwrap();
        for len in [0, 10, whole.len() - 1] {
            std::fs::write(folder.join("13.0"), &whole[..len]).unwrap();
            assert_eq!((cache.read(KERNEL, Some("13.0"), 13), cache.read(KERNEL, None, 13)), (None, None));
        }
        cache.write(KERNEL, "13.0", b"cubin").unwrap();
        assert_eq!(cache.read(KERNEL, None, 13).unwrap(), b"cubin");
    }

    #[test]
    #[cfg(unix)]
    fn the_folder_is_private() {
        use std::os::unix::fs::PermissionsExt;
        let (_folder, cache) = filled();
        assert_eq!(cache.root.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}
