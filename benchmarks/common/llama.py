"""The weights of a Llama with a tied table, stacked for a scan over its layers."""

from typing import Any

import numpy as np
from safetensors.flax import load_file
from tokenizers import CompiledTokenizer

from benchmarks.common import hub

# Another value would load the same weights into the wrong computation.
_ARCHITECTURE = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "rope_scaling": None,
    "tie_word_embeddings": True,
}
_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def load(source: str) -> tuple[dict[str, Any], dict[str, Any], CompiledTokenizer]:
    """Loads the config, weights and tokenizer. Matrices are NumPy's, and [inputs, outputs]."""
    config = hub.read_config(source, _ARCHITECTURE, "a Llama such as HuggingFaceTB/SmolLM2-135M")
    stored = load_file(hub.fetch(source, "model.safetensors"))

    def take(name: str) -> np.ndarray:
        if (key := f"model.{name}.weight") not in stored:
            raise ValueError(f"{source} has no {key}, which its config needs.")
        return np.asarray(stored.pop(key))

    depth = range(config["num_hidden_layers"])
    layers = {
        ours: np.stack([take(f"layers.{index}.{theirs}").T for index in depth])
        for ours, theirs in _IN_A_LAYER.items()
    }
    weights = {"table": take("embed_tokens"), "layers": layers, "norm": take("norm")}
    if unused := sorted(stored.keys() - {"lm_head.weight"}):
        raise ValueError(f"{source} has {unused[0]}, for which its config has no place.")
    return config, weights, hub.read_tokenizer(source)
