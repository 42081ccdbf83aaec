//! A tile rule never contradicts the mask that it came from, and is exact for the built-in masks.

use attn_spec::ir::{BinaryOp, Builder, Environment, Expr, Id, TileRule, Type, UnaryOp, Value, Var};
use attn_spec::{DType, Features, Variant};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Copy, Debug)]
struct Tile {
    q: (i32, i32),
    kv: (i32, i32),
    first: i32,
}

impl Environment for Tile {
    fn var(&self, var: Var) -> Value {
        Value::Int(match var {
            Var::QIdx => self.q.0,
            Var::LastQIdx => self.q.1,
            Var::QPos => self.first + self.q.0,
            Var::LastQPos => self.first + self.q.1,
            Var::KvPos => self.kv.0,
            Var::LastKvPos => self.kv.1,
            _ => 3,
        })
    }

    fn scalar(&self, _: usize, _: Type) -> Value {
        Value::Int(5)
    }

    fn load(&self, _: usize, _: DType, index: [i32; 4]) -> Value {
        Value::Int(index[0] % 7)
    }
}

impl Tile {
    fn holds(self, expr: &Expr) -> bool {
        expr.evaluate(&self, &mut vec![Value::Int(0); expr.nodes().len()]).is_true()
    }

    fn elements(self) -> impl Iterator<Item = Tile> {
        let row = move |q| (self.kv.0..=self.kv.1).map(move |kv| Tile { q: (q, q), kv: (kv, kv), ..self });
        (self.q.0..=self.q.1).flat_map(row)
    }
}

fn tiles() -> impl Strategy<Value = Tile> {
    (0..30, 0..5, 0..30, 0..5, -20..20).prop_map(|(q, h, kv, w, first)| Tile { q: (q, q + h), kv: (kv, kv + w), first })
}

/// Each step applies one operation to earlier values, which `a` and `b` pick from the newest.
fn mask_from(steps: &[(u8, usize, usize, i32)]) -> Expr {
    use BinaryOp::*;
    let mut ir = Builder::default();
    let mut ints: Vec<Id> = [Var::Head, Var::QIdx, Var::QPos, Var::KvPos].map(|var| ir.var(var)).to_vec();
    let mut bools = vec![ir.binary(Le, ints[3], ints[2])];
    for &(op, a, b, constant) in steps {
        let pick = |from: &[Id], back: usize| from[from.len() - 1 - back % from.len()];
        let (x, y, p, q) = (pick(&ints, a), pick(&ints, b), pick(&bools, a), pick(&bools, b));
        let constant = ir.int(constant);
        match usize::from(op) {
            op @ 0..7 => ints.push(ir.binary([Add, Sub, Mul, Div, Rem, Min, Max][op], x, y)),
            op @ 7..11 => ints.push(ir.binary([Add, Mul, Div, Rem][op - 7], x, constant)),
            op @ 11..13 => ints.push(ir.unary([UnaryOp::Neg, UnaryOp::Abs][op - 11], x)),
            13 => ints.push(ir.select(p, x, y)),
            14 => ints.push(ir.cast(p, Type::Int)),
            15 => ints.push(ir.load(0, DType::I32, &[x])),
            op @ 16..18 => bools.push(ir.binary([And, Or][op - 16], p, q)),
            18 => bools.push(ir.unary(UnaryOp::Not, p)),
            19 => bools.push(ir.select(p, q, bools[0])),
            op => bools.push(ir.binary([Lt, Le, Eq][op - 20], x, y)),
        }
    }
    let last = ir.binary([Lt, Le, Eq][steps.len() % 3], ints[ints.len() - 1], ints[steps[0].1 % ints.len()]);
    let root = ir.binary([And, Or][steps[0].2 % 2], last, bools[bools.len() - 1]);
    ir.finish(root)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_rule_agrees_with_every_element(
        steps in prop::collection::vec((0..23u8, 0..4usize, 0..6usize, prop_oneof![-9..9, Just(i32::MIN), Just(i32::MAX), Just(1 << 28)]), 1..9),
        tile in tiles(),
    ) {
        let mask = mask_from(&steps);
        let rule = TileRule::new(&mask);
        let (possibly, always) = (tile.holds(&rule.possibly), tile.holds(&rule.always));
        for element in tile.elements() {
            let mapped = rule.mapped.as_ref().is_none_or(|mapped| element.holds(mapped));
            prop_assert!(!element.holds(&mask) || (possibly && mapped));
            prop_assert!(element.holds(&mask) || !(always && mapped));
        }
    }

    #[test]
    fn causal_windows_are_decided_exactly(tile in tiles()) {
        let features = Features { causal: true, window_left: true, ..Features::default() };
        let mask = Variant { features, custom: None }.program().mask.unwrap();
        let rule = TileRule::new(&mask);
        prop_assert_eq!(&rule.mapped, &None);
        prop_assert_eq!(tile.holds(&rule.possibly), tile.elements().any(|element| element.holds(&mask)));
        prop_assert_eq!(tile.holds(&rule.always), tile.elements().all(|element| element.holds(&mask)));
    }
}

#[test]
fn only_the_loads_go_to_the_block_map() {
    let mask = |features| Variant { features, custom: None }.program().mask.unwrap();
    let padding = Features { key_padding: true, ..Features::default() };
    assert_eq!(TileRule::new(&mask(Features { causal: true, ..padding })).mapped, Some(mask(padding)));
}
