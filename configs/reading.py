"""SmolLM2-135M learns to answer XQuAD's questions from a sentence, on a CPU. Its teacher has seen the answer.

    python launch/train.py --config=configs/reading.py

envs/dataset/reading.py prepares the data and credits its authors.
"""

from ml_collections import ConfigDict

from pcsd_jax.configs import dataset


def get_config() -> ConfigDict:
    config = dataset.get_config()
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
    with config.unlocked():
        del config.env.train_data, config.env.valid_data
        config.env.data_dir = ""  # where xquad.en.json is, or is downloaded to; empty for a folder under ~/.cache
    config.env.update(
        name="pcsd_jax.envs.dataset.reading:Reading",
        prompt="{passage}\n\nQuestion: {question}\nAnswer in a few words.",
        privileged="{answer}",
        reward="pcsd_jax.envs.dataset.reading:correct",
        actors=1,
    )
    config.rollout.update(tasks=8, group_size=4, max_prompt_tokens=160, max_response_tokens=12)
    config.loss.update(kl_coef=0.0, entropy_coef=0.0)
    config.teacher_place = "earlier_turn"
    config.pcsd.coef = 1.0
    config.train.update(updates=15, learning_rate=3e-5)
    config.train.update(micro_tokens=1152, length_step=64)  # An update is so small that the usual sizes would pad it.
    config.eval.episodes = 64
    return config
