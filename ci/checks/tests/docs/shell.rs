//! Shell snippets. Our own programs run; what would change the host is only looked at.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use super::{Snippet, check_each, command, localised, root, sandboxed};
use ringport_testing::built::{self, succeed};

/// Programs of others, whose arguments go unchecked. Any program not named in this file fails.
const FOREIGN: &[&str] = &[
    "apt",
    "bird",
    "curl",
    "dpdk-testpmd",
    "echo",
    "ethtool",
    "ibv_devinfo",
    "install",
    "ip",
    "journalctl",
    "ldconfig",
    "micromamba",
    "ovs-vsctl",
    "sudoedit",
    "systemctl",
    "tee",
    "wireshark",
];
/// What stands for `COMMAND`.
const FORWARDER: [&str; 4] = ["ringport", "fwd", "rdma:mlx5_0", "rdma:mlx5_1"];

#[test]
fn commands_work() {
    check_each("sh", |snippet| run(snippet, &snippet.code));
}

pub fn run(snippet: &Snippet, script: &str) {
    succeed(Command::new("sh").args(["-n", "-c", script]));
    let script = script.replace("\\\n", "").replace("$(which ringport)", "ringport");
    sandboxed(&snippet.name, |folder| {
        for line in script.lines() {
            if line.starts_with("cc ") {
                let _ = symlink(root().join("capi"), folder.join("capi"));
                built::shell(&format!("cd '{}'; {}", folder.display(), localised(line)));
                continue;
            }
            let words: Vec<_> = shlex::split(line).unwrap().iter().map(|w| localised(w)).collect();
            let words: Vec<&str> = words.iter().map(String::as_str).collect();
            for words in words.split(|word| ["|", "&&", "||", "&", ";"].contains(word)) {
                let redirection = words.iter().position(|word| word.starts_with(['<', '>']));
                check(snippet, folder, &words[..redirection.unwrap_or(words.len())]);
            }
        }
    });
}

fn check(snippet: &Snippet, folder: &Path, words: &[&str]) {
    match words {
        [] => {}
        ["sudo", rest @ ..] => check(snippet, folder, rest),
        [variable, rest @ ..] if variable.contains('=') => check(snippet, folder, rest),
        ["ringport", arguments @ ..] => command::run(snippet, folder, &[], arguments),
        ["ringport-sim", rest @ ..] => {
            let end = rest.iter().position(|&word| word == "--").expect("a command");
            let (options, inner) = (&rest[..end], &rest[end + 1..]);
            let inner = if inner == ["COMMAND"] { &FORWARDER } else { inner };
            if inner[0] == "ringport" && !options.contains(&"--lock-step") {
                return command::run(snippet, folder, options, &inner[1..]);
            }
            // Counting takes too long, so the two halves are tried apart.
            let mut launcher = Command::new(ringport_sim::launcher());
            let ran = launcher.args(options).args(["--", "true"]).current_dir(folder).output();
            assert!(matches!(ran.as_ref().unwrap().status.code(), Some(0 | 3)), "{ran:?}");
            check(snippet, folder, inner);
        }
        ["make", targets @ ..] => {
            succeed(Command::new("make").arg("--dry-run").args(targets).current_dir(root()));
        }
        ["cargo", arguments @ ..] => arguments.windows(2).for_each(|pair| match pair {
            ["-p", package] => {
                let mut cargo = Command::new(env!("CARGO"));
                succeed(cargo.args(["pkgid", "--offline", "-p", package]).current_dir(root()));
            }
            ["--path", path] => assert!(root().join(path).join("Cargo.toml").exists(), "{path}"),
            _ => {}
        }),
        [program, ..] => assert!(
            FOREIGN.contains(program) || root().join(program).is_file(),
            "{}: say in {} how to check `{program}`",
            snippet.name,
            file!()
        ),
    }
}
