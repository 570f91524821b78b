"""Two processes, neither of which can address every device, against one."""

import pickle

import pytest

from tests.processes import scenarios
from tests.support import assert_close, assert_same_bits, finish

pytestmark = [pytest.mark.xdist_group("library"), pytest.mark.exhaustive]


@pytest.fixture(scope="module")
def processes(start_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    for process in start_cluster(*[["-m", scenarios.__name__, folder]] * 2):
        finish(process)
    return [pickle.loads((folder / f"process{rank}").read_bytes()) for rank in range(2)]


@pytest.fixture
def results(processes):
    return processes[0][0]


def test_both_read_the_same_results(processes):
    assert_same_bits(processes[0][0], processes[1][0])


def test_they_match_one_process(results, tmp_path):
    assert_close(results, scenarios.results(tmp_path), atol=1e-5)


@pytest.mark.parametrize("method", scenarios.OPTIMIZERS)
def test_a_checkpoint_resumes_exactly_or_on_fewer_replicas(results, method):
    runs = results[method]
    assert_same_bits(runs["resumed"], runs["whole"])
    assert_close(runs["resized"]["w"], runs["halfway"]["w"])
    assert runs["resized"]["micro_step"].tolist() == [1, 1]


def test_an_overflow_on_one_process_hangs_nothing(results):
    assert results["all_reduce"]["overflow"]["skipped_steps"].tolist() == [1] * 4
    assert results["fsdp"]["skipped_steps"] == 1
    local = results["local_sgd"]["overflow"]
    assert (local["skipped_steps"].tolist(), local["syncs"].tolist()) == ([0, 0, 0, 1], [2] * 4)


def test_values_that_differ_between_processes_are_refused_on_both(processes):
    assert processes[0][1] == processes[1][1]
    replicated, batch = processes[0][1]
    assert replicated.startswith("tree['own'] differs between processes")
    assert batch.startswith("batch['own'] differs between processes")
    assert "per_process=True" in batch
