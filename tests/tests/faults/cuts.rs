//! Cutting and healing the rails of a test network, from rank 0, and counting what they carry.

use ofi_mtl::Endpoint;
use ofi_mtl_tests::run;

use crate::board;

/// How a rail to rank 1's host fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cut {
    /// Packets vanish on arrival, so no sender is told.
    Silent,
    /// Rank 1's host drops them both ways, so its own sends are refused.
    Firewall,
    /// Rank 1's interface goes down.
    Unplugged,
}

/// Every rank calls this before the first cut.
pub(crate) fn enlist(endpoint: &Endpoint) {
    board::post_number(&format!("pid{}", endpoint.rank()), std::process::id().into());
}

fn on_far_host(line: &str) {
    run(&format!("nsenter --net --target {} {line}", board::wait("pid1")));
}

fn drop_rule(rail: usize, hook: &str, packets: &str) -> String {
    let (table, kind) = (format!("inet cut{rail}"), format!("type filter hook {hook} priority 0"));
    format!(
        "add table {table} ; add chain {table} {hook} {{ {kind} ; }} ; add rule {table} {hook} {packets} drop"
    )
}

impl Cut {
    pub(crate) fn apply(self, rail: usize) {
        let inbound = drop_rule(rail, "input", &format!("iifname rail{rail}"));
        match self {
            Self::Silent => {
                on_far_host(&format!("nft {inbound}"));
                run(&format!("nft {}", drop_rule(rail, "input", &format!("ip saddr 10.0.{rail}.2"))));
            }
            Self::Firewall => {
                on_far_host(&format!(
                    "nft {inbound} ; {}",
                    drop_rule(rail, "output", &format!("oifname rail{rail}"))
                ));
            }
            Self::Unplugged => on_far_host(&format!("ip link set rail{rail} down")),
        }
    }

    pub(crate) fn heal(self, rail: usize) {
        let delete = format!("nft delete table inet cut{rail}");
        match self {
            Self::Silent => [run, on_far_host].iter().for_each(|on_host| on_host(&delete)),
            Self::Firewall => on_far_host(&delete),
            Self::Unplugged => on_far_host(&format!("ip link set rail{rail} up")),
        }
    }
}

/// The bytes that rank 1's interface on this rail has received and sent, by the kernel's count.
pub(crate) fn carried(rail: usize) -> usize {
    let table = std::fs::read_to_string(format!("/proc/{}/net/dev", board::wait("pid1"))).unwrap();
    let row = table.lines().find_map(|line| line.trim().strip_prefix(&format!("rail{rail}:"))).unwrap();
    row.split_whitespace().step_by(8).map(|bytes| bytes.parse::<usize>().unwrap()).sum()
}
