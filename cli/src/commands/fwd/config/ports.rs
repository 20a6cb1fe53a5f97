//! The file's ports, with their pairs, classes and rules.

use ringport::{Class, MacAddr, Rule};
use toml::Spanned;

use super::schema::{self, File};
use super::variables;
use crate::commands::fwd::settings::{MOST_PORTS, MacMode, PortEntry, Settings};
use crate::document::{Document, Text};
use crate::failure::Result;
use crate::ports::default_name;
use crate::spelling::{normal, suggest};
use crate::units::{QUEUES, count_in};

const LONGEST_NAME: usize = 32;

pub fn read(document: &Document, file: &File, settings: &mut Settings) -> Result<()> {
    let mut names: Vec<String> = Vec::new();
    for (number, table) in file.port.iter().take(MOST_PORTS).enumerate() {
        let given = &table.get_ref().name;
        let name = document.optional(given, parse_name)?.unwrap_or(default_name(number));
        if names.contains(&name) {
            let problem = format!("two ports are named `{name}`; give each its own name");
            return Err(document
                .blame_offset(given.as_ref().map_or(table.span(), Text::span).start, problem));
        }
        names.push(name);
    }
    let cannot_pair = || {
        let remedy = format!(
            "give one [[port]], or an even number up to {MOST_PORTS}, or name the last in a rule"
        );
        let last = file.port.last().map_or(0, |table| table.span().start);
        document.blame_offset(last, format!("{} ports cannot be paired; {remedy}", file.port.len()))
    };
    if !(1..=MOST_PORTS).contains(&file.port.len()) {
        return Err(cannot_pair());
    }
    let order = pair_up(document, file, &names)?;
    settings.pairs = file.pairs.as_ref().map(|pairs| pairs.get_ref().len());
    let entry = |&number: &usize| PortEntry { name: names[number].clone(), ..PortEntry::default() };
    settings.entries = order.iter().map(entry).collect();
    settings.rules = parse_rules(document, &file.rules, settings)?;
    for &number in &order {
        read_port(document, &file.port[number], &file.rules, settings)?;
    }
    match (settings.idle_port(), &file.pairs) {
        (None, _) => Ok(()),
        (Some(_), None) => Err(cannot_pair()),
        (Some(port), Some(pairs)) => {
            let name = settings.name(port);
            Err(document.blame(
                pairs,
                format!("`{name}` is in no pair; add it to `pairs`, or name it in a rule"),
            ))
        }
    }
}

fn parse_name(text: &str) -> std::result::Result<String, String> {
    let name = normal(text);
    let fits = (1..=LONGEST_NAME).contains(&name.chars().count());
    match fits && !name.contains(char::is_control) {
        true => Ok(name),
        false => Err(format!("use 1 to {LONGEST_NAME} printable characters")),
    }
}

fn parse_rules(document: &Document, rules: &[Text], settings: &Settings) -> Result<Vec<Rule>> {
    let parse = |text: &str| {
        let rule = text.parse::<Rule>().map_err(|error| error.to_string())?;
        settings.check_names(&rule).map(|()| rule)
    };
    rules.iter().map(|rule| document.value(rule, parse)).collect()
}

/// The ports' numbers in the order in which neighbours are peers. Those in no pair come last.
fn pair_up(document: &Document, file: &File, names: &[String]) -> Result<Vec<usize>> {
    let Some(pairs) = &file.pairs else { return Ok((0..names.len()).collect()) };
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let mut order = Vec::new();
    for pair in pairs.get_ref() {
        if pair.get_ref().len() != 2 {
            let problem = "a pair has two names; write pairs = [[\"wan\", \"lan\"]]";
            return Err(document.blame(pair, problem));
        }
        for end in pair.get_ref() {
            let find = |name: &str| match names.iter().position(|&n| n == normal(name)) {
                Some(port) if !order.contains(&port) => Ok(port),
                Some(_) => Err(format!("`{name}` is paired twice; give each port one peer")),
                None => Err(format!("no port is named `{name}`; {}", suggest(name, &names))),
            };
            order.push(document.value(end, find)?);
        }
    }
    let unpaired = Vec::from_iter((0..names.len()).filter(|port| !order.contains(port)));
    Ok([order, unpaired].concat())
}

/// Adds a port part by part, so that the driver's refusal is laid on the line that caused it.
fn read_port(
    document: &Document,
    table: &Spanned<schema::Port>,
    shared: &[Text],
    settings: &mut Settings,
) -> Result<()> {
    let (port, keys) = (settings.ports.len(), table.get_ref());
    let missing = |key, example| {
        document.blame(table, format!("port has no `{key}`; add a line like {key} = \"{example}\""))
    };
    let spec = keys.spec.as_ref().ok_or_else(|| missing("spec", "rdma:enp1s0f0"))?;
    settings.ports.push(document.value(spec, variables::expand)?);
    settings.entries[port].queues = document.optional(&keys.queues, count_in(QUEUES))?;
    settings.builder(port).outline().map_err(|error| document.blame(spec, error))?;
    for class in &keys.class {
        let (text, blame) = (class_text(document, class)?, |error| document.blame(class, error));
        settings.entries[port].classes.push(text.parse().map_err(blame)?);
        settings.entries[port].class_texts.push(text);
        settings.builder(port).outline().map_err(blame)?;
    }

    settings.entries[port].rules = parse_rules(document, &keys.rules, settings)?;
    let rules = settings.rules_of(port);
    let builder = settings.builder(port);
    let check = |count: usize| builder.clone().rules(rules[..count].iter().cloned()).outline();
    let outline = check(rules.len()).map_err(|error| {
        let counts: Vec<usize> = (1..rules.len()).collect();
        let good = counts.partition_point(|&count| check(count).is_ok());
        let shared = shared.iter().zip(&settings.rules).filter(|it| settings.shares(port, it.1));
        let culprit = keys.rules.iter().chain(shared.map(|it| it.0)).nth(good).unwrap_or(spec);
        document.blame(culprit, check(good + 1).err().unwrap_or(error))
    })?;
    settings.outlines.push(outline);

    if settings.mac == MacMode::Rewrite {
        let hop = document.optional(&keys.next_hop, str::parse::<MacAddr>)?;
        settings.next_hop.push(hop.ok_or_else(|| missing("next-hop", "02:00:5e:10:00:01"))?);
    } else if let Some(hop) = &keys.next_hop {
        let problem = "`next-hop` would have no effect; add mac = \"rewrite\" at the top";
        return Err(document.blame(hop, problem));
    }
    Ok(())
}

/// A class as a spec would have it.
fn class_text(document: &Document, table: &Spanned<schema::Class>) -> Result<String> {
    let schema::Class { name, dscp, pcp, queues, rate } = table.get_ref();
    if name.is_none() {
        return Err(document.blame(table, "class has no `name`; add a line like name = \"voice\""));
    }
    let joined = |list: &Spanned<Vec<String>>| Text::new(list.span(), list.get_ref().join("+"));
    let [dscp, pcp] = &[dscp, pcp].map(|list| list.as_ref().map(joined));
    let keys = [("name", name), ("dscp", dscp), ("pcp", pcp), ("queues", queues), ("rate", rate)];
    let mut parts = Vec::new();
    for (key, value) in keys.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?))) {
        if value.get_ref().contains(':') {
            return Err(document.blame(value, format!("`{key}` cannot hold a colon; leave it out")));
        }
        let part = if key == "name" { value.to_string() } else { format!("{key}={value}") };
        // Each key is tried alone in a class that is otherwise sound, to find the line at fault.
        let trial = if key == "name" { format!("{part}:pcp=0") } else { format!("a:pcp=0:{part}") };
        trial.parse::<Class>().map(drop).map_err(|error| document.blame(value, error))?;
        parts.push(part);
    }
    Ok(parts.join(":"))
}
