//! Links file descriptors into a pool, and tolerates the irregularities of real servers and tools.
//!
//! Files arrive twice, under other names than their importers use, or without the imports that only
//! options need. A file's dependencies are therefore recomputed from the types that it uses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use prost_reflect::DescriptorPool;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
};

use super::{editions, pool};

#[derive(Default)]
pub(crate) struct Files {
    files: Vec<FileDescriptorProto>,
    /// Which file defines each message, enum, service and extension. Names have no leading dot.
    definitions: BTreeMap<String, usize>,
}

#[derive(Default)]
struct Symbols {
    defined: Vec<String>,
    used: BTreeSet<String>,
}

impl Files {
    /// Adds an encoded `FileDescriptorProto`.
    pub(crate) fn add(&mut self, encoded: &[u8]) -> Result<()> {
        self.add_decoded(editions::decode(encoded)?)
    }

    pub(super) fn add_decoded(&mut self, mut file: FileDescriptorProto) -> Result<()> {
        let mut defined = Symbols::from_file(&file).defined;
        let duplicate_count = defined.iter().filter(|symbol| self.defines(symbol)).count();
        if duplicate_count > 0 {
            // Versions of the well-known types differ, but any version is sufficient.
            if file.package() == "google.protobuf" {
                return Ok(());
            }
            self.remove_duplicates(&mut file)?;
            if duplicate_count == defined.len() {
                return Ok(());
            }
            defined = Symbols::from_file(&file).defined;
        }
        if defined.is_empty() && self.has_file(file.name()) {
            return Ok(());
        }
        if self.has_file(file.name()) {
            file.name = Some(format!("{}/{}", self.files.len(), file.name()));
        }
        self.definitions.extend(defined.into_iter().map(|symbol| (symbol, self.files.len())));
        self.files.push(file);
        Ok(())
    }

    /// Removes from `file` what an earlier file defines. Fails if a duplicate type differs.
    fn remove_duplicates(&self, file: &mut FileDescriptorProto) -> Result<()> {
        let package = file.package().to_owned();
        let find_defining_file =
            |name: &str| Some(&self.files[*self.definitions.get(&qualify_name(&package, name))?]);
        let messages = file.message_type.iter().map(DescriptorProto::name);
        for name in messages.chain(file.enum_type.iter().map(EnumDescriptorProto::name)) {
            if let Some(earlier) = find_defining_file(name) {
                ensure!(
                    get_wire_signature(earlier, name) == get_wire_signature(file, name),
                    "{} and {} define {} differently; remove one of them",
                    earlier.name(),
                    file.name(),
                    qualify_name(&package, name)
                );
            }
        }
        file.message_type.retain(|message| find_defining_file(message.name()).is_none());
        file.enum_type.retain(|enumeration| find_defining_file(enumeration.name()).is_none());
        file.service.retain(|service| find_defining_file(service.name()).is_none());
        file.extension.retain(|extension| find_defining_file(extension.name()).is_none());
        Ok(())
    }

    pub(crate) fn defines(&self, symbol: &str) -> bool {
        self.definitions.contains_key(symbol)
    }

    fn has_file(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name() == name)
    }

    pub(crate) fn missing_imports(&self) -> BTreeSet<String> {
        let imports = self.files.iter().flat_map(|file| &file.dependency);
        imports.filter(|name| !self.has_file(name)).cloned().collect()
    }

    pub(crate) fn missing_types(&self) -> BTreeSet<String> {
        let used = self.files.iter().flat_map(|file| Symbols::from_file(file).used);
        used.filter(|symbol| !self.defines(symbol)).collect()
    }

    pub(crate) fn link(mut self) -> Result<DescriptorPool> {
        for well_known in DescriptorPool::global().file_descriptor_protos() {
            self.add_decoded(well_known.clone())?;
        }
        if let Some(symbol) = self.missing_types().first() {
            bail!("the type {symbol} is used but not defined");
        }
        let link = |file: &FileDescriptorProto| {
            let defining_files = Symbols::from_file(file)
                .used
                .into_iter()
                .map(|symbol| self.files[self.definitions[&symbol]].name());
            let imports =
                file.dependency.iter().map(String::as_str).filter(|name| self.has_file(name));
            let dependencies: BTreeSet<_> =
                defining_files.chain(imports).filter(|name| *name != file.name()).collect();
            FileDescriptorProto {
                dependency: dependencies.into_iter().map(String::from).collect(),
                public_dependency: Vec::new(),
                weak_dependency: Vec::new(),
                source_code_info: None,
                ..file.clone()
            }
        };
        pool::build(self.files.iter().map(link).collect())
    }
}

fn qualify_name(scope: &str, name: &str) -> String {
    if scope.is_empty() { name.into() } else { format!("{scope}.{name}") }
}

/// The properties of the message or enum `name` in `file` that determine its wire format.
fn get_wire_signature(file: &FileDescriptorProto, name: &str) -> BTreeSet<String> {
    let messages = file.message_type.iter().filter(|message| message.name() == name);
    let enums = file.enum_type.iter().filter(|enumeration| enumeration.name() == name);
    messages.flat_map(get_message_signature).chain(enums.flat_map(get_enum_signature)).collect()
}

fn get_message_signature(message: &DescriptorProto) -> Vec<String> {
    let fields = message.field.iter().map(|field| {
        let kind = (field.label(), field.r#type(), field.type_name());
        format!("{kind:?} {} = {}", field.name(), field.number())
    });
    let nested = message.nested_type.iter().flat_map(get_message_signature);
    let lines = fields.chain(nested).chain(message.enum_type.iter().flat_map(get_enum_signature));
    lines.map(|line| qualify_name(message.name(), &line)).collect()
}

fn get_enum_signature(enumeration: &EnumDescriptorProto) -> impl Iterator<Item = String> {
    let values = enumeration.value.iter();
    values.map(|value| format!("{}.{} = {}", enumeration.name(), value.name(), value.number()))
}

impl Symbols {
    fn from_file(file: &FileDescriptorProto) -> Self {
        let mut symbols = Self::default();
        let scope = file.package();
        for service in &file.service {
            symbols.define(scope, service.name());
            for method in &service.method {
                symbols.record_use(method.input_type());
                symbols.record_use(method.output_type());
            }
        }
        symbols.add_scope(scope, &file.message_type, &file.enum_type, &file.extension);
        symbols
    }

    fn add_scope(
        &mut self,
        scope: &str,
        messages: &[DescriptorProto],
        enums: &[EnumDescriptorProto],
        extensions: &[FieldDescriptorProto],
    ) {
        for enumeration in enums {
            self.define(scope, enumeration.name());
        }
        for extension in extensions {
            self.define(scope, extension.name());
            self.record_use(extension.extendee());
            self.record_use(extension.type_name());
        }
        for message in messages {
            let scope = self.define(scope, message.name());
            message.field.iter().for_each(|field| self.record_use(field.type_name()));
            self.add_scope(&scope, &message.nested_type, &message.enum_type, &message.extension);
        }
    }

    fn define(&mut self, scope: &str, name: &str) -> String {
        let symbol = qualify_name(scope, name);
        self.defined.push(symbol.clone());
        symbol
    }

    /// Ignores a name that is not fully qualified, which the pool resolves through the imports.
    fn record_use(&mut self, name: &str) {
        self.used.extend(name.strip_prefix('.').map(String::from));
    }
}
