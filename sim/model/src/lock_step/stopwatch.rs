//! Times the program between two doorbells, without the trap.
//!
//! A trap takes longer than a burst. So after each doorbell the store is left to fault twice more:
//! once to warm the kernel's path again, and once to learn what a trap with nothing in it costs.

use std::cell::Cell;

/// Packets in a lap: enough to take in the work that programs do only now and then.
const LAP: u64 = 256;

/// What a thread's next fault is.
#[derive(Clone, Copy)]
enum Next {
    /// A doorbell, after a trap of this cost if there was one before.
    Doorbell(Option<u64>),
    /// The same store again, and where the program goes on after it.
    Warming(u64),
    Empty(u64),
}

thread_local! {
    static NEXT: Cell<Next> = const { Cell::new(Next::Doorbell(None)) };
    /// When the last trap ended.
    static LEFT: Cell<u64> = const { Cell::new(0) };
}

pub enum Trap {
    /// With the cycles that the program ran for. Noise can make them negative.
    Doorbell(i64),
    /// The store is to fault once more.
    Repeat,
    /// The program goes on at this address.
    Resume(u64),
}

/// Says what a trap that began at the time `now` is.
pub fn enter(now: u64) -> Trap {
    let passed = now.wrapping_sub(LEFT.get());
    match NEXT.get() {
        Next::Doorbell(cost) => {
            Trap::Doorbell(cost.map_or(0, |cost| passed.wrapping_sub(cost) as i64))
        }
        Next::Warming(resume) => {
            NEXT.set(Next::Empty(resume));
            Trap::Repeat
        }
        Next::Empty(resume) => {
            NEXT.set(Next::Doorbell(Some(passed)));
            Trap::Resume(resume)
        }
    }
}

/// Notes that the doorbell's store will fault again, before the program goes on at `resume`.
pub fn calibrate(resume: u64) {
    NEXT.set(Next::Warming(resume));
}

pub fn leave(now: u64) {
    LEFT.set(now);
}

/// The window's laps. Their median leaves out those that an interrupt or another task spoiled.
#[derive(Default)]
pub struct Laps {
    cycles: i64,
    /// Packets sent when this lap began.
    start: u64,
    cycles_a_packet: Vec<f64>,
}

impl Laps {
    pub fn add(&mut self, cycles: i64) {
        self.cycles = self.cycles.saturating_add(cycles);
    }

    /// Ends the lap if it is long enough, given the packets sent in the window so far.
    pub fn sent(&mut self, packets: u64) {
        if packets - self.start >= LAP {
            self.cycles_a_packet.push(self.cycles as f64 / (packets - self.start) as f64);
            (self.cycles, self.start) = (0, packets);
        }
    }

    /// The cycles that `packets` take at the pace of the median lap.
    pub fn total(&mut self, packets: u64) -> Option<u64> {
        self.cycles_a_packet.sort_by(f64::total_cmp);
        let median = self.cycles_a_packet.get(self.cycles_a_packet.len() / 2)?;
        Some((median * packets as f64) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_of_an_empty_trap_is_taken_off() {
        assert!(matches!(enter(1_000), Trap::Doorbell(0)));
        calibrate(0x42);
        leave(9_000);
        assert!(matches!(enter(9_700), Trap::Repeat));
        leave(9_710);
        assert!(matches!(enter(10_210), Trap::Resume(0x42)));
        leave(10_220);
        assert!(matches!(enter(10_220 + 500 + 77), Trap::Doorbell(77)));
    }

    #[test]
    fn a_spoiled_lap_does_not_count() {
        let mut laps = Laps::default();
        assert_eq!(laps.total(10), None);
        for (half, cycles) in (1..).zip([100, 412, 9_000_000, 0, 256, 256]) {
            laps.add(cycles);
            laps.sent(half * LAP / 2);
        }
        assert_eq!(laps.total(1_000), Some(2_000));
    }
}
