//! Narrows the patterns that a key may match, so that a hundred maps cost little more than one.

/// A tree that looks only at the bytes in which the patterns' prefixes differ.
#[derive(Debug)]
pub enum Prefixes {
    /// The positions of the patterns that are left, in order.
    Leaf(Vec<usize>),
    Fork {
        at: usize,
        bytes: Vec<u8>,
        branches: Vec<Prefixes>,
        otherwise: Box<Prefixes>,
    },
}

impl Default for Prefixes {
    fn default() -> Self {
        Self::Leaf(Vec::new())
    }
}

impl Prefixes {
    pub fn new<'a>(prefixes: impl Iterator<Item = &'a str>) -> Self {
        Self::of(prefixes.map(str::as_bytes).enumerate().collect())
    }

    fn of(prefixes: Vec<(usize, &[u8])>) -> Self {
        let bytes_at = |at: usize| {
            let mut bytes: Vec<u8> = prefixes.iter().filter_map(|p| p.1.get(at)).copied().collect();
            bytes.sort_unstable();
            bytes.dedup();
            (at, bytes)
        };
        let mut positions = (0..).map(bytes_at).take_while(|(_, bytes)| !bytes.is_empty());
        let Some((at, bytes)) = positions.find(|(_, bytes)| bytes.len() > 1) else {
            return Self::Leaf(prefixes.into_iter().map(|(position, _)| position).collect());
        };
        // A prefix that has ended fits whatever comes.
        let branch = |byte: Option<&u8>| {
            let fits = |prefix: &(_, &[u8])| prefix.1.get(at).is_none_or(|own| Some(own) == byte);
            Self::of(prefixes.iter().copied().filter(fits).collect())
        };
        let branches = bytes.iter().map(Some).map(branch).collect();
        Self::Fork { at, branches, otherwise: Box::new(branch(None)), bytes }
    }

    /// Includes every pattern whose prefix `key` starts with.
    #[inline]
    pub fn candidates(&self, key: &[u8]) -> &[usize] {
        let mut tree = self;
        loop {
            match tree {
                Self::Leaf(positions) => return positions,
                Self::Fork { at, bytes, branches, otherwise } => {
                    let nth = key.get(*at).and_then(|byte| bytes.iter().position(|b| b == byte));
                    tree = nth.map_or(otherwise, |nth| &branches[nth]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Prefixes;

    #[test]
    fn no_prefix_of_a_key_is_left_out_or_reordered() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = |longest| -> String {
            (0..random.usize(..=longest)).map(|_| random.char('a'..='c')).collect()
        };
        for _ in 0..200 {
            let prefixes: Vec<_> = (0..12).map(|_| word(4)).collect();
            let tree = Prefixes::new(prefixes.iter().map(String::as_str));
            for key in (0..50).map(|_| word(5)) {
                let starts = |position: &usize| key.starts_with(&prefixes[*position]);
                let found = tree.candidates(key.as_bytes()).iter().copied().filter(starts);
                assert!(found.eq((0..prefixes.len()).filter(starts)), "{key} in {prefixes:?}");
            }
        }
    }

    #[test]
    fn distinct_prefixes_leave_one_candidate() {
        let prefixes: Vec<_> = (0..100).map(|nth| format!("map{nth}:")).collect();
        let tree = Prefixes::new(prefixes.iter().map(String::as_str));
        assert_eq!(tree.candidates(b"map57:1"), [57]);
    }
}
