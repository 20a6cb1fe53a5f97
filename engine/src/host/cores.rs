//! Choosing cores, and starting the workers that are pinned to them.

use std::str::FromStr;
use std::thread::JoinHandle;
use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::threads;
use crate::error::{Error, ErrorKind, Result};

/// Distinct cores in the order given. As text: `2`, `2,4` or `2-5,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CoreList(pub Vec<usize>);

impl FromStr for CoreList {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let form = format!("write cores like 2 or 2-5,8, each below {}", CpuSet::MAX_CPU);
        let number = |text: &str| text.trim().parse().ok().filter(|&core| core < CpuSet::MAX_CPU);
        let mut cores = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let ends = number(first).zip(number(last)).filter(|(first, last)| first <= last);
            let (first, last) = ends.ok_or(&form)?;
            for core in first..=last {
                if cores.contains(&core) {
                    return Err(format!("core {core} is given twice; give each core once"));
                }
                cores.push(core);
            }
        }
        Ok(Self(cores))
    }
}

impl std::fmt::Display for CoreList {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let runs = self.0.chunk_by(|core, next| core + 1 == *next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

/// The cores that this thread may run on as it is.
pub fn allowed() -> Result<CoreList> {
    let set = sched_getaffinity(None).map_err(|error| Error::os("list the cores", error))?;
    Ok(CoreList((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()))
}

/// The cores of a NUMA node.
pub fn on_node(node: u32) -> Option<CoreList> {
    fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?.parse().ok()
}

fn pin(core: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    if core < CpuSet::MAX_CPU {
        set.set(core);
    }
    Ok(sched_setaffinity(None, &set)?)
}

/// Keeps this thread, and those that it starts, off `busy` if it has any other core.
pub fn avoid(busy: &[usize]) {
    if let Ok(mut set) = sched_getaffinity(None) {
        busy.iter().for_each(|&core| set.unset(core));
        // An empty set is refused, and the thread stays where it is.
        let _ = sched_setaffinity(None, &set);
    }
}

/// The user's cores once checked; or else up to `wanted` of the highest cores on the card's node,
/// since the lowest take most of a host's interrupts.
pub fn choose(
    given: Option<&CoreList>,
    wanted: usize,
    node: Option<u32>,
    mut warn: impl FnMut(String),
) -> Result<Vec<usize>> {
    let allowed = allowed()?;
    let local = node.and_then(on_node);
    let is_local = |core: &usize| local.as_ref().is_none_or(|local| local.0.contains(core));
    let Some(CoreList(given)) = given else {
        let mut cores = allowed.0;
        cores.sort_by_key(|core| std::cmp::Reverse((is_local(core), *core)));
        cores.truncate(wanted);
        return Ok(cores);
    };
    for &core in given {
        // An isolated core is outside the inherited set and usable all the same, so try it.
        let trial = threads::spawn("pin", move || pin(core))?;
        if !matches!(trial.join(), Ok(Ok(()))) {
            return Err(Error::new(
                ErrorKind::NoSuchCore,
                format!("core {core} is absent, offline or outside this process's cpuset"),
            )
            .with_remedy(format!("choose from {allowed}")));
        }
        if let Some(node) = node.filter(|_| !is_local(&core)) {
            warn(format!("core {core} is not on the card's NUMA node, {node}"));
        }
    }
    Ok(given.clone())
}

/// Runs `work` on a thread of its own that is pinned to `core`.
pub fn spawn<T: Send + 'static>(
    core: usize,
    warn: impl FnOnce(String) + Send + 'static,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    threads::spawn(&format!("worker-{core}"), move || {
        if let Err(error) = pin(core) {
            warn(format!("cannot pin a worker to core {core}: {error}"));
        }
        work()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_keep_their_order_and_read_back() {
        let list: CoreList = "8, 2-4,6\n".parse().unwrap();
        assert_eq!(list.0, [8, 2, 3, 4, 6]);
        assert_eq!(list.to_string(), "8,2-4,6");
        for text in ["", "a", "3-1", "1,1", "0-2,1", "5000", "0-99999999999", "-1"] {
            assert!(text.parse::<CoreList>().is_err(), "{text}");
        }
    }
}
