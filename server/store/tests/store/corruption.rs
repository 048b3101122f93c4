//! The embedded engine on data directories with corrupt, truncated and missing files.

use std::path::Path;

use raincheck_store::engine::{Embedded, Engine, EngineError};

use crate::directory_image::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Remove,
    Truncate { length: usize },
    FlipBit { offset: usize },
    ZeroSector { offset: usize },
}

fn inject_fault(mut image: Image, path: impl AsRef<Path>, fault: Fault) -> Image {
    let content = image.get_file(&path);
    match fault {
        Fault::Remove => _ = image.0.remove(path.as_ref()),
        Fault::Truncate { length } => content.truncate(length),
        Fault::FlipBit { offset } => content[offset] ^= 1 << (offset % 8),
        Fault::ZeroSector { offset } => {
            content[offset..].iter_mut().take(512).for_each(|byte| *byte = 0)
        }
    }
    image
}

/// Lists a fault of each kind for a file of `length` bytes.
fn list_faults(length: usize) -> Vec<Fault> {
    let mut faults = vec![Fault::Remove];
    if length > 0 {
        let offset = length / 2;
        faults.extend([0, offset, length - 1].map(|length| Fault::Truncate { length }));
        faults.extend([Fault::FlipBit { offset }, Fault::ZeroSector { offset }]);
    }
    faults
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Complete,
    Refused(String),
    ReadFailed,
}

/// Opens `image`. Checks that no data is missing, that a refusal changes no file, and that `verify`
/// reports every fault that the engine encounters.
async fn open_image(image: &Image, context: &str) -> Outcome {
    let directory = image.write_directory();
    let is_intact = Embedded::verify(&directory).is_ok_and(|corruptions| corruptions.is_empty());
    let outcome = match Embedded::open(&directory) {
        Err(error) => {
            assert!(Image::read(directory.path()) == *image, "{context}: a file was changed");
            Outcome::Refused(error.to_string())
        }
        Ok(engine) => match find_missing_batches(&engine).await {
            Ok(missing_revisions) => {
                assert_eq!(missing_revisions, [0; 0], "{context}");
                assert_eq!(engine.revision().await.unwrap(), BATCH_COUNT, "{context}");
                Outcome::Complete
            }
            Err(error) => {
                assert!(matches!(error, EngineError::Read(_)), "{context}: {error}");
                Outcome::ReadFailed
            }
        },
    };
    assert!(!is_intact || outcome == Outcome::Complete, "{context}: verify missed {outcome:?}");
    outcome
}

async fn assert_refused(image: &Image, expected_cause: &str) {
    let outcome = open_image(image, expected_cause).await;
    let is_expected = matches!(&outcome, Outcome::Refused(error) if error.contains(expected_cause));
    assert!(is_expected, "expected {expected_cause:?}, got {outcome:?}");
}

#[tokio::test]
async fn fault_in_any_file_gives_complete_data_or_an_error() {
    assert_eq!(open_image(&SAMPLE, "no fault").await, Outcome::Complete);
    let mut failed_read_count = 0;
    for (path, content) in &SAMPLE.0 {
        let offsets = (0..content.len()).step_by(content.len() / 12 + 1);
        let bit_flips = offsets.map(|offset| Fault::FlipBit { offset });
        for fault in list_faults(content.len()).into_iter().chain(bit_flips) {
            let context = format!("{fault:?} in {}", path.display());
            let image = inject_fault(SAMPLE.clone(), path, fault);
            if open_image(&image, &context).await == Outcome::ReadFailed {
                assert!(path.parent().unwrap().ends_with("tables"), "{context}");
                failed_read_count += 1;
            }
        }
    }
    assert!(failed_read_count > 0, "no fault hit a table's data block");
}

#[tokio::test]
async fn refusal_names_the_missing_file() {
    for (path, expected_cause) in [
        ("fjall/version", "fjall/version is missing"),
        (WATERMARK, "fjall/watermark is missing"),
        ("fjall/keyspaces/0/current", "keyspaces/0/current is missing"),
        ("fjall/keyspaces/1/current", "keyspaces/1/current is missing"),
        ("fjall/keyspaces/2/tables/1", "keyspaces/2/tables/1 is missing"),
        ("fjall/keyspaces/2", "keyspaces/2/current is missing"),
        (SEALED_JOURNAL, "up to revision 20, and some are in no journal or table"),
        (ACTIVE_JOURNAL, "up to revision 40, and some are in no journal or table"),
        ("fjall", "its fjall directory, which holds all the data, is missing"),
    ] {
        let mut image = SAMPLE.clone();
        image.0.retain(|file_path, _| !file_path.starts_with(path));
        assert_refused(&image, expected_cause).await;
    }
}

#[tokio::test]
async fn bit_flip_in_any_byte_of_an_acknowledged_batch_is_refused() {
    let ends = SAMPLE.find_batch_ends(ACTIVE_JOURNAL);
    for offset in (ends[9]..ends[10]).chain(ends[18]..ends[19]) {
        let image = inject_fault(SAMPLE.clone(), ACTIVE_JOURNAL, Fault::FlipBit { offset });
        assert_refused(&image, "no file was changed").await;
    }
}

#[tokio::test]
async fn journal_truncated_between_batches_is_refused() {
    for path in [SEALED_JOURNAL, ACTIVE_JOURNAL] {
        let length = *SAMPLE.find_batch_ends(path).iter().nth_back(1).unwrap();
        let image = inject_fault(SAMPLE.clone(), path, Fault::Truncate { length });
        assert_refused(&image, "in no journal or table").await;
    }
}

#[tokio::test]
async fn stale_watermark_opens_and_still_detects_corruption_before_intact_batches() {
    let directory = SAMPLE.write_directory();
    let engine = Embedded::open(&directory).unwrap();
    (0..3).for_each(|_| write_batch(&engine, None));
    drop(engine);
    let mut image = Image::read(directory.path());
    image.get_file(WATERMARK).clone_from(&SAMPLE.0[Path::new(WATERMARK)]);
    let intact_directory = image.write_directory();
    let revision = Embedded::open(&intact_directory).unwrap().revision().await.unwrap();
    assert_eq!(revision, BATCH_COUNT + 3);

    let offset = image.find_batch_ends(ACTIVE_JOURNAL)[20];
    let image = inject_fault(image, ACTIVE_JOURNAL, Fault::FlipBit { offset });
    assert_refused(&image, &format!("2.jnl is corrupt at byte {offset}, before intact")).await;
}

#[tokio::test]
async fn torn_unacknowledged_batch_is_discarded() {
    // The batch stores another database's journal, whose batches must not count as intact ones.
    let other_directory = tempfile::tempdir().unwrap();
    write_batch(&Embedded::open(&other_directory).unwrap(), None);
    drop(Embedded::open(&other_directory).unwrap());
    let mut value = std::fs::read(other_directory.path().join("fjall/0.jnl")).unwrap();
    value.resize(1000, 1);
    let directory = SAMPLE.write_directory();
    write_batch(&Embedded::open(&directory).unwrap(), Some(value.into()));
    let journal = std::fs::read(directory.path().join(ACTIVE_JOURNAL)).unwrap();

    let mut image = SAMPLE.clone();
    let batch_range = image.get_file(ACTIVE_JOURNAL).len()..journal.len();
    *image.get_file(ACTIVE_JOURNAL) = journal;
    for offset in batch_range.step_by(400) {
        for fault in [Fault::ZeroSector { offset }, Fault::Truncate { length: offset }] {
            let directory = inject_fault(image.clone(), ACTIVE_JOURNAL, fault).write_directory();
            assert!(Embedded::verify(&directory).unwrap().is_empty(), "{fault:?}");
            for expected_revision in [BATCH_COUNT, BATCH_COUNT + 1] {
                let engine = Embedded::open(&directory).unwrap();
                assert_eq!(engine.revision().await.unwrap(), expected_revision, "{fault:?}");
                write_batch(&engine, None);
            }
        }
    }
}

#[tokio::test]
async fn repair_keeps_the_original_and_reports_every_loss() {
    for (path, content) in &SAMPLE.0 {
        for fault in list_faults(content.len()).into_iter().step_by(2) {
            let context = format!("{fault:?} in {}", path.display());
            let image = inject_fault(SAMPLE.clone(), path, fault);
            let directory = image.write_directory();
            let report = match Embedded::repair(&directory) {
                Err(error) if error.to_string().contains("it has format") => continue,
                result => result.expect(&context),
            };
            if let Some(report) = &report {
                let original_files = Image::read(&report.original_path).0.into_iter();
                let expected_files = image.0.into_iter().filter_map(|(path, content)| {
                    Some((path.strip_prefix("fjall").ok()?.to_owned(), content))
                });
                assert!(original_files.eq(expected_files), "{context}: the original was changed");
            }
            assert!(Embedded::verify(&directory).unwrap().is_empty(), "{context}");
            let engine = Embedded::open(&directory).expect(&context);
            assert_eq!(engine.revision().await.unwrap(), BATCH_COUNT, "{context}");
            let missing_revisions = find_missing_batches(&engine).await.expect(&context);
            let reports_loss = report.is_some_and(|report| !report.losses.is_empty());
            let may_lose_data = path.extension().is_some_and(|extension| extension == "jnl")
                || path.parent().unwrap().ends_with("tables");
            assert!(
                missing_revisions.is_empty() || reports_loss && may_lose_data,
                "{context}: {missing_revisions:?}"
            );
        }
    }
}

#[tokio::test]
async fn repair_recovers_batches_and_blocks_after_the_corruption() {
    let offset = SAMPLE.find_batch_ends(ACTIVE_JOURNAL)[9] + 40;
    let image = inject_fault(SAMPLE.clone(), ACTIVE_JOURNAL, Fault::FlipBit { offset });
    // The first block of the oldest table holds the keys "1", "10", "2", "3" and "4".
    let image = inject_fault(image, "fjall/keyspaces/1/tables/1", Fault::FlipBit { offset: 100 });
    let directory = image.write_directory();
    let report = Embedded::repair(&directory).unwrap().unwrap();
    assert_eq!(report.losses.len(), 2, "{report:?}");
    assert!(report.losses[0].contains("after revision 30 up to revision 31"), "{report:?}");
    assert!(report.losses[1].contains(r#"the keys up to "5" in"#), "{report:?}");
    assert_eq!(report.key_count, 35);
    let engine = Embedded::open(&directory).unwrap();
    assert_eq!(find_missing_batches(&engine).await.unwrap(), [1, 2, 3, 4, 10, 31]);
}

#[tokio::test]
async fn repair_reports_a_key_whose_separated_value_is_lost() {
    let image =
        inject_fault(SAMPLE.clone(), "fjall/keyspaces/3/tables/1", Fault::FlipBit { offset: 100 });
    let directory = image.write_directory();
    let report = Embedded::repair(&directory).unwrap().unwrap();
    assert!(report.losses.last().unwrap().starts_with(r#"the key "3", whose value"#), "{report:?}");
    assert_eq!(find_missing_batches(&Embedded::open(&directory).unwrap()).await.unwrap(), [3]);
}

#[tokio::test]
async fn repair_recovers_data_blocks_of_a_truncated_table() {
    let path = "fjall/keyspaces/1/tables/1";
    let length = SAMPLE.0[Path::new(path)].len() - 1;
    let directory =
        inject_fault(SAMPLE.clone(), path, Fault::Truncate { length }).write_directory();
    assert!(Embedded::repair(&directory).unwrap().is_some());
    assert_eq!(open_image(&Image::read(directory.path()), path).await, Outcome::Complete);
}

#[tokio::test]
async fn crash_between_the_renames_of_a_restore_or_repair_loses_nothing() {
    for name in ["fjall.old", "fjall.repaired"] {
        let files = SAMPLE.0.clone().into_iter().map(|(path, content)| {
            (
                path.strip_prefix("fjall")
                    .map_or(path.clone(), |suffix| Path::new(name).join(suffix)),
                content,
            )
        });
        assert_eq!(open_image(&Image(files.collect()), name).await, Outcome::Complete);
    }
}
