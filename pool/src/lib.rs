//! Huge-page packet buffers with per-thread caches.
