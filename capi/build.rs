//! Names the shared library as it will be installed.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libringport.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
