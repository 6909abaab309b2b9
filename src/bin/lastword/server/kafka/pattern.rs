//! Regular expressions from clients, with a bound on their memory and their time.

use regex_automata::nfa::thompson::{self, WhichCaptures, pikevm::PikeVM};
use regex_automata::util::syntax;

use super::protocol::{ApiResult, Code};

const MAX_COMPILED_BYTES: usize = 128 << 10;
/// Matching never backtracks, so it takes at most a step for each state and each byte of the names.
const MAX_STEPS: usize = 1 << 28;

/// A regular expression that must match the whole of a name.
pub struct Pattern {
    pub text: String,
    compiled: PikeVM,
}

impl Pattern {
    pub fn new(text: String) -> ApiResult<Self> {
        let invalid = |why: &dyn std::fmt::Display| Code::INVALID_REGULAR_EXPRESSION.error(why);
        // Classes such as `\w` are ASCII, as in RE2, whose syntax Kafka takes.
        let syntax = syntax::Config::new().unicode(false).utf8(false);
        // Alone first, since the brackets below could balance those of an invalid one.
        syntax::parse_with(&text, &syntax).map_err(|error| invalid(&error))?;
        let limits = thompson::Config::new()
            .utf8(false)
            .which_captures(WhichCaptures::Implicit)
            .nfa_size_limit(Some(MAX_COMPILED_BYTES));
        let compiled =
            PikeVM::builder().syntax(syntax).thompson(limits).build(&format!("^(?:{text})$"));
        Ok(Self { compiled: compiled.map_err(|error| invalid(&error))?, text })
    }

    /// Refuses to match these names if that might take more than about a second.
    pub fn check_cost<'a>(&self, names: impl Iterator<Item = &'a str>) -> ApiResult {
        let (bytes, states) =
            (names.map(str::len).sum::<usize>(), self.compiled.get_nfa().states().len());
        let costly = || {
            Code::INVALID_REGULAR_EXPRESSION
                .error(format_args!("it is too complex for {bytes} bytes of names"))
        };
        (bytes.saturating_mul(states) <= MAX_STEPS).then_some(()).ok_or_else(costly)
    }

    /// Tells whether a name matches.
    pub fn matcher(&self) -> impl FnMut(&str) -> bool {
        let mut cache = self.compiled.create_cache();
        move |name| self.compiled.is_match(&mut cache, name)
    }

    /// The bytes that it holds.
    pub fn footprint(&self) -> usize {
        self.text.len() + self.compiled.get_nfa().memory_usage()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_an_invalid_or_huge_one_is_refused() {
        let matching = |text: &str| {
            let (pattern, mut names) =
                (Pattern::new(text.into())?, vec!["a", "ab", "b", "log.eu", "log-7", "syslog.eu"]);
            let mut matches = pattern.matcher();
            names.retain(|name| matches(name));
            ApiResult::Ok(names.join(" "))
        };
        assert_eq!(matching("a|ab").unwrap(), "a ab");
        assert_eq!(matching(r"(^log\..*)|(^LOG-\d+)").unwrap(), "log.eu");
        assert_eq!(matching(r"(?i)LOG-\d+").unwrap(), "log-7");
        let cost = |text: &str| {
            Pattern::new(text.into())?.check_cost(std::iter::repeat_n(&*"x".repeat(40), 100_000))
        };
        assert!(cost(r"billing-(eu|us)-\d+\..*").is_ok() && cost("(?:.*){1000}x").is_err());
        for bad in ["(", "a)|(b", r"(a)\1", "((a{100}){100}){100}"] {
            assert_eq!(matching(bad).unwrap_err().code, Code::INVALID_REGULAR_EXPRESSION, "{bad}");
        }
    }
}
