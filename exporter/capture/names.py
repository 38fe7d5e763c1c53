"""What a model can reach, by the names that its tensors get in the file."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping

import torch

from exporter.torch_internals import tensor_tables, without_torch_function

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_MOST_NAMED = 4096  # a larger container is data, such as a vocabulary
_OF_TRAINING = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.nn.Parameter)


def modules_of(function: Callable[..., object]) -> torch.nn.Module:
    """The model; for a function, the modules and optimizers that it can reach, so that their tensors have names."""
    for candidate in (function, getattr(function, "__self__", None)):
        if isinstance(candidate, torch.nn.Module):
            return candidate
    holder = torch.nn.Module().eval()
    for name, member in _reached_by(function).items():
        if isinstance(member, torch.nn.Module):
            holder._modules[name] = member
        elif isinstance(member, _OF_TRAINING) and not hasattr(holder, name):
            vars(holder)[name] = member
    return holder


def _reached_by(function: Callable[..., object]) -> dict[str, object]:
    """Its variables, and the attributes of a trainer among them: an object that holds an optimizer."""
    members = {"self": getattr(function, "__self__", function)}
    with contextlib.suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(function)
        members |= {**variables.globals, **variables.nonlocals}
    for owner in list(members.values()):
        held = getattr(owner, "__dict__", {})
        is_other = inspect.ismodule(owner) or isinstance(owner, (torch.nn.Module, *_OF_TRAINING))
        if not is_other and holds_optimizer(held):
            members = {**held, **members}
    return members


def trained_outside(root: torch.nn.Module) -> dict[str, object]:
    """The optimizers and models that a module does not hold, but uses through the variables of its functions."""
    functions = [root.forward, *filter(inspect.isroutine, vars(root).values())]
    found = {name: member for function in functions for name, member in _reached_by(function).items()}
    if not holds_optimizer(found):
        return {}
    kinds, own = (torch.nn.Module, *_OF_TRAINING), set(map(id, root.modules()))
    return {name: member for name, member in found.items() if isinstance(member, kinds) and id(member) not in own}


def holds_optimizer(attributes: Mapping[str, object]) -> bool:
    return any(isinstance(member, torch.optim.Optimizer) for member in attributes.values())


def attributes_of(root: torch.nn.Module) -> dict[str, object]:
    """What each module holds, the members of its lists and dicts, and what training adds to those."""
    found = trained_outside(root)
    roots = {"": root} | {name: member for name, member in found.items() if isinstance(member, torch.nn.Module)}
    for path, module in (pair for name, model in roots.items() for pair in model.named_modules(prefix=name)):
        prefix = f"{path}." if path else ""
        for table in tensor_tables(module):
            found |= {prefix + name: member for name, member in table.items()}
        for name, member in vars(module).items():
            if name not in _OF_EVERY_MODULE:
                found[prefix + name] = member
                if type(member) in (list, tuple, dict) and len(member) <= _MOST_NAMED:
                    entries = member.items() if isinstance(member, dict) else enumerate(member)
                    found |= {f"{prefix}{name}.{key}": entry for key, entry in entries}
    with without_torch_function():
        return found | _training_state(found)


def _training_state(attributes: Mapping[str, object]) -> dict[str, object]:
    trained = {
        member: name
        for name, member in reversed(list(attributes.items()))
        if isinstance(member, torch.Tensor) and member.requires_grad and member.is_leaf
    }
    found: dict[str, object] = {
        f"{name}.grad": weight.grad for weight, name in trained.items() if weight.grad is not None
    }
    for name, optimizer in attributes.items():
        if isinstance(optimizer, torch.optim.Optimizer):
            for number, group in enumerate(optimizer.param_groups):
                prefix = f"{name}.param_groups.{number}"
                found |= {f"{prefix}.{key}": value for key, value in group.items() if isinstance(value, torch.Tensor)}
                for place, weight in enumerate(group["params"]):
                    if weight not in trained:
                        trained[weight] = f"{prefix}.params.{place}"
                        found |= {trained[weight]: weight, f"{trained[weight]}.grad": weight.grad}
                    state = optimizer.state.get(weight, {})
                    found |= {f"{name}.state.{trained[weight]}.{key}": value for key, value in state.items()}
    return found
