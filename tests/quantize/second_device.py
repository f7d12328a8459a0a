"""Pretends that `meta` is a GPU. Its tensors have values, and meeting a host tensor is an error, as on a real one."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, HOST = torch.device("meta"), torch.device("cpu")
_PLACES = {"device": (HOST, DEVICE), "is_cpu": (True, False)}


def is_there(tensor):
    return getattr(tensor, "_is_there", False)


class SecondDevice(TorchFunctionMode):
    num_ops_there = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.device:
            return func(*args, **kwargs)
        if name == "__get__" and (answers := _PLACES.get(getattr(func.__self__, "__name__", ""))):
            return answers[is_there(args[0])]
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        named = [leaf for leaf in leaves if isinstance(leaf, torch.device)] + [HOST] * (name == "cpu")
        there = DEVICE in named if named else any(map(is_there, tensors))
        if name == "copy_" or (name in ("__getitem__", "__setitem__") and is_there(args[0])):
            there = is_there(args[0])  # these may take a host tensor
        elif there and not named:
            assert name != "numpy" and all(is_there(t) or t.dim() == 0 for t in tensors), f"{name} mixes devices"

        args, kwargs = tree_map(lambda x: HOST if isinstance(x, torch.device) else x, (args, kwargs))
        result = func(*args, **kwargs)
        if name in ("to", "cpu") and is_there(args[0]) != there:
            result = result.clone()
        self.num_ops_there += there
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                tensor._is_there = there
        return result
