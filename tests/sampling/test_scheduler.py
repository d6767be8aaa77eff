"""The scheduler without devices: what it computes, and whether its work would leave the right things in the cache."""

import runpy

import numpy as np
import pytest
from tiny import ROOT

from pcsd_jax.hardware.devices import CHOICES
from pcsd_jax.sampling.work import CACHE_BLOCK, Copy, Decode, Prefill, Request, SamplerShape


class DryStream(runpy.run_path(ROOT / "benchmarks/dry_run.py")["DryStream"]):
    """Notes each (program, size): the size is a device's tokens for "prefill" and its rows for "decode"."""

    calls = frozenset()

    def launch(self):
        super().launch()
        for work in self.launched:
            size = work.ids.size if isinstance(work, Prefill) else len(work[0])
            self.calls |= {(type(work).__name__.lower(), size // self._scheduler.devices)}


def tokens(count, *seed):
    return np.random.default_rng(seed).integers(1000, 2000, count, dtype=np.int32)


def play(stream, episodes, turns, live, next_prompt, lengths=(20, 60), after_launch=lambda requests: None):
    """Plays as the player does: an episode's next request comes one sync after its response."""
    rng, unstarted = np.random.default_rng(0), list(range(episodes))
    stepping, asked, played = [], {}, {episode: [] for episode in range(episodes)}
    while unstarted or stepping or asked:
        while unstarted and len(stepping) + len(asked) < live:
            stepping.append(unstarted.pop(0))
        stream.launch()
        after_launch(asked)
        for episode in stepping:
            if len(played[episode]) < turns:
                prompt, seed = next_prompt(episode, played[episode]), (episode, len(played[episode]))
                asked[episode] = Request(episode, prompt, seed, int(rng.integers(*lengths)))
                stream.submit(asked[episode])
        stepping = []
        for response in stream.collect():
            played[response.tag].append(np.concatenate([asked.pop(response.tag).prompt, response.ids]))
            stepping.append(response.tag)
    return played


def chat(episode, past):
    """Groups of four episodes begin with one prompt, and all prompts with one header."""
    if not past:
        return np.concatenate([tokens(100, 0), tokens(70, 1, episode // 4)])
    return np.concatenate([past[-1], tokens(40, 2, episode, len(past))])


def rebuilt(episode, past):
    own = tokens(250 + 37 * len(past) % 100, 2, episode, len(past)) if past else tokens(0)
    return np.concatenate([chat(episode, []), own])


@pytest.mark.parametrize(("platform", "devices", "slots"), [("cpu", 1, 8), ("tpu", 4, 2)])
@pytest.mark.parametrize("episodes", [8, 28])
@pytest.mark.parametrize("recurrent", [False, True])
def test_a_chat_of_ten_turns_prefills_each_token_once(platform, devices, slots, episodes, recurrent):
    stream = DryStream(SamplerShape(slots, 1200, 60, recurrent=recurrent), CHOICES[platform], devices)
    play(stream, episodes, 10, devices * slots, chat)
    later_turns = episodes * 9 * 40  # only the new messages
    assert later_turns < stream.statistics.prefill_tokens <= later_turns + episodes * 170
    assert stream.statistics.prompt_tokens > 10 * stream.statistics.prefill_tokens


@pytest.mark.parametrize(("recurrent", "headers"), [(False, 1), (True, 3)])  # No state is saved at a header's end.
def test_identical_prompts_and_common_headers_are_prefilled_once(recurrent, headers):
    stream = DryStream(SamplerShape(8, 400, 60, recurrent=recurrent), CHOICES["gpu"], 1)
    play(stream, 12, 1, 12, chat)
    assert stream.statistics.prefill_tokens == headers * 100 + 3 * 69


def test_prefills_on_eight_chips_are_mostly_real_tokens():
    stream = DryStream(SamplerShape(16, 2048, 512), CHOICES["tpu"], 8)
    play(stream, 128, 8, 128, rebuilt, lengths=(60, 200))
    statistics = stream.statistics
    assert statistics.prefill_padding < 0.4 * statistics.prefill_tokens
    assert set(stream.calls) == {("copy", 16), ("prefill", 256), ("decode", 16)}


def test_on_a_cpu_the_last_responses_are_decoded_in_fewer_rows():
    stream = DryStream(SamplerShape(16, 400, 200, sync_tokens=1), CHOICES["cpu"], 1)
    play(stream, 16, 1, 16, chat, lengths=(10, 200))
    assert {size for name, size in stream.calls if name == "decode"} == {16, 8, 1}


@pytest.mark.parametrize(
    ("platform", "devices", "slots", "live"), [("cpu", 1, 8, 16), ("tpu", 2, 8, 16), ("cpu", 2, 4, 20)]
)
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_row_is_decoded_on_its_own_prompt(platform, devices, slots, live, recurrent):
    """Does the work on a cache that holds ids instead of keys and values, and as its states the ids they have read."""
    shape = SamplerShape(slots, 1000, 60, recurrent=recurrent)
    stream, cache = DryStream(shape, CHOICES[platform], devices), np.full((devices, slots, shape.capacity), -1)
    checked, states, saved = set(), {}, {}

    def prompts(episode, past):
        """Chats, prompts that repeat, and prompts that part from an earlier one at any place."""
        rng = np.random.default_rng((episode // 2, len(past)))
        if episode % 3 == 0 or not past:
            return chat(episode, past)
        return np.concatenate(
            [tokens(900, 5, rng.integers(2))[: rng.integers(1, 700)], tokens(rng.integers(2) * 90, episode)]
        )

    def do_work(asked):
        by_key = {np.random.SeedSequence(x.seed).generate_state(2).tobytes(): x for x in asked.values()}
        for work in stream.launched:
            for index, row in enumerate(zip(*work, strict=True)):
                device = index * devices // len(work[0])
                own, row = cache[device], type(work)(*row)
                if isinstance(row, Copy):
                    end = row.length + -row.length % min(CACHE_BLOCK, shape.capacity)
                    own[row.target, :end] = own[row.source, :end]
                    if row.length:
                        states[device, row.target] = saved[device, row.target] = saved.get((device, row.source), [])
                elif isinstance(row, Prefill) and row.length:
                    assert (own[row.slot, : row.start] >= 0).all()
                    before = states.get((device, row.slot), []) if row.start else []
                    states[device, row.slot] = saved[device, row.slot] = [*before, *row.ids[: row.length]]
                    own[row.slot, row.start : row.start + shape.chunk] = np.where(
                        np.arange(shape.chunk) < row.length, row.ids, -1
                    )
                elif isinstance(row, Decode) and row.budget:
                    request, steps = by_key[row.key.tobytes()], min(row.budget, shape.sync_tokens)
                    made_up = (row.key[0] + np.arange(len(request.prompt) - 1, row.position + steps)) % 1000
                    sequence = np.concatenate([request.prompt, made_up])[: row.position + steps]
                    assert own[row.slot, : row.position].tolist() == sequence[: row.position].tolist()
                    assert row.token == sequence[row.position]
                    own[row.slot, row.position : row.position + steps] = sequence[row.position :]
                    if recurrent and row.position:
                        assert states[device, row.slot] == sequence[: row.position].tolist()
                    states[device, row.slot] = sequence.tolist()
                    checked.add(request.seed)

    play(stream, 24, 6, live, prompts, lengths=(1, 40), after_launch=do_work)
    assert len(checked) == 24 * 6 and any(name == "copy" for name, _ in stream.calls)


@pytest.mark.parametrize("sync_tokens", [1, 3, 8])
def test_a_stop_rule_cuts_at_the_same_place_however_often_the_host_looks(sync_tokens):
    stream, responses = DryStream(SamplerShape(1, 9, 30, sync_tokens), CHOICES["cpu"], 1), []
    stream.submit(Request(0, tokens(9), (0,), 30, stop=lambda ids: len(ids) - 1 if len(ids) > 4 else None))
    while not responses:
        stream.launch()
        responses = stream.collect()
    assert len(responses[0].ids) == len(responses[0].logp) == len(responses[0].entropy) == 4
