"""A replay gives Triton's kernel the arguments that a validated call would. The interpreter replays nothing."""

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch._ops import run as running
from rope_dispatch.backends._replay.plans import remember
from rope_dispatch.backends._replay.python import replayer_of
from rope_dispatch.backends.triton import TritonBackend, replay
from rope_dispatch.backends.triton.arguments import arguments_of, members
from rope_dispatch.backends.triton.tiling import describe, program_count
from rope_dispatch.compat import vllm

MEMORY, INDICES = torch.zeros(6, 64, 64), torch.arange(64).repeat(2, 1)
TABLE = rd.RopeTable.build(16, 64)
JOINED_TABLE = torch.cat([TABLE.cos, TABLE.sin], 1)
CACHES = [rd.KVCache(*MEMORY[first : first + 2].view(2, 64, 4, 16)) for first in (2, 4)]


class Recorder(TritonBackend):
    """Keeps the numbers of each launch, and launches nothing."""

    def __init__(self, extension):
        super().__init__()
        self.extension = extension
        self.launches, self.validated, self.words = [], 0, self.flags.memory

    def unavailable(self, device):
        return None

    def exceeded_limit(self, job):
        return None

    def index_launcher(self, device):
        return None

    def record(self, *arguments):
        """Memory that the call allocates differs from one call to the next."""
        known = [MEMORY, INDICES, TABLE.cos, TABLE.sin, JOINED_TABLE, self.words]
        spans = [range(it.untyped_storage().data_ptr(), it.data_ptr() + it.untyped_storage().nbytes()) for it in known]
        numbers = members(arguments, (int, torch.Tensor))
        is_kept = lambda it: type(it) is int and (it < 2**20 or any(it in span for span in spans))  # noqa: E731
        self.launches.append([it if is_kept(it) else "new" for it in numbers])

    def run(self, job):
        self.validated += 1
        arguments = arguments_of(job, self.flags.address, lambda tensor, first: tensor[..., first:].data_ptr())
        self.record(program_count(describe(job, self.words, 90, False)[0], arguments), *arguments)

    def remember(self, call, prepared):
        def parts(job, places):
            made = replay.launch_parts(job, places, describe(job, self.words, 90, False)[0], self.record, self.flags)
            return made if self.extension else replay.in_python(job.device, *made)

        return remember(self.extension or replayer_of(self), call, prepared, parts)


def _heads(tokens):
    return MEMORY[:2, :tokens].view(2, tokens, 4, 16)


CALLS = {
    "a rotation": lambda n: rd.rotary_embedding(*_heads(n), TABLE, n, layout="thd"),
    "an append": lambda n: rd.append_kv(*_heads(n), CACHES[0], INDICES[0, :n], TABLE, INDICES[1, :n]),
    "a move": lambda n: rd.move_tokens(CACHES, *INDICES[:, :n], table=TABLE, shift=-n),
    "a shift in place": lambda n: rd.move_tokens(CACHES, INDICES[0, :n], table=TABLE, shift=INDICES[1, :n]),
    "an adapter": lambda n: vllm.rotary_embedding(INDICES[0, :n], *MEMORY[:2, :n], 16, JOINED_TABLE, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_replay_has_a_validated_calls_arguments(name, is_compiled, monkeypatch):
    """A compiled launcher's plan also serves fewer tokens."""
    recorder = Recorder(replay.load_extension() if is_compiled else None)
    monkeypatch.setitem(registry._loaded, "triton", recorder)
    monkeypatch.setattr(running, "replays", ())
    with rd.use_backend("triton"):
        for _ in range(3):
            CALLS[name](30 if is_compiled else 7)
        recorder.launches, recorder.validated = [], 0
        CALLS[name](7)
        replayed, recorder.launches = recorder.launches, []
        assert recorder.validated == 0
        running.replays = ()
        CALLS[name](7)
    assert recorder.validated == len(replayed) > 0
    assert recorder.launches == replayed
