"""Tests against the real libraries that `compat` stands in for. A run reports how many passed, and may demand some."""

import argparse
import collections
import importlib
import importlib.util

import pytest

LIBRARIES = "flash_attn", "flashinfer", "liger_kernel", "megatron", "sglang", "vllm"


def parse(text):
    """The value of `--peers`."""
    names = LIBRARIES if text == "all" else text.split(",")
    if not set(names) <= set(LIBRARIES):
        raise argparse.ArgumentTypeError(f"must be 'all', or some of {','.join(LIBRARIES)}")
    return names


def missing(item):
    """The module or function that a test's `peer` marker names, if it is not installed."""
    if (marker := item.get_closest_marker("peer")) is None or _is_installed(*marker.args):
        return None
    return ".".join(marker.args)


def _is_installed(module, function=None):
    """A partial build of a library may have the module without the function."""
    try:
        has_module = importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # of a parent package
        return False
    return has_module and (function is None or hasattr(importlib.import_module(module), function))


def label(item):
    """Names the library in the test's reports, which are all that xdist's controller sees."""
    if marker := item.get_closest_marker("peer"):
        item.user_properties.append(("peer", marker.args[0].partition(".")[0]))


def report(session):
    config = session.config
    demanded, terminal = config.getoption("--peers"), config.pluginmanager.get_plugin("terminalreporter")
    if hasattr(config, "workerinput") or not (demanded or config.getoption("--lane") == "cuda"):
        return
    passes = collections.Counter(dict(test.user_properties).get("peer") for test in terminal.stats.get("passed", ()))
    terminal.write_line("\ntests passed against " + ", ".join(f"{name}: {passes[name]}" for name in LIBRARIES))
    if untested := [name for name in demanded if not passes[name]]:
        terminal.write_line(f"--peers demands {', '.join(untested)}, but no test against it passed", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
