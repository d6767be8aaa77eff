from pcsd_jax.commands import launch

if __name__ == "__main__":
    launch("probe")
