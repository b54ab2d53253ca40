"""Streams a Llama-style language model's reply, in plain JAX.

Needs `pip install jax huggingface_hub jinja2 safetensors "tokenizers>=1" tqdm`.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from itertools import islice

import jax
import numpy as np
from llama import Config, Weights, empty_caches, predict
from llama_folder import Folder, ModelError


def generate(
    config: Config, weights: Weights, prompt: list[int], count: int, temperature: float
) -> Iterator[int]:
    caches, random = empty_caches(config, len(prompt) + count), np.random.default_rng()
    tokens, start = np.array(prompt, np.int32), 0
    for _ in range(count):
        logits, caches = predict(config, weights, caches, tokens, start)
        noise = temperature * random.gumbel(size=logits.shape) if temperature else 0
        token = int((np.asarray(logits) + noise).argmax())
        tokens, start = np.array([token], np.int32), start + len(tokens)
        yield token


def chat(args: argparse.Namespace) -> None:
    folder = Folder(args.model)
    tokenizer, endings = folder.tokenizer(), folder.endings()
    prompt = folder.prompt(tokenizer, args.message)
    if not prompt or not 0 < args.tokens <= folder.most_tokens - len(prompt):
        raise ModelError(f"give a message and some --tokens, {folder.most_tokens} at most in all")
    job = folder.config, folder.weights(args.quantise), prompt, args.tokens, args.temperature
    # These compile both programs: for the prompt, and for one token.
    list(islice(generate(*job), 2))

    reply, shown, times = [], "", [time.perf_counter()]
    for token in generate(*job):
        times.append(time.perf_counter())
        if token in endings:
            break
        reply.append(token)
        # A character may take several tokens.
        text = tokenizer.decode(reply).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()
    report = f"Read {len(prompt)} tokens in {times[1] - times[0]:.2f} s"
    if later := len(times) - 2:
        report += f", then wrote {later / (times[-1] - times[1]):.1f} tokens a second"
    print(f"{report} on {jax.devices()[0]!r}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("message", nargs="?", default="How does a water mill work?")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on Hugging Face, or a folder",
    )
    parser.add_argument("--quantise", choices=("int8", "int4"), help="the type of the weights")
    parser.add_argument("--tokens", type=int, default=200, help="the longest reply")
    parser.add_argument("--temperature", type=float, default=0, help="0 picks the likeliest token")
    args = parser.parse_args()
    try:
        chat(args)
    except ModelError as error:
        sys.exit(f"{args.model}: {error}")


if __name__ == "__main__":
    main()
