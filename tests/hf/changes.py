"""Each thing that a patched layer relies on, and each way to replace it.

A change takes the models that are to get it and a `MonkeyPatch`, whose undo restores them.
"""

import contextvars
import functools
import os
import sys
import types

import torch
from torch import nn


class Parts:
    """Where a model keeps what its first attention layer relies on."""

    def __init__(self, model):
        self.is_diffusion = hasattr(model, "attn_processors")
        self.attention = model.transformer_blocks[0].attn if self.is_diffusion else model.model.layers[0].self_attn
        self.caller = self.attention.processor if self.is_diffusion else self.attention
        self.method = "__call__" if self.is_diffusion else "forward"
        self.norm = self.attention.norm_k if self.is_diffusion else self.attention.k_norm
        self.layer = model.transformer_blocks[0] if self.is_diffusion else model.model.layers[0]
        self.stack = model if self.is_diffusion else model.model
        self.rotary_name = "pos_embed" if self.is_diffusion else "rotary_emb"
        self.rotary = getattr(self.stack, self.rotary_name)
        self.file = sys.modules[type(self.caller).__module__]
        self.rotation_name = "apply_rotary_emb" if self.is_diffusion else "apply_rotary_pos_emb"
        self.attend_name = "dispatch_attention_fn" if self.is_diffusion else "eager_attention_forward"


def own_class(instance):
    """The class as its library exports it, where `type` gives the patch's subclass."""
    return getattr(sys.modules[type(instance).__module__], type(instance).__name__)


def scaled(result):
    """The first tensor grows, by a factor that no later norm undoes."""
    if isinstance(result, tuple):
        return scaled(result[0]), *result[1:]
    return result * torch.linspace(0.5, 2, result.shape[-1], device=result.device)


def wrapped(function):
    return lambda *args, **kwargs: scaled(function(*args, **kwargs))


def disguised(function):
    return functools.wraps(function)(wrapped(function))


def _on_class(part, method, class_of, wrap):
    def change(models, patch):
        instance = getattr(models[0], part)
        cls, name = class_of(instance), method or models[0].method
        patch.setattr(cls, name, wrap(getattr(cls, name)))

    return change


def _on_instance(part, wrap):
    def change(models, patch):
        for parts in models:
            instance = getattr(parts, part)
            patch.setitem(vars(instance), "forward", wrap(instance.forward))

    return change


def _in_file(name_of, wrap):
    def change(models, patch):
        file, name = models[0].file, name_of(models[0])
        patch.setattr(file, name, wrap(getattr(file, name)))

    return change


def _swap_code(function_of):
    """The function stays the same object, and only its code changes."""

    def change(models, patch):
        function = function_of(models[0])
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        old = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        patch.setitem(function.__globals__, "_replacement", wrapped(old))
        patch.setattr(function, "__code__", eval("lambda *args, **kwargs: _replacement(*args, **kwargs)").__code__)

    return change


def _for_each(step):
    def change(models, patch):
        for parts in models:
            step(parts, patch)

    return change


def _hook(patch, module, hook, before=False):
    """The hook goes into copies of the module's dicts, which the undo takes away."""
    for name in ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"):
        patch.setitem(vars(module), name, vars(module)[name].copy())
    if before:
        module.register_forward_pre_hook(hook, with_kwargs=True)
    else:
        module.register_forward_hook(hook)


class UnequalColumns(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.inner = rotary

    def forward(self, *args, **kwargs):
        return scaled(self.inner(*args, **kwargs))


def _scale_in_place(module, args, tables):
    tables[0].copy_(scaled(tables[0]))


def _scale_given_tables(module, args, kwargs):
    name = "image_rotary_emb" if "image_rotary_emb" in kwargs else "position_embeddings"
    return args, kwargs | {name: scaled(kwargs[name])}


def _bind_a_saved_method(models, patch):
    """A wrapper on the instance keeps the method that it was given, whatever happens to the class."""
    _on_instance("attention", wrapped)(models, patch)
    _on_class("attention", "forward", own_class, wrapped)(models, patch)


def _wrap_the_replacement(models, patch):
    _on_class("attention", "forward", own_class, wrapped)(models, patch)
    _on_instance("attention", wrapped)(models, patch)


def _replace_by_what_type_gave(models, patch):
    caller, name = models[0].caller, models[0].method
    patch.setattr(own_class(caller), name, wrapped(getattr(type(caller), name)))


def _replace_a_function_of_torch(models, patch):
    """The rotation joins its two halves by one of these."""
    name = "stack" if models[0].is_diffusion else "cat"
    join = getattr(torch, name)

    def join_otherwise(tensors, *args, **kwargs):
        is_rotation = sys._getframe(1).f_code.co_name in ("rotate_half", "apply_rotary_emb")
        return join(tensors[::-1] if is_rotation else tensors, *args, **kwargs)

    patch.setattr(torch, name, join_otherwise)


def _replace_what_the_norm_calls(models, patch):
    name = "rms_norm" if isinstance(models[0].norm, nn.RMSNorm) else "rsqrt"
    function = getattr(torch, name)
    patch.setattr(torch, name, lambda *args, **kwargs: function(*args, **kwargs).tanh())


def _hide_the_norm(parts, patch):
    patch.setitem(vars(parts.attention), "norm_k" if parts.is_diffusion else "k_norm", wrapped(parts.norm))


def _hide_the_weight(models, patch):
    weight = property(lambda norm: scaled(norm._parameters["weight"]))
    patch.setattr(own_class(models[0].norm), "weight", weight, raising=False)


def _intercept_the_weight(models, patch):
    def get(norm, name):
        return scaled(norm._parameters[name]) if name == "weight" else object.__getattribute__(norm, name)

    patch.setattr(own_class(models[0].norm), "__getattribute__", get)


def _compile_the_norms_class(models, patch):
    patch.setattr(own_class(models[0].norm), "_compiled_call_impl", wrapped(nn.Module._call_impl))


def _rotation(parts):
    """The `kernels` package wraps it in a module."""
    function = getattr(parts.file, parts.rotation_name)
    if not isinstance(function, nn.Module):
        return function
    cells = (cell.cell_contents for cell in type(function).forward.__closure__)
    return next(value for value in cells if isinstance(value, types.FunctionType))


def _kernelize_the_rotation(models, patch):
    """`kernelize` gives a forward to each layer's own copy of that module, where there is one."""
    name = models[0].rotation_name
    if name not in getattr(models[0].attention, "_kernel_funcs", ()):
        _in_file(lambda parts: name, wrapped)(models, patch)
        return
    for parts in models:
        own = parts.attention._kernel_funcs[name]
        patch.setitem(vars(own), "forward", types.MethodType(wrapped(type(own).forward), own))


FOR_ALL = {
    "method, on the class": _on_class("caller", None, own_class, wrapped),
    "method, on the class, disguised": _on_class("caller", None, own_class, disguised),
    "method, through type()": _on_class("caller", None, type, wrapped),
    "method, by what type() gave": _replace_by_what_type_gave,
    "method, its code": _swap_code(lambda parts: getattr(own_class(parts.caller), parts.method)),
    "method, on the instance": _on_instance("attention", wrapped),
    "method, on the instance and then the class": _bind_a_saved_method,
    "method, on the class and then the instance": _wrap_the_replacement,
    "rotation, in the file": _in_file(lambda parts: parts.rotation_name, wrapped),
    "rotation, in the file, disguised": _in_file(lambda parts: parts.rotation_name, disguised),
    "rotation, its code": _swap_code(_rotation),
    "rotation, what it calls in torch": _replace_a_function_of_torch,
    "attention function, in the file": _in_file(lambda parts: parts.attend_name, wrapped),
    "norm, on the class": _on_class("norm", "forward", own_class, wrapped),
    "norm, its __call__": _on_class("norm", "__call__", own_class, wrapped),
    "norm, what its __call__ runs": _on_class("norm", "_call_impl", own_class, wrapped),
    "norm, that on the instance": _for_each(
        lambda parts, patch: patch.setitem(vars(parts.norm), "_call_impl", wrapped(parts.norm._call_impl))
    ),
    "norm, its compiled call on the class": _compile_the_norms_class,
    "norm, its weight by __getattribute__": _intercept_the_weight,
    "norm, on the instance": _on_instance("norm", wrapped),
    "norm, its code": _swap_code(lambda parts: own_class(parts.norm).forward),
    "norm, what it calls in torch": _replace_what_the_norm_calls,
    "norm, hidden by an attribute": _for_each(_hide_the_norm),
    "norm, its weight by a property": _hide_the_weight,
    "tables, the module": _for_each(
        lambda parts, patch: patch.setitem(parts.stack._modules, parts.rotary_name, UnequalColumns(parts.rotary))
    ),
    "tables, on the class": _on_class("rotary", "forward", own_class, wrapped),
    "tables, through type()": _on_class("rotary", "forward", type, wrapped),
    "tables, on the instance": _on_instance("rotary", wrapped),
    "tables, their code": _swap_code(lambda parts: own_class(parts.rotary).forward),
    "tables, by a hook in place": _for_each(lambda parts, patch: _hook(patch, parts.rotary, _scale_in_place)),
    "tables, on their way": _for_each(lambda parts, patch: _hook(patch, parts.layer, _scale_given_tables, before=True)),
}
FOR_QWEN3 = {
    "rotation, by a hub kernel": _kernelize_the_rotation,
    "rotation, its helper": _in_file(lambda parts: "rotate_half", wrapped),
    "rotation, its helper's code": _swap_code(lambda parts: parts.file.rotate_half),
    "tables, a factor for each column": _for_each(
        lambda parts, patch: patch.setattr(parts.rotary, "attention_scaling", scaled(parts.norm.weight.detach()))
    ),
}
FOR_GEMMA3 = {
    "norm, its helper on the class": _on_class("norm", "_norm", own_class, wrapped),
    "norm, its helper on the instance": _for_each(
        lambda parts, patch: patch.setitem(vars(parts.norm), "_norm", wrapped(parts.norm._norm))
    ),
}
CHANGES = {"qwen3": FOR_ALL | FOR_QWEN3, "gemma3": FOR_GEMMA3, "flux": FOR_ALL}


class Settings:
    on = False

    def is_on(self):
        return self.on


class SlottedSettings:
    __slots__ = ("on",)


def _in_a_dict():
    settings = {"on": False}
    return lambda: settings["on"], lambda patch: settings.update(on=True)


def _on_an_object(settings):
    return lambda: getattr(settings, "on", False), lambda patch: setattr(settings, "on", True)


def _behind_a_method():
    settings = Settings()
    return lambda: settings.is_on(), lambda patch: setattr(settings, "on", True)


def _on_a_function():
    def is_on():
        return is_on.on

    is_on.on = False
    return is_on, lambda patch: setattr(is_on, "on", True)


def _in_a_context():
    variable = contextvars.ContextVar("on", default=False)
    return lambda: variable.get(), lambda patch: variable.set(True)


def _under_a_decorator_of_torch():
    is_on, turn_on = _in_a_dict()
    return torch.no_grad()(is_on), turn_on


def _behind_a_dispatcher():
    settings = Settings()
    registry = {("switch", "python"): types.SimpleNamespace(run=lambda: settings.on), ("other", "python"): lambda: None}
    return lambda: registry["switch", "python"].run(), lambda patch: setattr(settings, "on", True)


def _in_the_environment(read):
    return lambda: (read, lambda patch: patch.setenv("TURNS_BACK", "1"))


# Where a function may keep a switch. Each entry makes one that is off: a call that reads it, and one that turns it on.
SWITCHES = {
    "a dict": _in_a_dict,
    "a new attribute": lambda: _on_an_object(types.SimpleNamespace()),
    "a slot": lambda: _on_an_object(SlottedSettings()),
    "behind a method": _behind_a_method,
    "under a decorator of torch": _under_a_decorator_of_torch,
    "a function": _on_a_function,
    "a context variable": _in_a_context,
    "behind a dispatcher": _behind_a_dispatcher,
    "the environment": _in_the_environment(lambda: os.getenv("TURNS_BACK")),
    "a variable with a computed name": _in_the_environment(lambda way="back": os.getenv(f"TURNS_{way.upper()}")),
    "a variable whose name is passed": _in_the_environment(lambda name="TURNS_BACK": os.environ.get(name)),
}
