//! Generates messages, clients and servers from `.proto` files, without `protoc`. In `build.rs`:
//!
//! ```no_run
//! fn main() -> Result<(), raincheck_build::Error> {
//!     raincheck_build::compile(["proto/ledger.proto"], ["proto"])
//! }
//! ```
//!
//! The code is that of `tonic-prost-build`, so `tonic::include_proto!` includes it and its servers
//! run on tonic too. Each server also implements `raincheck::GeneratedService`, for
//! `Server::add_generated_service`, so the crate must depend on `raincheck`.

mod error;
mod generator;
mod sources;

use std::{
    env, fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::{Path, PathBuf},
};

use prost::Message;
pub use tonic_prost_build;
use tonic_prost_build::{Config, FileDescriptorSet};

pub use self::error::Error;
use self::generator::{MethodFilter, ServerGenerator};

/// Compiles `files` with the default options. Each must be under one of `import_directories`.
pub fn compile(
    files: impl IntoIterator<Item = impl AsRef<Path>>,
    import_directories: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<(), Error> {
    Builder::new(tonic_prost_build::configure()).compile(files, import_directories)
}

/// Code generation with options.
///
/// ```no_run
/// # fn main() -> Result<(), raincheck_build::Error> {
/// let options = raincheck_build::tonic_prost_build::configure().bytes(".").build_client(false);
/// raincheck_build::Builder::new(options).compile(["ledger.proto"], ["."])
/// # }
/// ```
#[must_use = "a builder does nothing until it compiles"]
pub struct Builder {
    options: tonic_prost_build::Builder,
    method_filter: Option<MethodFilter>,
}

impl Builder {
    /// Takes the options of `tonic-prost-build`. Those that concern `protoc` have no effect: in place
    /// of `file_descriptor_set_path`, use `raincheck::GeneratedService::DESCRIPTOR_SET`.
    pub fn new(options: tonic_prost_build::Builder) -> Self {
        Self { options, method_filter: None }
    }

    /// Chooses the unary methods that are dispatched directly, by their names such as
    /// `ledger.v1.Ledger/Append`.
    ///
    /// Direct dispatch calls prost itself. So by default it takes every unary method, but none if the
    /// options have a `codec_path`.
    pub fn direct_methods(mut self, filter: impl Fn(&str) -> bool + 'static) -> Self {
        self.method_filter = Some(Box::new(filter));
        self
    }

    /// Compiles `files`. Each must be under one of `import_directories`.
    pub fn compile(
        self,
        files: impl IntoIterator<Item = impl AsRef<Path>>,
        import_directories: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<(), Error> {
        self.compile_descriptor_set(&sources::compile_files(files, import_directories)?)
    }

    /// Generates code from an encoded `FileDescriptorSet` that includes its imports.
    pub fn compile_descriptor_set(self, encoded: &[u8]) -> Result<(), Error> {
        let output_directory = env::var_os("OUT_DIR")
            .ok_or_else(|| Error::new("OUT_DIR is not set; call raincheck-build from build.rs"))?;
        self.generate_code(encoded, output_directory.into())
    }

    fn generate_code(self, encoded: &[u8], output_directory: PathBuf) -> Result<(), Error> {
        let descriptors = FileDescriptorSet::decode(encoded).map_err(Error::new)?;
        // One build script may compile several sets.
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(encoded);
        let descriptor_file_name = format!("descriptors-{hash:016x}.binpb");
        fs::write(output_directory.join(&descriptor_file_name), encoded).map_err(Error::new)?;
        let mut config = Config::new();
        config.service_generator(Box::new(ServerGenerator {
            tonic: self.options.clone().service_generator(),
            method_filter: self.method_filter,
            descriptor_file_name,
        }));
        // With a client or a server, tonic would put its own generator in place of this one.
        let options = self.options.build_client(false).build_server(false);
        options.compile_fds_with_config(descriptors, config).map_err(Error::new)
    }
}

#[cfg(test)]
mod tests;
