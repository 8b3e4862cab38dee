//! A socket with a buffer each way. An idle one holds no memory.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use crate::net::Stream;

const READ_SIZE: usize = 16 * 1024;
/// Output that has to wait is set aside at this size, so that no one buffer grows and is copied.
const CHUNK_SIZE: usize = 256 * 1024;

pub struct Wire {
    pub stream: Stream,
    pub input: BytesMut,
    pub output: Vec<u8>,
    /// Earlier output, which goes first.
    backlog: VecDeque<Vec<u8>>,
    backlog_size: usize,
    /// How much has been sent of the first chunk, or if there is none, of `output`.
    written: usize,
    flushed: bool,
}

impl Wire {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: Vec::new(),
            backlog: VecDeque::new(),
            backlog_size: 0,
            written: 0,
            flushed: true,
        }
    }

    pub fn unsent(&self) -> usize {
        self.backlog_size + self.output.len() - self.written
    }

    /// Ready with 0 at the end of the stream.
    pub fn poll_read(&mut self, cx: &mut Context) -> Poll<io::Result<usize>> {
        if !self.input.is_empty() {
            if self.input.capacity() - self.input.len() < READ_SIZE / 4 {
                self.input.reserve(READ_SIZE);
            }
            return poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.input);
        }
        // Most reads are small or find nothing, and the stack is cheaper than a fresh buffer.
        let mut space = [MaybeUninit::uninit(); READ_SIZE];
        let mut space = ReadBuf::uninit(&mut space);
        let read = Pin::new(&mut self.stream).poll_read(cx, &mut space);
        self.input = space.filled().into();
        read.map_ok(|()| self.input.len())
    }

    /// Ready once all output has been sent.
    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while self.unsent() > 0 {
            self.flushed = false;
            let next = &self.backlog.front().unwrap_or(&self.output)[self.written..];
            match Pin::new(&mut self.stream).poll_write(cx, next)? {
                Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Poll::Ready(written) => self.written += written,
                Poll::Pending => {
                    if self.output.len() >= CHUNK_SIZE {
                        self.backlog_size += self.output.len();
                        self.backlog.push_back(std::mem::take(&mut self.output));
                    }
                    return Poll::Pending;
                }
            }
            if let Some(sent) = self.backlog.pop_front_if(|chunk| chunk.len() == self.written) {
                self.backlog_size -= sent.len();
                self.written = 0;
            }
        }
        if !self.flushed {
            self.output = Vec::new();
            self.backlog = VecDeque::new();
            self.written = 0;
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.flushed = true;
        }
        Poll::Ready(Ok(()))
    }
}
