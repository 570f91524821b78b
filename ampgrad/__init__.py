"""Loss scaling, master weights, gradient accumulation and local SGD as Optax transformations."""

from ampgrad._accumulation import accumulate
from ampgrad._autocast.regions import keep_fp32
from ampgrad._autocast.report import autocast_report
from ampgrad._autocast.transform import autocast
from ampgrad._core.health import check_health
from ampgrad._core.metrics import inner_state, metrics
from ampgrad._flax import TrainState
from ampgrad._precision.gradients import scale_loss, unscale, value_and_grad
from ampgrad._precision.loss_scale import dynamic_loss_scale, static_loss_scale
from ampgrad._precision.master_weights import master_params, master_weights
from ampgrad._recipes import mixed_precision
from ampgrad._replicas.arrays import replicate, split_batch, unreplicate
from ampgrad._replicas.per_replica import per_replica
from ampgrad._sync.local_sgd import adaptive_local_sgd, local_sgd

__all__ = [
    "TrainState",
    "accumulate",
    "adaptive_local_sgd",
    "autocast",
    "autocast_report",
    "check_health",
    "dynamic_loss_scale",
    "inner_state",
    "keep_fp32",
    "local_sgd",
    "master_params",
    "master_weights",
    "metrics",
    "mixed_precision",
    "per_replica",
    "replicate",
    "scale_loss",
    "split_batch",
    "static_loss_scale",
    "unreplicate",
    "unscale",
    "value_and_grad",
]
