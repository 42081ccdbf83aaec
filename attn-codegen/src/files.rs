//! What a spec generates, as files for people to read.

use crate::{Spec, cuda, rust};

/// One generated source file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GeneratedFile {
    /// Its name, with an extension and without a folder.
    pub name: String,
    /// Its contents.
    pub text: String,
}

impl Spec {
    /// The Rust module, with the wrapper and the CPU code, and then each CUDA kernel.
    pub fn files(&self) -> Result<Vec<GeneratedFile>, String> {
        let mut files =
            vec![GeneratedFile { name: format!("{}.rs", self.name), text: rust::print(self.module(None)?) }];
        for kernel in self.keys().iter().flat_map(cuda::kernels) {
            let file = GeneratedFile { name: format!("{}.cu", kernel.name), text: kernel.source };
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}
