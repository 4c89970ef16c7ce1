//! Which IP addresses to listen on and dial from.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use if_addrs::Interface;

/// Containers' and virtual machines' networks, for when sysfs shows another namespace.
const BRIDGE_PREFIXES: [&str; 7] = ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr"];

/// Whether another host could dial this. A link-local IPv6 address would need an interface too.
pub(super) fn names_a_host(ip: &IpAddr) -> bool {
    let needs_scope = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    !(ip.is_unspecified() || ip.is_multicast() || needs_scope)
}

pub(super) fn can_reach(local: IpAddr, remote: IpAddr) -> bool {
    local.is_ipv4() == remote.is_ipv4() && local.is_loopback() == remote.is_loopback()
}

/// All interfaces, in the family of `ip`.
pub(super) fn wildcard(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// The address that other hosts most likely reach, or else loopback.
pub(super) fn best(interfaces: &[Interface]) -> IpAddr {
    let routes = fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let has_default_route =
        |name: &str| routes.lines().any(|route| route.split_whitespace().take(2).eq([name, "00000000"]));
    interfaces
        .iter()
        .filter(|it| it.is_oper_up() && !it.is_loopback() && names_a_host(&it.ip()) && !is_bridge(&it.name))
        .min_by_key(|it| (it.is_link_local(), it.ip().is_ipv6(), !has_default_route(&it.name)))
        .map_or(Ipv4Addr::LOCALHOST.into(), Interface::ip)
}

fn is_bridge(name: &str) -> bool {
    BRIDGE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || Path::new("/sys/class/net").join(name).join("bridge").exists()
}
