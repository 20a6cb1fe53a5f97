//! Words as people type them.

use unicode_normalization::UnicodeNormalization;

/// One form of a name, whether an accent was saved with its letter or after it.
pub fn normal(name: &str) -> String {
    name.trim().nfc().collect()
}

/// The remedy for a word that is none of `known`.
pub fn suggest(word: &str, known: &[&str]) -> String {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let distance = |other: &&&str| strsim::damerau_levenshtein(&word, &other.to_lowercase());
    match known.iter().min_by_key(distance) {
        Some(nearest) => format!("the nearest is `{nearest}`, of {}", known.join(", ")),
        None => "there are none".into(),
    }
}
