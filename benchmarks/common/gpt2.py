"""GPT-2 in Flax NNX, without dropout, with weights from the Hugging Face hub or a folder."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer

from benchmarks.common import hub

# Another value would load the same weights into the wrong computation.
_ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_NUMBERS = {
    **dict.fromkeys(["n_embd", "n_head", "n_layer", "n_positions", "vocab_size"], int),
    "layer_norm_epsilon": float,
}


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, epsilon: float, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.attn = nnx.Dict(
            c_attn=nnx.Linear(width, 3 * width, rngs=rngs),
            c_proj=nnx.Linear(width, width, rngs=rngs),
        )
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(width, 4 * width, rngs=rngs),
            c_proj=nnx.Linear(4 * width, width, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        projected = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        queries, keys, values = jnp.unstack(projected, axis=2)
        mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
        x += self.attn["c_proj"](mixed.reshape(x.shape))
        return x + self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nnx.Module):
    """Its attributes are named as in the hub's files."""

    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List(
            Block(width, config["n_head"], epsilon, rngs) for _ in range(config["n_layer"])
        )
        self.ln_f = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        if (length := tokens.shape[1]) > self.wpe.num_embeddings:
            raise ValueError(
                f"{length} tokens are too many. Pass at most {self.wpe.num_embeddings}."
            )
        x = self.wte(tokens) + self.wpe(jnp.arange(length))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def load(source: str) -> tuple[GPT2, CompiledTokenizer]:
    """Loads a model from a name on the hub, or from a folder that holds the same three files."""
    config = _read_config(source)
    stored = load_file(hub.fetch(source, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
    if f"h.{config['n_layer']}.ln_1.weight" in weights:
        raise ValueError(f"{source} has more layers than its config's n_layer={config['n_layer']}.")

    model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
    for (*module, field), param in nnx.to_flat_state(nnx.state(model)):
        name = ".".join(map(str, (*module, "bias" if field == "bias" else "weight")))
        if name not in weights or weights[name].shape != param.shape:
            raise ValueError(f"{source} has no {name} of shape {param.shape}, as its config needs.")
        param.set_value(jnp.asarray(weights[name], jnp.float32))
    return model, hub.read_tokenizer(source)


def _read_config(source: str) -> dict[str, Any]:
    config = hub.read_config(source, _ARCHITECTURE, "a plain GPT-2, such as openai-community/gpt2")
    for key, kind in _NUMBERS.items():
        if not (isinstance(value := config.get(key), kind) and 0 <= config[key] < math.inf):
            raise ValueError(f"{source} has {key}={value!r}. Give a finite {kind.__name__} >= 0.")
    return config
