//! Finds each setting in the environment or the file, and remembers where for error messages.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::error::ConfigError;

type Result<T> = std::result::Result<T, ConfigError>;

pub struct Document<'a> {
    path: &'a Path,
    text: &'a str,
    environment: BTreeMap<String, String>,
}

impl<'a> Document<'a> {
    pub fn new(path: &'a Path, text: &'a str, environment: BTreeMap<String, String>) -> Self {
        Self { path, text: text.strip_prefix('\u{feff}').unwrap_or(text), environment }
    }

    pub fn root(&'a self, known: &[&str]) -> Result<Section<'a>> {
        // Only the message is shown: the offending line could hold a password.
        let table = DeTable::parse(self.text).map_err(|error| {
            let origin = self.origin(error.span().unwrap_or_default());
            ConfigError(format!("{origin}: {}; correct the TOML syntax here", error.message()))
        })?;
        let root = Section {
            document: self,
            name: "",
            span: 0..0,
            table: table.into_inner(),
            variable_prefix: Some("THROUGHLINE_".to_owned()),
        };
        root.refuse_unknown_settings(known)?;
        Ok(root)
    }

    fn origin(&self, span: Range<usize>) -> String {
        let line = 1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        format!("{}:{line}", self.path.display())
    }
}

/// One TOML table, overlaid with its environment variables.
pub struct Section<'a> {
    document: &'a Document<'a>,
    name: &'static str,
    span: Range<usize>,
    table: DeTable<'a>,
    variable_prefix: Option<String>,
}

impl<'a> Section<'a> {
    /// The table `[name]`, empty if the file has none.
    pub fn section(&self, name: &'static str, known: &[&str]) -> Result<Section<'a>> {
        let empty = Spanned::new(0..0, DeValue::Table(DeTable::new()));
        let mut section = self.child(name, self.table.get(name).unwrap_or(&empty), known)?;
        section.variable_prefix = self.variable_name(name).map(|prefix| prefix + "_");
        section.refuse_unknown_variables(known)?;
        Ok(section)
    }

    /// The tables `[[name]]`, which have no environment variables.
    pub fn sections(&self, name: &'static str, known: &[&str]) -> Result<Vec<Section<'a>>> {
        match self.table.get(name).map(Spanned::get_ref) {
            None => Ok(Vec::new()),
            Some(DeValue::Array(tables)) => {
                tables.iter().map(|table| self.child(name, table, known)).collect()
            }
            Some(_) => Err(self.error(name, format!("must be a list; write [[{name}]]"))),
        }
    }

    fn child(
        &self,
        name: &'static str,
        value: &Spanned<DeValue<'a>>,
        known: &[&str],
    ) -> Result<Section<'a>> {
        let DeValue::Table(table) = value.get_ref() else {
            return Err(self.error(name, format!("must be a table of {}", known.join(", "))));
        };
        let section = Section {
            document: self.document,
            name,
            span: value.span(),
            table: table.clone(),
            variable_prefix: None,
        };
        section.refuse_unknown_settings(known)?;
        Ok(section)
    }

    fn refuse_unknown_settings(&self, known: &[&str]) -> Result<()> {
        match self.table.keys().find(|key| !known.contains(&key.get_ref().as_ref())) {
            None => Ok(()),
            // TOML puts a line that follows a heading into that table.
            Some(key) if key.get_ref() == "plain_keys" => Err(self.error(
                "plain_keys",
                "is a top-level setting; move it above the file's first [heading]",
            )),
            Some(key) => Err(ConfigError(format!(
                "{}: unknown setting `{}`; remove it, or use one of: {}",
                self.document.origin(key.span()),
                self.qualified(key.get_ref()),
                known.join(", ")
            ))),
        }
    }

    fn refuse_unknown_variables(&self, known: &[&str]) -> Result<()> {
        let Some(prefix) = &self.variable_prefix else { return Ok(()) };
        let known: Vec<_> = known.iter().filter_map(|name| self.variable_name(name)).collect();
        let unknown = self.document.environment.keys().find(|variable| {
            variable.starts_with(prefix) && !known.contains(variable) && !is_service_link(variable)
        });
        match unknown {
            None => Ok(()),
            Some(variable) => Err(ConfigError(format!(
                "{variable}: unknown environment variable; unset it, or use one of: {}",
                known.join(", ")
            ))),
        }
    }

    /// A string, number or boolean, converted from its text by `parse`.
    pub fn scalar<T, E: Display>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let text = match (self.variable(name), self.table.get(name).map(Spanned::get_ref)) {
            (Some(text), _) => text.to_owned(),
            (None, None) => return Ok(None),
            (None, Some(DeValue::String(text))) => text.to_string(),
            (None, Some(DeValue::Integer(number))) => number.to_string(),
            (None, Some(DeValue::Boolean(flag))) => flag.to_string(),
            (None, Some(other)) => {
                let found = other.type_str();
                return Err(self.error(name, format!("cannot be of type {found}; write a string")));
            }
        };
        parse(&text).map(Some).map_err(|problem| self.error(name, problem))
    }

    /// A list or an inline table; `expected` describes it to someone who wrote something else.
    pub fn structured<T: DeserializeOwned>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let read =
            |value: &Spanned<DeValue>| T::deserialize(ValueDeserializer::from(value.clone()));
        let value = self.table.get(name).map(read).transpose();
        value.map_err(|_| self.error(name, format!("has the wrong form; write {expected}")))
    }

    /// A list of strings, empty if there is none. A variable holds it as JSON.
    pub fn list(&self, name: &str, expected: &str) -> Result<Vec<String>> {
        match self.variable(name) {
            Some(text) => serde_json::from_str(text)
                .map_err(|_| self.error(name, format!("has the wrong form; write {expected}"))),
            None => Ok(self.structured(name, expected)?.unwrap_or_default()),
        }
    }

    /// The path of a readable file. One written in the configuration is relative to it.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let base = self.document.path.parent().filter(|_| self.variable(name).is_none());
        self.scalar(name, |text| {
            let path = base.unwrap_or(Path::new("")).join(text);
            match path.metadata() {
                Ok(_) => Ok(path),
                Err(error) => Err(unreadable(&path, &error)),
            }
        })
    }

    /// A value given as `name`, or held in the file that `name_file` names.
    pub fn secret<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> std::result::Result<T, String>,
    ) -> Result<Option<T>> {
        let file = format!("{name}_file");
        let precedence = |name: &str| (self.variable(name).is_some(), self.has(name));
        if !self.has(&file) || precedence(name) > precedence(&file) {
            return self.scalar(name, parse);
        }
        if precedence(name) == precedence(&file) {
            return Err(self.error(&file, format!("is set as well as `{name}`; remove one")));
        }
        let Some(path) = self.file(&file)? else { return Ok(None) };
        std::fs::read_to_string(&path)
            .map_err(|error| unreadable(&path, &error))
            .and_then(|text| parse(text.trim_start_matches('\u{feff}').trim()))
            .map(Some)
            .map_err(|problem| self.error(&file, problem))
    }

    pub fn has(&self, name: &str) -> bool {
        self.variable(name).is_some() || self.table.contains_key(name)
    }

    /// The file and line at which this table starts.
    pub fn origin(&self) -> String {
        self.document.origin(self.span.clone())
    }

    pub fn error(&self, name: &str, problem: impl Display) -> ConfigError {
        let origin = match (self.variable(name).and(self.variable_name(name)), self.table.get(name))
        {
            (Some(variable), _) => variable,
            (None, Some(value)) => self.document.origin(value.span()),
            (None, None) => self.origin(),
        };
        ConfigError(format!("{origin}: `{}`: {problem}", self.qualified(name)))
    }

    pub fn missing(&self, name: &str, advice: &str) -> ConfigError {
        self.error(name, format!("missing; {advice}"))
    }

    fn qualified(&self, name: &str) -> String {
        if self.name.is_empty() { name.to_owned() } else { format!("{}.{name}", self.name) }
    }

    fn variable_name(&self, name: &str) -> Option<String> {
        Some(format!("{}{}", self.variable_prefix.as_ref()?, name.to_uppercase()))
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.document.environment.get(&self.variable_name(name)?).map(String::as_str)
    }
}

fn unreadable(path: &Path, error: &std::io::Error) -> String {
    format!("cannot read {}: {error}; check the path and its permissions", path.display())
}

/// Kubernetes sets such variables for a Service called, say, `throughline-redis`.
fn is_service_link(variable: &str) -> bool {
    variable.split('_').any(|word| word == "SERVICE" || word == "PORT")
}
