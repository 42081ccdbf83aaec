//! The typed wrapper. Types hold a call to what they can express of the spec, and its `Signature` to the rest.

use proc_macro2::TokenStream;
use quote::quote;

use super::inputs::{inputs, rust_type};
use super::literal::ToRust;
use super::rows::custom_name;
use crate::Spec;

/// The lines of the module's documentation.
pub fn description(spec: &Spec) -> Vec<String> {
    let title = format!(" The `{}` attention, in layout {}. Its keys are:", spec.name, spec.layout);
    [title, String::new()].into_iter().chain(spec.keys().iter().map(|key| format!(" - `{key}`"))).collect()
}

/// The module's public items.
pub fn items(spec: &Spec) -> TokenStream {
    let Generics { element, parameter, bound, definition } = Generics::of(spec);
    let (inputs, signature) = (inputs(spec, &element, &parameter), signature(spec));
    let backward = spec.backward.then(|| {
        quote! {
            /// Checks a call against the spec, and plans its gradients. Run the plan with [`Inputs::untyped`].
            pub fn plan_backward<D: ::attnsmith::Device, #bound>(
                device: &D,
                options: &::attnsmith::Options,
                inputs: &Inputs<'_, D, #parameter>,
            ) -> ::attnsmith::Result<::attnsmith::BackwardPlan<D>> {
                SIGNATURE.plan_backward(&kernels::TABLE, device, options, &inputs.untyped())
            }
        }
    });
    quote! {
        #definition
        #inputs

        /// The options that the spec fixes. Set the others on the result.
        pub fn options() -> ::attnsmith::Options {
            SIGNATURE.options()
        }

        /// Plans a call and runs it into a new tensor. To repeat a call without allocating, keep a [`Plan`].
        pub fn forward<D: ::attnsmith::Device, #bound>(
            device: &D,
            options: &::attnsmith::Options,
            inputs: &Inputs<'_, D, #parameter>,
        ) -> ::attnsmith::Result<::attnsmith::Tensor<D, #element>> {
            runtime::signature::forward(&Plan::new(device, options, inputs)?.0, device, &inputs.untyped())
        }

        #backward

        /// An `attnsmith::Plan` that takes this spec's [`Inputs`].
        #[derive(Debug)]
        pub struct Plan<D: ::attnsmith::Device>(::attnsmith::Plan<D>);

        impl<D: ::attnsmith::Device> Plan<D> {
            /// Checks a call against the spec, selects its kernels and sizes its workspace.
            pub fn new<#bound>(
                device: &D,
                options: &::attnsmith::Options,
                inputs: &Inputs<'_, D, #parameter>,
            ) -> ::attnsmith::Result<Self> {
                SIGNATURE.plan(&kernels::TABLE, device, options, &inputs.untyped()).map(Self)
            }

            /// Checks the tensors against the plan and enqueues the work, without allocating or waiting for a GPU.
            pub fn run<#bound>(
                &self,
                device: &D,
                inputs: &Inputs<'_, D, #parameter>,
                outputs: ::attnsmith::Outputs<'_, D>,
                workspace: &mut ::attnsmith::Workspace<D>,
            ) -> ::attnsmith::Result<()> {
                self.0.run(device, &inputs.untyped(), outputs, workspace)
            }
        }

        impl<D: ::attnsmith::Device> ::std::ops::Deref for Plan<D> {
            type Target = ::attnsmith::Plan<D>;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        static SIGNATURE: runtime::signature::Signature = #signature;
    }
}

/// How the wrapper names the type of Q. With one `dtype` it is that type, and all the rest is empty.
#[derive(Default)]
struct Generics {
    element: TokenStream,
    parameter: TokenStream,
    bound: TokenStream,
    definition: TokenStream,
}

impl Generics {
    fn of(spec: &Spec) -> Self {
        if let [only] = spec.dtypes[..] {
            return Self { element: rust_type(only), ..Self::default() };
        }
        let types = spec.dtypes.iter().copied().map(rust_type);
        let definition = quote! {
            /// The element types that the spec lists.
            pub trait Element: ::attnsmith::Element {}
            #(impl Element for #types {})*
        };
        Self { element: quote!(T), parameter: quote!(T), bound: quote!(T: Element), definition }
    }
}

fn signature(spec: &Spec) -> TokenStream {
    let (name, layout, true_hides) = (&spec.name, spec.layout.to_rust(), spec.true_hides);
    let (dims, group_size) = (spec.dims().collect::<Vec<_>>().to_rust(), spec.group_size.to_rust());
    let (causal, softcap, mask_modes) = (spec.causal.to_rust(), spec.softcap.to_rust(), spec.mask_modes.to_rust());
    let (window_left, window_right) = (spec.window_left.to_rust(), spec.window_right.to_rust());
    let (dropout, kv_dtypes, quants) = (spec.dropout.to_rust(), spec.kv_dtypes.to_rust(), spec.quants.to_rust());
    let custom = spec.custom.as_ref().map(|_| custom_name(name));
    let custom = custom.map_or_else(|| quote!(None), |function| quote!(Some(kernels::#function)));
    quote! {
        runtime::signature::Signature {
            name: #name,
            layout: #layout,
            dims: &#dims,
            group_size: #group_size,
            causal: #causal,
            window_left: #window_left,
            window_right: #window_right,
            softcap: #softcap,
            mask_modes: &#mask_modes,
            true_hides: #true_hides,
            custom: #custom,
            dropout: #dropout,
            kv_dtypes: &#kv_dtypes,
            quants: &#quants,
        }
    }
}
