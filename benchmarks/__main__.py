import argparse
from pathlib import Path

import torch

from .bench import Bench
from .suites import (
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
from .workloads import Model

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


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Check each contestant's result, then time it. Exits with 1 on a wrong result or a missed target.",
    )
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[2048, 16384])
    parser.add_argument("--heads", nargs=2, type=int, default=[32, 8], metavar=("Q", "KV"))
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--style", choices=("half", "interleaved"), default="half")
    parser.add_argument("--backend", default="cuda", help="ours to measure (default: cuda)")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="for example torch.compile")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="where in_layer draws its chart")
    options = parser.parse_args()
    needs_gpu = not set(options.suites) <= {"autograd", "cpu"}
    if needs_gpu and not torch.cuda.is_available():
        raise SystemExit("every suite but autograd and cpu needs a GPU, and PyTorch finds none")

    model = Model(options.heads[0], options.heads[1], options.head_size, options.style)
    if needs_gpu:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, backend {options.backend}, bf16, {model}")
    bench = Bench(model, options.tokens, options.backend, set(options.skip), options.chart)
    for name in options.suites:
        SUITES[name](bench)
    bench.report.summary()
    raise SystemExit(1 if bench.report.missed else 0)


if __name__ == "__main__":
    main()
