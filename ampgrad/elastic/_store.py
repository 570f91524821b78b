"""What a folder or etcd must do for a run. It holds sealed bytes, and reads none of them."""

from typing import Protocol


class Store(Protocol):
    def agree_on_settings(self, own: bytes) -> bytes:
        """Returns the settings of the first replica that came."""
        ...

    def read_ledger(self) -> bytes | None: ...

    def replace_ledger(self, value: bytes) -> None:
        """Writes the ledger, unless another replica has since this one last read it."""
        ...

    def publish(self, record: bytes) -> None:
        """Writes this replica's record, which ends with the replica."""
        ...

    def list_records(self) -> list[bytes]: ...

    def close(self) -> None: ...


class StoreLostError(RuntimeError):
    """The store is no longer the one that this replica joined. It stops, or the run could split."""

    def __init__(self, how: str) -> None:
        super().__init__(
            f"The run's store was {how}. It holds no weights, so resume all replicas from their "
            "checkpoints, at a new address."
        )
