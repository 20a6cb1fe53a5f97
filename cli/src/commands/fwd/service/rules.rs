//! Changing the rules of running ports: on all that are meant, or on none.

use ringport::{Port, Rule};

use super::super::{Forwarder, Settings};
use super::{Answer, select};
use crate::control::PortRules;
use crate::failure::{Failure, Result};

/// The rules that each port has beside those of the flags and the file. Call it before any change.
pub(super) fn of_specs(forwarder: &Forwarder) -> Vec<Vec<Rule>> {
    let of_spec = |number: usize| {
        let mut rules = forwarder.session.ports[number].port().map(Port::rules).unwrap_or_default();
        rules.truncate(rules.len().saturating_sub(forwarder.settings.rules_of(number).len()));
        rules
    };
    (0..forwarder.session.ports.len()).map(of_spec).collect()
}

fn open_ports<'a>(
    forwarder: &'a Forwarder,
    wanted: Option<&str>,
) -> Result<Vec<(usize, &'a Port)>> {
    let open = |number: usize| match forwarder.session.ports[number].port() {
        Some(port) => Ok((number, port)),
        None => Err(Failure::Run(format!(
            "{}: the device is removed; try again when it is back",
            forwarder.settings.name(number)
        ))),
    };
    select(forwarder.settings, wanted)?.into_iter().map(open).collect()
}

/// Returns the names of the ports that were changed.
fn change(
    forwarder: &Forwarder,
    wanted: Option<&str>,
    change: impl Fn(usize, &Port) -> ringport::Result<()>,
) -> Result<String> {
    let ports = open_ports(forwarder, wanted)?;
    let mut changed: Vec<(&Port, Vec<Rule>)> = Vec::new();
    for (turn, &(number, port)) in ports.iter().enumerate() {
        // The last port undoes a failed change by itself.
        let old = (turn + 1 < ports.len()).then(|| (port, port.rules()));
        if let Err(error) = change(number, port) {
            let undo = changed.into_iter().filter_map(|(port, old)| port.set_rules(old).err());
            return Err(undo.fold(error.into(), |first, second| {
                Failure::Run(format!("{first}. Another port keeps the new rules: {second}"))
            }));
        }
        changed.extend(old);
    }
    let names: Vec<_> = ports.iter().map(|&(port, _)| forwarder.settings.name(port)).collect();
    Ok(names.join(", "))
}

pub(super) fn add(forwarder: &Forwarder, port: Option<&str>, rule: &Rule) -> Result<Answer> {
    let names = change(forwarder, port, |_, port| port.add_rule(rule.clone()))?;
    Ok(Answer::Lines(vec![format!("added to {names}: {rule}")]))
}

pub(super) fn remove(forwarder: &Forwarder, port: Option<&str>, rule: &Rule) -> Result<Answer> {
    let names = change(forwarder, port, |_, port| port.remove_rule(rule))?;
    Ok(Answer::Lines(vec![format!("removed from {names}: {rule}")]))
}

pub(super) fn list(forwarder: &Forwarder, port: Option<&str>) -> Result<Answer> {
    let ports = open_ports(forwarder, port)?.into_iter().map(|(number, port)| PortRules {
        name: forwarder.settings.name(number),
        rules: port.rules().iter().map(Rule::to_string).collect(),
    });
    Ok(Answer::Rules(ports.collect()))
}

/// Puts the rules of `new` in force, and returns a line that says so.
pub(super) fn reload(forwarder: &Forwarder, new: &Settings, kept: &[Vec<Rule>]) -> Result<String> {
    let old = forwarder.settings;
    // Rules name queues, and belong to ports, so they mean something else once those differ.
    let layout = |settings: &Settings| {
        let entries =
            settings.entries.iter().map(|e| (e.name.clone(), e.queues, e.classes.clone()));
        (settings.ports.clone(), settings.queues, entries.collect::<Vec<_>>())
    };
    if layout(old) != layout(new) {
        let cause = "the file's ports, pairs, queues or classes have changed";
        return Err(Failure::usage(cause, "restart the forwarder to apply that"));
    }
    let names = change(forwarder, None, |number, port| {
        port.set_rules(kept[number].iter().cloned().chain(new.rules_of(number)))
    })?;
    let keys = old.at_start().into_iter().zip(new.at_start());
    let mut later: Vec<&str> = keys.filter(|(old, new)| old != new).map(|(old, _)| old.0).collect();
    later.extend((old.next_hop != new.next_hop).then_some("next-hop"));
    Ok(match later.is_empty() {
        true => format!("reloaded the rules of {names}"),
        false => format!("reloaded the rules of {names}; restart to apply {}", later.join(", ")),
    })
}
