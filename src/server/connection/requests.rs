//! The whole commands at the front of a client's input.

use std::ops::Range;

use bytes::BytesMut;

use crate::resp::{Args, Command, Limits, ProtocolError, Request, RequestScanner, Span};

/// So that one client's long pipeline does not keep the others waiting.
const MAX_COMMANDS: usize = 4096;

#[derive(Default)]
pub struct Requests {
    bytes: BytesMut,
    spans: Vec<Span>,
    commands: Vec<Place>,
    pub may_have_more: bool,
}

enum Place {
    Array { bytes: Range<usize>, spans: Range<usize> },
    Inline(Box<Command>),
}

impl Requests {
    /// Takes the commands out of `input`. A fault comes after those that are returned.
    pub fn scan(
        input: &mut BytesMut,
        scanner: &mut RequestScanner,
        limits: Limits,
    ) -> (Self, Option<ProtocolError>) {
        let mut found = Self::default();
        // A guess at the smallest usual command saves growing the lists step by step.
        let expected = (input.len() / 24).clamp(1, 64);
        found.commands.reserve(expected);
        found.spans.reserve(expected * 3);
        // The limits of the next command depend on whether this one authenticates.
        let most = if limits.authenticated { MAX_COMMANDS } else { 1 };
        let mut at = 0;
        let fault = loop {
            if found.commands.len() == most {
                found.may_have_more = at < input.len();
                break None;
            }
            match scanner.scan(&input[at..], limits, &mut found.spans) {
                Ok(Some(Request::Array { len, args })) => {
                    let spans = found.spans.len() - args..found.spans.len();
                    found.commands.push(Place::Array { bytes: at..at + len, spans });
                    at += len;
                }
                Ok(Some(Request::Inline { len, command })) => {
                    found.commands.push(Place::Inline(Box::new(command)));
                    at += len;
                }
                Ok(Some(Request::Empty { len })) => at += len,
                Ok(None) => break None,
                Err(fault) => break Some(fault),
            }
        };
        found.bytes = if at == input.len() { std::mem::take(input) } else { input.split_to(at) };
        (found, fault)
    }

    pub fn len(&self) -> usize {
        self.commands.len()
    }

    #[inline]
    pub fn args(&self, nth: usize) -> Args<'_> {
        match &self.commands[nth] {
            Place::Array { bytes, spans } => {
                Args::new(&self.bytes[bytes.clone()], &self.spans[spans.clone()])
            }
            Place::Inline(command) => command.args(),
        }
    }
}
