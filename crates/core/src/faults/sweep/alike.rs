//! Which points of a run are alike, so that a long run gives few cases.

use std::collections::HashMap;
use std::hash::Hash;

use glob::Pattern;

/// For each broadest key, how many of the middle keys are taken.
const MOST_PURPOSES: usize = 8;
/// More variants of one middle key than this are taken to be the rounds of a loop.
const MOST_VARIANTS: usize = 3;
/// This many items in one place are the rounds of a loop, whatever else they differ in.
const FEWEST_ROUNDS: usize = 3;
const MOST_PATTERN_CHARACTERS: usize = 200;

/// The items, without the later rounds of loops. `place` tells where in a round an item would be.
pub fn first_rounds<T, P: Eq + Hash>(items: &[T], place: impl Fn(&T) -> P) -> Vec<&T> {
    let mut places = HashMap::<P, (usize, usize)>::new();
    for (index, item) in items.iter().enumerate() {
        places.entry(place(item)).or_insert((index, 0)).1 += 1;
    }
    let is_kept = |(index, item): &(usize, &T)| {
        let (first, count) = places[&place(item)];
        *index == first || count < FEWEST_ROUNDS
    };
    items
        .iter()
        .enumerate()
        .filter(is_kept)
        .map(|it| it.1)
        .collect()
}

/// The first of each class of items. `keys` describes an item from the broadest to the finest.
pub fn distinct<T>(items: &[T], keys: impl Fn(&T) -> [String; 3]) -> Vec<&T> {
    let mut purposes = HashMap::<String, HashMap<String, HashMap<String, usize>>>::new();
    for (index, item) in items.iter().enumerate() {
        let [broad, purpose, variant] = keys(item);
        let known = purposes.entry(broad).or_default();
        if known.len() < MOST_PURPOSES || known.contains_key(&purpose) {
            known
                .entry(purpose)
                .or_default()
                .entry(variant)
                .or_insert(index);
        }
    }
    let mut chosen = Vec::new();
    for variants in purposes.into_values().flat_map(HashMap::into_values) {
        match variants.len() > MOST_VARIANTS {
            true => chosen.extend(variants.into_values().min()),
            false => chosen.extend(variants.into_values()),
        }
    }
    chosen.sort();
    chosen.into_iter().map(|index| &items[index]).collect()
}

/// A pattern that matches the command, with `*` for each word that has a digit, as ids and counts do.
pub fn pattern_of(argv: &[String]) -> String {
    let text = argv.join(" ");
    let mut start: String = text.chars().take(MOST_PATTERN_CHARACTERS).collect();
    if start.len() < text.len() {
        start.push('*');
    }
    let in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut pattern = String::new();
    for piece in start.split_inclusive(|c| !in_word(c)) {
        let (word, end) = piece.split_at(piece.trim_end_matches(|c| !in_word(c)).len());
        // A record has stars in place of a secret, and an ellipsis where it was cut.
        for (part, varies) in [
            (word, word.contains(|c: char| c.is_ascii_digit())),
            (end, ["*", "…"].contains(&end)),
        ] {
            match varies {
                true if pattern.ends_with('*') => {}
                true => pattern.push('*'),
                false => pattern += &Pattern::escape(part),
            }
        }
    }
    pattern
}

pub fn program_of(argv: &[String]) -> String {
    let path = argv.first().map_or("", String::as_str);
    pattern_of(&[path.rsplit('/').next().unwrap_or(path).to_owned()])
}

/// The first word that is no option, such as `install` or a script's first command.
pub fn purpose_of(argv: &[String]) -> String {
    let mut words = argv
        .iter()
        .skip(1)
        .flat_map(|argument| argument.split_whitespace());
    let word = words
        .find(|word| !word.starts_with('-'))
        .unwrap_or_default();
    // What is more than a bare word is data, such as a path or code.
    match word.chars().all(|c| c.is_ascii_alphabetic() || c == '-') {
        true => word.to_owned(),
        false => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_rounds_of_a_loop_count_once_and_different_steps_each() {
        let mut commands = vec![
            "git clone a".to_owned(),
            "git diff".into(),
            "git clone b".into(),
        ];
        commands.extend((0..500).map(|round| format!("python /tasks/{}.py", "x".repeat(round))));
        commands.extend((0..500).map(|round| format!("echo {round}")));
        let argvs: Vec<Vec<_>> = (commands.iter())
            .map(|it| it.split(' ').map(String::from).collect())
            .collect();
        let chosen = distinct(&argvs, |it| {
            [program_of(it), purpose_of(it), pattern_of(it)]
        });
        let chosen: Vec<_> = chosen.iter().map(|argv| argv.join(" ")).collect();
        assert_eq!(
            chosen,
            [
                "git clone a",
                "git diff",
                "git clone b",
                "python /tasks/.py",
                "echo 0"
            ]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_command_matches_its_own_pattern(argv in prop::collection::vec(r"[a-c0-2*?\[\]/ \n…é_-]{0,80}", 1..5)) {
            prop_assert!(Pattern::new(&pattern_of(&argv)).unwrap().matches(&argv.join(" ")));
        }
    }
}
