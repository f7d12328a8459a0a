"""The LoRA adapters that are loaded: their names, and which of them the workers hold.

Behind a name, an adapter goes by a digest of its files. A request takes that key when it arrives, and keeps its
adapter to the end, whatever becomes of the name. The prefix cache goes by the key too.
"""

import logging
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from nybble_model.adapters.files import AdapterFiles, NoAdapterError, read_files
from nybble_model.errors import NybbleError, first_line
from nybble_server.engine.messages import AdapterInfo, AdapterReply, Failure, LoadAdapter, UnloadAdapter
from nybble_server.engine.plan import Workers

log = logging.getLogger(__name__)


class AdapterRegistry:
    """Loads and unloads adapters. Only the engine's thread may change it."""

    def __init__(self, workers: Workers, check: Callable[[AdapterFiles], None], max_adapters: int) -> None:
        """`check` raises NybbleError for an adapter that the workers cannot run. Any thread may call it."""
        self.check = check
        self._workers = workers
        self._max_adapters = max_adapters
        self._named: dict[str, AdapterInfo] = {}
        self.default_key: str | None = None  # of the adapter for requests that name none
        self._held: set[str] = set()  # by the workers
        self._retired: set[str] = set()  # those of them that have lost their last name
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="adapters")  # so that no step waits for a disk
        self._commands: deque[tuple[LoadAdapter | UnloadAdapter, Future[AdapterFiles] | None]] = deque()

    @property
    def adapters(self) -> list[AdapterInfo]:
        """Those that have a name."""
        return list(self._named.values())

    @property
    def reads(self) -> list[Future[AdapterFiles]]:
        """Those of the commands that have no reply yet."""
        return [read for _, read in self._commands if read is not None]

    def key_of(self, name: str | None) -> str | None:
        """The key of a request's adapter, if it has one. Raises NoAdapterError for an unknown name."""
        if name is None:
            return self.default_key
        if name not in self._named:
            raise NoAdapterError(f"No adapter named {name[:200]!r} is loaded.", "Load it first.")
        return self._named[name].key

    def set_default(self, files: AdapterFiles) -> None:
        """Apply a checked adapter to the requests that name none."""
        self._hold(files)
        self.default_key = files.key

    def add(self, name: str, files: AdapterFiles, *, replaces: bool = False, parent: str | None = None) -> None:
        """Load a checked adapter under a name, which must be new unless it `replaces`."""
        self._check_room(name, replaces=replaces)
        self._hold(files)
        earlier = self._named.get(name)
        self._named[name] = AdapterInfo(name=name, path=files.source, key=files.key, parent=parent)
        self._retire(earlier)

    def remove(self, name: str) -> None:
        """Unload the adapter of that name. Its memory is freed when its last request has ended."""
        self.key_of(name)
        self._retire(self._named.pop(name))

    def receive(self, command: LoadAdapter | UnloadAdapter) -> None:
        """Begin a command, whose reply `poll` will give."""
        read = self._reader.submit(self._read, command) if isinstance(command, LoadAdapter) else None
        self._commands.append((command, read))

    def poll(self) -> list[AdapterReply]:
        """Carry out the commands whose files have been read, in order."""
        replies = []
        while self._commands:
            command, read = self._commands[0]
            if read is not None and not read.done():
                break
            self._commands.popleft()
            replies.append(AdapterReply(command.id, self._carry_out(command, read), self.adapters))
        return replies

    def drop_retired(self, get_keys_in_use: Callable[[], Collection[str | None]]) -> None:
        """Free the adapters that have neither a name nor a request."""
        if not self._retired:
            return
        for key in self._retired.difference(get_keys_in_use()):
            self._retired.remove(key)
            self._held.remove(key)
            self._workers.drop_adapter(key)

    def _read(self, command: LoadAdapter) -> AdapterFiles:
        try:
            files = read_files(Path(command.path), command.path, Path(command.root))
            self.check(files)
        except NybbleError:
            raise
        except Exception as error:  # whatever a file holds, the server goes on
            cause = f"The adapter {command.path} could not be read ({first_line(error)})."
            raise NybbleError(cause, "Save it again with PEFT.") from None
        return files

    def _carry_out(self, command: LoadAdapter | UnloadAdapter, read: Future[AdapterFiles] | None) -> Failure | None:
        try:
            if isinstance(command, UnloadAdapter):
                self.remove(command.name)
                log.info("Unloaded the adapter %s.", command.name)
                return None
            assert read is not None
            self._check_room(command.name, replaces=command.replaces)
            files = read.result()
        except NoAdapterError as error:
            return Failure("model_not_found", error.cause, error.remedy)
        except NybbleError as error:
            return Failure("bad_adapter", error.cause, error.remedy)
        self.add(command.name, files, replaces=command.replaces)
        log.info("Loaded the adapter %s.", command.name)
        return None

    def _check_room(self, name: str, *, replaces: bool) -> None:
        if name in self._named and not replaces:
            raise NybbleError(f"An adapter named {name!r} is already loaded.", "Set load_inplace to replace it.")
        if name not in self._named and len(self._named) >= self._max_adapters:
            cause = f"{len(self._named)} adapters are loaded, which is all that --max-cpu-loras allows."
            raise NybbleError(cause, "Unload one first.")

    def _hold(self, files: AdapterFiles) -> None:
        if files.key not in self._held:
            self._workers.add_adapter(files)
            self._held.add(files.key)
        self._retired.discard(files.key)

    def _retire(self, adapter: AdapterInfo | None) -> None:
        keys = {self.default_key, *(other.key for other in self._named.values())}
        if adapter is not None and adapter.key not in keys:
            self._retired.add(adapter.key)
