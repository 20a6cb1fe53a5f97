//! Ports from the Kubernetes SR-IOV device plugin, which lists a container's PCI addresses in a
//! variable for each resource.

use std::env;

const PREFIX: &str = "PCIDEVICE_";

/// Replaces `${PCIDEVICE_NAME}` or `${PCIDEVICE_NAME[N]}` in a port spec with an address.
pub fn expand(spec: &str) -> Result<String, String> {
    let Some(start) = spec.find(&format!("${{{PREFIX}")) else { return Ok(spec.into()) };
    let form = || format!("write a variable as ${{{PREFIX}NAME}} or ${{{PREFIX}NAME[0]}}");
    let (inside, rest) = spec[start + 2..].split_once('}').ok_or_else(form)?;
    let (name, index) = match inside.strip_suffix(']').and_then(|text| text.split_once('[')) {
        Some((name, index)) => (name, Some(index.trim().parse::<usize>().map_err(|_| form())?)),
        None => (inside, None),
    };
    let list = env::var(name).map_err(|_| unset(name))?;
    let devices: Vec<&str> = list.split(',').map(str::trim).filter(|d| !d.is_empty()).collect();
    let device = match (index, &devices[..]) {
        (_, []) => return Err(unset(name)),
        (None, [only]) => only,
        (Some(index), _) if index < devices.len() => devices[index],
        _ => {
            let last = devices.len() - 1;
            return Err(format!("{name} is {list}; choose one, from ${{{name}[0]}} to [{last}]"));
        }
    };
    Ok(format!("{}{device}{rest}", &spec[..start]))
}

fn unset(name: &str) -> String {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let others: Vec<String> =
        names.filter(|n| n.starts_with(PREFIX) && !n.ends_with("_INFO") && n != name).collect();
    match others.is_empty() {
        true => format!("{name} is not set; have the container request that SR-IOV resource"),
        false => format!("{name} is not set; this container has {}", others.join(", ")),
    }
}
