"""The Colab notebook, and the library with its parts defined in cells, in a real Jupyter kernel."""

import html
import json

import pytest
from tiny import ROOT

pytestmark = pytest.mark.slow

PARTS = """
import jax.numpy as jnp
import pcsd_jax as pcsd

SLOPE = 2.0

def my_gate(gap, mask, config):
    return 1 / (1 + jnp.exp(-SLOPE * gap))

def says_left(completions, **columns):
    return [float("left" in reply[0]["content"]) for reply in completions]

class Coin:
    validation_splits, type_labels = ("valid",), {"coin": "Coin"}

    def tasks(self, split):
        return [pcsd.Task(f"{split}/{number}", "coin", privileged="hint left") for number in range(4)]

    def parse(self, reply):
        return reply, True

    def open(self, task):
        return Toss()

class Toss:
    def reset(self):
        return pcsd.Observation("task", "wait", ())

    def step(self, action):
        return pcsd.Observation("task", "", (), done=True, won="left" in action, score=float("left" in action))

    def close(self):
        pass

def small(name):
    fields = {"model.path": MODEL, "train.updates": 2, "rollout.tasks": 2, "rollout.group_size": 4, "env.actors": 1}
    config = pcsd.load_config(name, fields | {"rollout.max_response_tokens": 6, "eval.episodes": 4})
    config.method = pcsd.Method(weighting=my_gate)
    return config
"""

EXAMPLE = """
config = pcsd.load_config("quickstart", {"train.updates": 20, "eval.every": 1, "eval.episodes": 8})
config.method = pcsd.Method(weighting=my_gate)
rows = pcsd.train(config, "runs/mine", on_update=lambda row: row["update"] == 2)
results = pcsd.evaluate("runs/mine", split="valid_unseen")
pcsd.export("runs/mine", "models/mine", update="best")

with pcsd.Trainer(config) as trainer:
    own = [trainer.step(trainer.score(trainer.play())) for _ in range(2)]
assert [row["loss/total"] for row in own] == [row["loss/total"] for row in rows[1:]]

for turn in pcsd.load_episodes("runs/mine", update=1)[0].turns:
    assert jnp.allclose(turn.weight, my_gate(turn.gap, None, config), atol=1e-4)
    assert turn.teacher_logp.shape == turn.ref_logp.shape == turn.response_ids.shape
"""

DATA_AND_GAME = """
data = small("dataset")
data.env.update(train_data=[{"q": "task " * n} for n in range(1, 9)], reward=says_left, prompt="{q}")
data.env.privileged = "hint {q}"
game = small(f"{ROOT}/tests/corridor/config.py")
game.env.name = Coin
for name, config in (("data", data), ("game", game)):
    assert max(row.get("train/mixed_groups", 0) for row in pcsd.train(config, name)) > 0
"""

RESUME = """
game = small(f"{ROOT}/tests/corridor/config.py")
game.env.name, game.train.updates = Coin, 3
SLOPE = 3.0
try:
    pcsd.train(game, "game")
except pcsd.UserError as error:
    print("Refused:", error)
SLOPE = 2.0
pcsd.train(game, "game")
pcsd.evaluate("runs/mine", split="valid_seen")
pcsd.export("data", "models/data")
"""


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs cells in a new kernel, and returns all their outputs as text."""
    import nbclient
    import nbformat

    for name, value in {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "XDG_CACHE_HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)

    def run(*sources):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
        outputs = [output for cell in notebook.cells for output in cell.outputs]
        return "".join(x.get("text") or x.data.get("text/html") or " ".join(x.data) for x in outputs)

    return run


def test_the_colab_notebook_trains_plots_shows_and_exports(execute, tmp_path):
    cells = json.loads((ROOT / "notebooks/colab.ipynb").read_text("utf-8"))["cells"]
    form, *rest = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    choices = 'DEVICE, CONFIG, FIELDS = "cpu", "quickstart", {"train.updates": 1, "eval.episodes": 4}'
    shown = execute(form, choices, *rest)
    assert "update 1/1" in shown and "image/png" in shown and '"weight":[0.' in html.unescape(shown)
    assert (tmp_path / "runs/colab-model-1/model.safetensors").exists()


def test_a_method_a_reward_and_an_environment_come_from_cells(execute, tiny_model, tmp_path):
    paths = f"MODEL, ROOT = {str(tiny_model)!r}, {str(ROOT)!r}"
    assert "\nupdate 2/20" in execute(paths, PARTS, EXAMPLE, DATA_AND_GAME)
    assert (tmp_path / "models/mine/model.safetensors").exists() and any(tmp_path.glob("runs/mine/checkpoints/2"))

    shown = execute(paths, f"\n\n# The same code, on other lines.\n{PARTS}", RESUME)
    assert "config.method: its code" in shown and "Resuming after update 2" in shown and "valid_seen" in shown
