//! A case in one line, for reports.

use std::fmt;

use attn_spec::Align;

use crate::case::{Case, Memory, Values};
use crate::features::Backward;
use crate::image::Strides;

/// What the kernel's name doesn't tell, as briefly as it can be said.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [batch, q_heads, q_len, kv_len] = self.score_shape();
        let Self { layout, kv_heads, qk_dim, v_dim, .. } = self;
        write!(f, "{layout} b{batch} h{q_heads}/{kv_heads} {q_len}x{kv_len} d{qk_dim}/{v_dim}")?;
        let Memory { q, k, v, out, grad_out, grads, stats, mask } = self.memory;
        let names = ["q", "k", "v", "out", "grad_out", "grads", "stats", "mask"];
        let strides = names
            .into_iter()
            .zip([q, k, v, out, grad_out, grads, stats, mask])
            .find(|(_, strides)| *strides != Strides::Compact);
        let details = [
            (self.is_ragged() && batch <= 8).then(|| format!("{:?}", self.lens)),
            self.kv_lens.as_ref().map(|lens| format!("kv_lens{:?}", &lens[..lens.len().min(8)])),
            (self.align != Align::BottomRight).then(|| format!("{:?}", self.align)),
            self.scale.map(|scale| format!("scale={scale}")),
            self.softcap.map(|cap| format!("cap={cap}")),
            self.window_left.map(|keys| format!("left={keys}")),
            self.window_right.map(|keys| format!("right={keys}")),
            self.key_padding.map(|pattern| format!("padding={pattern:?}")),
            self.mask.map(|mask| format!("mask={:?}[{}]", mask.pattern, mask.axes)),
            self.pages.map(|pages| format!("page={}", pages.size)),
            self.fp8.map(|fp8| format!("scales={:?}", fp8.scales)),
            self.latent.map(|latent| format!("{latent:?}")),
            self.sparse.map(|sparse| format!("{sparse:?}")),
            self.int8.filter(|int8| !int8.smooth_k).map(|_| "unsmoothed".to_owned()),
            self.dropout.map(|dropout| format!("dropout={}", dropout.probability)),
            self.backward.filter(|it| *it != Backward::default()).map(|backward| format!("{backward:?}")),
            self.invariant.then(|| "invariant".to_owned()),
            self.key_mass.map(|queries| format!("key_mass={queries}")),
            self.probs.then(|| "probs".to_owned()),
            (!self.lse).then(|| "no_lse".to_owned()),
            (self.values != Values::Random).then(|| format!("{:?}", self.values)),
            strides.map(|(name, strides)| format!("{name}={strides:?}")),
        ];
        details.into_iter().flatten().try_for_each(|detail| write!(f, " {}", detail.replace(' ', "")))
    }
}
