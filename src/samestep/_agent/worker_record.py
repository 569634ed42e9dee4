"""What an agent remembers of each worker's reports and orders, so that a new coordinator can go on from it."""

from dataclasses import dataclass, field

from msgspec import structs

from samestep._protocol import messages as m

_LASTING = (m.UsesSamestep, m.ProtectionReport, m.Finished, m.AtBoundary, m.WantsMove, m.Raised)
_MOST_REPORTS = 32


@dataclass
class WorkerRecord:
    is_holder: bool  # it has its rank's state, unlike a replacement that is still preparing
    running_in: int | None  # the generation that it trains in, or None while it is halted
    reports_to_repeat: dict[type | str, m.Report] = field(default_factory=dict)  # to a new coordinator
    exit: m.Exited | None = None

    @classmethod
    def of(cls, assignment: m.Assignment) -> "WorkerRecord":
        is_first = assignment.start == m.Start.FIRST
        return cls(is_first, assignment.generation if is_first else None)

    def on_report(self, report: m.Report) -> None:
        if isinstance(report, _LASTING):
            self.reports_to_repeat[type(report)] = report
        elif isinstance(report, m.WorkerNotice) and (report.inexact or report.uncarried):
            if len(self.reports_to_repeat) < _MOST_REPORTS:
                self.reports_to_repeat[report.text] = structs.replace(report, is_repeat=True)
        elif isinstance(report, m.Restored):
            self.is_holder = True
        elif isinstance(report, m.Running):
            self.running_in = report.generation
        elif isinstance(report, m.CollectiveFailed):
            self.running_in = None

    def on_exit(self, exited: m.Exited) -> None:
        self.exit = exited

    def on_order(self, order: m.Order) -> None:
        if isinstance(order, m.Halt | m.Unpause | m.HoldAtStep):
            self.reports_to_repeat.pop(m.AtBoundary, None)
        if isinstance(order, m.Halt | m.Hold):
            self.running_in = None
        elif isinstance(order, m.Terminate):
            self.is_holder = False
