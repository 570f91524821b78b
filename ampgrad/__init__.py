"""Loss scaling, master weights, gradient accumulation and local SGD as Optax transformations."""

import importlib as _importlib
import typing as _typing

from ampgrad._api.averaging import average_params
from ampgrad._api.casting import cast_params
from ampgrad._api.clipping import clip_by_global_norm, zclip
from ampgrad._api.compact import compact_state
from ampgrad._api.export import anchor_params, averaged_params, master_params
from ampgrad._api.loading import set_master_params
from ampgrad._api.local_sgd import adaptive_local_sgd, local_sgd
from ampgrad._api.rounds import whole_round
from ampgrad._api.shardings import state_shardings
from ampgrad._api.sync_recipes import diloco, quadratic_sync_rule, slowmo, sparse_loco
from ampgrad._api.wrappers import (
    accumulate,
    master_weights,
    mixed_precision,
)
from ampgrad._autocast.regions import keep_fp32
from ampgrad._autocast.report import autocast_report
from ampgrad._autocast.transform import autocast
from ampgrad._checkpoints.adopt import adopt
from ampgrad._checkpoints.restore import restore
from ampgrad._comm.codecs import Codec, quantize
from ampgrad._comm.sparse import sparsify
from ampgrad._diagnostics.cost import CostModel
from ampgrad._diagnostics.drift import replica_drift
from ampgrad._diagnostics.health import check_health
from ampgrad._diagnostics.memory import memory_report
from ampgrad._diagnostics.metrics import inner_state, metrics
from ampgrad._diagnostics.overflows import overflow_counts
from ampgrad._diagnostics.ranges import range_report
from ampgrad._flax.model_state import update_model_state, updating_model_state
from ampgrad._gradients.differentiate import scale_loss, unscale, value_and_grad
from ampgrad._gradients.pieces import in_pieces
from ampgrad._gradients.planning import plan_window
from ampgrad._guards.loss_scale import dynamic_loss_scale, static_loss_scale
from ampgrad._guards.spikes import skip_spikes
from ampgrad._replicas.arrays import replicate, unreplicate
from ampgrad._replicas.batches import split_batch
from ampgrad._replicas.per_replica import per_replica
from ampgrad._step.transformation import apply_gradients

if _typing.TYPE_CHECKING:
    from ampgrad import elastic
    from ampgrad._flax.linen import TrainState
    from ampgrad._flax.nnx import Optimizer

# These subclass Flax's classes, so they are imported on first use.
_LAZY = {"Optimizer": "ampgrad._flax.nnx", "TrainState": "ampgrad._flax.linen"}

__all__ = [
    "Codec",
    "CostModel",
    "Optimizer",
    "TrainState",
    "accumulate",
    "adaptive_local_sgd",
    "adopt",
    "anchor_params",
    "apply_gradients",
    "autocast",
    "autocast_report",
    "average_params",
    "averaged_params",
    "cast_params",
    "check_health",
    "clip_by_global_norm",
    "compact_state",
    "diloco",
    "dynamic_loss_scale",
    "elastic",
    "in_pieces",
    "inner_state",
    "keep_fp32",
    "local_sgd",
    "master_params",
    "master_weights",
    "memory_report",
    "metrics",
    "mixed_precision",
    "overflow_counts",
    "per_replica",
    "plan_window",
    "quadratic_sync_rule",
    "quantize",
    "range_report",
    "replica_drift",
    "replicate",
    "restore",
    "scale_loss",
    "set_master_params",
    "skip_spikes",
    "slowmo",
    "sparse_loco",
    "sparsify",
    "split_batch",
    "state_shardings",
    "static_loss_scale",
    "unreplicate",
    "unscale",
    "update_model_state",
    "updating_model_state",
    "value_and_grad",
    "whole_round",
    "zclip",
]


def __getattr__(name: str) -> _typing.Any:
    if name == "elastic":  # It loads ZeroMQ and cryptography.
        return _importlib.import_module("ampgrad.elastic")
    if name not in _LAZY:
        raise AttributeError(f"module 'ampgrad' has no attribute {name!r}")
    return getattr(_importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*{*globals(), *__all__}]
