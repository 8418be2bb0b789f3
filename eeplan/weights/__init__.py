"""How large a model's weights are, and what each rank holds of them.

    checkpoint = Checkpoint.preset("deepseek-v3")       a whole config; `named` guesses one from a name
    config -> tensors                                   `_families` composes the blocks that transformers builds
    tensors -> bytes                                    `_quantization` says which format each is stored in
    rank_bytes(checkpoint, layout, dp=32, ep=32)        `_ranks` cuts them as the frameworks do

Nothing is estimated in silence. A family or a quantisation method that is not known asks for the size of the weight
files, and what is taken from a name alone is said in `Checkpoint.guess`.
"""

from eeplan.weights._checkpoint import Checkpoint
from eeplan.weights._ranks import least_rank_bytes, rank_bytes
from eeplan.weights._sized import expert_bytes, expert_layers

__all__ = ["Checkpoint", "expert_bytes", "expert_layers", "least_rank_bytes", "rank_bytes"]
