"""A stand-in for faults that a real server cannot be made to show.

Its replies have the form of vLLM's with our connector, and its files come after its replies.
"""

import base64
import contextlib
import hashlib
import io
import json
import threading
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save

from tests.server.fake import FakeServer
from tests.support.models import LAYERS as DEPTH
from tests.support.models import load_model, routers_choices

LAYERS = [2, -1, 0]
PROBE_TOKENS = 8


class Fake(FakeServer):
    """`spoil` may edit a sample's forward before it is saved, and `edit` its reply."""

    def __init__(self, folder, spool):
        super().__init__()
        self.model, self.spool = load_model(folder), spool
        self.model.model.norm.register_forward_pre_hook(self._keep_prenorm)
        weights = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
        self.description = {
            "version": "0.33.0",
            "model": str(folder),
            "config": (folder / "config.json").read_text(),
            "weights": {"model.safetensors": weights},
            "layer_ids": [0, 1, 2, 3, DEPTH],
            "dtype": "float32",
            "kv_cache_dtype": "float32",
            "max_model_len": 513,
            "max_logprobs": 272,
            "routes": True,
            "tensor_parallel_size": 1,
            "sequence_parallel": False,
            "harmful_flags": [],
            "spool": str(spool),
        }
        self.protocol, self.metrics = 1, lambda: "vllm:num_requests_running 0.0"
        self.requests, self._one_forward = [], threading.Lock()
        self.spoil = self.edit = lambda _: None
        self._draws = torch.Generator().manual_seed(0)

    def get(self, path):
        if path == "/metrics":
            return 200, self.metrics()
        model = {"owned_by": "vllm", "root": self.description["model"], "max_model_len": 513}
        pages = {"/version": {"version": "0.33.0"}, "/health": {}, "/v1/models": {"data": [model]}}
        return 200 if path in pages else 404, json.dumps(pages.get(path))

    def post(self, request):
        ids, asked = request["prompt"], (request["kv_transfer_params"] or {}).get("speccache", {})
        forward = self._compute(ids)
        is_sample = len(ids) not in (1, PROBE_TOKENS)
        if is_sample:
            forward.attempt = sum(r["prompt"] == ids for r in self.requests)
            self.requests.append(request)
            self.spoil(forward)
        if forward.text is not None:
            return forward.status, forward.text
        digest = hashlib.sha256(json.dumps(self.description).encode()).hexdigest()
        connector = {"protocol": self.protocol, "digest": digest, "saved": False}
        if asked.get("describe"):
            connector["description"] = self.description
        folder = self.spool.joinpath(*(asked.get("save") or "none").rsplit("-", 1))
        if folder.is_dir():
            connector["saved"] = True
            threading.Timer(0.005, _write, (folder, forward)).start()
        choice = self._decode(request, forward.logits) | {"prompt_token_ids": ids}
        if forward.routes is not None:
            np.save(stream := io.BytesIO(), forward.routes)
            choice["routed_experts"] = base64.b64encode(stream.getvalue()).decode()
        reply = {
            "id": f"cmpl-{request['request_id']}",
            "choices": [choice],
            "kv_transfer_params": {"speccache": connector},
        }
        if is_sample:
            self.edit(reply)
        return 200, json.dumps(reply)

    def _keep_prenorm(self, module, inputs):
        self._prenorm = inputs[0]

    def _compute(self, ids):
        ids, routes = torch.tensor(ids), None
        with self._one_forward, torch.no_grad():
            output = self.model(ids[None], output_hidden_states=True)
            states = torch.cat([*output.hidden_states[:-1], self._prenorm])
            if self.model.config.model_type == "qwen3_moe":
                # Layer 1 is dense.
                routes = np.zeros((len(ids), DEPTH, 2), np.uint8)
                routes[:, [0, 2, 3]] = routers_choices(self.model, ids)
        return SimpleNamespace(
            ids=ids,
            states=states[self.description["layer_ids"]].transpose(0, 1),
            logits=output.logits[0, -1],
            routes=routes,
            file_name="states.safetensors",
            file_bytes=None,
            status=200,
            text=None,
        )

    def _decode(self, request, logits):
        """As in vLLM, any id of the vocabulary may be drawn, and log-probabilities are raw."""
        tokens, rows = [], []
        while True:
            best = logits.topk(request["top_k"] or len(logits))
            shares = (best.values / max(request["temperature"], 1e-9)).softmax(0)
            shares[shares.cumsum(0) - shares >= request["top_p"]] = 0
            tokens.append(best.indices[shares.multinomial(1, generator=self._draws)].item())
            shown = [tokens[-1], *logits.topk(request["logprobs"] or 0).indices.tolist()]
            rows.append({f"token_id:{n}": logits.log_softmax(0)[n].item() for n in shown})
            stops = tokens[-1] in request["stop_token_ids"]
            if stops or len(tokens) == request["max_tokens"]:
                return {
                    "finish_reason": "stop" if stops else "length",
                    "token_ids": tokens,
                    "logprobs": {"top_logprobs": rows} if request["logprobs"] else None,
                }
            logits = self._compute(request["prompt"] + tokens).logits


def _write(folder, forward):
    data = save({"hidden_states": forward.states.contiguous(), "token_ids": forward.ids})
    with contextlib.suppress(FileNotFoundError):
        (folder / "states.part").write_bytes(data[: forward.file_bytes])
        (folder / "states.part").rename(folder / forward.file_name)
