"""Loading a Llama from a folder. Its notebook shows the real model's loss and greedy text."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from benchmarks.common import llama

PARTS = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
PARTS += ["input_layernorm", "post_attention_layernorm"]
NAMES = ["embed_tokens", "norm", *(f"layers.{i}.{part}" for i in range(2) for part in PARTS)]
WEIGHTS = {name: np.float32(i + np.arange(6).reshape(2, 3)) for i, name in enumerate(NAMES)}


def saved(folder, **changes):
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 2} | changes))
    save_file({f"model.{k}.weight": x for k, x in WEIGHTS.items()}, folder / "model.safetensors")
    Tokenizer(models.BPE({"a": 0, "b": 1}, [])).save(str(folder / "tokenizer.json"))
    return str(folder)


def test_the_layers_are_stacked_in_order_with_their_inputs_first(tmp_path):
    _, weights, _ = llama.load(saved(tmp_path))
    expected = [WEIGHTS[f"layers.{i}.mlp.up_proj"].T for i in range(2)]
    np.testing.assert_array_equal(weights["layers"]["up"], expected)
    np.testing.assert_array_equal(weights["table"], WEIGHTS["embed_tokens"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"factor": 8}}, "rope_scaling="),
        ({"num_hidden_layers": 3}, r"no model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1.*no place"),
    ],
)
def test_another_model_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        llama.load(saved(tmp_path, **changes))
