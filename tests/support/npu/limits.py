"""What the `ascend` backend has no excuse to decline, from the vendor's documents and not from our code."""

import torch


def must_serve(job):
    """Known for A2 and A3, with a torch_npu whose scatter op writes untiled caches."""
    scatter = getattr(torch.ops.npu, "npu_scatter_pa_kv_cache", None)
    if torch.npu.get_soc_version() not in (*range(220, 226), *range(250, 257)):
        return False
    if scatter is None or "cache_mode" not in str(scatter.default._schema):
        return False
    rotates = job.rotation is None or (job.rotation.width < 896 and all(it.heads < 1000 for it in job.segments))
    caches = [it.cache.operand.element_view() for it in job.segments if it.cache is not None]
    stores = all(
        cache.is_contiguous()
        and (cache.element_size() == 1 or (cache.element_size() == 2 and cache.dtype == job.dtype))
        and job.batch * job.sequence <= cache.shape[0] * cache.shape[1]
        for cache in caches
    )
    return rotates and stores
