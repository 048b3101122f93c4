//! The libFuzzer entry point for `fuzz.sh`. `TARGET` selects the target, whose examples are written
//! to the directory `CORPUS`.

#![no_main]

use std::{env, fs, path::Path, process, sync::LazyLock};

use raincheck_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0)
    })
});

libfuzzer_sys::fuzz_target!(
    init: for (index, example) in (TARGET.examples)().into_iter().enumerate() {
        let corpus = env::var("CORPUS").expect("CORPUS must name a directory");
        fs::write(Path::new(&corpus).join(format!("example-{index}")), example).expect("cannot write to CORPUS");
    },
    |input: &[u8]| (TARGET.check)(input)
);
