"""Managers of the back end in one process, on the wheel's base classes. Settings, pools and the registry stand in."""

import http.server
import importlib
import json
import threading
import urllib.parse
from types import SimpleNamespace

import torch

LAYERS, HEADS, SIZE, TOKENS = 2, 2, 8, 256


class Registry(http.server.ThreadingHTTPServer):
    """The routes of SGLang's bootstrap server, for one data-parallel rank and one stage."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Routes)
        self.entries = {}
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class _Routes(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        entry = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.entries[entry["attn_tp_rank"]] = entry
        self._answer({})

    def do_GET(self):
        (rank,) = urllib.parse.parse_qs(self.path)["target_tp_rank"]
        self._answer(self.server.entries[max(int(rank), 0)] | {"dp_size": 1, "follow_bootstrap_room": True})

    def _answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Rank:
    """What a scheduler has when it makes its manager. Change `settings`, `pool` or `queue` before `start`."""

    def __init__(self, registry, *, tp=1, rank=0, page=4, mla=False, dtype=torch.float32):
        parallel = {"attn_tp_size": tp, "attn_tp_rank": rank, "dp_rank": None, "dist_init_addr": None}
        parallel |= dict.fromkeys(("pp_size", "attn_dp_size", "attn_cp_size", "attn_dcp_size", "dp_size"), 1)
        parallel |= dict.fromkeys(("nnodes", "num_dp_ranks"), 1) | dict.fromkeys(("pp_rank", "attn_dp_rank"), 0)
        self.settings = SimpleNamespace(
            **parallel,
            load_balance_method="follow_bootstrap_room",
            enable_kv_cache_sharding=False,
            disaggregation_transfer_backend="mooncake",
            disaggregation_bootstrap_port=registry.server_port,
            disaggregation_ib_device=None,
            disaggregation_enable_kv_checksum=False,
            disaggregation_decode_allocation_policy="early",
            disaggregation_decode_host_receive_threshold=1,
            enable_pd_role_switch=False,
            enable_hisparse=False,
            enable_unified_memory=False,
            host="0.0.0.0",
            port=1,
            load_format="dummy",
            json_model_override_args="{}",
            quantization_param_path=None,
        )
        pools = importlib.import_module("sglang.srt.mem_cache.memory_pool")
        self.pool = pool = object.__new__(pools.MLATokenToKVPool if mla else pools.MHATokenToKVPool)
        vars(pool).update(size=TOKENS, page_size=page, model_layer_ids=range(LAYERS), dtype=dtype)
        vars(pool).update(kv_cache_layout="nhd", k_scale_buffer=None, kv_scale_buffer=None, kv_cache_dim=SIZE)
        shape = (1 if mla else 2, LAYERS, TOKENS + page, 1 if mla else max(HEADS // tp, 1), SIZE)
        self.cells = torch.rand(shape).to(dtype)  # part, layer, slot, head, element
        pool.kv_buffer = pool.k_buffer = list(self.cells[0])
        pool.v_buffer = list(self.cells[-1])
        layers = self.cells.flatten(0, 1)
        self.aux = [torch.randint(100, (4, 16), dtype=torch.int32), torch.rand(4, 3)]
        self.kv_args = SimpleNamespace(
            kv_data_ptrs=[layer.data_ptr() for layer in layers],
            kv_data_lens=[layer.nbytes for layer in layers],
            kv_item_lens=[layer[:page].nbytes for layer in layers],
            **{name: [] for name in ("state_types", "state_data_ptrs", "state_data_lens", "state_item_lens")},
            aux_data_ptrs=[buffer.data_ptr() for buffer in self.aux],
            aux_item_lens=[buffer[0].nbytes for buffer in self.aux],
        )
        config = SimpleNamespace(get_total_num_kv_heads=lambda: HEADS)
        self.runner = SimpleNamespace(model_config=config)
        self.queue = SimpleNamespace(
            token_to_kv_pool=pool,
            draft_token_to_kv_pool=None,
            metadata_buffers=SimpleNamespace(output_ids=self.aux[0]),
            scheduler=SimpleNamespace(model_config=config, tp_worker=SimpleNamespace(model_runner=self.runner)),
            transfer_queue=SimpleNamespace(),
        )

    def start(self, kind):
        context = importlib.import_module("sglang.srt.runtime_context")
        for group in ("parallel", "disagg", "memory", "model", "serving"):
            setattr(context, f"get_{group}", lambda: self.settings)
        self.manager = kind(self.kv_args, None, None)
        self.manager.start(self.queue)
        return self

    def at(self, pages, tokens):
        """The cells of `tokens`, if the request's table is `pages`."""
        page = self.pool.page_size
        return self.cells[:, :, [pages[token // page] * page + token % page for token in tokens]]
