//! The wrapper's `Inputs`: a field for each tensor and parameter that the spec asks for.

use attn_spec::{DType, FullMask, Layout, MaskMode, Param, ParamKind, Setting};
use proc_macro2::TokenStream;
use quote::quote;

use super::identifier;
use super::literal::ToRust;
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
    let (start, offsets, scales) = (start(spec), offsets(spec), scales(spec));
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
                let inputs = #start;
                #offsets
                #scales
                #(#extras)*
                inputs #(#params)*
            }
        }
    }
}

/// The fields that are not the spec's own parameters.
pub fn input_names(spec: &Spec) -> Vec<String> {
    let fields = operands(spec, &quote!()).into_iter().chain(extras(spec, &quote!()));
    fields.filter(|field| !matches!(field.presence, Presence::Never)).map(|field| field.name).collect()
}

fn start(spec: &Spec) -> TokenStream {
    if !spec.latent {
        return quote!(::attnsmith::Inputs::new(self.q.untyped(), self.k.untyped(), self.v.untyped()));
    }
    let v_dim = spec.v_dim.map_or_else(|| quote!(self.k.shape().last().copied().unwrap_or(0)), |dim| dim.to_rust());
    quote!(match self.k_rotary {
        Some(rotary) => ::attnsmith::Inputs::latent_parts(self.q, self.k, rotary),
        None => ::attnsmith::Inputs::latent(self.q, self.k, #v_dim),
    })
}

fn offsets(spec: &Spec) -> TokenStream {
    match (spec.layout, spec.paged) {
        (Layout::Tnd, Setting::Off) => quote!(let inputs = inputs.offsets(self.q_offsets, self.kv_offsets);),
        (Layout::Tnd, Setting::On) => quote!(let inputs = inputs.q_offsets(self.q_offsets);),
        (Layout::Tnd, _) => quote!(let inputs = match self.kv_offsets {
            Some(kv_offsets) => inputs.offsets(self.q_offsets, kv_offsets),
            None => inputs.q_offsets(self.q_offsets),
        };),
        _ => quote!(),
    }
}

fn scales(spec: &Spec) -> Option<TokenStream> {
    let hand_over =
        quote!(let inputs = match self.kv_scales { Some([k, v]) => inputs.kv_scales(k, v), None => inputs };);
    (spec.kv_dtypes != [None]).then_some(hand_over)
}

pub fn rust_type(dtype: DType) -> TokenStream {
    let name = identifier(&if dtype.is_fp8() { dtype.name().to_uppercase() } else { dtype.name().to_owned() });
    if matches!(dtype, DType::F16 | DType::Bf16 | DType::E4M3 | DType::E5M2) {
        quote!(::attnsmith::#name)
    } else {
        quote!(#name)
    }
}

/// Q, K, V, and what goes with them in pairs.
fn operands(spec: &Spec, element: &TokenStream) -> Vec<Field> {
    let shape = |side: &str, dim: &str| match spec.layout {
        Layout::Tnd => format!("`[{side}_tokens, {side}_heads, {dim}]`"),
        Layout::Bsnd => format!("`[batch, {side}_len, {side}_heads, {dim}]`"),
        _ => format!("`[batch, {side}_heads, {side}_len, {dim}]`"),
    };
    let stored = match spec.kv_dtypes[..] {
        [only] => only.map_or_else(|| element.clone(), rust_type),
        _ => quote!(::attnsmith::Untyped),
    };
    let cached = |name: &str, dim: &str, remark: &str, presence| {
        let pages = format!("`[pages, page_size, kv_heads, {dim}]`");
        let shape = match spec.paged {
            Setting::Off => shape("kv", dim),
            Setting::On => pages,
            _ => format!("{}, or with a page table {pages}", shape("kv", dim)),
        };
        Field::view(name, &(shape + remark), stored.clone(), presence)
    };
    let optional = |can_have: bool| if can_have { Presence::Optional } else { Presence::Never };
    let ragged = spec.layout == Layout::Tnd;
    let unpaged = presence(spec.paged.states().iter().map(|paged| ragged && !paged));
    let (about, ty) =
        (" For a cache in FP8: K's and V's, each `[1]` or `[kv_heads]`.", quote!([::attnsmith::View<'a, D, f32>; 2]));
    vec![
        Field::view("q", &shape("q", "qk_dim"), element.clone(), Presence::Always),
        cached(
            "k",
            "qk_dim",
            if spec.latent { ". Its first `v_dim` channels are the values" } else { "" },
            Presence::Always,
        ),
        cached("v", "v_dim", "", presence([!spec.latent])),
        cached("k_rotary", "qk_dim - v_dim", ", if `k` has only the first `v_dim` channels", optional(spec.latent)),
        Field::view("q_offsets", "`[batch + 1]`: where each sequence's queries start", quote!(i32), presence([ragged])),
        Field::view("kv_offsets", "`[batch + 1]`: where each sequence's keys start", quote!(i32), unpaged),
        Field {
            name: "kv_scales".to_owned(),
            about: about.to_owned(),
            ty,
            presence: optional(spec.kv_dtypes != [None]),
        },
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
    let with_pages = |&lens: &bool| spec.paged.states().iter().map(move |&paged| lens || paged);
    let has_lens = presence(spec.kv_lens.states().iter().flat_map(with_pages));
    vec![
        Field::view("kv_lens", "`[batch]`: the keys in use in each sequence", quote!(i32), has_lens),
        Field::view("page_table", "`[batch, max_pages]`: each sequence's pages", quote!(i32), when(spec.paged)),
        Field::view(
            "indices",
            "The keys that each query reads: see `attnsmith::Inputs::indices`",
            quote!(i32),
            when(spec.sparse),
        ),
        Field::view(
            "tree_mask",
            "`[batch, q_len, q_len]`: the drafts that each draft sees",
            quote!(bool),
            when(spec.tree_mask),
        ),
        Field::view("rng", "`[2]`: the seed and the offset of dropout", quote!(i64), when(spec.dropout)),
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
