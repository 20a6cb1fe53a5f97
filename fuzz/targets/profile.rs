//! A generator's profile. Nothing is sent.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use ringport_cli::fuzzing::read_profile;
use tempfile::NamedTempFile;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    // That key would open any file that the fuzzer names.
    if text.to_lowercase().contains("pcap") || text.contains(['\r', '\0', '\\']) {
        return;
    }
    let read = |text: &str| {
        fs::write(FILE.path(), text).unwrap();
        read_profile(FILE.path())
    };
    let verdict = read(text);
    if let Err(message) = &verdict {
        assert!(message.chars().count() < 2000, "{message}");
        assert!(!message.contains(char::is_control), "{message:?}");
    }
    assert_eq!(read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), verdict);
});
