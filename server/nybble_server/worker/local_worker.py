"""Lets the engine run plans on a model in its own process."""

from nybble_model.adapters.files import AdapterFiles
from nybble_server.engine.plan import Memory, Plan, Result
from nybble_server.worker.model_runner import ModelRunner


class _Finished:
    """A plan that has already run. A Future's locks would take a percent of a small model's step."""

    def __init__(self, results: list[Result]) -> None:
        self._results = results

    def result(self) -> list[Result]:
        return self._results


class LocalWorker:
    """`Workers` for a single rank, which runs in the engine's own process."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self.limits = runner.limits

    def submit(self, plan: Plan) -> _Finished:
        results = self._runner.run(plan)
        assert results is not None
        return _Finished(results)

    def draft(self, plan: Plan) -> list[Result]:
        results = self._runner.draft(plan)
        assert results is not None
        return results

    def memory(self) -> list[Memory]:
        return [self._runner.memory()]

    def record_checks(self) -> None:
        self._runner.record_checks()

    def add_adapter(self, files: AdapterFiles) -> None:
        assert self._runner.adapters is not None
        self._runner.adapters.add(files)

    def drop_adapter(self, key: str) -> None:
        assert self._runner.adapters is not None
        self._runner.adapters.drop(key)

    def close(self) -> None:
        """It has nothing but memory, which goes with the last reference."""
