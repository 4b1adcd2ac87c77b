"""Switch a pretrained GPT-2 to tilewright with one line, and compare its greedy text with the stock model's.

    python examples/convert_gpt2.py --prompt "The best way to multiply two matrices is"

It needs transformers, and downloads 350 MB of weights the first time. It runs on a GPU if there is one. Left to choose,
a converted layer gives products this small to torch, so a second run names a backend. On a CPU that is `torch`, which
takes each product through `tw.linear` but runs none of our kernels.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from typing import Any

import torch

import tilewright as tw


def load(name: str) -> tuple[Any, Any]:
    if importlib.util.find_spec("transformers") is None:
        sys.exit("This example needs transformers; install it with: pip install transformers")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        # In 16 bits, two likely tokens can tie, and then the last bit of a sum picks the text.
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        sys.exit(f"Cannot load {name}: {str(error).splitlines()[0]}")


def greedy_text(model: Any, tokenizer: Any, prompt: str, tokens: int) -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(output[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="The best way to multiply two matrices is")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--backend", default="triton" if torch.cuda.is_available() else "torch")
    arguments = parser.parse_args()

    model, tokenizer = load(arguments.model)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    texts = {"stock": greedy_text(model, tokenizer, arguments.prompt, arguments.tokens)}
    stock_classes = {layer: type(layer) for layer in model.modules()}

    for backend in ("auto", arguments.backend):
        tw.nn.convert(model, backend=backend)
        texts[backend] = greedy_text(model, tokenizer, arguments.prompt, arguments.tokens)

    for name, text in texts.items():
        print(f"{name:8}{text!r}")
    switched = sum(type(layer) is not stock for layer, stock in stock_classes.items())
    matches = len(set(texts.values())) == 1
    print(f"With {switched} layers switched, the texts {'match' if matches else 'differ'}.")
    sys.exit(not matches)


if __name__ == "__main__":
    main()
