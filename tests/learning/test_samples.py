import numpy as np

from pcsd_jax.learning.packing import Row
from pcsd_jax.learning.samples import minibatches
from pcsd_jax.rollout.tasks import shuffled


def test_rows_that_extend_no_other_are_shuffled_one_by_one_and_split_evenly():
    rows = [Row(np.arange(9), np.arange(3))] * 600
    batches = minibatches(rows, 256, (0, 1))
    assert [len(batch) for batch in batches] == [200] * 3
    assert (np.concatenate(batches) == shuffled(600, (0, 1))).all()
    assert not (batches[0] == minibatches(rows, 256, (0, 2))[0]).all()
