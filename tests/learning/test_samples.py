import numpy as np

from pcsd_jax.learning.packing import Packer, Row, chat_shapes
from pcsd_jax.learning.samples import minibatches
from pcsd_jax.rollout.task_source import shuffled


def test_rows_that_extend_no_other_are_shuffled_one_by_one_and_split_evenly():
    rows = [Row(np.arange(9), np.arange(3))] * 600
    batches = minibatches(rows, 256, (0, 1))
    assert [len(batch) for batch in batches] == [200] * 3
    assert (np.concatenate(batches) == shuffled(600, (0, 1))).all()
    assert not (batches[0] == minibatches(rows, 256, (0, 2))[0]).all()


def chat(dice, turns):
    rows, ids = [], dice.integers(1000, size=300)
    for _ in range(turns):
        rows.append(Row(ids, dice.integers(1000, size=dice.integers(20, 100))))
        ids = np.concatenate([ids, rows[-1].response_ids, dice.integers(1000, size=dice.integers(20, 100))])
    return rows


def test_the_step_computes_long_chats_little_more_than_once():
    dice = np.random.default_rng(0)
    chats = [chat(dice, 50) for _ in range(128)]
    rows = [row for turns in chats for row in turns]
    batches = minibatches(rows, 256, (0, 1))
    assert sorted(np.concatenate(batches)) == list(range(len(rows))) and batches[0][0] > 0

    packer = Packer(1, chat_shapes(10240, 8192, 256), for_chats=True)
    computed = sum(micro.tokens for batch in batches for micro in packer.split([rows[index] for index in batch]))
    ratio = computed / sum(turns[-1].length for turns in chats)
    assert ratio <= 1.5
