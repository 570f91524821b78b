"""The slow link's benchmark trains across two processes."""

import pytest

from tests.support import finish

PROGRAM = """
from ampgrad.demo import cluster
from ampgrad.demo.model import LanguageModel
from benchmarks.replica_methods import make_local_sgd
from benchmarks.replica_training import Training

cluster.join()
training = Training(make_local_sgd([4]), LanguageModel(16, 0, 4), "English", held_out=8)
training.start({"rate": 0.01, "period": 4}, seed=0)
before = training.evaluate(training.fetch_shared_params())
training.advance(9)
assert training.count_exchanges() == 2
assert training.evaluate(training.fetch_shared_params()) < before
"""


@pytest.mark.exhaustive
def test_its_replicas_train_and_count_their_syncs(start_cluster):
    for process in start_cluster(*[["-c", PROGRAM]] * 2):
        finish(process)
