"""A sync as two pure halves, for users who bring their own transport."""

import math
from collections.abc import Iterable
from typing import TypeVar

import optax

from ampgrad._base import arguments
from ampgrad.elastic import _message
from ampgrad.elastic._replica import Replica, Sent

Params = TypeVar("Params")


class Halves:
    """The sync of `tx`, split into what a replica sends and how it takes in what all have sent.

    A step on the state from `init` only counts toward the next sync, and needs no bound axis. The
    methods run outside `jit`, and change nothing that they are given. With every replica in every
    round, the numbers are those of the same `tx` on a mesh.

    Your transport must give all replicas the same set of messages for a round.

    To end the training, pass `sync=True` to the last step, and send what is then due.

    Args:
        tx: The optimizer, with `local_sgd` or one of its recipes among the outermost wrappers. It
            must not be adaptive, nor have `eager`, `sync_state` or `shard_state`.
        params: One replica's params. Only their shapes and dtypes are read.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax
        >>> tx, start = ampgrad.local_sgd(optax.sgd(1.0), "replica", period=1), jnp.zeros(())
        >>> halves = ampgrad.elastic.Halves(tx, start)
        >>> messages = []
        >>> for sender, grad in enumerate([1.0, 3.0]):
        ...     params, opt_state = ampgrad.apply_gradients(tx, grad, halves.init(start), start)
        ...     sent, opt_state = halves.send(params, opt_state, sender)
        ...     messages.append(sent.message)
        >>> print(params, halves.receive(params, opt_state, sent, messages)[0])
        -3.0 -2.0
    """

    def __init__(self, tx: optax.GradientTransformation, params: optax.Params) -> None:
        self._replica = Replica(tx, params)

    def init(self, params: optax.Params) -> optax.OptState:
        """Takes the place of `tx.init`.

        Args:
            params: The first anchor, which must be the same on all replicas.

        Returns:
            A state for `tx`. It always has an anchor.
        """
        return self._replica.init(params)

    def is_due(self, params: optax.Params, opt_state: optax.OptState) -> bool:
        """Whether to send a fragment now. Ask again after sending one. It waits for the device.

        Args:
            params: The params after a step.
            opt_state: The state after that step.

        Returns:
            True from the step on which the next fragment would leave on a mesh.
        """
        return bool(self._replica.read(self._replica.check(params, opt_state)).is_due)

    def send(
        self,
        params: optax.Params,
        opt_state: optax.OptState,
        sender: int,
        *,
        mean_weight: float | None = None,
    ) -> tuple[Sent, optax.OptState]:
        """Codes the next fragment's change, whether or not it is due.

        Args:
            params: The current params.
            opt_state: The current state.
            sender: A number that no other replica has.
            mean_weight: With `weighted=True`, the mean of the replicas' weights, if you know it.
                The change is then weighed before it is coded, as on a mesh, and not after.

        Returns:
            What was sent, whose `message` is for the others, and the new state.
        """
        now = self._replica.check(params, opt_state)
        sender = arguments.parse_static_integer("sender", sender, minimum=0)
        if mean_weight is not None:
            arguments.parse_number(
                "mean_weight", mean_weight, lambda x: 0 <= x < math.inf, "0 or more"
            )
        reading = self._replica.read(now)
        if reading.sent - reading.received >= self._replica.fragments:
            raise ValueError(
                f"This fragment is still on its way. Receive round {reading.received} first, or, "
                "if that was lost with a restart, call resume."
            )
        now, sent = self._replica.send(now, reading, sender, mean_weight or 0)
        return sent, now[1]

    def receive(
        self, params: Params, opt_state: optax.OptState, sent: Sent, messages: Iterable[bytes]
    ) -> tuple[Params, optax.OptState]:
        """Steps the fragment's anchor by the mean of the messages, and moves the params to it.

        A message that is cut short, damaged, repeated or from another round is ignored. A round
        that was received before changes nothing.

        Args:
            params: The params, `sent.delay` steps after sending.
            opt_state: The state at that step.
            sent: What `send` returned for this round.
            messages: Of the replicas that count, in any order. If this replica's own is not among
                them, it gives up its change.

        Returns:
            The new params and state.

        Raises:
            ValueError: A sender has other settings or another anchor, or no message is left.
        """
        now = self._replica.check(params, opt_state)
        if isinstance(messages, bytes):
            raise TypeError("messages is one message. Pass a list, with one from each replica.")
        if sent.round < (received := self._replica.read(now).received):
            return now
        if sent.round > received:
            raise ValueError(f"This is round {sent.round}. Receive round {received} first.")
        return self._replica.receive(now, sent, filter(None, map(_message.from_bytes, messages)))[0]

    def snapshot(self, params: optax.Params, opt_state: optax.OptState) -> bytes:
        """What a late or new replica needs: the anchor, the outer state, the clock and the moments.

        Args:
            params: The current params.
            opt_state: The current state.

        Returns:
            Bytes for the other replica's `catch_up`.
        """
        return self._replica.take_snapshot(self._replica.check(params, opt_state)).to_bytes()

    def catch_up(
        self, params: Params, opt_state: optax.OptState, snapshot: bytes
    ) -> tuple[Params, optax.OptState]:
        """Starts again from another replica's snapshot. What `mask` keeps local stays.

        Args:
            params: This replica's params.
            opt_state: Its state, fresh or old.
            snapshot: From `snapshot`.

        Returns:
            The params, at the anchor, and the new state.
        """
        now, message = self._replica.check(params, opt_state), _message.from_bytes(snapshot)
        if message is None:
            raise ValueError("The snapshot is cut short or damaged. Fetch it again.")
        if message.header.sender != _message.NO_SENDER:
            raise ValueError("This is a round's message. Pass what snapshot returned.")
        return self._replica.catch_up(now, message)

    def resume(self, params: optax.Params, opt_state: optax.OptState) -> optax.OptState:
        """For a restored state: makes the fragments that were on their way due again.

        Args:
            params: The restored params.
            opt_state: The restored state.

        Returns:
            The state to go on with.
        """
        return self._replica.rewind(self._replica.check(params, opt_state))[0][1]
