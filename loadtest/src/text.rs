//! Reads text files, and formats text for error messages.

use std::{borrow::Cow, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};

const MAX_FILE_BYTES: u64 = 1 << 30;

/// Reads a text file, with or without a byte-order mark.
pub(crate) fn read(path: &Path) -> Result<String> {
    decode(read_bytes(path)?, &path.display().to_string())
}

/// Like [`read`], but replaces each byte that is not UTF-8.
pub(crate) fn read_lossy(path: &Path) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode(&read_bytes(path)?).0.into_owned())
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let name = path.display().to_string();
    read_bytes_from(File::open(path).with_context(|| format!("cannot read {name}"))?, &name)
}

/// Reads text from `source`. `name` identifies the source in errors.
pub(crate) fn read_from(source: impl Read, name: &str) -> Result<String> {
    decode(read_bytes_from(source, name)?, name)
}

pub(crate) fn read_bytes_from(source: impl Read, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let size = source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
    let size = size.with_context(|| format!("cannot read {name}"))?;
    ensure!(size as u64 <= MAX_FILE_BYTES, "{name} exceeds the maximum size of 1 GiB");
    Ok(bytes)
}

/// Decodes the content of the text file `name`.
pub(crate) fn decode(mut bytes: Vec<u8>, name: &str) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{name} is not UTF-8 text; save it as UTF-8");
    match text {
        Cow::Owned(text) => Ok(text),
        // `bytes` is already UTF-8, so reuse the buffer instead of copying up to 1 GiB.
        Cow::Borrowed(text) => {
            let bom_bytes = bytes.len() - text.len();
            bytes.drain(..bom_bytes);
            Ok(String::from_utf8(bytes)?)
        }
    }
}

/// Truncates `text` to `limit` characters, and appends an ellipsis if it was longer.
pub(crate) fn truncate_text(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Suggests a correction for `name`: the most similar of `known`, or else the list of them.
pub(crate) fn suggest_correction(
    name: &str,
    known: impl IntoIterator<Item = impl ToString>,
) -> String {
    let known: Vec<String> = known.into_iter().map(|known| known.to_string()).collect();
    let name = truncate_text(name, 200).to_lowercase();
    let similarity =
        |known: &str| strsim::normalized_damerau_levenshtein(&name, &known.to_lowercase());
    match known.iter().max_by(|left, right| similarity(left).total_cmp(&similarity(right))) {
        Some(nearest) if similarity(nearest) >= 0.6 => format!("did you mean {nearest}?"),
        Some(_) => format!("choose from {}", truncate_text(&known.join(", "), 600)),
        None => "there are none".into(),
    }
}
