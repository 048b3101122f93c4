//! Compiles `.proto` files without `protoc`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use prost_reflect::DescriptorPool;
use protox::file::{File, FileResolver, GoogleFileResolver};

use super::link::Files;
use crate::text;

/// Compiles `protos`. Imports are resolved in `import_paths`, then in the current directory, then
/// in each file's directory and its ancestors.
pub(crate) fn compile(protos: &[PathBuf], import_paths: &[PathBuf]) -> Result<DescriptorPool> {
    let mut directories = Vec::new();
    for directory in import_paths {
        let found = directory.canonicalize();
        directories.push(
            found.with_context(|| format!("cannot use the import path {}", directory.display()))?,
        );
    }
    let mut paths = Vec::new();
    for proto in protos {
        let mut candidates = [proto.clone()]
            .into_iter()
            .chain(directories.iter().map(|directory| directory.join(proto)));
        let path = candidates.find(|path| path.exists()).unwrap_or_else(|| proto.clone());
        paths
            .push(path.canonicalize().with_context(|| format!("cannot read {}", proto.display()))?);
    }
    directories.extend(Path::new(".").canonicalize());
    for directory in paths.iter().flat_map(|path| path.ancestors().skip(1)) {
        if !directories.iter().any(|known| known == directory) {
            directories.push(directory.into());
        }
    }
    // A file can be both named directly and imported under another name, so each is compiled
    // separately.
    let mut files = Files::default();
    for path in &paths {
        let name = directories.iter().find_map(|directory| {
            let name = path.strip_prefix(directory).ok()?;
            (ImportPathResolver(directories.clone()).find(name)? == *path).then_some(name)
        });
        let mut compiler =
            protox::Compiler::with_file_resolver(ImportPathResolver(directories.clone()));
        let name = name.with_context(|| {
            format!("{} is shadowed by a file of the same name", path.display())
        })?;
        compiler
            .include_imports(true)
            .open_file(name)
            .map_err(|error| describe_error(&error, &directories))?;
        for file in compiler.file_descriptor_set().file {
            files.add_decoded(file)?;
        }
    }
    files.link()
}

fn describe_error(error: &protox::Error, directories: &[PathBuf]) -> anyhow::Error {
    // Only the debug form has the file, line and column.
    let located = format!("{error:?}");
    if error.is_file_not_found() {
        let tried: Vec<_> =
            directories.iter().map(|directory| directory.display().to_string()).collect();
        anyhow!("{located} in {}; add its directory with --import-path", tried.join(", "))
    } else if error.is_parse() && located.contains("edition") {
        anyhow!(
            "{located}; for a file that uses editions, omit --proto to use reflection, or \
             pass --protoset with the output of protoc --include_imports --descriptor_set_out"
        )
    } else {
        anyhow!(located)
    }
}

struct ImportPathResolver(Vec<PathBuf>);

impl ImportPathResolver {
    fn find(&self, name: &Path) -> Option<PathBuf> {
        self.0.iter().map(|directory| directory.join(name)).find(|path| path.is_file())
    }
}

impl FileResolver for ImportPathResolver {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        // The built-in well-known types take precedence, because a newer copy may use editions.
        GoogleFileResolver::new().open_file(name).or_else(|not_found| {
            let path = self.find(name.as_ref()).ok_or(not_found)?;
            // As protoc does, accept comments in any encoding.
            let source =
                text::read_lossy(&path).map_err(|error| protox::Error::new(ReadError(error)))?;
            File::from_source(name, &source)
        })
    }
}

#[derive(thiserror::Error)]
#[error("{0:#}")]
struct ReadError(anyhow::Error);

impl std::fmt::Debug for ReadError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, formatter)
    }
}
