//! `ctl rules`.

use std::sync::Arc;

use ringport::Rule;
use ringport_engine::{Engine, RuleChange};
use serde::{Serialize, Serializer};

use super::super::settings::Settings;
use super::changes::Prepared;
use super::{Answer, select};
use crate::failure::{Failure, Result};
use crate::report::RuleReports;

/// Reads as a `control::PortRules`. The client's thread makes the text, since there can be much.
#[derive(Serialize)]
pub(super) struct Listing {
    name: String,
    #[serde(serialize_with = "as_text")]
    rules: Arc<[Rule]>,
    hits: RuleReports,
}

fn as_text<S: Serializer>(rules: &[Rule], out: S) -> std::result::Result<S::Ok, S::Error> {
    out.collect_seq(rules.iter().map(Rule::to_string))
}

pub(super) fn list(engine: &mut Engine, settings: &Settings, port: Option<&str>) -> Result<Answer> {
    engine.refresh()?;
    let listing = |port: usize| Listing {
        name: settings.name(port),
        rules: engine.rules(port),
        hits: RuleReports::of(engine, port),
    };
    Ok(Answer::Rules(select(settings, port)?.into_iter().map(listing).collect()))
}

/// With a `position`, counted from 1, it goes there and not last.
pub(super) fn add(
    settings: &Settings,
    port: Option<&str>,
    rule: &Rule,
    position: Option<usize>,
) -> Result<Prepared> {
    let (change, place) = match position {
        Some(at) => {
            (RuleChange::Insert(at.saturating_sub(1), rule.clone()), format!(" at position {at}"))
        }
        None => (RuleChange::Add(rule.clone()), String::new()),
    };
    prepare(settings, port, rule, &change, |names| format!("added to {names}{place}: {rule}"))
}

pub(super) fn remove(settings: &Settings, port: Option<&str>, rule: &Rule) -> Result<Prepared> {
    let report = |names| format!("removed from {names}: {rule}");
    prepare(settings, port, rule, &RuleChange::Remove(rule.clone()), report)
}

fn prepare(
    settings: &Settings,
    wanted: Option<&str>,
    rule: &Rule,
    change: &RuleChange,
    report: impl FnOnce(String) -> String,
) -> Result<Prepared> {
    let mut ports = select(settings, wanted)?;
    ports.retain(|&port| wanted.is_some() || settings.shares(port, rule));
    if ports.is_empty() {
        return Err(Failure::usage("the rule sends to every port", "say whose it is with --port"));
    }
    let names: Vec<String> = ports.iter().map(|&port| settings.name(port)).collect();
    let parts = ports.into_iter().map(|port| (port, change.clone())).collect();
    Ok(Prepared { parts, sets: None, report: report(names.join(", ")) })
}
