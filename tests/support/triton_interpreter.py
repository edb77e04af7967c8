"""Spares Triton's interpreter some work that changes no result, and that takes half of its time."""

import dataclasses
import os


def install(is_stock):
    os.environ["TRITON_INTERPRET"] = "1"
    if is_stock:
        return
    from triton.runtime import interpreter

    # It tests each integer operation for overflow, and outside its debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` at each call of a device function. Once for each module in a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
