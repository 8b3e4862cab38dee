//! Statements and their results. Every parameter is an array, and every cell is raw bytes, so one
//! statement serves a batch and the driver never needs to know a column's type.

use std::borrow::Cow;
use std::error::Error;

use bytes::{Bytes, BytesMut};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

#[derive(Debug)]
pub struct Statement {
    pub sql: Cow<'static, str>,
    /// `None` for text that returns no rows and may hold several commands.
    pub params: Option<Vec<Param>>,
}

#[derive(Debug)]
pub struct Param {
    pub array_type: Type,
    pub values: Vec<Option<Raw>>,
}

#[derive(Debug)]
pub struct Raw(Bytes);

pub struct Record(pub(super) tokio_postgres::Row);

impl Statement {
    pub fn new(sql: impl Into<Cow<'static, str>>, params: Vec<Param>) -> Self {
        Self { sql: sql.into(), params: Some(params) }
    }

    pub fn command(sql: impl Into<Cow<'static, str>>) -> Self {
        Self { sql: sql.into(), params: None }
    }
}

impl Param {
    pub fn text(values: impl Iterator<Item = Option<Bytes>>) -> Self {
        Self { array_type: Type::TEXT_ARRAY, values: values.map(|value| value.map(Raw)).collect() }
    }

    pub fn bytea(values: impl Iterator<Item = Option<Bytes>>) -> Self {
        Self { array_type: Type::BYTEA_ARRAY, ..Self::text(values) }
    }

    /// SQL reads these as `$n::oid[]`.
    pub fn oids(oids: &[u32]) -> Self {
        Self::text(oids.iter().map(|oid| Some(oid.to_string().into())))
    }

    /// A single text, which SQL reads as `$n[1]`.
    pub fn one(text: &str) -> Self {
        Self::text([Some(Bytes::copy_from_slice(text.as_bytes()))].into_iter())
    }
}

impl Record {
    /// Which element of the parameters this row answers. It is the first column, counted from 1.
    pub fn ordinal(&self) -> usize {
        self.integer(0).map_or(0, |n| n as usize - 1)
    }

    /// An `int8` cell.
    pub fn integer(&self, index: usize) -> Option<i64> {
        self.0.try_get(index).ok()
    }

    pub fn is_true(&self, index: usize) -> bool {
        self.0.try_get(index).unwrap_or(false)
    }

    pub fn text(&self, index: usize) -> Option<&str> {
        self.0.try_get(index).ok()
    }

    pub fn bytes(&self, index: usize) -> Option<Bytes> {
        self.0.try_get::<_, Option<Raw>>(index).ok()?.map(|raw| raw.0)
    }
}

impl ToSql for Raw {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl FromSql<'_> for Raw {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        Ok(Self(Bytes::copy_from_slice(raw)))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}
