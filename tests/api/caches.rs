//! Pages, FP8, latent caches, lists of keys and drafts.

use attnsmith::{Cpu, E4M3, E5M2, Element, Inputs, Layout, Options, QkQuant, Tensor, check_status};

use crate::{Qkv, assert_invalid, assert_unsupported, list, plan, zeros};

/// The queries of [`Qkv::bnsd`], over 6 pages of 4 keys.
struct Paged<T> {
    q: Tensor<Cpu, f32>,
    cache: Tensor<Cpu, T>,
    table: Tensor<Cpu, i32>,
    lens: Tensor<Cpu, i32>,
}

impl<T: Element> Paged<T> {
    fn new() -> Self {
        Self { q: zeros(&[2, 4, 3, 8]), cache: zeros(&[6, 4, 2, 8]), table: zeros(&[2, 3]), lens: list(&[5, 12]) }
    }

    fn without_tables(&self) -> Inputs<'_, Cpu> {
        Inputs::new(self.q.view().untyped(), self.cache.view().untyped(), self.cache.view().untyped())
    }

    fn inputs(&self) -> Inputs<'_, Cpu> {
        self.without_tables().page_table(self.table.view()).kv_lens(self.lens.view())
    }
}

#[track_caller]
fn refused(inputs: Inputs<'_, Cpu>, words: &[&str]) {
    assert_invalid(plan(&Options::new(), &inputs), words);
}

#[test]
fn a_page_table_must_fit_the_batch_and_the_cache() {
    let paged = Paged::<f32>::new();
    refused(paged.without_tables().page_table(paged.table.view()), &["needs `kv_lens`"]);
    refused(paged.inputs().page_table(zeros(&[3, 3]).view()), &["`page_table`", "[2, max_pages]"]);
    refused(paged.inputs().page_table(zeros(&[3, 2]).view().transpose(0, 1).unwrap()), &["`page_table`", "stride 1"]);
    for (shape, words) in
        [(&[24, 2, 8][..], "[pages, page_size"), (&[6, 0, 2, 8], "at least one key"), (&[6, 2, 3, 8], "of the cache")]
    {
        refused(Paged::<f32> { cache: zeros(shape), ..Paged::new() }.inputs(), &[words]);
    }
}

#[test]
fn a_ragged_batch_over_pages_has_offsets_only_for_its_queries() {
    let (paged, offsets) = (Paged::<f32> { q: zeros(&[6, 4, 8]), ..Paged::new() }, list(&[0, 2, 6]));
    let plan = |inputs| plan(&Options::new().layout(Layout::Tnd), &inputs);
    assert_invalid(plan(paged.inputs()), &["needs `q_offsets`"]);
    assert_invalid(plan(paged.inputs().offsets(offsets.view(), offsets.view())), &["takes the place of `kv_offsets`"]);
    assert_eq!(plan(paged.inputs().q_offsets(offsets.view())).unwrap().out_shape(), [6, 4, 8]);
}

#[test]
fn only_the_pages_in_use_are_checked() {
    let check = |pages: [i32; 6], options: Options| {
        let paged = Paged::<f32> { table: Tensor::from_slice(&Cpu::new(), &pages, &[2, 3]).unwrap(), ..Paged::new() };
        plan(&options, &paged.inputs()).unwrap().check_indices(&Cpu::new(), &paged.inputs())
    };
    check([0, 1, -1, 3, 4, 5], Options::new()).unwrap();
    assert_invalid(check([0, 1, 2, 3, 4, 6], Options::new()), &["page_table[1, 2] is 6", "6 pages"]);
    assert_invalid(check([0, 1, 2, -1, 4, 5], Options::new()), &["page_table[1, 0] is -1"]);
    // The second sequence's first query is at key 9.
    check([0, 1, 2, -1, 4, 5], Options::new().window_left(5)).unwrap();
    assert_invalid(check([0, 1, 2, -1, 4, 5], Options::new().window_left(6)), &["page_table[1, 0] is -1"]);
}

#[test]
fn scales_belong_to_a_cache_of_one_fp8_type() {
    let (wide, narrow, other) = (Paged::<f32>::new(), Paged::<E4M3>::new(), Paged::<E5M2>::new());
    let (one, three) = (zeros(&[1]), zeros(&[3]));
    refused(wide.inputs().kv_scales(one.view(), one.view()), &["`k_scale`", "FP8"]);
    refused(narrow.inputs().kv_scales(one.view(), three.view()), &["`v_scale`", "[1] or [2]"]);
    let (q, k, v) = (wide.q.view().untyped(), narrow.cache.view().untyped(), other.cache.view().untyped());
    refused(Inputs::new(q, k, v), &["f32, e4m3 and e5m2"]);
    refused(Inputs::new(k, k, k), &["e4m3, e4m3 and e4m3"]);
}

#[test]
fn a_latent_caches_parts_must_add_up() {
    let (q, whole, part) = (zeros::<f32>(&[2, 4, 3, 8]), zeros::<f32>(&[2, 1, 5, 8]), zeros::<f32>(&[2, 1, 5, 6]));
    let apart =
        |rotary: &[usize]| plan(&Options::new(), &Inputs::latent_parts(q.view(), part.view(), zeros(rotary).view()));
    refused(Inputs::latent(q.view(), whole.view(), 9), &["`v_dim` is 9", "only 8"]);
    refused(Inputs::latent(q.view(), whole.view(), 0), &["head dim 0"]);
    assert_invalid(apart(&[2, 1, 5, 3]), &["head dim 8", "has 9"]);
    assert_invalid(apart(&[2, 1, 4, 2]), &["`rotary`", "only in the head dim"]);
    assert_eq!(apart(&[2, 1, 5, 2]).unwrap().out_shape(), [2, 4, 3, 6]);
}

#[test]
fn lists_and_trees_must_fit_the_queries() {
    let (qkv, indices) = (Qkv::bnsd(), zeros(&[2, 3, 2]));
    refused(qkv.inputs().indices(zeros(&[2, 2]).view()), &["`indices`", "[2, 3]"]);
    refused(qkv.inputs().indices(zeros(&[2, 3, 4, 2]).view()), &["`indices`", "[2, top_k]"]);
    refused(qkv.inputs().tree_mask(zeros(&[2, 3, 5]).view()), &["`tree_mask`", "[batch, q_len, q_len]"]);
    refused(qkv.inputs().tree_mask(zeros(&[2, 2, 2]).view()), &["`tree_mask`"]);
    let in_blocks = |keys, inputs| plan(&Options::new().index_block(keys), &inputs);
    assert_invalid(in_blocks(4, qkv.inputs()), &["no `indices`"]);
    assert_invalid(in_blocks(0, qkv.inputs().indices(indices.view())), &["`index_block` is 0"]);
}

#[test]
fn what_no_kernel_combines_is_refused_by_both_names() {
    let (qkv, fp8, indices) = (Qkv::bnsd(), Paged::<E4M3>::new(), zeros(&[2, 3, 2]));
    let (int8, sparse) = (Options::new().qk_quant(QkQuant::PerWarp), qkv.inputs().indices(indices.view()));
    assert_unsupported(plan(&int8, &fp8.inputs()), &["`qk_quant`", "`kv_dtype`"]);
    assert_unsupported(plan(&int8, &sparse), &["`qk_quant`", "`sparse`"]);
    assert_unsupported(plan(&int8.return_probs(true), &qkv.inputs()), &["`return_probs`", "`qk_quant`"]);
    assert_unsupported(plan(&Options::new().key_mass(2), &sparse), &["`key_mass`", "`indices`"]);
    let rng = zeros(&[2]);
    assert_unsupported(plan(&Options::new().dropout(0.1), &sparse.rng(rng.view())), &["`dropout`", "`sparse`"]);
}

#[test]
fn a_status_word_names_each_of_its_faults() {
    use attnsmith::__private::spec::status::{BAD_LENGTH, BAD_PAGE};
    check_status(0).unwrap();
    assert_invalid(check_status(BAD_PAGE | BAD_LENGTH), &["page", "length", "`check_indices`"]);
    assert_invalid(check_status(-1), &["set it to 0"]);
}
