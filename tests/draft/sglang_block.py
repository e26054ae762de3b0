"""Loads exported block drafts with SGLang's own loader, and runs one block through each.

    SGLANG_ENV/bin/python sglang_block.py LAUNCHER TARGET DRAFT...

Each draft's folder holds the block's inputs as inputs.pt, and gets the result as outputs.pt.
Only the attention kernel is replaced, by plain attention over the context and the whole block.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path

import torch
from torch.nn import functional


def sglang(module):
    return import_module(f"sglang.srt.{module}")


def start(launcher, target):
    flags = runpy.run_path(launcher)["_prepare"](["--model-path", target, "--dtype", "float32"])
    arguments, context = sglang("server_args").prepare_server_args(flags), sglang("runtime_context")
    context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=0))
    groups = sglang("distributed.parallel_state")
    groups.init_distributed_environment(1, 0, f"file://{Path.cwd()}/store", 0, "gloo")
    groups.initialize_model_parallel(backend="gloo")
    return arguments


def attend_to(attention, context):
    """Stand in for a layer's attention, with the context's keys and values as SGLang makes them."""
    assert attention.attn_type.name == "ENCODER_ONLY" and attention.sliding_window_size == -1
    keys, values = attention.kv_proj_only(context)
    keys = attention.apply_k_rope(torch.arange(len(context)), attention.apply_k_norm(keys))

    def forward(q, k, v, batch):
        parts = q, torch.cat([keys, k]), torch.cat([values, v])
        heads = (part.reshape(len(part), -1, attention.head_dim).transpose(0, 1) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            *heads, scale=attention.scaling, enable_gqa=True
        )
        return mixed.transpose(0, 1).flatten(1)

    attention.attn.forward = forward


@torch.no_grad()
def run_block(arguments, folder):
    config = sglang("configs.model_config").ModelConfig.from_server_args(
        arguments, model_path=str(folder), is_draft_model=True
    )
    model = sglang("model_loader").get_model(
        model_config=config,
        load_config=sglang("configs.load_config").LoadConfig(),
        device_config=sglang("configs.device_config").DeviceConfig("cpu"),
    )
    given, settings = torch.load(folder / "inputs.pt"), model.draft_config
    aux = torch.cat([given["layers"][n] for n in sorted(settings.target_layer_ids)], -1)
    for layer in model.layers:
        attend_to(layer.self_attn, model.project_target_hidden(aux))
    tokens = torch.tensor([given["anchor"], *[settings.mask_token_id] * (model.block_size - 1)])
    positions = len(aux) + torch.arange(len(tokens))
    states = model(tokens, positions, None, given["embedding"][tokens]).hidden_states
    logits = states @ given["head"].T
    if markov := getattr(model, "markov_head", None):
        logits += markov.step_bias(given["previous"], hidden_states=None, state=None)[0]
    torch.save(logits, folder / "outputs.pt")


if __name__ == "__main__":
    server_arguments = start(*sys.argv[1:3])
    for name in sys.argv[3:]:
        run_block(server_arguments, Path(name))
