//! The lines that the launcher prints when the command has ended.

use crate::options::Options;
use crate::say;
use ringport_sim_protocol::report::{Counters, Report, Window};

/// Gives whether the model has nothing to object to.
pub fn print(report: &Report, options: &Options) -> bool {
    let mut objections = Vec::new();
    if let Some(first) = report.violations.first() {
        objections.push(format!("{} in all, starting with a {first}", report.violations.len()));
    }
    if report.wrong_frames() > 0 {
        objections.push(format!("the sink found {} wrong frames", report.wrong_frames()));
    }
    if options.config.lock_step.is_some() && report.window.is_none() {
        objections.push("the command ended before the lock-step window did".to_owned());
    }
    if options.quiet && objections.is_empty() {
        return true;
    }
    for (index, port) in
        report.ports.iter().enumerate().filter(|(_, port)| **port != Counters::default())
    {
        say(&format!("mlx5_{index}: {}", describe_port(port)));
    }
    if !report.faults.is_empty() {
        say(&format!("faults struck: {}", nonzero(&report.faults).join(", ")));
    }
    if let Some(window) = &report.window {
        say(&describe_window(window));
    }
    match &objections[..] {
        [] => say(&format!(
            "{} model, {}: no violations",
            options.config.nic,
            if options.config.lenient { "lenient" } else { "strict" }
        )),
        _ => say(&format!("FAILED: {}", objections.join("; "))),
    }
    objections.is_empty()
}

/// "3 out_of_buffer" for each count that is not zero.
fn nonzero(counts: &impl serde::Serialize) -> Vec<String> {
    let counts = serde_json::to_value(counts).unwrap_or_default();
    counts
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, count)| **count != 0)
        .map(|(name, count)| format!("{count} {name}"))
        .collect()
}

fn describe_port(port: &Counters) -> String {
    let mut parts = vec![format!("{} offered, {} delivered", port.offered, port.delivered)];
    parts.extend((port.kernel > 0).then(|| format!("{} to the kernel", port.kernel)));
    parts.extend(nonzero(&port.dropped));
    parts.push(format!("{} sent", port.sent));
    parts.extend(nonzero(&port.send_dropped));
    if port.checked > 0 {
        parts.push(format!(
            "{} checked ({} corrupt, {} duplicated, {} reordered)",
            port.checked, port.corrupt, port.duplicated, port.reordered
        ));
    }
    parts.join(", ")
}

fn describe_window(window: &Window) -> String {
    let each = |total: u64| total as f64 / window.packets as f64;
    let costs = [(window.instructions, "instructions"), (window.cycles, "cycles")];
    let costs: String = costs
        .into_iter()
        .filter_map(|(total, unit)| Some(format!("{:.1} {unit}, ", each(total?))))
        .collect();
    format!(
        "{} packets in bursts of {} ({} short): {costs}{:.1} descriptor bytes and {:.4} doorbells a packet",
        window.packets,
        window.burst,
        window.short_bursts,
        each(window.descriptor_bytes),
        each(window.doorbells)
    )
}
