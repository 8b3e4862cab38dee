//! A socket with a buffer each way. An idle one holds no memory.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use crate::net::Stream;

const READ_SIZE: usize = 16 * 1024;

pub struct Wire {
    pub stream: Stream,
    pub input: BytesMut,
    pub output: Vec<u8>,
    written: usize,
    flushed: bool,
}

impl Wire {
    pub fn new(stream: Stream) -> Self {
        Self { stream, input: BytesMut::new(), output: Vec::new(), written: 0, flushed: true }
    }

    pub fn unsent(&self) -> usize {
        self.output.len() - self.written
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
            match Pin::new(&mut self.stream).poll_write(cx, &self.output[self.written..])? {
                Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Poll::Ready(written) => self.written += written,
                Poll::Pending => {
                    // Only when half is sent, so that each byte is moved at most once on average.
                    if self.written > self.unsent() {
                        self.output.drain(..std::mem::take(&mut self.written));
                    }
                    return Poll::Pending;
                }
            }
        }
        if !self.flushed {
            (self.output, self.written) = (Vec::new(), 0);
            ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
            self.flushed = true;
        }
        Poll::Ready(Ok(()))
    }
}
