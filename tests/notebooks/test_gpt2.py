"""Loading GPT-2 from a folder. Its notebook checks the real model against recorded losses."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from benchmarks.common import gpt2

CONFIG = {"n_embd": 4, "n_head": 1, "n_layer": 0, "n_positions": 2, "vocab_size": 3}
SHAPES = {"wte.weight": (3, 4), "wpe.weight": (2, 4), "ln_f.weight": (4,), "ln_f.bias": (4,)}
WEIGHTS = {
    name: np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    for seed, (name, shape) in enumerate(SHAPES.items())
}


def saved(folder, prefix="", weights=WEIGHTS, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"layer_norm_epsilon": 0.1} | changes))
    save_file({prefix + name: x for name, x in weights.items()}, folder / "model.safetensors")
    Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, [])).save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_a_folder_loads(tmp_path, prefix):
    model, tokenizer = gpt2.load(saved(tmp_path, prefix))
    logits = jax.jit(gpt2.GPT2.__call__)(model, np.array([tokenizer.encode("ca").ids]))

    x = WEIGHTS["wte.weight"][[2, 0]] + WEIGHTS["wpe.weight"]
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1)
    expected = (x * WEIGHTS["ln_f.weight"] + WEIGHTS["ln_f.bias"]) @ WEIGHTS["wte.weight"].T
    np.testing.assert_allclose(logits[0], expected, atol=1e-5)
    with pytest.raises(ValueError, match="at most 2"):
        model(np.zeros((1, 3), int))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type='bert'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"vocab_size": 5}, r"no wte.weight of shape \(5, 4\)"),
        ({"n_layer": 1}, "no h.0.attn"),
        ({"weights": WEIGHTS | {"h.0.ln_1.weight": np.ones(4)}}, "more layers"),
        ({"n_head": "1"}, "n_head='1'"),
        ({"layer_norm_epsilon": np.inf}, "layer_norm_epsilon=inf"),
    ],
)
def test_another_model_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        gpt2.load(saved(tmp_path, **changes))


def test_a_config_that_is_not_json_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"n_embd": 4,}')
    with pytest.raises(ValueError, match=r"config\.json is not JSON: .* line 1"):
        gpt2.load(str(tmp_path))
