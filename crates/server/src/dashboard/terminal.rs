//! Output as a terminal would leave it: in colour, and with only the last state of a progress bar.
//!
//! Every colour becomes the nearest of six hues, which the style sheet keeps readable.

use anstyle_parse::{DefaultCharAccumulator, Params, Parser, Perform};
use maud::{Markup, html};
use sandlot_core::report::words::visible;

/// By their ANSI numbers. Black and white would vanish on one background or the other.
const HUES: [&str; 8] = ["", "red", "green", "yellow", "blue", "magenta", "cyan", ""];

#[derive(Default, Clone, Copy, PartialEq)]
struct Style {
    hue: usize,
    is_bold: bool,
}

#[derive(Default)]
struct Screen {
    finished: Vec<(Style, String)>,
    line: Vec<(Style, String)>,
    style: Style,
    /// After a carriage return, so that the next character replaces the line.
    is_at_start: bool,
}

pub(super) fn render(output: &str) -> Markup {
    let mut screen = Screen::default();
    // A parser for each line, so that an escape sequence without an end cannot hide the rest.
    for line in output.split_inclusive('\n') {
        let mut parser = Parser::<DefaultCharAccumulator>::new();
        line.bytes()
            .for_each(|byte| parser.advance(&mut screen, byte));
        screen.end_line(line.ends_with('\n'));
    }
    html! {
        @for (style, text) in screen.finished {
            @if style == Style::default() { (text) } @else {
                span.(HUES[style.hue]).bold[style.is_bold] { (text) }
            }
        }
    }
}

fn append(runs: &mut Vec<(Style, String)>, style: Style, text: &str) {
    match runs.last_mut() {
        Some((last, run)) if *last == style => run.push_str(text),
        _ => runs.push((style, text.to_owned())),
    }
}

impl Screen {
    fn write(&mut self, text: &str) {
        if std::mem::take(&mut self.is_at_start) {
            self.line.clear();
        }
        append(&mut self.line, self.style, text);
    }

    fn end_line(&mut self, has_newline: bool) {
        for (style, text) in self.line.drain(..) {
            append(&mut self.finished, style, &text);
        }
        if has_newline {
            append(&mut self.finished, self.style, "\n");
        }
        self.is_at_start = false;
    }

    fn set_style(&mut self, parameters: &Params) {
        let mut codes = parameters.iter().flatten().map(|code| usize::from(*code));
        while let Some(code) = codes.next() {
            match code {
                0 => self.style = Style::default(),
                1 | 22 => self.style.is_bold = code == 1,
                30..=37 | 90..=97 => self.style.hue = code % 10 % 7,
                39 => self.style.hue = 0,
                38 => self.style.hue = extended_hue(&mut codes).unwrap_or(0) % 7,
                48 | 58 => _ = extended_hue(&mut codes),
                _ => {}
            }
        }
    }
}

/// Reads `5;N` or `2;R;G;B`.
fn extended_hue(codes: &mut impl Iterator<Item = usize>) -> Option<usize> {
    let channels = match (codes.next()?, codes.next()?) {
        (5, basic @ 0..16) => return Some(basic % 8),
        (5, cube @ 16..232) => [36, 6, 1].map(|step| (cube - 16) / step % 6),
        (2, red) => [red, codes.next()?, codes.next()?],
        _ => return None,
    };
    let brightest = channels.into_iter().max()?;
    let is_lit = |channel: usize| usize::from(channel * 3 > brightest * 2);
    Some(is_lit(channels[0]) | is_lit(channels[1]) << 1 | is_lit(channels[2]) << 2)
}

impl Perform for Screen {
    fn print(&mut self, character: char) {
        let mut buffer = [0; 4];
        match character.encode_utf8(&mut buffer) {
            text if matches!(character, ' '..='~') => self.write(text),
            text => self.write(&visible(text)),
        }
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\t' => self.write("\t"),
            b'\r' => self.is_at_start = true,
            b'\x08' => _ = self.line.last_mut().map(|(_, run)| run.pop()),
            b'\n' | b'\x07' => {}
            _ => self.print(byte.into()),
        }
    }

    fn csi_dispatch(&mut self, parameters: &Params, _: &[u8], _: bool, action: u8) {
        match action {
            b'm' => self.set_style(parameters),
            // The cursor goes to a column, which for progress bars is the first.
            b'G' => self.is_at_start = true,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn colours_become_classes_and_other_escapes_go() {
        for (output, markup) in [
            (
                "\x1b[1;31mno\x1b[m é",
                r#"<span class="red bold">no</span> é"#,
            ),
            (
                "\x1b[48;5;1;38;2;0;200;9mok",
                r#"<span class="green">ok</span>"#,
            ),
            (
                "\x1b[38;5;21mok\x1b[97m!",
                r#"<span class="blue">ok</span>!"#,
            ),
            ("10%\r\x1b[K55%\r100%\r\ndone\r", "100%\ndone"),
            ("a\x1b]0;no end\nb\x1b[2J\0\u{202e}", "a\nb\\u{0}\\u{202e}"),
        ] {
            assert_eq!(render(output).0, markup);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn no_output_becomes_markup(output in "(\x1b\\[|[0-9;:m<>\"&\r\n\x08é]|38;[25];){0,40}") {
            let markup = render(&output).0.replace("</span>", "");
            prop_assert_eq!(markup.matches('<').count(), markup.matches("<span class=").count());
            prop_assert_eq!(markup.matches('\n').count(), output.matches('\n').count());
        }
    }
}
