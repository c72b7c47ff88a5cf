//! Finds the last rule whose prefix matches a path, by binary search.

pub struct PrefixIndex<T> {
    /// Sorted by prefix.
    entries: Vec<Entry<T>>,
}

struct Entry<T> {
    prefix: Vec<u8>,
    /// The rule's index, and its setting.
    rule: (usize, T),
    /// The entry with the longest other prefix that this one starts with.
    parent: Option<usize>,
    /// Among this entry and its parents, the one with the last rule.
    last_rule_entry: usize,
}

impl<T> PrefixIndex<T> {
    /// Takes each rule's prefix, index and setting.
    pub fn new(mut rules: Vec<(Vec<u8>, (usize, T))>) -> Self {
        rules.sort_by(|a, b| a.0.cmp(&b.0));
        let mut prefix_index = Self {
            entries: Vec::with_capacity(rules.len()),
        };
        for (prefix, rule) in rules {
            let (position, parent) = (
                prefix_index.entries.len(),
                prefix_index.find_longest_prefix(&prefix),
            );
            let last_rule_entry = parent
                .map(|parent| prefix_index.entries[parent].last_rule_entry)
                .filter(|&last_rule_entry| prefix_index.entries[last_rule_entry].rule.0 > rule.0);
            prefix_index.entries.push(Entry {
                prefix,
                rule,
                parent,
                last_rule_entry: last_rule_entry.unwrap_or(position),
            });
        }
        prefix_index
    }

    /// Every prefix of `path` is also one of the last entry that sorts no later than `path`.
    fn find_longest_prefix(&self, path: &[u8]) -> Option<usize> {
        let after = self.entries.partition_point(|entry| *entry.prefix <= *path);
        std::iter::successors(after.checked_sub(1), |&entry_index| {
            self.entries[entry_index].parent
        })
        .find(|&entry_index| path.starts_with(&self.entries[entry_index].prefix))
    }

    pub fn find_last_match(&self, path: &[u8]) -> Option<&(usize, T)> {
        Some(&self.entries[self.entries[self.find_longest_prefix(path)?].last_rule_entry].rule)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookup_agrees_with_a_linear_scan() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut generate_path = |bytes_max| -> Vec<u8> {
            let length = rng.usize(1..=bytes_max);
            (0..length).map(|_| b"/ab"[rng.usize(..3)]).collect()
        };
        for count in 0..200 {
            let prefixes: Vec<_> = (0..count % 40).map(|_| generate_path(4)).collect();
            let rules = prefixes.iter().cloned().zip((0..).map(|index| (index, ())));
            let sorted = PrefixIndex::new(rules.collect());
            for path in (0..50).map(|_| generate_path(6)) {
                assert_eq!(
                    sorted.find_last_match(&path).map(|rule| rule.0),
                    prefixes.iter().rposition(|prefix| path.starts_with(prefix)),
                    "{path:?} among {prefixes:?}"
                );
            }
        }
    }
}
