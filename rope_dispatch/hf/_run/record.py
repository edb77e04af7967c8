"""What each patched module's last call did. Code anywhere under a patched method adds to the call in progress."""

import threading


class Call:
    """One call of a patched method. An eager call writes over its module's last, which costs less than a new one.

    Attributes:
        is_served: Whether a rotation went through rope_dispatch.
        skipped: Why one did not.
        unfused: Why the module ran a q or k norm of its own.
        wrapper: The id of the module's own `forward` attribute, which has thus been seen to reach the patch.
        traced_for: The id of the module that Dynamo traced, if it did. The graph then runs without leaving a record.
    """

    __slots__ = ("is_served", "skipped", "traced_for", "unfused", "wrapper")

    def __init__(self, is_served: bool = False, skipped: str | None = None, unfused: str | None = None) -> None:
        self.is_served, self.skipped, self.unfused = is_served, skipped, unfused
        self.wrapper = self.traced_for = 0


# By the ids of like modules, with None before a first call. A handle keeps alive each module that it asks about.
LastCalls = dict[int, Call | None]


def record_trace(last_calls: LastCalls, attention: object, call: Call) -> None:
    """Like layers may share the graph, so the call is also theirs, unless they have been traced themselves."""
    if id(attention) not in last_calls:  # a copy, which no handle asks about
        return
    call.traced_for = id(attention)
    for key, last in last_calls.items():
        if key == call.traced_for or last is None or last.traced_for != key:
            last_calls[key] = call


class _Current(threading.local):
    call = Call()  # takes the notes that belong to no module, such as a probe's


current = _Current()


def note_skipped(reason: str) -> None:
    """A reason names the cause, and then what the user can do."""
    current.call.skipped = reason


def note_unfused(reason: str) -> None:
    current.call.unfused = reason
