"""How a replica finds its run."""

import contextlib
import math
import os
from pathlib import Path

import optax

from ampgrad._base import arguments
from ampgrad.elastic import _address, _description, _secret
from ampgrad.elastic._address import Cluster, Host
from ampgrad.elastic._courier import Courier, Rules
from ampgrad.elastic._replica import Replica
from ampgrad.elastic._roster import Roster
from ampgrad.elastic._run import Run
from ampgrad.elastic._secret import Secret
from ampgrad.elastic._transfer import Link


def join(
    address: str | os.PathLike[str],
    tx: optax.GradientTransformation,
    params: optax.Params,
    *,
    min_replicas: int = 1,
    grace: float = 30.0,
    replica: int | None = None,
    listen: str = "127.0.0.1",
    secret: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    lockstep: bool = False,
) -> Run:
    """Makes this program one replica of a run whose replicas may die, stall, return and join.

    All that replicas send or store is encrypted, and only those with the run's secret take part.

    Args:
        address: Where the replicas meet: a folder for those of one machine, or
            `etcd://host:port/name` for those of several. With TLS, a login and several
            endpoints, that is `etcd+https://user@host:port,host:port/name?cacert=ca.pem`. One
            address holds one run.
        tx: The optimizer, as for `Halves`. The step that uses it needs no bound axis.
        params: This replica's first params, without a replica axis.
        min_replicas: The quorum. With fewer, the replicas wait, and log that they do.
        grace: The most seconds that a round waits for a replica which makes no progress. It must be
            longer than the slowest replica's step.
        replica: A number for this one in logs and in `Run.members`; by default its process id.
        listen: The IP address of this machine at which the others fetch its messages.
        secret: The path of a file from `python -m ampgrad.elastic FILE`, the same for all replicas.
            Those of one machine need none.
        timeout: Seconds of waiting after which `TimeoutError` is raised. By default there is none.
            `finish` then stops waiting for replicas that still step.
        lockstep: Whether every replica takes all the steps of a period, so that the numbers are
            those of a mesh. By default a slow one sends as soon as a faster one has.

    Returns:
        The run, which is a context manager.

    Raises:
        ValueError: The run has another model or other settings. The message names them.
        PermissionError: The run has another secret, or etcd refuses the login.

    Examples:
        >>> import ampgrad, jax.numpy as jnp, optax, tempfile
        >>> tx, folder = ampgrad.diloco(optax.sgd(1.0), "replica", 2), tempfile.TemporaryDirectory()
        >>> with folder, ampgrad.elastic.join(folder.name, tx, jnp.zeros(())) as run:
        ...     params, opt_state = run.start()
        ...     while run.steps < 2:
        ...         params, opt_state = ampgrad.apply_gradients(tx, 1.0, opt_state, params)
        ...         params, opt_state = run.exchange(params, opt_state)
        ...     params, opt_state = run.finish(params, opt_state)
        >>> print(f"{params:.2f}")
        -2.66
    """
    place = _address.parse(address)
    host = _address.parse_listen(listen, place)
    quorum = arguments.parse_static_integer("min_replicas", min_replicas, minimum=1)
    grace = arguments.parse_number("grace", grace, lambda x: 0 < x < math.inf, "seconds, above 0")
    number = os.getpid() if replica is None else replica
    number = arguments.parse_static_integer("replica", number, minimum=0)
    longest = math.inf if timeout is None else timeout
    longest = arguments.parse_number(
        "timeout", longest, lambda x: x > 0, "seconds, above 0, or None"
    )
    lockstep = arguments.parse_boolean("lockstep", lockstep)
    own, key = Replica(tx, params), _find_secret(secret, place, host)

    with contextlib.ExitStack() as on_failure:
        link = on_failure.enter_context(contextlib.closing(Link(host, key)))
        roster = on_failure.enter_context(contextlib.closing(Roster(place, key, grace)))
        settings = own.description | {
            "min_replicas": str(quorum),
            "listen": "on loopback" if host.is_loopback else "on the network",
        }
        agreed = roster.agree_on_settings(settings)
        if differences := _description.list_differences(settings, agreed):
            raise ValueError(
                f"The run at {place} has another model or other settings: {differences}. Use the "
                "run's, or another address."
            )
        roster.enter()
        on_failure.pop_all()
    rules = Rules(number, quorum, grace, longest, lockstep, own.fragments, own.snapshot_size)
    return Run(own, params, Courier(roster, link, rules), rules)


def _find_secret(path: str | os.PathLike[str] | None, place: Path | Cluster, host: Host) -> Secret:
    """Reads the given secret, or else the one that the replicas of this machine share."""
    if path is not None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"secret is a {type(path).__name__}. Pass the path of its file.")
        return _secret.read(os.path.expanduser(path))
    if isinstance(place, Path):
        return _secret.read_or_make(place / "keys")
    if host.is_loopback:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        try:
            return _secret.read_or_make(Path(state) / "ampgrad")
        except OSError as error:
            fix = "Set XDG_STATE_HOME to a folder of your own, or pass `secret`."
            raise type(error)(
                f"The run's secret cannot be kept in {state} ({error}). {fix}"
            ) from None
    raise ValueError(
        f"Replicas on several machines need the path of a shared `secret`. {_secret.HOW_TO_MAKE}"
    )
