"""A stand-in for faults that a real server cannot be made to show. It runs the real hook."""

import base64
import json
import threading
from types import SimpleNamespace

import torch

from speccache_sglang.server import speccache_hook
from tests.server.fake import FakeServer
from tests.support.models import load_model, routers_choices

LAYERS = [0, 2]
PROBE_TOKENS = 8


def run_hook(hook, rids, samples, final, aux=None, starts=None):
    """Call the hook as SGLang does. Returns what the scheduler would send as hidden states."""
    batch = SimpleNamespace(
        rids=rids,
        extend_seq_lens_cpu=[len(ids) for ids in samples],
        extend_prefix_lens_cpu=starts or [0] * len(samples),
    )
    output = SimpleNamespace(hidden_states=None)
    hook(None, (torch.cat(samples), final, None, batch, aux), output)
    hook.waiting.join()
    return output.hidden_states


class Fake(FakeServer):
    """`spoil` may edit a sample's forward before the hook sees it, and `edit` its reply."""

    def __init__(self, folder, spool):
        super().__init__()
        self.model = load_model(folder)
        config = {"protocol": speccache_hook.PROTOCOL, "spool": str(spool)}
        self.hook = speccache_hook.make_hook(config)
        self.info = {
            "version": "1.0.1",
            "device": "cpu",
            "dtype": "float32",
            "kv_cache_dtype": "auto",
            "max_req_input_len": 513,
            "chunked_prefill_size": -1,
            "return_hidden_states_mode": "full",
            "aux_hidden_state_capture": "dflash",
            "return_aux_hidden_state_layer_ids": LAYERS,
            "enable_return_routed_experts": True,
            "forward_hooks": [{"name": "speccache", "config": config}],
        }
        self.model_info = {"model_path": str(folder), "weight_version": "default"}
        self.requests, self._one_forward = [], threading.Lock()
        self.spoil = self.edit = lambda _: None

    def get(self, path):
        pages = {"/server_info": self.info, "/model_info": self.model_info}
        return 200 if path in pages else 404, json.dumps(pages.get(path))

    def compute(self, ids):
        with self._one_forward, torch.no_grad():
            output = self.model(ids[None], output_hidden_states=True)
            routes = None
            if hasattr(self.model.config, "mlp_only_layers"):
                routes = routers_choices(self.model, ids)
        states = [state[0] for state in output.hidden_states]
        return SimpleNamespace(
            ids=ids,
            aux=[states[layer + 1] for layer in LAYERS],
            final=states[-1],
            logits=output.logits[0, -1],
            routes=routes,
            status=200,
            text=None,
        )

    def post(self, request):
        forward = self.compute(torch.tensor(request["input_ids"]))
        is_sample = len(forward.ids) != PROBE_TOKENS or "return_logprob" not in request
        if is_sample:
            forward.attempt = sum(r["input_ids"] == request["input_ids"] for r in self.requests)
            self.requests.append(request)
            self.spoil(forward)
        if forward.text is not None:
            return forward.status, forward.text
        rows = run_hook(self.hook, [request["rid"]], [forward.ids], forward.final, forward.aux)
        best = forward.logits.log_softmax(0).topk(request.get("top_logprobs_num", 0))
        meta = {
            "id": request["rid"],
            "finish_reason": {"type": "length"},
            "prompt_tokens": len(request["input_ids"]),
            "completion_tokens": 1,
            "weight_version": "default",
            "output_top_logprobs": [
                [[v.item(), i.item(), None] for v, i in zip(*best, strict=True)]
            ],
        }
        if rows is not None:
            meta["hidden_states"] = [rows.tolist()]
        if forward.routes is not None:
            # Layer 1 is dense.
            routes = torch.zeros(len(forward.routes), 4, 2, dtype=torch.int32)
            routes[:, [0, 2, 3]] = forward.routes.int()
            meta["routed_experts"] = base64.b64encode(routes.numpy().tobytes()).decode()
        if is_sample:
            self.edit(meta)
        return 200, json.dumps({"output_ids": [forward.logits.argmax().item()], "meta_info": meta})
