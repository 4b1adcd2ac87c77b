"""Whether the PTX of a fused collective orders its flags and its data. One GPU cannot show that by running it.

Blocks do not lie in the order in which they run, so each rule is checked along every path through a partition.
"""

import re
from typing import NamedTuple

TMA_STORE = r"(@\S+ )?cp\.async\.bulk\.tensor\.\dd\.global\.shared"
TMA_LOAD = r"(@\S+ )?cp\.async\.bulk\.tensor\.\dd\.shared"
# These four take no predicate: they must run on whichever thread was elected to store, or will be to load.
COMMIT = r"cp\.async\.bulk\.commit_group"
FULL_WAIT = r"cp\.async\.bulk\.wait_group 0"
PROXY_FENCE = r"fence\.proxy\.async\.global"
BARRIER = r"bar\.warp\.sync -1"
RELEASE = r"(@\S+ )?st\.release\.sys\.global"
ACQUIRE = r"ld\.acquire\.sys\.global"

_GLOBAL_STORE = r"(@\S+ )?(st|atom|red)\.(\w+\.)*global"
_ARRIVAL = r"(@\S+ )?mbarrier\.arrive"
_UNIT_RECEIVED = r"ld\.shared"  # a peer storer's threads read nothing else there
_CLOCK = r"mov\.u64 \S+ %globaltimer"
_PARTITION_EDGE = r"barrier\.sync 1$"
_BRANCH = r"(@\S+ )?bra(?:\.uni)? (\$\w+)"


class Rule(NamedTuple):
    """Every path from `first` to `last` passes all that is `between`, in order."""

    breach: str
    first: str
    between: tuple[str, ...]
    last: str


EARLY_FLAG = Rule("a flag may overtake its data", TMA_STORE, (COMMIT, FULL_WAIT, PROXY_FENCE, BARRIER), _GLOBAL_STORE)
EARLY_COPY = Rule("a peer storer's TMA may overtake a poll", _UNIT_RECEIVED, (PROXY_FENCE,), f"{TMA_LOAD}|{TMA_STORE}")
EARLY_UNIT = Rule("a unit may overtake another thread's poll", ACQUIRE, (BARRIER,), _ARRIVAL)
EARLY_OPERAND = Rule("the loader's TMA may overtake a poll", ACQUIRE, (BARRIER, PROXY_FENCE), TMA_LOAD)
WEAK_FLAG = "a peer storer's flag is no release at system scope"
WEAK_POLL = "a poll is no acquire at system scope"


class Flow:
    """Instructions and labels by number, and which may follow which within a partition."""

    def __init__(self, ptx):
        text = re.sub(r"//.*|^\s*\.loc\b.*", "", ptx, flags=re.MULTILINE)
        pieces = re.split(r";|(?<=:)\s*\n", text)
        self.lines = [" ".join(piece.split()).lstrip("{} ") for piece in pieces]
        labels = {line[:-1]: at for at, line in enumerate(self.lines) if line.endswith(":")}
        self.after = []
        for at, line in enumerate(self.lines):
            if branch := re.match(_BRANCH, line):
                self.after.append([labels[branch[2]], at + 1] if branch[1] else [labels[branch[2]]])
            else:
                ends = re.match(rf"{_PARTITION_EDGE}|brx\.|ret$", line) or at + 1 == len(self.lines)
                self.after.append([] if ends else [at + 1])

    def find(self, pattern, among=None):
        matches = re.compile(pattern).match
        return {at for at in (range(len(self.lines)) if among is None else among) if matches(self.lines[at])}

    def reached(self, starts, stops=frozenset()):
        """What may run after any of `starts`, up to and including `stops`."""
        seen, pending = set(), [following for at in starts for following in self.after[at]]
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                pending += [] if at in stops else self.after[at]
        return seen

    def partitions_with(self, pattern):
        bodies = (self.reached([edge + 1]) for edge in self.find(_PARTITION_EDGE))
        return [body for body in bodies if self.find(pattern, body)]

    def obeys(self, rule, partition):
        passed, lasts = self.find(rule.first, partition), self.find(rule.last, partition)
        if not (passed and lasts):
            return False
        for pattern in rule.between:
            stops = self.find(pattern, partition)
            reached = self.reached(passed, stops)
            if reached & lasts:
                return False
            passed = reached & stops
        return True


def ordering_defects(ptx, collective, consumers):
    flow, defects = Flow(ptx), set()
    peer_storers, loaders = flow.partitions_with(TMA_STORE), flow.partitions_with(r"(@\S+ )?atom\.global\.gpu\.relaxed")
    loaders = [body for body in loaders if flow.find(TMA_LOAD, body)]  # a traced consumer counts its records likewise
    assert (len(peer_storers), len(loaders)) == (consumers, 1), "the partitions were not recognised"
    for peer_storer in peer_storers:
        defects |= {rule.breach for rule in (EARLY_FLAG, EARLY_COPY) if not flow.obeys(rule, peer_storer)}
        if flow.find(_GLOBAL_STORE, peer_storer) != flow.find(RELEASE, peer_storer):
            defects.add(WEAK_FLAG)

    (loader,) = loaders
    rules = (EARLY_UNIT, EARLY_OPERAND) if collective == "all_gather" else (EARLY_UNIT,)
    defects |= {rule.breach for rule in rules if not flow.obeys(rule, loader)}
    # Each poll looks at the clock, so one look follows another only in a poll, or as one is entered.
    clocks, acquires = flow.find(_CLOCK, loader), flow.find(ACQUIRE, loader)
    assert clocks, "the polls were not recognised"
    if any(clock in flow.reached([clock], acquires | clocks | flow.find(BARRIER, loader)) for clock in clocks):
        defects.add(WEAK_POLL)
    return defects
