//! Whether a rank on a crowded host really shares its core. The other ranks may all be asleep.

/// A rank that shares its core asks the kernel again after this many yields.
const YIELDS_PER_LOOK: u32 = 16;

#[derive(Default)]
pub(super) struct Turns {
    yields: u32,
    lost: libc::c_long,
}

impl Turns {
    /// Follows a yield. Says whether the core is shared, given whether it was.
    pub(super) fn is_core_shared(&mut self, was_shared: bool) -> bool {
        self.yields = self.yields.wrapping_add(1);
        if was_shared && !self.yields.is_multiple_of(YIELDS_PER_LOOK) {
            return true;
        }
        let lost = turns_lost();
        std::mem::replace(&mut self.lost, lost) != lost
    }
}

/// How often this process has left a core to another while it could have run on.
fn turns_lost() -> libc::c_long {
    // SAFETY: the structure is plain data, and the call only fills it in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_nivcsw
    }
}
