//! Sizes as people read them.

use std::fmt;

/// Shows in the largest binary unit that is exact.
#[derive(Clone, Copy)]
pub(crate) struct Size(pub(crate) usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 4] = ["B", "KiB", "MiB", "GiB"];
        let unit = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1) };
        f.pad(&format!("{} {}", self.0 >> (10 * unit), UNITS[unit]))
    }
}
