"""A Llama with random weights, small enough to convert in a moment, and its forward pass in numpy."""

import json

import numpy as np
from support.hub_files import safetensors

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 48,  # no multiple of 32, so one tensor can't be Q8_0
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 264,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000,
    "eos_token_id": 257,
}
# Byte-level BPE writes the bytes that don't print as characters from U+0100 on.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_TOKENS = [*map(chr, _PRINTING), *(chr(256 + n) for n in range(256 - len(_PRINTING))), "ab"]
TOKENIZER = {
    "model": {"type": "BPE", "vocab": {text: n for n, text in enumerate(_TOKENS)}, "merges": [["a", "b"]]},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    "added_tokens": [{"id": 257, "content": "<|end|>", "special": True}],
}
_LAYER = "model.layers.0."
_SHAPES = {
    "model.embed_tokens": (264, 64),
    "model.norm": (64,),
    "lm_head": (264, 64),
    f"{_LAYER}input_layernorm": (64,),
    f"{_LAYER}post_attention_layernorm": (64,),
    f"{_LAYER}self_attn.q_proj": (64, 64),
    f"{_LAYER}self_attn.k_proj": (32, 64),
    f"{_LAYER}self_attn.v_proj": (32, 64),
    f"{_LAYER}self_attn.o_proj": (64, 64),
    f"{_LAYER}mlp.gate_proj": (48, 64),
    f"{_LAYER}mlp.up_proj": (48, 64),
    f"{_LAYER}mlp.down_proj": (64, 48),
}
_RANDOM = np.random.default_rng(1)
WEIGHTS = {
    name: _RANDOM.normal(len(shape) == 1, 0.18, shape).astype("<f2") for name, shape in _SHAPES.items()
}


def tiny_llama(tokenizer=TOKENIZER, **config):
    """The model's files, with these changes to its configuration."""
    tensors = {f"{name}.weight": ("F16", values.shape, values.tobytes()) for name, values in WEIGHTS.items()}
    return {
        "config.json": json.dumps(CONFIG | config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": safetensors(tensors),
    }


def next_token_logprobs(tokens, frequencies):
    """As transformers computes them, given RoPE's angle a position for each of a head's 8 pairs."""
    w = {name.removeprefix(_LAYER): values.astype(float) for name, values in WEIGHTS.items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    def rotated(x):
        angles = np.tile(np.outer(np.arange(len(x)), frequencies), 2)[:, None]
        return x * np.cos(angles) + np.concatenate([-x[..., 8:], x[..., :8]], -1) * np.sin(angles)

    def log_softmax(x):
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    x = w["model.embed_tokens"][tokens]
    q, k, v = (
        (norm(x, "input_layernorm") @ w[f"self_attn.{n}_proj"].T).reshape(len(x), -1, 16) for n in "qkv"
    )
    attention = np.exp(log_softmax(np.einsum("hd,thd->ht", rotated(q)[-1], rotated(k).repeat(2, 1)) / 4))
    x = x[-1] + w["self_attn.o_proj"] @ np.einsum("ht,thd->hd", attention, v.repeat(2, 1)).ravel()
    gate, up = (w[f"mlp.{n}_proj"] @ norm(x, "post_attention_layernorm") for n in ("gate", "up"))
    x = x + w["mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up)
    return log_softmax(w["lm_head"] @ norm(x, "model.norm"))
