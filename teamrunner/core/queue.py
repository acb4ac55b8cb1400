"""Tasks that wait for a member, and members that have room for a task."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from heapq import heappop, heappush

from teamrunner.core.roster import MemberInfo

# The members who may take a task; None means any of them.
Takers = tuple[str, ...] | None
_Ticket = tuple[int, str]


class TaskQueue:
    """Task ids in plan order, each open to every member or to some. Each move is O(log n)."""

    def __init__(self) -> None:
        self.tickets: dict[str, _Ticket] = {}
        self._appended = 0
        self._open: list[_Ticket] = []
        self._reserved: defaultdict[str, list[_Ticket]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.tickets)

    def __contains__(self, task_id: str) -> bool:
        return task_id in self.tickets

    def append(self, task_id: str) -> None:
        """Add a task behind all others, in a queue that goes by arrival and not by the plan."""
        self._appended += 1
        self.put(task_id, self._appended, None)

    def put(self, task_id: str, position: int, takers: Takers) -> None:
        if takers == ():
            self.discard(task_id)
            return
        self.tickets[task_id] = ticket = (position, task_id)
        if takers is None:
            heappush(self._open, ticket)
        else:
            for member_id in takers:
                heappush(self._reserved[member_id], ticket)

    def discard(self, task_id: str) -> None:
        # The heaps keep the ticket until it reaches the top, where it is seen to be stale.
        self.tickets.pop(task_id, None)

    def first_for(self, member_id: str) -> str | None:
        """Return the member's next task. One that not everybody may take goes first."""
        for heap in (self._reserved.get(member_id), self._open):
            while heap:
                ticket = heap[0]
                if self.tickets.get(ticket[1]) is ticket:
                    return ticket[1]
                heappop(heap)
        return None


class Pool:
    """The members of one role. `busy` counts their calls that hold a slot, and `in_flight` all."""

    def __init__(self, members: Iterable[MemberInfo]) -> None:
        self.members = {member.id: member for member in members}
        total = sum(member.concurrency for member in self.members.values())
        limits = (member.role_concurrency for member in self.members.values())
        self.capacity = min([total, *filter(None, limits)])
        self.busy = self.in_flight = 0
        self._load = dict.fromkeys(self.members, 0)
        # Whoever took a task longest ago is first, which spreads the work.
        self._free = OrderedDict(self.members)

    def take(self, member_id: str) -> None:
        self.busy += 1
        self._load[member_id] += 1
        if self._load[member_id] < self.members[member_id].concurrency:
            self._free.move_to_end(member_id)
        else:
            self._free.pop(member_id, None)

    def release(self, member_id: str) -> None:
        self.busy -= 1
        self._load[member_id] -= 1
        # A call that stops waiting for an answer takes its slot back, whether or not it is free.
        if self._load[member_id] < self.members[member_id].concurrency:
            self._free[member_id] = self.members[member_id]

    def match(self, queue: TaskQueue) -> tuple[MemberInfo, str] | None:
        """Find a member with room and a waiting task that it may take."""
        if self.busy < self.capacity:
            for member in self._free.values():
                if task_id := queue.first_for(member.id):
                    return member, task_id
        return None

    def first_free(self, takers: Takers) -> MemberInfo | None:
        free = self._free.values() if self.busy < self.capacity else ()
        return next((member for member in free if takers is None or member.id in takers), None)

    def other_than(self, member_ids: Iterable[str]) -> Takers:
        """Pass over members who have failed at a task, unless all of them have."""
        failed = set(member_ids)
        return tuple(id_ for id_ in self.members if id_ not in failed) or None
