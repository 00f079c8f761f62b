"""From the words that a user typed to a condition on payloads."""

from typing import NamedTuple

from gapfit.payload.errors import InputError, suggest
from gapfit.payload.states import State
from gapfit.workspace.records import Campaign
from gapfit.workspace.requests import Selection
from gapfit.workspace.store import AMONG, Store, listing


def name_key(name: str) -> bytes:
    return b"=" + name.encode()


def _campaigns_called(store: Store, word: str) -> list[Campaign]:
    campaigns = store.campaigns.values()
    return [found for found in campaigns if found.name == word] or [found for found in campaigns if found.key == word]


def find_campaign(store: Store, word: str) -> Campaign:
    if found := _campaigns_called(store, word):
        return found[0]
    names = [campaign.name for campaign in store.campaigns.values()]
    raise InputError(f"there is no campaign {word!r}: {suggest(word, names) if names else 'none was submitted'}")


class Match(NamedTuple):
    ids: set[int]
    shapes: set[int]  # of whole campaigns
    states: list[State]

    def sql(self) -> tuple[str, str, str, str]:
        # The plus signs keep SQLite walking by id, which is the order that pages come in.
        whole = f"(+id {AMONG} OR +shape {AMONG})" if self.shapes else f"id {AMONG} AND ? NOT NULL"
        return f"{whole} AND +state {AMONG}", listing(self.ids), listing(self.shapes), listing(self.states)


def _meanings(store: Store, word: str, within: list[int]) -> dict[str, int]:
    """What a word could stand for, each by its unambiguous spelling."""
    kind, _, rest = word.partition(":")
    kinds, word = ([kind], rest) if kind in ("id", "name", "campaign") and rest else (["id", "name", "campaign"], word)
    meanings = {}
    among, campaigns = f"SELECT id FROM specs WHERE campaign {AMONG}", listing(within)
    if "name" in kinds:
        named = [number for (number,) in store.query(f"{among} AND key=?", campaigns, name_key(word))]
        meanings = {f"id:{number}": number for number in named}
    if "id" in kinds and word.isascii() and word.isdigit() and len(word) < 18:
        meanings |= {f"id:{number}": number for (number,) in store.query(f"{among} AND id=?", campaigns, int(word))}
    if "campaign" in kinds:
        meanings |= {f"campaign:{found.name}": found.id for found in _campaigns_called(store, word)}
    return meanings


def resolve(store: Store, selection: Selection) -> Match:
    within = list(store.campaigns) if selection.campaign is None else [find_campaign(store, selection.campaign).id]
    ids, campaigns = set[int](), set() if selection.targets else set(within)
    for word in selection.targets:
        meanings = _meanings(store, word, within)
        if not meanings:
            raise InputError(f"there is no payload or campaign {word!r}: `gapfit list` shows the ids and names")
        if len(meanings) > 1:
            raise InputError(f"{word!r} could mean {' or '.join(meanings)}: say which, or use name: and --campaign")
        spelling, number = meanings.popitem()
        (ids if spelling.startswith("id:") else campaigns).add(number)
    campaigns.intersection_update(within)
    shapes = {
        number
        for number, shape in store.shapes.items()
        if shape.campaign in campaigns and not (shape.removed and selection.current)
    }
    return Match(ids, shapes, selection.states or list(State))


def tally(store: Store, match: Match) -> dict[tuple[State, int], int]:
    """How many payloads match, by state and shape, without reading those of whole campaigns."""
    counts: dict[tuple[State, int], int] = {}
    found = [(state, shape, n) for state in match.states for (_, shape), n in store.counts[state].items()]
    found = [entry for entry in found if entry[1] in match.shapes]
    rows = store.rows_by_id(match.ids).values() if match.ids else ()
    found += [(row.state, row.shape, 1) for row in rows if row.state in match.states and row.shape not in match.shapes]
    for state, shape, count in found:
        counts[state, shape] = counts.get((state, shape), 0) + count
    return counts
