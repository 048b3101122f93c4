//! Compiles `.proto` files to a descriptor set.

use std::{
    fs,
    path::{Path, PathBuf},
};

use protox::file::{File, FileResolver, GoogleFileResolver, IncludeFileResolver};

use crate::error::Error;

/// Returns an encoded `FileDescriptorSet`, with imports and comments.
pub(crate) fn compile_files(
    files: impl IntoIterator<Item = impl AsRef<Path>>,
    import_directories: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<Vec<u8>, Error> {
    let directories = import_directories.into_iter().map(|directory| directory.as_ref().into());
    let mut compiler = protox::Compiler::with_file_resolver(Resolver(directories.collect()));
    compiler.include_imports(true).include_source_info(true);
    // Only the debug form has the file, line and column.
    compiler.open_files(files).map_err(|error| Error::new(format_args!("{error:?}")))?;
    Ok(compiler.encode_file_descriptor_set())
}

/// Unlike protox's own resolver and like `protoc`, accepts a byte-order mark, and comments that are
/// not UTF-8.
struct Resolver(Vec<PathBuf>);

impl FileResolver for Resolver {
    fn resolve_path(&self, path: &Path) -> Option<String> {
        self.0
            .iter()
            .find_map(|directory| IncludeFileResolver::new(directory.clone()).resolve_path(path))
    }

    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let mut paths = self.0.iter().map(|directory| directory.join(name));
        let Some(path) = paths.find(|path| path.is_file()) else {
            return GoogleFileResolver::new().open_file(name);
        };
        println!("cargo::rerun-if-changed={}", path.display());
        let bytes = fs::read(&path).map_err(|error| {
            protox::Error::new(Error::new(format_args!("{}: {error}", path.display())))
        })?;
        File::from_source(name, &encoding_rs::UTF_8.decode(&bytes).0)
    }
}
