//! Skipping a test for want of something, except in CI.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::{env, fs, thread};

/// Gives `met`. If it is false, says that the test is skipped for want of `need`.
///
/// ```no_run
/// if !ringport_sim::require(std::path::Path::new("/dev/net/tun").exists(), "/dev/net/tun") {
///     return;
/// }
/// ```
///
/// # Panics
/// Instead of skipping, when the environment has `CI=true`.
#[must_use]
#[track_caller]
pub fn require(met: bool, need: &str) -> bool {
    if !met {
        assert!(
            env::var_os("CI").is_none_or(|ci| ci != "true"),
            "this test needs {need}, and CI=true forbids skipping"
        );
        // Written past the test runner's capture, which would hide it for a test that passes.
        let _ = writeln!(
            std::io::stderr(),
            "skipped {}: it needs {need}",
            thread::current().name().unwrap_or("a test")
        );
    }
    met
}

/// [`require`]s that `program` is on the `PATH`.
#[must_use]
#[track_caller]
pub fn require_program(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    require(
        env::split_paths(&path).any(|folder| folder.join(program).is_file()),
        &format!("the program {program}"),
    )
}

/// [`require`]s that the test runs as root.
#[must_use]
#[track_caller]
pub fn require_root() -> bool {
    require(fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0), "root")
}
