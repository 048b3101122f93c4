//! libpq's password file, whose lines are `host:port:database:user:password`.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path};

/// Returns the password of the first line that matches `connection`: host, port, database and user.
pub(super) fn read_password(path: &Path, connection: [&str; 4]) -> Result<Option<String>, String> {
    let read_file = || {
        if fs::metadata(path)?.permissions().mode() & 0o077 != 0 {
            return Err(io::Error::other("other users have access to it; set its mode to 0600"));
        }
        fs::read_to_string(path)
    };
    match read_file() {
        Ok(text) => Ok(find_password(&text, connection)),
        Err(error) => Err(format!("cannot use the password file {}: {error}", path.display())),
    }
}

fn find_password(text: &str, connection: [&str; 4]) -> Option<String> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    lines.filter(|line| !line.starts_with('#')).map(split_fields).find_map(|fields| {
        let is_match =
            fields.iter().zip(connection).all(|(field, value)| field == "*" || field == value);
        fields.into_iter().nth(4).filter(|_| is_match)
    })
}

/// A backslash escapes the next character.
fn split_fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_matching_line_gives_the_password() {
        let text =
            "\u{feff}#*:*:*:*:no\r\ndb:5432\r\n\\:\\:1:*:*:ann:a\\:b\\\\\r\n*:*:*:ann:any\r\n";
        let find = |host, user| find_password(text, [host, "5432", "store", user]);
        assert_eq!(find("::1", "ann").unwrap(), "a:b\\");
        assert_eq!(find("db", "ann").unwrap(), "any");
        assert_eq!(find("db", "bob"), None);
    }
}
