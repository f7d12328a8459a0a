"""Replays an op list on the CPU, in one native call if it has no collective."""

from collections.abc import Callable

from torch import Tensor

from nybble_kernels.batch import Batch, BatchSize
from nybble_kernels.cpu.memory import Workspace
from nybble_kernels.cpu.program import Program
from nybble_kernels.oplist import ops
from nybble_kernels.oplist.step import Bindings, OpList


class CompiledStep:
    """An op list as native programs, with a collective between each and the next. `Backend.capture` returns it."""

    def __init__(
        self, op_list: OpList, buffers: Batch, workspace: Workspace, new_program: Callable[[], Program]
    ) -> None:
        self._owners = op_list, buffers, workspace  # of the memory that the programs point into
        self._max_size = buffers.size
        self._earlier: list[tuple[Program, ops.Communicate]] = []
        self._last = new_program()
        self._returns_logit_rows = False

        bindings = Bindings(op_list, buffers)
        for op, expiring in op_list.with_lifetimes():
            for output in op.outputs:
                bindings.bind(output, workspace.take(*output.shape))
            resolved = bindings.resolve(op)
            if isinstance(resolved, ops.Communicate):
                assert not self._returns_logit_rows
                self._earlier.append((self._last, resolved))
                self._last = new_program()
            else:
                self._last.append(resolved)
            if isinstance(op, ops.LogitRows):
                self._returns_logit_rows = True
            for output in expiring:
                workspace.give_back(bindings.release(output))
        self._result = bindings.resolve(op_list.result)

    def __call__(self, size: BatchSize) -> Tensor:
        assert size.num_tokens <= self._max_size.num_tokens and size.num_logits <= self._max_size.num_logits
        for program, communicate in self._earlier:
            program.run(size.num_tokens, 0)
            communicate.collective(communicate.x[: size.num_tokens])
        self._last.run(size.num_tokens, size.num_logits)
        return self._result[: size.num_logits if self._returns_logit_rows else size.num_tokens]
