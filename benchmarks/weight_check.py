"""What the check of a sharded load costs one rank, on a checkpoint with GLM-5.2's shapes.

The checkpoint's files are sparse, so they take no disk, and reading them costs page faults alone.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

import torch
import transformers

import speccache
from speccache_forward import weight_check
from speccache_forward.target import Target


def published_shapes(model):
    """Each expert's matrices are tensors of their own, as in the real checkpoint."""
    for name, weight in model.state_dict().items():
        prefix, _, last = name.rpartition(".")
        if prefix.endswith(".experts"):
            parts = ["gate", "up"] if last == "gate_up_proj" else ["down"]
            shape = [weight.shape[1] // len(parts), weight.shape[2]]
            for expert in range(len(weight)):
                yield from ((f"{prefix}.{expert}.{part}_proj.weight", shape) for part in parts)
        else:
            yield name, list(weight.shape)


def write_sparse(folder, shapes, tensors_per_file=200):
    weight_map, total = {}, 0
    for start in range(0, len(shapes), tensors_per_file):
        name, header, end = f"model-{start}.safetensors", {}, 0
        for key, shape in shapes[start : start + tensors_per_file]:
            begin, end = end, end + 2 * math.prod(shape)
            header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
            weight_map[key] = name
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
        total += end
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--rank", type=int, nargs="+", default=[1, 63], help="Rank 0 needs 26 GB.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    config = transformers.AutoConfig.for_model("glm_moe_dsa", dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    sizes = weight_check.weights_to_check(model)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        total = write_sparse(Path(folder), list(published_shapes(model)))
        print(f"The check reads {sum(sizes.values()) / 1e9:.1f} GB of {total / 1e9:,.0f} GB.")
        print(f"The largest weight has {max(sizes.values()) / 1e9:.1f} GB.")
        target = Target(speccache.CaptureSettings(model=folder, data="-", out="-", device="cpu"))
        for rank in options.rank:
            names, started = list(sizes)[rank :: options.ranks], time.process_time()
            assert weight_check.Reference(target, names, "--fsdp").hashes.keys() == set(names)
            size, seconds = sum(sizes[name] for name in names) / 1e9, time.process_time() - started
            print(f"Rank {rank} reads {size:.1f} GB in {seconds:.1f} s of CPU time.")


if __name__ == "__main__":
    main()
