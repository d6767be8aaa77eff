import io

from pcsd_jax.model.folder import DownloadBar


def drawn(total, **options):
    """Uses a bar as the hub does: it learns its total once a download begins."""
    screen = io.StringIO()
    with DownloadBar(total=0, file=screen, disable=False, **options) as bar:
        bar.total = total
        bar.refresh()
        bar.update(total)
        bar.set_description("complete")
    return screen.getvalue()


def test_only_a_real_download_draws_a_bar():
    assert drawn(7, desc="Fetching 7 files") == ""
    assert drawn(0, desc="Downloading", unit="B") == ""
    assert "Downloading" in drawn(100, desc="Downloading", unit="B")
