"""Reads a Llama-style model from a folder in Hugging Face's layout."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from llama import Config, Weights, quantise
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from tqdm import tqdm

# Others have weights of the same names, but compute something else with them.
FAMILIES = ("llama", "mistral", "qwen2")
LAYER_PARTS = (
    *("input_layernorm", "post_attention_layernorm"),
    *(f"self_attn.{it}_proj" for it in "qkvo"),
    *(f"mlp.{it}_proj" for it in ("gate", "up", "down")),
)


class ModelError(Exception):
    pass


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path.name}: {error}") from error


def frequencies(settings: dict[str, Any]) -> tuple[float, ...]:
    width = settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    base = rope.get("rope_theta") or settings.get("rope_theta", 1e4)
    plain = base ** (-np.arange(0, width, 2) / width)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            scaled = plain
        case "linear":
            scaled = plain / rope["factor"]
        case "llama3":
            turns = plain * rope["original_max_position_embeddings"] / (2 * np.pi)
            ends = rope["low_freq_factor"], rope["high_freq_factor"]
            scaled = plain * np.interp(turns, ends, (1 / rope["factor"], 1))
        case other:
            raise ModelError(f"its rope scaling is {other}, and not linear or llama3")
    return tuple(scaled.tolist())


class Folder:
    def __init__(self, name: str) -> None:
        """Takes a path, or the name of a model to download."""
        self.path = Path(name)
        if not self.path.is_dir():
            wanted = ["*.json", "*.jinja", "model*.safetensors"]
            try:
                self.path = Path(snapshot_download(name, allow_patterns=wanted))
            except (OSError, HfHubHTTPError, HFValidationError) as error:
                raise ModelError(f"it is no folder, and cannot be downloaded: {error}") from error
        self.settings = settings = read_json(self.path / "config.json")
        family, activation = settings.get("model_type"), settings.get("hidden_act", "silu")
        if family not in FAMILIES or activation != "silu":
            raise ModelError(f"it is not a Llama-style model, but {family} with {activation}")
        if "quantization_config" in settings:
            raise ModelError("it is quantised already; give the original, and --quantise")
        try:
            self.config = Config(
                layers=settings["num_hidden_layers"],
                shared_heads=settings.get("num_key_value_heads") or settings["num_attention_heads"],
                frequencies=frequencies(settings),
                epsilon=settings.get("rms_norm_eps", 1e-6),
                head="model.embed_tokens" if settings.get("tie_word_embeddings") else "lm_head",
            )
            # Within its first window, sliding attention is the same as full attention.
            window = settings.get("use_sliding_window", True) and settings.get("sliding_window")
            self.most_tokens: int = window or settings["max_position_embeddings"]
        except KeyError as error:
            raise ModelError(f"config.json has no {error}") from error

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name) if (self.path / name).exists() else {}

    def weights(self, levels: str | None) -> Weights:
        """In the types of the files, or with each matrix quantised to the type `levels`."""
        index = self.optional_json("model.safetensors.index.json")
        files = set(index["weight_map"].values()) if index else {"model.safetensors"}
        try:
            shards = [safe_open(self.path / file, "numpy") for file in sorted(files)]
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read the weights: {error}") from error
        homes = {name: shard for shard in shards for name in shard.offset_keys()}
        layers = (f"model.layers.{it}" for it in range(self.config.layers))
        parts = (f"{layer}.{part}" for layer in layers for part in LAYER_PARTS)
        for part in ("model.embed_tokens", "model.norm", self.config.head, *parts):
            if f"{part}.weight" not in homes:
                raise ModelError(f"the weights have no {part}")
        weights: Weights = {}
        for name, shard in tqdm(homes.items(), "Loading", unit="tensor", leave=False):
            tensor = jax.device_put(shard.get_tensor(name))
            weights[name] = quantise(tensor, levels) if levels and tensor.ndim == 2 else tensor
        return weights

    def tokenizer(self) -> Any:
        return Tokenizer.from_str(json.dumps(read_json(self.path / "tokenizer.json"))).compile()

    def prompt(self, tokenizer: Any, message: str) -> list[int]:
        """A model with no chat template continues the message."""
        settings, file = (
            self.optional_json("tokenizer_config.json"),
            self.path / "chat_template.jinja",
        )
        template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {it["name"]: it["template"] for it in template}.get("default")
        if not template:
            return tokenizer.encode(message).ids
        marks = {name: settings.get(name) or "" for name in ("bos_token", "eos_token")}
        marks = {name: it["content"] if isinstance(it, dict) else it for name, it in marks.items()}
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        text = environment.from_string(template).render(
            messages=[{"role": "user", "content": message}], add_generation_prompt=True, **marks
        )
        return tokenizer.encode(text, add_special_tokens=False).ids

    def endings(self) -> list[int]:
        """The tokens that end a reply."""
        found = (self.settings | self.optional_json("generation_config.json")).get("eos_token_id")
        return [found] if isinstance(found, int) else found or []
