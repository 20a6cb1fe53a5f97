//! What `doctor` and `selftest` read about the host, its cards and a port's spec.

use std::ffi::CStr;
use std::fs;
use std::path::Path;

use ringport::{PortProbe, RdmaDevice, rdma_devices};

pub const LIBRARIES: [&CStr; 2] = [c"libibverbs.so.1", c"libmlx5.so.1"];

/// The trimmed contents of a file of /sys or /proc.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The sorted names in a folder; none if it cannot be read.
pub fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|e| e.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// The value of a `name: value` line in a file of /proc.
pub fn field(path: &str, name: &str) -> Option<String> {
    read(path)?.lines().find_map(|line| {
        let (key, value) = line.split_once(':')?;
        (key.trim() == name).then(|| value.trim().to_owned())
    })
}

/// The name of a mapped file that starts with `prefix`. A library's name ends in its version.
pub fn mapped_file(prefix: &str) -> Option<String> {
    let maps = read("/proc/self/maps")?;
    let mut names = maps.lines().filter_map(|line| line.rsplit('/').next());
    names.find(|name| name.starts_with(prefix)).map(Into::into)
}

/// Loads one of rdma-core's libraries for good, and gives its file's name or the loader's message.
#[allow(unsafe_code)]
pub fn load_library(name: &CStr) -> Result<String, String> {
    // SAFETY: the name is terminated, the driver loads the same libraries, and after a failure
    // `dlerror` gives this thread's message.
    unsafe {
        if libc::dlopen(name.as_ptr(), libc::RTLD_LAZY).is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
        }
    }
    let name = name.to_string_lossy();
    Ok(mapped_file(&name).unwrap_or(name.into()))
}

/// A spec's comma-separated items as they were written, each with its key if it has one.
pub fn spec_items(spec: &str) -> Vec<(Option<String>, &str)> {
    let mut escaped = false;
    let separates = |letter: char| {
        let was_escaped = escaped;
        escaped = letter == '\\' && !escaped;
        letter == ',' && !was_escaped
    };
    let key = |item: &str| Some(item.split_once('=')?.0.trim().to_lowercase().replace('_', "-"));
    spec.split(separates).map(|item| (key(item), item)).collect()
}

/// The value of one of a spec's keys, in small letters.
pub fn spec_value(spec: &str, wanted: &str) -> Option<String> {
    let (_, item) = spec_items(spec).into_iter().find(|(key, _)| key.as_deref() == Some(wanted))?;
    Some(item.split_once('=')?.1.trim().to_lowercase())
}

/// The card behind an rdma port. In a container it may have no interface to be known by.
pub fn card_of(spec: &str, probe: &PortProbe) -> Option<RdmaDevice> {
    let head = spec.split(',').next()?.to_lowercase();
    let target = head.trim().trim_start_matches("rdma:").trim();
    let number = spec_value(spec, "port").and_then(|port| port.parse().ok());
    let is_named = |card: &RdmaDevice| {
        card.name == target || card.pci_address.as_ref().is_some_and(|pci| pci.ends_with(target))
    };
    let matches = |card: &RdmaDevice| match probe.interface {
        Some(_) => card.interface == probe.interface,
        None => is_named(card) && number.is_none_or(|number: u8| card.port == number),
    };
    rdma_devices().into_iter().find(matches).filter(|_| probe.backend == "rdma")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_splits_where_the_driver_splits_it() {
        let spec = r"rdma:a, RX_Ring = 64,rule=x\,receive=own\\,Receive=ALL";
        let keys: Vec<_> = spec_items(spec).into_iter().filter_map(|(key, _)| key).collect();
        assert_eq!(keys, ["rx-ring", "rule", "receive"]);
        assert_eq!(spec_value(spec, "receive").as_deref(), Some("all"));
        assert_eq!(spec_value(spec, "mode"), None);
    }
}
