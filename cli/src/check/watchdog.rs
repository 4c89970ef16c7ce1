//! Ends a rank that is stuck, even inside a call that never returns.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::Duration;

use crate::complain;

/// Lets every stalled rank list its operations before the first one ends the job.
const GRACE: Duration = Duration::from_secs(2);
/// Looking only now and then keeps the thread from disturbing the traffic.
const NAP: Duration = Duration::from_millis(250);

/// Watches until it is dropped.
pub(super) struct Watchdog(SyncSender<()>);

impl Watchdog {
    pub(super) fn start(rank: usize, patience: Duration) -> io::Result<Self> {
        let (sender, moves) = mpsc::sync_channel(1);
        std::thread::Builder::new().spawn(move || {
            loop {
                match moves.recv_timeout(patience + GRACE) {
                    Ok(()) => std::thread::sleep(NAP),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => break,
                }
            }
            complain(format_args!(
                "rank {rank} stalled: nothing finished for {patience:?}; its pending operations are listed \
                 above, and a slow path may need more --patience"
            ));
            std::process::exit(1);
        })?;
        Ok(Self(sender))
    }

    pub(super) fn moved(&self) {
        // A full channel already says so.
        let _ = self.0.try_send(());
    }
}
