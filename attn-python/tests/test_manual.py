"""The manual's Python examples and links, and the names that the package promises."""

import inspect
import pydoc
import re
from pathlib import Path

import pytest
import torch

import attnsmith
import attnsmith.distributed

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "benches/peers/README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = re.compile(r"^```(\S*)\n(.*?)^```", re.DOTALL | re.MULTILINE)

PROMISED = {
    "attnsmith": "alibi_slopes attention cache check_status explain flash_attn_func flash_attn_varlen_func "
    "flash_attn_with_kvcache merge sageattn scaled_dot_product_attention stats steps warm",
    "attnsmith.cache": "CacheShape ContiguousCache PagedCache SequenceId",
    "attnsmith.cache.ContiguousCache": "attention capacity compress destination extend length position restore "
    "set_scales truncate",
    "attnsmith.cache.PagedCache": "attention compress create destination extend fork free free_pages length "
    "pages_needed position restore set_scales truncate",
    "attnsmith.distributed": "causal_split ring_attention shard unshard",
    "attnsmith.steps": "Destination Rope Weights append compact locate page_table project project_append "
    "quantise_weights restore rotate select_keys",
}


@pytest.mark.parametrize("path", PROMISED)
def test_the_public_names_are_those_promised_and_have_docstrings(path):
    owner = pydoc.locate(path)
    names = owner.__all__ if inspect.ismodule(owner) else [name for name in dir(owner) if not name.startswith("_")]
    assert sorted(names) == sorted(PROMISED[path].split())
    assert [name for name in names if not getattr(owner, name).__doc__] == []


def run_examples(page):
    """In order and in one namespace, as a reader would type them."""
    blocks = [code for language, code in CODE.findall((ROOT / page).read_text("utf-8")) if language == "python"]
    assert blocks
    names = {}
    for code in blocks:
        exec(compile(code, page, "exec"), names)  # noqa: S102 (the code is the manual's)
    return names


@pytest.mark.cpu_only
def test_the_python_pages_examples():
    names = run_examples("docs/python.md")
    # The last attends over a cache, where a sequence's first query sees only its own value.
    torch.testing.assert_close(names["out"][0, 0], names["v"][0, 0].to(torch.float8_e4m3fn).float())


@pytest.mark.cpu_only
@pytest.mark.weights
def test_the_examples_with_a_model():
    assert run_examples("README.md")["model"].config._attn_implementation == "attnsmith"
    run_examples("docs/transformers.md")
    assert attnsmith.stats() == {"served": 30, "passed_on": {}}


def prose(page):
    return CODE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.cpu_only
def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
