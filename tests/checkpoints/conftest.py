import itertools

import orbax.checkpoint as ocp
import pytest


@pytest.fixture
def save(tmp_path):
    paths = (tmp_path / str(number) for number in itertools.count())

    def saved(tree):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path := next(paths), tree)
        return path

    return saved
