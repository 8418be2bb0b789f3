"""Caches with page formats of their own, for the toy engine. Each says by formula where its kernels put a cell."""

from types import SimpleNamespace
from typing import NamedTuple

import torch


class Format(NamedTuple):
    """One head that every rank holds. Its page is all its rows of each of `rows` in turn."""

    backend: str
    rows: tuple[int, ...]  # in bytes
    dtype: torch.dtype = torch.uint8
    ratio: int = 1
    window: int = 0
    ring: int = 0
    block_size: int = 0  # if it is not the engine's
    fields: dict = {}  # noqa: RUF012

    def spec_fields(self, block_size):
        size = sum(self.rows) // self.fields.get("num_kv_heads", 1) // self.dtype.itemsize
        page = {"block_size": self.ring or self.block_size or block_size, "num_kv_heads": 1, "head_size": size}
        return page | {"dtype": self.dtype, "head_size_v": 0, "tokens_per_state": self.ratio} | self.fields

    def positions(self, start, stop):
        """(a cell's last token, its position), for the cells that a forward of those tokens reads or writes."""
        if self.ring:
            return [(token, token % self.ring) for token in range(start - start % 4, stop)]
        first = max(0, start + 1 - self.window) if self.window else 0
        return [(token, token // self.ratio) for token in range(first, stop) if (token + 1) % self.ratio == 0]

    def offsets(self, position, per_page):
        starts = [per_page * sum(self.rows[:n]) + position * size for n, size in enumerate(self.rows)]
        return torch.cat([torch.arange(start, start + size) for start, size in zip(starts, self.rows, strict=True)])

    def forward(self, tensor, table, values, start, stop):
        pages, per_page = tensor.view(torch.uint8), tensor.shape[2]
        for token, position in self.positions(start, stop):
            page = pages[table[position // per_page]].view(-1)
            at = self.offsets(position % per_page, per_page)
            cell = ((values[token].long() * torch.arange(1, len(at) + 1) // 7) % 251).to(torch.uint8)
            if token < start:
                assert torch.equal(page[at], cell), f"{self.backend}, token {token}"
            else:
                page[at] = cell


V4 = {"max_tp_shards": 1, "alignment": 576}
PACKED = V4 | {"state_content_bytes": 584, "head_size": 512, "model_version": "deepseek_v4"}
FORMATS = {
    "v4 window": Format("DEEPSEEK_SPARSE_SWA", (576, 8), window=24, block_size=8, fields=PACKED),
    "v4 sparse": Format("FLASHMLA_SPARSE_DSV4", (576, 8), ratio=4, fields=PACKED),
    "v4 heavy": Format("FLASHMLA_SPARSE_DSV4", (576, 8), ratio=16, fields=PACKED),
    "v4 plain": Format("FLASHINFER_MLA_SPARSE_DSV4", (1024,), torch.bfloat16, ratio=4, fields=V4),
    "v4 indexer": Format("DEEPSEEK_V4_INDEXER", (128, 4), ratio=4, fields=V4),
    "v4 mxfp4 indexer": Format("DEEPSEEK_V4_INDEXER", (64, 4), ratio=4, fields=V4),
    "v4 compressor": Format("CompressorBackend", (256,), torch.float32, window=8, block_size=4, fields=V4),
    "v4 heavy compressor": Format("CompressorBackend", (128,), torch.float32, window=16, block_size=8, fields=V4),
    "glm indexer": Format("DEEPSEEK_V32_INDEXER", (128, 4), ratio=4, fields={"max_tp_shards": 1}),
    "glm ring": Format(
        "KPOOL_TAIL", (16, 16), torch.bfloat16, ring=8, fields={"num_kv_heads": 2, "dcp_sharded": False}
    ),
    "hy indexer": Format("HYV4_FLASH_INDEXPOOL", (128, 4), ratio=4, fields={"max_tp_shards": 1}),
    "hy ring": Format("HYV4_FLASH_INDEXPOOL_TAIL", (524,), torch.float32, ring=4, fields={"dcp_sharded": False}),
    "sm120 latent": Format(
        "FLASHINFER_MLA_SPARSE_SM120", (528,), fields={"max_tp_shards": 1, "state_content_bytes": 528}
    ),
    "qwen indexer": Format("QWEN4_EXP_QSA_INDEXER", (32,), torch.bfloat16, ratio=4),
    "qwen ring": Format("QWEN4_EXP_QSA_INDEXER", (32,), torch.bfloat16, ring=4),
    "minimax indexer": Format("MINIMAX_M3_SPARSE_INDEXER", (32,), torch.bfloat16),
}
DEEPSEEK_V4 = ("v4 window", "v4 sparse", "v4 indexer", "v4 compressor", "v4 window", "v4 heavy", "v4 heavy compressor")


def layer(backend, **attributes):
    return SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend), **attributes)
