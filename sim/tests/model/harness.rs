//! The harness fails a test when it should.

use crate::rig::*;
use ringport_sim::{Flow, Rule, Sim};
use std::time::{Duration, Instant};

#[test]
#[should_panic(
    expected = "run 1 of harness::a_panic_in_a_later_run_fails_the_test [] failed in the child"
)]
fn a_panic_in_a_later_run_fails_the_test() {
    for run in 0..2 {
        Sim::new().run(|_| {
            let _rig = Rig::open(0);
            assert_eq!(run, 0);
        });
    }
}

#[test]
#[should_panic(expected = "violation of `leak`")]
fn a_leak_fails_the_test() {
    leaky().run(|_| std::mem::forget(Rig::open(0)));
}

#[test]
#[should_panic(expected = "there was no violation of `lkey`")]
fn an_expected_violation_must_happen() {
    Sim::new().expect_violation(Rule::Lkey).run(|_| drop(Rig::open(0)));
}

#[test]
#[should_panic(expected = "did not end within")]
fn a_run_has_a_deadline() {
    Sim::new()
        .timeout(Duration::from_millis(200))
        .run(|_| std::thread::sleep(Duration::from_secs(60)));
}

#[test]
fn the_card_works_alone_only_while_it_is_asked_to() {
    Sim::new().run(|model| {
        let rig = Rig::open(0);
        let sender = rig.sender();
        assert_eq!(
            format!("{:?}", model.objects()),
            r#"{"context": 1, "cq": 1, "mr": 1, "pd": 1, "qp": 1}"#
        );
        for _ in 0..3 {
            sender.post(rig.holding(&Flow::new().frame(0, 60)), SIGNALED);
            std::thread::sleep(Duration::from_millis(20));
            assert!(poll(sender.cq).is_empty());
            model.while_running(|| wait_until(|| !poll(sender.cq).is_empty()));
        }
        drop(rig);
        assert!(model.objects().is_empty());
    });
}

/// For runs that leak on purpose, which a sanitizer would report before the model can.
pub fn leaky() -> Sim {
    Sim::new().env("LSAN_OPTIONS", "detect_leaks=0")
}

#[track_caller]
pub fn wait_until(mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < Duration::from_secs(120), "waited in vain");
        std::thread::sleep(Duration::from_micros(200));
    }
}

#[test]
fn a_missing_prerequisite_skips_except_in_ci() {
    let absent = || ringport_sim::require_program("no-such-program");
    Sim::new()
        .env("CI", "false")
        .run(|_| assert!(!absent() && ringport_sim::require_program("sh")));
    Sim::new().env("CI", "true").run(|_| assert!(std::panic::catch_unwind(absent).is_err()));
}
