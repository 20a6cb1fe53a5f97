//! Finding the way through a device before a test: gateways, its own addresses, and what it makes of
//! each flow.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::trial::{Findings, Leg, Purpose, Wait};
use super::{Paths, Run, Tester};
use crate::error::{Error, ErrorKind, Result};
use crate::ethernet::{VLAN_ID, network_layer};
use crate::flows::Flows;
use crate::headers::{Headers, Macs};
use crate::links;
use crate::neighbour::{self, Hop, Table};
use crate::profile::Profile;
use crate::rate::{FCS, Pace};
use crate::schedule::Load;
use crate::stream::{Direction, Stream};
use crate::supervisor::{Notice, Supervisor};
use crate::traffic::{Arrivals, Traffic};
use crate::values::{Addresses, number};

const REQUESTS: u32 = 10;
const TIME_TO_ANSWER: Duration = Duration::from_millis(500);
const MOMENT: Duration = Duration::from_millis(2);
const TIME_TO_LEARN: Duration = Duration::from_millis(10);
const WARM_UPS: usize = 3;
const WARM_UP_RATE: f64 = 10_000.0;
const LONGEST_WARM_UP: u64 = 16_384;
/// The flows that are learnt: of all streams together, but at least so many of each.
const LEARNT: (u64, u64) = (65_536, 256);
/// A NAT may have forgotten flows that were idle for longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// Half of all ids, so that two trials in a row share none.
const MOST_IDS: usize = 1 << 15;

/// The stream's gateway, and its tunnel's.
fn hops(headers: &Headers) -> [Option<Hop>; 2] {
    let [outer, inner] = headers.tags();
    let vlan = inner.or(outer).map(|tag| tag & VLAN_ID);
    let addresses =
        [(headers.gateway, false), (headers.tunnel.as_ref().and_then(|it| it.gateway), true)];
    addresses.map(|(address, is_in_tunnel)| Some(Hop { address: address?, vlan, is_in_tunnel }))
}

/// The address that is most likely on `gateway`'s network.
fn nearest(ranges: impl Iterator<Item = Addresses>, gateway: IpAddr) -> Option<IpAddr> {
    let candidates = ranges.flat_map(|range| [range.first, range.last()]);
    let usable = candidates.filter(|&it| it != gateway && it.is_ipv6() == gateway.is_ipv6());
    // To within a byte, so that the earlier of two neighbours is taken.
    usable.min_by_key(|&it| 16 - (number(it) ^ number(gateway)).leading_zeros() / 8)
}

impl Tester {
    /// As [`check`](Self::check), with the flows of all its streams.
    pub fn check_profile(&self, profile: &Profile) -> Result<u64> {
        let (streams, queues) = (&profile.streams, self.ends.iter().map(|end| end.queues));
        if self.ends[0].queues == 0 {
            return Err(Error::config("the tester sends on no port", "give it one"));
        }
        let reverses = profile.goes(Direction::Reverse);
        if reverses && self.ends.get(1).is_none_or(|end| end.queues == 0) {
            return Err(Error::config("the tester sends only one way", "build it for both ways"));
        }
        if self.settings.paced_class.is_some()
            && (streams.len() > 1 || reverses || !streams[0].is_steady())
        {
            return Err(Error::config(
                "a card paces one steady stream one way",
                "pace in software",
            ));
        }
        if streams.len() * (1 + usize::from(reverses)) * queues.max().unwrap_or(0) > MOST_IDS {
            let cause = "the streams, times the directions, times the queues are over 32,768";
            return Err(Error::config(cause, "use fewer queues"));
        }
        let check = |stream: &Stream| {
            let traffic = stream.check().and_then(|()| self.forward_traffic(stream))?;
            self.check_mtu(0, &traffic, &traffic).map(|()| traffic.flows())
        };
        let named =
            |stream: &Stream| check(stream).map_err(|it| it.in_stream(stream.name.as_deref()));
        streams.iter().try_fold(0u64, |sum, stream| Ok(sum.saturating_add(named(stream)?)))
    }

    /// For `traffic` from this `end`, which is or answers the `forward` one.
    pub(super) fn check_mtu(&self, end: usize, traffic: &Traffic, forward: &Traffic) -> Result<()> {
        let [longest, asked] =
            [traffic, forward].map(|it| it.lengths.iter().copied().max().unwrap_or(0));
        let info = self.ends[end].port.info();
        let link = network_layer(&traffic.short_frame(0).0).map_or(0, |(offset, _)| offset);
        if longest <= info.mtu + link {
            return Ok(());
        }
        let (size, fits) = (longest + FCS, (info.mtu + link + FCS + asked).saturating_sub(longest));
        let answers =
            if longest > asked { ", which the device's headers make of the answers," } else { "" };
        Err(Error::config(
            format!("{}: {size} bytes{answers} is over the MTU of {}", info.spec, info.mtu),
            format!("use sizes up to {fits}, or raise the MTU"),
        ))
    }

    fn macs(&self, headers: &Headers) -> Macs {
        Macs {
            own: self.ends[0].neighbour.mac,
            far: self.ends.get(1).map_or(Macs::USUAL.far, |end| end.neighbour.mac),
            gateways: hops(headers).map(|hop| self.paths.gateways.get(&hop?).copied()),
        }
    }

    fn flows(&self, headers: &Headers) -> Result<Flows> {
        let mut flows = headers.flows_on(self.ends[0].queues.max(1))?;
        let gateways = hops(headers).into_iter().flatten().map(|hop| hop.address);
        gateways.chain(self.paths.skipped.iter().copied()).for_each(|address| flows.skip(address));
        Ok(flows)
    }

    pub(super) fn forward_traffic(&self, stream: &Stream) -> Result<Traffic> {
        let headers = &stream.headers;
        Ok(headers.traffic(self.flows(headers)?, stream.lengths()?, self.macs(headers)))
    }

    /// If nothing has arrived, it answers as if the device were a cable.
    pub(super) fn reverse_traffic(&self, number: usize, forward: &Traffic) -> Result<Traffic> {
        let own = self.ends[1].neighbour.mac;
        let learnt = self.paths.arrivals.get(number).and_then(|it| forward.reversed(it, own));
        let assumed = || forward.reversed(&forward.unchanged(LEARNT.0), own);
        learnt.or_else(assumed).ok_or_else(|| Error::failed("its packets cannot be answered"))
    }

    /// As [`connect`](Self::connect), for all of a profile's streams.
    pub fn connect_profile(
        &mut self,
        profile: &Profile,
        supervisor: &mut dyn Supervisor,
    ) -> Result<()> {
        self.partial_report = None;
        self.check_profile(profile)?;
        if !self.is_connected && !self.is_interrupted {
            self.is_connected = links::await_up(supervisor, &self.ports())?;
            self.is_interrupted = !self.is_connected;
        }
        let streams =
            profile.streams.iter().map(|it| (it.headers.clone(), it.goes(Direction::Reverse)));
        let streams = Vec::from_iter(streams);
        let is_stale = profile.goes(Direction::Reverse)
            && self.paths.last_used.is_none_or(|last| last.elapsed() > LONGEST_PAUSE);
        if self.paths.streams == streams && !is_stale {
            return Ok(());
        }
        self.paths = Paths {
            gateways: std::mem::take(&mut self.paths.gateways),
            arrivals: vec![Arrivals::new(); streams.len()],
            warm_ups: vec![[0; 2]; streams.len()],
            ..Paths::default()
        };
        let askers = self.answer_for(profile)?;
        let gateways = BTreeSet::from_iter(askers.keys().map(|hop| hop.address));
        self.skip(profile, gateways, supervisor)?;
        self.announce(profile, supervisor)?;
        for is_in_tunnel in [false, true] {
            self.find_gateways(profile, &askers, is_in_tunnel, supervisor)?;
        }
        self.warm_up(profile, Direction::Forward, supervisor)?;
        self.warm_up(profile, Direction::Reverse, supervisor)?;
        if !self.is_interrupted {
            (self.paths.streams, self.paths.last_used) = (streams, Some(Instant::now()));
        }
        Ok(())
    }

    /// Gives each port its addresses. Returns the gateways, each with the address that asks for it
    /// and a stream that uses it.
    fn answer_for(&mut self, profile: &Profile) -> Result<BTreeMap<Hop, (IpAddr, usize)>> {
        let (mut own, mut askers) =
            ([Vec::new(), self.settings.addresses.clone()], BTreeMap::new());
        for (number, Stream { headers, .. }) in profile.streams.iter().enumerate() {
            let [sources, destinations] = headers.ends(&self.flows(headers)?);
            let outer = headers.tunnel_ends().map(|ends| ends.map(Addresses::from));
            for hop in hops(headers).into_iter().flatten() {
                let ranges = match outer {
                    Some([source, _]) if !hop.is_in_tunnel => vec![source],
                    _ => sources.clone(),
                };
                let ranges = ranges.into_iter().chain(self.settings.addresses.iter().copied());
                let asker = nearest(ranges, hop.address).ok_or_else(|| {
                    let cause =
                        format!("the tester has no address from which to ask for {}", hop.address);
                    Error::config(cause, "give it one on that network")
                })?;
                askers.entry(hop).or_insert((asker, number));
                own[0].push(asker.into());
            }
            own[0].extend(sources.into_iter().chain(outer.map(|ends| ends[0])));
            let far_end = outer.map(|ends| ends[1]).filter(|it| Some(it.first) != headers.gateway);
            own[1].extend(destinations.into_iter().chain(far_end));
        }
        if profile.goes(Direction::Reverse) {
            own[0].extend(&self.settings.addresses);
        }
        let testers = Vec::from_iter(self.ends.iter().map(|end| end.neighbour.mac));
        let last = self.ends.len() - 1;
        for (number, end) in self.ends.iter_mut().enumerate() {
            let sides = [number == 0, number == last && end.measures];
            let gateways = askers.keys().filter(|_| number == 0);
            // The far port may itself be the gateway, as across a cable.
            let others =
                askers.iter().map(|(hop, it)| if number == 0 { hop.address } else { it.0 });
            end.neighbour.table = Arc::new(Table {
                own: own.iter().zip(sides).filter(|it| it.1).flat_map(|it| it.0.clone()).collect(),
                others: others.collect(),
                gateways: gateways.map(|&hop| (hop, OnceLock::new())).collect(),
                testers: testers.clone(),
                ..Table::default()
            });
        }
        Ok(askers)
    }

    /// Leaves the device's `addresses` out of the flows, and returns whether any flow had one.
    fn skip(
        &mut self,
        profile: &Profile,
        addresses: BTreeSet<IpAddr>,
        supervisor: &mut dyn Supervisor,
    ) -> Result<bool> {
        let (queues, before) = (self.ends[0].queues, self.paths.skipped.len());
        for stream in profile.streams.iter().filter(|_| !addresses.is_empty()) {
            let flows = stream.headers.flows_on(queues)?;
            for &address in addresses.iter().filter(|&&address| flows.could_skip(address)) {
                if self.paths.skipped.insert(address) {
                    supervisor.notify(Notice::SkippedAddress(address));
                }
            }
        }
        Ok(self.paths.skipped.len() > before)
    }

    /// Tells any switch where the measuring port is, or it would flood the test.
    fn announce(&mut self, profile: &Profile, supervisor: &mut dyn Supervisor) -> Result<()> {
        let headers = profile.streams.iter().map(|stream| &stream.headers);
        let Some(far) = self.ends.get_mut(1) else { return Ok(()) };
        far.announce_on(BTreeSet::from_iter(headers.flat_map(Headers::all_tags)));
        if far.announcements.is_empty() || self.is_interrupted {
            return Ok(());
        }
        let mut began = None;
        self.announced = None;
        self.announce_if_due();
        self.run_workers(
            supervisor,
            Run { longest_tick: Some(MOMENT), ..Run::default() },
            |shared| {
                shared.start.load(Acquire) == 0
                    || began.get_or_insert_with(Instant::now).elapsed() < TIME_TO_LEARN
            },
        )
    }

    fn find_gateways(
        &mut self,
        profile: &Profile,
        askers: &BTreeMap<Hop, (IpAddr, usize)>,
        is_in_tunnel: bool,
        supervisor: &mut dyn Supervisor,
    ) -> Result<()> {
        let neighbour = self.ends[0].neighbour.clone();
        let is_needed =
            |hop: &Hop| hop.is_in_tunnel == is_in_tunnel && !self.paths.gateways.contains_key(hop);
        let question = |hop: &Hop| {
            let ((asker, stream), address) = (askers[hop], hop.address);
            let headers = &profile.streams[stream].headers;
            let mut envelope = headers.envelope(self.macs(headers), None);
            envelope.tunnel.take_if(|_| !is_in_tunnel);
            neighbour::question(envelope, asker, address)
        };
        let needed = neighbour.table.gateways.iter().filter(|it| is_needed(&it.0));
        let needed = Vec::from_iter(needed.map(|(hop, mac)| (*hop, mac, question(hop))));
        if needed.is_empty() || self.is_interrupted {
            return Ok(());
        }
        let (start, mut asked) = (Instant::now(), 0);
        self.run_workers(supervisor, Run { longest_tick: Some(MOMENT), ..Run::default() }, |_| {
            let silent = || needed.iter().filter(|(_, mac, _)| mac.get().is_none());
            if start.elapsed() >= TIME_TO_ANSWER * asked {
                silent()
                    .flat_map(|it| it.2.clone())
                    .for_each(|it| _ = neighbour.outbox.try_send(it));
                asked += 1;
            }
            silent().next().is_some() && asked <= REQUESTS
        })?;
        for (hop @ Hop { address, .. }, mac, _) in needed {
            if let Some(&mac) = mac.get() {
                self.paths.gateways.insert(hop, mac);
                supervisor.notify(Notice::FoundGateway(address, mac));
            } else if !self.is_interrupted {
                let (patience, asker) = (TIME_TO_ANSWER * REQUESTS, askers[&hop].0);
                let cause = format!("the gateway {address} did not answer within {patience:?}");
                let remedy =
                    format!("check the cable, the VLAN and that {asker} is on its network");
                return Err(Error::new(ErrorKind::NoGateway, cause).with_remedy(remedy));
            }
        }
        Ok(())
    }

    /// The few packets of each stream that go before the test. Forward, a stream that is to be
    /// answered sends one of each flow. Otherwise one to each destination is enough.
    fn probes(&self, profile: &Profile, direction: Direction) -> Result<Vec<Leg>> {
        let share = (LEARNT.0 / profile.streams.len() as u64).max(LEARNT.1);
        let mut legs = Vec::new();
        for (number, stream) in profile.streams.iter().enumerate() {
            let is_answered = stream.goes(Direction::Reverse);
            let is_routed = hops(&stream.headers) != [None; 2];
            let traffic = match direction {
                Direction::Forward if is_answered || is_routed => self.forward_traffic(stream)?,
                Direction::Reverse if is_answered => {
                    self.reverse_traffic(number, &self.forward_traffic(stream)?)?
                }
                _ => continue,
            };
            let is_learning = is_answered && direction == Direction::Forward;
            let traffic = Arc::new(traffic.into_probes(!is_learning));
            let count =
                traffic.cycle().min(if is_learning { share } else { share.min(LONGEST_WARM_UP) });
            let load = Load { count: Some(count), ..Load::default() };
            legs.push(Leg {
                stream: number,
                name: stream.title().into(),
                direction,
                traffic,
                load,
            });
        }
        let total: u64 = legs.iter().filter_map(|leg| leg.load.count).sum();
        for Leg { load, .. } in &mut legs {
            load.pace = load.count.map(|it| Pace::Packets(WARM_UP_RATE * it as f64 / total as f64));
        }
        Ok(legs)
    }

    /// A router drops packets while it resolves their destination, and that is not its capacity.
    fn warm_up(
        &mut self,
        profile: &Profile,
        direction: Direction,
        supervisor: &mut dyn Supervisor,
    ) -> Result<()> {
        let is_learning = direction == Direction::Forward && profile.goes(Direction::Reverse);
        let purpose = if is_learning { Purpose::Learning } else { Purpose::WarmUp };
        for round in 1..=WARM_UPS {
            let legs = self.probes(profile, direction)?;
            if legs.is_empty() || self.is_interrupted || self.measured().is_none() {
                return Ok(());
            }
            let Findings { report, arrivals, outcome } =
                self.trial(&legs, purpose, Wait::AtMost(TIME_TO_ANSWER), supervisor);
            outcome?;
            for ((leg, found), arrivals) in legs.iter().zip(&report.streams).zip(arrivals) {
                self.paths.warm_ups[leg.stream][direction as usize] += found.sent.packets;
                self.paths.arrivals[leg.stream].extend(arrivals);
            }
            let clashes = self.ends.iter().flat_map(|end| &end.neighbour.table.clashes);
            let clashes = clashes.filter_map(OnceLock::get).copied().collect();
            // That gives the flows other numbers, so what was learnt of them no longer holds.
            if direction == Direction::Forward
                && round < WARM_UPS
                && self.skip(profile, clashes, supervisor)?
            {
                self.paths.arrivals.iter_mut().for_each(Arrivals::clear);
            } else if self.is_interrupted || report.received.is_some_and(|it| it.lost == 0) {
                break;
            } else if round == WARM_UPS {
                supervisor.notify(Notice::WarmUpFailed);
            }
        }
        for (number, stream) in profile.streams.iter().enumerate() {
            if direction == Direction::Reverse && stream.goes(direction) {
                let forward = self.forward_traffic(stream)?;
                let answered = self.reverse_traffic(number, &forward)?.flows();
                if answered < forward.flows() {
                    supervisor.notify(Notice::AnswersOnly(stream.title(), answered));
                }
            }
        }
        Ok(())
    }
}
