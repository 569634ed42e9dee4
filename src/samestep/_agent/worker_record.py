"""What an agent remembers of each worker's talk with the coordinator, so that a new coordinator can go on from it."""

from dataclasses import dataclass, field

from samestep._protocol import messages as m

_LASTING = (m.UsesSamestep, m.Protection, m.Finished, m.AtBoundary, m.WantsMove, m.Raised)


@dataclass
class WorkerRecord:
    is_holder: bool
    running_in: int | None
    lasting: dict[type, m.Report] = field(default_factory=dict)
    exit: m.Exited | None = None

    @classmethod
    def of(cls, assignment: m.Assignment) -> "WorkerRecord":
        is_first = assignment.start == m.Start.FIRST
        return cls(is_first, assignment.generation if is_first else None)

    def on_report(self, report: m.Report) -> None:
        if isinstance(report, _LASTING):
            self.lasting[type(report)] = report
        elif isinstance(report, m.Restored):
            self.is_holder = True
        elif isinstance(report, m.Running):
            self.running_in = report.generation
        elif isinstance(report, m.CollectiveFailed):
            self.running_in = None

    def on_order(self, order: m.Order) -> None:
        if isinstance(order, m.Halt | m.Unpause | m.HoldAtStep):
            self.lasting.pop(m.AtBoundary, None)
        if isinstance(order, m.Halt | m.Hold):
            self.running_in = None
        elif isinstance(order, m.Terminate):
            self.is_holder = False
