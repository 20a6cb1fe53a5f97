//! Looking into a run: traces, captures, and the state of the rings.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringport::{Direction, Filter, RxQueue, TxQueue};

use crate::datapath::capture::{CaptureBuffer, Selection};
use crate::datapath::stream::Stream;
use crate::engine::{Engine, Inspection, Unassigned};
use crate::error::{Error, ErrorKind, Result};
use crate::event::{CapturedFrame, EventKind, QueueDump, TraceRecord};
use crate::port::rules::RuleUpdate;
use crate::worker::handle::WorkerHandle;

/// Each queue sets room aside for every packet that is wanted.
const LONGEST_CAPTURE: usize = 1 << 20;

/// Which frames [`Engine::start_capture_with`] takes. By default, all that are received.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CaptureSettings {
    skips_received: bool,
    sent: bool,
    dropped: bool,
    filter: Option<Filter>,
}

impl CaptureSettings {
    /// Whether to take frames as they arrive.
    pub fn received(mut self, on: bool) -> Self {
        self.skips_received = !on;
        self
    }

    /// Whether to take frames as they leave.
    pub fn sent(mut self, on: bool) -> Self {
        self.sent = on;
        self
    }

    /// Whether to take the frames that a rule, a router or a send queue drops. Meanwhile the workers
    /// apply the rules that drop, in the ports' stead. What a stage drops, or a port loses before a
    /// worker has it, cannot be seen.
    pub fn dropped(mut self, on: bool) -> Self {
        self.dropped = on;
        self
    }

    /// Takes only the frames that match. It may test the engine's sets.
    pub fn filter(mut self, filter: impl Into<Option<Filter>>) -> Self {
        self.filter = filter.into();
        self
    }
}

impl Engine {
    /// Starts to trace the next `packets` packets, up to 65,536, that `ports` receive. One trace or
    /// capture runs at a time, and a port that fails ends it with what it has.
    pub fn start_trace(&mut self, ports: &[usize], packets: usize) -> Result<()> {
        self.check_inspection(ports, self.is_tracing)?;
        let ports = ports.into();
        let started = self.on_streams(&ports, move |stream| stream.rx.start_trace(packets))?;
        started.into_iter().collect::<ringport::Result<()>>()?;
        self.inspection = Some(Inspection { ports, packets, ..Inspection::default() });
        Ok(())
    }

    /// Ends the trace. It takes from the queues in turn, so that a busy one does not hide the others.
    pub fn finish_trace(&mut self) -> Result<Vec<TraceRecord>> {
        let Inspection { mut records, packets, .. } = self.finish_inspection(false)?;
        records.sort_by_key(|record| record.number);
        records.truncate(packets);
        Ok(records)
    }

    /// Starts to copy the next `packets` frames, up to 1,048,576, that `ports` receive. A queue has
    /// room for 16 MiB between two calls of [`take_captured`](Self::take_captured); when that is full
    /// the capture ends, so that it has no gap.
    pub fn start_capture(&mut self, ports: &[usize], packets: usize) -> Result<()> {
        self.start_capture_with(ports, packets, CaptureSettings::default()).map(drop)
    }

    /// Does the same for the frames that `settings` choose. Those that the ports' own rules drop are
    /// seen only once the returned change has ended.
    pub fn start_capture_with(
        &mut self,
        ports: &[usize],
        packets: usize,
        settings: CaptureSettings,
    ) -> Result<RuleUpdate> {
        self.check_inspection(ports, false)?;
        if packets > LONGEST_CAPTURE {
            let remedy = format!("ask for up to {LONGEST_CAPTURE}");
            return Err(Error::config(format!("a capture cannot take {packets} packets"), remedy));
        }
        let CaptureSettings { skips_received, sent, dropped, filter } = settings;
        filter.iter().try_for_each(|filter| self.scope.check_filter(filter))?;
        let selection = Arc::new(Selection {
            ports: ports.iter().fold(0, |all, port| all | 1 << port),
            received: !skips_received,
            sent,
            dropped,
            filter: filter.map(|filter| (filter, self.scope.sets.clone())),
            packets,
            wanted: packets.into(),
        });
        let mut ports: Arc<[usize]> = ports.into();
        if selection.needs_switch() {
            self.switch()?;
            ports = (0..self.ports.len()).collect();
        }
        let shared = selection.clone();
        self.on_streams(&ports, move |it| it.tally.capture = Some(CaptureBuffer::new(&shared)))?;
        self.inspection = Some(Inspection {
            ports,
            packets,
            selection: Some(selection),
            ..Inspection::default()
        });
        Ok(self.divide_rules_anew(dropped))
    }

    fn divide_rules_anew(&mut self, is_needed: bool) -> RuleUpdate {
        if is_needed {
            self.request_change(Vec::new(), None)
        } else {
            RuleUpdate(Arc::new(Ok(()).into()))
        }
    }

    /// The frames that the capture has copied since the last call, in order of time.
    pub fn take_captured(&mut self) -> Result<Vec<CapturedFrame>> {
        let capture = self.inspection.as_ref().filter(|it| it.selection.is_some());
        let Some(Inspection { ports, .. }) = capture else { return Ok(Vec::new()) };
        self.collect_frames(ports, |stream| stream.tally.capture.as_mut()?.take_filled())
    }

    /// Ends the capture, and returns the frames that have not been taken.
    pub fn finish_capture(&mut self) -> Result<Vec<CapturedFrame>> {
        let Inspection { frames, selection, .. } = self.finish_inspection(true)?;
        self.divide_rules_anew(selection.is_some_and(|selection| selection.dropped));
        Ok(frames)
    }

    /// Whether a trace or a capture runs and wants more packets.
    pub fn is_inspecting(&self) -> bool {
        match self.inspection.as_ref().filter(|it| !it.ports.is_empty()) {
            Some(Inspection { selection: Some(selection), .. }) => {
                selection.wanted.load(Relaxed) > 0
            }
            Some(&Inspection { ref ports, packets, .. }) => self
                .on_streams(ports, move |stream| {
                    packets.saturating_sub(stream.rx.trace_remaining())
                })
                .is_ok_and(|counts| counts.iter().sum::<usize>() < packets),
            None => false,
        }
    }

    /// The rings of the open queues of `ports`, or of those with the index `queue`, in order.
    pub fn dump_queues(&self, ports: &[usize], queue: Option<usize>) -> Result<Vec<QueueDump>> {
        self.check_request(ports.iter().copied())?;
        let ports: Arc<[usize]> = ports.into();
        let wanted = move |port, index| ports.contains(&port) && queue.is_none_or(|q| q == index);
        let mut dumps = Vec::new();
        for worker in &self.workers {
            let wanted = wanted.clone();
            dumps.extend(worker.ask(move |worker| {
                let rx =
                    worker.streams.streams.iter().filter(|it| wanted(it.from(), it.rx.index()));
                let tx = worker.streams.senders.iter().map(|it| (it.port, &it.tx));
                let tx = tx.filter(|(port, tx)| wanted(*port, tx.index()));
                let rx = rx.map(|stream| QueueDump::of_rx(stream.from(), &stream.rx));
                rx.chain(tx.map(|(port, tx)| QueueDump::of_tx(port, tx))).collect::<Vec<_>>()
            })?);
        }
        for (port, state) in self.ports.iter().enumerate() {
            dumps.extend(dump(port, &state.unassigned).filter(|dump| wanted(port, dump.queue)));
        }
        dumps.sort_by_key(|dump| (dump.port, dump.direction == Direction::Tx, dump.queue));
        // Workers may share a send queue.
        dumps.dedup_by_key(|dump| (dump.port, dump.direction, dump.queue));
        Ok(dumps)
    }

    fn check_inspection(&self, ports: &[usize], is_busy: bool) -> Result<()> {
        if is_busy || self.inspection.is_some() {
            let error = Error::new(ErrorKind::Busy, "a trace or capture is running");
            return Err(error.with_remedy("wait for it to end"));
        }
        self.check_request(ports.iter().copied())
    }

    /// Has the workers visit each stream that receives from `ports`.
    fn on_streams<T: Send + 'static>(
        &self,
        ports: &Arc<[usize]>,
        visit: impl Fn(&mut Stream) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        let mut results = Vec::new();
        for worker in self.workers.iter().filter(|_| !ports.is_empty()) {
            let (ports, visit) = (ports.clone(), visit.clone());
            results.extend(worker.ask(move |worker| {
                let streams = worker.all_streams().filter(|stream| ports.contains(&stream.from()));
                let results: Vec<T> = streams.map(visit).collect();
                worker.streams.choose_loop();
                results
            })?);
        }
        Ok(results)
    }

    fn collect_frames(
        &self,
        ports: &Arc<[usize]>,
        take: impl Fn(&mut Stream) -> Option<Box<CaptureBuffer>> + Clone + Send + 'static,
    ) -> Result<Vec<CapturedFrame>> {
        let buffers = self.on_streams(ports, take)?;
        let mut frames: Vec<_> = buffers.iter().flatten().flat_map(|it| it.frames()).collect();
        frames.sort_by_key(|frame| frame.time);
        Ok(frames)
    }

    /// Has the workers hand in what a trace or capture has so far. Call it before queues leave them.
    pub(super) fn collect_inspection(&mut self) -> Result<()> {
        let Some(mut inspection) = self.inspection.take() else { return Ok(()) };
        let ports = std::mem::take(&mut inspection.ports);
        if inspection.selection.is_some() {
            inspection
                .frames
                .extend(self.collect_frames(&ports, |stream| stream.tally.capture.take())?);
        } else {
            let traces = self.on_streams(&ports, |it| TraceRecord::take(it.from(), &mut it.rx))?;
            inspection.records.extend(traces.into_iter().flatten());
        }
        self.inspection = Some(inspection);
        Ok(())
    }

    fn finish_inspection(&mut self, is_capture: bool) -> Result<Inspection> {
        if self.inspection.as_ref().is_none_or(|it| it.selection.is_some() != is_capture) {
            return Ok(Inspection::default());
        }
        self.collect_inspection()?;
        Ok(self.inspection.take().unwrap_or_default())
    }

    pub(super) fn start_first_traces(&mut self, port: usize) -> Result<()> {
        if let Some(packets) = self.settings.trace {
            self.ports[port].unassigned.rx.iter_mut().try_for_each(|rx| rx.start_trace(packets))?;
            self.is_tracing = true;
        }
        Ok(())
    }

    /// A trace slows its queue until it is taken away, so take each as soon as it is complete.
    pub(super) fn report_first_traces(&mut self) -> Result<()> {
        if !self.is_tracing || self.workers.iter().any(WorkerHandle::is_late) {
            return Ok(());
        }
        // The queues of a pair that is stopped keep their traces for later.
        let mut stopped = self.ports.iter().flat_map(|port| &port.unassigned.rx);
        self.is_tracing = stopped.any(|rx| rx.trace_remaining() > 0)
            || self.ports.iter().any(|port| port.recovery.is_flushing());
        for number in 0..self.workers.len() {
            let (traces, goes_on) = self.workers[number].ask(|worker| {
                let done = worker.all_streams().filter(|stream| stream.rx.trace_remaining() == 0);
                let traces: Vec<_> =
                    done.map(|it| TraceRecord::take(it.from(), &mut it.rx)).collect();
                (traces, worker.all_streams().any(|stream| stream.rx.trace_remaining() > 0))
            })?;
            self.is_tracing |= goes_on;
            self.report_traces(traces.into_iter().flatten());
        }
        Ok(())
    }

    fn report_traces(&mut self, records: impl Iterator<Item = TraceRecord>) {
        records.for_each(|record| self.emit(record.port, EventKind::Traced(record.into())));
    }

    /// Takes a port's queues, after reporting any unfinished trace and, if asked, their rings.
    pub(super) fn retire_queues(&mut self, port: usize) -> Unassigned {
        let mut queues = std::mem::take(&mut self.ports[port].unassigned);
        queues.rx.sort_by_key(RxQueue::index);
        queues.tx.sort_by_key(TxQueue::index);
        self.report_traces(queues.rx.iter_mut().flat_map(|rx| TraceRecord::take(port, rx)));
        if self.settings.dump_rings {
            dump(port, &queues).for_each(|dump| self.emit(port, EventKind::Dump(dump)));
        }
        queues
    }
}

fn dump(port: usize, queues: &Unassigned) -> impl Iterator<Item = QueueDump> {
    let rx = queues.rx.iter().map(move |rx| QueueDump::of_rx(port, rx));
    rx.chain(queues.tx.iter().map(move |tx| QueueDump::of_tx(port, tx)))
}
