//! The wrapper's `Inputs`: a field for each tensor and parameter that the spec asks for.

use attn_spec::{DType, FullMask, Layout, MaskMode, Param, ParamKind, Setting};
use proc_macro2::TokenStream;
use quote::quote;

use super::identifier;
use crate::Spec;

/// Which of a spec's calls have a tensor.
#[derive(Clone, Copy)]
enum Presence {
    Never,
    Always,
    Optional,
}

struct Field {
    name: String,
    about: String,
    ty: TokenStream,
    presence: Presence,
}

impl Field {
    fn view(name: &str, about: &str, element: TokenStream, presence: Presence) -> Self {
        let ty = quote!(::attnsmith::View<'a, D, #element>);
        Self { name: name.to_owned(), about: format!(" {about}."), ty, presence }
    }

    fn declaration(&self) -> TokenStream {
        let (name, about, ty) = (identifier(&self.name), &self.about, &self.ty);
        match self.presence {
            Presence::Never => quote!(),
            Presence::Always => quote!(#[doc = #about] pub #name: #ty,),
            Presence::Optional => quote!(#[doc = #about] pub #name: Option<#ty>,),
        }
    }

    /// The statement that passes it to the method of its name.
    fn hand_over(&self) -> TokenStream {
        let name = identifier(&self.name);
        match self.presence {
            Presence::Never => quote!(),
            Presence::Always => quote!(let inputs = inputs.#name(self.#name);),
            Presence::Optional => {
                quote!(let inputs = match self.#name { Some(view) => inputs.#name(view), None => inputs };)
            }
        }
    }
}

/// The struct and its conversion. `element` is the type of Q, and `parameter` declares it if it is generic.
pub fn inputs(spec: &Spec, element: &TokenStream, parameter: &TokenStream) -> TokenStream {
    let params = spec.custom.as_ref().map_or(&[][..], |custom| &custom.params);
    let (operands, extras) = (operands(spec, element), extras(spec, element));
    let own: Vec<Field> = params.iter().map(param).collect();
    let declarations = operands.iter().chain(&extras).chain(&own).map(Field::declaration);
    let offsets = (spec.layout == Layout::Tnd).then(|| quote!(.offsets(self.q_offsets, self.kv_offsets)));
    let extras = extras.iter().map(Field::hand_over);
    let params = params.iter().map(|Param { name, .. }| {
        let field = identifier(name);
        quote!(.param(#name, self.#field))
    });
    quote! {
        /// What a call reads. Every tensor is in the memory of the device that runs it.
        #[derive(Clone, Debug)]
        pub struct Inputs<'a, D, #parameter> {
            #(#declarations)*
        }

        impl<'a, D, #parameter> Inputs<'a, D, #parameter> {
            /// The same inputs, as `attnsmith::Kernels` and `attnsmith::Plan` take them.
            pub fn untyped(&self) -> ::attnsmith::Inputs<'a, D> {
                let inputs = ::attnsmith::Inputs::new(self.q, self.k, self.v) #offsets;
                #(#extras)*
                inputs #(#params)*
            }
        }
    }
}

pub fn rust_type(dtype: DType) -> TokenStream {
    let name = identifier(dtype.name());
    if matches!(dtype, DType::F16 | DType::Bf16) { quote!(::attnsmith::#name) } else { quote!(#name) }
}

/// Q, K, V and their offsets.
fn operands(spec: &Spec, element: &TokenStream) -> Vec<Field> {
    let operand = |name: &str, side: &str, dim: &str| {
        let shape = match spec.layout {
            Layout::Tnd => format!("`[{side}_tokens, {side}_heads, {dim}]`"),
            Layout::Bsnd => format!("`[batch, {side}_len, {side}_heads, {dim}]`"),
            _ => format!("`[batch, {side}_heads, {side}_len, {dim}]`"),
        };
        Field::view(name, &shape, element.clone(), Presence::Always)
    };
    let ragged = presence([spec.layout == Layout::Tnd]);
    vec![
        operand("q", "q", "qk_dim"),
        operand("k", "kv", "qk_dim"),
        operand("v", "kv", "v_dim"),
        Field::view("q_offsets", "`[batch + 1]`: where each sequence's queries start", quote!(i32), ragged),
        Field::view("kv_offsets", "`[batch + 1]`: where each sequence's keys start", quote!(i32), ragged),
    ]
}

/// The tensors of built-in features.
fn extras(spec: &Spec, element: &TokenStream) -> Vec<Field> {
    let modes = |has: fn(&MaskMode) -> bool| presence(spec.mask_modes.iter().map(has));
    let when = |setting: Setting| presence(setting.states().iter().copied());
    let kinds: Vec<FullMask> = spec.mask_modes.iter().filter_map(|mode| mode.full).collect();
    let mask_type = match kinds.first().filter(|first| kinds.iter().all(|kind| kind == *first)) {
        Some(FullMask::Boolean) => quote!(bool),
        Some(FullMask::Additive) => element.clone(),
        Some(FullMask::AdditiveOf(dtype)) => rust_type(*dtype),
        None => quote!(::attnsmith::Untyped),
    };
    let padding = format!("`[batch, kv_len]`: true for the keys to {}", if spec.true_hides { "hide" } else { "use" });
    let mask = "Broadcasts, right-aligned, to `[batch, q_heads, q_len, kv_len]`";
    vec![
        Field::view("kv_lens", "`[batch]`: the keys in use in each sequence", quote!(i32), when(spec.kv_lens)),
        Field::view("key_padding", &padding, quote!(bool), modes(|mode| mode.key_padding)),
        Field::view("mask", mask, mask_type, modes(|mode| mode.full.is_some())),
        Field::view("alibi_slopes", "`[q_heads]`: see `attnsmith::alibi_slopes`", quote!(f32), when(spec.alibi)),
        Field::view("sinks", "`[q_heads]`: a logit for each head that has no value", quote!(f32), when(spec.sinks)),
    ]
}

fn param(Param { name, kind }: &Param) -> Field {
    match *kind {
        ParamKind::Tensor { dtype, rank } => {
            Field::view(name, &format!("The spec's own tensor, of rank {rank}"), rust_type(dtype), Presence::Always)
        }
        ParamKind::Scalar(ty) => {
            let (about, ty) = (" The spec's own scalar.".to_owned(), identifier(ty.name()));
            Field { name: name.clone(), about, ty: quote!(#ty), presence: Presence::Always }
        }
    }
}

/// From whether each kind of call has a tensor.
fn presence(calls: impl IntoIterator<Item = bool>) -> Presence {
    let calls: Vec<bool> = calls.into_iter().collect();
    match (calls.contains(&true), calls.contains(&false)) {
        (true, true) => Presence::Optional,
        (true, false) => Presence::Always,
        (false, _) => Presence::Never,
    }
}
