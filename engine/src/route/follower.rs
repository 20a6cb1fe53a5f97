//! Keeps the forwarding table in step with the kernel, on a thread of its own.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ringport::MacAddr;
use ringport::forwarding::{Message, Netlink};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::bypass::{self, NFNLGRP_NFTABLES, Obstacle};
use super::fib::{self, Fib};
use super::host::{Host, Interface, RTM_NEWNETCONF};
use super::netlink::{
    self, Neighbour, Object, RTM_DELNEXTHOP, RTM_GETNEXTHOP, RTM_NEWNEXTHOP, Route,
};
use super::rib::{Edit, Rib};
use super::settings::{Bypass, RouteStatus};
use crate::error::{Error, ErrorKind, Result};
use crate::host::{cores, threads};

/// Links, neighbours and next hops; and each family's addresses, routes, rules and settings.
const GROUPS: [u32; 11] = [1, 3, 32, 5, 7, 8, 24, 9, 11, 19, 25];
/// Room for some tens of thousands of notifications.
const BACKLOG: i32 = 16 << 20;
const BATCH: usize = 4096;
/// How often neighbours are kept fresh, and the parts of the kernel that send no news are looked at.
const ROUND: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// What the control thread learns.
#[derive(Clone, Default, PartialEq)]
pub struct News {
    pub status: RouteStatus,
    /// Each port's interface's address.
    pub macs: Vec<Option<MacAddr>>,
    pub is_full: bool,
}

/// What a batch of notifications leaves to be read.
#[derive(Default)]
struct Stale {
    everything: bool,
    host: bool,
    policy: bool,
    nftables: bool,
    rest: bool,
}

pub struct Follower {
    pub fib: Arc<Fib>,
    interfaces: Vec<Option<String>>,
    allowed: Vec<Bypass>,
    requests: Netlink,
    changes: Netlink,
    nftables: Option<Netlink>,
    rib: Rib,
    /// In the interfaces, the policy, nftables and the rest.
    obstacles: [Vec<Obstacle>; 4],
    resyncs: u64,
}

fn failed(error: io::Error) -> Error {
    let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
    let error = Error::os("read the kernel's tables", error);
    if is_denied { error.with_remedy("run as root, or with CAP_NET_ADMIN") } else { error }
}

impl Follower {
    /// Refuses what must not be bypassed, and reads the tables. `interfaces` has each port's.
    pub fn new(interfaces: Vec<Option<String>>, allowed: &[Bypass]) -> Result<Self> {
        let (fib, open) =
            (Arc::new(Fib::new(interfaces.len())?), || Netlink::open(libc::NETLINK_ROUTE));
        let (requests, changes) = (open().map_err(failed)?, open().map_err(failed)?);
        changes.subscribe(&GROUPS, BACKLOG).map_err(failed)?;
        let nftables = Netlink::open(libc::NETLINK_NETFILTER).ok();
        let nftables = nftables.filter(|it| it.subscribe(&[NFNLGRP_NFTABLES], 0).is_ok());
        let (rib, allowed, obstacles) = (Rib::new(&fib), allowed.into(), Default::default());
        let mut this = Self {
            fib,
            interfaces,
            allowed,
            requests,
            changes,
            nftables,
            rib,
            obstacles,
            resyncs: 0,
        };
        this.read_host().map_err(failed)?;
        let mut ports = this.interfaces.iter().zip(&this.rib.paths.host.ports);
        if let Some((Some(name), _)) = ports.find(|(name, index)| name.is_some() && index.is_none())
        {
            let cause = format!("the kernel has no interface `{name}` in this network namespace");
            return Err(Error::config(
                cause,
                "run where its routes are; on the model, add --kernel",
            ));
        }
        let all = Stale { everything: false, host: true, policy: true, nftables: true, rest: true };
        this.look_for_obstacles(&all).map_err(failed)?;
        let obstacles = this.obstacles();
        if !obstacles.is_empty() {
            let (kind, remedy) = match obstacles.iter().all(|(kind, _)| kind.is_some()) {
                true => (ErrorKind::Bypass, "change that, or allow the bypass"),
                false => (ErrorKind::Config, "give the master as the port"),
            };
            return Err(Error::new(kind, bypass::describe(&obstacles)).with_remedy(remedy));
        }
        this.read_tables().map_err(failed)?;
        Ok(this)
    }

    /// One of each kind that is not allowed.
    fn obstacles(&self) -> Vec<Obstacle> {
        let mut found: Vec<Obstacle> = Vec::new();
        for obstacle @ (kind, _) in self.obstacles.iter().flatten() {
            if !kind.is_some_and(|it| self.allowed.contains(&it))
                && !found.iter().any(|it| it.0 == *kind)
            {
                found.push(obstacle.clone());
            }
        }
        found
    }

    fn look_for_obstacles(&mut self, stale: &Stale) -> io::Result<()> {
        let (host, [interfaces, policy, nftables, rest]) =
            (&self.rib.paths.host, &mut self.obstacles);
        if stale.host {
            *interfaces = bypass::in_interfaces(host);
        }
        if stale.policy {
            *policy = bypass::in_policy(&self.requests)?;
        }
        if stale.nftables && !self.allowed.contains(&Bypass::Netfilter) {
            *nftables = Vec::from_iter(bypass::in_nftables(host)?);
        }
        if stale.rest {
            *rest = bypass::in_the_rest()?;
        }
        Ok(())
    }

    /// Returns whether routes or neighbours may have gone or come without a word.
    fn read_host(&mut self) -> io::Result<bool> {
        let new = Host::read(&self.requests, &self.interfaces, &self.rib.paths.host)?;
        let is_forced = self.allowed.contains(&Bypass::Forwarding);
        for (port, words) in self.fib.ports.iter().enumerate() {
            let Some(interface) = new.interface_of(port) else { continue };
            let MacAddr([a, b, c, d, e, f]) = interface.mac;
            words.mac.store(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]), Relaxed);
            words.mtu.store(interface.mtu, Relaxed);
            for (family, ip) in interface.ip.iter().enumerate() {
                // Without any address, IPv6 is off on the interface.
                let forwards = (ip.forwards || is_forced) && (family == 0 || ip.has_address);
                let modes = [fib::FORWARDING, fib::STRICT_REVERSE_PATH, fib::LOOSE_REVERSE_PATH];
                let mode = if forwards {
                    modes[ip.rp_filter.min(2) as usize]
                } else {
                    fib::NOT_FORWARDING
                };
                words.ingress[family].store(mode, Relaxed);
            }
        }
        let old = &self.rib.paths.host;
        let has_fallen = |(index, was): (&u32, &Interface)| {
            let now = new.interfaces.get(index);
            (was.is_up && !now.is_some_and(|it| it.is_up)
                || was.has_carrier && !now.is_some_and(|it| it.has_carrier))
                && self.rib.uses(*index)
        };
        let is_in_doubt = old.ports != new.ports || old.interfaces.iter().any(has_fallen);
        self.rib.paths_changed |= *old != new;
        self.rib.paths.host = new;
        Ok(is_in_doubt)
    }

    fn read_tables(&mut self) -> io::Result<()> {
        // The dump has all that these tell of. An overrun among them is as harmless.
        while self.changes.notifications(usize::MAX, |_| {}).is_err_and(|it| is_overrun(&it)) {}
        self.read_host()?;
        let (rib, mut unused) = (&mut self.rib, Stale::default());
        rib.clear();
        let dumps = [(RTM_GETNEXTHOP, 8), (libc::RTM_GETNEIGH, 12)];
        for (kind, header) in dumps {
            self.requests.dump_to(kind, &vec![0; header], |it| take(rib, it, &mut unused))?;
        }
        rib.publish_paths();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let request = [family as u8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
            // A kernel without the family answers with those that it has, which are no news.
            self.requests.dump_to(libc::RTM_GETROUTE, &request, |message| {
                take(rib, Message { flags: libc::NLM_F_APPEND as u16, ..message }, &mut unused);
            })?;
        }
        rib.publish();
        Ok(())
    }

    /// Takes in what the kernel has announced. With `is_round`, it also does what is due each second.
    pub(super) fn step(&mut self, is_round: bool) -> io::Result<()> {
        let mut stale = Stale {
            rest: is_round,
            nftables: is_round && self.nftables.is_none(),
            ..Stale::default()
        };
        match self.changes.notifications(BATCH, |message| take(&mut self.rib, message, &mut stale))
        {
            Err(error) if is_overrun(&error) => {
                (stale.everything, stale.host, stale.policy) = (true, true, true)
            }
            other => other?,
        }
        if let Some(nftables) = &self.nftables {
            let is_overrun = nftables.notifications(usize::MAX, |_| stale.nftables = true).is_err();
            stale.nftables |= is_overrun;
        }
        if stale.host {
            stale.everything |= self.read_host()?;
        }
        // Even before a resync, so that other paths take over from a lost link at once.
        self.rib.publish();
        if stale.everything {
            self.read_tables()?;
            (self.resyncs, stale.host, stale.policy) = (self.resyncs + 1, true, true);
        }
        for request in self.rib.take_needed(is_round).into_iter().filter_map(Neighbour::use_request)
        {
            // It fails if the interface has just gone.
            let flags = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
            let _ = self.requests.command(libc::RTM_NEWNEIGH, flags, &request);
        }
        self.look_for_obstacles(&stale)
    }

    pub fn news(&self) -> News {
        let (obstacles, host) = (self.obstacles(), &self.rib.paths.host);
        let status = RouteStatus {
            ipv4_routes: self.rib.prefixes(0),
            ipv6_routes: self.rib.prefixes(1),
            neighbours: self.rib.paths.neighbours.len(),
            resyncs: self.resyncs,
            standing_aside: (!obstacles.is_empty()).then(|| bypass::describe(&obstacles)),
        };
        let macs = (0..host.ports.len()).map(|port| host.interface_of(port).map(|it| it.mac));
        News { status, macs: macs.collect(), is_full: self.rib.is_full() }
    }

    /// Its thread keeps off the `busy` cores if it can, and wakes the calling one for what is urgent.
    pub fn start(mut self, busy: &[usize]) -> Result<Following> {
        let shared =
            Arc::new(Shared { news: Mutex::new(Ok(self.news())), is_ending: false.into() });
        let (own, busy, control) = (shared.clone(), busy.to_vec(), thread::current());
        let thread = threads::spawn("routes", move || {
            cores::avoid(&busy);
            let (mut round, mut last) = (Instant::now(), self.news());
            while !own.is_ending.load(Relaxed) {
                let sockets = [Some(&self.changes), self.nftables.as_ref()].into_iter().flatten();
                let _ = poll(
                    &mut Vec::from_iter(sockets.map(|it| PollFd::new(it, PollFlags::IN))),
                    Some(&LONGEST_WAIT),
                );
                let is_round = round.elapsed() >= ROUND;
                round = if is_round { Instant::now() } else { round };
                let news = self.step(is_round).map(|()| self.news()).map_err(failed);
                *own.news.lock().unwrap_or_else(PoisonError::into_inner) = news.clone();
                let Ok(news) = news else { return control.unpark() };
                if (&news.macs, &news.status.standing_aside)
                    != (&last.macs, &last.status.standing_aside)
                {
                    control.unpark();
                }
                last = news;
            }
        })?;
        Ok(Following { shared, thread })
    }
}

fn is_overrun(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOBUFS)
}

fn take(rib: &mut Rib, Message { kind, flags, body }: Message<'_>, stale: &mut Stale) {
    match kind {
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
            let edit = match i32::from(flags) {
                _ if kind == libc::RTM_DELROUTE => Edit::Remove,
                flags if flags & libc::NLM_F_REPLACE != 0 => Edit::Replace,
                flags if flags & libc::NLM_F_APPEND != 0 => Edit::Append,
                _ => Edit::Prepend,
            };
            if let Some((family, prefix, route)) = Route::parse(body) {
                rib.edit(family, prefix, route, edit);
            }
        }
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
            if let Some((hop, entry)) = Neighbour::parse(body) {
                rib.set_neighbour(hop, entry.filter(|_| kind == libc::RTM_NEWNEIGH));
            }
        }
        RTM_NEWNEXTHOP => {
            rib.paths.objects.extend(Object::parse(body));
            rib.paths_changed = true;
        }
        RTM_DELNEXTHOP => Object::parse(body).into_iter().for_each(|(id, _)| rib.remove_object(id)),
        libc::RTM_NEWRULE | libc::RTM_DELRULE => stale.policy = true,
        // IPv4 routes go silently with the address that they depend on.
        libc::RTM_DELADDR if netlink::family(body) == Some(0) => {
            (stale.everything, stale.host) = (true, true)
        }
        libc::RTM_NEWLINK | libc::RTM_DELLINK => {
            stale.host = true;
            // It may be up again by the time that it is read, and its routes gone all the same.
            let [index, flags] =
                [4, 8].map(|at| body.get(at..).and_then(netlink::number).unwrap_or(0));
            let was_up = rib.paths.host.interfaces.get(&index).is_some_and(|it| it.has_carrier);
            stale.everything |= was_up && flags & libc::IFF_LOWER_UP as u32 == 0 && rib.uses(index);
        }
        libc::RTM_NEWADDR | libc::RTM_DELADDR | RTM_NEWNETCONF => stale.host = true,
        _ => {}
    }
}

struct Shared {
    news: Mutex<Result<News>>,
    is_ending: AtomicBool,
}

/// A follower's thread, which ends soon after this is dropped.
pub struct Following {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
}

impl Following {
    /// Fails once the table is no longer kept in step.
    pub fn news(&self) -> Result<News> {
        let news = self.shared.news.lock().unwrap_or_else(PoisonError::into_inner).clone()?;
        match self.thread.is_finished() {
            true => Err(Error::new(
                ErrorKind::Worker,
                "the routes' thread has died; please report this",
            )),
            false => Ok(news),
        }
    }
}

impl Drop for Following {
    fn drop(&mut self) {
        self.shared.is_ending.store(true, Relaxed);
    }
}
