import dataclasses
import threading

import jax
import numpy as np
import pytest

from pcsd_jax.hardware.layout import Layout
from pcsd_jax.learning import packing
from pcsd_jax.learning.packing import Collator, Packer, Row, Shape, bin_shapes, chat_shapes, lay_out
from pcsd_jax.model.pages import PAGE, tree_of

parents = jax.jit(tree_of, static_argnums=1)


def branching_rows(random, count, longest):
    """Each row begins with some part of an earlier one. Few distinct ids make accidental matches likely too."""
    sequences = [np.zeros(0, int)]
    for _ in range(count):
        earlier = sequences[random.integers(len(sequences))]
        new = random.integers(2, size=random.integers(2, longest // 2))
        sequences.append(np.r_[earlier[: random.integers(len(earlier) + 1)], new][:longest])
    cuts = [max(1, len(ids) - random.integers(1, 33)) for ids in sequences[1:]]
    return [Row(ids[:cut], ids[cut:]) for ids, cut in zip(sequences[1:], cuts, strict=True)]


@pytest.mark.parametrize("seed", range(12))
def test_every_row_is_laid_out_once_and_each_token_sees_exactly_its_own_past(seed):
    random = np.random.default_rng(seed)
    longest, tokens, devices = (random.choice(choices) for choices in ([40, 300, 1500], [64, 512, 4096], [1, 3]))
    shapes = bin_shapes(tokens, longest, 64, pads_rows=bool(seed % 2), several=bool(seed % 3))
    shapes = tuple(shape._replace(page=4 if seed % 4 > 1 else PAGE) for shape in shapes)
    rows = branching_rows(random, 60, longest + 50 * (seed > 8))  # Some rows are longer than was planned for.
    batches = list(Packer(devices, shapes).split(rows))
    assert all(len(batch.bins) == devices and (batch.shape in shapes or seed > 8) for batch in batches)
    assert_laid_out_rightly(rows, batches)


@pytest.mark.parametrize("seed", range(12))
def test_chats_keep_their_tokens_where_turns_end_inside_a_shared_page(seed):
    """Several chats have the same tokens, but their turns end in other places."""
    random, rows = np.random.default_rng(seed), []
    for ids in random.integers(1, 1000, size=(2, 200)).repeat(4, axis=0):
        ends = np.cumsum(random.integers(2, 40, size=5))
        rows += [Row(ids[: end - 1], ids[end - 1 : end]) for end in ends]
    packer = Packer(1 + seed % 2, chat_shapes(256, 200, 64), for_chats=True)
    assert_laid_out_rightly(rows, packer.split(rows))


@pytest.mark.parametrize("pads_rows", [False, True])
def test_rows_that_a_teachers_text_makes_too_long_still_share_it(pads_rows):
    rows = [Row(np.arange(600), np.full(10, reply)) for reply in range(4)]
    batches = list(Packer(1, bin_shapes(1024, 512, 64, pads_rows=pads_rows, several=True)).split(rows))
    assert len(batches) == 1
    assert_laid_out_rightly(rows, batches)


def assert_laid_out_rightly(rows, batches):
    seen = []
    for batch in batches:
        for members in batch.bins:
            pages, responses = lay_out(members, batch.shape, 32)
            tree = jax.device_get(parents(pages, 1))
            for row, place in zip(members, responses.place, strict=False):
                tokens, previous = responses.tokens[place[place >= 0]], responses.previous[place[place >= 0]]
                assert pages.ids[tokens].tolist() == row.response_ids.tolist() and place.max() < responses.count
                past = np.flatnonzero((np.arange(len(pages.ids)) <= tokens[-1]) & (tokens[-1] < pages.ends))
                assert pages.ids[past].tolist() == [*row.prompt_ids, *row.response_ids]
                assert pages.positions[past].tolist() == list(range(row.length))
                if batch.shape.page == PAGE:  # Recurrent layers get no smaller pages.
                    assert tree.parent[past[PAGE::PAGE] // PAGE].tolist() == (past[:-PAGE:PAGE] // PAGE).tolist()
                assert previous.tolist() == past[len(row.prompt_ids) - 1 : -1].tolist()
            assert not responses.mask[len(members) :].any()
            seen += members
    assert sorted(map(id, seen)) == sorted(map(id, rows))


@pytest.mark.parametrize(("devices", "tokens", "pads_rows"), [(1, 4096, False), (1, 6144, True), (8, 8192, False)])
def test_mini_batches_like_the_papers_compute_no_more_tokens_than_they_have(devices, tokens, pads_rows):
    """Prompts of about 500 tokens, which share only a header of 48; responses of about 130."""
    random = np.random.default_rng(0)
    packer = Packer(devices, bin_shapes(tokens, 2560, 256, pads_rows=pads_rows, several=True))
    real = computed = 0
    for _ in range(6):
        prompts, responses = (random.lognormal(np.log(x), spread, 250) for x, spread in ((440, 0.25), (124, 0.3)))
        rows = [
            Row(np.r_[np.arange(48), random.integers(1000, size=int(prompt))], np.ones(int(response), int))
            for prompt, response in zip(prompts, responses, strict=True)
        ]
        real += sum(row.length for row in rows)
        computed += sum(batch.tokens for batch in packer.split(rows))
    assert computed <= real


@pytest.mark.parametrize("pads_rows", [False, True])
@pytest.mark.parametrize(("tokens", "prompt", "replies"), [(3072, 500, 8), (10240, 500, 8), (10240, 1500, 32)])
def test_short_replies_to_one_prompt_are_packed_with_little_waste(tokens, prompt, replies, pads_rows):
    draw = np.random.default_rng(0).integers
    prompts = [draw(1000, size=prompt) for _ in range(256 // replies)]
    rows = [Row(ids, draw(1000, size=20)) for ids in prompts for _ in range(replies)]
    batches = list(Packer(1, bin_shapes(tokens, 2560, 256, pads_rows=pads_rows, several=True)).split(rows))
    needed = len(prompts) * prompt + len(rows) * 32  # each prompt once, and two pages for each reply
    assert sum(batch.tokens for batch in batches) < 1.6 * needed


def test_the_host_lays_out_the_next_micro_batch_while_a_launch_blocks(monkeypatch):
    layout, laid_out, overlapped = Layout(jax.devices()[:1]), threading.Semaphore(0), []
    layout.choices = dataclasses.replace(layout.choices, launch_blocks=True)
    monkeypatch.setattr(packing, "lay_out", lambda *args: (lay_out(*args), laid_out.release())[0])

    def call(batch, pages, responses):
        if not overlapped:
            overlapped.append(all(laid_out.acquire(timeout=30) for _ in range(2)))
        return np.asarray(pages.ids)[:, None, 4:]

    rows = [Row(np.zeros(4, int), np.full(3, index)) for index in range(3)]
    results = Collator(layout, Packer(1, (Shape(PAGE, 1, PAGE),)), 4).run(rows, call)
    assert overlapped == [True] and all((results[row] == row.response_ids).all() for row in rows)
