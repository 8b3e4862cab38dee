//! Loopback ports that no other test can take, even while their server is down.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use tokio::net::TcpSocket;

/// Below the kernel's ephemeral range, so that no outgoing connection lands on one.
const CANDIDATES: Range<u16> = 12_000..32_000;

pub struct Port {
    pub number: u16,
    /// The UDP port of the same number is the lock: every process sees it, and it dies with ours.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        (0..1000)
            .find_map(|_| Self::try_reserve(fastrand::u16(CANDIDATES)))
            .expect("a free loopback port")
    }

    fn try_reserve(number: u16) -> Option<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let lock = UdpSocket::bind(address).ok()?;
        let probe = TcpSocket::new_v4().ok()?;
        probe.set_reuseaddr(true).ok()?;
        probe.bind(address).ok()?;
        Some(Self { number, _lock: lock })
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}
