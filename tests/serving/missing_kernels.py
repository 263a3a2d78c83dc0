"""Let vLLM's wheel for CUDA run on a CPU, and compile piecewise as it does on a GPU."""

import torch


def _positions_to_slots(query_starts, positions, block_table, slots, block_size):
    request = torch.repeat_interleave(query_starts.diff().long())
    positions = positions[: len(request)]
    blocks = block_table[request, positions // block_size]
    slots[: len(request)] = blocks * block_size + positions % block_size


def _fill_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    blocks, offsets = slots // key_cache.size(2), slots % key_cache.size(2)
    for cache, new in (key_cache, keys), (value_cache, values):
        cache.transpose(1, 2)[blocks, offsets] = new[: len(slots)]


def _attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    bounds = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        rows, blocks = slice(*bounds[request : request + 2]), options["block_table"][request]
        used = blocks[: -(-length // key_cache.size(2))].long()
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        scores = query[rows].transpose(0, 1) @ keys.mT * options["scale"]
        future = torch.ones(scores.shape[1:], dtype=torch.bool).triu(length - scores.size(1) + 1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        output[rows] = (weights @ values).transpose(0, 1)


def supply():
    """Patch vLLM in this process. None of this is traced: it runs around the graph or in an op."""
    from vllm import _custom_ops as ops
    from vllm.compilation.passes.utility import fix_functionalization
    from vllm.compilation.piecewise_backend import PiecewiseBackend
    from vllm.platforms.cpu import CpuPlatform

    torch.ops._C.compute_slot_mapping_kernel_impl = _positions_to_slots
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = _fill_cache, _attention
    torch.ops._C.init_cpu_memory_env = ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    # This pass names CUDA kernels.
    fix_functionalization.FixFunctionalizationPass.__call__ = lambda *_: None
    adjust, begin = CpuPlatform.check_and_update_config, PiecewiseBackend.__init__

    def keep_the_mode(config):
        wanted = config.compilation_config.mode
        adjust(config)
        config.compilation_config.mode = wanted

    def with_sizes(backend, *args, **kwargs):
        begin(backend, *args, **kwargs)
        backend.compile_sizes = backend.compile_sizes or []

    CpuPlatform.check_and_update_config = staticmethod(keep_the_mode)
    PiecewiseBackend.__init__ = with_sizes
