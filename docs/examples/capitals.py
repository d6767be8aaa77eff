from pathlib import Path

from pcsd_jax.configs import dataset


def correct(completions, capital, **other_columns):
    return [float(city in reply[0]["content"]) for reply, city in zip(completions, capital, strict=True)]


def get_config():
    config = dataset.get_config()
    config.env.update(train_data=str(Path(__file__).with_suffix(".csv")), reward=f"{__file__}:correct")
    config.env.update(prompt="Name the capital of {country}.", privileged="It is {capital}.")
    return config
