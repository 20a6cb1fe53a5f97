//! What users type, as the programs' help and refusals name it.

use std::fs;
use std::process::Command;

use crate::listing::Surface;
use crate::{outcome, ringport};

/// No program knows it, so each answers with the words that it does know.
const UNKNOWN: &str = "zzzzzz";
const KINDS: [&str; 6] = ["rdma:a", "xdp:a", "packet:a", "memif:a", "pcap:in=a,out=b", "null:"];

pub fn gather(surface: &mut Surface) {
    command(surface, &[]);
    ports(surface);
    rules(surface);
    config_keys().into_iter().for_each(|key| surface.add(format!("config {key}")));
    launcher(surface);
}

/// The list that follows `lead`, up to `end`.
fn list_after(text: &str, lead: &str, end: char) -> Vec<String> {
    let Some((_, rest)) = text.rsplit_once(lead) else { return Vec::new() };
    rest.split([end, '\n']).next().unwrap().split(", ").map(|word| word.trim().into()).collect()
}

/// The entries of a help text, each on one line and with its section's heading.
fn entries(help: &str) -> Vec<(&str, String)> {
    let (mut heading, mut entries) = ("", Vec::<(&str, String)>::new());
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        match (line.len() - line.trim_start().len(), entries.last_mut()) {
            (0, _) => heading = line,
            (7.., Some((_, entry))) => *entry += &format!(" {}", line.trim()),
            _ => entries.push((heading, line.trim().into())),
        }
    }
    entries
}

fn command(surface: &mut Surface, path: &[&str]) {
    let name = [&["command ringport"], path].concat().join(" ");
    surface.add(name.clone());
    let (help, mut position) = (ringport(&[path, &["-h"]].concat()).1, 0);
    for (heading, entry) in entries(&help) {
        let mut words = entry.split_whitespace().skip_while(|word| word.ends_with(','));
        let (first, second) = (words.next().unwrap(), words.next().unwrap_or_default());
        match heading {
            "Commands:" if first == "help" => {}
            "Commands:" => command(surface, &[path, &[first]].concat()),
            "Arguments:" => {
                position += 1;
                let need = if first.starts_with('<') { "required" } else { "optional" };
                let repeats = if first.ends_with("...") { ", repeated" } else { "" };
                surface.add(format!("{name}: argument {position} is {need}{repeats}"));
            }
            _ if first == "--help" => {}
            _ => {
                let value = if second.starts_with('<') { " VALUE" } else { "" };
                let aliases = ["[alias: ", "[aliases: "].map(|lead| list_after(&entry, lead, ']'));
                for flag in aliases.concat().iter().map(String::as_str).chain([first]) {
                    surface.add(format!("{name}: {flag}{value}"));
                }
                for choice in list_after(&entry, "[possible values: ", ']') {
                    surface.add(format!("{name}: {first} takes {choice}"));
                }
                // A default that is told in words is not a value.
                match &list_after(&entry, "[default: ", ']')[..] {
                    [default] if !default.contains(' ') => {
                        surface.add(format!("{name}: {first} is by default {default}"));
                    }
                    _ => {}
                }
            }
        }
    }
}

fn choices(arguments: &[&str]) -> Vec<String> {
    list_after(&ringport(&[&["fwd", "--check"], arguments].concat()).2, "choose from ", ';')
}

fn ports(surface: &mut Surface) {
    for kind in choices(&[&format!("{UNKNOWN}:")]) {
        let spec = KINDS.iter().find(|spec| spec.starts_with(&format!("{kind}:")));
        let spec = spec.unwrap_or_else(|| panic!("add a spec of the kind {kind} to KINDS"));
        for key in choices(&[&format!("{spec},{UNKNOWN}=1")]) {
            // Every kind shares the keys of a null port, whose values are listed once.
            let is_shared = ["receive", "prefer", "require", "rule", "class"].contains(&&*key);
            surface.add(format!("port {kind}: {key}"));
            if kind == "null" || !is_shared {
                let values = choices(&[&format!("{spec},{key}={UNKNOWN}")]);
                let owner = if is_shared { "*" } else { &kind };
                for value in values.iter().filter(|_| key != "rule") {
                    surface.add(format!("port {owner}: {key} takes {value}"));
                }
            }
        }
    }
    for key in choices(&[&format!("null:,class=a:{UNKNOWN}=1")]) {
        surface.add(format!("port *: class has {key}"));
    }
}

fn rules(surface: &mut Surface) {
    for (place, before) in [("test", ""), ("ether", "ether"), ("src", "src"), ("action", "any =>")]
    {
        for word in choices(&["null:", "--rule", &format!("{before} {UNKNOWN} => drop")]) {
            surface.add(format!("rule {place}: {word}"));
        }
    }
}

/// Such as `burst` and `port.class.dscp`.
pub fn config_keys() -> Vec<String> {
    let tables = [
        ("", ""),
        ("pool.", "[pool]"),
        ("route.", "[route]"),
        ("port.", "[[port]]"),
        ("port.class.", "[[port]]\nspec = 'rdma:a'\n[[port.class]]"),
    ];
    let keys = tables.map(|(prefix, table)| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("version = 1\n{table}\n{UNKNOWN} = 1")).unwrap();
        let refusal = ringport(&["fwd", "--check", "--config", file.path().to_str().unwrap()]).2;
        Vec::from_iter(
            list_after(&refusal, "`, of ", ';').iter().map(|key| format!("{prefix}{key}")),
        )
    });
    keys.concat()
}

fn launcher(surface: &mut Surface) {
    let run = |arguments: &[&str]| outcome(Command::new(ringport_sim::launcher()).args(arguments));
    for (_, entry) in entries(&run(&["--help"]).1) {
        let flag = entry.split(' ').next().unwrap();
        // Help is written by hand there, so ask the parser too.
        if run(&[flag]).2.contains("no such option") {
            continue;
        }
        surface.add(format!("command ringport-sim: {flag}"));
        for choice in list_after(&run(&[flag, UNKNOWN]).2, "is not one of ", '(') {
            surface.add(format!("command ringport-sim: {flag} takes {choice}"));
        }
    }
}
