//! `ringport-sim`: runs a command on a model of a ConnectX card.

mod callgrind;
mod folder;
mod options;
mod summary;
mod system;

use folder::Folder;
use options::Options;
use ringport_sim_protocol::config::{FOLDER_VARIABLE, Wire};
use ringport_sim_protocol::fault::Kind;
use std::ffi::OsString;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

const LIBRARY: &str = "libringport_model.so";
const USAGE_ERROR: u8 = 2;
/// The command succeeded, but the model found fault with it.
const MODEL_OBJECTS: u8 = 3;
const LAUNCHER_FAILED: u8 = 125;
const CANNOT_RUN: u8 = 127;

/// A line on standard error. A closed pipe must not stop the clean-up.
fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "ringport-sim: {message}");
}

fn main() -> ExitCode {
    let outcome = match Options::parse(lexopt::Parser::from_env()) {
        Ok(Some(options)) => run(options).map_err(|message| (LAUNCHER_FAILED, message)),
        Ok(None) => Ok(0),
        Err(message) => Err((USAGE_ERROR, format!("{message} (see ringport-sim --help)"))),
    };
    ExitCode::from(outcome.unwrap_or_else(|(status, message)| {
        say(&message);
        status
    }))
}

fn run(mut options: Options) -> Result<u8, String> {
    let library = find_library()?;
    // From here on a signal waits to be passed on, so that nothing is left behind.
    let signals = system::Signals::hold();
    let report_file = options.report.as_ref().map(|path| {
        std::fs::File::create(path)
            .map_err(|error| format!("cannot write the report to {}: {error}", path.display()))
    });
    let report_file = report_file.transpose()?;
    let taps =
        options.taps.iter().map(|name| system::open_tap(name)).collect::<Result<Vec<_>, _>>()?;
    if let Wire::Tap(devices) = &mut options.config.wire {
        devices.extend(taps.iter().map(AsRawFd::as_raw_fd));
    }
    let netdevs = options.config.setup.netdevs().into_iter().filter(|_| options.kernel);
    let netdevs = netdevs.map(|it| system::open_netdev(it.label(), it.mac(), options.config.mtu));
    let netdevs = netdevs.collect::<Result<Vec<_>, _>>()?;
    options.config.kernel.extend(netdevs.iter().map(AsRawFd::as_raw_fd));
    let folder = Folder::create(&options.config).map_err(|error| {
        format!(
            "cannot make a folder in {}: {error}; set TMPDIR to one that can be written",
            std::env::temp_dir().display()
        )
    })?;

    let mut command = command(&options, &folder, library);
    let status = match signals.run(&mut command) {
        Ok(status) => status,
        Err(error) => {
            say(&format!("cannot run {}: {error}", command.get_program().display()));
            return Ok(CANNOT_RUN);
        }
    };

    let mut report =
        folder.report().map_err(|error| format!("cannot read what the model reported: {error}"))?;
    if let Some((window, profile)) = report.window.as_mut().zip(options.callgrind.as_deref()) {
        window.instructions = Some(callgrind::collect(folder.path(), profile)?);
    }
    if let Some(mut file) = report_file {
        let text = serde_json::to_string_pretty(&report).expect("a report is plain data");
        writeln!(file, "{text}").map_err(|error| format!("cannot write the report: {error}"))?;
    }
    let passed = summary::print(&report, &options);
    // In lock-step the model ends the command with SIGINT, which it need not handle.
    let ended_by_model = report.window.is_some() && i32::from(status) == 128 + libc::SIGINT;
    Ok(match status {
        1.. if !ended_by_model => status,
        _ if passed => 0,
        _ => MODEL_OBJECTS,
    })
}

fn command(options: &Options, folder: &Folder, library: PathBuf) -> Command {
    let mut words =
        if options.callgrind.is_some() { callgrind::words(folder.path()) } else { Vec::new() };
    words.extend(options.command.iter().cloned());
    let mut preload = OsString::from(library);
    if let Some(others) = std::env::var_os("LD_PRELOAD") {
        preload.push(":");
        preload.push(others);
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env("LD_PRELOAD", preload).env(FOLDER_VARIABLE, folder.path());
    for fault in &options.config.faults {
        match fault.kind {
            Kind::Cqe128 => drop(command.env("MLX5_CQE_SIZE", "128")),
            // So that a program's advice can quote the limit that the model enforces.
            Kind::Memlock(limit) => system::lower_memlock_limit(limit),
            _ => {}
        }
    }
    command
}

fn find_library() -> Result<PathBuf, String> {
    let program = std::env::current_exe()
        .map_err(|error| format!("cannot tell where this program lies: {error}"))?;
    let folder = program.parent().unwrap_or(&program);
    let found = [".", "../lib"]
        .iter()
        .find_map(|place| folder.join(place).join(LIBRARY).canonicalize().ok());
    let found = found.ok_or_else(|| {
        format!("{LIBRARY} is neither in {} nor in ../lib; build it with `cargo build -p ringport-sim-model`", folder.display())
    })?;
    if found.to_string_lossy().contains([' ', ':']) {
        return Err(format!(
            "{} cannot be preloaded; move it to a path with no space or colon",
            found.display()
        ));
    }
    Ok(found)
}
