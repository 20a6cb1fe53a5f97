use std::path::Path;
use std::{env, fs};

const HEADER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include/ringport.h");

#[test]
fn the_committed_header_is_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("RECORD_API").is_some() {
        fs::write(HEADER, &generated).unwrap();
    }
    assert!(fs::read(HEADER).unwrap() == generated, "ringport.h is stale: run `make record-api`");
}

#[test]
fn the_header_names_this_release() {
    let header = fs::read_to_string(HEADER).unwrap();
    let parts = header.lines().filter_map(|line| line.strip_prefix("#define RINGPORT_VERSION_"));
    let parts: Vec<_> = parts.map(|part| part.split_once(' ').unwrap().1).collect();
    assert_eq!(parts.join("."), env!("CARGO_PKG_VERSION"), "change capi/src/version.rs");
}
