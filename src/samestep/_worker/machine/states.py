"""Where a worker can be, and which trigger takes it where.

Training, for a rank's first worker:

    SETUP ──▶ BETWEEN_CALLS ──▶ AT_ENTRY ──▶ COMPUTING ──▶ VOTING ──▶ COMMITTED
                 │     ▲            ▲────redo───┘  ▲─no commit─┘           │
                 │     └───────────────────────────────────────────────────┘
                 └──▶ FINISHED ──▶ RELEASED

A replacement gets there by another way:

    PREPARING ──▶ AWAITING_PLAN ◀──▶ RESTORING ──▶ REPLAYING ──▶ BETWEEN_CALLS or COMMITTED

A failure on any rank interrupts training, and the worker goes back to the state that it was in:

    (any training state) ──▶ STOPPING ──▶ HALTED ◀──▶ RECONNECTING ──▶ (back)

HELD, DIVERGED and WARMING_UP are interruptions too.
"""

from enum import IntEnum, auto


class State(IntEnum):
    SETUP = auto()  # the script has not reached its first loop or marked call
    BETWEEN_CALLS = auto()
    AT_ENTRY = auto()  # of a marked call, whose body has not begun
    COMPUTING = auto()  # in the body, before the commit
    VOTING = auto()  # its vote may have been counted, so it can't decide alone whether the call committed
    COMMITTED = auto()  # in the rest of the body, which never runs again
    FINISHED = auto()  # the script has ended here, but other ranks may still need this one
    RELEASED = auto()

    PREPARING = auto()  # a replacement runs the script's set-up, without the other ranks
    AWAITING_PLAN = auto()  # for the point to resume from, and the ranks to copy from
    RESTORING = auto()  # it copies weights and optimizer state
    REPLAYING = auto()  # it follows the replay log to where the lost worker was

    STOPPING = auto()  # it waits until no aborted collective writes to its tensors
    HALTED = auto()  # its tensors stand still, and it follows the coordinator's orders
    RECONNECTING = auto()
    HELD = auto()  # before a step, for a planned move or a drill
    DIVERGED = auto()  # the ranks voted in different calls; the coordinator will say how they differ
    WARMING_UP = auto()  # a replacement runs a recorded step, without the other ranks


class Trigger(IntEnum):
    END_SETUP = auto()
    ENTER_CALL = auto()
    BEGIN_BODY = auto()
    REDO = auto()
    VOTE = auto()
    COMMIT = auto()
    NO_COMMIT = auto()
    LEAVE_CALL = auto()
    FINISH = auto()
    RELEASE = auto()

    GET_PLAN = auto()
    COPY_DONE = auto()
    COPY_FAILED = auto()
    CATCH_UP = auto()
    JOIN = auto()

    COLLECTIVE_FAILED = auto()
    STOPPED = auto()
    GO = auto()
    SUPERSEDED = auto()  # a later failure has made this Go void
    HOLD = auto()
    DIVERGE = auto()
    WARM_UP = auto()
    GO_BACK = auto()  # from an interruption, to the state that it interrupted


IN_CALL = frozenset({State.AT_ENTRY, State.COMPUTING, State.VOTING, State.COMMITTED})
TRAINING = IN_CALL | {State.SETUP, State.BETWEEN_CALLS, State.FINISHED}
CATCHING_UP = frozenset({State.PREPARING, State.AWAITING_PLAN, State.RESTORING, State.REPLAYING})
INTERRUPTIONS = frozenset(
    {State.STOPPING, State.HALTED, State.RECONNECTING, State.HELD, State.DIVERGED, State.WARMING_UP}
)
# In these, only an order from the coordinator leads on.
AWAITING_ORDERS = frozenset({State.AWAITING_PLAN, State.HALTED, State.HELD, State.DIVERGED})

# From which states, on which trigger, to which state. None means back to the state that was interrupted.
_TABLE: list[tuple[frozenset[State] | set[State], Trigger, State | None]] = [
    ({State.SETUP}, Trigger.END_SETUP, State.BETWEEN_CALLS),
    ({State.BETWEEN_CALLS}, Trigger.ENTER_CALL, State.AT_ENTRY),
    ({State.AT_ENTRY}, Trigger.BEGIN_BODY, State.COMPUTING),
    ({State.COMPUTING}, Trigger.REDO, State.AT_ENTRY),
    ({State.COMPUTING}, Trigger.VOTE, State.VOTING),
    ({State.VOTING}, Trigger.COMMIT, State.COMMITTED),
    ({State.VOTING}, Trigger.NO_COMMIT, State.COMPUTING),
    (IN_CALL, Trigger.LEAVE_CALL, State.BETWEEN_CALLS),
    (TRAINING | {State.PREPARING}, Trigger.FINISH, State.FINISHED),
    ({State.FINISHED, State.HALTED}, Trigger.RELEASE, State.RELEASED),
    # A replacement.
    ({State.PREPARING}, Trigger.END_SETUP, State.AWAITING_PLAN),
    ({State.AWAITING_PLAN}, Trigger.GET_PLAN, State.RESTORING),
    ({State.RESTORING, State.REPLAYING}, Trigger.COPY_DONE, State.REPLAYING),
    ({State.RESTORING, State.REPLAYING}, Trigger.COPY_FAILED, State.AWAITING_PLAN),
    ({State.REPLAYING}, Trigger.CATCH_UP, State.BETWEEN_CALLS),
    ({State.REPLAYING}, Trigger.COMMIT, State.COMMITTED),
    ({State.SETUP, State.BETWEEN_CALLS, State.COMMITTED}, Trigger.JOIN, State.HALTED),
    # Interruptions.
    (TRAINING | {State.RECONNECTING}, Trigger.COLLECTIVE_FAILED, State.STOPPING),
    ({State.STOPPING}, Trigger.STOPPED, State.HALTED),
    ({State.HALTED}, Trigger.GO, State.RECONNECTING),
    ({State.RECONNECTING}, Trigger.SUPERSEDED, State.HALTED),
    ({State.AT_ENTRY}, Trigger.HOLD, State.HELD),
    ({State.COMPUTING}, Trigger.DIVERGE, State.DIVERGED),
    (CATCHING_UP | {State.BETWEEN_CALLS}, Trigger.WARM_UP, State.WARMING_UP),
    (INTERRUPTIONS, Trigger.GO_BACK, None),
]
TRANSITIONS = {(source, trigger): target for sources, trigger, target in _TABLE for source in sources}
