//! The configuration file of `fwd` and `route`, read into the same [`Settings`] as their flags.

mod ports;
mod schema;
mod variables;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use toml::Spanned;

use self::schema::File;
use super::flags::{RouteSettings, parse_bypass, parse_packet_rate};
use super::sets::{self, SetFile};
use super::settings::{LARGEST_BURST, LONGEST_WAKE_DELAY, Settings, parse_address};
use crate::control::SOCKET_NAME;
use crate::document::{Document, Format, text, word};
use crate::failure::{Failure, Result};
use crate::units::{QUEUES, count_in, parse_duration};

/// The settings that `flags` stand for, with their file read, checked without a look at any device.
/// A file that is a pipe must end within `timeout`.
pub fn resolve(flags: &Settings, timeout: Option<Duration>) -> Result<Settings> {
    let mut settings = flags.clone();
    if let Some(path) = &flags.config {
        let (document, file) =
            Document::parse(path.display().to_string(), &text::read(path, "--config", timeout)?)?;
        read(&document, &file, &mut settings)?;
        settings.check()?;
    } else {
        for spec in &mut settings.ports {
            *spec = variables::expand(spec).map_err(Failure::Usage)?;
        }
        settings.check()?;
        let outlines = settings.builders().into_iter().map(|builder| builder.outline());
        settings.outlines = outlines.collect::<ringport::Result<_>>()?;
    }
    settings.outlines.iter().flat_map(|port| &port.rules).try_for_each(|rule| {
        settings
            .check_names(rule)
            .map_err(|why| Failure::Usage(format!("rule `{rule:.200}`: {why}")))
    })?;
    settings.check_pairs()?;
    settings.sets = sets::read(&settings.set_files, timeout)?;
    Ok(settings)
}

fn read(document: &Document, file: &File, settings: &mut Settings) -> Result<()> {
    if file.version.is_none() {
        let remedy = format!("add a line like version = {}", File::VERSION);
        return Err(document.blame_offset(0, format_args!("the file has no `version`; {remedy}")));
    }
    read_workers(document, file, settings)?;
    read_service(document, file, settings)?;
    if let Some(pool) = &file.pool {
        settings.pool.buffers = document.optional(&pool.buffers, count_in(1..=1 << 24))?;
        settings.pool.buffer_size = document.optional(&pool.buffer_size, count_in(64..=32_768))?;
        settings.pool.huge_pages = document.optional(&pool.huge_pages, word)?.unwrap_or_default();
    }
    let flagged_sets = settings.set_files.len();
    for (name, path) in &file.sets {
        let set = document.value(path, |path| SetFile::new(name, path))?;
        // A flag has the last word.
        if !settings.set_files.iter().take(flagged_sets).any(|other| other.has_name(name)) {
            settings.set_files.push(set);
        }
    }
    read_route(document, file, settings)?;
    ports::read(document, file, settings)
}

fn read_route(document: &Document, file: &File, settings: &mut Settings) -> Result<()> {
    if let Some(route) = &file.route {
        let bypass = route.bypass.iter().map(|name| document.value(name, parse_bypass));
        settings.route = Some(RouteSettings {
            host_rate: document.optional(&route.host_rate, parse_packet_rate)?,
            exception_rate: document.optional(&route.exception_rate, parse_packet_rate)?,
            bypass: bypass.collect::<Result<_>>()?,
        });
    }
    settings.propagate_link_loss =
        file.propagate_link_loss.as_ref().is_some_and(|on| *on.get_ref());
    let of_a_wire = [
        ("mac", file.mac.as_ref().map(Spanned::span)),
        ("pairs", file.pairs.as_ref().map(Spanned::span)),
        ("propagate-link-loss", file.propagate_link_loss.as_ref().map(Spanned::span)),
    ];
    let misplaced = of_a_wire.into_iter().find_map(|(key, span)| Some((key, span?.start)));
    misplaced.filter(|_| settings.route.is_some()).map_or(Ok(()), |(key, offset)| {
        Err(document.blame_offset(offset, format_args!("a router has no `{key}`; leave it out")))
    })
}

fn read_workers(document: &Document, file: &File, settings: &mut Settings) -> Result<()> {
    settings.workers = document.optional(&file.workers, |text| match text.trim() {
        "all" => Ok(usize::MAX),
        _ => count_in(1..=1024)(text).map_err(|remedy| remedy + ", or \"all\""),
    })?;
    if let Some(cores) = &file.cores {
        if settings.workers.is_some() {
            return Err(
                document.blame(cores, "`cores` and `workers` both choose the cores; keep one")
            );
        }
        let list = cores.get_ref().join(",").parse();
        settings.cores = Some(list.map_err(|error| document.blame(cores, error))?);
    }
    settings.queues = document.optional(&file.queues, count_in(QUEUES))?;
    settings.burst = document.optional(&file.burst, count_in(1..=LARGEST_BURST))?;
    settings.mac = document.optional(&file.mac, word)?.unwrap_or_default();
    settings.idle = document.optional(&file.idle, word)?.unwrap_or_default();
    settings.reconnect_timeout = document.optional(&file.reconnect_timeout, parse_duration)?;
    settings.wake_delay =
        document.optional(&file.wake_delay, |text| match parse_duration(text)? {
            delay if delay <= LONGEST_WAKE_DELAY => Ok(delay),
            _ => Err(format!("choose up to {LONGEST_WAKE_DELAY:?}, such as \"20us\"")),
        })?;
    Ok(())
}

/// The keys over which a flag has the last word.
fn read_service(document: &Document, file: &File, settings: &mut Settings) -> Result<()> {
    // A line a second would flood a service's log.
    let quiet = (!std::io::stderr().is_terminal()).then_some(Duration::ZERO);
    let interval = document.optional(&file.interval, parse_duration)?;
    settings.run.interval = settings.run.interval.or(interval).or(quiet);
    settings.metrics = settings.metrics.or(document.optional(&file.metrics, parse_address)?);
    let control = document.optional(&file.control, |path| match path {
        "" => Err("give the socket's path, or leave the key out"),
        _ => Ok(PathBuf::from(path)),
    })?;
    settings.control = settings.control.take().or(control).or_else(runtime_socket);
    Ok(())
}

/// The control socket in the folder that the service manager made, if it made one.
pub fn runtime_socket() -> Option<PathBuf> {
    let folders = std::env::var_os("RUNTIME_DIRECTORY").filter(|folders| !folders.is_empty())?;
    Some(std::env::split_paths(&folders).next()?.join(SOCKET_NAME))
}
