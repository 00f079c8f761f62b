"""rucio://SCOPE:NAME is a file, and rucio://SCOPE:DATASET/ a folder. The other stagers move their replicas."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rucio.common import exception

from gapfit.payload import files
from gapfit.stagers import CorruptError, CredentialError, MissingError, PassingError, StagingError
from gapfit.stagers.base import Entry, Reading, Stager, Stagers, Upload
from gapfit.stagers.checksums import Digest, kind_of
from gapfit.stagers.credentials import Credentials
from gapfit.stagers.rucio_catalogue import Catalogue

_SCHEMES = ("root", "roots", "davs", "https", "gsiftp", "srm")  # never a path on this host


class _Name(NamedTuple):
    scope: str
    name: str
    dataset: str | None


def _name(url: str) -> _Name:
    """A name that starts with a slash is a whole one, as some experiments have them."""
    scope, _, rest = url.removeprefix("rucio://").partition(":")
    if not (scope and rest):
        raise StagingError("a Rucio name is written rucio://SCOPE:NAME")
    dataset, slash, name = rest.partition("/")
    return _Name(scope, name, dataset) if slash and dataset else _Name(scope, rest, None)


def _entry(found: dict[str, Any]) -> Entry:
    checksum = next((files.checksum(f"{kind}:{found[kind]}") for kind in ("adler32", "md5") if found.get(kind)), None)
    return Entry(found["bytes"], f"{found['bytes']} {checksum}", checksum)


def _compare(found: Entry, known: Entry) -> None:
    if found.size not in (None, known.size):
        raise CorruptError(f"it has {found.size} bytes, and should have {known.size}")
    ours, theirs = found.checksum, known.checksum
    if ours and theirs and kind_of(ours) == kind_of(theirs) and ours != theirs:
        raise CorruptError(f"its checksum is {ours}, and should be {theirs}")


class Rucio(Stager):
    atomic = True  # a file is registered last

    def __init__(self, credentials: Credentials) -> None:
        super().__init__(credentials)
        self._catalogue = Catalogue(credentials)
        self._stagers = Stagers(credentials)
        self._scopes: dict[str, str] = {}  # of the members of datasets, where they differ
        self._spoilt: defaultdict[str, dict[str, StagingError]] = defaultdict(dict)  # replicas that failed midway

    def _look_up(self, url: str) -> tuple[Entry, list[str]]:
        """With its replicas, best first."""
        scope, name, _ = _name(url)
        did = {"scope": self._scopes.get(url, scope), "name": name}
        with self._catalogue.client() as client:
            if (known := client.get_did(**did))["type"] != "FILE":
                raise StagingError("it is a dataset or container: end its url with /")
            places = {pfn: it for found in client.list_replicas([did]) for pfn, it in found.get("pfns", {}).items()}
        usable = [pfn for pfn in places if files.scheme_of(pfn) in _SCHEMES]
        return _entry(known), sorted(usable, key=lambda pfn: (places[pfn]["type"] == "TAPE", places[pfn]["priority"]))

    def stat(self, url: str) -> Entry:
        return Entry(folder=True) if url.endswith("/") else self._look_up(url)[0]

    @contextlib.contextmanager
    def read(self, url: str, offset: int) -> Iterator[Reading]:
        entry, replicas = self._look_up(url)
        failures = dict(self._spoilt.get(url, {}))
        if not all(isinstance(failure, PassingError) for failure in failures.values()):
            offset = 0  # what has arrived may be from a bad replica
        # One that broke off has another turn, after all the others.
        turns = [it for it in replicas if it not in failures]
        turns += [it for it in replicas if isinstance(failures.get(it), PassingError)]
        for replica in turns:
            with contextlib.ExitStack() as stack:
                try:
                    reading = stack.enter_context(self._stagers[replica].read(replica, offset))
                    _compare(reading.entry, entry)
                except StagingError as error:
                    failures[replica] = error
                    continue
                yield Reading(entry, reading.offset, self._checked(url, replica, entry, reading))
                return
        self._spoilt.pop(url, None)
        causes = "; ".join(f"{files.masked(replica)}: {error}" for replica, error in failures.items())
        kinds = {type(error) for error in failures.values()}
        kind = next((kind for kind in (PassingError, CredentialError) if kind in kinds), StagingError)
        raise kind(f"no replica can be read ({causes})" if causes else f"it has no replica over {', '.join(_SCHEMES)}")

    def _checked(self, url: str, replica: str, entry: Entry, reading: Reading) -> Iterator[bytes]:
        """A bad replica is a passing fault, so that the next try takes the next one."""
        size = reading.offset
        digest = Digest(kind_of(entry.checksum)) if entry.checksum and not size else None
        try:
            for chunk in reading.chunks:
                if (size := size + len(chunk)) > (entry.size or 0):
                    break
                if digest:
                    digest.update(chunk)
                yield chunk
            _compare(Entry(size, checksum=str(digest) if digest else None), entry)
        except StagingError as error:
            self._spoilt[url][replica] = error
            raise PassingError(f"its replica {files.masked(replica)} failed: {error}") from None
        self._spoilt.pop(url, None)

    def write(self, url: str, upload: Upload) -> None:
        scope, name, dataset = _name(url)
        if not (rse := self.credentials.settings.rucio_rse):
            raise StagingError("name the storage element for Rucio outputs: set `rucio_rse` under [credentials]")
        adler32 = str(Digest("adler32").read(upload.path, upload.size)).partition(":")[2]
        ours, did = _entry({"bytes": upload.size, "adler32": adler32}), {"scope": scope, "name": name}
        try:
            if self._look_up(url)[0] != ours:
                raise StagingError("Rucio has another file of that name, and never replaces one")
        except MissingError:
            self._place(rse, f"{scope}:{name}", upload, ours)
            with self._catalogue.client() as client:
                client.add_replica(rse, scope, name, upload.size, adler32)
        with self._catalogue.client() as client:
            if dataset:
                with contextlib.suppress(exception.DataIdentifierAlreadyExists):
                    client.add_dataset(scope, dataset)
                client.attach_dids_to_dids([{"scope": scope, "name": dataset, "dids": [did]}], ignore_duplicate=True)
            with contextlib.suppress(exception.DuplicateRule):  # without a rule, Rucio may delete it
                client.add_replication_rule([did | {"name": dataset or name}], 1, rse)

    def places(self, rse: str, dids: Sequence[str]) -> dict[str, str]:
        """Where a storage element takes these files. With none, it only sees that Rucio can be asked."""
        with self._catalogue.client() as client:
            found = dict(client.lfns2pfns(rse, dids, protocol_domain="wan", operation="write")) if dids else {}
        for replica in found.values():
            if files.scheme_of(replica) not in _SCHEMES:
                raise StagingError(f"{rse} takes files at {files.masked(replica)}, not over {', '.join(_SCHEMES)}")
        return found

    def _place(self, rse: str, did: str, upload: Upload, ours: Entry) -> None:
        replica = self.places(rse, [did])[did]
        stager = self._stagers[replica]
        first = f"{replica}.rucio.upload" if stager.renames(replica) else replica  # as Rucio's own uploads are named
        try:
            stager.write(first, upload)
            _compare(stager.stat(first), ours)
            if first != replica:
                stager.rename(first, replica)
        except StagingError:
            with contextlib.suppress(StagingError):
                stager.remove(first)
            raise

    def list(self, url: str) -> dict[str, bool]:
        scope, _, dataset = _name(url)
        if not dataset:
            raise StagingError("a dataset whose name starts with / cannot be a folder: name its files")
        with self._catalogue.client() as client:
            members = [(found["scope"], found["name"]) for found in client.list_files(scope, dataset)]
        if len({name for _, name in members}) < len(set(members)):
            raise StagingError("it holds files of one name from two scopes: name its files")
        self._scopes |= {self.member(url, name): own for own, name in members if own != scope}
        return {name: False for _, name in members}

    def remove(self, url: str) -> None:
        """`write` registers only what it has verified, and Rucio never takes a name back."""


STAGER = Rucio
