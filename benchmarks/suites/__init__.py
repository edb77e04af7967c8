"""Each suite is a function that checks its contestants, times them, and reports to a `Bench`."""

from collections.abc import Sequence

from . import (
    adapters,
    autograd,
    compiled,
    cpu,
    diffusion,
    fallback,
    formats,
    fusion,
    generation,
    host,
    in_layer,
    megatron,
    model_training,
    no_compiler,
    norms,
    outputs,
    serving,
    startup,
    training,
)

SUITES = {
    suite.__name__: suite
    for suite in (
        in_layer.in_layer,
        serving.serving,
        serving.sweep,
        serving.shapes,
        serving.computed_angles,
        fusion.fusion,
        fusion.append_mla,
        formats.formats,
        formats.reading,
        outputs.outputs,
        norms.norms,
        norms.video_norm,
        training.training,
        training.mla,
        megatron.megatron,
        host.host,
        host.moves,
        adapters.adapters,
        generation.generation,
        generation.graph_decoding,
        generation.batch_generation,
        model_training.model_training,
        model_training.lora_training,
        model_training.olmo_training,
        model_training.autocast_training,
        model_training.liger_training,
        diffusion.diffusion,
        compiled.compiled_training,
        compiled.compiled_diffusion,
        compiled.compiled_decoding,
        compiled.compiled_writes,
        startup.startup,
        no_compiler.no_compiler,
        fallback.fallback,
        autograd.autograd,
        cpu.cpu,
    )
}
ON_CPU = {"autograd", "cpu"}
# Once the profiler has run, each launch of the process takes the host longer, which would flatter a fused kernel.
# So these run last, beginning with the one whose wall times the manual shows.
PROFILED = ["fallback", "training", "mla", "adapters", "fusion", "norms", "video_norm"]


def in_running_order(suites: Sequence[str]) -> list[str]:
    return [suite for suite in suites if suite not in PROFILED] + [suite for suite in PROFILED if suite in suites]
