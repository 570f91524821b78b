"""Predicts what a sync period costs on a given link."""

import dataclasses
import math

from ampgrad._base import arguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class CostModel:
    """The time of a training step, when a ring all-reduce follows every `period`-th.

    Each of R replicas sends 2(R - 1)/R times the model, in 2(R - 1) rounds, and computes nothing
    meanwhile. It also serves `accumulate`, with micro-batches as steps and `every` as the period.

    Args:
        params: The number of values that are exchanged.
        replicas: The number of replicas.
        bits_per_second: What the link carries from one replica, after protocol overhead.
        step_seconds: The time of one step without communication.
        latency_seconds: The link's one-way latency.
        bits_per_param: 32, or a codec's `bits_per_value`. For one with `all_gather`, as `sparsify`
            has, multiply that by R/2.

    Examples:
        >>> import ampgrad
        >>> cost = ampgrad.CostModel(params=250e6, replicas=8, bits_per_second=1e9, step_seconds=1)
        >>> cost.sync_seconds, cost.period()
        (14.0, 126)
        >>> round(cost.communication_share(126), 3)
        0.1
    """

    params: float
    replicas: int
    bits_per_second: float
    step_seconds: float
    latency_seconds: float = 0.0
    bits_per_param: float = 32.0

    def __post_init__(self) -> None:
        arguments.parse_integer("replicas", self.replicas, minimum=1)
        for name in "params", "bits_per_second", "step_seconds", "bits_per_param":
            value = getattr(self, name)
            arguments.parse_number(name, value, lambda x: 0 < x < math.inf, "a positive number")
        arguments.parse_number(
            "latency_seconds", self.latency_seconds, lambda x: 0 <= x < math.inf, "0 or more"
        )

    @property
    def sync_bytes(self) -> float:
        """What each replica sends in one sync."""
        return 2 * (self.replicas - 1) / self.replicas * self.params * self.bits_per_param / 8

    @property
    def sync_seconds(self) -> float:
        """The time of one sync."""
        rounds = 2 * (self.replicas - 1)
        return 8 * self.sync_bytes / self.bits_per_second + rounds * self.latency_seconds

    def steps_per_second(self, period: float) -> float:
        """The speed of training, syncs included.

        Args:
            period: Steps between syncs.

        Returns:
            The steps that each replica takes in a second.
        """
        period = arguments.parse_number(
            "period", period, lambda x: x >= 1, "a period of at least 1"
        )
        return 1 / (self.step_seconds + self.sync_seconds / period)

    def communication_share(self, period: float) -> float:
        """The share of the time that is spent in syncs.

        Args:
            period: Steps between syncs.

        Returns:
            A number from 0 to 1.
        """
        return 1 - self.step_seconds * self.steps_per_second(period)

    def period(self, communication_share: float = 0.1) -> int:
        """The shortest period that spends at most this share of the time in syncs.

        A longer one can save no more than that share, and lets the replicas drift further.

        Args:
            communication_share: Above 0 and below 1.

        Returns:
            The steps between syncs, at least 1.
        """
        fraction = arguments.parse_number(
            "communication_share", communication_share, lambda x: 0 < x < 1, "a share such as 0.1"
        )
        exact = self.sync_seconds / self.step_seconds * (1 - fraction) / fraction
        return max(math.ceil(round(exact, 9)), 1)
