//! A relay that puts a server a fixed round trip away.
//!
//! Requests pass at once, and replies wait for the whole round trip. One thread with `select` does
//! the work, because tokio's timers round up to a millisecond, and more threads cost more wake-ups.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};
use std::{ptr, thread};

/// The relay's address. It lives as long as the process.
pub fn relay(server: SocketAddr, round_trip: Duration) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || serve(&listener, server, round_trip));
    address
}

fn serve(listener: &TcpListener, server: SocketAddr, round_trip: Duration) {
    wake_on_time();
    let (mut links, mut buffer) = (Vec::<Link>::new(), vec![0; 64 * 1024]);
    loop {
        let sockets = links.iter().flat_map(|link| [&link.client, &link.server]);
        let watched = sockets.map(AsRawFd::as_raw_fd).chain([listener.as_raw_fd()]);
        let next_due = links.iter().filter_map(|link| Some(link.replies.front()?.0)).min();
        let readable = Readable::wait(watched, next_due);
        // A failure closes both sockets, which is how their other ends learn of it.
        links.retain_mut(|link| link.advance(&readable, &mut buffer, round_trip).is_ok());
        if readable.has(listener) {
            links.extend(Link::accept(listener, server));
        }
    }
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    /// Each with the time at which it is due.
    replies: VecDeque<(Instant, Vec<u8>)>,
}

impl Link {
    fn accept(listener: &TcpListener, server: SocketAddr) -> io::Result<Self> {
        let (client, server) = (listener.accept()?.0, TcpStream::connect(server)?);
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        Ok(Self { client, server, replies: VecDeque::new() })
    }

    fn advance(
        &mut self,
        readable: &Readable,
        buffer: &mut [u8],
        delay: Duration,
    ) -> io::Result<()> {
        if readable.has(&self.client) {
            self.server.write_all(read_some(&mut self.client, buffer)?)?;
        }
        if readable.has(&self.server) {
            let reply = read_some(&mut self.server, buffer)?;
            self.replies.push_back((Instant::now() + delay, reply.to_vec()));
        }
        while let Some((_, reply)) = self.replies.pop_front_if(|(due, _)| *due <= Instant::now()) {
            self.client.write_all(&reply)?;
        }
        Ok(())
    }
}

fn read_some<'a>(socket: &mut TcpStream, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    match socket.read(buffer)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        length => Ok(&buffer[..length]),
    }
}

/// The sockets that have something to read.
struct Readable(libc::fd_set);

impl Readable {
    fn wait(sockets: impl Iterator<Item = RawFd>, until: Option<Instant>) -> Self {
        let wait = until.map(|until| until.saturating_duration_since(Instant::now()));
        let mut timeout = wait.map(|wait| libc::timeval {
            tv_sec: wait.as_secs() as _,
            tv_usec: wait.subsec_micros() as _,
        });
        let timeout = timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: an empty set is all zeros, each socket fits in it, and the pointers are live or null.
        unsafe {
            let (mut set, mut end) = (std::mem::zeroed(), 0);
            for socket in sockets {
                assert!((socket as usize) < libc::FD_SETSIZE, "too many open files for the relay");
                libc::FD_SET(socket, &raw mut set);
                end = end.max(socket + 1);
            }
            if libc::select(end, &raw mut set, ptr::null_mut(), ptr::null_mut(), timeout) < 0 {
                libc::FD_ZERO(&raw mut set);
            }
            Self(set)
        }
    }

    fn has(&self, socket: &impl AsRawFd) -> bool {
        // SAFETY: `wait` saw that the socket fits in the set.
        unsafe { libc::FD_ISSET(socket.as_raw_fd(), &raw const self.0) }
    }
}

/// Linux otherwise lets this thread sleep 50 µs longer than it asks to.
fn wake_on_time() {
    #[cfg(target_os = "linux")]
    // SAFETY: this option takes a number of nanoseconds, and no pointer.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
    }
}
