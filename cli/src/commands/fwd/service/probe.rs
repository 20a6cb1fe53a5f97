//! A trace or a capture, from its request to its answer. The main thread goes on meanwhile.

use std::time::{Instant, SystemTime};

use ringport_engine::{
    CaptureSettings, CapturedFrame, Engine, ErrorKind, FramePoint, RuleUpdate, TraceRecord,
};

use super::super::settings::Settings;
use super::{Answer, Caller, select};
use crate::control::{Captured, Frames, Probe};
use crate::failure::{Failure, Result};
use crate::output;

#[derive(Clone, Copy)]
pub enum Kind {
    Trace,
    Capture,
}

pub struct Running {
    kind: Kind,
    deadline: Instant,
    caller: Caller,
    /// What a capture waits for before it sees all that it should.
    preparation: Option<RuleUpdate>,
}

fn packets(frames: Vec<CapturedFrame>, settings: &Settings) -> Answer {
    let packet = |CapturedFrame { time, bytes, port, point, .. }| {
        let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let (frames, reason) = match point {
            FramePoint::Sent => (Frames::Sent, None),
            FramePoint::Dropped(reason) => (Frames::Dropped, Some(reason.into())),
            _ => (Frames::Received, None),
        };
        Captured {
            nanoseconds: since_1970.as_nanos() as u64,
            bytes,
            port: settings.name(port),
            frames,
            reason,
        }
    };
    Answer::Packets(frames.into_iter().map(packet).collect())
}

fn arm(
    kind: Kind,
    engine: &mut Engine,
    ports: &[usize],
    probe: &Probe,
) -> Result<Option<RuleUpdate>> {
    let wants = |frames| probe.frames.iter().any(|&it| it == frames || it == Frames::All);
    let settings = CaptureSettings::default()
        .received(wants(Frames::Received) || probe.frames.is_empty())
        .sent(wants(Frames::Sent))
        .dropped(wants(Frames::Dropped))
        .filter(probe.filter.as_deref().map(str::parse).transpose()?);
    let started = match kind {
        Kind::Trace => engine.start_trace(ports, probe.packets).map(|()| None),
        Kind::Capture => engine.start_capture_with(ports, probe.packets, settings).map(Some),
    };
    started.map_err(|error| match error.kind() {
        ErrorKind::Busy => Failure::Run("fwd's own --trace is running; wait for it to end".into()),
        _ => error.into(),
    })
}

impl Running {
    /// `None` if the caller has been refused.
    pub(super) fn start(
        kind: Kind,
        engine: &mut Engine,
        settings: &Settings,
        probe: &Probe,
        caller: Caller,
    ) -> Option<Self> {
        let deadline = Instant::now() + probe.wait;
        match select(settings, probe.port.as_deref())
            .and_then(|ports| arm(kind, engine, &ports, probe))
        {
            Ok(preparation) => Some(Self { kind, deadline, caller, preparation }),
            Err(failure) => {
                caller.answer(Err(failure));
                None
            }
        }
    }

    /// Passes on what a capture has, and returns whether the probe is over.
    pub(super) fn advance(&mut self, engine: &mut Engine, settings: &Settings) -> bool {
        if let Some(outcome) = self.preparation.as_ref().and_then(RuleUpdate::outcome) {
            outcome
                .err()
                .into_iter()
                .for_each(|why| output::warn(format_args!("the capture misses some drops: {why}")));
            // Only now does the client replace its file.
            self.caller.send_part(packets(Vec::new(), settings));
            self.preparation = None;
        }
        let Ok(frames) = engine.take_captured() else { return true };
        if !frames.is_empty() {
            self.caller.send_part(packets(frames, settings));
        }
        !engine.is_inspecting()
            || self.caller.has_stopped_waiting()
            || Instant::now() >= self.deadline
    }

    pub(super) fn finish(self, engine: &mut Engine, settings: &Settings) {
        let line = |record: &TraceRecord| format!("{}: {record}", settings.name(record.port));
        let answer = match self.kind {
            Kind::Trace => {
                engine.finish_trace().map(|it| Answer::Lines(it.iter().map(line).collect()))
            }
            Kind::Capture => engine.finish_capture().map(|frames| packets(frames, settings)),
        };
        self.caller.answer(answer.map_err(Into::into));
    }
}
