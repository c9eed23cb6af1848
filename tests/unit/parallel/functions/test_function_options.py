"""The options that only an actor can use."""

import pytest

import remote


def test_if_exists_is_refused_rather_than_ignored():
    with pytest.raises(ValueError, match="does not take the option if_exists"):
        remote.remote_function(if_exists="get")
