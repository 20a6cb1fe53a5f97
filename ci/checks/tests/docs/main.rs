//! The docs: their links, their generated pages, and every block of code in them.
//!
//! Each block runs in a network namespace with only veths of its own, on the model, in a scratch folder.

mod c;
mod command;
mod generated;
mod links;
mod rust;
mod shell;
mod tutorial;

use std::path::{Path, PathBuf};
use std::{fs, thread};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use ringport::{Port, Rule};

use ringport_testing::built::{ROOT, scratch};
use ringport_testing::netns;

const LANGUAGES: [&str; 6] = ["c", "json", "rust", "sh", "text", "toml"];
/// Its blocks build on each other, so it has a test of its own.
const TUTORIAL: &str = "docs/tutorial.md";

struct Snippet {
    page: PathBuf,
    /// The page and the line, as an identifier.
    name: String,
    language: String,
    code: String,
}

fn root() -> &'static Path {
    Path::new(ROOT)
}

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.flat_map(|path| if path.is_dir() { pages_under(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|ending| ending == "md")).collect()
}

fn snippets_of(page: &Path, text: &str) -> Vec<Snippet> {
    let (mut snippets, mut open) = (Vec::new(), None);
    for (event, range) in Parser::new(text).into_offset_iter() {
        match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                let line = text[..range.start].matches('\n').count() + 1;
                let name = format!("{}_{line}", page.strip_prefix(root()).unwrap().display());
                let name = name.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                let language = match kind {
                    CodeBlockKind::Fenced(word) if !word.is_empty() => word.to_string(),
                    _ => "text".into(),
                };
                assert!(LANGUAGES.contains(&&*language), "{name} is in none of {LANGUAGES:?}");
                open = Some(Snippet { page: page.into(), name, language, code: String::new() });
            }
            Event::Text(code) => open.iter_mut().for_each(|snippet| snippet.code += &code),
            Event::End(TagEnd::CodeBlock) => snippets.extend(open.take()),
            _ => {}
        }
    }
    snippets
}

fn pages() -> Vec<PathBuf> {
    let at_the_top = ["README.md", "CONTRIBUTING.md"].map(|name| root().join(name));
    pages_under(&root().join("docs")).into_iter().chain(at_the_top).collect()
}

fn snippets(language: &str) -> Vec<Snippet> {
    let pages = pages().into_iter().filter(|page| !page.ends_with(TUTORIAL));
    let all = pages.flat_map(|page| snippets_of(&page, &fs::read_to_string(&page).unwrap()));
    all.filter(|snippet| snippet.language == language).collect()
}

/// Moves absolute paths into the working folder, and the cards' interfaces onto the model.
fn localised(text: &str) -> String {
    let cards = [("rdma:enp1s0f0", "rdma:sim0"), ("rdma:enp1s0f1", "rdma:sim1")];
    let text = cards.iter().fold(text.to_owned(), |text, (card, model)| text.replace(card, model));
    let starts_path = |at: usize| {
        (at == 0 || text[..at].ends_with(['"', '=', ':', ' ']))
            && text[at + 1..].starts_with(|c: char| c.is_ascii_alphabetic())
    };
    let moved = |(at, c)| if c == '/' && starts_path(at) { "./".into() } else { String::from(c) };
    text.char_indices().map(moved).collect()
}

/// Runs `body` with an empty folder, and with the interfaces that the pages name.
fn sandboxed(name: &str, body: impl FnOnce(&Path) + Send) {
    let folder = Path::new(&scratch("docs")).join(name);
    let _ = fs::remove_dir_all(&folder);
    for inner in ["etc/ringport", "run/ringport", "run/vpp", "tmp", "var/lib/ringport"] {
        fs::create_dir_all(folder.join(inner)).unwrap();
    }
    netns::isolated(|| {
        netns::run("ip link set dev lo up");
        for name in ["enp1s0f0", "enp1s0f1", "veth0", "veth1"] {
            netns::veth(name, &format!("{name}-far"), 4, 1500);
        }
        body(&folder);
    });
}

/// Checks the snippets side by side, and names all that fail.
fn check_each(language: &str, check: impl Fn(&Snippet) + Sync) {
    let snippets = snippets(language);
    assert!(!snippets.is_empty(), "no page has a {language} snippet");
    let mut failed = Vec::new();
    for group in snippets.chunks(4) {
        thread::scope(|scope| {
            let running: Vec<_> = group.iter().map(|it| (it, scope.spawn(|| check(it)))).collect();
            let ended = running.into_iter().map(|(it, thread)| (it, thread.join()));
            failed.extend(ended.filter(|(_, end)| end.is_err()).map(|(it, _)| &it.name));
        });
    }
    assert!(failed.is_empty(), "these snippets failed: {failed:?}");
}

#[test]
fn nested_and_indented_blocks_are_found_and_paths_are_moved() {
    let page = "- item\n\n  ~~~sh\n  one\n  ~~~\n\nText.\n\n    two\n\n> ```c\n> three\n> ```\n";
    let found = snippets_of(&root().join("docs/a/b.md"), page);
    let found: Vec<_> = found.iter().map(|it| [&*it.name, &it.language, &it.code]).collect();
    let expected = [
        ["docs_a_b_md_3", "sh", "one\n"],
        ["docs_a_b_md_9", "text", "two\n"],
        ["docs_a_b_md_11", "c", "three\n"],
    ];
    assert_eq!(found, expected);
    assert_eq!(localised("/a/b out=/c \"/d\" ::/0 // e"), "./a/b out=./c \"./d\" ::/0 // e");
}

#[test]
fn configuration_files_and_profiles_run() {
    check_each("toml", |snippet| {
        sandboxed(&snippet.name, |folder| {
            fs::write(folder.join("page.toml"), localised(&snippet.code)).unwrap();
            let line = match snippet.code.contains("[[stream]]") {
                true => "gen rdma:mlx5_0 --rx rdma:mlx5_1 --profile page.toml --max-loss 0",
                false => "fwd --config page.toml",
            };
            command::run(snippet, folder, &[], &Vec::from_iter(line.split(' ')));
        });
    });
}

#[test]
fn json_is_well_formed() {
    check_each("json", |snippet| {
        serde_json::from_str::<serde_json::Value>(&snippet.code).unwrap();
    });
}

#[test]
fn a_manifests_containers_start() {
    let text = fs::read_to_string(root().join("docs/guides/daemonset.yaml")).unwrap();
    let manifest = &yaml_rust2::YamlLoader::load_from_str(&text).unwrap()[0];
    let config = snippets("toml").into_iter().find(|it| it.page.ends_with("containers.md"));
    let snippet = Snippet { name: "daemonset".into(), ..config.unwrap() };
    for container in manifest["spec"]["template"]["spec"]["containers"].as_vec().unwrap() {
        let words = container["command"].as_vec().unwrap().iter();
        shell::run(&snippet, &shlex::try_join(words.map(|w| w.as_str().unwrap())).unwrap());
    }
}

/// A block with no language may hold commands, rules or port specs, as well as output.
#[test]
fn plain_blocks_are_right_as_far_as_they_can_be_read() {
    const KINDS: [&str; 6] = ["rdma:", "xdp:", "packet:", "memif:", "pcap:", "null:"];
    let is_spec = |word: &str| KINDS.iter().any(|kind| word.starts_with(kind));
    check_each("text", |snippet| {
        for line in snippet.code.replace("\\\n", "").lines().map(str::trim) {
            if line.starts_with("ringport ") || line.starts_with("ringport-sim ") {
                shell::run(snippet, line);
            } else if line.split_whitespace().all(is_spec) {
                line.split_whitespace().for_each(|spec| Port::builder(spec).check().unwrap());
            } else if line.contains(" => ") && !line.starts_with(char::is_uppercase) {
                drop(line.parse::<Rule>().unwrap());
            }
        }
    });
}
