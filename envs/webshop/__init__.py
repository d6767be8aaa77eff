"""WebShop (Yao et al., 2022) in pure Python: the 1,000-product shop with synthetic goals."""

from pcsd_jax.envs.webshop.data import prepare
from pcsd_jax.envs.webshop.environment import WebShop
from pcsd_jax.envs.webshop.goals import Goal
from pcsd_jax.envs.webshop.shop import Shop, load_shop

__all__ = ["Goal", "Shop", "WebShop", "load_shop", "prepare"]
