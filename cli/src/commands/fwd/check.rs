//! `--check`: refuses what a start would refuse, and says what would run. It opens nothing.

use std::fs;
use std::io::ErrorKind::AddrNotAvailable;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net;
use std::path::Path;

use ringport::{ErrorKind, Medium, Spec};
use ringport_engine::internal::no_address;

use super::settings::{MacMode, Settings};
use crate::cores::{self, CoreList};
use crate::failure::{Failure, Result};
use crate::ports::Found;

pub fn describe(settings: &Settings) -> Result<String> {
    let mut unchecked = Vec::new();
    let found = (0..settings.ports.len()).map(|port| find(settings, port, &mut unchecked));
    let found: Vec<Option<Found>> = found.collect::<Result<_>>()?;
    let set = |(key, value): (&str, Option<String>)| Some(format!("{key} {}", value?));
    let mut lines: Vec<String> = settings.at_start().into_iter().filter_map(set).collect();
    lines.extend(
        settings.sets.iter().map(|(name, set)| format!("set {name} has {} entries", set.entries())),
    );
    for (port, found) in found.iter().enumerate() {
        describe_port(settings, port, found.as_ref(), &mut lines);
    }

    let needs = found.iter().zip(&settings.outlines).map(|(found, outline)| {
        found.as_ref().map_or(outline.least_rx_buffers, |found| found.probe.rx_buffers)
    });
    let least_rx_buffers = needs.sum();
    let found: Option<Vec<Found>> = found.into_iter().collect();
    // A file that names devices which are not here may be meant for another host.
    if found.is_some() || settings.config.is_none() {
        match &found {
            Some(_) => lines.extend(describe_run(settings)?),
            None => drop(cores::choose(settings.cores.as_ref(), 1, None)?),
        }
        settings.metrics.map(check_metrics).transpose()?;
        if let Some(path) = &settings.control {
            unchecked.extend(check_control(path, settings.config.is_some())?);
        }
    } else {
        unchecked.push("this host's cores and addresses, since a device is not here".into());
    }
    settings.pool.check(least_rx_buffers)?;
    if let Some(path) = &settings.control {
        net::SocketAddr::from_pathname(path)
            .map_err(|error| cannot_listen(path, error, "choose a path of up to 107 bytes"))?;
    }
    lines.extend(unchecked.into_iter().map(|what| format!("not checked: {what}")));
    lines.push("the configuration is valid".into());
    Ok(lines.join("\n"))
}

/// `None` if the device is not here, or this user may not look at it.
fn find(settings: &Settings, port: usize, unchecked: &mut Vec<String>) -> Result<Option<Found>> {
    let spec = settings.spec(port);
    let found = match Found::probe(settings.builder(port), settings.pool.buffer_size()) {
        Ok(found) => found,
        Err(error) if matches!(error.kind(), ErrorKind::Config | ErrorKind::Unsupported) => {
            return Err(error.into());
        }
        Err(error) => {
            unchecked.push(format!("the device of {spec}: {}", error.reason()));
            return Ok(None);
        }
    };
    if settings.route.is_none() {
        found.check_host_keeps_no_address(&spec)?;
    }
    // A card has an address even where its interface cannot be seen.
    let has_address = !settings.outlines[port].macs.is_empty()
        || found.probe.interface.is_some()
        || found.probe.kind.medium == Medium::Card;
    if settings.mac == MacMode::Rewrite
        && !has_address
        && settings.peer(port).is_some_and(|peer| settings.receives(peer))
    {
        return Err(no_address(&spec).into());
    }
    Ok(Some(found))
}

fn describe_port(settings: &Settings, port: usize, found: Option<&Found>, lines: &mut Vec<String>) {
    let (name, spec, outline) =
        (settings.name(port), settings.spec(port), &settings.outlines[port]);
    lines.push(match (settings.peer(port), &settings.route) {
        (Some(peer), _) => format!("{name} ({spec}) forwards to {}", settings.name(peer)),
        (None, Some(_)) => format!("{name} ({spec}) is a port of the router"),
        (None, None) => format!("{name} ({spec}) has no peer"),
    });
    let probe = found.map(|found| &found.probe).filter(|_| outline.classes.is_empty());
    let rx = outline.rx_queues.or(probe.map(|probe| probe.rx_queues));
    let tx = outline.tx_queues.or(probe.map(|probe| probe.tx_queues));
    let counts =
        if rx == tx { vec![("queues", rx)] } else { vec![("rx-queues", rx), ("tx-queues", tx)] };
    lines.extend(counts.into_iter().filter_map(|(key, n)| Some(format!("  {key} {}", n?))));
    lines.extend(settings.next_hop(port).map(|mac| format!("  next-hop {mac}")));
    let of_file = settings.entries.get(port).into_iter().flat_map(|entry| &entry.class_texts);
    let keys = spec.parse::<Spec>().ok();
    let of_spec = keys.iter().flat_map(Spec::keys).filter(|it| it.0 == "class").map(|it| it.1);
    let classes = of_file.map(String::as_str).chain(of_spec);
    lines.extend(classes.map(|class| format!("  class {class}")));
    lines.extend(outline.rules.iter().map(|rule| format!("  rule {rule}")));
}

fn describe_run(settings: &Settings) -> Result<Vec<String>> {
    let plan = settings.engine().plan()?;
    let mut lines = vec![format!("the pool would have {} buffers", plan.buffers())];
    // A worker needs a send queue that is fed. With classes, only the open queues tell how many are.
    if settings.outlines.iter().all(|outline| outline.classes.is_empty()) {
        lines.push(format!("it would forward on core {}", CoreList(plan.busy_cores().into())));
    }
    Ok(lines)
}

/// Tries the address with any port, since a running forwarder has the real one.
fn check_metrics(address: SocketAddr) -> Result<()> {
    let mut any_port = address;
    any_port.set_port(0);
    match TcpListener::bind(any_port) {
        Err(error) if error.kind() == AddrNotAvailable => Err(Failure::usage(
            format!("cannot serve metrics at {address}: {error}"),
            "choose an address of this host",
        )),
        _ => Ok(()),
    }
}

fn cannot_listen(path: &Path, cause: impl std::fmt::Display, remedy: &str) -> Failure {
    Failure::usage(format!("cannot listen at {}: {cause}", path.display()), remedy)
}

/// Returns what cannot be told yet. A service's folder is made only as the service starts.
fn check_control(path: &Path, may_be_service: bool) -> Result<Option<String>> {
    if fs::symlink_metadata(path).is_ok_and(|file| !file.file_type().is_socket()) {
        return Err(cannot_listen(path, "a file is there", "choose another path"));
    }
    match path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
        Some(folder) if may_be_service => {
            Ok(Some(format!("the control socket, since {} is not there yet", folder.display())))
        }
        Some(_) => Err(cannot_listen(path, "its folder is not there", "make the folder")),
        None => Ok(None),
    }
}
