"""One model learns ALFWorld and WebShop together, with two games of the first for each of the second.

    python launch/train.py --config=configs/mixture.py

A flag reaches one part by its name, as in --config.parts.webshop.env.data_dir=FOLDER.
"""

from ml_collections import ConfigDict

from pcsd_jax.configs import alfworld, webshop
from pcsd_jax.mixtures import mix


def get_config() -> ConfigDict:
    return mix({"alfworld": alfworld.get_config(), "webshop": webshop.get_config()}, weights={"alfworld": 2})
