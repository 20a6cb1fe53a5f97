//! Finds the launcher, building it if need be.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

pub(crate) const VARIABLE: &str = "RINGPORT_SIM";

/// The path of the `ringport-sim` program.
///
/// That is `$RINGPORT_SIM` if it is set. Otherwise cargo builds the launcher and the model under
/// `sim` in the tests' target folder. They are always optimised and free of the tests' compiler
/// flags, since the model is also preloaded into programs that have no sanitizer.
///
/// # Panics
/// If they cannot be built.
pub fn launcher() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| env::var_os(VARIABLE).map_or_else(build, PathBuf::from))
}

/// Cargo's target folder, or its folder for one target, given a program that was built there.
fn target_folder(program: &Path) -> Option<&Path> {
    let folder = program.parent()?;
    let is_nested = folder.ends_with("deps") || folder.ends_with("examples");
    folder.ancestors().nth(1 + usize::from(is_nested))
}

fn build() -> PathBuf {
    let test = env::current_exe().expect("the test's own path");
    let target = target_folder(&test).unwrap_or(&env::temp_dir()).join("sim");
    let program = target.join("release/ringport-sim");
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| env!("CARGO").into()));
    cargo
        .args([
            "build",
            "--release",
            "-p",
            "ringport-sim",
            "-p",
            "ringport-sim-model",
            "--target-dir",
        ])
        .arg(&target);
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).env("CARGO_ENCODED_RUSTFLAGS", "");
    for variable in
        ["CARGO_BUILD_TARGET", "CARGO_BUILD_BUILD_DIR", "RUSTC_WORKSPACE_WRAPPER", "LD_PRELOAD"]
    {
        cargo.env_remove(variable);
    }
    match cargo.output() {
        Ok(output) if output.status.success() => program,
        Ok(output) => panic!(
            "cannot build the model (or set {VARIABLE} to a ringport-sim):\n{}",
            String::from_utf8_lossy(&output.stderr)
        ),
        Err(error) => {
            panic!("cannot run cargo to build the model: {error}; set {VARIABLE} to a ringport-sim")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_model_is_never_built_among_the_sources() {
        for program in ["debug/deps/a-1f", "release/examples/a", "release/a"] {
            let target = Path::new("/project/target");
            assert_eq!(target_folder(&target.join(program)), Some(target));
        }
    }
}
