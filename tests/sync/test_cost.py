import pytest

import ampgrad

LINK = {"params": 1e6, "replicas": 4, "bits_per_second": 48e6, "step_seconds": 0.1}


def test_a_ring_all_reduce():
    cost = ampgrad.CostModel(**LINK, latency_seconds=0.05)
    assert (cost.sync_bytes, cost.sync_seconds) == pytest.approx((6e6, 1 + 6 * 0.05))
    assert cost.steps_per_second(13) == pytest.approx(5)
    assert ampgrad.CostModel(**LINK, bits_per_param=8).sync_seconds == pytest.approx(0.25)


@pytest.mark.parametrize("share", [0.01, 0.07, 0.3, 0.9])
def test_the_period_is_the_shortest_within_the_share(share):
    cost = ampgrad.CostModel(**LINK)
    period = cost.period(share)
    assert cost.communication_share(period) <= share + 1e-12 < cost.communication_share(period - 1)


def test_one_replica_needs_no_period():
    assert ampgrad.CostModel(**LINK | {"replicas": 1}).period() == 1


@pytest.mark.parametrize("name", [*LINK, "latency_seconds", "bits_per_param"])
def test_a_bad_setting_is_named(name):
    with pytest.raises(ValueError, match=f"{name}=-1"):
        ampgrad.CostModel(**LINK | {name: -1})
