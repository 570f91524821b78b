"""Users keep states in checkpoints. A change that fails here needs a migration."""

import flax.serialization
import flax.traverse_util
import jax.numpy as jnp
import optax

import ampgrad


def layout(tx):
    state = flax.serialization.to_state_dict(tx.init({"w": jnp.ones(2, jnp.bfloat16), "b": 1.0}))
    flat = flax.traverse_util.flatten_dict(state, keep_empty_nodes=True, sep="/")
    empty = flax.traverse_util.empty_node
    return {
        name: "{}" if leaf is empty else str(getattr(leaf, "dtype", leaf))
        for name, leaf in flat.items()
    }


def test_accumulate():
    common = {"micro_step": "int32", "windows": "int32", "applied": "bool", "inner_state": "{}"}
    assert layout(ampgrad.accumulate(optax.identity(), 1)) == common | {"options": "{}"}
    sums = "gradient_sum/w", "gradient_sum/b", "weight_sum", "value_sum", "value_weight_sum"
    window = {f"options/window/{name}": "float32" for name in sums}
    assert layout(ampgrad.accumulate(optax.identity(), 2)) == common | window


def test_master_weights():
    assert layout(ampgrad.master_weights(optax.identity())) == {
        "masters/w": "float32",
        "masters/b": "None",
        "options": "{}",
        "inner_state": "{}",
    }


def test_local_sgd():
    counters = "steps", "steps_since_sync", "syncs", "period", "lost_replicas", "replicas"
    common = dict.fromkeys(counters, "int32") | {"inner_state": "{}"}
    assert layout(ampgrad.local_sgd(optax.identity(), "r", 2)) == common | {"options": "{}"}
    assert layout(ampgrad.adaptive_local_sgd(optax.identity(), "r", 2)) == common | {
        "options/adaptive/reference_loss": "float32",
        "options/adaptive/reference_rate": "float32",
    }


def test_loss_scales():
    counters = "good_steps", "bad_steps", "skipped_steps", "consecutive_skips", "skips_at_minimum"
    expected = dict.fromkeys(counters, "int32") | {
        "loss_scale": "float32",
        "at_maximum": "bool",
        "applied": "bool",
        "options": "{}",
        "inner_state": "{}",
    }
    assert layout(ampgrad.dynamic_loss_scale(optax.identity())) == expected
    assert layout(ampgrad.static_loss_scale(optax.identity(), 1)) == expected


def test_tracking():
    names = "value", "weight", "grad_norm", "update_norm"
    tracked = layout(ampgrad.accumulate(optax.identity(), 2, track=[*names, "noise_scale"]))
    added = [f"tracked_{name}" for name in (*names, "noise_scale/noise", "noise_scale/signal")]
    added += [f"noise_sums/{name}" for name in ("square_sum", "batches", "weight_sum")]
    plain = layout(ampgrad.accumulate(optax.identity(), 2))
    assert tracked == plain | {f"options/{name}": "float32" for name in added}


def test_skip_spikes():
    assert layout(ampgrad.skip_spikes(optax.identity())) == {
        **dict.fromkeys(("spikes", "norms_seen", "losses_seen"), "int32"),
        **dict.fromkeys(("recent_norms", "recent_losses"), "float32"),
        **dict.fromkeys(("options", "inner_state"), "{}"),
        "applied": "bool",
    }


def test_average_params():
    assert layout(ampgrad.average_params(optax.identity(), 0.9)) == {
        **dict.fromkeys(("steps", "averaged_steps"), "int32"),
        **dict.fromkeys(("average/w", "average/b"), "float32"),
        **{f"options/last_step/{x}": "float32" for x in ("share", "reached/w", "reached/b")},
        "options/last_step/was_skipped": "bool",
        "inner_state": "{}",
    }
