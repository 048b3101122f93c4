//! Checks that each relative link in the docs resolves to an existing file and heading.

use std::{fs, path::Path};

fn to_anchor(heading: &str) -> String {
    let text = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    text.chars()
        .filter(|character| character.is_alphanumeric() || "-_".contains(*character))
        .collect()
}

/// Returns the text of `page` without its fenced blocks.
fn read_prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

#[test]
fn every_link_resolves() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let pages = [repository.join("docs"), repository]
        .into_iter()
        .flat_map(|directory| fs::read_dir(directory).unwrap())
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension() == Some("md".as_ref()));
    let mut link_count = 0;
    for page in pages {
        let text = read_prose(&page);
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                read_prose(&target)
                    .lines()
                    .any(|line| line.starts_with('#') && to_anchor(line) == heading)
            };
            let is_resolved = target.exists() && (heading.is_empty() || has_heading());
            assert!(is_resolved, "{} has a broken link: {link}", page.display());
            link_count += 1;
        }
    }
    assert!(link_count > 0);
}
