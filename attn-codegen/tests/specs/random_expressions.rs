//! Random expressions, each with a value that is worked out beside its text.

use attn_codegen::{Spec, free_names, parse_custom};
use proptest::prelude::*;
use proptest::sample::select;

use crate::expressions::Site;
use crate::{HEADER, seeded};

const SITE: Site = Site { score: 0.0, q_pos: 41, kv_pos: -6 };

/// Text with no more brackets than Rust needs, so that precedence is tested too.
#[derive(Clone, Debug)]
struct Term {
    text: String,
    /// 0 for a sum, 1 for a product, 2 for what needs no brackets anywhere.
    level: u8,
    value: i32,
}

impl Term {
    fn at(&self, level: u8) -> String {
        if self.level < level { format!("({})", self.text) } else { self.text.clone() }
    }
}

fn combine(choice: usize, a: &Term, b: &Term) -> Term {
    let (x, y) = (a.value, b.value);
    let infix = |op: &str, level: u8, value| (format!("{} {op} {}", a.at(level), b.at(level + 1)), level, value);
    let pick = |op: &str, holds: bool| {
        (format!("(if {} {op} {} {{ {} }} else {{ 5 }})", a.text, b.text, a.text), 2, if holds { x } else { 5 })
    };
    let (text, level, value) = match choice {
        0 => infix("+", 0, x.wrapping_add(y)),
        1 => infix("-", 0, x.wrapping_sub(y)),
        2 => infix("*", 1, x.wrapping_mul(y)),
        3 => infix("/", 1, if y == 0 { 0 } else { x.wrapping_div(y) }),
        4 => infix("%", 1, if y == 0 { x } else { x.wrapping_rem(y) }),
        5 => (format!("{}.min({})", a.at(2), b.text), 2, x.min(y)),
        6 => (format!("-{}.abs()", a.at(2)), 1, x.wrapping_abs().wrapping_neg()),
        7 => (format!("({{ let t = {}; t * t - {} }})", a.text, b.at(1)), 2, x.wrapping_mul(x).wrapping_sub(y)),
        8 => pick("<", x < y),
        9 => pick("<=", x <= y),
        10 => pick(">", x > y),
        11 => pick(">=", x >= y),
        12 => pick("==", x == y),
        _ => pick("!=", x != y),
    };
    Term { text, level, value }
}

fn terms() -> impl Strategy<Value = Term> {
    let leaves = [("q_pos", SITE.q_pos), ("kv_pos", SITE.kv_pos), ("(0)", 0), ("(3)", 3), ("i32::MAX", i32::MAX)];
    let leaves = select(leaves.to_vec()).prop_map(|(text, value)| Term { text: text.to_owned(), level: 2, value });
    leaves.prop_recursive(3, 16, 2, |term| (0..14usize, term.clone(), term).prop_map(|(n, a, b)| combine(n, &a, &b)))
}

/// Pieces of expressions and of spec files in any order.
fn soup() -> impl Strategy<Value = String> {
    let words =
        "score q_pos x 1 2.5 true + - * / < == && ! ( ) [ ] { } if else let = ; . abs as f32 , : :: \" ' é # mask";
    let pieces: Vec<&str> = words.split(' ').chain(["\n", "params", "mask_mode", "[1]", "(q_pos)"]).collect();
    prop::collection::vec(select(pieces), 0..10).prop_map(|pieces| pieces.join(" "))
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn integer_expressions_have_their_rust_value(term in terms()) {
        let is_equal = format!("({} == {}) as f32", term.text, term.value);
        prop_assert_eq!(SITE.score_by(&[], &is_equal), 1.0);
    }

    #[test]
    fn an_expression_that_is_accepted_without_parameters_has_no_free_names(text in soup()) {
        let names = free_names(&text);
        match parse_custom(&[], Some(&text), None) {
            Ok(_) => prop_assert_eq!(names, Ok(Vec::new())),
            Err(error) => prop_assert!(error.to_string().starts_with("`score`, line ")),
        }
    }

    #[test]
    fn any_mistake_is_placed_inside_the_file(text in soup(), quoted: bool) {
        let file = if quoted { format!("{HEADER}mask = '''{text}'''") } else { format!("{HEADER}{text}") };
        for mistake in Spec::parse("soup.toml", &file).err().into_iter().flat_map(|mistakes| mistakes.0) {
            let line = file.split('\n').nth(mistake.line - 1);
            prop_assert!(mistake.line > 4 && line.is_some_and(|line| mistake.column <= line.chars().count() + 1));
        }
    }

    #[test]
    fn any_tokens_give_a_spec_or_a_message(text in soup()) {
        let Ok(tokens) = format!("name: mine, dtype: f32, head_dim: 8, mask: {text}").parse() else { return Ok(()) };
        match Spec::from_tokens(tokens) {
            Ok(spec) => prop_assert_eq!(spec.keys().len(), 1),
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
    }
}
