from pcsd_jax.errors import as_user_error, gist


def test_a_message_becomes_one_line_that_shows_where_it_was_cut():
    assert gist(OSError("no such\n  file")) == "no such file"
    assert gist(OSError("x" * 200)) == "x" * 200
    assert gist(OSError("x" * 201)) == "x" * 199 + "…"


def test_a_refused_allocation_is_no_bug():
    error = as_user_error(MemoryError("Unable to allocate 364. GiB"))
    assert error.exit_status == 3 and "364. GiB" in str(error)
