//! A spec's `params`, `score` and `mask`.

use std::sync::Arc;

use attn_spec::ir::Expr;
use attn_spec::{Custom, MaskMode, Param};

use super::check::Checker;
use super::value::{Data, Value};
use crate::diagnostic::{Fault, Place};
use crate::expr::{Role, check_param, compile, lex, offset, parse_kind, unused};

/// The wrapper's own fields, but for those that no parameter anywhere can be named after.
const INPUTS: [&str; 7] = ["q", "k", "v", "q_offsets", "kv_offsets", "kv_lens", "sinks"];

impl Checker<'_> {
    pub fn custom(&mut self) -> Option<Arc<Custom>> {
        let earlier_faults = self.faults.len();
        let (params, places): (Vec<Param>, Vec<Place>) = self.optional("params", params).into_iter().flatten().unzip();
        // Without its parameters, every use of one would be a second error.
        if self.faults.len() > earlier_faults {
            return None;
        }
        let [score, mask] =
            [Role::Score, Role::Mask].map(|role| self.optional(role.name(), |value| expression(role, value, &params)));
        let custom = Custom { params, score, mask };
        if self.faults.len() == earlier_faults {
            self.faults.extend(unused(&custom).into_iter().map(|(slot, message)| places[slot].fault(message)));
        }
        (custom.score.is_some() || custom.mask.is_some()).then(|| Arc::new(custom))
    }
}

/// In order of name.
fn params(value: &Value) -> Result<Vec<(Param, Place)>, Fault> {
    let Data::Table(fields) = &value.data else { return Err(value.expected("a table of names and types")) };
    let mut params: Vec<Param> = Vec::new();
    for field in fields {
        let written = field.value.text().map_err(|_| field.value.expected("a type, such as \"f32\" or \"[[i32]]\""));
        let kind = written.and_then(|text| parse_kind(text).map_err(|message| field.value.place.fault(message)));
        let param = Param { name: field.name.clone(), kind: kind.map_err(|fault| misplaced(&field.name, fault))? };
        check_param(&param, &params).map_err(|message| field.place.fault(message))?;
        if INPUTS.contains(&field.name.as_str()) {
            return Err(field.place.fault(format!("parameter `{}` has an input's name; choose another", field.name)));
        }
        params.push(param);
    }
    let mut placed: Vec<(Param, Place)> = params.into_iter().zip(fields.iter().map(|field| field.place)).collect();
    placed.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    Ok(placed)
}

/// In TOML, every line after `[params]` belongs to it, which is easy to miss.
fn misplaced(name: &str, fault: Fault) -> Fault {
    if super::check::FIELDS.contains(&name) && matches!(fault.place, Place::Byte(_)) {
        return fault.place.fault(format!("`{name}` is read as a parameter here; move it above `[params]`"));
    }
    fault
}

fn expression(role: Role, value: &Value, params: &[Param]) -> Result<Expr, Fault> {
    match &value.data {
        Data::Code(tokens) => {
            compile(role, tokens.clone(), params).map_err(|error| Place::Token(error.span()).fault(error))
        }
        Data::Text(text, _) if role == Role::Mask && params.is_empty() && text.parse::<MaskMode>().is_ok() => {
            Err(value
                .place
                .fault(format!("this field is an expression; for a mask tensor write `mask_mode = {text:?}`")))
        }
        Data::Text(text, start) => lex(text)
            .and_then(|tokens| compile(role, tokens, params))
            .map_err(|error| start.map_or(value.place, |start| Place::Byte(start + offset(text, &error))).fault(error)),
        _ => Err(value.expected("an expression in quotes")),
    }
}
