"""A random-weight llama of 1.6 MB: the real server loads it at once, and it never stops early."""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

WORDS = ["▁red", "▁green", "▁blue", "▁cat", "▁dog", "▁sun", "▁moon", "▁sea"]
TOOL_CALL, TOOL_CALL_ID = "<tool_call>\n", 259  # said only when a logit bias asks for it
FILL_IN_IDS = {"pre": 248, "suf": 249, "mid": 250}  # bytes that no UTF-8 text has
WIDTH, LAYERS = 128, 2
TRAINED_CONTEXT = 32768


def write_tiny_model(
    path: Path,
    *,
    heads: int = 2,
    architecture: str = "llama",
    tensors_per_shard: int = 0,
    seed: int = 0,
    byte_copies: int = 0,
) -> Path:
    """With `byte_copies`, each byte has that many further tokens, for `recital`."""
    copies = [f"<0x{byte:02X}>{copy}" for copy in range(byte_copies) for byte in range(256)]
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        TOOL_CALL,
        *WORDS,
        *copies,
    ]
    kind = gguf.TokenType
    kinds = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *[kind.BYTE] * 256, kind.NORMAL]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    writer.add_context_length(TRAINED_CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(2 * WIDTH)
    writer.add_head_count(heads)
    writer.add_head_count_kv(heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(kinds + [kind.NORMAL] * len(WORDS) + [kind.BYTE] * len(copies))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    for part, token in FILL_IN_IDS.items():
        writer.add_uint32(f"tokenizer.ggml.fim_{part}_token_id", token)
    writer.add_add_space_prefix(False)

    random = np.random.default_rng(seed)

    def weights(rows: int, columns: int, scale: float = 0.1) -> NDArray[np.float32]:
        return (random.standard_normal((rows, columns)) * scale).astype(np.float32)

    # Only words can win: each word's opposite is a word too, so one always scores far above 0.
    half = weights(len(WORDS) // 2, WIDTH, scale=5)
    output = np.pad(np.concatenate([half, -half]), ((len(kinds), len(copies)), (0, 0)))
    ones = np.ones(WIDTH, np.float32)
    writer.add_tensor("token_embd.weight", weights(len(tokens), WIDTH))
    writer.add_tensor("output_norm.weight", ones)
    writer.add_tensor("output.weight", output)
    for layer in range(LAYERS):
        tensors = {
            "attn_norm": ones,
            "ffn_norm": ones,
            **{f"attn_{part}": weights(WIDTH, WIDTH) for part in ("q", "k", "v", "output")},
            "ffn_gate": weights(2 * WIDTH, WIDTH),
            "ffn_up": weights(2 * WIDTH, WIDTH),
            "ffn_down": weights(WIDTH, 2 * WIDTH),
        }
        for name, tensor in tensors.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", tensor)
    _write(writer)
    return path


def recital(text: str) -> dict[str, object]:
    """The request fields that make it say this text, where tools rule out a grammar.

    Each byte gets a token of its own. The earlier ones are favoured, and none may come twice.
    """
    data, first = text.encode(), TOOL_CALL_ID + 1 + len(WORDS)
    tokens = [first + 256 * data[:at].count(byte) + byte for at, byte in enumerate(data)]
    biases = [[token, 10_000 - at] for at, token in enumerate([*tokens, 2])]
    penalty = {"repeat_penalty": 1000, "repeat_last_n": len(tokens)}
    return {"logit_bias": biases, "temperature": 0, **penalty}


def write_tiny_adapter(path: Path) -> Path:
    """A LoRA adapter for it, of rank 1."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.ones((1, WIDTH), np.float32))
    writer.add_tensor("blk.0.attn_q.weight.lora_b", np.ones((WIDTH, 1), np.float32))
    _write(writer)
    return path


def write_tiny_projector(path: Path) -> Path:
    """Gives it eyes: a picture becomes four tokens."""
    width, side, patch = 32, 16, 8
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "mlp")
    sizes = {"image_size": side, "patch_size": patch, "block_count": 1, "attention.head_count": 1}
    widths = dict.fromkeys(("embedding_length", "feed_forward_length", "projection_dim"), width)
    for key, size in (sizes | widths).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    layer = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
    shapes: dict[str, tuple[int, ...]] = {
        "v.class_embd": (width,),
        "v.patch_embd.weight": (width, 3, patch, patch),
        "v.position_embd.weight": ((side // patch) ** 2 + 1, width),
        **{f"v.blk.0.{name}.weight": (width, width) for name in layer},
        **{f"v.blk.0.{name}.weight": (width,) for name in ("ln1", "ln2")},
        "mm.0.weight": (WIDTH, width),
        "mm.0.bias": (WIDTH,),
        "mm.2.weight": (WIDTH, WIDTH),
        "mm.2.bias": (WIDTH,),
    }
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.standard_normal(shape).astype(np.float32) / 10)
    _write(writer)
    return path


def _write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
