"""An adapter's replay gives Triton's kernel the arguments that a validated call would."""

import pytest

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch._ops import run as running
from rope_dispatch.backends.triton import replay
from rope_dispatch.compat import flash_attn, flashinfer

from ..backends.test_triton_replay import INDICES, MEMORY, TABLE, Recorder
from .test_replay import only_replays


def _append(tokens):
    """The page table's lengths follow the token count, but differ from it."""
    key, value = MEMORY[:2, :tokens].view(2, tokens, 4, 16)
    cache, requests = MEMORY[2:].view(8, 2, 16, 4, 16), tokens // 3
    lists = INDICES[1, : tokens // 2], INDICES[1, 32 : 33 + requests], INDICES[1, 48 : 48 + requests]
    flashinfer.append_paged_kv_cache(key, value, INDICES[0, :tokens], INDICES[0, 32 : 32 + tokens], cache, *lists)


def _rotate(offset):
    flash_attn.apply_rotary_emb_kv_(MEMORY[0].view(4, 8, 2, 4, 16), TABLE.cos, TABLE.sin, seqlen_offsets=offset)


@pytest.mark.slow
@pytest.mark.parametrize("call", [_append, _rotate])
def test_a_replay_with_other_lengths_or_another_offset(call, monkeypatch):
    monkeypatch.setitem(registry._loaded, "triton", recorder := Recorder(replay.load_extension()))
    monkeypatch.setattr(running, "replays", ())
    monkeypatch.setattr(running, "check_on_host", lambda job: None)  # the lists are no real page table
    with rd.use_backend("triton"):
        for _ in range(3):
            call(30)
        recorder.launches, recorder.validated = [], 0
        with only_replays():
            call(7)
        replayed, recorder.launches = recorder.launches, []
        running.replays = ()
        call(7)
    assert recorder.validated == len(replayed) == 1
    assert recorder.launches == replayed
