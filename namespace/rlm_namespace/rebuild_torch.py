"""The functions that pickles of tensors name. Like `rebuild`, it is part of the stored format."""

import ctypes
from typing import Any

from rlm_namespace import rebuild


def memory_of(storage: Any) -> memoryview:
    size = storage.nbytes()
    memory = (ctypes.c_char * size).from_address(storage.data_ptr()) if size else bytearray()
    return memoryview(memory).cast("B")


def storage(size: int, data: int | bytes) -> Any:
    """`data` is its memory, or that memory's index in the group."""
    import torch

    made = torch.UntypedStorage(size)
    if isinstance(data, int):
        rebuild.destination.get().fill_array(data, memory_of(made))
    else:
        memory_of(made)[:] = data
    return made


def borrowed_storage(owner: Any, offset: int, size: int) -> Any:
    import torch

    memory = rebuild.borrowed_memory(owner, offset, size)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def as_array(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def tensor(cls: type, storage: Any, dtype: Any, place: Any, flags: Any, graph: Any) -> Any:
    import torch

    conjugate, negative, inference = flags
    with torch.inference_mode(inference), torch.enable_grad():
        made = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)
        made = made.conj() if conjugate else made
        made = made._neg_view() if negative else made
        if graph:
            made = _after_a_lost_graph(made, *graph)
        if cls is torch.Tensor:
            return made
        return made.as_subclass(cls) if graph else torch.Tensor._make_subclass(cls, made)


def offsets(made: Any, number: int, factor: int) -> Any:
    """Those of a jagged tensor, whose dimension is known by its number."""
    import torch
    from torch.nested._internal import nested_tensor

    size = torch.SymInt(nested_tensor.NestedIntNode(number, factor))
    nested_tensor._tensor_symint_registry[made] = size
    return made


def _after_a_lost_graph(values: Any, name: str, placeholder: Any) -> Any:
    """As a leaf, it would let `backward` succeed and train nothing."""
    import torch

    steps = {
        "forward": staticmethod(lambda context, source: values),
        "backward": staticmethod(lambda context, gradient: placeholder()),
    }
    step: Any = type(name, (torch.autograd.Function,), steps)
    step._backward_cls.__name__ = name
    return step.apply(torch.empty(0, requires_grad=True))


def finish_tensor(target: Any, state: tuple[bool, Any, list[Any], dict[str, Any]]) -> None:
    requires_grad, grad, hooks, attributes = state
    if requires_grad and target.is_leaf:
        target.requires_grad_()
    if grad is not None:
        target.grad = grad
    for hook in hooks:
        target.register_hook(hook)
    vars(target).update(attributes)
