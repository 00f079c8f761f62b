"""From a storage name, a scope and a file name to a URL: by `[storage]`, else by Rucio."""

import hashlib
from collections import defaultdict
from typing import Any

from gapfit.launcher.sources.panda.jobs import File
from gapfit.payload import files
from gapfit.payload.errors import InputError
from gapfit.stagers import PassingError, StagingError
from gapfit.stagers.base import Stagers
from gapfit.stagers.credentials import Credentials


def deterministic_path(file: File) -> str:
    """As Rucio has it. PanDA's own pilot also splits scopes other than users' and groups' at their dots."""
    digest = hashlib.md5(file.did.encode(), usedforsecurity=False).hexdigest()
    scope = file.scope.replace(".", "/") if file.scope.startswith(("user", "group")) else file.scope
    return files.sandbox_name(f"{scope}/{digest[:2]}/{digest[2:4]}/{file.name}")


class Places:
    def __init__(self, storage: dict[str, str], credentials: Credentials) -> None:
        self._storage, self._stagers = storage, Stagers(credentials)
        if len(storage) == 1:  # a job may name none
            self._storage = storage | {"": next(iter(storage.values()))}

    def find(self, inputs: list[File], outputs: list[File]) -> None:
        """Give each its URL. Raises PassingError if Rucio is away, and InputError if there is none to be had."""
        unplaced = defaultdict[str, list[File]](list)
        for file, written in [*((it, False) for it in inputs), *((it, True) for it in outputs)]:
            if not file.scope or ".." in file.name.split("/"):
                raise InputError(f"its file {file.name!r} has no scope, or a name that leads out of it")
            if base := self._storage.get(file.storage):
                file.url = files.below(base, deterministic_path(file))
            elif written:
                unplaced[file.storage].append(file)
            else:
                self._ask(file.storage, [])
                file.url = f"rucio://{file.did}"
        # The server registers outputs itself, so they go straight to their storage.
        for storage, alike in unplaced.items():
            urls = self._ask(storage, [file.did for file in alike])
            for file in alike:
                file.url = urls[file.did]

    def _ask(self, storage: str, dids: list[str]) -> dict[str, str]:
        try:
            rucio: Any = self._stagers["rucio://"]
            return dict(rucio.places(storage, dids))
        except PassingError:
            raise
        except StagingError as error:
            raise InputError(
                f"its storage {storage!r} is not under [storage], and Rucio cannot be asked: {error}"
            ) from None
