//! What expressions mean, and how wrong ones are refused.

use attn_codegen::{free_names, parse_custom};
use attn_spec::ir::{Environment, Type, Value, Var};
use attn_spec::{DType, Param, ParamKind};

/// One element of the score matrix.
pub struct Site {
    pub score: f32,
    pub q_pos: i32,
    pub kv_pos: i32,
}

impl Environment for Site {
    fn var(&self, var: Var) -> Value {
        match var {
            Var::Score => Value::Float(self.score),
            Var::QPos => Value::Int(self.q_pos),
            Var::KvPos => Value::Int(self.kv_pos),
            _ => unreachable!("no test reads {var:?}"),
        }
    }

    fn scalar(&self, _: usize, _: Type) -> Value {
        unreachable!("no test reads a scalar")
    }

    fn load(&self, _: usize, _: DType, index: [i32; 4]) -> Value {
        Value::Int(10 * index[0] + index[1])
    }
}

impl Site {
    pub fn score_by(&self, params: &[Param], text: &str) -> f32 {
        let custom = parse_custom(params, Some(text), None).unwrap_or_else(|error| panic!("{text}: {error}"));
        let score = custom.score.unwrap();
        score.evaluate(self, &mut vec![Value::Int(0); score.nodes().len()]).float()
    }
}

const SITE: Site = Site { score: 1.5, q_pos: 7, kv_pos: 3 };

fn table() -> Param {
    Param { name: "table".to_owned(), kind: ParamKind::Tensor { dtype: DType::I32, rank: 2 } }
}

fn scalar(name: &str) -> Param {
    Param { name: name.to_owned(), kind: ParamKind::Scalar(Type::Int) }
}

#[test]
fn expressions_have_their_rust_meaning() {
    for (text, expected) in [
        ("score * 2 - 1", 2.0),
        ("-score.powi(3)", -3.375),
        ("(-score).ceil() + score.floor()", 0.0),
        ("score.clamp(-1, 1) + score.max(4)", 5.0),
        ("((kv_pos - q_pos) / 3 * 10 + (kv_pos - q_pos) % 3) as f32", -11.0),
        ("(q_pos / 0 + kv_pos % 0) as f32", 3.0),
        ("(i32::MAX + 1 == -2147483648) as f32", 1.0),
        ("((score * 1e30) as i32 == i32::MAX) as f32", 1.0),
        ("if q_pos < 3 { 1.0 } else if q_pos != 7 { 2.0 } else { 4 } * score", 6.0),
        ("let d = q_pos - kv_pos; let d = { let d = d * d; d + 1 } + d; d as f32", 21.0),
        ("let half: f32 = 1; half / 2 // a comment", 0.5),
        ("((q_pos > 1) != (kv_pos > 5) && !((q_pos < 0) | false)) as f32", 1.0),
        ("if q_pos >= kv_pos { f32::NEG_INFINITY } else { score }", f32::NEG_INFINITY),
    ] {
        assert_eq!(SITE.score_by(&[], text), expected, "{text}");
    }
    let exact = 1.5f32.exp2() + 1.5f32.log2() + 1.5f32.ln().exp().sqrt().tanh();
    assert!((SITE.score_by(&[], "score.exp2() + score.log2() + score.ln().exp().sqrt().tanh()") - exact).abs() < 1e-6);
    assert_eq!(SITE.score_by(&[table()], "table[q_pos][table[0][kv_pos]] as f32"), 73.0);
}

#[test]
fn spelling_and_the_order_of_parameters_make_no_difference() {
    let first = parse_custom(&[scalar("a"), scalar("b")], None, Some("q_pos - a >= kv_pos + b"));
    let second = parse_custom(&[scalar("b"), scalar("a")], None, Some("let x = b;\r\n(kv_pos + x) <= (q_pos - a)"));
    assert_eq!(first.unwrap(), second.unwrap());
}

#[test]
fn a_mistake_is_named_at_its_token() {
    for (mask, column, message) in [
        ("q_pos >= kv_poss", 10, "unknown name `kv_poss`; did you mean `kv_pos`?"),
        ("q_pos - kv_pos", 1, "a mask must be `bool`, but this is `i32`"),
        ("score > 0.0", 1, "a mask can't read `score`"),
        ("q_pos < 0.5", 7, "`i32` and `f32` don't mix"),
        ("q_pos = kv_pos", 7, "compare with `==`"),
        ("abs(q_pos) < 3", 1, "there are no functions"),
        ("q_pos.abss() < 3", 7, "did you mean `abs`?"),
        ("q_pos.min() < 3", 7, "write `x.min(a)`"),
        ("q_pos.pow(kv_pos) < 3", 7, "an integer constant from 2 to 8"),
        ("table[q_pos] == 0", 1, "as in `table[i][i]`"),
        ("table[0][q_pos as usize] == 0", 19, "an index is an `i32`"),
        ("table[0][1.0] == 0", 10, "expected an `i32` index"),
        ("q_pos[0] == 0", 1, "only a tensor parameter can be indexed"),
        ("q_pos < 2147483648", 9, "doesn't fit in 32 bits"),
        ("if q_pos < 3 { true }", 1, "`if` needs an `else`"),
        ("q_pos >> 1 == 0", 7, "this operator isn't supported"),
        ("true;", 1, "with no `;` after it"),
        ("(q_pos < 3", 1, "unmatched bracket"),
        ("q_pos < 3 # near", 11, "a comment starts with `//`"),
        ("unsafe { true }", 1, "not supported here"),
        ("q_pos < 3 && ", 14, "unexpected end of input"),
        ("not (q_pos > 0)", 1, "write `!` for `not`"),
        ("q_pos ** 2 > 0", 8, "`x.pow(2)`"),
        ("true if q_pos > 0 else false", 6, "write `if c { a } else { b }`"),
        ("table[q_pos, kv_pos]", 12, "write `x[i][j]`"),
        ("q_pos > 0 and kv_pos > 0", 11, "write `&&` for `and`"),
        ("", 1, "the expression is empty"),
    ] {
        let error = parse_custom(&[table()], None, Some(mask)).unwrap_err().to_string();
        assert!(error.starts_with(&format!("`mask`, line 1, column {column}: ")), "{mask}: {error}");
        assert!(error.contains(message), "{mask}: {error}");
    }
}

#[test]
fn a_parameter_needs_a_plain_name_of_its_own_and_a_use() {
    let many: Vec<Param> = (0..11).map(|n| scalar(&format!("p{n}"))).collect();
    for (params, message) in [
        (&[scalar("a b")][..], "can't be a name"),
        (&[scalar("größe")], "can't be a name"),
        (&[scalar("fn")], "is a Rust keyword"),
        (&[scalar("head")], "has a built-in name"),
        (&[scalar("a"), scalar("a")], "is declared twice"),
        (&[scalar("a")], "is read by neither"),
        (&many, "the limit of 10 parameters"),
    ] {
        let error = parse_custom(params, None, Some("true")).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn free_names_are_those_that_nothing_binds() {
    let text = "let d = q_pos - shift; if d < width.max(shift) { bias[head][{ let n = 1; n }] } else { n + f32::MIN }";
    assert_eq!(free_names(text).unwrap(), ["shift", "width", "bias", "n"]);
}

#[test]
fn size_is_limited_before_anything_recurses() {
    let steps: String = (0..100).map(|n| format!("let score = score * {n}.25 + {n}.5;")).collect();
    for (score, message) in [
        (format!("{}score{}", "(".repeat(33), ")".repeat(33)), "nest more than 32 deep"),
        (format!("{}score{}", "(".repeat(4000), ")".repeat(4000)), "nest more than 32 deep"),
        (format!("{}score", "-".repeat(8000)), "more than 128 operators"),
        (format!("{}score", "return ".repeat(1000)), "more than 128 operators"),
        (format!("{}score", "let a = 1;".repeat(500)), "more than 2048 tokens"),
        (format!("{steps} score"), "more than 256 distinct operations"),
        (format!("score{}", " ".repeat(8192)), "the limit is 8192"),
    ] {
        let error = parse_custom(&[], Some(&score), None).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert_eq!(SITE.score_by(&[], &format!("{}{}score{}", "-".repeat(96), "(".repeat(32), ")".repeat(32))), 1.5);
}
