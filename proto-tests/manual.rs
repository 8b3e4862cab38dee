//! The README, the changelog and docs/: their TOML examples are valid, and what they point to
//! exists.

use std::fs;
use std::path::{Path, PathBuf};

use throughline::config::Config;

/// What an example gets if it leaves out a section that every configuration needs.
const REQUIRED_SECTIONS: [(&str, &str); 2] =
    [("[redis]", "url = 'redis://cache'"), ("[postgres]", "url = 'postgres://app@db/shop'")];

/// A Markdown file, with its fenced blocks told apart from its prose.
struct Page {
    path: PathBuf,
    prose: Vec<String>,
    toml_examples: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap();
        let mut page = Self { path: path.into(), prose: Vec::new(), toml_examples: Vec::new() };
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            let Some(language) = line.trim_start().strip_prefix("```") else {
                page.prose.push(line.into());
                continue;
            };
            let block: Vec<_> = lines.by_ref().take_while(|line| line.trim() != "```").collect();
            if language == "toml" {
                page.toml_examples.push(block.join("\n"));
            }
        }
        page
    }

    fn relative_links(&self) -> impl Iterator<Item = &str> {
        self.prose
            .iter()
            .flat_map(|line| line.split("](").skip(1))
            .filter_map(|rest| Some(rest.split_once(')')?.0))
            .filter(|target| !target.contains("://"))
    }

    fn has_anchor(&self, anchor: &str) -> bool {
        let mut headings = self.prose.iter().filter(|line| line.starts_with('#'));
        headings.any(|heading| anchor_of(heading) == anchor)
    }

    fn resolves(&self, link: &str) -> bool {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        if file.is_empty() {
            return self.has_anchor(anchor);
        }
        let target = self.path.parent().unwrap().join(file);
        target.exists() && (anchor.is_empty() || Self::read(&target).has_anchor(anchor))
    }
}

/// The anchor that GitHub gives a heading.
fn anchor_of(heading: &str) -> String {
    let mut anchor = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    anchor.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
    anchor
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn pages() -> Vec<Page> {
    let mut unvisited =
        ["README.md", "CHANGELOG.md", "docs"].map(|n| repository().join(n)).to_vec();
    let mut pages = Vec::new();
    while let Some(path) = unvisited.pop() {
        if path.is_dir() {
            unvisited.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(Page::read(&path));
        }
    }
    pages
}

fn with_required_sections(example: &str) -> String {
    let mut text = example.to_owned();
    for (heading, setting) in REQUIRED_SECTIONS {
        if !example.lines().any(|line| line.starts_with(heading)) {
            text = format!("{text}\n{heading}\n{setting}");
        }
    }
    text
}

#[test]
fn every_toml_example_is_a_valid_configuration() {
    let pages = pages();
    assert!(pages.iter().any(|page| !page.toml_examples.is_empty()));
    for page in &pages {
        for example in &page.toml_examples {
            if let Err(error) = Config::parse(&page.path, &with_required_sections(example)) {
                panic!("{error}\nThe line number counts from the top of this example:\n{example}");
            }
        }
    }
}

#[test]
fn the_example_file_is_a_valid_configuration() {
    let path = repository().join("config.example.toml");
    Config::parse(&path, &fs::read_to_string(&path).unwrap()).unwrap();
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages() {
        for link in page.relative_links().filter(|link| !page.resolves(link)) {
            broken.push(format!("{}: {link}", page.path.display()));
        }
    }
    assert!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn every_path_on_the_architecture_page_exists() {
    let page = Page::read(&repository().join("docs/internals/architecture.md"));
    let code_spans = page.prose.iter().flat_map(|line| line.split('`').skip(1).step_by(2));
    let is_path = |span: &&str| [".rs", ".lua", "/"].iter().any(|ending| span.ends_with(ending));
    let exists = |path: &str| ["src", "."].iter().any(|d| repository().join(d).join(path).exists());
    let missing: Vec<_> = code_spans.filter(is_path).filter(|path| !exists(path)).collect();
    assert!(missing.is_empty(), "the architecture page names {missing:?}");
}
