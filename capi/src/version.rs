//! The release's number.

/// The release that this header came with.
pub const RINGPORT_VERSION_MAJOR: u32 = 0;
pub const RINGPORT_VERSION_MINOR: u32 = 1;
pub const RINGPORT_VERSION_PATCH: u32 = 0;

/// The release of the library in use, as major * 1000000 + minor * 1000 + patch.
#[unsafe(no_mangle)]
pub extern "C" fn ringport_version() -> u32 {
    RINGPORT_VERSION_MAJOR * 1_000_000 + RINGPORT_VERSION_MINOR * 1000 + RINGPORT_VERSION_PATCH
}
