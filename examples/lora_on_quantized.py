"""Fine-tune a quantised mixture-of-experts model with LoRA, through PEFT. The weights stay quantised throughout.

    pip install peft
    python examples/lora_on_quantized.py [--model openai/gpt-oss-20b]

With no `--model`, it writes a tiny gpt-oss with random MXFP4 experts, so there is nothing to download. Any block-FP8,
MXFP4 or compressed-tensors int4 checkpoint will do in its place. The adapters learn one batch of random tokens by
heart. It runs on a GPU if there is one.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import tilewright as tw
import tilewright.compat.transformers

TINY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "pad_token_id": 0}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 2}


def write_tiny_checkpoint(folder: Path) -> None:
    """In gpt-oss's own format: each stack of experts is stored as its blocks and its scales."""
    config = AutoConfig.for_model("gpt_oss", **TINY)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        values, scale = tw.quantize(tensors.pop(key).mT, "mxfp4")
        tensors |= {f"{key}_blocks": values.unflatten(-1, (-1, 16)), f"{key}_scales": scale}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(fields))


def train(checkpoint: str, steps: int) -> list[float]:
    """The loss of each step."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base: Any = AutoModelForCausalLM.from_pretrained(checkpoint, experts_implementation="tilewright", device_map=device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
    trained = [each for each in model.parameters() if each.requires_grad]
    held, adapters = (sum(each.nbytes for each in part) / 2**20 for part in (model.state_dict().values(), trained))
    print(f"The model holds {held:.2f} MiB, of which {adapters:.2f} are trained.")

    tokens, losses = torch.randint(base.config.vocab_size, (4, 32), device=device), []
    optimizer = torch.optim.AdamW(trained, lr=3e-3)
    for _ in range(steps):
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a quantised checkpoint: a folder, or a name on the Hugging Face hub")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error(f"--steps {arguments.steps} shows no change; pass 2 or more")

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model is None:
            write_tiny_checkpoint(Path(folder))
        losses = train(arguments.model or folder, arguments.steps)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    sys.exit(not losses[-1] < losses[0])


if __name__ == "__main__":
    main()
