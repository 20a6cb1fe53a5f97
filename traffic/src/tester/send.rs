//! Running streams: what each comes to on these ports, and the calls that send them.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use super::Tester;
use super::trial::{Findings, Leg, Purpose, Wait};
use crate::error::Result;
use crate::profile::Profile;
use crate::rate::Pace;
use crate::report::Report;
use crate::schedule::Load;
use crate::stream::{Direction, Stream};
use crate::supervisor::Supervisor;

impl Tester {
    /// Sends `stream` to its end or the supervisor's stop, and measures what comes back.
    ///
    /// After a failure, see [`take_partial_report`](Self::take_partial_report).
    pub fn run(&mut self, stream: &Stream, supervisor: &mut dyn Supervisor) -> Result<Report> {
        self.run_profile(&stream.clone().into(), supervisor)
    }

    /// The same for several streams at once.
    pub fn run_profile(
        &mut self,
        profile: &Profile,
        supervisor: &mut dyn Supervisor,
    ) -> Result<Report> {
        self.run_and_wait(profile, Wait::Full(self.settings.wait), supervisor)
    }

    pub(crate) fn run_and_wait(
        &mut self,
        profile: &Profile,
        wait: Wait,
        supervisor: &mut dyn Supervisor,
    ) -> Result<Report> {
        self.connect_profile(profile, supervisor)?;
        let mut legs = self.legs(profile)?;
        let card_pace = self.settings.paced_class.map(|_| legs[0].load.pace.take());
        let Findings { mut report, outcome, .. } =
            self.trial(&legs, Purpose::Test, wait, supervisor);
        self.paths.last_used = Some(Instant::now());
        for (leg, stream) in legs.iter().zip(&mut report.streams) {
            let warm_ups = self.paths.warm_ups.get_mut(leg.stream);
            stream.warm_up = warm_ups.map_or(0, |it| mem::take(&mut it[leg.direction as usize]));
            let totals = report.directions.iter_mut().filter(|it| it.direction == leg.direction);
            totals.for_each(|total| total.warm_up += stream.warm_up);
        }
        if let Some(asked) = card_pace {
            let parts =
                report.streams.iter_mut().chain(&mut report.directions).map(|it| &mut it.sent);
            parts.chain([&mut report.sent]).for_each(|sent| sent.compare_with(asked));
        }
        let has_end = |stream: &Stream| stream.count.is_some() || stream.duration.is_some();
        report.flaw = self.take_flaw(profile.streams.iter().all(has_end));
        self.conclude(report, outcome)
    }

    /// Once it is connected.
    pub(crate) fn legs(&self, profile: &Profile) -> Result<Vec<Leg>> {
        let mut legs = Vec::new();
        for (number, stream) in profile.streams.iter().enumerate() {
            let own = self.legs_of(number, stream);
            legs.extend(own.map_err(|error| error.in_stream(stream.name.as_deref()))?);
        }
        Ok(legs)
    }

    fn legs_of(&self, number: usize, stream: &Stream) -> Result<Vec<Leg>> {
        let forward = self.forward_traffic(stream)?;
        let load = stream.load(&forward.lengths, self.link_speed())?;
        let leg = |direction, traffic, load| Leg {
            stream: number,
            name: stream.title().into(),
            direction,
            traffic: Arc::new(traffic),
            load,
        };
        let mut legs = Vec::new();
        if stream.goes(Direction::Reverse) {
            let reverse = self.reverse_traffic(number, &forward)?;
            self.check_mtu(1, &reverse, &forward)?;
            // As many packets a second, though a tunnel may have changed their size.
            let growth = reverse.mean_wire_bits() / forward.mean_wire_bits();
            let pace =
                load.pace.map(|it| if let Pace::Bits(_) = it { it.times(growth) } else { it });
            legs.push(leg(Direction::Reverse, reverse, Load { pace, ..load }));
        }
        if stream.goes(Direction::Forward) {
            legs.insert(0, leg(Direction::Forward, forward, load));
        }
        Ok(legs)
    }

    /// Refuses a stream that is wrong or over the MTU, and returns how many flows it has here.
    pub fn check(&self, stream: &Stream) -> Result<u64> {
        self.check_profile(&stream.clone().into())
    }

    /// Waits for the links, finds the stream's gateway, and lets the device find the tester's ports.
    ///
    /// [`run`](Self::run) does this itself unless it has been done. If the supervisor says stop
    /// here, the next run sends nothing.
    pub fn connect(&mut self, stream: &Stream, supervisor: &mut dyn Supervisor) -> Result<()> {
        self.connect_profile(&stream.clone().into(), supervisor)
    }
}
