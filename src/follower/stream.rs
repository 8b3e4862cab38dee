//! The open WAL stream, read ahead by a bounded number of bytes. The server holds the rest.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use pgwire_replication::{Lsn, ReplicationClient, ReplicationEvent};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

/// A larger event is buffered alone.
const MAX_BYTES: usize = 8 << 20;
const MAX_EVENTS: usize = 1024;

type Event = anyhow::Result<ReplicationEvent>;
type Buffered = (Event, OwnedSemaphorePermit);

pub struct Connection(pub ReplicationClient);

impl Drop for Connection {
    fn drop(&mut self) {
        // A graceful stop would wait for a server that may be frozen, and keep the slot meanwhile.
        self.0.abort();
    }
}

pub struct Stream {
    pub slot: String,
    /// Memberships of publications that are older than every transaction that it carries.
    pub older_memberships: HashSet<String>,
    /// Taken from `events`, and not yet given out.
    first: Option<ReplicationEvent>,
    events: mpsc::Receiver<Buffered>,
    applied: watch::Sender<Lsn>,
    _reader: AbortOnDropHandle<()>,
}

impl Stream {
    pub fn new(connection: Connection, slot: String, older_memberships: HashSet<String>) -> Self {
        let ((buffer, events), applied) = (Buffer::new(), watch::Sender::new(Lsn::ZERO));
        let reader = tokio::spawn(read_ahead(connection, buffer, applied.subscribe()));
        Self {
            slot,
            older_memberships,
            first: None,
            events,
            applied,
            _reader: AbortOnDropHandle::new(reader),
        }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Event {
        if let Some(first) = self.first.take() {
            return Ok(first);
        }
        self.events.recv().await.ok_or_else(|| anyhow!("the WAL stream ended"))?.0
    }

    pub fn next_if_ready(&mut self) -> Option<Event> {
        self.first.take().map(Ok).or_else(|| Some(self.events.try_recv().ok()?.0))
    }

    /// Returns once the sender has reached the slot's position. Nothing before that is a change.
    pub async fn wait_for_transaction(&mut self) -> anyhow::Result<()> {
        while self.first.is_none() {
            let event = self.next().await?;
            self.first = matches!(event, ReplicationEvent::Begin { .. }).then_some(event);
        }
        Ok(())
    }

    /// Lets the server forget what comes before `position`.
    pub fn confirm(&self, position: Lsn) {
        self.applied.send_replace(position);
    }
}

async fn read_ahead(mut connection: Connection, buffer: Buffer, mut applied: watch::Receiver<Lsn>) {
    loop {
        tokio::select! {
            biased;
            Ok(()) = applied.changed() => connection.0.update_applied_lsn(*applied.borrow()),
            event = connection.0.recv() => {
                let Some(event) = event.context("the WAL stream broke").transpose() else { return };
                let is_last = event.is_err();
                if buffer.push(event).await.is_none() || is_last {
                    return;
                }
            }
        }
    }
}

struct Buffer {
    events: mpsc::Sender<Buffered>,
    room: Arc<Semaphore>,
}

impl Buffer {
    fn new() -> (Self, mpsc::Receiver<Buffered>) {
        let (events, receiver) = mpsc::channel(MAX_EVENTS);
        (Self { events, room: Arc::new(Semaphore::new(MAX_BYTES)) }, receiver)
    }

    /// Waits for room. `None` once nobody reads.
    async fn push(&self, event: Event) -> Option<()> {
        let size = match &event {
            Ok(ReplicationEvent::XLogData { data, .. }) => data.len(),
            Ok(ReplicationEvent::Message { content, .. }) => content.len(),
            _ => 0,
        };
        let room = self.room.clone().acquire_many_owned(size.min(MAX_BYTES) as u32).await.ok()?;
        self.events.send((event, room)).await.ok()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn large_rows_wait_for_room_and_the_largest_still_passes() {
        let (buffer, mut events) = Buffer::new();
        let fits = |size| {
            let (wal_start, wal_end, data) = (Lsn::ZERO, Lsn::ZERO, vec![0; size].into());
            let row =
                ReplicationEvent::XLogData { wal_start, wal_end, server_time_micros: 0, data };
            buffer.push(Ok(row)).now_or_never().is_some()
        };
        assert!(fits(MAX_BYTES / 2) && fits(MAX_BYTES / 2) && !fits(1));
        drop(events.try_recv());
        assert!(!fits(2 * MAX_BYTES));
        drop(events.try_recv());
        assert!(fits(2 * MAX_BYTES));
    }
}
